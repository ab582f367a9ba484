"""Logits processors: uploads each sample's tokens so far, which the processors read."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array

from cbjax.execution.features.feature import Feature
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.planning.program_keys import ProgramKey, Task
from cbjax.request import Sample

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

LOAD = ProgramKey(Task.LOAD_HISTORY)


class History(Feature):
    """The feature that fills a slot's row of `State.history`. The sampler appends to the row."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        return {LOAD: Program(load_history, (shaped(()), shaped(builder.state.history.shape[1:])))}

    def admit(self, runner: Runner, sample: Sample) -> None:
        history = np.zeros(runner.state.history.shape[1], np.int32)
        history[: len(sample.token_ids)] = sample.token_ids
        runner.run(LOAD, np.int32(sample.slot), history)


def load_history(
    weights: Leaves, state: State, slot: Array, token_ids: Array
) -> tuple[State, None]:
    return state._replace(history=state.history.at[slot].set(token_ids)), None
