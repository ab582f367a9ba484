"""A step: a pure function over one forward pass. Its three kinds differ in how tokens mix."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cbjax.execution.batch import LAST_SAMPLED, NO_SLOT, Batch
from cbjax.execution.state import State
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import (
    Decoder,
    DecoderLayer,
    Embedded,
    LayerInputs,
    LayerOutputs,
    through_layers,
)
from cbjax.models.layers import Hidden
from cbjax.models.protocol import Module, forward
from cbjax.parallel.layers import ExpertSplit, HeadSplit, RecurrenceSplit
from cbjax.parallel.meshes import AnyMesh
from cbjax.planning.backends import Backends
from cbjax.scheduling.kv_layout import Place
from cbjax.scheduling.sequence import StepKind
from cbjax_kernels import (
    ExpertSpec,
    ExpertWeights,
    Filters,
    Heads,
    KeysOrValues,
    PagedKV,
    Routes,
    Rows,
    Signals,
    Sinks,
    Values,
    mix_experts,
    plan_mixed,
    recur,
    write_kv,
)
from cbjax_kernels.rows import spread_counts


class LastHidden(NamedTuple):
    """Each row's last hidden state, for the sampler. A row that does not sample has `NO_SLOT`."""

    hidden: Hidden
    slots: Int[Array, "rows"]
    lengths: Int[Array, "rows"]

    def padded(self, rows: int) -> "LastHidden":
        extra = 0, rows - len(self.slots)
        slots = jnp.pad(self.slots, extra, constant_values=NO_SLOT)
        return LastHidden(
            jnp.pad(self.hidden, (extra, (0, 0))), slots, jnp.pad(self.lengths, extra)
        )


class StepResult(NamedTuple):
    """What a step returns beside the state. A model without experts has none to report."""

    last_hidden: LastHidden
    experts: Int[Array, "tokens expert_layers chosen"] | None


Chosen = list[Int[Array, "tokens chosen"]]  # The experts, for each layer that has them.


class Placement(NamedTuple):
    """Where a batch's tokens belong: its rows, and each token's slot and position.

    Padding has the position -1. `samples` says of each row whether its next token is sampled.
    """

    rows: Rows
    samples: Int[Array, "rows"]
    slots: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One kind of step for one model. It is `begin`, then `layer` for each layer, then `end`.

    In a prefill step, rows have no past, and attend to their own keys without reading the pool.
    In a decode step, each row has one token. A mixed step takes any rows.
    """

    kind: StepKind
    config: DecoderConfig
    places: Mapping[int, Place]
    backends: Backends
    mesh: AnyMesh
    max_rows: int

    def __call__(self, model: Module, state: State, batch: Batch) -> tuple[State, StepResult]:
        """Writes the batch's KV and recurrent states, and returns what the head needs."""
        if type(model) is not Decoder:
            return self._call_own_module(model, state, batch)
        state, (placement, embedded) = self.begin(model, state, batch)
        # Layers of one kind are traced once, and only for this step, so no later edit is missed.
        jitted = jax.jit(functools.partial(self.layer), static_argnums=0)
        chosen: Chosen = []

        def run(index: int, layer: DecoderLayer, *inputs: Any) -> LayerOutputs:
            nonlocal state
            first, offset = self.first_like(index), self.offset(index)
            state, (outputs, own) = jitted(first, layer, state, placement, offset, *inputs)
            chosen.extend(own)
            return outputs

        hidden = through_layers(self.config, model.layers, embedded, run)
        return self.end(state, placement, hidden, chosen)

    def begin(
        self, model: Decoder, state: State, batch: Batch
    ) -> tuple[State, tuple[Placement, Embedded]]:
        state, placement, token_ids = _place(state, batch)
        return state, (placement, model.embed(token_ids, placement.positions))

    def layer(
        self,
        index: int,
        layer: DecoderLayer,
        state: State,
        placement: Placement,
        offset: Array,
        x: Hidden,
        inputs: LayerInputs,
    ) -> tuple[State, tuple[LayerOutputs, Chosen]]:
        """Runs the layer that has this `offset`, and is of the same kind as layer `index`."""
        ops = _Ops(self, state, placement)
        attend = functools.partial(ops.recur if layer.is_recurrent else ops.attend, offset, index)
        outputs = layer(x, inputs, attend, ops.mix)
        return ops.state, (outputs, ops.chosen)

    def end(
        self, state: State, placement: Placement, hidden: Hidden, chosen: Chosen
    ) -> tuple[State, StepResult]:
        rows, hidden = placement.rows, hidden.astype(state.hidden.dtype)
        if self.kind != "decode":
            state = state._replace(hidden=state.hidden.at[: len(hidden)].set(hidden))
        slots = jnp.where(placement.samples, rows.slots, NO_SLOT)
        last_hidden = LastHidden(hidden[rows.q_starts + rows.q_lens - 1], slots, rows.kv_lens)
        experts = jnp.stack(chosen, axis=1).astype(jnp.int16) if chosen else None
        # One shape for all buckets, so that head programs add to the steps and do not multiply.
        return state, StepResult(last_hidden.padded(self.max_rows), experts)

    def first_like(self, index: int) -> int:
        """The first layer that has this one's config, and so its layer group."""
        return self.config.layers.index(self.config.layers[index])

    def offset(self, index: int) -> np.int32:
        """Where a layer's state lies: its first tile, or its number among the recurrent layers."""
        if index in self.places:
            return np.int32(self.places[index].first_tile)
        return np.int32([*self.config.recurrences].index(index))

    def _call_own_module(
        self, model: Module, state: State, batch: Batch
    ) -> tuple[State, StepResult]:
        state, placement, token_ids = _place(state, batch)
        ops = _Ops(self, state, placement)

        def attend(index: int, *inputs: Any) -> Heads:
            return ops.attend(self.offset(index), index, *inputs)

        def recur(index: int, *inputs: Any) -> Values:
            return ops.recur(self.offset(index), index, *inputs)

        dtype = state.hidden.dtype
        hidden = forward(model, token_ids, placement.positions, attend, dtype, recur, ops.mix)
        return self.end(ops.state, placement, hidden, ops.chosen)


