"""Where a kernel's blocks of K and V come from: the pool, or the step's flat arrays.

A head is handled in panels of 64 or 128 columns, each a buffer of its own. That lets one head
span several tiles of the pool, since a copy's target in shared memory has to be contiguous.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.attention.spec import AttentionSpec
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic.copies import Copy, commit
from cbjax_kernels.mosaic.registers import WGMMA_ROWS, Ref, div, rem, widen_fp8

KEYS, VALUES = range(2)
EIGHT_A_THREAD = plgpu.Layout.WGMMA_UPCAST_4X  # Neighbours, so that loads and stores are wide.


def into(buffer: Ref, strips: Sequence[Ref]) -> list[Copy]:
    """The copies that stack strips of rows in a buffer."""
    rows = strips[0].shape[0]
    return [(strip, buffer.at[pl.ds(i * rows, rows)]) for i, strip in enumerate(strips)]


def widened(card: Card, panel: Ref, buffer: Ref | None) -> Ref:
    """A panel as the tensor cores take it. One in FP8 is widened into `buffer`.

    Their own FP8 products would need Q and the weights in FP8, and V transposed.
    """
    if buffer is None:
        return panel

    @pl.loop(0, panel.shape[0] // WGMMA_ROWS)
    def _(nth: Array) -> None:  # Hopper's producer has few registers.
        rows = pl.ds(pl.multiple_of(nth * WGMMA_ROWS, WGMMA_ROWS), WGMMA_ROWS)
        bits = plgpu.load(panel.at[rows], layout=EIGHT_A_THREAD)
        buffer[rows] = widen_fp8(card, bits).astype(buffer.dtype)

    commit(card)
    return buffer


@dataclasses.dataclass(frozen=True)
class PoolSource:
    """Panels of `block` keys by `width` columns, for one sequence and KV head of a `PagedKV`.

    The kernel reads keys [start, end) of the sequence in `slot`.
    """

    spec: AttentionSpec
    block: int
    width: int
    refs: Sequence[Ref]
    slot: Array
    head: Array
    start: Array
    end: Array

    @property
    def strip(self) -> int:
        """The rows that one copy moves."""
        return math.gcd(self.block, self.refs[0].shape[2])

    def strips(self, index: Array, side: int, panel: Array | int) -> list[Ref]:
        """A panel of block `index` of the `KEYS` or the `VALUES`.

        A strip wholly outside the keys repeats the nearest one inside, since its page may not
        exist.
        """
        _, _, page_size, lanes = self.refs[0].shape
        strip = self.strip
        count = self.block // strip
        strips_per_page = page_size // strip
        part, nth = divmod(panel, lanes // self.width)
        columns = pl.ds(nth * self.width, self.width)
        lowest = div(self.start, strip)
        highest = div(self.end - 1, strip)

        def find(i: int) -> Ref:
            number = jnp.maximum(jnp.minimum(index * count + i, highest), lowest)
            first_row = rem(number, strips_per_page) * strip if strips_per_page > 1 else 0
            tile = self._tile(div(number, strips_per_page), side, part)
            return tile.at[pl.ds(first_row, strip), columns]

        return [find(i) for i in range(count)]

    def row(self, position: Array, side: int, first_column: int, width: int) -> Ref:
        """Some columns of one token's K or V."""
        _, _, page_size, lanes = self.refs[0].shape
        part, column = divmod(first_column, lanes)
        tile = self._tile(div(position, page_size), side, part)
        return tile.at[rem(position, page_size), pl.ds(column, width)]

    def _tile(self, page: Array, side: int, part: Array | int) -> Ref:
        pool, table, first_tile = self.refs
        _, tiles, _, lanes = pool.shape
        _, ring, blocks_per_page = table.shape
        tile = first_tile[0] + (self.head * 2 + side) * (self.spec.head_dim // lanes) + part
        column = div(tile, tiles) if blocks_per_page > 1 else 0
        if self.spec.window is not None:
            page = rem(page, ring)
        return pool.at[table[self.slot, page, column], rem(tile, tiles)]


@dataclasses.dataclass(frozen=True)
class FlatSource:
    """The same panels from K and V of shape [tokens, kv_heads * head_dim].

    A key's number is its token's plus `shift`, a multiple of 8.
    """

    spec: AttentionSpec
    block: int
    width: int
    refs: Sequence[Ref]
    head: Array
    shift: Array

    @property
    def strip(self) -> int:
        return self.block

    def strips(self, index: Array, side: int, panel: Array | int) -> list[Ref]:
        rows = pl.ds(pl.multiple_of(index * self.block - self.shift, 8), self.block)
        first_panel = self.head * (self.spec.head_dim // self.width)
        return [self.refs[side].at[rows, pl.ds((first_panel + panel) * self.width, self.width)]]
