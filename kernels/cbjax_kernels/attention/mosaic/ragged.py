"""Attention for any number of new tokens per sequence, from the pool or from flat K and V.

A thread block serves one tile of queries for up to 8 heads of one KV head. Its third warpgroup
streams K and V into shared memory. The other two each hold 64 rows of queries and take turns on
the tensor cores, so that the softmax of one hides behind the products of the other.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.attention.mosaic.sources import Block, FlatSource, PoolSource, fetch
from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Rows, Sinks
from cbjax_kernels.attention.tiles import Tiles, plan_tiles
from cbjax_kernels.mosaic import compute
from cbjax_kernels.mosaic.compute import (
    LOWEST,
    WGMMA,
    WGMMA_ROWS,
    Ref,
    div,
    full,
    iota,
    operand,
    panels,
    rem,
)

CONSUMERS = 2
STAGES = 2
ALIGN = 8  # A copy into tensor-core layout moves whole groups of 8 rows.

Carry = tuple[list[Array], Array, Array]


class Scratch(NamedTuple):
    """Shared memory and barriers. `q`, `rows`, `q_filled` and `turn` have one entry a consumer."""

    q: Ref  # Holds the result too, once the queries are used up.
    k: Ref
    v: Ref
    rows: Ref  # Unswizzled, so that single rows can be copied out.
    q_filled: Ref
    k_filled: Ref
    v_filled: Ref
    k_free: Ref
    v_free: Ref
    v_landed: Ref  # For a block of V that is cleaned before it counts as filled.
    turn: Ref


def packed_heads(spec: AttentionSpec) -> int:
    """Query heads in a consumer's 64 rows, chosen so that no row is padding in any group."""
    return math.gcd(spec.group, WGMMA_ROWS // ALIGN)


def span(spec: AttentionSpec) -> int:
    """Tokens per consumer: its row `h * span + t` is head `h` of token `t`."""
    return WGMMA_ROWS // packed_heads(spec)


def block_size(spec: AttentionSpec) -> int:
    """Keys per pass of the inner loop: as many as shared memory and registers allow."""
    return 128 if spec.head_dim <= 128 else 64


def plan(spec: AttentionSpec, rows: Rows, tokens: int, paged: bool) -> Array:
    size = CONSUMERS * span(spec)
    tiles = plan_tiles(rows, tokens=tokens, size=size, align=ALIGN, window=spec.window, paged=paged)
    return jnp.stack(tiles, axis=1, dtype=jnp.int32)


@functools.partial(jax.jit, static_argnums=0)
def paged_attention(
    spec: AttentionSpec, tiles: Array, q: Heads, kv: PagedKV, sinks: Sinks = None
) -> Heads:
    source = PoolSource(spec, block_size(spec), *kv.pool.shape[2:])
    return _launch(source, tiles, q, sinks, kv.pool, kv.table, kv.first_tile[None])


@functools.partial(jax.jit, static_argnums=0)
def flat_attention(
    spec: AttentionSpec,
    tiles: Array,
    q: Heads,
    k: KeysOrValues,
    v: KeysOrValues,
    sinks: Sinks = None,
) -> Heads:
    source = FlatSource(spec, block_size(spec))
    return _launch(source, tiles, q, sinks, *(_as_matrix(x, source.block) for x in (k, v)))


def _as_matrix(x: Array, min_rows: int) -> Array:
    """A copy may run past an array's end, but may not be larger than the array."""
    return jnp.pad(x.reshape(len(x), -1), ((0, max(min_rows - len(x), 0)), (0, 0)))


def _launch(
    source: PoolSource | FlatSource, tiles: Array, q: Heads, sinks: Sinks, *kv: Array
) -> Heads:
    spec, width = source.spec, source.width
    count, packed = spec.head_dim // width, packed_heads(spec)
    queries = _as_matrix(q, span(spec))
    ring = operand(q.dtype, STAGES, count, source.block, width)
    filled = plgpu.Barrier(num_arrivals=source.copies, num_barriers=STAGES)
    free = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=STAGES)
    scratch = Scratch(
        q=operand(q.dtype, CONSUMERS, count, WGMMA_ROWS, width),
        k=ring,
        v=ring,
        rows=plgpu.SMEM((CONSUMERS, WGMMA_ROWS, width), q.dtype),
        q_filled=plgpu.Barrier(num_arrivals=count * packed, num_barriers=CONSUMERS),
        k_filled=filled,
        v_filled=filled,
        k_free=free,
        v_free=free,
        v_landed=plgpu.Barrier(num_arrivals=source.copies),
        turn=plgpu.Barrier(num_barriers=CONSUMERS),
    )
    packs = spec.kv_heads * spec.group // packed
    if sinks is not None:  # One for each of a consumer's rows.
        sinks = jnp.repeat(compute.sink_scores(sinks), span(spec)).reshape(packs, WGMMA_ROWS)

    def ragged_kernel(tiles: Ref, q: Ref, sinks: Ref | None, /, *refs: Ref, **buffers: Ref) -> None:
        *kv, out = refs
        i, warpgroup = lax.axis_index("i"), lax.axis_index("warpgroup")
        tile = Tiles(*(tiles[div(i, packs), field] for field in range(len(Tiles._fields))))
        task = Task(source, tile, first_head=rem(i, packs) * packed, scratch=Scratch(**buffers))
        pl.when((warpgroup == CONSUMERS) & (tile.end > 0))(lambda: _produce(task, kv))
        consume = functools.partial(_consume, task, warpgroup, q, sinks, out)
        pl.when((warpgroup < CONSUMERS) & (tile.end > 0))(consume)

    out = plgpu.kernel(
        ragged_kernel,
        out_type=jax.ShapeDtypeStruct(queries.shape, q.dtype),
        scratch_types=scratch._asdict(),
        grid=(len(tiles) * packs,),
        grid_names=("i",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=compute.COMPILER_PARAMS,
    )(tiles, queries, sinks, *kv)
    return out[: len(q)].reshape(q.shape)


@dataclasses.dataclass(frozen=True)
class Task:
    """What one thread block does."""

    source: PoolSource | FlatSource
    tile: Tiles
    first_head: Array
    scratch: Scratch

    def blocks(self) -> tuple[Array, Array]:
        block = self.source.block
        return div(self.tile.start, block), div(self.tile.end + block - 1, block)

    def locate(self, kv: Ref, index: Array) -> tuple[Block, Block]:
        source, tile = self.source, self.tile
        head = div(self.first_head, source.spec.group)
        if isinstance(source, FlatSource):
            return source.locate(kv, head, index * source.block - tile.shift)
        return source.locate(kv, tile.slot, head, index, tile.start, tile.end)

    def columns(self, head: int, panel: int) -> pl.Slice:
        """Where a panel of one of this task's heads lies in the queries and the result."""
        width = self.source.width
        return pl.ds((self.first_head + head) * self.source.spec.head_dim + panel * width, width)


def _produce(task: Task, kv: Ref) -> None:
    plgpu.set_max_registers(56, action="decrease")
    smem, tile, block = task.scratch, task.tile, task.source.block
    lo, hi = task.blocks()

    @pl.loop(lo, hi)
    def _(index: Array) -> None:
        stage, if_reused = rem(index - lo, STAGES), pl.when(index - lo >= STAGES)
        k, v = task.locate(kv, index)
        if_reused(lambda: plgpu.barrier_wait(smem.k_free.at[stage]))
        fetch(k, smem.k.at[stage], smem.k_filled.at[stage])
        if_reused(lambda: plgpu.barrier_wait(smem.v_free.at[stage]))
        first, stop = tile.start - index * block, tile.written - index * block
        clean = (first <= 0) & (stop >= block)
        pl.when(clean)(lambda: fetch(v, smem.v.at[stage], smem.v_filled.at[stage]))

        @pl.when(~clean)
        def _() -> None:
            fetch(v, smem.v.at[stage], smem.v_landed)
            plgpu.barrier_wait(smem.v_landed)
            compute.zero_rows_outside(smem.v.at[stage], first, stop)
            for _ in range(task.source.copies):
                plgpu.barrier_arrive(smem.v_filled.at[stage])

    @pl.loop(jnp.maximum(hi - STAGES, lo), hi)
    def _(index: Array) -> None:  # Every completed phase of a barrier has to be awaited.
        plgpu.barrier_wait(smem.k_free.at[rem(index - lo, STAGES)])
        plgpu.barrier_wait(smem.v_free.at[rem(index - lo, STAGES)])


def _consume(task: Task, me: Array, q: Ref, sinks: Ref | None, out: Ref) -> None:
    plgpu.set_max_registers(224, action="increase")
    smem, tile, spec, block = task.scratch, task.tile, task.source.spec, task.source.block
    _, count, _, width = smem.q.shape
    tokens = span(spec)
    token = pl.multiple_of(tile.first + me * tokens, ALIGN)
    lo, hi = task.blocks()

    def pass_turn() -> None:
        plgpu.barrier_arrive(smem.turn.at[1 - me])

    def spread(per_row: Array, columns: int) -> Array:
        return lax.broadcast_in_dim(per_row, (WGMMA_ROWS, columns), [0])

    def mask(scores: Array, first_key: Array) -> Array:
        key = first_key + iota(scores.shape, 1)
        age = token + tile.shift + (iota(scores.shape, 0) & (tokens - 1)) - key
        visible = (age >= 0) & (key >= tile.start)
        if spec.window is not None:
            visible &= age < spec.window
        return jnp.where(visible, scores, -jnp.inf)

    def absorb_block(index: Array, carry: Carry, masked: bool) -> Carry:
        accs, top, total = carry
        stage = rem(index - lo, STAGES)
        plgpu.barrier_wait(smem.k_filled.at[stage])
        keys = [panel.T for panel in panels(smem.k.at[stage])]
        products = compute.sum_of_products(panels(smem.q.at[me]), keys, meanwhile=pass_turn)
        plgpu.barrier_arrive(smem.k_free.at[stage])

        scores, to_base2 = compute.cap_scores(spec, products)
        if masked:
            scores = mask(scores, index * block)
        new_top = jnp.maximum(top, scores.max(axis=1) * to_base2)
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores * to_base2 - spread(new_top, block))
        accs = [acc * spread(decay, width) for acc in accs]
        total = total * decay + weights.sum(axis=1)
        # Keeps the compiler from sinking the softmax below the wait for the turn.
        accs, weights, top, total = lax.optimization_barrier(
            (accs, weights.astype(q.dtype), new_top, total)
        )

        plgpu.barrier_wait(smem.v_filled.at[stage])
        plgpu.barrier_wait(smem.turn.at[me])
        accs = compute.add_products(accs, lambda i: (weights, smem.v.at[stage, i]))
        plgpu.barrier_arrive(smem.v_free.at[stage])
        return accs, top, total

    rows = pl.ds(token, tokens)
    heads = range(packed_heads(spec))
    queries = [[q.at[rows, task.columns(head, i)] for head in heads] for i in range(count)]
    fetch(queries, smem.q.at[me], smem.q_filled.at[me])
    pl.when(me == 1)(pass_turn)
    plgpu.barrier_wait(smem.q_filled.at[me])
    plgpu.barrier_wait(smem.turn.at[me])

    # Only the blocks at either end need a mask: every query of the tile sees all of the others.
    edge, inner = (functools.partial(absorb_block, masked=masked) for masked in (True, False))
    seen_by_all = tile.start
    if spec.window is not None:
        seen_by_all = jnp.maximum(seen_by_all, tile.end - spec.window)
    inner_lo = jnp.minimum(div(seen_by_all + block - 1, block), hi)
    inner_hi = jnp.clip(div(tile.own_start + tile.shift + 1, block), inner_lo, hi)
    top, total = (full((WGMMA_ROWS,), x, WGMMA.reduce(1)) for x in (LOWEST, 0))
    if sinks is not None:
        top = compute.load_vector(sinks.at[div(task.first_head, len(heads))], axis=0)
        total += 1
    carry: Carry = [full((WGMMA_ROWS, width), 0)] * count, top, total
    carry = lax.fori_loop(lo, inner_lo, edge, carry)
    carry = lax.fori_loop(inner_lo, inner_hi, inner, carry)
    accs, _, total = lax.fori_loop(inner_hi, hi, edge, carry)
    pl.when(me == 0)(pass_turn)
    results = [(acc * spread(1 / total, width)).astype(q.dtype) for acc in accs]
    _store(task, me, token, results, out)


