"""`speculation="mtp"`: runs the model's draft layer after each step's sampler.

At each position the layer reads the model's hidden state there, and the next token. It has KV of
its own, so it has to see every token of every step. Its drafts stay on the device.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cbjax.execution.batch import NO_SLOT
from cbjax.execution.features.feature import Feature, ForwardPass
from cbjax.execution.features.model_args import context_of
from cbjax.execution.placement import Computed, Placement
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.models.decoder import Decoder, LayerInputs
from cbjax.models.layers import Hidden
from cbjax.parallel.splits import gathered
from cbjax.planning.program_keys import ProgramKey, StepKind, Task
from cbjax.request import Sample
from cbjax.scheduling.sequence import ScheduledStep
from cbjax_kernels import Rows
from cbjax_kernels.indexing import put, take

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner
    from cbjax.execution.steps import Step


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The draft layer's tokens for each row of a step."""

    step: ScheduledStep[Sample]
    token_ids: jax.Array
    depth: int

    def deliver(self) -> None:
        predicted = np.asarray(self.token_ids)[:, : self.depth].tolist()
        for sample, token_ids in zip(self.step.sampling, predicted, strict=False):
            sample.predicted = token_ids


class DraftLayer(Feature):
    """The feature that fills `State.drafts`, and each sample's `predicted`."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        step = builder.step(StepKind.MIXED)

        def draft(
            weights: Leaves,
            state: State,
            computed: Computed,
            following: Array,
            reserved: Array,
            depth: Array,
        ) -> tuple[State, Array]:
            model = builder.model_with(weights)
            return predict_drafts(step, model, state, computed, following, reserved, depth)

        programs = {}
        for size in {*self.plan.buckets.tokens, *self.plan.buckets.decodes}:
            by_row = shaped((builder.batch_shape(ProgramKey(StepKind.MIXED, size)).rows,))
            by_token = shaped((size,))
            placement = Placement(Rows(by_row, by_row, by_row, by_row), by_row, by_token, by_token)
            hidden = shaped((size, self.config.hidden_size), self.plan.dtype)
            inputs = Computed(placement, by_token, hidden), by_row, by_row, shaped(())
            programs[ProgramKey(Task.DRAFT, size)] = Program(draft, inputs)
        return programs

    def after_sampler(self, runner: Runner, forward: ForwardPass) -> Predictions:
        step = forward.step
        computed = forward.result.for_draft_layer
        assert computed is not None
        rows = len(computed.placement.is_sampled)
        reserved = np.zeros(rows, np.int32)
        reserved[: len(step.sampling)] = [sample.num_reserved for sample in step.sampling]
        following = np.zeros(rows, np.int32)
        for row, (sample, _, end) in enumerate(step.chunks, len(step.decodes)):
            following[row] = sample.token_ids[min(end, len(sample.token_ids) - 1)]
        depth = step.drafts.depth if step.drafts else 0
        key = ProgramKey(Task.DRAFT, forward.key.size)
        token_ids = runner.run(key, computed, following, reserved, np.int32(depth))
        return Predictions(step, jax.copy_to_host_async(token_ids), depth)


def inputs_from(step: Step, computed: Computed) -> Computed | None:
    """Returns what the draft layer needs of a step, if the engine runs one."""
    draft_layer_number = len(step.config.layers)
    if draft_layer_number not in step.places:
        return None
    # One program serves every kind of step of a size, and a verify step has fewer rows.
    placement = computed.placement
    extra = min(len(computed.hidden), step.max_rows) - len(placement.is_sampled)
    rows, is_sampled = jax.tree.map(
        lambda x: jnp.pad(x, (0, extra)), (placement.rows, placement.is_sampled)
    )
    return computed._replace(placement=placement._replace(rows=rows, is_sampled=is_sampled))


def predict_drafts(
    step: Step,
    model: Decoder,
    state: State,
    computed: Computed,
    following: Int[Array, "rows"],
    reserved: Int[Array, "rows"],
    depth: Int[Array, ""],
) -> tuple[State, Int[Array, "rows drafts"]]:
    """Drafts `depth` tokens for each row that sampled.

    Args:
        following: For a row that did not sample, its prompt's next token.
        reserved: The tokens that each row's pages reach to.
    """
    placement, token_ids, hidden = computed
    rows = placement.rows
    has_sampled = placement.is_sampled > 0
    lengths = take(state.lengths, rows.slots)
    # The index of each row's last accepted token. Behind it may lie drafts that were rejected.
    last = rows.q_starts + rows.q_lens - 1 + jnp.where(has_sampled, lengths - 1 - rows.kv_lens, 0)
    after_last = jnp.where(has_sampled, take(state.last_tokens, rows.slots), following)
    next_ids = put(
        jnp.roll(token_ids, -1), jnp.where(rows.q_lens > 0, last, len(hidden)), after_last
    )
    state, hidden = _run(step, model, state, placement, next_ids, model.norm(hidden))
    decode = dataclasses.replace(step, kind=StepKind.DECODE)

    def likeliest(hidden: Hidden) -> Array:
        return gathered(model.head(hidden), step.mesh).argmax(axis=1).astype(jnp.int32)

    def draft_next(
        number: Array, carry: tuple[State, Hidden, Array]
    ) -> tuple[State, Hidden, Array]:
        state, hidden, drafts = carry
        positions = lengths - 2 + number
        # Past its pages, a token keeps no KV, which only makes the later drafts worse.
        kv_lens = jnp.minimum(positions + 1, reserved)
        decodes = Rows(rows.slots, jnp.arange(len(kv_lens)), has_sampled.astype(jnp.int32), kv_lens)
        written = jnp.where(has_sampled & (positions < reserved), positions, -1)
        where = Placement(decodes, placement.is_sampled, rows.slots, written)
        state, hidden = _run(decode, model, state, where, drafts[:, number - 1], hidden, positions)
        return state, hidden, drafts.at[:, number].set(likeliest(hidden))

    hidden = take(hidden, last)
    drafts = take(state.drafts, rows.slots)
    drafts = jax.lax.cond(depth > 0, lambda: drafts.at[:, 0].set(likeliest(hidden)), lambda: drafts)
    state, _, drafts = jax.lax.fori_loop(1, depth, draft_next, (state, hidden, drafts))
    slots = jnp.where(has_sampled, rows.slots, NO_SLOT)
    return state._replace(drafts=state.drafts.at[slots].set(drafts, mode="drop")), drafts


def _run(
    step: Step,
    model: Decoder,
    state: State,
    placement: Placement,
    next_ids: Array,
    hidden: Hidden,
    positions: Array | None = None,
) -> tuple[State, Hidden]:
    """Runs the draft layer. The hidden states that it takes and gives are normalized."""
    config = model.config
    assert config.draft_layer is not None
    if positions is None:
        positions = placement.positions
    number = len(config.layers)
    embedded = model.embed(next_ids, positions)
    phases = embedded.phases[config.rotaries.index(config.draft_layer.rotary)]
    context = context_of(state, placement)._replace(positions=positions)
    inputs = LayerInputs(context.at_layer(number), phases)
    like = config.layers.index(config.draft_layer)
    hidden = model.mtp.join(embedded.hidden, hidden)
    state, (outputs, _) = step.layer(
        like, model.mtp.layers[0], state, placement, step.offset(number), hidden, inputs
    )
    hidden, _ = outputs
    return state, model.mtp.norm(hidden)
