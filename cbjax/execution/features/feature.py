"""What an optional feature of the runner can do. `catalog.py` lists the features."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Protocol

import numpy as np

from cbjax.execution.program import Program
from cbjax.models.config import DecoderConfig
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey
from cbjax.request import Sample
from cbjax.scheduling.sequence import ScheduledStep

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner
    from cbjax.execution.steps import StepResult


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """A step whose forward pass has been dispatched. `slots` are those of the rows that sample."""

    step: ScheduledStep[Sample]
    key: ProgramKey
    result: StepResult
    slots: np.ndarray


class Delivery(Protocol):
    """A feature's results on their way from the device."""

    def deliver(self) -> None:
        """Waits for the results, and gives them to their samples."""


class Feature:
    """An optional feature. It overrides the methods that it needs."""

    def __init__(self, plan: Plan, config: DecoderConfig) -> None:
        self.plan = plan
        self.config = config

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        """Defines its programs. `planning/program_keys.py` has to list their keys."""
        return {}

    def admit(self, runner: Runner, sample: Sample) -> None:
        """Fills in a slot that a sample has just taken, as it does again after a preemption."""

    def drop_cached(self) -> None:
        """Forgets what it has computed, since the state or the weights are new."""

    def before_forward(self, runner: Runner, step: ScheduledStep[Sample]) -> None:
        """Runs once a step's samples are admitted, ahead of its forward pass."""

    def before_sampler(self, runner: Runner, forward: ForwardPass) -> None:
        """Runs once the forward pass is dispatched, and earlier tokens have reached the host."""

    def after_sampler(self, runner: Runner, forward: ForwardPass) -> Delivery | None:
        """Runs once the sampler is dispatched, and returns any results that have to be awaited."""
        return None
