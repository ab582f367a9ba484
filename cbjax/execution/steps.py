"""A step: a pure function over one forward pass. Its kinds differ in how tokens mix."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cbjax.execution.batch import LAST_SAMPLED, NO_DRAFT, NO_SLOT, Batch
from cbjax.execution.state import State
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import (
    Decoder,
    DecoderLayer,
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
from cbjax.scheduling.sequence import ON_DEVICE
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
    as_stored,
    mix_experts,
    plan_mixed,
    plan_short,
    recur,
    recur_drafts,
    write_kv,
)
from cbjax_kernels.indexing import take
from cbjax_kernels.rows import spread_counts


class LastHidden(NamedTuple):
    """The hidden states that the sampler takes: each row's last, and one for each draft.

    One that is not to be sampled has `NO_SLOT`. `drafts` is None without speculation.
    """

    hidden: Hidden
    slots: Int[Array, "rows"]
    lengths: Int[Array, "rows"]
    drafts: Int[Array, "rows"] | None = None

    def padded(self, rows: int) -> "LastHidden":
        extra = 0, rows - len(self.slots)
        return LastHidden(
            jnp.pad(self.hidden, (extra, (0, 0))),
            jnp.pad(self.slots, extra, constant_values=NO_SLOT),
            jnp.pad(self.lengths, extra),
            None if self.drafts is None else jnp.pad(self.drafts, extra, constant_values=NO_DRAFT),
        )


class Placement(NamedTuple):
    """Where a batch's tokens belong: its rows, and each token's slot and position.

    Padding has the position -1. `samples` says of each row whether its next token is sampled.
    """

    rows: Rows
    samples: Int[Array, "rows"]
    slots: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]


class Computed(NamedTuple):
    """A step's tokens and their hidden states, for a draft layer."""

    placement: Placement
    token_ids: Int[Array, "tokens"]
    hidden: Hidden


class Uncommitted(NamedTuple):
    """The inputs of all recurrent layers, stacked, from a step that left their states alone."""

    rows: Rows
    signals: Signals
    filters: Filters


class Notes(NamedTuple):
    """What some layers leave for the step's end: their chosen experts, and uncommitted inputs."""

    experts: list[Int[Array, "tokens chosen"]]
    recurrent: list[tuple[Signals, Filters]]

    def add(self, other: "Notes") -> None:
        self.experts.extend(other.experts)
        self.recurrent.extend(other.recurrent)


