"""Where a step's tokens belong, and which of their hidden states go on to the sampler."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from cbjax.execution.batch import LAST_SAMPLED, NO_DRAFT, NO_SLOT, Batch
from cbjax.execution.state import State
from cbjax.models.layers import Hidden
from cbjax_kernels import Rows
from cbjax_kernels.indexing import take
from cbjax_kernels.rows import spread_counts


class Placement(NamedTuple):
    """A batch's rows, and each token's slot and position. Padding has the position -1.

    `is_sampled` says of each row whether its next token is sampled.
    """

    rows: Rows
    is_sampled: Int[Array, "rows"]
    slots: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]


class Computed(NamedTuple):
    """A step's tokens, with their hidden states after the last layer."""

    placement: Placement
    token_ids: Int[Array, "tokens"]
    hidden: Hidden


class LastHidden(NamedTuple):
    """The hidden states that the sampler takes: each row's last, and one for each draft.

    One that is not to be sampled has `NO_SLOT`. `drafts` is None without speculation.
    """

    hidden: Hidden
    slots: Int[Array, "rows"]
    lengths: Int[Array, "rows"]
    drafts: Int[Array, "rows"] | None = None

    @classmethod
    def of_each_row(cls, computed: Computed, may_have_drafts: bool) -> Self:
        rows = computed.placement.rows
        return cls(
            hidden=computed.hidden[rows.q_starts + rows.q_lens - 1],
            slots=jnp.where(computed.placement.is_sampled, rows.slots, NO_SLOT),
            lengths=rows.kv_lens,
            drafts=jnp.full_like(rows.slots, NO_DRAFT) if may_have_drafts else None,
        )

    def padded(self, rows: int) -> "LastHidden":
        extra = 0, rows - len(self.slots)
        return LastHidden(
            jnp.pad(self.hidden, (extra, (0, 0))),
            jnp.pad(self.slots, extra, constant_values=NO_SLOT),
            jnp.pad(self.lengths, extra),
            None if self.drafts is None else jnp.pad(self.drafts, extra, constant_values=NO_DRAFT),
        )


class PlacedTokens(NamedTuple):
    """A batch's token ids, and each one's row and index within that row."""

    token_ids: Int[Array, "tokens"]
    row: Int[Array, "tokens"]
    index_in_row: Int[Array, "tokens"]
    is_real: Array


def place_tokens(state: State, batch: Batch[Array]) -> tuple[Placement, PlacedTokens]:
    """Completes a batch with what only the device knows: each decode's token and its length."""
    q_starts = jnp.cumsum(batch.q_lens) - batch.q_lens
    is_decode = (batch.q_lens > 0) & (take(batch.token_ids, q_starts) == LAST_SAMPLED)
    lengths = take(state.lengths, batch.slots)
    kv_lens = jnp.where(is_decode, lengths + batch.q_lens - 1, batch.kv_lens)
    rows = Rows(batch.slots, q_starts, batch.q_lens, kv_lens)

    row, index_in_row, is_real = spread_counts(rows.q_lens, len(batch.token_ids))
    slots = rows.slots[row]
    first_positions = rows.kv_lens - rows.q_lens
    positions = jnp.where(is_real, first_positions[row] + index_in_row, -1)
    is_on_device = batch.token_ids == LAST_SAMPLED
    token_ids = jnp.where(is_on_device, state.last_tokens[slots], batch.token_ids)
    placement = Placement(rows, batch.is_sampled, slots, positions)
    return placement, PlacedTokens(token_ids, row, index_in_row, is_real)
