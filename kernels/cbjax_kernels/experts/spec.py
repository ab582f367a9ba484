"""What a layer of experts computes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from cbjax_kernels.packed import Packed, Packing

Hidden: TypeAlias = Float[Array, "tokens hidden"]

# Those of the gate and up projections, and of the down projection. None is for floats.
ExpertPacking: TypeAlias = tuple[Packing | None, Packing | None]
UNPACKED: ExpertPacking = None, None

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

    A device may have only some of the experts, or a part of each one's width. Either projection
    may be packed.
    """

    gate_up: Float[Array, "experts 2 inner hidden"] | Packed
    down: Float[Array, "experts hidden inner"] | Packed
    gate_up_bias: Float[Array, "experts 2 inner"] | None = None

    @property
    def held(self) -> int:
        """The number of experts whose weights these are."""
        return self.down.shape[0]


class Routes(NamedTuple):
    """Each token's experts, and the factors of their results.

    A number that is not among the weights' experts adds nothing, and costs nothing.
    """

    experts: Int[Array, "tokens chosen"]
    shares: Float[Array, "tokens chosen"]