class StepResult(NamedTuple):
    """What a step returns beside the state. What its model or its kind does not have is None."""

    last_hidden: LastHidden
    experts: Int[Array, "tokens expert_layers chosen"] | None = None
    uncommitted: Uncommitted | None = None
    computed: Computed | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One kind of step for one model. It embeds, runs `layer` for each layer, and then `end`.

    In a prefill step, rows have no past, and attend to their own keys without reading the pool.
    In a decode step, each row has one token, and in a verify step it has drafts too, up to `width`
    in all. A mixed step takes any rows.
    """

    kind: str
    config: DecoderConfig
    places: Mapping[int, Place]
    backends: Backends
    mesh: AnyMesh
    max_rows: int
    width: int

    def __call__(self, model: Module, state: State, batch: Batch) -> tuple[State, StepResult]:
        """Writes the batch's KV and recurrent states, and returns what the head needs."""
        if type(model) is not Decoder:
            return self._call_own_module(model, state, batch)
        state, placement, token_ids = _place(state, batch)
        embedded = model.embed(token_ids, placement.positions)
        # Layers of one kind are traced once, and only for this step, so no later edit is missed.
        jitted = jax.jit(functools.partial(self.layer), static_argnums=0)
        notes = Notes([], [])

        def run(index: int, layer: DecoderLayer, *inputs: Any) -> LayerOutputs:
            nonlocal state
            first, offset = self.first_like(index), self.offset(index)
            state, (outputs, own) = jitted(first, layer, state, placement, offset, *inputs)
            notes.add(own)
            return outputs

        hidden = through_layers(self.config, model.layers, embedded, run)
        return self.end(state, Computed(placement, token_ids, hidden), notes)

    def layer(
        self,
        index: int,
        layer: DecoderLayer,
        state: State,
        placement: Placement,
        offset: Array | np.int32,
        x: Hidden,
        inputs: LayerInputs,
    ) -> tuple[State, tuple[LayerOutputs, Notes]]:
        """Runs the layer that has this `offset`, and is of the same kind as layer `index`."""
        ops = _Ops(self, state, placement)
        attend = functools.partial(ops.recur if layer.is_recurrent else ops.attend, offset, index)
        outputs = layer(x, inputs, attend, ops.mix)
        return ops.state, (outputs, ops.notes)

    def end(self, state: State, computed: Computed, notes: Notes) -> tuple[State, StepResult]:
        placement, hidden = computed.placement, computed.hidden.astype(state.hidden.dtype)
        if self.kind in ("prefill", "mixed"):
            state = state._replace(hidden=state.hidden.at[: len(hidden)].set(hidden))
        # One shape for all buckets, so that head programs add to the steps and do not multiply.
        result = StepResult(self._to_sample(computed._replace(hidden=hidden)).padded(self.max_rows))
        if notes.experts:
            result = result._replace(experts=jnp.stack(notes.experts, axis=1).astype(jnp.int16))
        if notes.recurrent:
            stacked = jax.tree.map(lambda *each: jnp.stack(each), *notes.recurrent)
            result = result._replace(uncommitted=Uncommitted(placement.rows, *stacked))
        if len(self.config.layers) in self.places:  # It is the draft layer's place.
            # A draft program serves every kind of step, of which a verify step has fewer rows.
            extra = min(len(hidden), self.max_rows) - len(placement.samples)
            rows, samples = jax.tree.map(lambda x: jnp.pad(x, (0, extra)), placement[:2])
            placement = placement._replace(rows=rows, samples=samples)
            result = result._replace(computed=Computed(placement, computed.token_ids, hidden))
        return state, result

    def commit(self, state: State, uncommitted: Uncommitted) -> tuple[State, None]:
        """After the sampler of a verify step, runs the tokens that stand into their states."""
        rows, signals, filters = uncommitted
        rejected = rows.kv_lens + 1 - take(state.lengths, rows.slots)
        rows = rows._replace(q_lens=jnp.where(rows.q_lens > 0, rows.q_lens - rejected, 0))
        split = RecurrenceSplit.of(next(iter(self.config.recurrences.values())), self.mesh)
        rule = split.on_each_device(functools.partial(recur_drafts, split.local, self.width, True))

        def commit_layer(states: Any, layer: tuple[Any, ...]) -> tuple[Any, None]:
            nth, *inputs = layer
            return rule(rows, *inputs, states, nth)[1], None

        layers = jnp.arange(len(filters)), signals, filters
        return state._replace(
            recurrent=jax.lax.scan(commit_layer, state.recurrent, layers)[0]
        ), None

    def _to_sample(self, computed: Computed) -> LastHidden:
        (rows, samples, slots, positions), token_ids, hidden = computed
        if self.kind == "verify":
            _, nth, used = spread_counts(rows.q_lens, len(hidden))
            drafts = jnp.where(used & (nth > 0), token_ids, NO_DRAFT)
            return LastHidden(hidden, jnp.where(used, slots, NO_SLOT), positions + 1, drafts)
        return LastHidden(
            hidden[rows.q_starts + rows.q_lens - 1],
            jnp.where(samples, rows.slots, NO_SLOT),
            rows.kv_lens,
            jnp.full_like(rows.slots, NO_DRAFT) if self.width > 1 else None,
        )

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
        return self.end(ops.state, Computed(placement, token_ids, hidden), ops.notes)


