"""The attention, recurrence and experts that a step hands to a model, over the paged state."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cbjax.execution.placement import Placement
from cbjax.execution.rotations import RecordingPhases
from cbjax.execution.state import State
from cbjax.models.layers import Hidden
from cbjax.parallel.layers import ExpertSplit, HeadSplit, RecurrenceSplit
from cbjax.planning.program_keys import StepKind
from cbjax_kernels import (
    Attended,
    AttentionBackend,
    AttentionSpec,
    ExpertLora,
    ExpertSpec,
    ExpertWeights,
    Filters,
    FusingBackend,
    Heads,
    KeysOrValues,
    NewTokens,
    PagedKV,
    Rotation,
    Routes,
    Rows,
    Signals,
    Sinks,
    Values,
    as_stored,
    mix_adapted_experts,
    mix_experts,
    plan_mixed,
    plan_short,
    recur,
    recur_drafts,
    write_kv,
)

if TYPE_CHECKING:
    from cbjax.execution.steps import Step

# Where a layer's state lies: its first tile in a page, or its number among the recurrent layers.
Offset = Array | np.int32


class AuxOutputs(NamedTuple):
    """What layers give beside their hidden states, in the order of the layers.

    Attributes:
        experts: Those that each token chose, for `features/routed_experts.py`.
        recurrent: The inputs that a verify step did not commit, for `features/recurrent.py`.
    """

    experts: list[Int[Array, "tokens chosen"]]
    recurrent: list[tuple[Signals, Filters]]

    def extend(self, other: AuxOutputs) -> None:
        self.experts.extend(other.experts)
        self.recurrent.extend(other.recurrent)


class Whole(NamedTuple):
    """The inputs of attention that are not split by head, so that every device has all of them."""

    table: Array
    first_tile: Array
    placement: Placement
    rotation: Rotation | None
    counters: Array


class PagedOps:
    """The ops that mix tokens, for one step. Each call updates `state`.

    `layer` is the number of the layer that calls, or of one with the same config.
    """

    def __init__(
        self, step: Step, state: State, placement: Placement, phases: RecordingPhases | None = None
    ) -> None:
        self.state = state
        self.aux = AuxOutputs([], [])
        self._step = step
        self._placement = placement
        self._phases = phases

    def attend(
        self,
        first_tile: Offset,
        layer: int,
        q: Heads,
        k: KeysOrValues,
        v: KeysOrValues,
        sinks: Sinks = None,
    ) -> Heads:
        """Writes the tokens' K and V to the pool, and attends over each token's whole past."""
        step = self._step
        group = step.places[layer].group
        backend = step.backends.attention[group]
        split = HeadSplit.of(step.config, layer, step.mesh)
        has_own_kv = step.config.layers[layer].kv_from is None
        may_fuse = has_own_kv and step.kind in (StepKind.DECODE, StepKind.MIXED)
        fusing = backend if may_fuse and isinstance(backend, FusingBackend) else None
        rotation = None
        if fusing and fusing.can_rotate(split.local) and self._phases:
            q, k, rotation = self._phases.undone(q, k)

        @split.on_each_device
        def write_and_attend(
            pool: Array, q: Heads, k: KeysOrValues, v: KeysOrValues, sinks: Sinks, whole: Whole
        ) -> Attended:
            cache = PagedKV(pool, whole.table, whole.first_tile)
            rows, _, slots, positions = whole.placement
            if fusing:
                new = NewTokens(q, k, v, whole.rotation, slots, positions)
                return self._fused(fusing, split.local, rows, new, cache, whole.counters, sinks)
            if has_own_kv:
                cache = write_kv(cache, k, split.local.stored_values(v), slots, positions)
            heads = self._attention(backend, split.local, rows, cache, q, k, v, sinks)
            return Attended(heads, cache.pool, whole.counters)

        state = self.state
        qkv = (x.astype(state.hidden.dtype) for x in (q, k, v))
        table = state.tables[group]
        whole = Whole(table, jnp.asarray(first_tile), self._placement, rotation, state.counters)
        heads, pool, counters = write_and_attend(state.pool, *qkv, sinks, whole)
        self.state = state._replace(pool=pool, counters=counters)
        return heads.astype(q.dtype)

    def recur(self, offset: Offset, layer: int, signals: Signals, filters: Filters) -> Values:
        """Runs a recurrent layer's rule from each row's state. A verify step only reads them."""
        step = self._step
        split = RecurrenceSplit.of(step.config.recurrences[layer], step.mesh)
        if step.kind == StepKind.VERIFY:
            commits = False
            rule = functools.partial(recur_drafts, split.local, step.width, commits)
            # A CPU's engine may hold the filters in a narrower dtype than the commit takes.
            self.aux.recurrent.append((signals, filters.astype(self.state.hidden.dtype)))
        else:
            rule = functools.partial(recur, step.backends.recurrence, split.local, step.kind.value)
        inputs = self._placement.rows, signals, filters, self.state.recurrent, jnp.asarray(offset)
        values, states = split.on_each_device(rule)(*inputs)
        self.state = self.state._replace(recurrent=states)
        return values

    def mix(
        self, spec: ExpertSpec, x: Hidden, routes: Routes, weights: ExpertWeights, *lora: ExpertLora
    ) -> Hidden:
        """Runs the experts. Padding goes to none, or a step would read more weights for it."""
        self.aux.experts.append(routes.experts)
        split = ExpertSplit.of(spec, self._step.mesh)
        is_real = self._placement.positions >= 0
        routes = routes._replace(experts=jnp.where(is_real[:, None], routes.experts, -1))
        function = mix_adapted_experts if lora else mix_experts
        mix = functools.partial(function, self._step.backends.experts, split.local)
        return split.on_each_device(mix)(x, routes, weights, *lora)

    def _fused(
        self,
        backend: FusingBackend,
        spec: AttentionSpec,
        rows: Rows,
        new: NewTokens,
        cache: PagedKV,
        counters: Array,
        sinks: Sinks,
    ) -> Attended:
        """Has the back end's kernels store the new tokens too, on one device's heads."""
        if self._step.kind == StepKind.DECODE:
            return backend.store_and_decode(spec, rows, new, cache, counters, sinks)
        q, cache = backend.store(spec, new, cache)
        return backend.attend_mixed(spec, rows, q, cache, counters, sinks)

    def _attention(
        self,
        backend: AttentionBackend,
        spec: AttentionSpec,
        rows: Rows,
        cache: PagedKV,
        q: Heads,
        k: KeysOrValues,
        v: KeysOrValues,
        sinks: Sinks,
    ) -> Heads:
        """Calls the kernel for the step's kind, on one device's heads.

        Every layer computes the same attention plan. XLA removes the duplicates, so it runs once a
        step.
        """
        match self._step.kind:
            case StepKind.PREFILL:
                # Rounded as in the pool, or results would depend on how prompts are cut.
                k = as_stored(cache, k)
                v = as_stored(cache, v)
                return backend.plan_prefill(spec, rows, len(q))(q, k, v, sinks)
            case StepKind.DECODE:
                return backend.plan_decode(spec, rows)(q, cache, sinks)
            case StepKind.VERIFY:
                return plan_short(backend, spec, rows, len(q), self._step.width)(q, cache, sinks)
            case StepKind.MIXED:
                return plan_mixed(backend, spec, rows, len(q))(q, cache, sinks)
