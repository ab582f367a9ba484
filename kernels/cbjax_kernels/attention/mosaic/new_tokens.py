"""Rotates a step's new Q and K, and stores K and V in the pool, straight from their projection.

The decode kernel does this for its own token. For a step with prompts, a small kernel here does it
for all tokens first, since a row may read pages that another row writes in the same step.

A head is handled in chunks of 64 columns. A rotation pairs the two halves of a head, so it needs an
even number of chunks.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels import mosaic
from cbjax_kernels.attention.mosaic.sources import KEYS, VALUES, PoolSource
from cbjax_kernels.attention.pool import NewTokens, PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import registers
from cbjax_kernels.mosaic.registers import Ref, div, iota, rem, spread

CHUNK = 64
TILE_ROWS = 8
TILE = registers.rows_layout(by_warp=True)  # For [8, 64]: each warp has two rows.
ROW = TILE.reduce(0)  # For [64]: each warp has all of it.

Chunks = list[Array]  # Of a head.


class Projected(NamedTuple):
    """`NewTokens` as a kernel takes them. `cos` and `sin` are None if no rotation is due.

    `qkv` is `[tokens, kv_heads, group + 2, head_dim]`.
    """

    qkv: Ref
    cos: Ref | None = None
    sin: Ref | None = None
    positions: Ref | None = None

    @classmethod
    def of(cls, new: NewTokens) -> Self:
        # If the three are slices of one fused projection, XLA passes that array, with no copy.
        qkv = jnp.concatenate([new.q, new.k[:, :, None], new.v[:, :, None]], axis=2)
        cos, sin = new.rotation or (None, None)
        return cls(qkv, cos, sin, new.positions)

    def load(self, tokens: Array | pl.Slice, head: Array, index: int) -> Chunks:
        """Reads one of a KV head's outputs, for one token or for a tile of them."""
        return _load_chunks(self.qkv.at[tokens, head, index])

    def rotated(self, tokens: Array | pl.Slice, heads: Sequence[Chunks]) -> list[Chunks]:
        """Applies the rotary embedding to heads of these tokens, if that is due."""
        if self.cos is None or self.sin is None:
            return list(heads)
        cos = _load_chunks(self.cos.at[tokens])
        sin = _load_chunks(self.sin.at[tokens])
        return [_rotate(chunks, cos, sin) for chunks in heads]

    def load_kv(self, token: Array, head: Array) -> tuple[Chunks, Chunks]:
        """Reads a token's K, rotated, and its V."""
        group = self.qkv.shape[2] - 2
        (k,) = self.rotated(token, [self.load(token, head, group)])
        return k, self.load(token, head, group + 1)


def can_rotate(spec: AttentionSpec) -> bool:
    return spec.head_dim % (2 * CHUNK) == 0


def store_kv(source: PoolSource, position: Array, k: Chunks, v: Chunks) -> None:
    """Stores a token's K and V in its sequence's page."""
    stores = [
        (source.row(position, side, number * CHUNK, CHUNK), chunk)
        for side, chunks in ((KEYS, k), (VALUES, v))
        for number, chunk in enumerate(chunks)
    ]
    for target, chunk in stores:
        registers.store_unoptimized(target, chunk)


def store_queries(
    projected: Projected, token: Array, head: Array, spec: AttentionSpec, width: int, buffer: Ref
) -> None:
    """Fills the decode kernel's `[panels, columns, panel]` of queries, with zeros as padding."""
    last_token = projected.qkv.shape[0] - 1
    queries: list[Chunks] = []
    for offset in range(width):
        nth_token = jnp.minimum(token + offset, last_token)
        heads = [projected.load(nth_token, head, index) for index in range(spec.group)]
        queries += projected.rotated(nth_token, heads)

    panel = buffer.shape[2]
    for top in range(0, len(queries), TILE_ROWS):
        for number, rows in enumerate(zip(*queries[top : top + TILE_ROWS], strict=True)):
            index, column = divmod(number * CHUNK, panel)
            target = buffer.at[index, pl.ds(top, TILE_ROWS), pl.ds(column, CHUNK)]
            registers.store_unoptimized(target, _stacked(rows))


@functools.partial(jax.jit, static_argnums=(0, 1))
def rotate_and_store(
    card: Card, spec: AttentionSpec, new: NewTokens, kv: PagedKV
) -> tuple[Heads, PagedKV]:
    """Stores all the tokens' K and V, and returns their rotated queries and the pool."""
    pool = jax.new_ref(kv.pool)
    q = mosaic.kernel(
        card,
        _new_tokens_kernel,
        spec,
        pool,
        out_type=jax.ShapeDtypeStruct(new.q.shape, new.q.dtype),
        scratch=(),
        blocks=len(new.q) // TILE_ROWS * spec.kv_heads,
    )(Projected.of(new), new.slots, kv.table, kv.first_tile[None])
    return q, kv._replace(pool=jax.freeze(pool))


def _new_tokens_kernel(
    spec: AttentionSpec,
    pool: Ref,
    projected: Projected,
    slots: Ref,
    table: Ref,
    first_tile: Ref,
    q: Ref,
    scratch: tuple[()],
) -> None:
    """Serves a tile of tokens and one KV head."""
    assert projected.positions is not None
    first_token = div(mosaic.block_index(), spec.kv_heads) * TILE_ROWS
    head = rem(mosaic.block_index(), spec.kv_heads)
    tile = pl.ds(pl.multiple_of(first_token, TILE_ROWS), TILE_ROWS)
    # All loads come ahead of the stores, so that their latencies overlap.
    tokens = [first_token + offset for offset in range(TILE_ROWS)]
    places = [(slots[token], projected.positions[token]) for token in tokens]
    new_kv = [projected.load_kv(token, head) for token in tokens]

    for (slot, position), (k, v) in zip(places, new_kv, strict=True):
        refs = pool, table, first_tile
        source = PoolSource(spec, CHUNK, CHUNK, refs, slot, head, position, position + 1)
        pl.when(position >= 0)(functools.partial(store_kv, source, position, k, v))

    queries = [projected.load(tile, head, index) for index in range(spec.group)]
    for index, chunks in enumerate(projected.rotated(tile, queries)):
        for number, chunk in enumerate(chunks):
            target = q.at[tile, head, index, pl.ds(number * CHUNK, CHUNK)]
            registers.store_unoptimized(target, chunk)


def _load_chunks(ref: Ref) -> Chunks:
    *rows, width = ref.shape
    layout = TILE if rows else ROW
    return [
        plgpu.load(ref.at[..., pl.ds(column, CHUNK)], layout=layout, optimized=False)
        for column in range(0, width, CHUNK)
    ]


def _rotate(chunks: Chunks, cos: Chunks, sin: Chunks) -> Chunks:
    wide = [chunk.astype(jnp.float32) for chunk in chunks]
    pairs = list(zip(wide[: len(cos)], wide[len(cos) :], cos, sin, strict=True))
    first_half = [a * c - b * s for a, b, c, s in pairs]
    second_half = [b * c + a * s for a, b, c, s in pairs]
    return [chunk.astype(chunks[0].dtype) for chunk in first_half + second_half]


def _stacked(rows: Sequence[Array]) -> Array:
    """Makes a tile of up to 8 rows, with zeros below them."""
    shape = TILE_ROWS, CHUNK
    tile = plgpu.layout_cast(jnp.zeros(shape, rows[0].dtype), TILE)
    for number, row in enumerate(rows):
        tile = jnp.where(iota(shape, 0, TILE) == number, spread(row, shape, 1, TILE), tile)
    return tile
