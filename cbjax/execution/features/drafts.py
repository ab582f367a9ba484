"""Speculation within a verify step: its drafts go in as tokens, and each goes on to the sampler."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from cbjax.execution.batch import NO_DRAFT, NO_SLOT, Batch
from cbjax.execution.placement import Computed, LastHidden, PlacedTokens, Placement
from cbjax.execution.state import State
from cbjax.scheduling.sequence import ON_DEVICE
from cbjax_kernels.indexing import take
from cbjax_kernels.rows import spread_counts


def insert_drafts(
    state: State, batch: Batch[Array], placement: Placement, tokens: PlacedTokens
) -> tuple[State, Int[Array, "tokens"]]:
    """Returns the batch's token ids with each row's drafts behind its first token."""
    is_draft = tokens.is_real & (tokens.index_in_row > 0)
    from_host = take(batch.guesses, (tokens.row, tokens.index_in_row - 1))
    is_on_device = from_host == ON_DEVICE
    from_device = take(state.drafts, (placement.slots, tokens.index_in_row - 1))
    drafts = jnp.where(is_on_device, from_device, from_host)
    token_ids = jnp.where(is_draft, drafts, tokens.token_ids)
    if state.history.size:  # A logits processor reads the drafts ahead of its position.
        slots = jnp.where(is_draft, placement.slots, NO_SLOT)
        history = state.history.at[slots, placement.positions].set(drafts, mode="drop")
        state = state._replace(history=history)
    return state, token_ids


def hidden_of_each_token(computed: Computed) -> LastHidden:
    """Gives the sampler a row for every token, since the token after each draft is sampled too."""
    placement = computed.placement
    _, index_in_row, is_real = spread_counts(placement.rows.q_lens, len(computed.hidden))
    drafts = jnp.where(is_real & (index_in_row > 0), computed.token_ids, NO_DRAFT)
    slots = jnp.where(is_real, placement.slots, NO_SLOT)
    return LastHidden(computed.hidden, slots, placement.positions + 1, drafts)
