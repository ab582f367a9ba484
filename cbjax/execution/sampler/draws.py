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
    """The random numbers of each row, which follow from its key and its position."""

    key_high: Int[Array, "rows 1"]
    key_low: Int[Array, "rows 1"]
    position: Int[Array, "rows 1"]

    def at(self, counters: Int[Array, "#rows n"]) -> Float[Array, "rows n"]:
        words = jnp.broadcast_arrays(*(x.astype(jnp.uint32) for x in (*self, counters)))
        bits, _ = threefry2x32_p.bind(*words)
        uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
        return -jnp.log(-jnp.log(uniform))


class Rank(NamedTuple):
    """A place in each row's order of tokens: by score, and then by the lower id."""

    token: Int[Array, "rows 1"]
    score: Float[Array, "rows 1"]

    def is_behind(self, scores: Array, ids: Array) -> Array:
        return (scores > self.score) | (scores == self.score) & (ids < self.token)


def in_stretches(x: Array, size: int, fill: float) -> Shaped[Array, "rows stretches size"]:
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)), constant_values=fill)
    return padded.reshape(len(x), -1, size)


def above_floor(scores: Array, min_p: Array) -> Array:
    return jnp.where(scores >= jnp.log(min_p), scores, -jnp.inf)


def draw(
    scores: Scores,
    min_p: Float[Array, "rows 1"],
    noise: Noise,
    first: Array | int = 0,
    n: int = 1,
    ahead_of: Rank | None = None,
) -> Int[Array, "rows n"]:
    """Independent draws, numbered from `first`. Each row's highest score has to be 0."""
    stretches = in_stretches(scores, STRETCH, -jnp.inf)
    rows, count, _ = stretches.shape

    def allowed(own: Array, numbers: Array) -> Array:
        """Filters the stretches that it is given, so that no filtered copy of all is ever kept."""
        if ahead_of is not None:
            bound = Rank(*(x[:, None] for x in ahead_of))
            ids = numbers[..., None] * STRETCH + jnp.arange(STRETCH)
            own = jnp.where(bound.is_behind(own, ids), own, -jnp.inf)
        return above_floor(own, min_p[:, None])

    counters = (first + jnp.arange(n)[:, None] + 1 << ATTEMPT_SHIFT) + jnp.arange(count + STRETCH)
    gumbel = noise.at(counters.reshape(1, -1)).reshape(rows, *counters.shape)
    weights = jnp.exp(allowed(stretches, jnp.arange(count))).sum(axis=2)
    chosen = (jnp.log(weights)[:, None] + gumbel[..., :count]).argmax(axis=2)
    inside = allowed(stretches[jnp.arange(rows)[:, None], chosen], chosen)
    return (chosen * STRETCH + (inside + gumbel[..., count:]).argmax(axis=2)).astype(jnp.int32)
