"""Gathers and scatters that stay within bounds, at the least cost to compile and run."""

from typing import TypeVar

import jax
from jaxtyping import Array

Tree = TypeVar("Tree")


def take(x: Array, index: Array | tuple[Array | int, ...]) -> Array:
    """`x[index]`, clamped to the bounds. Skipping the wrap of negative indices saves a kernel."""
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def as_bits(x: Array) -> Array:
    """To scatter into an array of narrow floats, XLA on a CPU copies all of it."""
    return x if x.dtype.itemsize > 2 else x.view(f"uint{8 * x.dtype.itemsize}")


def take_weights(weights: Tree, index: Array) -> Tree:
    """`take` from each array of a pytree, inside a loop.

    On a CPU, XLA would widen all of a narrow array's floats, or copy its bits, ahead of the loop.
    """
    index, weights = jax.lax.optimization_barrier((index, weights))
    return jax.tree.map(lambda x: take(as_bits(x), index).view(x.dtype), weights)


def put(x: Array, index: Array | tuple[Array, ...], values: Array) -> Array:
    """`x[index] = values` for distinct indices, dropping those out of bounds."""
    return x.at[index].set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)
