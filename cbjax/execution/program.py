"""`Program`: a function of the weights and the state, with the shapes to compile it for."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from cbjax.execution.state import State

Leaves = list[jax.Array]  # A model's weights, flattened.


class Program(NamedTuple):
    """A program that has yet to be compiled.

    Attributes:
        function: From (weights, state, *inputs) to (state, result).
        inputs: The shapes of the inputs.
        result_sharding: Unset, every device gets the whole result.
    """

    function: Callable[..., tuple[State, object]]
    inputs: tuple[object, ...]
    result_sharding: NamedSharding | None = None


def shaped(shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> jax.Array:
    """Returns an array's shape, to stand for the array among a program's inputs."""
    return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[return-value]
