"""`embed` and `classify`: sums each prompt's normalized hidden states, a step at a time."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cbjax.execution.features.feature import Feature, ForwardPass
from cbjax.execution.features.prompt_logprobs import scored_spans
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.models.decoder import Decoder
from cbjax.planning.program_keys import ProgramKey, Task
from cbjax.request import PoolingRecord

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

POOL = ProgramKey(Task.POOL)


class Sums(NamedTuple):
    """Each prompt's sum over its pooled tokens in one step, and a classifier's scores for it."""

    hidden: Float[Array, "rows hidden"]
    scores: Float[Array, "rows labels"] | None


@dataclasses.dataclass(frozen=True)
class StepSums:
    """The sums of one step. `records` has the prompt of each row."""

    records: list[PoolingRecord]
    sums: Sums

    def deliver(self) -> None:
        hidden, scores = jax.device_get(self.sums)
        for row, record in enumerate(self.records):
            record.add(scores[row] if record.classifies else hidden[row])


class Pooling(Feature):
    """The feature that pools prompts, from the hidden states that a step leaves in the state."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        buckets = self.plan.buckets

        def pool(weights: Leaves, state: State, rows: Int[Array, "tokens"]) -> tuple[State, Sums]:
            model = builder.model_with(weights)
            hidden = model.norm(state.hidden) if isinstance(model, Decoder) else state.hidden
            # A product with a matrix of zeros and ones would spread one prompt's NaN to all.
            sums = jax.ops.segment_sum(hidden.astype(jnp.float32), rows, buckets.max_rows)
            scores = None
            if self.config.classifier:
                scores = model.score(sums.astype(hidden.dtype), jnp.float32)
            return state, Sums(sums, scores)

        return {POOL: Program(pool, (shaped((buckets.kept_rows,)),))}

    def after_sampler(self, runner: Runner, forward: ForwardPass) -> StepSums | None:
        spans = [
            (sample.request.pooling, tokens)
            for sample, _, tokens in scored_spans(forward.step)
            if sample.request.pooling
        ]
        if not spans:
            return None
        buckets = self.plan.buckets
        rows = np.full(buckets.kept_rows, buckets.max_rows, np.int32)  # Out of range, so dropped.
        for row, (_, tokens) in enumerate(spans):
            rows[tokens.start : tokens.stop] = row
        sums = jax.copy_to_host_async(runner.run(POOL, rows))
        return StepSums([record for record, _ in spans], sums)
