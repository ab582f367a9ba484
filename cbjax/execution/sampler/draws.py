"""Random draws from rows of scores, which follow from a sample's key and position alone.

They are Gumbel-max draws, so rounding changes one only at a near-tie. A draw picks a segment of the
vocabulary, then a token in it, and so needs little noise and one pass over the scores.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, Shaped

Scores = Float[Array, "rows vocab"]

SEGMENT = 128  # Tokens.
ATTEMPT_SHIFT = 24  # Counters below this bit are token ids.


class Noise(NamedTuple):
    """The random numbers of each row, which follow from its key and its position."""

    key_high: Int[Array, "rows 1"]
    key_low: Int[Array, "rows 1"]
    position: Int[Array, "rows 1"]

    def at(self, counters: Int[Array, "#rows n"]) -> Float[Array, "rows n"]:
        """Returns Gumbel noise for each row and counter."""
        words = jnp.broadcast_arrays(*(x.astype(jnp.uint32) for x in (*self, counters)))
        bits, _ = threefry2x32_p.bind(*words)
        # The top 23 bits, centred so that the result is never 0 or 1.
        uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
        return -jnp.log(-jnp.log(uniform))


class Rank(NamedTuple):
    """A place in each row's order of tokens: by score, and then by the lower id."""

    token: Int[Array, "rows 1"]
    score: Float[Array, "rows 1"]

    def is_behind(self, scores: Array, ids: Array) -> Array:
        """Returns, for each of these tokens, whether this rank comes after the token."""
        has_higher_score = scores > self.score
        wins_tie = (scores == self.score) & (ids < self.token)
        return has_higher_score | wins_tie


def in_segments(x: Array, size: int, fill: float) -> Shaped[Array, "rows segments size"]:
    """Splits each row into segments of `size`, and pads the last one with `fill`."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)), constant_values=fill)
    return padded.reshape(len(x), -1, size)


def above_floor(scores: Array, min_p: Array) -> Array:
    """Applies min-p: sets the scores below `log(min_p)` to -inf."""
    return jnp.where(scores >= jnp.log(min_p), scores, -jnp.inf)


def draw(
    scores: Scores,
    min_p: Float[Array, "rows 1"],
    noise: Noise,
    first: Array | int = 0,
    n: int = 1,
    ahead_of: Rank | None = None,
) -> Int[Array, "rows n"]:
    """Draws `n` independent tokens for each row. Each row's highest score has to be 0.

    Args:
        first: The number of the first draw. Each number has different noise.
        ahead_of: If given, only tokens that rank ahead of this one can be drawn.
    """
    segments = in_segments(scores, SEGMENT, -jnp.inf)
    rows, count, _ = segments.shape

    def allowed(candidates: Array, numbers: Array) -> Array:
        """Filters only the given segments, so that no filtered copy of the scores is kept."""
        if ahead_of is not None:
            bound = Rank(*(x[:, None] for x in ahead_of))
            ids = numbers[..., None] * SEGMENT + jnp.arange(SEGMENT)
            candidates = jnp.where(bound.is_behind(candidates, ids), candidates, -jnp.inf)
        return above_floor(candidates, min_p[:, None])

    # Each draw has a counter for each segment, then one for each token of the chosen segment.
    attempts = first + jnp.arange(n)[:, None] + 1
    counters = (attempts << ATTEMPT_SHIFT) + jnp.arange(count + SEGMENT)
    gumbel = noise.at(counters.reshape(1, -1)).reshape(rows, *counters.shape)

    weights = jnp.exp(allowed(segments, jnp.arange(count))).sum(axis=2)
    chosen = (jnp.log(weights)[:, None] + gumbel[..., :count]).argmax(axis=2)
    chosen_scores = allowed(segments[jnp.arange(rows)[:, None], chosen], chosen)
    first_id = chosen * SEGMENT
    offset = (chosen_scores + gumbel[..., count:]).argmax(axis=2)
    return (first_id + offset).astype(jnp.int32)
