"""Divides a budget of bytes: pool + slots + the higher of two peaks."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

FEWEST_TOKENS, FEWEST_REQUESTS = 8, 1


class FreeMemory(NamedTuple):
    """The bytes that new arrays can take: in `total`, and as the `largest` single one."""

    total: int
    largest: int

    @classmethod
    def unsplit(cls, size: int) -> "FreeMemory":
        return cls(size, size)

    def less(self, size: int) -> "FreeMemory":
        """What is left beside many small arrays, which fill the smaller blocks first."""
        return FreeMemory(self.total - size, min(self.largest, self.total - size))


class Limits(NamedTuple):
    """Tokens and requests a step."""

    tokens: int
    requests: int


@dataclasses.dataclass(frozen=True)
class Overhead:
    """The bytes beside the pool. The peaks belong to different programs, and so never add up.

    `recurrent` is the part of `slots` that recurrent layers keep.
    """

    slots: int
    layer_peak: int
    head_peak: int
    recurrent: int = 0

    @property
    def peak(self) -> int:
        return max(self.layer_peak, self.head_peak)

    @property
    def total(self) -> int:
        return self.slots + self.peak

    @property
    def binding_peak(self) -> str:
        return "layer" if self.layer_peak >= self.head_peak else "head"


def fit_limits(
    overhead: Callable[[Limits], Overhead],
    start: Limits,
    floor: Limits,
    allowed: Callable[[Limits], int],
) -> Limits:
    """Halves the limit that saves more, until the overhead is `allowed` or both are at `floor`."""

    def cost(limits: Limits) -> tuple[int, int]:
        costs = overhead(limits)
        return costs.total, costs.layer_peak + costs.head_peak

    limits = start
    while overhead(limits).total > allowed(limits) and limits != floor:
        fewer_tokens = limits._replace(tokens=max(limits.tokens // 2, floor.tokens))
        fewer_requests = limits._replace(requests=max(limits.requests // 2, floor.requests))
        limits = min((x for x in (fewer_tokens, fewer_requests) if x != limits), key=cost)
    return limits


def pool_share(budget: int, least_overhead: int) -> int:
    """Three quarters of the budget; or if no limits leave that, of the most that any leave."""
    most = budget - least_overhead
    return -(-3 * (budget if 4 * most >= 3 * budget else most) // 4)


def round_down(blocks: int, bits: int) -> int:
    """The pool's size is a shape. With few significant bits, runs share compiled programs."""
    return blocks - blocks % _unit(blocks, bits)


def round_up(blocks: int, bits: int) -> int:
    return blocks + -blocks % _unit(blocks, bits)


def _unit(count: int, bits: int) -> int:
    return 1 << max(count.bit_length() - bits, 0)
