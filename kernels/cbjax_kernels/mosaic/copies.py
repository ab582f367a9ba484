"""Copies between global and shared memory: with TMA from Hopper on, and cp.async before.

A TMA copy arrives on a barrier, and reads zeros past an array's end. cp.async copies are awaited by
their count, in the order that they started, and have to stay within the array.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic.registers import Ref, rem, rows_layout, store_unoptimized

Copy = tuple[Ref, Ref]  # A source and its target.

BARRIER_BYTES = 256  # Of shared memory: room for all the barriers of any kernel.


def operand(card: Card, dtype: DTypeLike, *shape: int, strip: int | None = None) -> Any:
    """Shared memory in the layout that the tensor cores read, filled `strip` rows at a time."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(shape[-1] * itemsize, 128)
    # cp.async deals a strip's tiles out to four warps, so a small strip needs narrower ones.
    while not card.has_tma and (strip or shape[-2]) // 8 * (shape[-1] * itemsize // swizzle) % 4:
        swizzle //= 2
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzling))


def barriers(card: Card, copies: int, count: int = 1) -> Any:
    """The scratch type of `count` barriers, each of which awaits `copies` copies at a time."""
    return plgpu.Barrier(num_arrivals=copies, num_barriers=count) if card.has_tma else None


def start(card: Card, copies: Sequence[Copy], barriers: Ref, nth: Array | int = 0) -> None:
    """Starts copies into shared memory."""
    for source, target in copies:
        if card.has_tma:
            plgpu.copy_gmem_to_smem(source, target, barriers.at[nth])
        else:
            plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def wait(card: Card, barriers: Ref) -> None:
    """Waits for the copies that were started on a lone barrier; with cp.async, for all copies."""
    if card.has_tma:
        plgpu.barrier_wait(barriers.at[0])
    else:
        plgpu.wait_gmem_to_smem(0)


def commit(card: Card) -> None:
    """Orders this warpgroup's use of shared memory before that of TMA and wgmma."""
    if card.has_tma:
        plgpu.commit_smem()


def store(card: Card, source: Ref, target: Ref) -> None:
    """Starts a copy of rows from shared memory, after a `commit`. `finish_stores` awaits it."""
    if card.has_tma:
        plgpu.copy_smem_to_gmem(source, target)
        return
    # Without TMA the rows pass through registers.
    layout = rows_layout(by_warp=source.shape[0] % 4 == 0)
    store_unoptimized(target, plgpu.load(source, layout=layout, optimized=False))


def finish_stores(card: Card) -> None:
    if card.has_tma:
        plgpu.wait_smem_to_gmem(0)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Streams a loop's inputs through a ring of `depth` slots in shared memory.

    Each pass from `lo` to `hi` has to `take` its `parts` in order. A slot is refilled as soon as
    its part has been used, so the copies run `depth` parts ahead.

    Attributes:
        copies: From (pass, part, slot) to the copies that bring it in: as many for every part.
            It is also asked about passes past the last, whose copies are never started.
        filled: One barrier a slot.
        is_loaded: Whether slots are loaded into registers, even on a card with wgmma.
    """

    card: Card
    depth: int
    parts: int
    lo: Array
    hi: Array
    copies: Callable[[Array, int, Array | int], list[Copy]]
    filled: Ref
    is_loaded: bool = False

    def fill(self, first: Sequence[Copy] = (), barrier: Ref = None) -> None:
        """Starts the first parts. The copies in `first` are done once any part has been taken."""
        start(self.card, first, barrier)
        for slot in range(self.depth):
            passes, part = divmod(slot, self.parts)
            self._start(self.lo + passes, self.copies(self.lo + passes, part, slot), slot)
        if first and self.card.has_tma:  # cp.async finishes them ahead of the parts anyway.
            wait(self.card, barrier)

    @contextlib.contextmanager
    def take(self, index: Array, part: int) -> Iterator[Array]:
        """Waits for a part of pass `index`, and yields its slot."""
        slot = rem((index - self.lo) * self.parts + part, self.depth)
        passes, next_part = divmod(part + self.depth, self.parts)
        # Located before the wait, which so hides the latency of a block table.
        refill = self.copies(index + passes, next_part, slot)
        if self.card.has_tma:
            plgpu.barrier_wait(self.filled.at[slot])
        else:  # The count has to be a constant, so the last few parts are awaited together.
            ring_is_full = index + (part + self.depth - 1) // self.parts < self.hi
            leaving = (self.depth - 1) * len(refill), 0
            lax.cond(
                ring_is_full, *(functools.partial(plgpu.wait_gmem_to_smem, n) for n in leaving)
            )
        yield slot
        if self.is_loaded or not self.card.has_wgmma:
            commit(self.card)  # The slot has been read with plain loads.
        self._start(index + passes, refill, slot)

    def _start(self, index: Array, copies: list[Copy], slot: Array | int) -> None:
        pl.when(index < self.hi)(lambda: start(self.card, copies, self.filled, slot))
