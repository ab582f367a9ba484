"""Experts as a grouped matmul in Mosaic GPU: each tile of rows times its own expert's weights.

One warpgroup serves a tile and two panels of 64 outputs, and issues its own copies.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from cbjax_kernels import mosaic
from cbjax_kernels.cards import Card
from cbjax_kernels.experts.sorting import ALIGN, routing_bytes, row_capacity
from cbjax_kernels.experts.spec import UNPACKED, ExpertPacking, ExpertSpec, ExpertWeights
from cbjax_kernels.mosaic import copies, registers
from cbjax_kernels.mosaic.registers import WGMMA_ROWS, Ref, div, full, rem
from cbjax_kernels.mosaic.weights import (
    PANELS,
    WeightStream,
    neighbouring_panels,
    obstacle,
    panel_at,
    tile_sizes,
)
from cbjax_kernels.packed import Weight, packing_of
from cbjax_kernels.rows import Load

Join = Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class MosaicExperts:
    """The `ExpertBackend` for a card."""

    card: Card

    @property
    def tile_sizes(self) -> tuple[int, ...]:
        return tile_sizes(self.card)

    def obstacle(
        self, spec: ExpertSpec, hidden: int, packing: ExpertPacking = UNPACKED
    ) -> str | None:
        return obstacle(hidden, spec.inner, packing[1]) or obstacle(spec.inner, hidden, packing[0])

    def workspace(self, spec: ExpertSpec, hidden: int, load: Load) -> int:
        rows = row_capacity(load.tokens * spec.chosen, spec.count, self.tile_sizes[-1])
        return routing_bytes(load.tokens, spec.count) + load.itemsize * rows * (hidden + spec.inner)

    def tile_size(self, spec: ExpertSpec, tokens: int) -> int:
        """Room for twice an expert's even share of the tokens, if the registers allow."""
        roomy = (n for n in self.tile_sizes if n * spec.count >= 2 * tokens * spec.chosen)
        return next(roomy, self.tile_sizes[-1])

    def run(
        self, spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights
    ) -> Array:
        gate_up, down, bias = weights
        joined = _matmul(self.card, size, tiles, rows, gate_up, bias, spec.join)
        return _matmul(self.card, size, tiles, joined, down)


def _matmul(
    card: Card,
    size: int,
    tiles: Array,
    rows: Array,
    weight: Weight,
    bias: Array | None = None,
    join: Join | None = None,
) -> Array:
    """With `join`, the two panels are the gate's and the up projection's, and give one result."""
    experts, *_, outputs, inputs = weight.shape
    blocks = pl.cdiv(outputs, WGMMA_ROWS * (1 if join else PANELS))
    parts = [x.reshape(experts, -1, x.shape[-1]) for x in jax.tree.leaves(weight)]
    stream = WeightStream(card, packing_of(weight), inputs, size)
    bias = None if bias is None else bias.reshape(experts, -1).astype(jnp.float32)
    return mosaic.kernel(
        card,
        _grouped_kernel,
        stream,
        join,
        blocks,
        out_type=jax.ShapeDtypeStruct((len(rows), outputs), rows.dtype),
        scratch=stream.barriers(),
        # An expert's tiles are neighbours, so all but the first find its weights in the cache.
        blocks=len(tiles) * blocks,
    )(tiles, stream.arranged(rows), parts, bias)


def _grouped_kernel(
    stream: WeightStream,
    join: Join | None,
    blocks: int,
    tiles: Ref,
    rows: Ref,
    weight: list[Ref],
    bias: Ref | None,
    out: Ref,
    filled: Ref,
) -> None:
    card, size, outputs = stream.card, stream.size, out.shape[1]
    tile, block = div(mosaic.block_index(), blocks), rem(mosaic.block_index(), blocks)
    expert, first, count = (tiles[tile, field] for field in range(3))
    if join:
        columns = [block * WGMMA_ROWS]
        panels = [panel_at(columns[0]), panel_at(columns[0] + outputs)]
    else:
        columns, panels = neighbouring_panels(block, outputs)

    def start_from(panel: pl.Slice) -> Array:
        if bias is None:
            return full((WGMMA_ROWS, size), 0)
        own = registers.load_vector(bias.at[expert, panel], axis=0)
        return registers.spread(own, (WGMMA_ROWS, size), axis=0)

    def store_rows(staging: Ref, column: Array) -> None:
        @pl.loop(0, jnp.where(column < outputs, div(count + ALIGN - 1, ALIGN), 0))
        def _(group: Array) -> None:  # The tile's other rows are the next expert's.
            target = pl.ds(pl.multiple_of(first + group * ALIGN, ALIGN), ALIGN)
            strip = staging.at[pl.ds(group * ALIGN, ALIGN)]
            copies.store(card, strip, out.at[target, pl.ds(column, WGMMA_ROWS)])

    def store(results: list[Array], staging: Ref) -> None:
        for i, result in enumerate(results):
            transposed = registers.for_transposed_store(result, out.dtype)
            registers.store_unoptimized(staging.at[i].T, transposed)
        copies.commit(card)
        for i, column in enumerate(columns):
            store_rows(staging.at[i], column)
        copies.finish_stores(card)

    @pl.when(count > 0)
    def _() -> None:
        accs = stream.add_products(
            [start_from(panel) for panel in panels],
            [[part.at[expert, panel] for part in weight] for panel in panels],
            rows.at[pl.ds(pl.multiple_of(first, ALIGN), size)],
            filled,
        )
        results = [join(*accs)] if join else accs
        staging = copies.operand(card, out.dtype, len(results), size, WGMMA_ROWS)
        pl.run_scoped(lambda buffer: store(results, buffer), staging)
