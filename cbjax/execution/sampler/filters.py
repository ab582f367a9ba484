"""Draws under top-k and top-p, with no sort. Ties go to the lower id.

A row's options decide which of three exact ways it takes: rejection for top-p alone, a shortlist
for a small top-k, and else a search for the filters' cut. That takes 62 passes, and runs only if
some row needs it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cbjax.execution.sampler.draws import (
    STRETCH,
    Noise,
    Rank,
    Scores,
    above_floor,
    draw,
    in_stretches,
)
from cbjax.execution.sampler.options import SHORTLIST, Options

ATTEMPTS = 8  # Draws in a round of rejection. All fail with a chance below (1 - top_p) ** ATTEMPTS.


class Rejection(NamedTuple):
    """The state of the rejection loop.

    Attributes:
        best: A row's accepted draw; or else its best-ranked so far, ahead of which all that top-p
            keeps has to lie.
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

    def draw_within_the_cut() -> Array:
        kept = filter_scores(scores, options.top_k, options.top_p)
        return jnp.where(done, tokens, draw(kept, options.min_p, noise, first=ATTEMPTS)[:, 0])

    return lax.cond(done.all(), lambda: tokens, draw_within_the_cut)


def _share(weights: Array, top_p: Array) -> Array:
    """The first token weighs 1, so a floor below that keeps it alone, however small top_p is."""
    return jnp.maximum(top_p * weights.sum(axis=1, keepdims=True), 0.5)


def draw_by_rejection(scores: Scores, options: Options, noise: Noise) -> Int[Array, "rows"]:
    """For rows with no top-k: the first draw that top-p keeps, so without top-p the first of all.

    A round draws only among the tokens ahead of those that were rejected, so few rounds are needed.
    """

    def run_round(state: Rejection) -> Rejection:
        drawn = draw(scores, options.min_p, noise, state.rounds * ATTEMPTS, ATTEMPTS, state.best)
        levels = jnp.take_along_axis(scores, drawn, axis=1, mode="clip")
        # Every token lies ahead of the one that is added last, which so gives the total.
        last = (0, 0), (0, 1)
        ahead = _weight_ahead(
            scores, jnp.pad(drawn, last), jnp.pad(levels, last, constant_values=-jnp.inf)
        )
        rejected = ahead[:, :-1] >= _share(ahead[:, -1:], options.top_p)
        # The first that is kept, or else the one with the least weight ahead of it.
        nth = jnp.where(rejected, ahead[:, :-1], -1).argmin(axis=1, keepdims=True)
        token, level, is_rejected = (
            jnp.take_along_axis(x, nth, axis=1, mode="clip") for x in (drawn, levels, rejected)
        )
        best = Rank(jnp.where(state.accepted, state.best.token, token), level)
        return Rejection(state.rounds + 1, best, state.accepted | ~is_rejected)

    needs_no_draw = (options.temperature == 0) | jnp.isfinite(options.top_k)
    zeros = jnp.zeros(needs_no_draw.shape, jnp.int32)
    start = Rejection(jnp.int32(0), Rank(zeros, zeros - jnp.float32(jnp.inf)), needs_no_draw)
    return lax.while_loop(lambda state: ~state.accepted.all(), run_round, start).best.token[:, 0]


def _weight_ahead(scores: Scores, tokens: Array, levels: Array) -> Float[Array, "rows tokens"]:
    """The weight that ranks ahead of each of these tokens, whose scores are `levels`."""
    weights, ids = jnp.exp(scores), jnp.arange(scores.shape[1])
    columns = tokens.T[..., None], levels.T[..., None]

    def terms(token: Array, level: Array) -> Array:
        return jnp.where(Rank(token, level).is_behind(scores, ids), weights, 0)

    def in_turn() -> Array:
        return lax.map(lambda column: terms(*column).sum(axis=1), columns).T

    def in_one_pass() -> Array:  # A CPU does not vectorize such a reduction.
        zeros, add = [jnp.float32(0)] * tokens.shape[1], functools.partial(jax.tree.map, jnp.add)
        return jnp.stack(lax.reduce([*map(terms, *columns)], zeros, add, [1]), axis=1)

    return lax.platform_dependent(cpu=in_turn, default=in_one_pass)


def draw_from_shortlist(scores: Scores, options: Options, noise: Noise) -> Int[Array, "rows"]:
    """For rows whose top-k is at most `SHORTLIST`."""
    best, ids = shortlist(scores)
    best = jnp.where(jnp.arange(best.shape[1]) < options.top_k, best, -jnp.inf)
    weights = jnp.exp(best)
    kept = weights.cumsum(axis=1) - weights < _share(weights, options.top_p)
    best = above_floor(jnp.where(kept, best, -jnp.inf), options.min_p)
    return ids[jnp.arange(len(ids)), (best + noise.at(ids)).argmax(axis=1)]


def shortlist(scores: Scores, sizes: tuple[int, ...] = (STRETCH, 8)) -> tuple[Array, Array]:
    """The best scores in order, and their ids. They lie in the stretches with the best maxima."""
    if not sizes or scores.shape[1] <= SHORTLIST * sizes[0]:
        return lax.top_k(scores, min(SHORTLIST, scores.shape[1]))
    size, row = sizes[0], jnp.arange(len(scores))[:, None]
    stretches = in_stretches(scores, size, -jnp.inf)
    chosen = lax.top_k(stretches.max(axis=2), SHORTLIST)[1].sort(axis=1)
    best, at = shortlist(stretches[row, chosen].reshape(len(scores), -1), sizes[1:])
    return best, chosen[row, at // size] * size + at % size


def filter_scores(
    scores: Scores, top_k: Float[Array, "rows 1"], top_p: Float[Array, "rows 1"]
) -> Scores:
    """Sets the scores that either filter drops to -inf. Each row's highest has to be 0."""
    scores = _keep_leading(scores, jnp.ones_like, top_k)
    return _keep_leading(scores, jnp.exp, _share(jnp.exp(scores), top_p))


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
    each = jnp.where(tied, weigh(scores), 0).max(axis=1, keepdims=True)
    end = _end_of_first(tied, (budget - weight_above(cut)) / each)
    kept = (depth() < cut) | (tied & (jnp.arange(scores.shape[1]) < end))
    return lax.optimization_barrier(jnp.where(kept, scores, -jnp.inf))


def _end_of_first(marked: Bool[Array, "rows vocab"], count: Array) -> Int[Array, "rows 1"]:
    """The first id ahead of which at least `count` tokens are marked."""
    # A running count over a whole row would be as large as the scores.
    rows, stretches = len(marked), in_stretches(marked, STRETCH, False)
    sums = stretches.sum(axis=2)
    whole = (sums.cumsum(axis=1)[:, :-1] < count).sum(axis=1, keepdims=True)
    before = jnp.where(jnp.arange(sums.shape[1]) < whole, sums, 0).sum(axis=1, keepdims=True)
    last = stretches[jnp.arange(rows), whole[:, 0]]
    return whole * STRETCH + (before + last.cumsum(axis=1) - last < count).sum(1, keepdims=True)
