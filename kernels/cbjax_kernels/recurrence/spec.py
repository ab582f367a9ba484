"""What a recurrent layer computes, and what it keeps."""

import dataclasses
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Values: TypeAlias = Float[Array, "tokens key_heads group value_dim"]
Filters: TypeAlias = Float[Array, "key_heads channels taps"]
Matrices: TypeAlias = Float[Array, "layers slots key_heads group value_dim key_dim"]

NORM_EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class RecurrenceSpec:
    """One recurrent layer's gated delta rule.

    Q, K and V pass through a short causal convolution, and then update and read a matrix.

    Attributes:
        group: Value heads per key head. Each has a matrix of its own.
        taps: The tokens that the convolution sees.
        activation: A function of `jax.nn`, for after the convolution.
    """

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int
    activation: str = "silu"

    @property
    def channels(self) -> int:
        """A key head's Q, K and V."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return self.key_heads, self.group, self.value_dim, self.key_dim

    @property
    def state_bytes(self) -> int:
        """For one sequence in one layer."""
        matrix = self.group * self.value_dim * self.key_dim
        return 4 * self.key_heads * (matrix + (self.taps - 1) * self.channels)


class Signals(NamedTuple):
    """A layer's inputs. A token shrinks the matrix by `exp(log_decay)`, then learns at `rate`."""

    qkv: Float[Array, "tokens key_heads channels"]
    log_decay: Float[Array, "tokens key_heads group"]
    rate: Float[Array, "tokens key_heads group"]

    def split(self, spec: RecurrenceSpec) -> tuple[Array, Array, Array]:
        """Q, K and V in float32, the first two normalized. For after the convolution."""
        q, k, v = jnp.split(self.qkv.astype(jnp.float32), [spec.key_dim, 2 * spec.key_dim], -1)
        q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPS) for x in (q, k))
        return q * spec.key_dim**-0.5, k, v.reshape(*v.shape[:-1], spec.group, spec.value_dim)


class States(NamedTuple):
    """All recurrent layers' state, in float32. `tails` are the convolution's last inputs.

    Nothing is ever cleared: a sequence's first token ignores what its slot holds, NaN included.
    """

    matrices: Matrices
    tails: Float[Array, "layers slots key_heads taps-1 channels"]

    @classmethod
    def zeros(cls, spec: RecurrenceSpec, layers: int, slots: int) -> Self:
        shapes = spec.matrix_shape, (spec.key_heads, spec.taps - 1, spec.channels)
        return cls(*(jnp.zeros((layers, slots, *shape), jnp.float32) for shape in shapes))
