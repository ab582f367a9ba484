"""The ragged kernel's schedule on Hopper, for heads of up to 256.

One warpgroup, the producer, streams K and V into shared memory. Two consumers take turns on the
tensor cores, so that the softmax of one hides behind the products of the other. If the pool is
in FP8, the producer widens it too.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels import mosaic
from cbjax_kernels.attention.mosaic.ragged import ForEachTask, Task, packed_heads, span
from cbjax_kernels.attention.mosaic.softmax import zero_rows_outside
from cbjax_kernels.attention.mosaic.sources import KEYS, VALUES, into, widened
from cbjax_kernels.attention.spec import AttentionSpec
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies, products
from cbjax_kernels.mosaic.registers import WGMMA_ROWS, Ref, rem

CONSUMERS = 2
STAGES = 2
WIDEST_FP8_HEAD = 192  # With a wider one, shared memory has no room for the blocks in FP8.


class Scratch(NamedTuple):
    """Shared memory and barriers. `q`, `rows`, `q_filled` and `turn` have one entry a consumer."""

    q: Ref  # Holds the result too, once the queries are used up.
    k: Ref
    v: Ref
    rows: Ref
    q_filled: Ref
    k_filled: Ref
    v_filled: Ref
    k_free: Ref
    v_free: Ref
    narrow: Ref | None  # A block of K and one of V in FP8.
    landed: Ref  # For those, or else for a block of V that is cleaned before it counts as filled.
    turn: Ref


@dataclasses.dataclass(frozen=True)
class WarpSpecialized:
    """A `Schedule` with one producer and two consumers."""

    card: Card
    spec: AttentionSpec
    fp8: bool = False
    warpgroups = CONSUMERS + 1
    consumers = CONSUMERS
    resident = 1

    @property
    def block(self) -> int:
        """As many keys as shared memory and registers allow."""
        return 128 if self.spec.head_dim <= 128 else 64

    def panel(self, lanes: int) -> int:
        return math.gcd(lanes, 128)

    def scratch(self, dtype: Any, panel: int, strip: int) -> Scratch:
        card, count = self.card, self.spec.head_dim // panel
        block_copies = count * self.block // strip
        ring = copies.operand(card, dtype, STAGES, count, self.block, panel)
        free = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=STAGES)
        narrow = copies.operand(card, jnp.uint8, 2, count, self.block, panel)
        filled = copies.barriers(card, 1 if self.fp8 else block_copies, STAGES)
        return Scratch(
            q=copies.operand(card, dtype, CONSUMERS, count, WGMMA_ROWS, panel),
            k=ring,
            v=ring,
            rows=plgpu.SMEM((CONSUMERS, WGMMA_ROWS, panel), dtype),
            q_filled=copies.barriers(card, count * packed_heads(self.spec), CONSUMERS),
            k_filled=filled,
            v_filled=filled,
            k_free=free,
            v_free=free,
            narrow=narrow if self.fp8 else None,
            landed=copies.barriers(card, block_copies, 2 if self.fp8 else 1),
            turn=plgpu.Barrier(num_barriers=CONSUMERS),
        )

    def run(self, for_each_task: ForEachTask, scratch: Scratch) -> None:
        me = mosaic.warpgroup_index()
        for_producer, for_consumer = _registers(scratch)

        @pl.when(me == CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(for_producer, action="decrease")
            for_each_task(lambda task: _produce(task, scratch))

        @pl.when(me < CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(for_consumer, action="increase")
            for_each_task(lambda task: _consume(task, scratch, me))


def _registers(smem: Scratch) -> tuple[int, int]:
    """Those of a thread of the producer, and of a consumer."""
    _, panels, _, width = smem.q.shape
    if panels * width == 64:  # The sums of small heads leave a consumer registers to spare.
        return 88, 208
    return (56, 224) if smem.narrow is None else (72, 216)


def _produce(task: Task, smem: Scratch) -> None:
    lo, hi = task.blocks()
    (_copy_blocks if smem.narrow is None else _widen_blocks)(task, smem)

    @pl.loop(jnp.maximum(hi - STAGES, lo), hi)
    def _(index: Array) -> None:  # Every completed phase of a barrier has to be awaited.
        plgpu.barrier_wait(smem.k_free.at[rem(index - lo, STAGES)])
        plgpu.barrier_wait(smem.v_free.at[rem(index - lo, STAGES)])


def _block_copies(task: Task, index: Array, side: int, buffer: Ref) -> list[copies.Copy]:
    panels = (into(buffer.at[i], task.source.strips(index, side, i)) for i in task.key_panels)
    return [copy for panel in panels for copy in panel]


def _copy_blocks(task: Task, smem: Scratch) -> None:
    card, (lo, hi) = task.card, task.blocks()

    @pl.loop(lo, hi)
    def _(index: Array) -> None:
        stage, if_reused = rem(index - lo, STAGES), pl.when(index - lo >= STAGES)
        k = _block_copies(task, index, KEYS, smem.k.at[stage])
        v = _block_copies(task, index, VALUES, smem.v.at[stage])
        if_reused(lambda: plgpu.barrier_wait(smem.k_free.at[stage]))
        copies.start(card, k, smem.k_filled, stage)
        if_reused(lambda: plgpu.barrier_wait(smem.v_free.at[stage]))
        first, stop = task.written_rows(index)
        clean = (first <= 0) & (stop >= task.source.block)
        pl.when(clean)(lambda: copies.start(card, v, smem.v_filled, stage))

        @pl.when(~clean)
        def _() -> None:
            copies.start(card, v, smem.landed)
            copies.wait(card, smem.landed)

            @pl.loop(0, len(task.key_panels))
            def _(i: Array) -> None:
                zero_rows_outside(card, smem.v.at[stage, i], first, stop)

            for _copy in v:
                plgpu.barrier_arrive(smem.v_filled.at[stage])


def _widen_blocks(task: Task, smem: Scratch) -> None:
    card, (lo, hi) = task.card, task.blocks()
    narrow: Ref = smem.narrow

    def narrow_copies(index: Array, side: int, slot: Array | int) -> list[copies.Copy]:
        return _block_copies(task, index, side, narrow.at[slot])

    ring = copies.Pipeline(card, 2, 2, lo, hi, narrow_copies, smem.landed)

    def widen(index: Array, side: int, stages: Ref, free: Ref, filled: Ref) -> None:
        stage = rem(index - lo, STAGES)
        pl.when(index - lo >= STAGES)(lambda: plgpu.barrier_wait(free.at[stage]))
        with ring.take(index, side) as slot:

            @pl.loop(0, len(task.key_panels))
            def _(i: Array) -> None:
                panel = widened(card, narrow.at[slot, i], stages.at[stage, i])
                if side == VALUES:
                    zero_rows_outside(card, panel, *task.written_rows(index))

            plgpu.barrier_arrive(filled.at[stage])

    ring.fill()

    @pl.loop(lo, hi)
    def _(index: Array) -> None:
        widen(index, KEYS, smem.k, smem.k_free, smem.k_filled)
        widen(index, VALUES, smem.v, smem.v_free, smem.v_filled)


def _consume(task: Task, smem: Scratch, me: Array) -> None:
    card, (lo, _) = task.card, task.blocks()
    token = task.tile.first + me * span(task.source.spec)

    def pass_turn() -> None:
        plgpu.barrier_arrive(smem.turn.at[1 - me])

    def multiply_keys(index: Array) -> Array:
        stage = rem(index - lo, STAGES)
        plgpu.barrier_wait(smem.k_filled.at[stage])
        factors = [(smem.q.at[me, i], smem.k.at[stage, i].T) for i in task.key_panels]
        scores = products.sum_of_products(card, factors, meanwhile=pass_turn)
        plgpu.barrier_arrive(smem.k_free.at[stage])
        return scores

    def add_values(index: Array, accs: list[Array], weights: Array) -> list[Array]:
        stage = rem(index - lo, STAGES)
        plgpu.barrier_wait(smem.v_filled.at[stage])
        plgpu.barrier_wait(smem.turn.at[me])
        accs = products.add_products(card, accs, lambda i: (weights, smem.v.at[stage, i]))
        plgpu.barrier_arrive(smem.v_free.at[stage])
        return accs

    copies.start(card, task.query_copies(token, smem.q.at[me]), smem.q_filled, me)
    pl.when(me == 1)(pass_turn)
    plgpu.barrier_wait(smem.q_filled.at[me])
    plgpu.barrier_wait(smem.turn.at[me])
    results = task.attend(token, multiply_keys, add_values)
    pl.when(me == 0)(pass_turn)
    task.store(token, results, smem.q.at[me], smem.rows.at[me])
