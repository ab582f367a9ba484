"""What a layer's attention computes."""

import dataclasses
from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float

from cbjax_kernels.rows import Rows

Heads: TypeAlias = Float[Array, "tokens kv_heads group head_dim"]
KeysOrValues: TypeAlias = Float[Array, "tokens kv_heads head_dim"]
# For each head, the score of an extra key that every token sees, and whose value is zero.
Sinks: TypeAlias = Float[Array, "kv_heads group"] | None


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """One layer's causal attention.

    Attributes:
        group: Query heads per KV head.
        scale: Multiplies `q @ k`.
        window: A token sees itself and the `window - 1` before it. None is the whole context.
        soft_cap: Scaled scores become `soft_cap * tanh(score / soft_cap)`.
        latent: For latent attention, which stores only K: the values are the first `latent`
            columns of the keys. K is given again in V's place. The result has Q's shape, and is
            undefined past those columns.
    """

    kv_heads: int
    group: int
    head_dim: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    latent: int | None = None

    @property
    def sides(self) -> int:
        """The vectors of `head_dim` that a token stores for each KV head: K and V, or K alone."""
        return 2 if self.latent is None else 1

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    def stored_values(self, v: KeysOrValues) -> KeysOrValues | None:
        """Returns V, or None if the pool has no place for it."""
        return v if self.latent is None else None


def decode_keys(spec: AttentionSpec, rows: Rows) -> tuple[Array, Array]:
    """The start and the end of the keys that each row's new tokens see. Padding sees none."""
    end = jnp.where(rows.q_lens > 0, rows.kv_lens, 0)
    if spec.window is None:
        return jnp.zeros_like(end), end
    return jnp.maximum(end - rows.q_lens + 1 - spec.window, 0), end
