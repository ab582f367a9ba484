"""Gives each token a row for each of its experts, sorted by expert and cut into tiles."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from cbjax_kernels.indexing import put, take
from cbjax_kernels.rows import spread_counts

ALIGN = 8  # An expert's rows start on a multiple of it: the Mosaic kernel copies whole groups.


class Sorting(NamedTuple):
    """A step's rows, sorted by expert.

    There is room for any routing, so no token is ever dropped.

    Attributes:
        tokens: Each row's token.
        rows: The row of each of a token's choices, or -1 if that expert is not here.
        tiles: (expert, first row, rows) for each tile. Spare ones come last, and have no rows.
    """

    tokens: Int[Array, "rows"]
    rows: Int[Array, "tokens chosen"]
    tiles: Int[Array, "tiles 3"]


def row_capacity(pairs: int, experts: int, size: int) -> int:
    """The last tile is read whole, however few of its rows are in use."""
    return (pairs + min(experts, pairs) * (ALIGN - 1)) // ALIGN * ALIGN + size


def tile_capacity(pairs: int, experts: int, size: int) -> int:
    return (pairs + min(experts, pairs) * (size - 1)) // size


def routing_bytes(tokens: int, experts: int) -> int:
    """The router's scores and the sort's counts."""
    return 3 * 4 * tokens * experts


def sort_by_expert(chosen: Int[Array, "tokens chosen"], experts: int, size: int) -> Sorting:
    """A counting sort, into tiles of up to `size` rows."""
    token, expert = jnp.arange(len(chosen))[:, None], jnp.arange(experts)
    so_far = jnp.cumsum((chosen[:, :, None] == expert).any(axis=1), axis=0, dtype=jnp.int32)
    counts = so_far[-1]
    starts = jnp.where(expert < expert[:, None], counts + -counts % ALIGN, 0).sum(axis=1)

    capacity = row_capacity(chosen.size, experts, size)
    is_here = (chosen >= 0) & (chosen < experts)
    rows = jnp.where(is_here, take(starts + so_far - 1, (token, chosen)), -1)
    tokens = put(jnp.zeros(capacity, jnp.int32), rows, token.astype(jnp.int32))

    owner, nth, used = spread_counts(-(-counts // size), tile_capacity(chosen.size, experts, size))
    first, left = starts[owner] + nth * size, counts[owner] - nth * size
    tiles = jnp.stack([owner, first, jnp.minimum(left, size)], axis=1) * used[:, None]
    return Sorting(tokens, rows, tiles.astype(jnp.int32))
