"""What both loops do with a block of keys: read it, and add it to a running softmax."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, KeysOrValues, Sinks
from cbjax_kernels.attention.tiles import Tiles
from cbjax_kernels.fp8 import from_fp8
from cbjax_kernels.indexing import take

Block = Float[Array, "tiles kv_heads block head_dim"]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One pass of a loop: `together` tiles of `size` queries, each against `block` keys."""

    together: int
    size: int
    block: int


class Source(NamedTuple):
    """Where a loop's keys and values come from.

    Given tiles and the first key that each wants, `read` gives `block` keys and values.
    """

    block: int
    read: Callable[[Tiles, Int[Array, "tiles"]], list[Block]]

    @classmethod
    def flat(cls, k: KeysOrValues, v: KeysOrValues, block: int) -> Self:
        block = min(block, len(k))

        def read(tiles: Tiles, first_key: Array) -> list[Block]:
            token = (first_key - tiles.shift)[:, None] + jnp.arange(block)
            return [take(x, token).swapaxes(1, 2) for x in (k, v)]

        return cls(block, read)

    @classmethod
    def paged(cls, spec: AttentionSpec, kv: PagedKV, dtype: jnp.dtype, block: int) -> Self:
        page_size = kv.pool.shape[2]
        pages = max(block // page_size, 1)
        layer_tiles = kv.tiles(spec.kv_heads, spec.head_dim, spec.sides)

        def read(tiles: Tiles, first_key: Array) -> list[Block]:
            # The indices broadcast to [tiles, kv_heads, pages, parts].
            slot = tiles.slot[:, None, None, None]
            page = (first_key // page_size)[:, None, None, None] + jnp.arange(pages)[:, None]
            sides = range(spec.sides)
            found = (kv.locate(slot, page, layer_tiles[:, side, None]) for side in sides)
            shape = len(slot), spec.kv_heads, pages * page_size, spec.head_dim
            gathered = (take(kv.pool, index) for index in found)
            floats = (from_fp8(x).astype(dtype) if kv.is_fp8 else x.view(dtype) for x in gathered)
            blocks = [x.swapaxes(3, 4).reshape(shape) for x in floats]
            return [blocks[0], blocks[-1]]  # A latent is both.

        return cls(pages * page_size, read)


class Softmax(NamedTuple):
    """For the keys so far: the highest score, and sums that are weighted relative to it."""

    values: Float[Array, "tiles kv_heads size group head_dim"]
    top: Float[Array, "tiles kv_heads size group 1"]
    total: Float[Array, "tiles kv_heads size group 1"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Self:
        """`top` starts finite, so that a block with nothing visible gives no NaN."""
        zeros = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(jnp.zeros(shape, jnp.float32), zeros + jnp.finfo(jnp.float32).min, zeros)

    def absorb(
        self, spec: AttentionSpec, source: Source, tiles: Tiles, q: Array, first_key: Array
    ) -> "Softmax":
        """`q` has the shape of `values`."""
        product = functools.partial(
            jnp.einsum,
            preferred_element_type=jnp.float32,
            precision="highest" if q.dtype == jnp.float32 else None,
        )
        k, v = source.read(tiles, first_key)
        key = first_key[:, None] + jnp.arange(source.block)
        live = (key >= tiles.start[:, None]) & (key < tiles.end[:, None])
        position = (tiles.first + tiles.shift)[:, None] + jnp.arange(q.shape[2])
        age = position[:, :, None] - key[:, None]
        visible = live[:, None] & (age >= 0)
        if spec.window is not None:
            visible &= age < spec.window

        scores = product("thqgd,thkd->thqgk", q, k) * spec.scale
        if spec.soft_cap is not None:
            scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
        scores = jnp.where(visible[:, None, :, None], scores, -jnp.inf)
        top = jnp.maximum(self.top, scores.max(axis=-1, keepdims=True))
        decay, weights = jnp.exp(self.top - top), jnp.exp(scores - top)
        v = jnp.where(live[:, None, :, None], v, 0)  # A zero weight does not cancel a NaN.
        values = self.values * decay + product("thqgk,thkd->thqgd", weights.astype(v.dtype), v)
        return Softmax(values, top, self.total * decay + weights.sum(axis=-1, keepdims=True))

    def result(
        self, dtype: jnp.dtype, sinks: Sinks
    ) -> Float[Array, "tiles size kv_heads group head_dim"]:
        sunk = 0 if sinks is None else jnp.exp(sinks[:, None, :, None] - self.top)
        return (self.values / (self.total + sunk)).astype(dtype).swapaxes(1, 2)
