"""Keeps the KV of preempted sequences in host memory, where that beats computing it again."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from cbjax.scheduling.prefix_cache import Page
from cbjax.utils.units import MIB

NO_BLOCK = 2**31 - 1  # Out of bounds: reads something, and writes nothing.
LARGEST_PIECE = 32 * MIB
FEWEST_PIECES = 16  # In the pool and in host memory, so that rounding up to pieces wastes little.


def piece_blocks(block_bytes: int, pool_blocks: int, host_bytes: int) -> int:
    """Returns the blocks that one copy moves. Copies have one shape, so one program each way."""
    by_bytes = largest_piece(block_bytes, host_bytes) // block_bytes
    by_pool = pool_blocks // FEWEST_PIECES
    return max(min(by_bytes, by_pool), 1)


def largest_piece(block_bytes: int, host_bytes: int) -> int:
    """Returns the most bytes that one copy moves, whatever the pool's size."""
    if not host_bytes:
        return 0
    piece_bytes = min(LARGEST_PIECE, host_bytes // FEWEST_PIECES)
    return max(piece_bytes, block_bytes)


@dataclasses.dataclass(frozen=True)
class SwapPlan:
    """The size of the host cache, and the costs by which swapping is chosen.

    Costs are in floating-point operations, or the number that would take as long.

    Attributes:
        piece_blocks: The blocks in a piece, which is what one copy moves.
        pieces: The pieces that host memory may hold.
        piece_cost: The cost of copying a piece one way.
        token_cost: The cost of one token's matmuls, and of its attention in windowed layers.
        key_cost: The cost of one token's attention to one key, in all full layers.
        state_pieces: The pieces that a sequence's recurrent state counts as, if the model has one.
    """

    piece_blocks: int
    pieces: int
    piece_cost: int
    token_cost: int
    key_cost: int
    state_pieces: int = 0

    def pays(self, pieces: int, start: int, end: int) -> bool:
        """Returns whether copying `pieces` there and back beats computing tokens [start, end)."""
        computing = (end - start) * (self.token_cost + self.key_cost * (start + end) // 2)
        return 2 * pieces * self.piece_cost < computing


class Mover(Protocol):
    """The runner's side of swapping, which copies blocks and states to and from the host.

    A copy runs after the steps launched so far, and before any later step. The scheduler never
    looks inside what `save` and `save_state` return.
    """

    def save(self, blocks: list[int]) -> Any: ...

    def restore(self, piece: Any, blocks: list[int]) -> None: ...

    def save_state(self, slot: int) -> Any: ...

    def restore_state(self, state: Any, slot: int) -> None: ...


class Swapped(NamedTuple):
    """The KV of a preempted sequence's first `tokens` tokens, in host memory.

    Attributes:
        offsets: Where each page starts among the pieces' blocks, by group and page number.
    """

    tokens: int
    pieces: list[Any]
    offsets: dict[tuple[int, int], int]
    state: Any = None


@dataclasses.dataclass
class HostCache:
    """The host memory that holds the KV of preempted sequences."""

    plan: SwapPlan
    mover: Mover
    used_pieces: int = 0

    def save(self, pages: Sequence[Page], shared: int, tokens: int, slot: int) -> Swapped | None:
        """Copies pages, and the slot's recurrent state, to host memory.

        Returns None if there is no room, or if recomputing tokens [shared, tokens) is quicker.
        """
        blocks: list[int] = []
        offsets = {}
        for page in pages:
            offsets[page.group, page.number] = len(blocks)
            blocks += page.blocks
        count = math.ceil(len(blocks) / self.plan.piece_blocks) + self.plan.state_pieces
        has_room = self.used_pieces + count <= self.plan.pieces
        if not has_room or not self.plan.pays(count, shared, tokens):
            return None
        self.used_pieces += count
        padding = -len(blocks) % self.plan.piece_blocks
        blocks += [NO_BLOCK] * padding
        pieces = [self.mover.save(piece) for piece in self._split(blocks)]
        state = self.mover.save_state(slot) if self.plan.state_pieces else None
        return Swapped(tokens, pieces, offsets, state)

    def restore(self, swapped: Swapped, pages: Iterable[Page]) -> None:
        """Fills these pages, which may be only some of those that were saved."""
        targets = [NO_BLOCK] * (len(swapped.pieces) * self.plan.piece_blocks)
        for page in pages:
            offset = swapped.offsets[page.group, page.number]
            targets[offset : offset + len(page.blocks)] = page.blocks
        for piece, blocks in zip(swapped.pieces, self._split(targets), strict=True):
            if min(blocks) < NO_BLOCK:
                self.mover.restore(piece, blocks)

    def restore_state(self, swapped: Swapped, slot: int) -> None:
        if self.plan.state_pieces:
            self.mover.restore_state(swapped.state, slot)

    def discard(self, swapped: Swapped) -> None:
        self.used_pieces -= len(swapped.pieces) + self.plan.state_pieces

    def _split(self, blocks: list[int]) -> list[list[int]]:
        size = self.plan.piece_blocks
        return [blocks[start : start + size] for start in range(0, len(blocks), size)]
