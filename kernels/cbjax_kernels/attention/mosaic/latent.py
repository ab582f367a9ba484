"""The decode kernel for latent attention, whose values are the first columns of its keys.

A block's panels stay in shared memory from the product with the queries until the product with the
weights, so each is read once. The rotated key has no values, and comes first so that its slot is
free first.

Heads whose sums would overflow a warpgroup's registers are cut into packs. The plan and the kernel
treat a pack as a KV head, so a split's packs run side by side and can share the L2 cache.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels import mosaic
from cbjax_kernels.attention.mosaic import decode
from cbjax_kernels.attention.mosaic.new_tokens import Projected
from cbjax_kernels.attention.mosaic.softmax import Softmax
from cbjax_kernels.attention.mosaic.sources import KEYS, PoolSource, into
from cbjax_kernels.attention.mosaic.splits import BLOCK, DecodeTiling, Work
from cbjax_kernels.attention.pool import Attended, Counters, PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, Sinks
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies

HEAD_DIM = 576
LATENT = 512
PANEL = 64
PANELS = HEAD_DIM // PANEL
MOST_COLUMNS = 32  # Their sums fill half of a warpgroup's registers.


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
        if self.columns > MOST_COLUMNS:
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
    """Returns why the kernels cannot serve a latent of this shape, or None if they can."""
    if (spec.kv_heads, spec.head_dim, spec.latent) == (1, HEAD_DIM, LATENT):
        return None
    return (
        f"they need one latent of {LATENT} in a key of {HEAD_DIM}, "
        f"and here are {spec.kv_heads} of {spec.latent} in {spec.head_dim}"
    )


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
    q = projected.qkv
    packs = tiling.spec.kv_heads, tiling.spec.group
    packed_shape = len(q), *packs, HEAD_DIM
    attended = decode.attention(
        tiling,
        work,
        Projected(q.reshape(packed_shape)),
        kv,
        counters,
        None if sinks is None else sinks.reshape(packs),
        None if out is None else out.reshape(packed_shape),
        task_type=_LatentTask,
    )
    return attended._replace(heads=attended.heads.reshape(q.shape))


class _LatentTask(decode.Task):
    """One split of a sequence, for one pack of heads."""

    @classmethod
    def scratch(cls, tiling: DecodeTiling, dtype: jnp.dtype, pool: Array) -> decode.Scratch:
        """Stages one panel of the result at a time, or no block would fit the smaller cards."""
        assert math.gcd(pool.shape[3], 128) == PANEL
        staging = plgpu.SMEM((1, tiling.columns, PANEL), dtype)
        return super().scratch(tiling, dtype, pool)._replace(staging=staging)

    @property
    def _source(self) -> PoolSource:
        return dataclasses.replace(super()._source, head=jnp.int32(0))

    def _pipeline(self) -> copies.Pipeline:
        """Returns the stream of the split's blocks: each one's rotated keys, then its latents."""

        def panel_copies(index: Array, part: int, slot: Array | int) -> list[copies.Copy]:
            strips = self._source.strips(index, KEYS, (part - 1) % PANELS)
            return into(self.smem.kv.at[slot], strips)

        return dataclasses.replace(super()._pipeline(), parts=PANELS, copies=panel_copies)

    def _absorb_block(self, ring: copies.Pipeline, index: Array, softmax: Softmax) -> Softmax:
        smem = self.smem
        accs, top, totals = softmax
        with ring.take(index, 0) as slot:
            terms = self._multiply_keys(smem.kv.at[slot], smem.q.at[PANELS - 1])
        for i in range(len(accs)):
            slot = ring.hold(index, 1 + i, held=i)
            terms += self._multiply_keys(smem.kv.at[slot], smem.q.at[i])
            terms = [functools.reduce(jnp.add, terms)]  # At once, which frees their registers.
        first_key = index * BLOCK
        new_top, decay, weights = self._weigh(first_key, terms[0], top)

        new_accs = []
        for i, acc in enumerate(accs):
            with ring.release(index, 1 + i) as slot:
                gain = self._multiply_values(first_key, slot)
            new_accs.append(acc * self._per_output(decay) + gain)
        return new_accs, new_top, self._add_weights(totals, decay, weights)

    def _store(self, results: list[Array], first_panel: int = 0) -> None:
        for number, result in enumerate(results, first_panel):
            super()._store([result], number)
