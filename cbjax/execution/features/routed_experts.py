"""`return_routed_experts`: records the experts that a step's tokens chose."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cbjax.execution.features.feature import Feature, ForwardPass
from cbjax.models.config import DecoderConfig
from cbjax.planning.plan import Plan
from cbjax.request import Sample
from cbjax.scheduling.sequence import PromptChunk, ScheduledStep

if TYPE_CHECKING:
    from cbjax.execution.runner import Runner


@dataclasses.dataclass(frozen=True)
class StepRoutes:
    """The experts that a step's tokens chose. `places` has a first token and its record's rows."""

    experts: jax.Array
    places: list[tuple[int, np.ndarray]]

    def deliver(self) -> None:
        experts = np.asarray(self.experts)
        for first, rows in self.places:
            rows[...] = experts[first : first + len(rows)]


class RoutedExperts(Feature):
    """The feature that fills the `RouteRecord` of each sample that has one."""

    def __init__(self, plan: Plan, config: DecoderConfig) -> None:
        super().__init__(plan, config)
        self._is_recording = np.zeros(plan.max_requests, bool)  # By slot.

    def admit(self, runner: Runner, sample: Sample) -> None:
        self._is_recording[sample.slot] = sample.routes is not None

    def after_sampler(self, runner: Runner, forward: ForwardPass) -> StepRoutes | None:
        places = []
        for first_token, (sample, start, end) in self._rows(forward.step):
            if sample.routes:
                for offset, rows in sample.routes.places(start, end):
                    places.append((first_token + offset, rows))
        if not places:
            return None
        return StepRoutes(jax.copy_to_host_async(forward.result.experts), places)

    def _rows(self, step: ScheduledStep[Sample]) -> Iterator[tuple[int, PromptChunk[Sample]]]:
        """Yields the decodes that record, and all chunks, each with its first token in the step."""
        for row in np.flatnonzero(self._is_recording[step.slots]).tolist():
            drafts_ahead = step.drafts.counts[:row].sum() if step.drafts else 0
            length = step.lengths.item(row)
            yield row + drafts_ahead, PromptChunk(step.decodes[row], length - 1, length)
        first_token = len(step.decodes)
        for chunk in step.chunks:
            yield first_token, chunk
            first_token += chunk.end - chunk.start


def stacked(
    by_layer: list[Int[Array, "tokens chosen"]],
) -> Int[Array, "tokens expert_layers chosen"] | None:
    """Joins the layers' chosen experts, within a step's program."""
    return jnp.stack(by_layer, axis=1).astype(jnp.int16) if by_layer else None
