"""The few sizes that batches are padded to, so that few programs serve them all."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Self

MIN_ROWS = 8  # Smaller matmuls are slower on a GPU. On a CPU, only a single row is much faster.
SCORED_ROWS = 128
FEW_SAMPLED = 64  # With fewer rows, a GPU's head is bound by reading its weight.
COARSE = tuple(MIN_ROWS << shift for shift in range(20))
FINE = tuple(sorted({*COARSE, *(size * 3 // 2 for size in COARSE if size >= 64)}))


def up_to(ladder: Sequence[int], limit: int) -> tuple[int, ...]:
    """The rungs below `limit`, and one that just holds it."""
    top = limit + -limit % MIN_ROWS
    return (*(size for size in ladder if size < top), top)


def thinned(ladder: Sequence[int]) -> tuple[int, ...]:
    """Without the rung whose loss adds the least padding. The top one stays."""
    below = [MIN_ROWS // 2, *ladder]
    index = min(range(len(ladder) - 1), key=lambda i: ladder[i + 1] / below[i])
    return (*ladder[:index], *ladder[index + 1 :])


def smallest_holding(ladder: Sequence[int], count: int) -> int:
    return ladder[bisect.bisect_left(ladder, count)]


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Sizes for steps with prompts, for decode steps, and for the head and sampler.

    With `has_prefill`, the largest step has a program of its own for prompts with no past.
    """

    tokens: tuple[int, ...]
    decodes: tuple[int, ...]
    sampled: tuple[int, ...]
    has_prefill: bool = True

    @classmethod
    def build(
        cls, ladder: Sequence[int], max_tokens: int, max_requests: int, small_heads: bool = True
    ) -> Self:
        """Without `small_heads`, the head has one size below `FEW_SAMPLED` rows."""
        rows = min(max_tokens, max_requests)
        reachable = ladder[: bisect.bisect_left(ladder, max_tokens) + 1]
        decodes = up_to(ladder, rows)
        # Each size of the sampler is six programs, so those below the top at least double.
        sampled = [decodes[0]]
        for size in decodes[1:]:
            if size >= 2 * sampled[-1] or size == decodes[-1]:
                sampled.append(size)
        if not small_heads:
            sampled = sampled[max(bisect.bisect_left(sampled, FEW_SAMPLED) - 1, 0) :]
        return cls(tuple(reachable), decodes, tuple(sampled))

    def with_single_row(self) -> Self:
        """With sizes for one decoding request, if the smallest ones are not set higher."""
        if self.decodes[0] != MIN_ROWS:
            return self
        return dataclasses.replace(self, decodes=(1, *self.decodes), sampled=(1, *self.sampled))

    @property
    def max_rows(self) -> int:
        return self.decodes[-1]

    @property
    def scored_rows(self) -> int:
        """The tokens of prompts whose logits exist at once."""
        return min(self.tokens[-1], SCORED_ROWS)

    @property
    def kept_rows(self) -> int:
        """The largest step's tokens, in whole pieces of `scored_rows`."""
        return self.tokens[-1] + -self.tokens[-1] % self.scored_rows
