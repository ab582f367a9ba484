"""Runs a model's draft layer after a step's sampler, and leaves its drafts on the device.

At each position it reads the model's hidden state there, and the next token. It has KV of its own,
so it has to see every token of every step.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from cbjax.execution.batch import NO_SLOT
from cbjax.execution.state import State
from cbjax.execution.steps import Computed, Placement, Step
from cbjax.models.decoder import Decoder, LayerInputs
from cbjax.models.layers import Hidden
from cbjax.parallel.splits import gathered
from cbjax_kernels import Rows
from cbjax_kernels.indexing import put, take


def draft(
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
    rows, samples = placement.rows, placement.samples > 0
    lengths = take(state.lengths, rows.slots)
    last = rows.q_starts + rows.q_lens - 1 + jnp.where(samples, lengths - 1 - rows.kv_lens, 0)
    sampled = jnp.where(samples, take(state.last_tokens, rows.slots), following)
    next_ids = put(jnp.roll(token_ids, -1), jnp.where(rows.q_lens > 0, last, len(hidden)), sampled)
    state, hidden = _run(step, model, state, placement, next_ids, model.norm(hidden))
    decode = dataclasses.replace(step, kind="decode")

    def predict(hidden: Hidden) -> Array:
        return gathered(model.head(hidden), step.mesh).argmax(axis=1).astype(jnp.int32)

    def draft_next(nth: Array, carry: Any) -> Any:
        state, hidden, drafts = carry
        positions = lengths - 2 + nth
        # Past its pages, a token keeps no KV, which only makes the later drafts worse.
        seen = jnp.minimum(positions + 1, reserved)
        own = Rows(rows.slots, jnp.arange(len(seen)), samples.astype(jnp.int32), seen)
        written = jnp.where(samples & (positions < reserved), positions, -1)
        at = Placement(own, placement.samples, rows.slots, written)
        state, hidden = _run(decode, model, state, at, drafts[:, nth - 1], hidden, positions)
        return state, hidden, drafts.at[:, nth].set(predict(hidden))

    hidden, drafts = take(hidden, last), take(state.drafts, rows.slots)
    drafts = jax.lax.cond(depth > 0, lambda: drafts.at[:, 0].set(predict(hidden)), lambda: drafts)
    state, _, drafts = jax.lax.fori_loop(1, depth, draft_next, (state, hidden, drafts))
    slots = jnp.where(samples, rows.slots, NO_SLOT)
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
    """From normalized hidden states to the draft layer's, which are normalized too."""
    config, mtp = model.config, model.mtp
    assert config.draft_layer is not None
    embedded = model.embed(next_ids, placement.positions if positions is None else positions)
    inputs = LayerInputs(
        embedded.phases[config.rotaries.index(config.draft_layer.rotary)], None, None
    )
    like, offset = config.layers.index(config.draft_layer), step.offset(len(config.layers))
    x = mtp.join(embedded.hidden, hidden)
    state, ((x, _), _) = step.layer(like, mtp.layers[0], state, placement, offset, x, inputs)
    return state, mtp.norm(x)