def _store(task: Task, me: Array, token: Array, results: list[Array], out: Ref) -> None:
    """Writes the rows of a consumer's result that belong to the tile's sequence."""
    smem, tile, spec = task.scratch, task.tile, task.source.spec
    tokens, heads = span(spec), range(packed_heads(spec))
    owns_all = (token >= tile.own_start) & (token + tokens <= tile.own_end)

    @pl.when(owns_all)
    def _() -> None:
        for i, result in enumerate(results):
            smem.q[me, i] = result
        plgpu.commit_smem()
        for i in range(len(results)):
            for head in heads:
                rows = smem.q.at[me, i, pl.ds(head * tokens, tokens)]
                plgpu.copy_smem_to_gmem(rows, out.at[pl.ds(token, tokens), task.columns(head, i)])
        plgpu.wait_smem_to_gmem(0)

    def store_row(panel: int, t: Array) -> None:
        for head in heads:
            row = smem.rows.at[me, pl.ds(head * tokens + t - token, 1)]
            plgpu.copy_smem_to_gmem(row, out.at[pl.ds(t, 1), task.columns(head, panel)])

    @pl.when(~owns_all)
    def _() -> None:  # There is no masked store, and the other rows are a neighbour's.
        owned = jnp.maximum(token, tile.own_start), jnp.minimum(token + tokens, tile.own_end)
        for i, result in enumerate(results):
            smem.rows[me] = result
            plgpu.commit_smem()
            pl.loop(*owned)(functools.partial(store_row, i))
            plgpu.wait_smem_to_gmem(0)
