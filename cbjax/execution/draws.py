"""Random draws from rows of scores, which follow from a sample's key and position alone.

They are Gumbel-max draws, so rounding changes one only at a near-tie. A draw picks a stretch of the
vocabulary, then a token in it, and so needs little noise and one pass over the scores.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, Shaped

Scores = Float[Array, "rows vocab"]

STRETCH = 128  # Tokens.
ATTEMPT_SHIFT = 24  # Counters below this bit are token ids.


class Noise(NamedTuple):
    key_high: Int[Array, "rows 1"]
    key_low: Int[Array, "rows 1"]
    position: Int[Array, "rows 1"]

    def at(self, counters: Int[Array, "#rows n"]) -> Float[Array, "rows n"]:
        words = jnp.broadcast_arrays(*(x.astype(jnp.uint32) for x in (*self, counters)))
        bits, _ = threefry2x32_p.bind(*words)
        uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
        return -jnp.log(-jnp.log(uniform))


def in_stretches(x: Array, size: int, fill: float) -> Shaped[Array, "rows stretches size"]:
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)), constant_values=fill)
    return padded.reshape(len(x), -1, size)


def above_floor(scores: Array, min_p: Array) -> Array:
    return jnp.where(scores >= jnp.log(min_p), scores, -jnp.inf)


def draw(
    scores: Scores, min_p: Float[Array, "rows 1"], noise: Noise, first: Array | int = 0, n: int = 1
) -> Int[Array, "rows n"]:
    """Independent draws, numbered from `first`. Each row's highest score has to be 0."""
    stretches, min_p = in_stretches(scores, STRETCH, -jnp.inf), min_p[:, None]
    rows, count, _ = stretches.shape
    counters = (first + jnp.arange(n)[:, None] + 1 << ATTEMPT_SHIFT) + jnp.arange(count + STRETCH)
    gumbel = noise.at(counters.reshape(1, -1)).reshape(rows, *counters.shape)
    weights = jnp.exp(above_floor(stretches, min_p)).sum(axis=2)
    chosen = (jnp.log(weights)[:, None] + gumbel[..., :count]).argmax(axis=2)
    inside = above_floor(stretches[jnp.arange(rows)[:, None], chosen], min_p)
    return (chosen * STRETCH + (inside + gumbel[..., count:]).argmax(axis=2)).astype(jnp.int32)
