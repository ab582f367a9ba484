"""`model_args`: keeps each slot's arrays on the device, and spreads them over a step's tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array

from cbjax.execution.features.feature import Feature
from cbjax.execution.placement import Placement
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.models.context import Context, TokenArgs
from cbjax.planning.program_keys import ProgramKey, Task
from cbjax.request import Sample
from cbjax_kernels.indexing import take

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

LOAD = ProgramKey(Task.LOAD_MODEL_ARGS)


class ModelArgTables(Feature):
    """The feature that fills a slot's row in each of `State.model_args`."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        tables = builder.state.model_args
        rows = {name: shaped(table.shape[1:], table.dtype) for name, table in tables.items()}
        return {LOAD: Program(load_model_args, (shaped(()), rows))}

    def admit(self, runner: Runner, sample: Sample) -> None:
        rows = dict(sample.request.params.model_args or {})
        runner.run(LOAD, np.int32(sample.slot), rows)


def load_model_args(
    weights: Leaves, state: State, slot: Array, rows: dict[str, Array]
) -> tuple[State, None]:
    tables = {name: table.at[slot].set(rows[name]) for name, table in state.model_args.items()}
    return state._replace(model_args=tables), None


def context_of(state: State, placement: Placement) -> Context:
    """Returns the context of a step's tokens, within its program."""
    args = {name: take(table, placement.slots) for name, table in state.model_args.items()}
    return Context(placement.positions, TokenArgs(args))
