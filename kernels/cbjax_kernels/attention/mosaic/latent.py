"""The decode kernel for latent attention, whose values are the first columns of its keys.

A block's panels stay in shared memory from the product with the queries until the product with the
weights, so each is read once. The rotated key has no values, and comes first so that its slot is
free first.

Heads whose sums would overflow a warpgroup's registers are cut into packs. The plan and the kernel
treat a pack as a KV head, so a split's packs run side by side and can share the L2 cache.

With one KV head, a long sequence has hundreds of splits, each with a large partial result. One
thread block would take longer to merge them than the card takes to read the sequence, so a second
kernel merges them.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels import mosaic
from cbjax_kernels.attention.mosaic import decode
from cbjax_kernels.attention.mosaic.decode import Arrays, Scratch
from cbjax_kernels.attention.mosaic.new_tokens import Projected, store_queries
from cbjax_kernels.attention.mosaic.softmax import Softmax
from cbjax_kernels.attention.mosaic.sources import KEYS, PoolSource, into
from cbjax_kernels.attention.mosaic.splits import BLOCK, DecodeTiling, Work
from cbjax_kernels.attention.pool import Attended, Counters, PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, Sinks
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies, products
from cbjax_kernels.mosaic.registers import Ref, div, rem

HEAD_DIM = 576
LATENT = 512
PANEL = 64
PANELS = HEAD_DIM // PANEL
MERGING_BLOCKS = 2  # For each multiprocessor.
MERGED_AT_ONCE = 8192  # The numbers of partial results that are loaded together.


@dataclasses.dataclass(frozen=True)
class LatentTiling(DecodeTiling):
    """How the kernel fits a card. `spec` has a KV head for each pack. A stage is a whole block."""

    @classmethod
    def fitting(
        cls, card: Card, spec: AttentionSpec, width: int, stages: int, fp8: bool
    ) -> "LatentTiling":
        """Returns the tiling with the fewest packs that fits, or else one that is not resident."""
        for packs in range(1, spec.group + 1):
            packed = dataclasses.replace(spec, kv_heads=packs, group=spec.group // packs)
            tiling = cls(card, packed, width, stages, fp8)
            if spec.group % packs == 0 and tiling.resident:
                break
        return tiling

    @property
    def resident(self) -> int:
        most_columns = 32 if self.card.has_wgmma else 24  # mma's factors take registers too.
        if self.columns > most_columns:
            return 0
        return next((n for n in (2, 1) if self._slots(n) >= PANELS), 0)

    @property
    def depth(self) -> int:
        return min(self._slots(self.resident), self.stages * PANELS)

    def _slots(self, resident: int) -> int:
        """The panels that fit beside the queries, the weights and one panel of the result."""
        fixed = 2 * self.columns * (HEAD_DIM + BLOCK + PANEL)
        fixed += mosaic.REDUCTION_BYTES + copies.BARRIER_BYTES
        panel = 2 * BLOCK * PANEL
        room = self.card.shared_memory_each(resident) - fixed
        return (room - panel) // (panel // 2) if self.fp8 else room // panel


def obstacle(spec: AttentionSpec) -> str | None:
    """Returns why the kernels cannot serve a layer with a latent, or None if they can."""
    if spec.window is not None:  # The merge needs the longest sequences to have the most splits.
        return "they take no window over a latent"
    if (spec.kv_heads, spec.head_dim, spec.latent) == (1, HEAD_DIM, LATENT):
        return None
    return (
        f"they need one latent of {LATENT} in a key of {HEAD_DIM}, "
        f"and here are {spec.kv_heads} of {spec.latent} in {spec.head_dim}"
    )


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
    """Does what `decode.attention` does, for a pool that already has the new tokens."""
    card = tiling.card
    packs = tiling.spec.kv_heads
    q = projected.qkv.reshape(-1, packs, tiling.spec.group, HEAD_DIM)
    if sinks is not None:
        sinks = decode.sinks_by_column(tiling, sinks.reshape(q.shape[1:3]))
    # One panel of the result is staged at a time, or no block would fit the smaller cards.
    staging = plgpu.SMEM((1, tiling.columns, PANEL), q.dtype)
    scratch = decode.scratch_types(tiling, q.dtype, kv.pool)._replace(staging=staging, ticket=None)
    assert scratch.q.shape[2] == PANEL, "the pool's tiles have to be one panel wide"
    old_out = None if out is None else jax.new_ref(out.reshape(q.shape))
    blocks = min(len(work.splits) * packs, card.multiprocessors * tiling.resident)

    def decode_kernel(
        work: Work, given: Arrays, new_out: Ref, partials: Ref, smem: Scratch
    ) -> None:
        arrays = given._replace(out=new_out if old_out is None else old_out, partials=partials)

        def run(item: Array) -> None:
            _SplitTask(tiling, arrays, smem, work.split(div(item, packs)), rem(item, packs)).run()

        mosaic.for_each_item(work.count[0] * packs, blocks, run)

    kv_arrays = kv.pool, kv.table, kv.first_tile[None]
    new_out, partials = mosaic.kernel(
        card,
        decode_kernel,
        out_type=(
            jax.ShapeDtypeStruct(q.shape, q.dtype) if out is None else None,
            decode.partial_types(tiling, scratch),
        ),
        scratch=scratch,
        blocks=blocks,
        reduction_bytes=mosaic.REDUCTION_BYTES,
    )(work, Arrays(Projected(q), kv_arrays, sinks, out=None, partials=None, counters=None))

    results = jax.new_ref(new_out) if old_out is None else old_out
    _merge(tiling, work, partials, results, staging)
    return Attended(jax.freeze(results).reshape(projected.qkv.shape), kv.pool, counters)


def _merge(tiling: DecodeTiling, work: Work, partials: list[Array], out: Ref, staging: Ref) -> None:
    """Writes the results of the sequences that have several splits, a panel to a thread block."""
    packs = tiling.spec.kv_heads
    panels = LATENT // PANEL
    blocks = MERGING_BLOCKS * tiling.card.multiprocessors

    def merge_kernel(work: Work, partials: Ref, staging: Ref) -> None:
        arrays = Arrays(Projected(None), (None, None, None), None, out, partials, None)
        smem = Scratch(None, None, None, None, staging, None, None)

        def run(item: Array) -> None:
            split = work.split(div(item, packs * panels))
            task = _MergeTask(tiling, arrays, smem, split, rem(div(item, panels), packs))
            is_first_of_several = (split.siblings > 1) & (split.partial == split.first_partial)
            pl.when(is_first_of_several)(lambda: task.merge(rem(item, panels)))

        # Those sequences are the longest, so their splits lead the plan.
        splits = jnp.minimum(work.count[0], tiling.shares)
        mosaic.for_each_item(splits * packs * panels, blocks, run)

    mosaic.kernel(tiling.card, merge_kernel, scratch=staging, blocks=blocks)(work, partials)


class _MergeTask(decode.Task):
    """One panel of the result of a sequence's splits, for one pack of heads."""

    @property
    def _result_shape(self) -> tuple[int, int, int]:
        return 1, self.tiling.columns, PANEL

    def merge(self, panel: Array) -> None:
        self._store(self._merged(panel, MERGED_AT_ONCE), panel)


