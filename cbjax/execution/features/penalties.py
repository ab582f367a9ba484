"""Penalties, logit bias and minimum lengths: uploads the tables that the sampler reads for them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cbjax.execution.features.feature import Feature
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.sampler.options import IN_PROMPT, ONE_OCCURRENCE, STOPS, variant_for
from cbjax.execution.state import State
from cbjax.planning.program_keys import ProgramKey, Task, Variant
from cbjax.request import Sample
from cbjax.sampling import HUGE

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

LOAD = ProgramKey(Task.LOAD_TOKEN_TABLES)


class Penalties(Feature):
    """The feature that fills a slot's rows of `State.token_stats` and `State.bias`."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        row = (self.config.vocab_size,)
        return {
            LOAD: Program(load_token_tables, (shaped(()), shaped(row), shaped(row, jnp.float32)))
        }

    def admit(self, runner: Runner, sample: Sample) -> None:
        if variant_for(sample.request) == Variant.PENALTIES:
            token_stats, bias = token_tables(sample, self.config.vocab_size)
            runner.run(LOAD, np.int32(sample.slot), token_stats, bias)


def token_tables(sample: Sample, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Builds a sample's two rows from its options and its confirmed tokens."""
    request = sample.request
    counts = np.bincount(np.array(sample.output_ids, np.int64), minlength=vocab_size)
    token_stats = counts.astype(np.int32) * ONE_OCCURRENCE
    token_stats[request.prompt_ids] |= IN_PROMPT
    token_stats[[token for token in request.stop_ids if token < vocab_size]] |= STOPS

    bias = np.zeros(vocab_size, np.float32)
    if given := request.params.logit_bias:
        amounts = np.fromiter(given.values(), np.float64)
        bias[np.fromiter(given, np.int64)] = np.where(amounts > -HUGE, amounts, -np.inf)
    return token_stats, bias


def load_token_tables(
    weights: Leaves, state: State, slot: Array, token_stats: Array, bias: Array
) -> tuple[State, None]:
    state = state._replace(token_stats=state.token_stats.at[slot].set(token_stats))
    return state._replace(bias=state.bias.at[slot].set(bias)), None
