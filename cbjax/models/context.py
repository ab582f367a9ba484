"""`Context`: what a layer or a hook can know beside its hidden states."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

import jax
import numpy as np
from jaxtyping import Array, Int

from cbjax.models.image_inputs import ImageInputs


class MissingArgError(KeyError):
    """A layer or a hook has read a name that `model_args` lacks."""


@jax.tree_util.register_pytree_node_class
class TokenArgs(dict[str, Array]):
    """The `model_args` by name, each as `[tokens, ...]`: every token has its request's value."""

    @classmethod
    def shaped(cls, tokens: int, defaults: Mapping[str, np.ndarray]) -> Self:
        """Returns the shapes that an engine's `model_args` have in a step, for a trace."""
        shapes: dict[str, Any] = {
            name: jax.ShapeDtypeStruct((tokens, *default.shape), default.dtype)
            for name, default in defaults.items()
        }
        return cls(shapes)

    def __missing__(self, name: str) -> NoReturn:
        given = f"has only {sorted(self)}" if self else "is empty"
        raise MissingArgError(f"the model reads {name!r}, and model_args {given}")

    def tree_flatten(self) -> tuple[list[Array], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [self[name] for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: list[Array]) -> Self:
        return cls(zip(names, arrays, strict=True))


class Context(NamedTuple):
    """What a layer or a hook can know of a forward pass.

    Attributes:
        positions: Each token's position in its sequence. An engine's padding has -1.
        layer: The layer's number, from 0, or None outside the layers. Within a layer or a hook the
            number is traced: select with `jnp.where`, and not with `if`.
        images: For the decoder's loop alone. Within a layer or a hook it is None.
    """

    positions: Int[Array, "tokens"]
    args: TokenArgs
    layer: Int[Array, ""] | np.int32 | None = None
    images: ImageInputs | None = None

    def at_layer(self, layer: int) -> Self:
        return self._replace(layer=np.int32(layer), images=None)
