"""Structured output: uploads each constrained sample's mask of the tokens that may come next."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array

from cbjax.execution.batch import NO_SLOT
from cbjax.execution.features.feature import Feature, ForwardPass
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.models.config import DecoderConfig
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey, Task
from cbjax.planning.slots import mask_words
from cbjax.request import Sample
from cbjax.text.constraints.constraint import Constraint, allowed_tokens

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

LOAD = ProgramKey(Task.LOAD_MASKS)
MASKS_AT_ONCE = 32


class Masks(Feature):
    """The feature that fills `State.masks` ahead of each step's sampler."""

    def __init__(self, plan: Plan, config: DecoderConfig) -> None:
        super().__init__(plan, config)
        self._is_constrained = np.zeros(plan.max_requests, bool)  # By slot.
        self._piece_rows = min(plan.max_requests, MASKS_AT_ONCE)
        self._words = mask_words(config.vocab_size)

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        slots = shaped((self._piece_rows,))
        masks = shaped((self._piece_rows, self._words))
        return {LOAD: Program(load_masks, (slots, masks))}

    def admit(self, runner: Runner, sample: Sample) -> None:
        self._is_constrained[sample.slot] = sample.request.constraint is not None

    def before_sampler(self, runner: Runner, forward: ForwardPass) -> None:
        """Uploads only the constrained rows' masks, in pieces of one size."""
        rows = np.flatnonzero(self._is_constrained[forward.slots])
        if not len(rows):
            return
        padding = np.full(-len(rows) % self._piece_rows, NO_SLOT)
        slots = np.append(forward.slots[rows], padding).astype(np.int32)
        constraints = [_caught_up(forward.step.sampling[row]) for row in rows.tolist()]
        masks = allowed_tokens(constraints, (len(slots), self._words))
        for start in range(0, len(slots), self._piece_rows):
            piece = slice(start, start + self._piece_rows)
            runner.run(LOAD, slots[piece], masks[piece])


def load_masks(weights: Leaves, state: State, slots: Array, masks: Array) -> tuple[State, None]:
    return state._replace(masks=state.masks.at[slots].set(masks, mode="drop")), None


def _caught_up(sample: Sample) -> Constraint:
    """Advances a sample's constraint past all its tokens so far, and returns it."""
    request = sample.request
    assert request.constraint is not None
    sample.constraint = sample.constraint or request.constraint()
    sample.constraint.follow(sample.token_ids, len(request.prompt_ids))
    return sample.constraint
