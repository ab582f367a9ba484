"""Cuts a batch's queries into tiles, each within one sequence."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cbjax_kernels.rows import Rows, spread_counts


class Tiles(NamedTuple):
    """Query tiles, those that see the most keys first. A spare tile has `end == 0`.

    Tokens are counted along the flat array. Keys are counted by their position in the sequence
    when they come from the pool, and from the sequence's first tile when from flat arrays.

    Attributes:
        slot: The sequence's row in the block table.
        first: The tile's first token.
        own_start, own_end: The tile's tokens that belong to its sequence.
        shift: A token's key number minus its token number.
        start, end: The keys that some token of the tile sees.
        written: The sequence's keys end here; what follows may be NaN.
    """

    slot: Array
    first: Array
    own_start: Array
    own_end: Array
    shift: Array
    start: Array
    end: Array
    written: Array


@functools.partial(jax.jit, static_argnames=("tokens", "size", "align", "window", "paged"))
def plan_tiles(
    rows: Rows, *, tokens: int, size: int, align: int, window: int | None, paged: bool
) -> Tiles:
    """Tiles of `size` tokens that start on multiples of `align`, out of `tokens` in all."""
    q_ends = rows.q_starts + rows.q_lens
    origins = rows.q_starts // align * align
    counts = jnp.where(rows.q_lens > 0, (q_ends - origins + size - 1) // size, 0)
    row, nth, used = spread_counts(counts, (tokens + len(counts) * (size + align - 2)) // size)

    first = origins[row] + nth * size
    own_start = jnp.maximum(first, rows.q_starts[row])
    own_end = jnp.minimum(first + size, q_ends[row])
    shift = (rows.kv_lens - q_ends if paged else -origins)[row]
    written = q_ends[row] + shift
    start = written - rows.kv_lens[row]
    if window is not None:
        start = jnp.maximum(start, own_start + shift + 1 - window)
    tiles = Tiles(
        rows.slots[row], first, own_start, own_end, shift, start, own_end + shift, written
    )
    order = jnp.argsort(jnp.where(used, tiles.start - tiles.end, 0))
    return Tiles(*(jnp.where(used, column, 0)[order] for column in tiles))
