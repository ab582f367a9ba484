"""Arithmetic on scalars and on arrays in registers, which Mosaic needs a layout for.

Arrays have the layout of a product's result. Mosaic names it after wgmma, but mma's is the same.
"""

from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from cbjax_kernels.cards import Card
from cbjax_kernels.fp8 import FP8, from_fp8

Ref: TypeAlias = Any
WGMMA = plgpu.Layout.WGMMA
WGMMA_ROWS = 64


def rows_layout(by_warp: bool) -> Any:
    """Returns the layout in which a warp moves 64 numbers of a row at a time.

    With `by_warp`, each of 4 rows goes to another warp. Without, every warp has every row.
    """
    return plgpu.Layout.TILED(
        plgpu.Tiling(((4 if by_warp else 1, 64), (2,))),
        warp_dims=(-3,) if by_warp else (plgpu.Replicated(4),),
        lane_dims=(-2,),
        vector_dim=-1,
    )


def div(a: Array, b: int) -> Array:
    """`a // b` without the sign fix-up, for `a >= 0`."""
    return lax.div(a, jnp.int32(b))


def rem(a: Array, b: int) -> Array:
    """`a % b` without the sign fix-up, for `a >= 0`."""
    return lax.rem(a, jnp.int32(b))


def iota(shape: tuple[int, ...], axis: int, layout: Any = WGMMA) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def full(shape: tuple[int, ...], value: float, layout: Any = WGMMA) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def spread(vector: Array, shape: tuple[int, ...], axis: int, layout: Any = WGMMA) -> Array:
    """Broadcasts a vector that runs along `axis` of a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)


def select(condition: Array, x: Array, otherwise: float, layout: Any = WGMMA) -> Array:
    """`jnp.where` for a scalar condition, which Mosaic does not broadcast by itself."""
    flags = plgpu.layout_cast(jnp.full(x.shape, condition.astype(jnp.int32)), layout)
    return jnp.where(flags > 0, x, full(x.shape, otherwise, layout))


def load_vector(ref: Ref, axis: int) -> Array:
    """Reads a vector from global memory, laid out to run along this axis of a matrix."""
    return plgpu.load(ref, layout=WGMMA.reduce(1 - axis), optimized=False)


def widen_fp8(card: Card, x: Array) -> Array:
    """`fp8.from_fp8`, with the card's own instruction if it has one."""
    return lax.bitcast_convert_type(x, FP8).astype(jnp.float32) if card.has_fp8 else from_fp8(x)


def for_transposed_store(x: Array, dtype: DTypeLike) -> Array:
    return plgpu.layout_cast(x.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)


def store_unoptimized(target: Ref, x: Array) -> None:
    """A store that may have bank conflicts or partial lines, which jax 0.12 wants asked for."""
    if hasattr(plgpu, "store"):
        plgpu.store(target, x, optimized=False)
    else:
        target[...] = x
