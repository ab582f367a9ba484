"""What a layer of experts computes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Hidden: TypeAlias = Float[Array, "tokens hidden"]

# On jax 0.11, Mosaic cannot lower `jax.nn.relu`.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "relu": lambda x: jnp.maximum(x, 0),
}


@dataclasses.dataclass(frozen=True)
class ExpertSpec:
    """`count` gated MLPs of width `inner`, of which each token has `chosen`.

    Attributes:
        activation: A key of `ACTIVATIONS`.
        sharpness, limit, offset: gpt-oss's changes to the gate; see `join`.
    """

    count: int
    chosen: int
    inner: int
    activation: str = "silu"
    sharpness: float = 1
    limit: float | None = None
    offset: float = 0

    def join(self, gate: Array, up: Array) -> Array:
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        opened = ACTIVATIONS[self.activation](gate * self.sharpness) * (1 / self.sharpness)
        return opened * (up + self.offset)


class ExpertWeights(NamedTuple):
    """The weights of a layer's experts.

    A device may have only some of the experts, or a part of each one's width.
    """

    gate_up: Float[Array, "experts 2 inner hidden"]
    down: Float[Array, "experts hidden inner"]
    gate_up_bias: Float[Array, "experts 2 inner"] | None = None


class Routes(NamedTuple):
    """Each token's experts, and the factors of their results.

    A number that is not among the weights' experts adds nothing, and costs nothing.
    """

    experts: Int[Array, "tokens chosen"]
    shares: Float[Array, "tokens chosen"]
