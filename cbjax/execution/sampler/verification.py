"""Verifies drafts by sampling: a draft is accepted if the sampler chose the same token.

A draw follows from the sample's key and position, so the output is the one without speculation.
A sample's positions are consecutive rows of the sampler. `drafts` has the token that each row was
computed from, or `NO_DRAFT` for the sample's first row, whose token is confirmed.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from cbjax.execution.batch import NO_DRAFT
from cbjax.execution.sampler.options import ONE_OCCURRENCE


def with_drafts(
    token_stats: Int[Array, "rows vocab"], drafts: Int[Array, "rows"], most: int
) -> Int[Array, "rows vocab"]:
    """Counts the drafts up to each row as output, for the penalties."""
    row = jnp.arange(len(drafts))
    earlier = row[:, None] - jnp.arange(most)
    is_same_sample = earlier > _latest(drafts == NO_DRAFT)[:, None]
    return token_stats.at[row[:, None], drafts[earlier]].add(is_same_sample * ONE_OCCURRENCE)


def verify(
    tokens: Int[Array, "rows"], drafts: Int[Array, "rows"]
) -> tuple[Bool[Array, "rows"], Bool[Array, "rows"]]:
    """Returns which rows' tokens are accepted, and which of those are their samples' last."""
    is_draft = drafts != NO_DRAFT
    is_wrong = is_draft & (drafts != jnp.roll(tokens, 1))
    # A row is accepted if no draft has been wrong since its sample's first row.
    accepted = _latest(is_wrong) < _latest(~is_draft)
    next_is_accepted = jnp.roll(accepted & is_draft, -1)
    return accepted, accepted & ~next_is_accepted


def _latest(flags: Bool[Array, "rows"]) -> Int[Array, "rows"]:
    """Returns, for each row, the last flagged row at or before it, or -1."""
    return lax.cummax(jnp.where(flags, jnp.arange(len(flags)), -1))
