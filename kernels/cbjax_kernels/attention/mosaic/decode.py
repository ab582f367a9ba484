"""Attention for a few new tokens per sequence: one, or up to a static `width`.

The plan cuts long contexts into splits in proportion to their real lengths. One warpgroup runs
each (split, KV head) and issues its own copies. A sequence in one split gets its result at once;
the others leave partial results, which a second, small kernel merges in a fixed order.

The products are transposed, K @ Q.T and V.T @ P.T, so that keys fill the 64 rows that the tensor
cores demand and the queries are padded only to 8 columns. Column `t * group + h` is head `h` of
token `t`.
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

from cbjax_kernels import mosaic
from cbjax_kernels.attention.mosaic.softmax import (
    LOWEST,
    Softmax,
    cap_scores,
    sink_scores,
    zero_rows_outside,
)
from cbjax_kernels.attention.mosaic.sources import VALUES, PoolSource, into, widened
from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, Sinks, decode_keys
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies, products, registers
from cbjax_kernels.mosaic.registers import WGMMA, Ref, div, full, iota, rem, spread
from cbjax_kernels.rows import Rows, spread_counts

BLOCK = 64  # Keys per pass of the inner loop.
MIN_SPLIT = 2  # Blocks. Below this a split's set-up outweighs its work.
MERGE_UNROLL = 4  # Partial results loaded together, to hide the latency of global memory.
FEWEST_SLOTS = 2  # Of the pipeline: one panel in use, and one on its way.


@dataclasses.dataclass(frozen=True)
class DecodeTiling:
    """How the decode kernel fits a card. A stage is a panel of K and one of V."""

    card: Card
    spec: AttentionSpec
    width: int
    stages: int
    fp8: bool = False

    @property
    def columns(self) -> int:
        return pl.cdiv(self.width * self.spec.group, 8) * 8

    @property
    def resident(self) -> int:
        """Warpgroups whose registers and buffers fit one multiprocessor together, if any does."""
        most = 3 if self.spec.head_dim < 256 else 2
        return next((n for n in range(most, 0, -1) if self._slots(n) >= FEWEST_SLOTS), 0)

    @property
    def depth(self) -> int:
        return min(self._slots(self.resident), (4 if self.fp8 else 2) * self.stages)

    @property
    def shares(self) -> int:
        """The splits that the card can run at once."""
        return max(self.card.multiprocessors * self.resident // self.spec.kv_heads, 2)

    def _slots(self, resident: int) -> int:
        """The widest panels that fit beside the queries, the weights and the result."""
        fixed = 2 * self.columns * (2 * self.spec.head_dim + BLOCK)
        fixed += mosaic.REDUCTION_BYTES + copies.BARRIER_BYTES
        panel = 2 * BLOCK * math.gcd(self.spec.head_dim, 128)
        room = self.card.shared_memory_each(resident) - fixed
        return (room - panel) // (panel // 2) if self.fp8 else room // panel


class Work(NamedTuple):
    """The decode kernel's plan. Its tables list the longest sequences first, padded with zeros.

    Attributes:
        splits: The fields of a `Split` for each.
        merges: (row, first split, end of splits) for each sequence with several splits.
    """

    splits: Array
    merges: Array


class Split(NamedTuple):
    """Blocks [lo, hi) of a sequence whose `new` tokens see keys [start, end) between them."""

    row: Array
    slot: Array
    new: Array
    start: Array
    end: Array
    lo: Array
    hi: Array
    row_splits: Array


class Scratch(NamedTuple):
    """Shared memory and barriers. `kv` is the pipeline's ring, and `p` has the weights.

    With a pool in FP8, `wide` has the panel of V that is in use.
    """

    q: Ref
    kv: Ref
    wide: Ref | None
    p: Ref
    staging: Ref
    q_filled: Ref
    kv_filled: Ref


@functools.partial(jax.jit, static_argnums=0)
def plan(tiling: DecodeTiling, rows: Rows) -> Work:
    start, end = decode_keys(tiling.spec, rows)
    row = jnp.argsort(-end)
    start, end, first_block = start[row], end[row], start[row] // BLOCK
    blocks = (end + BLOCK - 1) // BLOCK - first_block

    # Each sequence gets its share of the splits that the card can run at once, and at least one.
    shares = tiling.shares
    fair = jnp.minimum(blocks * shares // jnp.maximum(blocks.sum(), 1), blocks // MIN_SPLIT)
    counts = jnp.where(blocks > 0, jnp.maximum(fair, 1), 0)
    i, nth, used = spread_counts(counts, len(row) + shares)
    lo, hi = (first_block[i] + blocks[i] * n // jnp.maximum(counts[i], 1) for n in (nth, nth + 1))
    own = row[i]
    split = Split(own, rows.slots[own], rows.q_lens[own], start[i], end[i], lo, hi, counts[i])
    splits = jnp.stack(split, axis=1) * used[:, None]

    stops = jnp.cumsum(counts)
    merges = jnp.stack([row, stops - counts, stops], axis=1) * (counts > 1)[:, None]
    merges = merges[jnp.argsort(counts <= 1)[: shares // 2]]
    return Work(splits.astype(jnp.int32), merges.astype(jnp.int32))


@functools.partial(jax.jit, static_argnums=0)
def attention(
    tiling: DecodeTiling, work: Work, q: Heads, kv: PagedKV, sinks: Sinks = None
) -> Heads:
    card, spec, columns, depth = tiling.card, tiling.spec, tiling.columns, tiling.depth
    _, _, page_size, lanes = kv.pool.shape
    panel, strip = math.gcd(lanes, 128), math.gcd(BLOCK, page_size)
    count = spec.head_dim // panel
    scratch = Scratch(
        q=copies.operand(card, q.dtype, count, columns, panel),
        kv=copies.operand(card, kv.pool.dtype, depth, BLOCK, panel, strip=strip),
        wide=copies.operand(card, q.dtype, BLOCK, panel) if tiling.fp8 else None,
        p=copies.operand(card, q.dtype, columns, BLOCK, strip=BLOCK),
        staging=plgpu.SMEM((count, columns, panel), q.dtype),
        q_filled=copies.barriers(card, count),
        kv_filled=copies.barriers(card, BLOCK // strip, depth),
    )
    partial_shape = len(work.splits), spec.kv_heads, count + 1, panel, columns
    padding = (0, 0), (0, columns - tiling.width * spec.group)
    queries = q.reshape(-1, tiling.width, *q.shape[1:]).swapaxes(1, 2)
    queries = jnp.pad(lax.collapse(queries, 2, 4), ((0, 0), *padding, (0, 0)))
    if sinks is not None:
        sinks = jnp.pad(jnp.tile(sink_scores(sinks), tiling.width), padding)

    out, partials = mosaic.kernel(
        card,
        _decode_kernel,
        tiling,
        out_type=(
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct(partial_shape, jnp.float32),
        ),
        scratch=scratch,
        blocks=len(work.splits) * spec.kv_heads,
        reduction_bytes=mosaic.REDUCTION_BYTES,
    )(work.splits, queries, (kv.pool, kv.table, kv.first_tile[None]), sinks)

    out_ref = jax.new_ref(out)
    mosaic.kernel(
        card,
        _merge_kernel,
        tiling,
        out_ref,
        scratch=scratch.staging,
        blocks=len(work.merges) * spec.kv_heads,
    )(work.merges, partials)
    return jax.freeze(out_ref)


def _decode_kernel(
    tiling: DecodeTiling,
    splits: Ref,
    q: Ref,
    kv: tuple[Ref, Ref, Ref],
    sinks: Ref | None,
    out: Ref,
    partials: Ref,
    smem: Scratch,
) -> None:
    card, spec = tiling.card, tiling.spec
    count, columns, panel = smem.q.shape
    number, head = (
        div(mosaic.block_index(), spec.kv_heads),
        rem(mosaic.block_index(), spec.kv_heads),
    )
    split = Split(*(splits[number, field] for field in range(len(Split._fields))))
    source = PoolSource(spec, BLOCK, panel, kv, split.slot, head, split.start, split.end)

    def panel_copies(index: Array, part: int, slot: Array | int) -> list[copies.Copy]:
        return into(smem.kv.at[slot], source.strips(index, *divmod(part, count)))

    ring = copies.Pipeline(
        card, tiling.depth, 2 * count, split.lo, split.hi, panel_copies, smem.kv_filled, tiling.fp8
    )

    def per_key(x: Array) -> Array:
        return spread(x, (BLOCK, columns), axis=1)

    def per_output(x: Array) -> Array:
        return spread(x, (panel, columns), axis=1)

    def visible(first_key: Array) -> Array:
        key = first_key + iota((BLOCK, columns), 0)
        if tiling.width == 1:
            return (key >= split.start) & (key < split.end)
        age = split.end - split.new + div(iota(key.shape, 1), spec.group) - key
        seen = (key >= split.start) & (key < split.end) & (age >= 0)
        return seen if spec.window is None else seen & (age < spec.window)

    def keys(slot: Array) -> Ref | Array:
        if not tiling.fp8:
            return smem.kv.at[slot]
        # As a left factor, K can stay in registers.
        bits = plgpu.load(smem.kv.at[slot], layout=products.left_layout(card))
        return registers.widen_fp8(card, bits).astype(q.dtype)

    def absorb_block(index: Array, softmax: Softmax) -> Softmax:
        accs, top, totals = softmax
        terms = []
        for i in range(count):
            with ring.take(index, i) as slot:
                terms.append(products.sum_of_products(card, [(keys(slot), smem.q.at[i].T)]))
        scores, to_base2 = cap_scores(spec, functools.reduce(jnp.add, terms))
        scores = jnp.where(visible(index * BLOCK), scores * to_base2, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=0))
        decay, weights = jnp.exp2(top - new_top), jnp.exp2(scores - per_key(new_top))
        smem.p.T[...] = registers.for_transposed_store(weights, q.dtype)
        copies.commit(card)

        new_accs = []
        for i, acc in enumerate(accs):
            with ring.take(index, VALUES * count + i) as slot:
                v = widened(card, smem.kv.at[slot], smem.wide)
                zero_rows_outside(card, v, split.start - index * BLOCK, split.end - index * BLOCK)
                gain = products.sum_of_products(card, [(v.T, smem.p.T)])
            new_accs.append(acc * per_output(decay) + gain)
        # Summing over keys crosses warps, so it waits until the loop is over.
        return new_accs, new_top, totals * per_key(decay) + weights

    @pl.when(split.lo < split.hi)
    def _() -> None:
        queries = [q.at[split.row, head, :, pl.ds(i * panel, panel)] for i in range(count)]
        ring.fill([(x, smem.q.at[i]) for i, x in enumerate(queries)], smem.q_filled)
        # The total starts at 1 for a sink. Under LOWEST, it vanishes with the first visible key.
        top, totals = full((columns,), LOWEST, WGMMA.reduce(0)), full((BLOCK, columns), 1 / BLOCK)
        if sinks is not None:  # They belong to a sequence's first split.
            own = registers.load_vector(sinks.at[head], axis=1)
            top = registers.select(split.lo * BLOCK <= split.start, own, LOWEST, WGMMA.reduce(0))
        empty = [full((panel, columns), 0)] * count, top, totals
        accs, top, totals = lax.fori_loop(split.lo, split.hi, absorb_block, empty)
        total = totals.sum(axis=0)
        results = [acc * per_output(1 / total) for acc in accs]

        @pl.when(split.row_splits == 1)
        def _() -> None:
            _store_result(tiling, results, smem.staging, out, split.row, head)

        @pl.when(split.row_splits > 1)
        def _() -> None:
            for i, part in enumerate([*results, per_output(top + jnp.log2(total))]):
                registers.store_unoptimized(partials.at[number, head, i], part)


def _merge_kernel(tiling: DecodeTiling, out: Ref, merges: Ref, partials: Ref, staging: Ref) -> None:
    """`partials[split, head]` holds a result's panels, then the log2 of its softmax's sum."""
    count, columns, panel = staging.shape
    kv_heads = out.shape[1]
    merge, head = div(mosaic.block_index(), kv_heads), rem(mosaic.block_index(), kv_heads)
    row, lo, hi = (merges[merge, field] for field in range(3))
    # Wide results would fill the registers.
    unroll = MERGE_UNROLL if (count + 1) * panel * columns <= 4096 else 1

    def load(split: Array) -> list[Array]:
        own = partials.at[jnp.minimum(split, hi - 1), head]
        *result, log_sum = (
            plgpu.load(own.at[i], layout=WGMMA, optimized=False) for i in range(count + 1)
        )
        return [*result, log_sum + jnp.where(split < hi, 0.0, -jnp.inf)]

    def absorb_splits(i: Array, softmax: Softmax) -> Softmax:
        accs, top, total = softmax
        for *result, log_sum in [load(lo + i * unroll + n) for n in range(unroll)]:
            new_top = jnp.maximum(top, log_sum)
            decay, weight = jnp.exp2(top - new_top), jnp.exp2(log_sum - new_top)
            accs = [acc * decay + part * weight for acc, part in zip(accs, result, strict=True)]
            top, total = new_top, total * decay + weight
        return accs, top, total

    @pl.when(lo < hi)
    def _() -> None:
        zeros = full((panel, columns), 0)
        empty = [zeros] * count, full((panel, columns), LOWEST), zeros
        passes = div(hi - lo + unroll - 1, unroll)
        accs, _, total = lax.fori_loop(0, passes, absorb_splits, empty)
        _store_result(tiling, [acc / total for acc in accs], staging, out, row, head)


def _store_result(
    tiling: DecodeTiling, results: list[Array], staging: Ref, out: Ref, row: Array, head: Array
) -> None:
    """Writes [panel, columns] results to a row's tokens in `out`, less the padding."""
    group, panel = tiling.spec.group, staging.shape[2]
    for i, result in enumerate(results):
        transposed = registers.for_transposed_store(result, out.dtype)
        registers.store_unoptimized(staging.at[i].T, transposed)
    copies.commit(tiling.card)
    for token in range(tiling.width):
        for i in range(len(results)):
            target = out.at[row * tiling.width + token, head, :, pl.ds(i * panel, panel)]
            copies.store(tiling.card, staging.at[i, pl.ds(token * group, group)], target)
    copies.finish_stores(tiling.card)
