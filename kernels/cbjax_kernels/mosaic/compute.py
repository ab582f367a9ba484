"""Arithmetic that the kernels share: tensor-core products, scores and register layouts.

A head is handled in panels of 64 or 128 columns, each a buffer of its own. That lets one head
span several tiles of the pool, since a copy's target in shared memory has to be contiguous.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from cbjax_kernels.attention.spec import AttentionSpec

Ref: TypeAlias = Any
WGMMA = plgpu.Layout.WGMMA
WGMMA_ROWS = 64
LOWEST = -1e30  # The running maximum starts finite, so a row that sees nothing gives no NaN.
COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True)


def panel_width(lanes: int) -> int:
    return math.gcd(lanes, 128)


def div(a: Array, b: int) -> Array:
    """`a // b` without the sign fix-up, for `a >= 0`."""
    return lax.div(a, jnp.int32(b))


def rem(a: Array, b: int) -> Array:
    return lax.rem(a, jnp.int32(b))


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def full(shape: tuple[int, ...], value: float, layout: Any = WGMMA) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def operand(dtype: DTypeLike, *shape: int) -> Any:
    """Shared memory in the layout that the tensor cores read."""
    tile = 8, 128 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def panels(buffer: Ref) -> list[Ref]:
    return [buffer.at[i] for i in range(buffer.shape[0])]


def select(condition: Array, x: Array, otherwise: float, layout: Any = WGMMA) -> Array:
    """For a scalar condition, which Mosaic does not broadcast by itself."""
    flags = plgpu.layout_cast(jnp.full(x.shape, condition.astype(jnp.int32)), layout)
    return jnp.where(flags > 0, x, full(x.shape, otherwise, layout))


def load_vector(ref: Ref, axis: int) -> Array:
    """From global memory, laid out to run along this axis of a product."""
    return plgpu.load(ref, layout=WGMMA.reduce(1 - axis), optimized=False)


def for_transposed_store(x: Array, dtype: DTypeLike) -> Array:
    return plgpu.layout_cast(x.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)


def store_unswizzled(buffer: Ref, x: Array) -> None:
    """A store with bank conflicts, which has to be asked for by name from jax 0.12 on."""
    if hasattr(plgpu, "store"):
        plgpu.store(buffer, x, optimized=False)
    else:
        buffer[...] = x


def sum_of_products(
    lhs: Sequence[Ref], rhs: Sequence[Ref], meanwhile: Callable[[], None] = lambda: None
) -> Array:
    """The sum of `lhs[i] @ rhs[i]`. `meanwhile` runs while the tensor cores work."""

    def run(acc: Ref) -> Array:
        for a, b in zip(lhs, rhs, strict=True):
            plgpu.wgmma(acc, a, b)
        meanwhile()
        return acc[...]

    return pl.run_scoped(run, plgpu.ACC((lhs[0].shape[0], rhs[0].shape[1]), jnp.float32))


def add_products(accs: list[Array], factors: Callable[[int], tuple[Ref, Ref]]) -> list[Array]:
    """Adds the product of `factors(i)` to each `accs[i]`. The first may be in registers."""

    def run(refs: list[Ref]) -> None:
        for i, ref in enumerate(refs):
            plgpu.wgmma(ref, *factors(i))

    return pl.run_state(run)([plgpu.ACC.init(acc) for acc in accs])


def cap_scores(spec: AttentionSpec, products: Array) -> tuple[Array, float]:
    """Scores, and their factor to base 2, kept apart so that it fuses with a subtraction."""
    if spec.soft_cap is None:
        return products, spec.scale * math.log2(math.e)
    return jnp.tanh(products * (spec.scale / spec.soft_cap)), spec.soft_cap * math.log2(math.e)


def sink_scores(sinks: Array) -> Array:
    """In base 2. A running softmax takes in a sink by starting from its score, with a sum of 1."""
    return jnp.maximum(sinks.astype(jnp.float32) * math.log2(math.e), LOWEST)


def zero_rows_outside(v: Ref, start: Array, end: Array) -> None:
    """Keeps rows [start, end) of a block of V: a zero weight would not cancel a NaN elsewhere."""
    count, rows, width = v.shape

    @pl.loop(0, rows // WGMMA_ROWS)
    def _(i: Array) -> None:
        top = i * WGMMA_ROWS

        @pl.when((top < start) | (top + WGMMA_ROWS > end))
        def _() -> None:
            for panel in range(count):
                for column in range(0, width, 64):  # The producer has few registers.
                    part = v.at[panel, pl.ds(top, WGMMA_ROWS), pl.ds(column, 64)]
                    x = plgpu.load(part, layout=WGMMA)
                    row = top + iota(x.shape, 0)
                    part[...] = jnp.where((row >= start) & (row < end), x, jnp.zeros_like(x))

    plgpu.commit_smem()
