"""Sampling under top-k and top-p, with no sort. Ties go to the lower id.

A row's options select one of three exact methods: rejection sampling for top-p alone, a shortlist
for a small top-k, and otherwise bisection for the filters' cutoff. Bisection takes 62 passes, and
runs only if some row needs it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cbjax.execution.sampler.draws import (
    SEGMENT,
    Noise,
    Rank,
    Scores,
    above_floor,
    draw,
    in_segments,
)
from cbjax.execution.sampler.options import SHORTLIST, Options

ATTEMPTS = 8  # Draws in a round of rejection. All fail with a chance below (1 - top_p) ** ATTEMPTS.


class Rejection(NamedTuple):
    """The state of the rejection loop.

    Attributes:
        best: A row's accepted draw, or else its best-ranked rejected draw. The whole nucleus ranks
            ahead of a rejected draw.
    """

    rounds: Int[Array, ""]
    best: Rank
    accepted: Bool[Array, "rows 1"]


def draw_filtered(scores: Scores, options: Options, noise: Noise) -> Int[Array, "rows"]:
    """Draws under any filters. Each row's highest score has to be 0."""
    top_k = options.top_k[:, 0]
    tokens = jnp.where(
        top_k <= SHORTLIST,
        draw_from_shortlist(scores, options, noise),
        draw_by_rejection(scores, options, noise),
    )
    done = (top_k <= SHORTLIST) | jnp.isinf(top_k) | (options.temperature[:, 0] == 0)

    def draw_by_bisection() -> Array:
        kept = filter_scores(scores, options.top_k, options.top_p)
        drawn = draw(kept, options.min_p, noise, first=ATTEMPTS)[:, 0]
        return jnp.where(done, tokens, drawn)

    return lax.cond(done.all(), lambda: tokens, draw_by_bisection)


def _nucleus_weight(weights: Array, top_p: Array) -> Array:
    """Returns the weight that top-p keeps. The top token weighs 1, so the floor keeps just it."""
    return jnp.maximum(top_p * weights.sum(axis=1, keepdims=True), 0.5)


def draw_by_rejection(scores: Scores, options: Options, noise: Noise) -> Int[Array, "rows"]:
    """Rejection sampling for rows with no top-k: takes the first draw inside the nucleus.

    Each round draws only among the tokens ahead of all rejected ones, so few rounds are needed.
    """

    def run_round(state: Rejection) -> Rejection:
        drawn = draw(scores, options.min_p, noise, state.rounds * ATTEMPTS, ATTEMPTS, state.best)
        drawn_scores = jnp.take_along_axis(scores, drawn, axis=1, mode="clip")
        # An extra column that ranks last has the row's total weight ahead of it.
        extra_column = (0, 0), (0, 1)
        padded_tokens = jnp.pad(drawn, extra_column)
        padded_scores = jnp.pad(drawn_scores, extra_column, constant_values=-jnp.inf)
        ahead = _weight_ahead(scores, padded_tokens, padded_scores)
        rejected = ahead[:, :-1] >= _nucleus_weight(ahead[:, -1:], options.top_p)
        # The first accepted draw, or else the draw with the least weight ahead of it.
        nth = jnp.where(rejected, ahead[:, :-1], -1).argmin(axis=1, keepdims=True)
        token = jnp.take_along_axis(drawn, nth, axis=1, mode="clip")
        score = jnp.take_along_axis(drawn_scores, nth, axis=1, mode="clip")
        is_rejected = jnp.take_along_axis(rejected, nth, axis=1, mode="clip")
        best = Rank(jnp.where(state.accepted, state.best.token, token), score)
        return Rejection(state.rounds + 1, best, state.accepted | ~is_rejected)

    needs_no_draw = (options.temperature == 0) | jnp.isfinite(options.top_k)
    zeros = jnp.zeros(needs_no_draw.shape, jnp.int32)
    last_rank = Rank(zeros, zeros - jnp.float32(jnp.inf))
    start = Rejection(jnp.int32(0), last_rank, needs_no_draw)
    end = lax.while_loop(lambda state: ~state.accepted.all(), run_round, start)
    return end.best.token[:, 0]


def _weight_ahead(
    scores: Scores, tokens: Array, drawn_scores: Array
) -> Float[Array, "rows tokens"]:
    """Returns the total weight of the tokens that rank ahead of each of `tokens`."""
    weights = jnp.exp(scores)
    ids = jnp.arange(scores.shape[1])
    columns = tokens.T[..., None], drawn_scores.T[..., None]

    def terms(token: Array, score: Array) -> Array:
        return jnp.where(Rank(token, score).is_behind(scores, ids), weights, 0)

    def in_turn() -> Array:
        return lax.map(lambda column: terms(*column).sum(axis=1), columns).T

    def in_one_pass() -> Array:  # A CPU does not vectorize such a reduction.
        zeros = [jnp.float32(0)] * tokens.shape[1]
        add = functools.partial(jax.tree.map, jnp.add)
        operands = list(map(terms, *columns))
        return jnp.stack(lax.reduce(operands, zeros, add, [1]), axis=1)

    return lax.platform_dependent(cpu=in_turn, default=in_one_pass)