class _Ops:
    """The attention, recurrence and experts that a step hands a model. They update `state`."""

    def __init__(self, step: Step, state: State, placement: Placement) -> None:
        self.state = state
        self.notes = Notes([], [])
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
                # Rounded as in the pool, or results would depend on how prompts are cut.
                k, v = as_stored(cache, k), as_stored(cache, v)
                return cache.pool, backend.plan_prefill(spec, rows, len(q))(q, k, v, sinks)
            if step.kind == "decode":
                return cache.pool, backend.plan_decode(spec, rows)(q, cache, sinks)
            if step.kind == "verify":
                short = plan_short(backend, spec, rows, len(q), step.width)
                return cache.pool, short(q, cache, sinks)
            return cache.pool, plan_mixed(backend, spec, rows, len(q))(q, cache, sinks)

        qkv = (x.astype(self.state.hidden.dtype) for x in (q, k, v))
        where = self.state.tables[group], jnp.asarray(first_tile), self._placement
        pool, heads = write_and_attend(self.state.pool, *qkv, sinks, where)
        self.state = self.state._replace(pool=pool)
        return heads.astype(q.dtype)

    def recur(self, nth: Any, index: int, signals: Signals, filters: Filters) -> Values:
        step = self._step
        split = RecurrenceSplit.of(step.config.recurrences[index], step.mesh)
        if step.kind == "verify":
            rule = functools.partial(recur_drafts, split.local, step.width, False)
            self.notes.recurrent.append((signals, filters))
        else:
            rule = functools.partial(recur, step.backends.recurrence, split.local, step.kind)
        inputs = self._placement.rows, signals, filters, self.state.recurrent, jnp.asarray(nth)
        values, states = split.on_each_device(rule)(*inputs)
        self.state = self.state._replace(recurrent=states)
        return values

    def mix(self, spec: ExpertSpec, x: Hidden, routes: Routes, weights: ExpertWeights) -> Hidden:
        """Padding goes to no expert, or a step would read more weights for it."""
        self.notes.experts.append(routes.experts)
        split, is_real = ExpertSplit.of(spec, self._step.mesh), self._placement.positions >= 0
        routes = routes._replace(experts=jnp.where(is_real[:, None], routes.experts, -1))
        mix = functools.partial(mix_experts, self._step.backends.experts, split.local)
        return split.on_each_device(mix)(x, routes, weights)


def _place(state: State, batch: Batch) -> tuple[State, Placement, Int[Array, "tokens"]]:
    """The state with the batch's new pages, where its tokens belong, and their ids."""
    q_starts, given = jnp.cumsum(batch.q_lens) - batch.q_lens, batch.token_ids
    is_decode = (batch.q_lens > 0) & (take(given, q_starts) == LAST_SAMPLED)
    lengths = take(state.lengths, batch.slots)
    kv_lens = jnp.where(is_decode, lengths + batch.q_lens - 1, batch.kv_lens)
    rows = Rows(batch.slots, q_starts, batch.q_lens, kv_lens)
    row, nth, used = spread_counts(rows.q_lens, len(given))
    slots, positions = rows.slots[row], jnp.where(used, (rows.kv_lens - rows.q_lens)[row] + nth, -1)
    token_ids = jnp.where(given == LAST_SAMPLED, state.last_tokens[slots], given)
    if batch.guesses.size:
        is_draft = used & (nth > 0)
        guessed = take(batch.guesses, (row, nth - 1))
        drafts = jnp.where(guessed == ON_DEVICE, take(state.drafts, (slots, nth - 1)), guessed)
        token_ids = jnp.where(is_draft, drafts, token_ids)
        if state.history.size:  # A logits processor reads the drafts ahead of its position.
            where = jnp.where(is_draft, slots, NO_SLOT), positions
            state = state._replace(history=state.history.at[where].set(drafts, mode="drop"))
    placement = Placement(rows, batch.samples, slots, positions)
    return state.with_pages(batch.new_pages), placement, token_ids
