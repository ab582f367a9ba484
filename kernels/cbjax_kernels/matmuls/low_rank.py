"""Low-rank changes to a product, from a stack of adapters of which each token selects one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from cbjax_kernels.matmuls.xla import XlaMatmul

Selected = Int[Array, "tokens"]  # Each token's adapter. A negative number selects none.


class Span(NamedTuple):
    """`repeats` runs of `length` outputs, of which each starts `stride` after the last."""

    start: int
    length: int
    repeats: int = 1
    stride: int = 0


class LowRankSpec(NamedTuple):
    """The layout of a stack: its rows go by adapter, then by projection, then by rank.

    Attributes:
        spans: The outputs of each projection. In a projection's rows, `b` is zero outside them.
    """

    adapters: int
    rank: int
    spans: tuple[tuple[Span, ...], ...]


def columns_of(selected: Selected, adapters: int, rows: int) -> Array:
    """Says for each token which of a stack's rows are its adapter's."""
    return selected[:, None] == jnp.arange(rows) // (rows // adapters)


def add_by_masking(
    spec: LowRankSpec,
    y: Float[Array, "tokens *outputs"],
    x: Float[Array, "tokens inputs"],
    a: Float[Array, "rows inputs"],
    b: Float[Array, "rows outputs"],
    selected: Selected,
) -> Array:
    """Adds each token's change to `y`. All adapters are computed, and the others' are masked."""
    # On a GPU, XLA would merge two products of `x`, and for that copy both weights into one.
    x = jax.lax.optimization_barrier(x)
    return add_masked(spec, y, XlaMatmul().run_floats(x, a, x.dtype), b, selected)


def add_masked(spec: LowRankSpec, y: Array, low_rank: Array, b: Array, selected: Selected) -> Array:
    """The second half of `add_by_masking`. `b` has to be finite, since a zero cancels no NaN."""
    masked = jnp.where(columns_of(selected, spec.adapters, len(b)), low_rank, 0)
    precision = "highest" if b.dtype == jnp.float32 else None
    change = jnp.dot(masked, b, precision=precision, preferred_element_type=y.dtype)
    return y + change.reshape(y.shape)
