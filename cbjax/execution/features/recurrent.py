"""Recurrent layers: copies their states to and from the prefix cache, and commits drafts to them.

A recurrent state cannot be rolled back. So a verify step only reads the states, and once the
sampler has accepted some drafts, a further program runs those into the states.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cbjax.execution.features.feature import Feature, ForwardPass
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.parallel.layers import RecurrenceSplit
from cbjax.planning.program_keys import ProgramKey, StepKind, Task
from cbjax.request import Sample
from cbjax_kernels import Filters, Rows, Signals, States, recur_drafts
from cbjax_kernels.indexing import take

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

COPY = ProgramKey(Task.COPY_STATE)


class Uncommitted(NamedTuple):
    """The inputs of all recurrent layers, stacked, from a step that left their states alone."""

    rows: Rows
    signals: Signals
    filters: Filters


class Recurrent(Feature):
    """The feature that keeps `State.recurrent` in line with the scheduler."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        programs = {COPY: Program(copy_state, (shaped(()), shaped(())))}
        if self.plan.drafting.max_drafts:
            for size in self.plan.buckets.decodes:
                programs[ProgramKey(Task.COMMIT, size)] = self._commit_program(builder, size)
        return programs

    def admit(self, runner: Runner, sample: Sample) -> None:
        if sample.cached_state_slot is not None:
            runner.run(COPY, np.int32(sample.cached_state_slot), np.int32(sample.slot))

    def before_sampler(self, runner: Runner, forward: ForwardPass) -> None:
        for source, target in forward.step.state_saves:
            runner.run(COPY, np.int32(source), np.int32(target))

    def after_sampler(self, runner: Runner, forward: ForwardPass) -> None:
        if forward.result.uncommitted:
            runner.run(ProgramKey(Task.COMMIT, forward.key.size), forward.result.uncommitted)

    def _commit_program(self, builder: ProgramBuilder, tokens: int) -> Program:
        spec = next(iter(self.config.recurrences.values()))
        split = RecurrenceSplit.of(spec, builder.mesh.abstract_mesh)
        layers = len(self.config.recurrences)
        by_token = layers, tokens, spec.key_heads
        qkv = shaped((*by_token, spec.channels), self.plan.dtype)
        gate = shaped((*by_token, spec.group), jnp.float32)
        filters = shaped((layers, spec.key_heads, spec.channels, spec.taps), self.plan.dtype)
        by_row = shaped((builder.batch_shape(ProgramKey(StepKind.VERIFY, tokens)).rows,))
        inputs = Uncommitted(
            Rows(by_row, by_row, by_row, by_row), Signals(qkv, gate, gate), filters
        )
        return Program(functools.partial(commit, split, self.plan.drafting.width), (inputs,))


def uncommitted(rows: Rows, by_layer: list[tuple[Signals, Filters]]) -> Uncommitted | None:
    """Joins the inputs that the layers left, within a step's program."""
    if not by_layer:
        return None
    signals, filters = jax.tree.map(lambda *layers: jnp.stack(layers), *by_layer)
    return Uncommitted(rows, signals, filters)


def commit(
    split: RecurrenceSplit, width: int, weights: Leaves, state: State, inputs: Uncommitted
) -> tuple[State, None]:
    """Runs the tokens that the sampler has accepted into the recurrent states."""
    rows = inputs.rows
    rejected = rows.kv_lens + 1 - take(state.lengths, rows.slots)
    rows = rows._replace(q_lens=jnp.where(rows.q_lens > 0, rows.q_lens - rejected, 0))
    commits = True
    rule = split.on_each_device(functools.partial(recur_drafts, split.local, width, commits))

    def commit_layer(
        states: States | None, layer: tuple[Array, Signals, Filters]
    ) -> tuple[States, None]:
        number, signals, filters = layer
        _, states = rule(rows, signals, filters, states, number)
        return states, None

    layers = jnp.arange(len(inputs.filters)), inputs.signals, inputs.filters
    states, _ = jax.lax.scan(commit_layer, state.recurrent, layers)
    return state._replace(recurrent=states), None


def copy_state(weights: Leaves, state: State, source: Array, target: Array) -> tuple[State, None]:
    # Without the barrier, XLA copies all the states, to read them beside writing one.
    state, copy = jax.lax.optimization_barrier((state, read_state(state, source)))
    return write_state(state, target, copy), None


def read_state(state: State, slot: Array) -> States:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, slot, 1, axis=1), state.recurrent)


def write_state(state: State, slot: Array, new: States) -> State:
    def write(states: Array, one_state: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(states, one_state, slot, axis=1)

    return state._replace(recurrent=jax.tree.map(write, state.recurrent, new))
