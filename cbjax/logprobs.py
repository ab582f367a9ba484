"""Log-probabilities, as programs return them and as they collect for a prompt or an output."""

import dataclasses
import math
from typing import Any, NamedTuple

TopLogprobs = dict[int, float]


class Logprobs(NamedTuple):
    """A program's arrays: for each row its token's logprob, and perhaps the likeliest tokens'."""

    chosen: Any
    best_ids: Any = None
    best: Any = None


@dataclasses.dataclass(eq=False, slots=True)
class LogprobRecord:
    """Each token's logprob, and those of the `k` likeliest tokens at its position."""

    k: int
    chosen: list[float] = dataclasses.field(default_factory=list)
    best: list[TopLogprobs] = dataclasses.field(default_factory=list)
    _for_prompt: tuple[Any, Any] = (), None

    def add(self, result: Logprobs, row: int) -> None:
        """Tokens that had no chance are left out of the likeliest."""
        self.chosen.append(result.chosen.item(row))
        if self.k:
            ids, best = (x[row, : self.k].tolist() for x in (result.best_ids, result.best))
            self.best.append({i: x for i, x in zip(ids, best, strict=True) if x > -math.inf})

    def for_prompt(self) -> tuple[Any, Any]:
        """Both as tuples that a prompt's samples share, with None for its first token."""
        if len(self._for_prompt[0]) != len(self.chosen) + 1:
            self._for_prompt = (None, *self.chosen), (None, *self.best) if self.k else None
        return self._for_prompt

    def last(self, count: int) -> tuple[list[float], list[TopLogprobs] | None]:
        start = len(self.chosen) - count
        return self.chosen[start:], self.best[start:] if self.k else None
