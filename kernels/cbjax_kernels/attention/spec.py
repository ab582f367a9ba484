"""What attention computes, and over which tokens."""

import dataclasses
from typing import NamedTuple, TypeAlias

from jaxtyping import Array, Float, Int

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
    """

    kv_heads: int
    group: int
    head_dim: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None


class Rows(NamedTuple):
    """The sequences of a batch, whose new tokens lie end to end in one flat array.

    Attributes:
        slots: Each sequence's row in the block table.
        q_starts: The index of its first new token.
        q_lens: How many new tokens it has. Zero marks a padding row.
        kv_lens: Its length, the new tokens included.
    """

    slots: Int[Array, "rows"]
    q_starts: Int[Array, "rows"]
    q_lens: Int[Array, "rows"]
    kv_lens: Int[Array, "rows"]
