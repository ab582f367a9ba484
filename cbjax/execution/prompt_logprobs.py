"""Prompt logprobs. The head runs over a step's hidden states, a piece of a few rows at a time."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from cbjax.request import LogprobRecord, Logprobs, Sample
from cbjax.scheduling.sequence import ScheduledStep


@dataclasses.dataclass(frozen=True)
class PromptScores:
    """The prompt logprobs of one step, on their way from the device.

    `spans` has each record's tokens in the step, and `pieces` the results by their number.
    """

    spans: list[tuple[LogprobRecord, range]]
    pieces: dict[int, Logprobs]
    rows: int

    @classmethod
    def launch(cls, step: ScheduledStep[Sample], rows: int, score: Callable[..., Logprobs]) -> Self:
        """`score(start, next_ids)` dispatches the head for `rows` of the step's tokens."""
        next_ids = np.zeros(step.tokens + rows, np.int32)
        spans, at = [], len(step.decodes)
        for sample, start, end in step.chunks:
            if (positions := step.scored.get(sample)) and sample.prompt_logprobs:
                span = range(at + positions.start - start, at + positions.stop - start)
                following = slice(positions.start + 1, positions.stop + 1)
                next_ids[span.start : span.stop] = sample.request.prompt_ids[following]
                spans.append((sample.prompt_logprobs, span))
            at += end - start
        numbers = sorted({token // rows for _, span in spans for token in span})
        pieces = {n: score(np.int32(n * rows), next_ids[n * rows :][:rows]) for n in numbers}
        return cls(spans, pieces, rows)

    def deliver(self) -> None:
        pieces = jax.device_get(self.pieces)
        for record, span in self.spans:
            for number, row in (divmod(token, self.rows) for token in span):
                record.add(pieces[number], row)
