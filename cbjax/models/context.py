"""`Context`: what a layer or a hook can know beside its hidden states."""

from typing import NamedTuple, NoReturn, Self

import jax
import numpy as np
from jaxtyping import Array, Int


@jax.tree_util.register_pytree_node_class
class TokenArgs(dict[str, Array]):
    """The `model_args` by name, each as `[tokens, ...]`: every token has its request's value."""

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"the model reads {name!r}, and model_args has only {sorted(self)}")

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
        layer: The layer's number, or None outside the layers. Layers of one kind are traced once,
            so within a layer the number is traced: select with `jnp.where`, and not with `if`.
    """

    positions: Int[Array, "tokens"]
    args: TokenArgs
    layer: Int[Array, ""] | np.int32 | None = None

    def at_layer(self, layer: int) -> Self:
        return self._replace(layer=np.int32(layer))
