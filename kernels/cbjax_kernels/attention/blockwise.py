"""Attention for training, in plain XLA: a block of queries against a block of keys at a time.

Its gradient computes the scores again, so memory grows with the length and not with its square.
Blocks that no query sees, as behind a window or in another sequence, are skipped.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cbjax_kernels.attention.spec import AttentionSpec, Sinks

SMALLEST_BLOCK, LARGEST_BLOCK = 128, 512

Queries = Float[Array, "blocks batch kv_heads group block head_dim"]
Keys = Float[Array, "blocks batch kv_heads block head_dim"]


class Mask(NamedTuple):
    """Which keys each query sees. A key is seen from its column up to `seen_until`."""

    positions: Int[Array, "blocks batch block"]
    seen_until: Int[Array, "blocks batch block"]


def blockwise_attention(
    spec: AttentionSpec,
    q: Float[Array, "batch length kv_heads group head_dim"],
    k: Float[Array, "batch length kv_heads head_dim"],
    v: Float[Array, "batch length kv_heads head_dim"],
    positions: Int[Array, "batch length"],
    sinks: Sinks = None,
    *,
    seen_until: Int[Array, "batch length"] | None = None,
) -> Float[Array, "batch length kv_heads group head_dim"]:
    """Causal attention within segments, each of which starts at a position of 0.

    Args:
        seen_until: For each token, the column after the last token that attends to it. By default
            that is the end of its segment. So several continuations can follow one prefix.
    """
    batch, length = positions.shape
    # With eight blocks or more, little of those on the diagonal is wasted.
    count = -(-length // min(max(length // 8, SMALLEST_BLOCK), LARGEST_BLOCK))
    size = -(-length // count)
    size += -size % 8

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, count * size - length), *[(0, 0)] * (x.ndim - 2)])

    def in_blocks(x: Array) -> Array:
        return jnp.moveaxis(padded(x).reshape(batch, count, size, *x.shape[2:]), (1, 2), (0, -2))

    if seen_until is None:
        seen_until = _segment_ends(positions)
    # Every token sees itself, and so does padding, or its softmax would be NaN.
    seen_until = jnp.maximum(padded(seen_until), jnp.arange(count * size) + 1)
    by_column = Mask(padded(positions), seen_until)
    mask = Mask(*(x.reshape(batch, count, size).swapaxes(0, 1) for x in by_column))
    sinks = None if sinks is None else sinks.astype(jnp.float32)
    heads = _attend(spec, in_blocks(q), in_blocks(k), in_blocks(v), sinks, mask)
    return jnp.moveaxis(heads, (0, -2), (1, 2)).reshape(batch, -1, *q.shape[2:])[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(spec: AttentionSpec, q: Queries, k: Keys, v: Keys, sinks: Sinks, mask: Mask) -> Queries:
    return _forward(spec, q, k, v, sinks, mask)[0]


def _forward(
    spec: AttentionSpec, q: Queries, k: Keys, v: Keys, sinks: Sinks, mask: Mask
) -> tuple[Queries, Any]:
    """The results, and what the gradient needs: the inputs, and the logs of the softmax's sums."""

    # Results replace their queries. XLA would allocate every layer's array of zeros up front.
    def attend_block(heads: Queries, inputs: tuple[Array, ...]) -> tuple[Queries, Array]:
        i, key_blocks, num_seen = inputs
        queries = heads[i]

        def add_keys(step: Array, softmax: tuple[Array, ...]) -> tuple[Array, ...]:
            j = key_blocks[step]
            values, old_top, total = softmax
            scores = _scores(spec, _product("bhgqd,bhkd->bhgqk", queries, k[j]), mask, i, j)
            top = jnp.maximum(old_top, scores.max(axis=-1, keepdims=True))
            decay, weights = jnp.exp(old_top - top), jnp.exp(scores - top)
            values = values * decay + _product("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v[j])
            return values, top, total * decay + weights.sum(axis=-1, keepdims=True)

        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        if sinks is None:  # A finite top, so that a block with nothing visible gives no NaN.
            top, total = zeros + jnp.finfo(jnp.float32).min, zeros
        else:
            top, total = zeros + sinks[:, :, None, None], zeros + 1
        empty = jnp.zeros(queries.shape, jnp.float32), top, total
        values, top, total = lax.fori_loop(0, num_seen, add_keys, empty)
        return _with_block(heads, i, values / total), top + jnp.log(total)

    blocks = jnp.arange(len(q)), *_seen_blocks(spec, mask)
    heads, log_totals = lax.scan(attend_block, q, blocks)
    return heads, (q, k, v, sinks, mask, heads, log_totals)


def _backward(spec: AttentionSpec, kept: Any, of_heads: Queries) -> tuple[Any, ...]:
    """A name that starts with `of_` is the gradient of what follows."""
    q, k, v, sinks, mask, heads, log_totals = kept
    # What a softmax subtracts from the gradient of each of its weights.
    means = (of_heads.astype(jnp.float32) * heads).sum(axis=-1, keepdims=True)

    def pull_back_block(carry: Any, inputs: tuple[Array, ...]) -> tuple[Any, None]:
        i, key_blocks, num_seen, of_block, log_total, mean = inputs
        of_q, *of_kv = carry
        queries = of_q[i]

        def add_keys(step: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            j = key_blocks[step]
            of_queries, of_k, of_v = sums
            scores, pull_back = jax.vjp(
                lambda products: _scores(spec, products, mask, i, j),
                _product("bhgqd,bhkd->bhgqk", queries, k[j]),
            )
            weights = jnp.exp(scores - log_total)
            of_weights = _product("bhgqd,bhkd->bhgqk", of_block, v[j])
            of_products = pull_back(weights * (of_weights - mean))[0].astype(q.dtype)
            of_keys = _product("bhgqk,bhgqd->bhkd", of_products, queries)
            of_values = _product("bhgqk,bhgqd->bhkd", weights.astype(q.dtype), of_block)
            return (
                of_queries + _product("bhgqk,bhkd->bhgqd", of_products, k[j]),
                _with_block(of_k, j, of_k[j] + of_keys),
                _with_block(of_v, j, of_v[j] + of_values),
            )

        zeros = jnp.zeros(queries.shape, jnp.float32)
        of_queries, of_k, of_v = lax.fori_loop(0, num_seen, add_keys, (zeros, *of_kv))
        return (_with_block(of_q, i, of_queries), of_k, of_v), None

    # As above, the gradient replaces the queries, and the zeros are made from inputs.
    empty = q, 0 * k.astype(jnp.float32), 0 * v.astype(jnp.float32)
    blocks = jnp.arange(len(q)), *_seen_blocks(spec, mask), of_heads, log_totals, means
    (of_q, of_k, of_v), _ = lax.scan(pull_back_block, empty, blocks)
    of_sinks = None
    if sinks is not None:
        of_sinks = -(jnp.exp(sinks[:, :, None, None] - log_totals) * means).sum(axis=(0, 1, 4, 5))
    return of_q, of_k.astype(k.dtype), of_v.astype(v.dtype), of_sinks, None


_attend.defvjp(_forward, _backward)


def _with_block(x: Array, i: Array, block: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, block.astype(x.dtype), i, 0)


def _segment_ends(positions: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """For each token, the column at which the next segment starts."""
    length = positions.shape[1]
    is_last = jnp.roll(positions, -1, axis=1) == 0
    ends = jnp.where(is_last, jnp.arange(length) + 1, length)
    return lax.cummin(ends, axis=1, reverse=True)


def _seen_blocks(
    spec: AttentionSpec, mask: Mask
) -> tuple[Int[Array, "blocks blocks"], Int[Array, "blocks"]]:
    """For each block of queries: the blocks of keys with the seen ones first, and how many."""
    count, _, size = mask.positions.shape

    def seen_by(i: Array, positions: Int[Array, "batch block"]) -> Bool[Array, "blocks"]:
        # The queries that may see an earlier block's key are the first so many of this block.
        num_queries = mask.seen_until - i * size
        is_seen = num_queries > 0
        if spec.window is not None:
            lowest = lax.cummin(positions, axis=1)
            nearest = jnp.take_along_axis(lowest[None], num_queries.clip(1, size) - 1, axis=2)
            is_seen &= nearest - mask.positions < spec.window
        return is_seen.any(axis=(1, 2)) & (jnp.arange(count) <= i)

    is_seen = jax.vmap(seen_by)(jnp.arange(count), mask.positions)
    return jnp.argsort(~is_seen, axis=1), is_seen.sum(axis=1)


def _scores(spec: AttentionSpec, products: Array, mask: Mask, i: Array, j: Array) -> Array:
    """Of the queries in block `i` for the keys in block `j`. Those not visible are -inf."""
    scores = products * spec.scale
    if spec.soft_cap is not None:
        scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
    size = mask.positions.shape[2]
    query = i * size + jnp.arange(size)[:, None]
    key = j * size + jnp.arange(size)
    visible = (key <= query) & (query < mask.seen_until[j][:, None])
    if spec.window is not None:
        visible &= mask.positions[i][:, :, None] - mask.positions[j][:, None] < spec.window
    return jnp.where(visible[:, None, None], scores, -jnp.inf)


def _product(subscripts: str, x: Array, y: Array) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=jnp.float32)
