"""Streams panels of a weight past a tile of rows, for the matmul's kernel and the experts'.

The product is transposed, W @ X.T, so that weights fill the 64 rows that the tensor cores demand
and a tile can be as few as 16 tokens. A decode step then does little but read the weights.

Packed weights stay packed as far as the registers. There they are expanded to the very numbers
that `packed.expand` gives, and the products are summed in float32 like any others.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies, mxfp4, products, registers
from cbjax_kernels.mosaic.registers import WGMMA_ROWS, Ref, div
from cbjax_kernels.packed import MXFP4, Packing, from_exponents, from_fp4_pairs

PANELS = 2  # Of 64 outputs each, for one warpgroup.
PIECE = 64  # The inputs of a panel that one copy brings.
MOST_STAGES = 4

Panel = Sequence[Ref]  # 64 rows of a weight, and then their scales if it is packed.


def tile_sizes(card: Card) -> tuple[int, ...]:
    """The largest fills the registers, in which mma holds its factors as well as its sums."""
    return (16, 32, 64, 128) if card.has_wgmma else (16, 32, 64)


def obstacle(outputs: int, inputs: int, packing: Packing | None) -> str | None:
    """Why a weight cannot be streamed, or None if it can."""
    if outputs % WGMMA_ROWS or inputs % PIECE:
        return f"they need widths in multiples of 64, and here are {outputs} by {inputs}"
    if packing and packing != MXFP4 and packing.group % PIECE:
        return f"they need FP8 in groups of a multiple of 64, and here are {packing.group}"
    return None


def neighbouring_panels(block: Array, outputs: int) -> tuple[list[Array], list[pl.Slice]]:
    """The first output of each of a thread block's panels, and the rows that they read.

    With an odd number of panels, the last is read twice, and its second result is past `outputs`.
    """
    columns = [(block * PANELS + i) * WGMMA_ROWS for i in range(PANELS)]
    return columns, [panel_at(jnp.minimum(x, outputs - WGMMA_ROWS)) for x in columns]


def panel_at(start: Array) -> pl.Slice:
    return pl.ds(pl.multiple_of(start, WGMMA_ROWS), WGMMA_ROWS)


@dataclasses.dataclass(frozen=True)
class WeightStream:
    """How a warpgroup multiplies `size` rows by panels of a weight, over so many `inputs`."""

    card: Card
    packing: Packing | None
    inputs: int
    size: int

    @property
    def pieces(self) -> int:
        """Those of one pass of the loop. Packed ones are small, so a pass takes several."""
        most = 2 * self.packing.per_byte if self.packing else 1
        fitting = (n for n in range(most, 1, -1) if self._stages(n) >= MOST_STAGES - 1)
        return next((n for n in fitting if self.inputs % (n * PIECE) == 0), 1)

    @property
    def width(self) -> int:
        """The columns that a piece has in its array. Rows are copied in parts of that width too."""
        return PIECE // self.packing.per_byte if self.packing else PIECE

    def barriers(self) -> Any:
        """The scratch type of those that `add_products` takes."""
        each = self.pieces * (PANELS + PIECE // self.width)
        return copies.barriers(self.card, each, self._stages(self.pieces))

    def arranged(self, rows: Array) -> Array:
        """The rows as `add_products` takes them. For MXFP4, a piece's even inputs come first."""
        if self.packing != MXFP4:
            return rows
        return rows.reshape(len(rows), -1, PIECE // 2, 2).swapaxes(2, 3).reshape(rows.shape)

    def add_products(
        self,
        accs: list[Array],
        panels: Sequence[Panel],
        rows: Ref,
        barriers: Ref,
        first_piece: Array | int = 0,
    ) -> list[Array]:
        """Adds `panel @ rows.T` to each panel's sums, in shared memory that it then frees."""
        card, stages, width = self.card, self._stages(self.pieces), self.width
        parts = self.pieces * PIECE // width
        return pl.run_scoped(
            functools.partial(self._stream, accs, panels, rows, barriers, first_piece),
            copies.operand(
                card, panels[0][0].dtype, stages, self.pieces, PANELS, WGMMA_ROWS, width
            ),
            copies.operand(card, rows.dtype, stages, parts, self.size, width),
        )

    def _stream(
        self,
        accs: list[Array],
        panels: Sequence[Panel],
        rows: Ref,
        barriers: Ref,
        first_piece: Array | int,
        w_ring: Ref,
        x_ring: Ref,
    ) -> list[Array]:
        card, pieces, width = self.card, self.pieces, self.width
        passes, parts = self.inputs // (pieces * PIECE), PIECE // width

        def pass_copies(index: Array, part: int, slot: Array | int) -> list[copies.Copy]:
            first = first_piece + index * pieces
            weights = [
                (panel[0].at[:, pl.ds((first + n) * width, width)], w_ring.at[slot, n, i])
                for n in range(pieces)
                for i, panel in enumerate(panels)
            ]
            return weights + [
                (rows.at[:, pl.ds((first * parts + n) * width, width)], x_ring.at[slot, n])
                for n in range(pieces * parts)
            ]

        bounds, is_packed = (jnp.int32(0), jnp.int32(passes)), bool(self.packing)
        ring = copies.Pipeline(card, w_ring.shape[0], 1, *bounds, pass_copies, barriers, is_packed)

        def add_piece(accs: list[Array], slot: Array, n: int, scales: list[Any]) -> list[Array]:
            if self.packing is None:
                return products.add_products(
                    card, accs, lambda i: (w_ring.at[slot, n, i], x_ring.at[slot, n].T)
                )
            expanded = [
                self._expanded(w_ring.at[slot, n, i], own, rows.dtype)
                for i, own in enumerate(scales)
            ]
            for part, weights in enumerate(zip(*expanded, strict=True), n * parts):
                accs = add_part(accs, weights, slot, part)
            return accs

        def add_part(accs: list[Array], weights: Any, slot: Array, part: int) -> list[Array]:
            return products.add_products(
                card, accs, lambda i: (weights[i], x_ring.at[slot, part].T)
            )

        def absorb(index: Array, accs: list[Array]) -> list[Array]:
            first = first_piece + index * pieces
            # Read before the wait, which so hides their latency.
            own = [[self._scales(panel, first + n) for panel in panels] for n in range(pieces)]
            with ring.take(index, 0) as slot:
                for n in range(pieces):
                    accs = add_piece(accs, slot, n, own[n])
            return accs

        ring.fill()
        return lax.fori_loop(0, passes, absorb, accs)

    def _stages(self, pieces: int) -> int:
        # Two thread blocks share a multiprocessor, so that one multiplies while the other stores.
        room = self.card.shared_memory_each(2) - copies.BARRIER_BYTES
        weights = PANELS * WGMMA_ROWS * self.width * (1 if self.packing else 2)
        return min(room // (pieces * (weights + 2 * self.size * PIECE)), MOST_STAGES)

    def _scales(self, panel: Panel, piece: Array) -> list[Array]:
        """Each row's scales in a piece: one for FP8, and two for MXFP4."""
        if self.packing is None:
            return []
        if self.packing == MXFP4:
            groups = [2 * piece, 2 * piece + 1]
        else:
            groups = [div(piece, self.packing.group // PIECE)]
        by_row = products.left_layout(self.card).reduce(1)
        return [plgpu.load(panel[1].at[:, x], layout=by_row, optimized=False) for x in groups]

    def _expanded(self, piece: Ref, scales: list[Array], dtype: Any) -> list[Array]:
        """A packed piece of a panel as left factors, one for each part of the rows."""
        layout = products.left_layout(self.card)
        values = plgpu.load(piece, layout=layout)

        def by_row(x: Array) -> Array:
            return registers.spread(x, values.shape, axis=0, layout=layout)

        if self.packing != MXFP4:
            return [(registers.widen_fp8(self.card, values) * by_row(scales[0])).astype(dtype)]
        is_first = registers.iota(values.shape, 1, layout) < self.width // 2
        in_pairs = dtype == jnp.bfloat16  # A float16 cannot hold every scale.
        first, second = (
            from_exponents(x).astype(dtype if in_pairs else jnp.float32) for x in scales
        )
        factors = jnp.where(is_first, by_row(first), by_row(second))
        if in_pairs:
            return mxfp4.expand(values, factors, layout)
        return [(half * factors).astype(dtype) for half in from_fp4_pairs(values)]
