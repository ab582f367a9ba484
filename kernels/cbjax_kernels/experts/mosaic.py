"""Experts as a grouped matmul in Mosaic GPU: each tile of rows times its own expert's weights.

One warpgroup serves a tile and two panels of 64 outputs, and issues its own copies. The product is
transposed, W @ X.T, so that weights fill the 64 rows that the tensor cores demand and a tile can
be as few as 16 tokens. A decode step then does little but stream the chosen experts' weights.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from cbjax_kernels import mosaic
from cbjax_kernels.cards import Card
from cbjax_kernels.experts.sorting import ALIGN, routing_bytes, row_capacity
from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights
from cbjax_kernels.mosaic import copies, products, registers
from cbjax_kernels.mosaic.registers import WGMMA_ROWS, Ref, div, full, rem
from cbjax_kernels.rows import Load

PANELS = 2
DEPTH = 64  # Inputs per pass of the inner loop.
MOST_STAGES = 4

Join = Callable[[Array, Array], Array]


class Scratch(NamedTuple):
    """The pipeline's rings of weights and of rows, and its barriers."""

    w: Ref
    x: Ref
    filled: Ref


@dataclasses.dataclass(frozen=True)
class MosaicExperts:
    """The `ExpertBackend` for a card."""

    card: Card

    @property
    def tile_sizes(self) -> tuple[int, ...]:
        """The largest fills the registers, in which mma holds its factors as well as its sums."""
        return (16, 32, 64, 128) if self.card.has_wgmma else (16, 32, 64)

    def obstacle(self, spec: ExpertSpec, hidden: int) -> str | None:
        """Why the kernel cannot serve these experts, or None if it can."""
        if hidden % 64 or spec.inner % 64:
            widths = f"{hidden} by {spec.inner}"
            return f"they need widths in multiples of 64, and the experts are {widths}"
        return None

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
    weight: Array,
    bias: Array | None = None,
    join: Join | None = None,
) -> Array:
    """With `join`, the two panels are the gate's and the up projection's, and give one result."""
    experts, *_, outputs, inputs = weight.shape
    blocks = pl.cdiv(outputs, WGMMA_ROWS * (1 if join else PANELS))
    # Two thread blocks share a multiprocessor, so that one multiplies while the other stores.
    room = card.shared_memory_each(2) - copies.BARRIER_BYTES
    stages = min(room // (2 * DEPTH * (PANELS * WGMMA_ROWS + size)), MOST_STAGES)
    scratch = Scratch(
        w=copies.operand(card, rows.dtype, stages, PANELS, WGMMA_ROWS, DEPTH),
        x=copies.operand(card, rows.dtype, stages, size, DEPTH),
        filled=copies.barriers(card, PANELS + 1, stages),
    )
    bias = None if bias is None else bias.reshape(experts, -1).astype(jnp.float32)
    return mosaic.kernel(
        _grouped_kernel,
        card,
        join,
        blocks,
        out_type=jax.ShapeDtypeStruct((len(rows), outputs), rows.dtype),
        scratch=scratch,
        # An expert's tiles are neighbours, so all but the first find its weights in the cache.
        blocks=len(tiles) * blocks,
    )(tiles, rows, weight.reshape(experts, -1, inputs), bias)


def _grouped_kernel(
    card: Card,
    join: Join | None,
    blocks: int,
    tiles: Ref,
    rows: Ref,
    weight: Ref,
    bias: Ref | None,
    out: Ref,
    smem: Scratch,
) -> None:
    (stages, size), steps, outputs = smem.x.shape[:2], rows.shape[1] // DEPTH, out.shape[1]
    tile, block = div(mosaic.block_index(), blocks), rem(mosaic.block_index(), blocks)
    expert, first, count = (tiles[tile, field] for field in range(3))
    if join:
        columns = [block * WGMMA_ROWS]
        starts = [columns[0], columns[0] + outputs]
    else:  # With an odd number of panels, the last is computed twice and stored once.
        columns = [(block * PANELS + i) * WGMMA_ROWS for i in range(PANELS)]
        starts = [jnp.minimum(column, outputs - WGMMA_ROWS) for column in columns]
    sources = [pl.ds(pl.multiple_of(start, WGMMA_ROWS), WGMMA_ROWS) for start in starts]

    def step_copies(step: Array, part: int, slot: Array | int) -> list[copies.Copy]:
        inputs, own = pl.ds(step * DEPTH, DEPTH), pl.ds(pl.multiple_of(first, ALIGN), size)
        panels = [(weight.at[expert, x, inputs], smem.w.at[slot, i]) for i, x in enumerate(sources)]
        return [*panels, (rows.at[own, inputs], smem.x.at[slot])]

    ring = copies.Pipeline(
        card, stages, 1, jnp.int32(0), jnp.int32(steps), step_copies, smem.filled
    )

    def absorb(step: Array, accs: list[Array]) -> list[Array]:
        with ring.take(step, 0) as slot:
            x = smem.x.at[slot].T
            return products.add_products(card, accs, lambda i: (smem.w.at[slot, i], x))

    def start_from(source: pl.Slice) -> Array:
        if bias is None:
            return full((WGMMA_ROWS, size), 0)
        own = registers.load_vector(bias.at[expert, source], axis=0)
        return registers.spread(own, (WGMMA_ROWS, size), axis=0)

    def store(staging: Ref, column: Array) -> None:
        @pl.loop(0, jnp.where(column < outputs, div(count + ALIGN - 1, ALIGN), 0))
        def _(group: Array) -> None:  # The tile's other rows are the next expert's.
            target = pl.ds(pl.multiple_of(first + group * ALIGN, ALIGN), ALIGN)
            strip = staging.at[pl.ds(group * ALIGN, ALIGN)]
            copies.store(card, strip, out.at[target, pl.ds(column, WGMMA_ROWS)])

    @pl.when(count > 0)
    def _() -> None:
        ring.fill()
        accs = lax.fori_loop(0, steps, absorb, [start_from(source) for source in sources])
        # The rows' buffers are free by now, and have the shape of a result.
        for i, result in enumerate([join(*accs)] if join else accs):
            transposed = registers.for_transposed_store(result, out.dtype)
            registers.store_unoptimized(smem.x.at[i].T, transposed)
        copies.commit(card)
        for i, column in enumerate(columns):
            store(smem.x.at[i], column)
        copies.finish_stores(card)
