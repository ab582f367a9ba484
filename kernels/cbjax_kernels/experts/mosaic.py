"""A grouped matmul: each tile of rows times its own expert's weights.

One warpgroup serves a tile and two panels of 64 outputs, and issues its own copies. The product is
transposed, W @ X.T, so that weights fill the 64 rows that the tensor cores demand and a tile can
be as few as 16 tokens. A decode step then does little but stream the chosen experts' weights.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.experts.sorting import ALIGN, LARGEST_MOSAIC_TILE
from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights
from cbjax_kernels.mosaic import compute
from cbjax_kernels.mosaic.compute import WGMMA, WGMMA_ROWS, Ref, div, full, operand, panels, rem

PANELS = 2
DEPTH = 64  # Inputs per pass of the inner loop.


def tile_size(spec: ExpertSpec, tokens: int) -> int:
    """Room for twice an expert's even share of the tokens, if the registers allow."""
    roomy = (n for n in (16, 32, 64) if n * spec.count >= 2 * tokens * spec.chosen)
    return next(roomy, LARGEST_MOSAIC_TILE)


def run(spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights) -> Array:
    gate_up, down, bias = weights
    joined = _matmul(size, tiles, rows, gate_up, bias, spec.join)
    return _matmul(size, tiles, joined, down)


def _matmul(
    size: int,
    tiles: Array,
    rows: Array,
    weight: Array,
    bias: Array | None = None,
    join: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """With `join`, the two panels are the gate's and the up projection's, and give one result."""
    experts, *_, outputs, inputs = weight.shape
    blocks = pl.cdiv(outputs, WGMMA_ROWS * (1 if join else PANELS))
    stages = 4 if size <= 64 else 3  # At least two thread blocks then share a multiprocessor.
    bias = None if bias is None else bias.reshape(experts, -1).astype(jnp.float32)
    return plgpu.kernel(
        functools.partial(_grouped_kernel, join, blocks),
        out_type=jax.ShapeDtypeStruct((len(rows), outputs), rows.dtype),
        scratch_types={
            "w_smem": operand(rows.dtype, stages, PANELS, WGMMA_ROWS, DEPTH),
            "x_smem": operand(rows.dtype, stages, size, DEPTH),
            "filled": plgpu.Barrier(num_arrivals=PANELS + 1, num_barriers=stages),
        },
        # An expert's tiles are neighbours, so all but the first find its weights in the cache.
        grid=(len(tiles) * blocks,),
        grid_names=("i",),
        compiler_params=compute.COMPILER_PARAMS,
    )(tiles, rows, weight.reshape(experts, -1, inputs), bias)


def _grouped_kernel(
    join: Callable[[Array, Array], Array] | None,
    blocks: int,
    tiles: Ref,
    rows: Ref,
    weight: Ref,
    bias: Ref | None,
    out: Ref,
    *,
    w_smem: Ref,
    x_smem: Ref,
    filled: Ref,
) -> None:
    (stages, size), steps, outputs = x_smem.shape[:2], rows.shape[1] // DEPTH, out.shape[1]
    tile, block = div(lax.axis_index("i"), blocks), rem(lax.axis_index("i"), blocks)
    expert, first, count = (tiles[tile, field] for field in range(3))
    if join:
        columns = [block * WGMMA_ROWS]
        starts = [columns[0], columns[0] + outputs]
    else:  # With an odd number of panels, the last is computed twice and stored once.
        columns = [(block * PANELS + i) * WGMMA_ROWS for i in range(PANELS)]
        starts = [jnp.minimum(column, outputs - WGMMA_ROWS) for column in columns]
    sources = [pl.ds(pl.multiple_of(start, WGMMA_ROWS), WGMMA_ROWS) for start in starts]

    def fetch(step: Array) -> None:
        stage, inputs = rem(step, stages), pl.ds(step * DEPTH, DEPTH)
        for source, panel in zip(sources, panels(w_smem.at[stage]), strict=True):
            plgpu.copy_gmem_to_smem(weight.at[expert, source, inputs], panel, filled.at[stage])
        own = pl.ds(pl.multiple_of(first, ALIGN), size)
        plgpu.copy_gmem_to_smem(rows.at[own, inputs], x_smem.at[stage], filled.at[stage])

    def absorb(step: Array, accs: list[Array]) -> list[Array]:
        stage = rem(step, stages)
        plgpu.barrier_wait(filled.at[stage])
        accs = compute.add_products(accs, lambda i: (w_smem.at[stage, i], x_smem.at[stage].T))
        pl.when(step + stages < steps)(lambda: fetch(step + stages))
        return accs

    def start_from(source: pl.Slice) -> Array:
        if bias is None:
            return full((WGMMA_ROWS, size), 0)
        own = compute.load_vector(bias.at[expert, source], axis=0)
        return plgpu.layout_cast(lax.broadcast_in_dim(own, (WGMMA_ROWS, size), [0]), WGMMA)

    def store(staging: Ref, column: Array) -> None:
        @pl.loop(0, jnp.where(column < outputs, div(count + ALIGN - 1, ALIGN), 0))
        def _(group: Array) -> None:  # The tile's other rows are the next expert's.
            target = pl.ds(pl.multiple_of(first + group * ALIGN, ALIGN), ALIGN)
            strip = staging.at[pl.ds(group * ALIGN, ALIGN)]
            plgpu.copy_smem_to_gmem(strip, out.at[target, pl.ds(column, WGMMA_ROWS)])

    @pl.when(count > 0)
    def _() -> None:
        pl.loop(0, min(stages, steps))(fetch)
        accs = lax.fori_loop(0, steps, absorb, [start_from(source) for source in sources])
        # The rows' buffers are free by now, and have the shape of a result.
        for i, result in enumerate([join(*accs)] if join else accs):
            x_smem.at[i].T[...] = compute.for_transposed_store(result, out.dtype)
        plgpu.commit_smem()
        for i, column in enumerate(columns):
            store(x_smem.at[i], column)
        plgpu.wait_smem_to_gmem(0)
