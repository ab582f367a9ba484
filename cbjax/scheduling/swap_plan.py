"""How much KV host memory may hold, and when copying it there beats computing it again."""

import dataclasses

from cbjax.utils.units import MIB

LARGEST_PIECE = 32 * MIB
FEWEST_PIECES = 16  # In the pool and in host memory, so that rounding up to pieces wastes little.


def piece_blocks(block_bytes: int, pool_blocks: int, host_bytes: int) -> int:
    """The blocks that one copy moves. Copies have one shape, and so one program each way."""
    return max(
        min(largest_piece(block_bytes, host_bytes) // block_bytes, pool_blocks // FEWEST_PIECES), 1
    )


def largest_piece(block_bytes: int, host_bytes: int) -> int:
    """In bytes, whatever the pool."""
    return max(min(LARGEST_PIECE, host_bytes // FEWEST_PIECES), block_bytes) if host_bytes else 0


@dataclasses.dataclass(frozen=True)
class SwapPlan:
    """Costs are in floating-point operations, or the number that would take as long.

    Attributes:
        pieces: How many host memory may hold.
        piece_cost: Of copying a piece one way.
        token_cost: Of one token's matmuls, and its attention in windowed layers.
        key_cost: Of one token's attention to one key, in all full layers.
    """

    piece_blocks: int
    pieces: int
    piece_cost: int
    token_cost: int
    key_cost: int

    def pays(self, pieces: int, start: int, end: int) -> bool:
        """Whether copying `pieces` there and back beats computing tokens [start, end)."""
        computing = (end - start) * (self.token_cost + self.key_cost * (start + end) // 2)
        return 2 * pieces * self.piece_cost < computing
