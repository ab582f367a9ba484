"""Attention for one new token per sequence.

The plan cuts long contexts into splits in proportion to their real lengths. One warpgroup runs
each (split, KV head) and issues its own copies. A sequence in one split gets its result at once;
the others leave partial results, which a second, small kernel merges in a fixed order.

The products are transposed, K @ Q.T and V.T @ P.T, so that keys fill the 64 rows that the tensor
cores demand and the query group is padded only to 8 columns.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.attention.mosaic.sources import PoolSource, fetch
from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, Rows, Sinks
from cbjax_kernels.attention.tiles import spread_counts
from cbjax_kernels.mosaic import compute
from cbjax_kernels.mosaic.compute import LOWEST, WGMMA, Ref, div, full, iota, operand, panels, rem

BLOCK = 64  # Keys per pass of the inner loop.
MIN_SPLIT = 2  # Blocks. Below this a split's set-up outweighs its work.
MERGE_UNROLL = 4  # Partial results loaded together, to hide the latency of global memory.

Carry = tuple[list[Array], Array, Array]


class Work(NamedTuple):
    """The plan. Both tables list the longest sequences first, and are padded with zeros.

    Attributes:
        splits: (row, slot, first key, end of keys, first block, end of blocks, row's splits).
        merges: (row, first split, end of splits) for each sequence with several splits.
    """

    splits: Array
    merges: Array


def resident(spec: AttentionSpec) -> int:
    """Warpgroups whose registers and buffers fit one multiprocessor together."""
    return 3 if spec.head_dim < 256 else 2


@functools.partial(jax.jit, static_argnums=(0, 1))
def plan(spec: AttentionSpec, multiprocessors: int, rows: Rows) -> Work:
    row = jnp.argsort(-rows.kv_lens * rows.q_lens)
    end = (rows.kv_lens * rows.q_lens)[row]
    start = jnp.zeros_like(end) if spec.window is None else jnp.maximum(end - spec.window, 0)
    first_block = start // BLOCK
    blocks = (end + BLOCK - 1) // BLOCK - first_block

    # Each sequence gets its share of the splits that the card can run at once, and at least one.
    shares = max(multiprocessors * resident(spec) // spec.kv_heads, 2)
    fair = jnp.minimum(blocks * shares // jnp.maximum(blocks.sum(), 1), blocks // MIN_SPLIT)
    counts = jnp.where(blocks > 0, jnp.maximum(fair, 1), 0)
    i, nth, used = spread_counts(counts, len(row) + shares)
    bounds = (first_block[i] + blocks[i] * n // jnp.maximum(counts[i], 1) for n in (nth, nth + 1))
    splits = jnp.stack([row[i], rows.slots[row[i]], start[i], end[i], *bounds, counts[i]], axis=1)

    stops = jnp.cumsum(counts)
    merges = jnp.stack([row, stops - counts, stops], axis=1) * (counts > 1)[:, None]
    merges = merges[jnp.argsort(counts <= 1)[: shares // 2]]
    return Work((splits * used[:, None]).astype(jnp.int32), merges.astype(jnp.int32))


@functools.partial(jax.jit, static_argnums=0)
def attention(spec: AttentionSpec, work: Work, q: Heads, kv: PagedKV, sinks: Sinks = None) -> Heads:
    source = PoolSource(spec, BLOCK, *kv.pool.shape[2:])
    width, columns = source.width, pl.cdiv(spec.group, 8) * 8
    count = spec.head_dim // width
    stages = 2 if spec.head_dim <= 128 else 1
    ring = operand(q.dtype, stages, count, BLOCK, width)
    filled = plgpu.Barrier(num_arrivals=source.copies, num_barriers=stages)
    staging = plgpu.SMEM((count, columns, width), q.dtype)
    partial_shape = len(work.splits), spec.kv_heads, count + 1, width, columns
    padding = (0, 0), (0, columns - spec.group)

    out, partials = plgpu.kernel(
        functools.partial(_decode_kernel, source),
        out_type=(
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct(partial_shape, jnp.float32),
        ),
        scratch_types={
            "q_smem": operand(q.dtype, count, columns, width),
            "k_smem": ring,
            "v_smem": ring,
            "p_smem": operand(q.dtype, columns, BLOCK),
            "staging": staging,
            "q_filled": plgpu.Barrier(num_arrivals=count),
            "k_filled": filled,
            "v_filled": filled,
        },
        grid=(len(work.splits) * spec.kv_heads,),
        grid_names=("i",),
        compiler_params=compute.COMPILER_PARAMS,
    )(
        work.splits,
        jnp.pad(q, ((0, 0), *padding, (0, 0))),
        kv.pool,
        kv.table,
        kv.first_tile[None],
        None if sinks is None else jnp.pad(compute.sink_scores(sinks), padding),
    )

    out_ref = jax.new_ref(out)
    plgpu.kernel(
        functools.partial(_merge_kernel, out_ref),
        scratch_types={"staging": staging},
        grid=(len(work.merges) * spec.kv_heads,),
        grid_names=("i",),
        compiler_params=compute.COMPILER_PARAMS,
    )(work.merges, partials)
    return jax.freeze(out_ref)


def _decode_kernel(
    source: PoolSource,
    splits: Ref,
    q: Ref,
    pool: Ref,
    table: Ref,
    first_tile: Ref,
    sinks: Ref | None,
    out: Ref,
    partials: Ref,
    *,
    q_smem: Ref,
    k_smem: Ref,
    v_smem: Ref,
    p_smem: Ref,
    staging: Ref,
    q_filled: Ref,
    k_filled: Ref,
    v_filled: Ref,
) -> None:
    spec, stages = source.spec, k_smem.shape[0]
    count, columns, width = q_smem.shape
    split, head = div(lax.axis_index("i"), spec.kv_heads), rem(lax.axis_index("i"), spec.kv_heads)
    row, slot, start, end, lo, hi, row_splits = (splits[split, field] for field in range(7))

    def locate(index: Array) -> tuple[Ref, Ref]:
        return source.locate((pool, table, first_tile), slot, head, index, start, end)

    def spread(per_query: Array, rows: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_query, (rows, columns), [1]), WGMMA)

    def absorb_block(index: Array, carry: Carry) -> Carry:
        accs, top, totals = carry
        stage, refill = rem(index - lo, stages), pl.when(index + stages < hi)
        k, v = k_smem.at[stage], v_smem.at[stage]
        next_k, next_v = locate(index + stages)  # Early, so the table's latency hides in the wait.

        plgpu.barrier_wait(k_filled.at[stage])
        products = compute.sum_of_products(panels(k), [x.T for x in panels(q_smem)])
        refill(lambda: fetch(next_k, k, k_filled.at[stage]))
        scores, to_base2 = compute.cap_scores(spec, products)
        first, stop = start - index * BLOCK, end - index * BLOCK
        key = iota(scores.shape, 0)
        scores = jnp.where((key >= first) & (key < stop), scores * to_base2, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=0))
        decay, weights = jnp.exp2(top - new_top), jnp.exp2(scores - spread(new_top, BLOCK))
        p_smem.T[...] = compute.for_transposed_store(weights, q.dtype)
        plgpu.commit_smem()

        plgpu.barrier_wait(v_filled.at[stage])
        pl.when((first > 0) | (stop < BLOCK))(lambda: compute.zero_rows_outside(v, first, stop))
        gains = [compute.sum_of_products([panel.T], [p_smem.T]) for panel in panels(v)]
        refill(lambda: fetch(next_v, v, v_filled.at[stage]))
        accs = [acc * spread(decay, width) + gain for acc, gain in zip(accs, gains, strict=True)]
        # Summing over keys crosses warps, so it waits until the loop is over.
        return accs, new_top, totals * spread(decay, BLOCK) + weights

    @pl.when(lo < hi)
    def _() -> None:
        fetch(
            [[q.at[row, head, :, pl.ds(i * width, width)]] for i in range(count)], q_smem, q_filled
        )

        @pl.loop(lo, jnp.minimum(lo + stages, hi))
        def _(index: Array) -> None:
            k, v = locate(index)
            fetch(k, k_smem.at[index - lo], k_filled.at[index - lo])
            fetch(v, v_smem.at[index - lo], v_filled.at[index - lo])

        top, totals = full((columns,), LOWEST, WGMMA.reduce(0)), full((BLOCK, columns), 0)
        if sinks is not None:  # They belong to a sequence's first split.
            own = compute.load_vector(sinks.at[head], axis=1)
            top = compute.select(lo * BLOCK <= start, own, LOWEST, WGMMA.reduce(0))
            totals += 1 / BLOCK
        plgpu.barrier_wait(q_filled)
        empty = [full((width, columns), 0)] * count, top, totals
        accs, top, totals = lax.fori_loop(lo, hi, absorb_block, empty)
        total = totals.sum(axis=0)
        results = [acc * spread(1 / total, width) for acc in accs]
        pl.when(row_splits == 1)(lambda: _store_result(results, staging, out.at[row, head]))

        @pl.when(row_splits > 1)
        def _() -> None:
            for i, part in enumerate([*results, spread(top + jnp.log2(total), width)]):
                partials[split, head, i] = part


def _merge_kernel(out: Ref, merges: Ref, partials: Ref, *, staging: Ref) -> None:
    """`partials[split, head]` holds a result's panels, then the log2 of its softmax's sum."""
    count, columns, width = staging.shape
    kv_heads = out.shape[1]
    merge, head = div(lax.axis_index("i"), kv_heads), rem(lax.axis_index("i"), kv_heads)
    row, lo, hi = (merges[merge, field] for field in range(3))

    def load(split: Array) -> list[Array]:
        parts = panels(partials.at[jnp.minimum(split, hi - 1), head])
        *result, log_sum = (plgpu.load(part, layout=WGMMA, optimized=False) for part in parts)
        return [*result, log_sum + jnp.where(split < hi, 0.0, -jnp.inf)]

    def absorb_splits(i: Array, carry: Carry) -> Carry:
        accs, top, total = carry
        for *result, log_sum in [load(lo + i * MERGE_UNROLL + n) for n in range(MERGE_UNROLL)]:
            new_top = jnp.maximum(top, log_sum)
            decay, weight = jnp.exp2(top - new_top), jnp.exp2(log_sum - new_top)
            accs = [acc * decay + part * weight for acc, part in zip(accs, result, strict=True)]
            top, total = new_top, total * decay + weight
        return accs, top, total

    @pl.when(lo < hi)
    def _() -> None:
        zeros = full((width, columns), 0)
        empty = [zeros] * count, full((width, columns), LOWEST), zeros
        passes = div(hi - lo + MERGE_UNROLL - 1, MERGE_UNROLL)
        accs, _, total = lax.fori_loop(0, passes, absorb_splits, empty)
        _store_result([acc / total for acc in accs], staging, out.at[row, head])


def _store_result(results: list[Array], staging: Ref, out: Ref) -> None:
    """Writes [width, columns] panels to a [group, head_dim] result, less the padding."""
    group, width = out.shape[0], staging.shape[2]
    for result, panel in zip(results, panels(staging), strict=True):
        compute.store_unswizzled(panel.T, compute.for_transposed_store(result, out.dtype))
    plgpu.commit_smem()
    for i in range(len(results)):
        plgpu.copy_smem_to_gmem(staging.at[i, pl.ds(0, group)], out.at[:, pl.ds(i * width, width)])
    plgpu.wait_smem_to_gmem(0)
