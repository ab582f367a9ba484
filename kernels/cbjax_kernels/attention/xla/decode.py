"""Attention for a few new tokens per sequence: one, or up to a static width.

All sequences' blocks of keys form one list, and a single loop takes several of them a pass. So a
long sequence among short ones, or alone, costs no more than its keys.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, Sinks, decode_keys
from cbjax_kernels.attention.tiles import Tiles
from cbjax_kernels.attention.xla.blocks import Softmax, Source, Tiling
from cbjax_kernels.indexing import put, take
from cbjax_kernels.rows import Rows


def plan(spec: AttentionSpec, rows: Rows, width: int) -> Array:
    """A tile for each row, as `Tiles` stacked along the second axis."""
    first, (start, end) = jnp.arange(len(rows.slots)) * width, decode_keys(spec, rows)
    own_end = first + rows.q_lens
    tiles = Tiles(rows.slots, first, first, own_end, end - own_end, start, end, end)
    return jnp.stack(tiles, axis=1, dtype=jnp.int32)


def blocks_a_pass(tiling: Tiling, rows: int) -> int:
    """A pass costs the same however empty it is, so a small batch takes small ones."""
    return min(tiling.together, 2 * rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def attention(
    spec: AttentionSpec, tiling: Tiling, table: Array, q: Heads, kv: PagedKV, sinks: Sinks = None
) -> Heads:
    source = Source.paged(spec, kv, q.dtype, tiling.block)
    block, together, rows = source.block, blocks_a_pass(tiling, len(table)), Tiles(*table.T)
    by_row = q.reshape(len(table), -1, *q.shape[1:])
    stops = jnp.cumsum((rows.end + block - 1) // block - rows.start // block)
    empty = Softmax.empty((together, spec.kv_heads, by_row.shape[1], spec.group, spec.head_dim))

    # Results replace their queries. XLA would allocate every layer's array of zeros up front.
    def run_pass(i: Array, carry: tuple[Heads, Softmax]) -> tuple[Heads, Softmax]:
        heads, softmax = carry
        item = i * together + jnp.arange(together)
        row = (item[:, None] >= stops).sum(axis=1)  # Past the last row once the list is over.
        tiles, to_come = Tiles(*take(table, row).T), take(stops, row) - 1 - item
        first_key = ((tiles.end - 1) // block - to_come) * block
        softmax = softmax.absorb(spec, source, tiles, take(heads, row).swapaxes(1, 2), first_key)
        softmax = _merge(softmax, row)
        results = softmax.result(q.dtype, sinks)
        heads = put(heads, jnp.where(to_come == 0, row, len(table)), results)

        # The pass may end inside a row, which then goes on in the first place of the next.
        goes_on = ((item == item[0]) & (to_come[-1] > 0)).reshape(-1, 1, 1, 1, 1)
        return heads, jax.tree.map(lambda x, none: jnp.where(goes_on, x[-1], none), softmax, empty)

    passes = (stops[-1] + together - 1) // together
    return lax.fori_loop(0, passes, run_pass, (by_row, empty))[0].reshape(q.shape)


def _merge(parts: Softmax, row: Array) -> Softmax:
    """Gives each part the whole of its row's. A scatter's order of addition would vary on a GPU."""
    same = row[:, None] == row
    among = same.reshape(*same.shape, 1, 1, 1, 1)
    top = jnp.where(among, parts.top, -jnp.inf).max(axis=1)
    decay = jnp.exp(parts.top - top)
    # The product would spread a NaN to other rows, so that goes by way of the total.
    finite = jnp.isfinite(parts.values)
    total = jnp.where(finite.all(axis=-1, keepdims=True), parts.total * decay, jnp.nan)
    values = jnp.where(finite & jnp.isfinite(decay), parts.values * decay, 0)
    values = jnp.tensordot(same.astype(jnp.float32), values, 1, precision="highest")
    return Softmax(values, top, jnp.where(among, total, 0).sum(axis=1))
