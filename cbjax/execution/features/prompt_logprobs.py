"""Prompt logprobs: runs the head over a step's hidden states, a piece of a few rows at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array

from cbjax.execution.features.feature import Feature, ForwardPass
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.sampler.logprobs import logprobs_of
from cbjax.execution.state import State
from cbjax.planning.program_keys import ProgramKey, Task
from cbjax.request import LogprobRecord, Logprobs, Sample
from cbjax.scheduling.sequence import ScheduledStep

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

SCORE = ProgramKey(Task.SCORE)

Span = tuple[LogprobRecord, range]  # A prompt's record, and its scored tokens within a step.


@dataclasses.dataclass(frozen=True)
class PromptScores:
    """The prompt logprobs of one step. `pieces` has the results by their number."""

    spans: list[Span]
    pieces: dict[int, Logprobs]
    piece_rows: int

    def deliver(self) -> None:
        pieces = jax.device_get(self.pieces)
        for record, tokens in self.spans:
            for token in tokens:
                number, row = divmod(token, self.piece_rows)
                record.add(pieces[number], row)


class PromptLogprobs(Feature):
    """The feature that scores prompts, from the hidden states that a step leaves in the state."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        rows = self.plan.buckets.scored_rows

        def score(
            weights: Leaves, state: State, start: Array, next_ids: Array, slots: Array
        ) -> tuple[State, Logprobs]:
            hidden = jax.lax.dynamic_slice_in_dim(state.hidden, start, rows)
            logits = builder.logits(weights, state, hidden, slots)
            return state, logprobs_of(logits, next_ids, ranked=True)

        return {SCORE: Program(score, (shaped(()), shaped((rows,)), shaped((rows,))))}

    def after_sampler(self, runner: Runner, forward: ForwardPass) -> PromptScores | None:
        if not forward.step.scored:
            return None
        rows = self.plan.buckets.scored_rows
        spans, next_ids, slots = _scored_tokens(forward.step, padding=rows)
        numbers = {token // rows for _, tokens in spans for token in tokens}
        pieces = {}
        for number in sorted(numbers):
            start = number * rows
            within = slice(start, start + rows)
            piece = runner.run(SCORE, np.int32(start), next_ids[within], slots[within])
            pieces[number] = jax.copy_to_host_async(piece)
        return PromptScores(spans, pieces, rows)


def _scored_tokens(
    step: ScheduledStep[Sample], padding: int
) -> tuple[list[Span], np.ndarray, np.ndarray]:
    """Finds the tokens of a step that are scored, with each one's next token and its slot."""
    next_ids = np.zeros(step.tokens + padding, np.int32)
    slots = np.zeros_like(next_ids)
    spans = []
    for sample, positions, tokens in scored_spans(step):
        if sample.prompt_logprobs:
            following = slice(positions.start + 1, positions.stop + 1)
            next_ids[tokens.start : tokens.stop] = sample.request.prompt_ids[following]
            slots[tokens.start : tokens.stop] = sample.slot
            spans.append((sample.prompt_logprobs, tokens))
    return spans, next_ids, slots


def scored_spans(step: ScheduledStep[Sample]) -> Iterator[tuple[Sample, range, range]]:
    """Yields each sample in `step.scored`, with its positions and their places in the step."""
    offset = len(step.decodes)
    for sample, start, end in step.chunks:
        if positions := step.scored.get(sample):
            first = offset + positions.start - start
            yield sample, positions, range(first, first + len(positions))
        offset += end - start