def draw_from_shortlist(scores: Scores, options: Options, noise: Noise) -> Int[Array, "rows"]:
    """Draws for the rows whose top-k is at most `SHORTLIST`."""
    best, ids = shortlist(scores)
    best = jnp.where(jnp.arange(best.shape[1]) < options.top_k, best, -jnp.inf)
    weights = jnp.exp(best)
    kept = weights.cumsum(axis=1) - weights < _nucleus_weight(weights, options.top_p)
    best = above_floor(jnp.where(kept, best, -jnp.inf), options.min_p)
    rows = jnp.arange(len(ids))
    winners = (best + noise.at(ids)).argmax(axis=1)
    return ids[rows, winners]


def shortlist(scores: Scores, sizes: tuple[int, ...] = (SEGMENT, 8)) -> tuple[Array, Array]:
    """Returns each row's `SHORTLIST` best scores in order, and their ids.

    Those lie in the segments with the highest maxima, so each of `sizes` narrows the search.
    """
    if not sizes or scores.shape[1] <= SHORTLIST * sizes[0]:
        return lax.top_k(scores, min(SHORTLIST, scores.shape[1]))
    size = sizes[0]
    row = jnp.arange(len(scores))[:, None]
    segments = in_segments(scores, size, -jnp.inf)
    _, chosen = lax.top_k(segments.max(axis=2), SHORTLIST)
    chosen = chosen.sort(axis=1)  # So that ties still go to the lower id.
    candidates = segments[row, chosen].reshape(len(scores), -1)
    best, places = shortlist(candidates, sizes[1:])
    return best, chosen[row, places // size] * size + places % size


def filter_scores(
    scores: Scores, top_k: Float[Array, "rows 1"], top_p: Float[Array, "rows 1"]
) -> Scores:
    """Sets the scores that either filter drops to -inf. Each row's highest has to be 0."""
    scores = _keep_leading(scores, jnp.ones_like, top_k)
    return _keep_leading(scores, jnp.exp, _nucleus_weight(jnp.exp(scores), top_p))


def _keep_leading(
    scores: Scores, weigh: Callable[[Scores], Scores], budget: Float[Array, "rows 1"]
) -> Scores:
    """Keeps the tokens ahead of which lies less than `budget` of weight.

    Scores are at most 0, so their magnitudes' bits rank them, and bisection replaces a sort.
    """

    # Depths and weights are computed where they are used, so that they take no memory.
    def depth() -> Array:
        return jnp.abs(scores).view(jnp.int32)

    def weight_above(cut: Array) -> Array:
        return jnp.where(depth() < cut, weigh(scores), 0).sum(axis=1, keepdims=True)

    def settle_bit(i: Array, cut: Array) -> Array:
        deeper = cut | (jnp.int32(1 << 30) >> i.astype(jnp.int32))
        return jnp.where(weight_above(deeper) < budget, deeper, cut)

    cut = lax.fori_loop(0, 31, settle_bit, jnp.zeros(budget.shape, jnp.int32))
    tied = depth() == cut
    # Of the tokens at the cut, as many stay as the rest of the budget allows.
    tied_weight = jnp.where(tied, weigh(scores), 0).max(axis=1, keepdims=True)
    end = _end_of_first(tied, (budget - weight_above(cut)) / tied_weight)
    kept = (depth() < cut) | (tied & (jnp.arange(scores.shape[1]) < end))
    return lax.optimization_barrier(jnp.where(kept, scores, -jnp.inf))


def _end_of_first(marked: Bool[Array, "rows vocab"], count: Array) -> Int[Array, "rows 1"]:
    """Returns the first id ahead of which at least `count` tokens are marked."""
    # A running count over a whole row would be as large as the scores.
    rows = len(marked)
    segments = in_segments(marked, SEGMENT, False)
    sums = segments.sum(axis=2)
    whole = (sums.cumsum(axis=1)[:, :-1] < count).sum(axis=1, keepdims=True)
    before = jnp.where(jnp.arange(sums.shape[1]) < whole, sums, 0).sum(axis=1, keepdims=True)
    last = segments[jnp.arange(rows), whole[:, 0]]
    first_id = whole * SEGMENT
    marked_ahead = before + last.cumsum(axis=1) - last
    return first_id + (marked_ahead < count).sum(axis=1, keepdims=True)
