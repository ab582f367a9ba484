"""Where a layer's keys and values lie in the pool, and how they get there."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from cbjax_kernels.attention.spec import Heads, KeysOrValues
from cbjax_kernels.fp8 import from_fp8, to_fp8
from cbjax_kernels.indexing import put, take

Rotation: TypeAlias = tuple[Array, Array]  # The cosines and the sines, [tokens, head_dim / 2].
# Zeros, by which a kernel's thread blocks count each other. Each launch leaves them zero, so a step
# can pass them from layer to layer, and needs no launch to clear them.
Counters: TypeAlias = Int[Array, "counters"]
NUM_COUNTERS = 2048  # More than the thread blocks that any card holds at once.


def new_counters() -> Counters:
    return jnp.zeros(NUM_COUNTERS, jnp.int32)


class PagedKV(NamedTuple):
    """One layer's view of the pool.

    A tile is one page of one head's K or V, `lanes` wide; a wider head takes several tiles.
    Tile `t` of a page is `pool[table[slot, page % pages, t // tiles], t % tiles]`. The layer's
    tiles start at `first_tile` and run in the order (KV head, K or V, part of the head). Latent
    attention has no tiles for V.

    Whatever no live token owns may hold anything, NaN included. Other back ends than Mosaic's also
    take a pool of unsigned integers that hold the floats' bits. A pool of bytes holds 8-bit
    floats, for every back end.
    """

    pool: Shaped[Array, "blocks tiles page_size lanes"]
    table: Int[Array, "slots pages blocks_per_page"]
    first_tile: Int[Array, ""]

    @property
    def is_fp8(self) -> bool:
        return self.pool.dtype == jnp.uint8

    def tiles(self, kv_heads: int, head_dim: int, sides: int) -> Int[Array, "kv_heads sides parts"]:
        """The numbers of this layer's tiles."""
        parts = head_dim // self.pool.shape[3]
        numbers = jnp.arange(kv_heads * sides * parts).reshape(kv_heads, sides, parts)
        return self.first_tile + numbers

    def locate(self, slot: Array, page: Array, tile: Array) -> tuple[Array, Array]:
        """Indices into the pool's first two axes. The arguments broadcast together."""
        _, ring, blocks_per_page = self.table.shape
        # With one block a page, the blocks do not depend on the layer, and XLA finds them once.
        column, within = jnp.divmod(tile, self.pool.shape[1]) if blocks_per_page > 1 else (0, tile)
        return take(self.table, (slot, page % ring, column)), within


class NewTokens(NamedTuple):
    """A step's Q, K and V, for a back end that rotates and stores them itself.

    Attributes:
        rotation: None if Q and K need no further rotation.
        positions: A negative position marks a token that is not stored.
    """

    q: Heads
    k: KeysOrValues
    v: KeysOrValues
    rotation: Rotation | None
    slots: Int[Array, "tokens"]
    positions: Int[Array, "tokens"]


class Attended(NamedTuple):
    """The result of such a back end, and the arrays that it has changed in place."""

    heads: Heads
    pool: Array
    counters: Counters


def as_stored(kv: PagedKV, x: KeysOrValues) -> KeysOrValues:
    """K or V as a later step will read them from the pool."""
    return from_fp8(to_fp8(x)).astype(x.dtype) if kv.is_fp8 else x


@jax.jit
def write_kv(
    kv: PagedKV,
    k: KeysOrValues,
    v: KeysOrValues | None,
    slots: Int[Array, "tokens"],
    positions: Int[Array, "tokens"],
) -> PagedKV:
    """Stores each token's K, and any V, at its position. A negative position marks padding."""
    blocks, _, page_size, lanes = kv.pool.shape
    tokens, kv_heads, head_dim = k.shape
    page, offset = jnp.divmod(positions[:, None], page_size)
    sides = [k] if v is None else [k, v]
    block, tile = kv.locate(slots[:, None], page, kv.tiles(kv_heads, head_dim, len(sides)).ravel())
    block = jnp.where(page < 0, blocks, block)
    new = jnp.stack(sides, axis=2).reshape(tokens, -1, lanes)
    new = (to_fp8(new) if kv.is_fp8 else new).view(kv.pool.dtype)
    return kv._replace(pool=put(kv.pool, (block, tile, offset), new))
