"""Attention for a few new tokens per sequence: one, or up to a static `width`.

The plan cuts long contexts into splits in proportion to their real lengths. One warpgroup runs
each (split, KV head) and issues its own copies. A sequence in one split gets its result at once.
Other splits leave partial results, which the last of them to finish merges in a fixed order.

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
from cbjax_kernels.attention.mosaic import new_tokens
from cbjax_kernels.attention.mosaic.new_tokens import Projected
from cbjax_kernels.attention.mosaic.softmax import (
    LOWEST,
    Softmax,
    cap_scores,
    sink_scores,
    zero_rows_outside,
)
from cbjax_kernels.attention.mosaic.sources import VALUES, PoolSource, into, widened
from cbjax_kernels.attention.mosaic.splits import BLOCK, DecodeTiling, Split, Work
from cbjax_kernels.attention.pool import Attended, Counters, PagedKV
from cbjax_kernels.attention.spec import Heads, Sinks
from cbjax_kernels.mosaic import copies, handoff, products, registers
from cbjax_kernels.mosaic.registers import WGMMA, Ref, div, full, iota, rem, spread

# The numbers of partial results that are loaded together, to hide the latency of global memory.
# More would take the registers that three thread blocks on a multiprocessor need.
MERGED_AT_ONCE = 4096
WIDENED_AT_ONCE = 64  # Columns of K in FP8.


class Scratch(NamedTuple):
    """Shared memory and barriers. `kv` is the pipeline's ring, and `p` has the weights.

    With a pool in FP8, `wide` has the panel of V that is in use.
    """

    q: Ref
    kv: Ref
    wide: Ref | None
    p: Ref
    staging: Ref
    ticket: Ref
    kv_filled: Ref


class Arrays(NamedTuple):
    """The kernel's arrays in global memory.

    Attributes:
        partials: For each split and KV head, a result's panels; and the log2 of its softmax's sum.
        counters: At a sequence's first partial result, how many of its splits have finished.
    """

    projected: Projected
    kv: tuple[Ref, Ref, Ref]
    sinks: Ref | None
    out: Ref
    partials: Ref
    counters: Ref


@functools.partial(jax.jit, static_argnums=0)
def attention(
    tiling: DecodeTiling,
    work: Work,
    projected: Projected,
    kv: PagedKV,
    counters: Counters,
    sinks: Sinks = None,
    out: Heads | None = None,
) -> Attended:
    """Attends for the rows of a plan, and leaves the other tokens of `out` as they are.

    If `projected` has positions, the kernel first stores each row's new K and V. If not, it needs
    only the queries, and the pool has to hold the rest.
    """
    card = tiling.card
    spec = tiling.spec
    dtype = projected.qkv.dtype
    scratch = _scratch(tiling, dtype, kv.pool)
    panels, columns, panel = scratch.q.shape
    assert tiling.shares * spec.kv_heads <= len(counters)
    if sinks is not None:
        padding = (0, 0), (0, columns - tiling.width * spec.group)
        sinks = jnp.pad(jnp.tile(sink_scores(sinks), tiling.width), padding)

    # A kernel changes in place the references that it closes over.
    stores_kv = projected.positions is not None
    new_pool = jax.new_ref(kv.pool) if stores_kv else None
    old_out = None if out is None else jax.new_ref(out)
    counters_ref = jax.new_ref(counters)
    blocks = min(len(work.splits) * spec.kv_heads, card.multiprocessors * tiling.resident)

    def decode_kernel(
        work: Work, given: Arrays, new_out: Ref, partials: Ref, smem: Scratch
    ) -> None:
        pool, table, first_tile = given.kv
        arrays = given._replace(
            kv=(new_pool if stores_kv else pool, table, first_tile),
            out=new_out if old_out is None else old_out,
            partials=partials,
            counters=counters_ref,
        )

        def run(item: Array) -> None:
            number = div(item, spec.kv_heads)
            split = Split(*(work.splits[number, field] for field in range(len(Split._fields))))
            _Task(tiling, arrays, smem, split, rem(item, spec.kv_heads)).run()

        mosaic.for_each_item(work.count[0] * spec.kv_heads, blocks, run)

    heads = len(projected.qkv), spec.kv_heads, spec.group, spec.head_dim
    partials = tiling.shares, spec.kv_heads, panels, panel, columns
    log_sums = tiling.shares, spec.kv_heads, columns
    kv_arrays = None if stores_kv else kv.pool, kv.table, kv.first_tile[None]
    new_out, _ = mosaic.kernel(
        card,
        decode_kernel,
        out_type=(
            jax.ShapeDtypeStruct(heads, dtype) if out is None else None,
            [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (partials, log_sums)],
        ),
        scratch=scratch,
        blocks=blocks,
        reduction_bytes=mosaic.REDUCTION_BYTES,
    )(work, Arrays(projected, kv_arrays, sinks, out=None, partials=None, counters=None))
    return Attended(
        heads=new_out if old_out is None else jax.freeze(old_out),
        pool=kv.pool if new_pool is None else jax.freeze(new_pool),
        counters=jax.freeze(counters_ref),
    )


def _scratch(tiling: DecodeTiling, dtype: jnp.dtype, pool: Array) -> Scratch:
    card = tiling.card
    _, _, page_size, lanes = pool.shape
    panel = math.gcd(lanes, 128)
    strip = math.gcd(BLOCK, page_size)
    query_shape = tiling.spec.head_dim // panel, tiling.columns, panel
    return Scratch(
        q=copies.operand(card, dtype, *query_shape, strip=BLOCK),
        kv=copies.operand(card, pool.dtype, tiling.depth, BLOCK, panel, strip=strip),
        wide=copies.operand(card, dtype, BLOCK, panel) if tiling.fp8 else None,
        p=copies.operand(card, dtype, tiling.columns, BLOCK, strip=BLOCK),
        staging=plgpu.SMEM(query_shape, dtype),
        ticket=handoff.TICKET,
        kv_filled=copies.barriers(card, BLOCK // strip, tiling.depth),
    )


@dataclasses.dataclass(frozen=True)
class _Task:
    """One split of a sequence, for one KV head."""

    tiling: DecodeTiling
    arrays: Arrays
    smem: Scratch
    split: Split
    head: Array

    def run(self) -> None:
        split = self.split
        ring = self._pipeline()
        self._begin(ring)
        absorb = functools.partial(self._absorb_block, ring)
        accs, top, totals = lax.fori_loop(split.lo, split.hi, absorb, self._empty_softmax())
        total = totals.sum(axis=0)
        results = [acc * self._per_output(1 / total) for acc in accs]

        pl.when(split.siblings == 1)(lambda: self._store(results))

        @pl.when(split.siblings > 1)
        def _() -> None:
            partials, log_sums = self.arrays.partials
            for i, part in enumerate(results):
                registers.store_unoptimized(partials.at[split.partial, self.head, i], part)
            registers.store_unoptimized(
                log_sums.at[split.partial, self.head], top + jnp.log2(total)
            )
            self._merge_if_last()

    @property
    def _source(self) -> PoolSource:
        split = self.split
        panel = self.smem.q.shape[2]
        where = split.slot, self.head, split.start, split.end
        return PoolSource(self.tiling.spec, BLOCK, panel, self.arrays.kv, *where)

    def _pipeline(self) -> copies.Pipeline:
        """Returns the stream of the split's blocks: each block's panels of K, then those of V."""
        panels = self.smem.q.shape[0]

        def panel_copies(index: Array, part: int, slot: Array | int) -> list[copies.Copy]:
            return into(self.smem.kv.at[slot], self._source.strips(index, *divmod(part, panels)))

        return copies.Pipeline(
            card=self.tiling.card,
            depth=self.tiling.depth,
            parts=2 * panels,
            lo=self.split.lo,
            hi=self.split.hi,
            copies=panel_copies,
            filled=self.smem.kv_filled,
            is_loaded=self.tiling.fp8,
        )

    def _begin(self, ring: copies.Pipeline) -> None:
        """Starts the stream, stores any new K and V, and brings the queries to shared memory."""
        tiling = self.tiling
        split = self.split
        projected = self.arrays.projected

        def store_queries() -> None:
            new_tokens.store_queries(
                projected, split.token, self.head, tiling.spec, tiling.width, self.smem.q
            )
            copies.commit(tiling.card)

        if projected.positions is None:
            ring.fill()
            store_queries()
            return

        position = projected.positions[split.token]
        has_new_token = (position >= 0) & (split.hi * BLOCK >= split.end)
        blocks_ahead = pl.cdiv(ring.depth, ring.parts)
        must_store_first = has_new_token & (split.hi - split.lo <= blocks_ahead)
        pl.when(~must_store_first)(ring.fill)
        k, v = projected.load_kv(split.token, self.head)
        store_queries()

        @pl.when(has_new_token)
        def _() -> None:
            new_tokens.store_kv(self._source, position, k, v)
            handoff.before_copies(tiling.card)

        pl.when(must_store_first)(ring.fill)

    def _empty_softmax(self) -> Softmax:
        panels, columns, panel = self.smem.q.shape
        top = full((columns,), LOWEST, WGMMA.reduce(0))
        if self.arrays.sinks is not None:  # They belong to a sequence's first split.
            sinks = registers.load_vector(self.arrays.sinks.at[self.head], axis=1)
            is_first = self.split.lo * BLOCK <= self.split.start
            top = registers.select(is_first, sinks, LOWEST, WGMMA.reduce(0))
        # The total starts at 1 for a sink. Under LOWEST, it vanishes with the first visible key.
        return [full((panel, columns), 0)] * panels, top, full((BLOCK, columns), 1 / BLOCK)

    def _absorb_block(self, ring: copies.Pipeline, index: Array, softmax: Softmax) -> Softmax:
        card = self.tiling.card
        smem = self.smem
        accs, top, totals = softmax
        terms: list[Array] = []
        for i in range(len(accs)):
            with ring.take(index, i) as slot:
                terms += self._multiply_keys(smem.kv.at[slot], smem.q.at[i])
            terms = [functools.reduce(jnp.add, terms)]  # At once, which frees their registers.
        scores, to_base2 = cap_scores(self.tiling.spec, terms[0])
        first_key = index * BLOCK
        scores = jnp.where(self._visible(first_key), scores * to_base2, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=0))
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores - spread(new_top, scores.shape, axis=1))
        smem.p.T[...] = registers.for_transposed_store(weights, smem.p.dtype)
        copies.commit(card)

        new_accs = []
        for i, acc in enumerate(accs):
            with ring.take(index, VALUES * len(accs) + i) as slot:
                v = widened(card, smem.kv.at[slot], smem.wide)
                zero_rows_outside(card, v, self.split.start - first_key, self.split.end - first_key)
                gain = products.sum_of_products(card, [(v.T, smem.p.T)])
            new_accs.append(acc * self._per_output(decay) + gain)
        # Summing over keys crosses warps, so it waits until the loop is over.
        return new_accs, new_top, totals * spread(decay, scores.shape, axis=1) + weights

    def _multiply_keys(self, keys: Ref, queries: Ref) -> list[Array]:
        """Returns the terms that a panel adds to the scores."""
        card = self.tiling.card
        if not self.tiling.fp8:
            return [products.sum_of_products(card, [(keys, queries.T)])]
        # As a left factor, K can stay in registers. A part at a time takes fewer of them.
        bits = plgpu.load(keys, layout=products.left_layout(card))
        terms = []
        for start in range(0, bits.shape[1], WIDENED_AT_ONCE):
            part = registers.widen_fp8(card, bits[:, start : start + WIDENED_AT_ONCE])
            factors = part.astype(queries.dtype), queries.at[:, pl.ds(start, WIDENED_AT_ONCE)].T
            terms.append(products.sum_of_products(card, [factors]))
        return terms

    def _visible(self, first_key: Array) -> Array:
        """Says which of a block's keys each column's token sees."""
        spec = self.tiling.spec
        split = self.split
        key = first_key + iota((BLOCK, self.tiling.columns), 0)
        visible = (key >= split.start) & (key < split.end)
        if self.tiling.width == 1:
            return visible
        age = split.end - split.new + div(iota(key.shape, 1), spec.group) - key
        visible &= age >= 0
        return visible if spec.window is None else visible & (age < spec.window)

    def _per_output(self, by_column: Array) -> Array:
        _, columns, panel = self.smem.q.shape
        return spread(by_column, (panel, columns), axis=1)

    def _merge_if_last(self) -> None:
        index = self.split.first_partial * self.tiling.spec.kv_heads + self.head
        finished = handoff.arrive(self.arrays.counters.at[pl.ds(index, 1)], self.smem.ticket)

        @pl.when(finished == self.split.siblings - 1)
        def _() -> None:
            self.arrays.counters[index] = jnp.int32(0)  # For the next launch.
            self._store(self._merged())

    def _merged(self) -> list[Array]:
        """Merges the sequence's partial results in their order, whichever split came last."""
        panels, columns, panel = self.smem.q.shape
        first = self.split.first_partial
        stop = first + self.split.siblings
        partials, log_sums = self.arrays.partials
        unroll = max(MERGED_AT_ONCE // (panels * panel * columns), 1)

        def load(number: Array) -> tuple[list[Array], Array]:
            where = jnp.minimum(number, stop - 1), self.head
            result = [
                plgpu.load(partials.at[*where, i], layout=WGMMA, optimized=False)
                for i in range(panels)
            ]
            log_sum = registers.load_vector(log_sums.at[where], axis=1)
            return result, log_sum + jnp.where(number < stop, 0.0, -jnp.inf)

        def absorb_splits(i: Array, softmax: Softmax) -> Softmax:
            accs, top, total = softmax
            for result, log_sum in [load(first + i * unroll + n) for n in range(unroll)]:
                new_top = jnp.maximum(top, log_sum)
                decay = jnp.exp2(top - new_top)
                weight = jnp.exp2(log_sum - new_top)
                accs = [
                    acc * self._per_output(decay) + part * self._per_output(weight)
                    for acc, part in zip(accs, result, strict=True)
                ]
                top = new_top
                total = total * decay + weight
            return accs, top, total

        top = full((columns,), LOWEST, WGMMA.reduce(0))
        empty = [full((panel, columns), 0)] * panels, top, full((columns,), 0, WGMMA.reduce(0))
        passes = div(self.split.siblings + unroll - 1, unroll)
        accs, _, total = lax.fori_loop(0, passes, absorb_splits, empty)
        return [acc * self._per_output(1 / total) for acc in accs]

    def _store(self, results: list[Array]) -> None:
        """Writes `[panel, columns]` results to the row's new tokens, less the padding."""
        card = self.tiling.card
        group = self.tiling.spec.group
        staging = self.smem.staging
        panel = staging.shape[2]
        for i, result in enumerate(results):
            transposed = registers.for_transposed_store(result, staging.dtype)
            registers.store_unoptimized(staging.at[i].T, transposed)
        copies.commit(card)

        def store_token(offset: int) -> None:
            heads = self.arrays.out.at[self.split.token + offset, self.head]
            for i in range(len(results)):
                source = staging.at[i, pl.ds(offset * group, group)]
                copies.store(card, source, heads.at[:, pl.ds(i * panel, panel)])

        for offset in range(self.tiling.width):
            pl.when(offset < self.split.new)(functools.partial(store_token, offset))
        copies.finish_stores(card)
