"""How a back end's result is compared with the reference's, and how far it may be from it."""

import abc
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbjax_kernels.packed import MXFP4, Packed, Packing

# The relative error that rounding explains, by dtype.
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
# A whole card would cut a small case into splits too short to refill a kernel's ring of buffers.
# So a self-check plans for this many multiprocessors, which changes only a kernel's constants.
FEW_MULTIPROCESSORS = 6


class Case(abc.ABC):
    """Random inputs for one op, with NaN wherever a back end must not look.

    Attributes:
        runs: How often a self-check runs it.
    """

    dtype: str
    runs = 1

    @abc.abstractmethod
    def inputs(self) -> tuple[Any, ...]:
        """NumPy arrays, the same on every call."""

    @abc.abstractmethod
    def compare(self, backend: Any, /, *inputs: Any) -> Array:
        """Runs the back end and the reference, and returns the `worst_error`."""

    def program(self, backend: Any) -> jax.stages.Wrapped:
        """`compare` as one program, which so takes long enough for JAX's cache to store it."""
        return jax.jit(functools.partial(self.compare, backend))

    def error(self, backend: Any) -> float:
        return float(self.program(backend)(*self.inputs()))


def on_few_multiprocessors(backend: Any) -> Any:
    """A back end as a self-check runs it. Only Mosaic GPU's know their card."""
    if not hasattr(backend, "card"):
        return backend
    card = dataclasses.replace(backend.card, multiprocessors=FEW_MULTIPROCESSORS)
    return dataclasses.replace(backend, card=card)


def random_packed(random: np.random.Generator, shape: tuple[int, ...], packing: Packing) -> Packed:
    """A weight in NumPy that keeps a vector's size, with scales that differ eightfold."""
    like = Packed.abstract(shape, packing, jnp.float32)
    powers = random.integers(-2, 2, like.scales.shape) - round(np.log2(shape[-1]) / 2)
    if packing == MXFP4:
        pairs = random.integers(256, size=like.values.shape, dtype=np.uint8)
        return Packed(pairs, np.uint8(powers + 126))
    values = 40 * random.standard_normal(like.values.shape, np.float32)
    return Packed(values.astype(like.values.dtype), np.float32(2.0**powers / 40))


def worst_error(found: Array, expected: Array) -> Array:
    """The largest relative error of any vector along the last axis. A NaN counts as infinite."""
    error = jnp.linalg.norm(found.astype(jnp.float32) - expected, axis=-1)
    relative = jnp.where(error == 0, 0, error / jnp.linalg.norm(expected, axis=-1))
    return jnp.where(jnp.isnan(relative), jnp.inf, relative).max()
