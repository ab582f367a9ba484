"""The parts of a running softmax that the decode and the ragged kernel share. It is in base 2."""

import functools
import math

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.attention.spec import AttentionSpec
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies
from cbjax_kernels.mosaic.registers import WGMMA, WGMMA_ROWS, Ref, iota

LOWEST = -1e30  # The running maximum starts finite, so a row that sees nothing gives no NaN.

Softmax = tuple[list[Array], Array, Array]  # Each panel's sums, the top score and the total weight.


def cap_scores(spec: AttentionSpec, products: Array) -> tuple[Array, float]:
    """Scores, and their factor to base 2, kept apart so that it fuses with a subtraction."""
    if spec.soft_cap is None:
        return products, spec.scale * math.log2(math.e)
    return jnp.tanh(products * (spec.scale / spec.soft_cap)), spec.soft_cap * math.log2(math.e)


def sink_scores(sinks: Array) -> Array:
    """Sinks in base 2. A softmax takes one in by starting from its score, with a total of 1."""
    return jnp.maximum(sinks.astype(jnp.float32) * math.log2(math.e), LOWEST)


def zero_rows_outside(card: Card, v: Ref, start: Array, end: Array) -> None:
    """Keeps rows [start, end) of a panel of V: a zero weight would not cancel a NaN elsewhere."""
    rows, width = v.shape

    def clean(top: int) -> None:
        for column in range(0, width, 64):  # Hopper's producer has few registers.
            part = v.at[pl.ds(top, WGMMA_ROWS), pl.ds(column, 64)]
            x = plgpu.load(part, layout=WGMMA)
            row = top + iota(x.shape, 0)
            part[...] = jnp.where((row >= start) & (row < end), x, jnp.zeros_like(x))
        copies.commit(card)

    for top in range(0, rows, WGMMA_ROWS):
        pl.when((top < start) | (top + WGMMA_ROWS > end))(functools.partial(clean, top))
