"""The few sizes that batches are padded to, so that few programs serve them all."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Self

MIN_ROWS = 8  # Smaller matmuls are slower on a GPU. On a CPU, only a single row is much faster.
SCORED_ROWS = 128
FEW_SAMPLED = 64  # With fewer rows, a GPU's head is bound by reading its weight.
# Ladders of bucket sizes. The fine one adds midpoints from 96 up, and quarters from 128 to 512,
# where decodes turn from reading weights to multiplying.
COARSE = tuple(MIN_ROWS * 2**power for power in range(20))
MIDPOINTS = tuple(size * 3 // 2 for size in COARSE if size >= 64)
QUARTERS = 160, 224, 320, 448
FINE = tuple(sorted({*COARSE, *MIDPOINTS, *QUARTERS}))
# Steps with prompts do without these sizes of the fine ladder. Small ones cost as much as 64
# tokens do, and a chunk can be cut to fit a coarser one.
FOR_DECODES_ONLY = frozenset({8, 16, 32, 96, *QUARTERS})


def up_to(ladder: Sequence[int], limit: int) -> tuple[int, ...]:
    """Returns the sizes below `limit`, then `limit` rounded up to a multiple of `MIN_ROWS`."""
    top = math.ceil(limit / MIN_ROWS) * MIN_ROWS
    return (*(size for size in ladder if size < top), top)


def thinned(ladder: Sequence[int]) -> tuple[int, ...]:
    """Drops the size whose loss adds the least padding. The largest size stays."""
    below = [MIN_ROWS // 2, *ladder]
    index = min(range(len(ladder) - 1), key=lambda i: ladder[i + 1] / below[i])
    return (*ladder[:index], *ladder[index + 1 :])


def smallest_holding(ladder: Sequence[int], count: int) -> int:
    """Returns the smallest size that is at least `count`."""
    return ladder[bisect.bisect_left(ladder, count)]


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The sizes that programs are compiled for.

    Attributes:
        tokens: The sizes of steps with prompts.
        decodes: The sizes of decode steps.
        sampled: The rows of the head and the sampler.
        has_prefill: Whether the largest step has a separate program for prompts with no past.
    """

    tokens: tuple[int, ...]
    decodes: tuple[int, ...]
    sampled: tuple[int, ...]
    has_prefill: bool = True

    @classmethod
    def build(
        cls, ladder: Sequence[int], max_tokens: int, max_requests: int, small_heads: bool = True
    ) -> Self:
        """Chooses sizes from a ladder. Without `small_heads`, one is below `FEW_SAMPLED`."""
        rows = min(max_tokens, max_requests)
        reachable = ladder[: bisect.bisect_left(ladder, max_tokens) + 1]
        decodes = up_to(ladder, rows)
        # Each size of the sampler is six programs, so those below the top at least double.
        sampled = [decodes[0]]
        for size in decodes[1:]:
            if size >= 2 * sampled[-1] or size == decodes[-1]:
                sampled.append(size)
        if not small_heads:
            num_small = bisect.bisect_left(sampled, FEW_SAMPLED)
            first_kept = max(num_small - 1, 0)
            sampled = sampled[first_kept:]
        return cls(tuple(reachable), decodes, tuple(sampled))

    def with_single_row(self) -> Self:
        """Adds sizes for one decoding request, unless the smallest size was set higher."""
        if self.decodes[0] != MIN_ROWS:
            return self
        return dataclasses.replace(self, decodes=(1, *self.decodes), sampled=(1, *self.sampled))

    def without_mixed(self, sizes: frozenset[int]) -> Self:
        """Leaves these sizes to decode steps. The largest size stays for steps with prompts too."""
        *smaller, largest = self.tokens
        kept = [size for size in smaller if size not in sizes]
        return dataclasses.replace(self, tokens=(*kept, largest))

    @property
    def max_rows(self) -> int:
        return self.decodes[-1]

    @property
    def scored_rows(self) -> int:
        """The prompt tokens whose logits are computed at once."""
        return min(self.tokens[-1], SCORED_ROWS)

    @property
    def kept_rows(self) -> int:
        """The largest step's tokens, rounded up to a multiple of `scored_rows`."""
        return math.ceil(self.tokens[-1] / self.scored_rows) * self.scored_rows
