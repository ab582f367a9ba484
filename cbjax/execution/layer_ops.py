"""The attention, recurrence and experts that a step hands to a model, over the paged state."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cbjax.execution.placement import Placement
from cbjax.execution.state import State
from cbjax.models.layers import Hidden
from cbjax.parallel.layers import ExpertSplit, HeadSplit, RecurrenceSplit
from cbjax.planning.program_keys import StepKind
from cbjax_kernels import (
    AttentionBackend,
    AttentionSpec,
    ExpertLora,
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


class PagedOps:
    """The ops that mix tokens, for one step. Each call updates `state`.

    `layer` is the number of the layer that calls, or of one with the same config.
    """

    def __init__(self, step: Step, state: State, placement: Placement) -> None:
        self.state = state
        self.aux = AuxOutputs([], [])
        self._step = step
        self._placement = placement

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
        split = HeadSplit.of(step.config, layer, step.mesh)

        @split.on_each_device
        def write_and_attend(
            pool: Array,
            q: Heads,
            k: KeysOrValues,
            v: KeysOrValues,
            sinks: Sinks,
            where: tuple[Array, Array, Placement],
        ) -> tuple[Array, Heads]:
            table, first_tile, placement = where
            cache = PagedKV(pool, table, first_tile)
            if step.config.layers[layer].kv_from is None:
                cache = write_kv(cache, k, v, placement.slots, placement.positions)
            backend = step.backends.attention[group]
            heads = self._attention(backend, split.local, placement.rows, cache, q, k, v, sinks)
            return cache.pool, heads

        qkv = (x.astype(self.state.hidden.dtype) for x in (q, k, v))
        where = self.state.tables[group], jnp.asarray(first_tile), self._placement
        pool, heads = write_and_attend(self.state.pool, *qkv, sinks, where)
        self.state = self.state._replace(pool=pool)
        return heads.astype(q.dtype)

    def recur(self, offset: Offset, layer: int, signals: Signals, filters: Filters) -> Values:
        """Runs a recurrent layer's rule from each row's state. A verify step only reads them."""
        step = self._step
        split = RecurrenceSplit.of(step.config.recurrences[layer], step.mesh)
        if step.kind == StepKind.VERIFY:
            commits = False
            rule = functools.partial(recur_drafts, split.local, step.width, commits)
            self.aux.recurrent.append((signals, filters))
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