class _Ops:
    """The attention, recurrence and experts that a step hands a model. They update `state`."""

    def __init__(self, step: Step, state: State, placement: Placement) -> None:
        self.state = state
        self.chosen: Chosen = []
        self._step, self._placement = step, placement

    def attend(
        self,
        first_tile: Any,
        index: int,
        q: Heads,
        k: KeysOrValues,
        v: KeysOrValues,
        sinks: Sinks = None,
    ) -> Heads:
        step, group = self._step, self._step.places[index].group
        split = HeadSplit.of(step.config, index, step.mesh)

        @split.on_each_device
        def write_and_attend(
            pool: Array, q: Heads, k: Array, v: Array, sinks: Sinks, where: Any
        ) -> Any:
            table, first_tile, placement = where
            cache = PagedKV(pool, table, first_tile)
            if step.config.layers[index].kv_from is None:
                cache = write_kv(cache, k, v, placement.slots, placement.positions)
            # Each layer plans its attention, and XLA merges the copies.
            backend, spec, rows = step.backends.attention[group], split.local, placement.rows
            if step.kind == "prefill":
                return cache.pool, backend.plan_prefill(spec, rows, len(q))(q, k, v, sinks)
            if step.kind == "decode":
                return cache.pool, backend.plan_decode(spec, rows)(q, cache, sinks)
            return cache.pool, plan_mixed(backend, spec, rows, len(q))(q, cache, sinks)

        qkv = (x.astype(self.state.hidden.dtype) for x in (q, k, v))
        where = self.state.tables[group], jnp.asarray(first_tile), self._placement
        pool, heads = write_and_attend(self.state.pool, *qkv, sinks, where)
        self.state = self.state._replace(pool=pool)
        return heads.astype(q.dtype)

    def recur(self, nth: Any, index: int, signals: Signals, filters: Filters) -> Values:
        step = self._step
        split = RecurrenceSplit.of(step.config.recurrences[index], step.mesh)
        rule = functools.partial(recur, step.backends.recurrence, split.local, step.kind)
        inputs = self._placement.rows, signals, filters, self.state.recurrent, jnp.asarray(nth)
        values, states = split.on_each_device(rule)(*inputs)
        self.state = self.state._replace(recurrent=states)
        return values

    def mix(self, spec: ExpertSpec, x: Hidden, routes: Routes, weights: ExpertWeights) -> Hidden:
        """Padding goes to no expert, or a step would read more weights for it."""
        self.chosen.append(routes.experts)
        split, is_real = ExpertSplit.of(spec, self._step.mesh), self._placement.positions >= 0
        routes = routes._replace(experts=jnp.where(is_real[:, None], routes.experts, -1))
        mix = functools.partial(mix_experts, self._step.backends.experts, split.local)
        return split.on_each_device(mix)(x, routes, weights)


def _place(state: State, batch: Batch) -> tuple[State, Placement, Int[Array, "tokens"]]:
    """The state with the batch's new pages, where its tokens belong, and their ids."""
    rows = Rows(batch.slots, jnp.cumsum(batch.q_lens) - batch.q_lens, batch.q_lens, batch.kv_lens)
    row, nth, used = spread_counts(rows.q_lens, len(batch.token_ids))
    slots, positions = rows.slots[row], jnp.where(used, (rows.kv_lens - rows.q_lens)[row] + nth, -1)
    given = batch.token_ids
    token_ids = jnp.where(given == LAST_SAMPLED, state.last_tokens[slots], given)
    placement = Placement(rows, batch.samples, slots, positions)
    return state.with_pages(batch.new_pages), placement, token_ids
