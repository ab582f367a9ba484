"""The ragged kernel's schedule for cards without wgmma, and for heads too wide for Hopper's own.

One warpgroup streams K and V a panel at a time, and multiplies by them itself. Its softmax hides
behind the products of the other thread blocks on its multiprocessor.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.attention.mosaic.ragged import ForEachTask, Task, packed_heads, span
from cbjax_kernels.attention.mosaic.softmax import zero_rows_outside
from cbjax_kernels.attention.mosaic.sources import KEYS, VALUES, into, widened
from cbjax_kernels.attention.spec import AttentionSpec
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies, products
from cbjax_kernels.mosaic.registers import WGMMA_ROWS, Ref, full

# Of the pipeline. Only a latent's queries leave room for no more than the fewest.
FEWEST_SLOTS, ENOUGH_SLOTS, MOST_SLOTS = 2, 3, 4


@dataclasses.dataclass(frozen=True)
class Pipelined:
    """A `Schedule` with one warpgroup."""

    card: Card
    spec: AttentionSpec
    fp8: bool = False
    warpgroups = 1
    consumers = 1
    block = 64

    @property
    def resident(self) -> int:
        return 2 if self._slots(2) >= ENOUGH_SLOTS else 1

    @property
    def depth(self) -> int:
        """The slots of the pipeline, or 0 if too few fit."""
        slots = self._slots(self.resident)
        return min(slots, MOST_SLOTS) if slots >= FEWEST_SLOTS else 0

    def panel(self, lanes: int) -> int:
        return 64

    def scratch(self, dtype: Any, panel: int, strip: int) -> tuple[Any, ...]:
        """Only the barriers: `run` allocates the rest, so that the result can reuse it."""
        query_copies = self.spec.head_dim // panel * packed_heads(self.spec)
        return (
            copies.barriers(self.card, query_copies),
            copies.barriers(self.card, self.block // strip, self.depth),
        )

    def run(self, for_each_task: ForEachTask, scratch: tuple[Ref, Ref]) -> None:
        for_each_task(lambda task: self._run_task(task, scratch))

    def _slots(self, resident: int) -> int:
        fixed = 2 * WGMMA_ROWS * (self.spec.head_dim + self.block) + copies.BARRIER_BYTES
        slot = 2 * self.block * self.panel(self.spec.head_dim)
        if self.fp8:  # Slots are half the size, beside the one panel that is widened.
            fixed += slot
            slot //= 2
        return (self.card.shared_memory_each(resident) - fixed) // slot

    def _run_task(self, task: Task, scratch: tuple[Ref, Ref]) -> None:
        card, dtype, panel = self.card, task.q.dtype, task.source.width
        query_shape = len(task.key_panels), WGMMA_ROWS, panel
        stored = jnp.uint8 if self.fp8 else dtype
        results = pl.run_scoped(
            lambda *buffers: self._attend(task, *scratch, *buffers),
            copies.operand(card, dtype, *query_shape, strip=span(self.spec)),
            copies.operand(card, stored, self.depth, self.block, panel, strip=task.source.strip),
            copies.operand(card, dtype, self.block, panel) if self.fp8 else None,
            None if card.has_wgmma else copies.operand(card, dtype, WGMMA_ROWS, self.block),
        )
        pl.run_scoped(
            lambda panels, rows: task.store(task.tile.first, results, panels, rows),
            copies.operand(card, dtype, len(results), WGMMA_ROWS, panel),
            plgpu.SMEM((WGMMA_ROWS, panel), dtype),
        )

    def _attend(
        self,
        task: Task,
        q_filled: Ref,
        kv_filled: Ref,
        q: Ref,
        kv: Ref,
        wide: Ref | None,
        p: Ref | None,
    ) -> list[Array]:
        card = self.card
        parts = [(KEYS, i) for i in task.key_panels] + [(VALUES, i) for i in task.value_panels]

        def panel_copies(index: Array, part: Array | int, slot: Array | int) -> list[copies.Copy]:
            if isinstance(part, int):
                return into(kv.at[slot], task.source.strips(index, *parts[part]))
            # In a loop over a latent's panels. Its values are some of those panels again.
            nth_value = part - len(task.key_panels)
            panel = jnp.where(nth_value < 0, part, task.value_panels[0] + nth_value)
            return into(kv.at[slot], task.source.strips(index, KEYS, panel))

        ring = copies.Pipeline(
            card, self.depth, len(parts), *task.blocks(), panel_copies, kv_filled
        )

        def add_keys(index: Array, panel: int, scores: Array) -> Array:
            with ring.take(index, panel) as slot:
                k = widened(card, kv.at[slot], wide).T
                return products.add_products(card, [scores], lambda _: (q.at[panel], k))[0]

        def add_panel(index: Array, part: int, acc: Array, weights: Array) -> Array:
            with ring.take(index, part) as slot:
                v = widened(card, kv.at[slot], wide)
                zero_rows_outside(card, v, *task.written_rows(index))
                return products.add_products(card, [acc], lambda _: (weights, v))[0]

        def multiply_keys(index: Array) -> Array:
            scores = full((WGMMA_ROWS, self.block), 0)
            if self.spec.latent is not None and card.has_tma:
                # Unrolled, the addresses of so many panels of Q would overflow the registers.
                add = functools.partial(add_keys, index)
                return lax.fori_loop(0, len(task.key_panels), add, scores)
            for panel in task.key_panels:
                scores = add_keys(index, panel, scores)
            return scores

        def add_values(index: Array, accs: list[Array], weights: Array) -> list[Array]:
            factor, first = products.left_factor(card, weights, p), len(task.key_panels)
            return [add_panel(index, part, acc, factor) for part, acc in enumerate(accs, first)]

        ring.fill(task.query_copies(task.tile.first, q), q_filled)
        return task.attend(task.tile.first, multiply_keys, add_values)
