"""Tensor-core products, summed in float32: wgmma on Hopper, and mma on every other card.

Factors lie in shared memory, but a left one may also be what `left_factor` returns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic.registers import Ref, full

Pair = tuple[Ref | Array, Ref]


def sum_of_products(
    card: Card, factors: Sequence[Pair], meanwhile: Callable[[], None] = lambda: None
) -> Array:
    """The sum of `a @ b` over the pairs. On Hopper, `meanwhile` runs beside the tensor cores."""
    shape = factors[0][0].shape[0], factors[0][1].shape[1]
    if not card.has_wgmma:
        meanwhile()
        total = full(shape, 0)
        for a, b in factors:
            total = _mma(total, a, b)
        return total

    def run(acc: Ref) -> Array:
        for a, b in factors:
            plgpu.wgmma(acc, a, b)
        meanwhile()
        return acc[...]

    return pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))


def add_products(card: Card, accs: Sequence[Array], pair: Callable[[int], Pair]) -> list[Array]:
    """Adds the product of `pair(i)` to each `accs[i]`."""
    if not card.has_wgmma:
        return [_mma(acc, *pair(i)) for i, acc in enumerate(accs)]

    def run(refs: list[Ref]) -> None:
        for i, ref in enumerate(refs):
            plgpu.wgmma(ref, *pair(i))  # Mosaic cannot carry constant indices in from outside.

    return pl.run_state(run)([plgpu.ACC.init(acc) for acc in accs])


def left_layout(card: Card) -> Any:
    """That of a left factor in registers, which is the same for both 16-bit dtypes."""
    return plgpu.Layout.WGMMA if card.has_wgmma else plgpu.Layout.MMA_LHS(jnp.dtype("bfloat16"))


def left_factor(card: Card, x: Array, buffer: Ref | None) -> Array:
    """Makes a result in registers a left factor. For mma, Mosaic needs a `buffer` to do that."""
    if card.has_wgmma:
        return x
    assert buffer is not None
    buffer[...] = x
    return plgpu.load(buffer, layout=plgpu.Layout.MMA_LHS(x.dtype))


def _mma(acc: Array, a: Ref | Array, b: Ref) -> Array:
    if not isinstance(a, Array):
        a = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(a.dtype))
    acc = plgpu.layout_cast(acc, plgpu.Layout.MMA_ACC(b.dtype))
    return plgpu.mma(acc, a, plgpu.load(b, layout=plgpu.Layout.MMA_RHS(b.dtype)))
