"""The rows of a batch, and how their work is listed in arrays of a fixed size."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class Rows(NamedTuple):
    """The sequences of a batch, whose new tokens lie end to end in one flat array.

    Attributes:
        slots: Each sequence's row in the block table.
        q_starts: The index of its first new token.
        q_lens: How many new tokens it has. Zero marks a padding row.
        kv_lens: Its length, the new tokens included.
    """

    slots: Int[Array, "rows"]
    q_starts: Int[Array, "rows"]
    q_lens: Int[Array, "rows"]
    kv_lens: Int[Array, "rows"]

    def token_indices(self, width: int, padding: int) -> Int[Array, "rows width"]:
        """Where each row's first `width` new tokens lie, with `padding` where it has fewer."""
        nth = jnp.arange(width)
        return jnp.where(nth < self.q_lens[:, None], self.q_starts[:, None] + nth, padding)


class Load(NamedTuple):
    """The largest batch that a back end sizes its workspace for, and an activation's bytes.

    `longest` is the most tokens that one sequence has, its past included.
    """

    tokens: int
    rows: int
    itemsize: int
    longest: int


def spread_counts(counts: Array, capacity: int) -> tuple[Array, Array, Array]:
    """Lists `counts[i]` items for each `i`, padded to `capacity`.

    Returns each item's `i`, its rank among the items of that `i`, and whether it is in use.
    """
    stops, item = jnp.cumsum(counts), jnp.arange(capacity)
    owner = jnp.minimum((item[:, None] >= stops).sum(axis=1), len(counts) - 1)
    return owner, item - (stops - counts)[owner], item < stops[-1]
