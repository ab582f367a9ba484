"""Attention for any number of new tokens: a few tiles of queries at a time loop over their keys."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Sinks
from cbjax_kernels.attention.tiles import Tiles, plan_tiles
from cbjax_kernels.attention.xla.blocks import Softmax, Source, Tiling
from cbjax_kernels.indexing import put, take
from cbjax_kernels.rows import Rows


def plan(
    spec: AttentionSpec, tiling: Tiling, rows: Rows, tokens: int, paged: bool
) -> tuple[Tiling, Array, Array]:
    """The tiling as it fits the batch, `Tiles` stacked, and the passes that cover those in use."""
    size = min(tiling.size, tokens)
    tiles = plan_tiles(rows, tokens=tokens, size=size, align=1, window=spec.window, paged=paged)
    together = min(tiling.together, len(tiles.end))
    table = jnp.pad(jnp.stack(tiles), ((0, 0), (0, -len(tiles.end) % together)))
    passes = ((tiles.end > 0).sum() + together - 1) // together
    return Tiling(together, size, tiling.block), table, passes


@functools.partial(jax.jit, static_argnums=(0, 1))
def flat_attention(
    spec: AttentionSpec,
    tiling: Tiling,
    table: Array,
    passes: Array,
    q: Heads,
    k: KeysOrValues,
    v: KeysOrValues,
    sinks: Sinks = None,
) -> Heads:
    return _attend(spec, tiling, table, passes, q, Source.flat(k, v, tiling.block), sinks)


@functools.partial(jax.jit, static_argnums=(0, 1))
def paged_attention(
    spec: AttentionSpec,
    tiling: Tiling,
    table: Array,
    passes: Array,
    q: Heads,
    kv: PagedKV,
    sinks: Sinks = None,
) -> Heads:
    source = Source.paged(spec, kv, q.dtype, tiling.block)
    return _attend(spec, tiling, table, passes, q, source, sinks)


def _attend(
    spec: AttentionSpec,
    tiling: Tiling,
    table: Array,
    passes: Array,
    q: Heads,
    source: Source,
    sinks: Sinks,
) -> Heads:
    block = source.block

    # Results replace their queries. XLA would allocate every layer's array of zeros up front.
    def run_pass(i: Array, heads: Heads) -> Heads:
        tiles = Tiles(*lax.dynamic_slice_in_dim(table, i * tiling.together, tiling.together, 1))
        token = tiles.first[:, None] + jnp.arange(tiling.size)
        queries, base = take(heads, token).swapaxes(1, 2), tiles.start // block * block
        softmax = lax.fori_loop(
            0,
            ((tiles.end - base + block - 1) // block).max(),
            lambda n, softmax: softmax.absorb(spec, source, tiles, queries, base + n * block),
            Softmax.empty(queries.shape),
        )
        owned = jnp.where(token < tiles.own_end[:, None], token, len(q))
        return put(heads, owned, softmax.result(q.dtype, sinks))

    return lax.fori_loop(0, passes, run_pass, q)
