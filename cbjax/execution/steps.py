"""A step: a pure function over one forward pass. Its kinds differ in how tokens attend."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from cbjax.execution.batch import Batch
from cbjax.execution.features import (
    adapters,
    draft_layer,
    drafts,
    images,
    model_args,
    recurrent,
    routed_experts,
)
from cbjax.execution.features.recurrent import Uncommitted
from cbjax.execution.layer_ops import AuxOutputs, Offset, PagedOps
from cbjax.execution.placement import Computed, LastHidden, Placement, place_tokens
from cbjax.execution.rotations import RecordingPhases
from cbjax.execution.state import State
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import DecoderLayer, LayerInputs, LayerOutputs
from cbjax.models.forward import Ops, forward
from cbjax.models.layers import Hidden
from cbjax.models.protocol import Module
from cbjax.parallel.meshes import AnyMesh
from cbjax.planning.backends import Backends
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import StepKind
from cbjax.scheduling.kv_layout import Place
from cbjax_kernels import Filters, Heads, Signals, Values


class StepResult(NamedTuple):
    """What a step returns beside the state. All but the first are for features, and may be None."""

    last_hidden: LastHidden
    experts: Int[Array, "tokens expert_layers chosen"] | None = None
    uncommitted: Uncommitted | None = None
    for_draft_layer: Computed | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One kind of step for one model.

    Attributes:
        places: Where each layer's KV lies in the pool.
        max_rows: Those of the largest step.
        width: The most tokens of a row in a verify step.
    """

    kind: StepKind
    plan: Plan
    config: DecoderConfig
    places: Mapping[int, Place]
    backends: Backends
    mesh: AnyMesh
    max_rows: int
    width: int

    def __call__(
        self, model: Module, state: State, batch: Batch[Array]
    ) -> tuple[State, StepResult]:
        """Writes the batch's KV and recurrent states, and returns what the sampler needs."""
        placement, tokens = place_tokens(state, batch)
        token_ids = tokens.token_ids
        if self.kind == StepKind.VERIFY:
            state, token_ids = drafts.insert_drafts(state, batch, placement, tokens)
        state = state.with_pages(batch.new_pages)

        model = adapters.with_adapters(model, self.plan, self.backends, state, placement.slots)
        ops = PagedOps(self, state, placement)
        hidden = self._forward(model, ops, placement, token_ids)
        computed = Computed(placement, token_ids, hidden)
        return self._end(ops.state, computed, ops.aux)

    def layer(
        self,
        like: int,
        layer: DecoderLayer,
        state: State,
        placement: Placement,
        offset: Offset,
        hidden: Hidden,
        inputs: LayerInputs,
    ) -> tuple[State, tuple[LayerOutputs, AuxOutputs]]:
        """Runs the layer whose state lies at `offset`, and which has the config of layer `like`."""
        phases = RecordingPhases(*inputs.phases) if inputs.phases else None
        inputs = inputs._replace(phases=phases)
        ops = PagedOps(self, state, placement, phases)
        mix_tokens = ops.recur if layer.is_recurrent else ops.attend
        outputs = layer(hidden, inputs, functools.partial(mix_tokens, offset, like), ops.mix)
        return ops.state, (outputs, ops.aux)

    def offset(self, layer: int) -> np.int32:
        if layer in self.places:
            return np.int32(self.places[layer].first_tile)
        return np.int32(list(self.config.recurrences).index(layer))

    def _forward(
        self, model: Module, ops: PagedOps, placement: Placement, token_ids: Array
    ) -> Hidden:
        # Layers of one kind are traced once, and only for this step, so no later edit is missed.
        # JAX caches traces by function, and the partial makes a new function.
        jitted_layer = jax.jit(functools.partial(self.layer), static_argnums=0)

        def run_layer(
            index: int, layer: DecoderLayer, hidden: Hidden, inputs: LayerInputs
        ) -> LayerOutputs:
            like = self.config.layers.index(self.config.layers[index])
            ops.state, (outputs, aux) = jitted_layer(
                like, layer, ops.state, placement, self.offset(index), hidden, inputs
            )
            ops.aux.extend(aux)
            return outputs

        def attend(layer: int, *inputs: Array) -> Heads:
            return ops.attend(self.offset(layer), layer, *inputs)

        def recur(layer: int, signals: Signals, filters: Filters) -> Values:
            return ops.recur(self.offset(layer), layer, signals, filters)

        context = model_args.context_of(ops.state, placement)
        context = context._replace(images=images.inputs_of(ops.state, placement))
        handed = Ops(attend, recur, ops.mix, run_layer)
        return forward(model, token_ids, context, handed, ops.state.hidden.dtype)

    def _end(self, state: State, computed: Computed, aux: AuxOutputs) -> tuple[State, StepResult]:
        if self.kind in (StepKind.PREFILL, StepKind.MIXED):  # For prompt logprobs.
            hidden = state.hidden.at[: len(computed.hidden)].set(computed.hidden)
            state = state._replace(hidden=hidden)
        if self.kind == StepKind.VERIFY:
            last_hidden = drafts.hidden_of_each_token(computed)
        else:
            last_hidden = LastHidden.of_each_row(computed, may_have_drafts=self.width > 1)
        return state, StepResult(
            # One shape for all buckets, so that one sampler program serves every step.
            last_hidden=last_hidden.padded(self.max_rows),
            experts=routed_experts.stacked(aux.experts),
            uncommitted=recurrent.uncommitted(computed.placement.rows, aux.recurrent),
            for_draft_layer=draft_layer.inputs_from(self, computed),
        )
