"""The product with a packed weight in Mosaic GPU, for steps whose time goes to reading weights.

One warpgroup serves a tile of tokens, two panels of 64 outputs, and a split of the inputs. Without
splits, a weight of 4,096 outputs would leave three quarters of an H100 idle. XLA adds up the
splits' float32 results, in a fixed order.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from cbjax_kernels import mosaic
from cbjax_kernels.cards import Card
from cbjax_kernels.matmuls.spec import MatmulSpec
from cbjax_kernels.matmuls.xla import XlaMatmul, float_matmul
from cbjax_kernels.mosaic import copies, registers, weights
from cbjax_kernels.mosaic.registers import WGMMA_ROWS, Ref, div, full, rem
from cbjax_kernels.mosaic.weights import PANELS, PIECE, WeightStream
from cbjax_kernels.packed import Packed
from cbjax_kernels.rows import Load

FEW_TOKENS = 512  # With more, expanding a weight once costs little beside the product.
SHORTEST_SPLIT = 4 * PIECE


@dataclasses.dataclass(frozen=True)
class MosaicMatmul:
    """The `MatmulBackend` for a card.

    XLA takes the batches that have more than `FEW_TOKENS`, and more than any decode step.
    """

    card: Card
    decode_tokens: int = 0

    def obstacle(self, spec: MatmulSpec) -> str | None:
        return weights.obstacle(*spec)

    def workspace(self, spec: MatmulSpec, load: Load) -> int:
        tokens = min(load.tokens, self._most_tokens)
        tiles = (self.tiling(spec, n) for n in (*weights.tile_sizes(self.card), tokens))
        partials = max(4 * spec.outputs * stream.size * n * splits for stream, n, splits in tiles)
        return max(partials, XlaMatmul().workspace(spec, load) * (load.tokens > tokens))

    def run(self, x: Array, weight: Packed, dtype: DTypeLike) -> Array:
        if len(x) > self._most_tokens:
            return XlaMatmul().run(x, weight, dtype)
        stream, tiles, splits = self.tiling(MatmulSpec.of(weight), len(x))
        rows = jnp.pad(stream.arranged(x), ((0, tiles * stream.size - len(x)), (0, 0)))
        matrix = jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), weight)
        parts = _partial_sums(stream, splits, jnp.float32 if splits > 1 else dtype, rows, matrix)
        return (
            functools.reduce(jnp.add, parts)[: len(x)]
            .reshape(len(x), *weight.shape[:-1])
            .astype(dtype)
        )

    def run_floats(self, x: Array, weight: Array, dtype: DTypeLike) -> Array:
        return float_matmul(x, weight, dtype)

    @property
    def _most_tokens(self) -> int:
        return max(self.decode_tokens, FEW_TOKENS)

    def tiling(self, spec: MatmulSpec, tokens: int) -> tuple[WeightStream, int, int]:
        """A thread block's work, the tiles of tokens, and the splits of the inputs."""
        sizes = weights.tile_sizes(self.card)
        size = next((n for n in sizes if n >= tokens), sizes[-1])
        tiles = pl.cdiv(tokens, size)
        blocks = tiles * pl.cdiv(spec.outputs, PANELS * WGMMA_ROWS)
        # As many as the card runs at once, at two thread blocks a multiprocessor.
        most = min(2 * self.card.multiprocessors // blocks, spec.inputs // SHORTEST_SPLIT)
        splits = next((n for n in range(most, 1, -1) if spec.inputs % (n * 2 * PIECE) == 0), 1)
        return WeightStream(self.card, spec.packing, spec.inputs // splits, size), tiles, splits


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _partial_sums(
    stream: WeightStream, splits: int, dtype: DTypeLike, rows: Array, weight: Packed
) -> Array:
    """The result for each split of the inputs."""
    outputs = len(weight.values)
    return mosaic.kernel(
        stream.card,
        _matmul_kernel,
        stream,
        out_type=jax.ShapeDtypeStruct((splits, len(rows), outputs), dtype),
        scratch=stream.barriers(),
        blocks=pl.cdiv(outputs, PANELS * WGMMA_ROWS) * splits * len(rows) // stream.size,
    )(rows, weight.values, weight.scales)


def _matmul_kernel(
    stream: WeightStream, rows: Ref, values: Ref, scales: Ref, out: Ref, filled: Ref
) -> None:
    (splits, tokens, outputs), size = out.shape, stream.size
    # A panel's tiles are neighbours, so all but the first find its weights in the cache.
    rest, tile = (
        div(mosaic.block_index(), tokens // size),
        rem(mosaic.block_index(), tokens // size),
    )
    block, split = div(rest, splits), rem(rest, splits)
    own = pl.ds(pl.multiple_of(tile * size, size), size)
    columns, panels = weights.neighbouring_panels(block, outputs)
    accs = stream.add_products(
        [full((WGMMA_ROWS, size), 0)] * PANELS,
        [(values.at[panel], scales.at[panel]) for panel in panels],
        rows.at[own],
        filled,
        first_piece=split * (stream.inputs // PIECE),
    )

    def store(staging: Ref) -> None:
        for i, acc in enumerate(accs):
            transposed = registers.for_transposed_store(acc, out.dtype)
            registers.store_unoptimized(staging.at[i].T, transposed)
        copies.commit(stream.card)
        for i, (column, panel) in enumerate(zip(columns, panels, strict=True)):
            target = out.at[split, own, panel]
            pl.when(column < outputs)(
                functools.partial(copies.store, stream.card, staging.at[i], target)
            )
        copies.finish_stores(stream.card)

    pl.run_scoped(store, copies.operand(stream.card, out.dtype, PANELS, size, WGMMA_ROWS))
