"""Where a kernel's blocks of K and V come from: the pool, or the step's flat arrays."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.attention.spec import AttentionSpec
from cbjax_kernels.mosaic.compute import Ref, div, panel_width, rem

# A block in global memory: for each panel, the strips of rows that make it up.
Block = list[list[Ref]]


def fetch(block: Block, buffer: Ref, barrier: Ref) -> None:
    """Starts one copy per strip, each of which arrives on the barrier once."""
    for panel, strips in enumerate(block):
        for i, strip in enumerate(strips):
            rows = strip.shape[0]
            plgpu.copy_gmem_to_smem(strip, buffer.at[panel, pl.ds(i * rows, rows)], barrier)


@dataclasses.dataclass(frozen=True)
class PoolSource:
    """Blocks of `block` keys, from the refs of a `PagedKV`."""

    spec: AttentionSpec
    block: int
    page_size: int
    lanes: int

    @property
    def width(self) -> int:
        return panel_width(self.lanes)

    @property
    def strip(self) -> int:
        return math.gcd(self.block, self.page_size)

    @property
    def copies(self) -> int:
        return self.spec.head_dim // self.width * self.block // self.strip

    def locate(
        self, refs: Ref, slot: Array, head: Array, index: Array, start: Array, end: Array
    ) -> tuple[Block, Block]:
        """Block `index` of K and of V.

        A strip wholly outside keys [start, end) repeats the nearest one inside, since its page
        may not exist.
        """
        pool, table, first_tile = refs
        _, ring, blocks_per_page = table.shape
        strips, strips_per_page = self.block // self.strip, self.page_size // self.strip
        parts = self.spec.head_dim // self.lanes
        k_tile = first_tile[0] + head * 2 * parts
        lowest, highest = div(start, self.strip), div(end - 1, self.strip)

        def find(strip: int, tile: Array, lane: int) -> Ref:
            number = jnp.maximum(jnp.minimum(index * strips + strip, highest), lowest)
            page, rows = div(number, strips_per_page), pl.ds(0, self.strip)
            if self.spec.window is not None:
                page = rem(page, ring)
            if strips_per_page > 1:
                rows = pl.ds(rem(number, strips_per_page) * self.strip, self.strip)
            column = div(tile, pool.shape[1]) if blocks_per_page > 1 else 0
            block = table[slot, page, column]
            return pool.at[block, rem(tile, pool.shape[1]), rows, pl.ds(lane, self.width)]

        def gather(tile: Array) -> Block:
            return [
                [find(strip, tile + part, lane) for strip in range(strips)]
                for part in range(parts)
                for lane in range(0, self.lanes, self.width)
            ]

        return gather(k_tile), gather(k_tile + parts)


@dataclasses.dataclass(frozen=True)
class FlatSource:
    """Blocks of `block` keys, from K and V of shape [tokens, kv_heads * head_dim]."""

    spec: AttentionSpec
    block: int

    @property
    def width(self) -> int:
        return panel_width(self.spec.head_dim)

    @property
    def copies(self) -> int:
        return self.spec.head_dim // self.width

    def locate(self, refs: Ref, head: Array, first_token: Array) -> tuple[Block, Block]:
        """The blocks of K and V from `first_token` on, a multiple of 8."""
        rows = pl.ds(pl.multiple_of(first_token, 8), self.block)
        columns = [
            pl.ds((head * self.copies + i) * self.width, self.width) for i in range(self.copies)
        ]
        k, v = ([[ref.at[rows, panel]] for panel in columns] for ref in refs)
        return k, v