class _SplitTask(decode.Task):
    """One split of a sequence, for one pack of heads."""

    @property
    def _source(self) -> PoolSource:
        return dataclasses.replace(super()._source, head=jnp.int32(0))

    def _pipeline(self) -> copies.Pipeline:
        """Returns the stream of the split's blocks: each one's rotated keys, then its latents."""

        def panel_copies(index: Array, part: int, slot: Array | int) -> list[copies.Copy]:
            strips = self._source.strips(index, KEYS, (part - 1) % PANELS)
            return into(self.smem.kv.at[slot], strips)

        return dataclasses.replace(super()._pipeline(), parts=PANELS, copies=panel_copies)

    def _begin(self, ring: copies.Pipeline) -> None:
        """Starts the stream, and brings in the queries a panel at a time, to spare registers."""
        tiling = self.tiling
        ring.fill()

        @pl.loop(0, PANELS)
        def _(panel: Array) -> None:
            columns = pl.ds(pl.multiple_of(panel * PANEL, PANEL), PANEL)
            queries = Projected(self.arrays.projected.qkv.at[..., columns])
            buffer = self.smem.q.at[pl.ds(panel, 1)]
            store_queries(queries, self.split.token, self.head, tiling.spec, tiling.width, buffer)

        copies.commit(tiling.card)

    def _multiply_block(self, ring: copies.Pipeline, index: Array) -> Array:
        """Returns a block's products with the queries, and leaves its latents held in the ring."""
        smem = self.smem
        with ring.take(index, 0) as slot:
            (scores,) = self._multiply_keys(smem.kv.at[slot], smem.q.at[PANELS - 1])

        def add_panel(panel: Array | int, scores: Array) -> Array:
            slot = ring.hold(index, 1 + panel, held=panel)
            (term,) = self._multiply_keys(smem.kv.at[slot], smem.q.at[panel])
            return scores + term

        if self.tiling.card.has_tma:  # Unrolled, the queries' addresses would fill the registers.
            return lax.fori_loop(0, PANELS - 1, add_panel, scores)
        for panel in range(PANELS - 1):  # cp.async waits by counts, which have to be constants.
            scores = add_panel(panel, scores)
        return scores

    def _absorb_block(self, ring: copies.Pipeline, index: Array, softmax: Softmax) -> Softmax:
        accs, top, totals = softmax
        first_key = index * BLOCK
        new_top, decay, weights = self._weigh(first_key, self._multiply_block(ring, index), top)

        def add_values(panel: int, acc: Array) -> Array:
            with ring.release(index, 1 + panel) as slot:
                factors = self._factors(first_key, slot)
                return products.add_products(self.tiling.card, [acc], lambda _: factors)[0]

        new_accs = [add_values(i, acc * self._per_output(decay)) for i, acc in enumerate(accs)]
        return new_accs, new_top, self._add_weights(totals, decay, weights)

    def _merge_if_last(self) -> None:
        """Leaves the merge to the second kernel."""

    def _store(self, results: list[Array], first_panel: Array | int = 0) -> None:
        for number, result in enumerate(results):
            super()._store([result], first_panel + number)
