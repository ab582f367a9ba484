"""Draws under top-k and top-p, with no sort. Ties go to the lower id.

Each row takes the first of three exact ways that serves it: a shortlist for a small top-k,
rejection for top-p alone, and else a search for the filters' cut, which takes 62 passes and runs
only if some row needs it. No loop waits on a value, which would stall the host of a GPU.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cbjax.execution.draws import STRETCH, Noise, Scores, above_floor, draw, in_stretches
from cbjax.execution.options import Options
from cbjax.sampling import MAX_TOP_LOGPROBS

SHORTLIST = MAX_TOP_LOGPROBS  # Tokens.
ATTEMPTS = 8  # They all fail with a probability below (1 - top_p) ** ATTEMPTS.


def draw_filtered(scores: Scores, options: Options, noise: Noise) -> Int[Array, "rows"]:
    """Each row's highest score has to be 0. With no filter, a row gets its first plain draw."""
    top_k = options.top_k[:, 0]
    tokens, accepted = _draw_by_rejection(scores, options, noise)
    tokens = jnp.where(top_k <= SHORTLIST, _draw_from_shortlist(scores, options, noise), tokens)
    done = (top_k <= SHORTLIST) | (accepted & jnp.isinf(top_k)) | (options.temperature[:, 0] == 0)

    def draw_within_the_cut() -> Array:
        kept = filter_scores(scores, options.top_k, options.top_p)
        (drawn,) = draw(kept, options.min_p, noise, range(ATTEMPTS, ATTEMPTS + 1)).T
        return jnp.where(done, tokens, drawn)

    return lax.cond(done.all(), lambda: tokens, draw_within_the_cut)


def _share(weights: Array, top_p: Array) -> Array:
    """The first token weighs 1, so a floor below that keeps it alone, however small top_p is."""
    return jnp.maximum(top_p * weights.sum(axis=1, keepdims=True), 0.5)


def _draw_by_rejection(scores: Scores, options: Options, noise: Noise) -> tuple[Array, Array]:
    """The first plain draw that top-p keeps, and whether there is one."""
    drawn = draw(scores, options.min_p, noise, range(ATTEMPTS))
    levels = jnp.take_along_axis(scores, drawn, axis=1)
    # Every token lies ahead of the one that is added last, which so gives the total.
    last = (0, 0), (0, 1)
    ahead = _weight_ahead(
        scores, jnp.pad(drawn, last), jnp.pad(levels, last, constant_values=-jnp.inf)
    )
    kept = ahead[:, :-1] < _share(ahead[:, -1:], options.top_p)
    return drawn[jnp.arange(len(drawn)), kept.argmax(axis=1)], kept.any(axis=1)


def _weight_ahead(scores: Scores, tokens: Array, levels: Array) -> Float[Array, "rows tokens"]:
    """The weight that ranks ahead of each of these tokens, whose scores are `levels`."""
    weights, ids = jnp.exp(scores), jnp.arange(scores.shape[1])
    columns = tokens.T[..., None], levels.T[..., None]

    def terms(token: Array, level: Array) -> Array:
        return jnp.where((scores > level) | (scores == level) & (ids < token), weights, 0)

    def in_turn() -> Array:
        return lax.map(lambda column: terms(*column).sum(axis=1), columns).T

    def in_one_pass() -> Array:  # A CPU does not vectorize such a reduction.
        zeros, add = [jnp.float32(0)] * tokens.shape[1], functools.partial(jax.tree.map, jnp.add)
        return jnp.stack(lax.reduce([*map(terms, *columns)], zeros, add, [1]), axis=1)

    return lax.platform_dependent(cpu=in_turn, default=in_one_pass)


def _draw_from_shortlist(scores: Scores, options: Options, noise: Noise) -> Array:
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
    scores = _keep_leading(scores, jnp.ones_like(scores), top_k)
    weights = jnp.exp(scores)
    return _keep_leading(scores, weights, _share(weights, top_p))


def _keep_leading(scores: Scores, weights: Scores, budget: Float[Array, "rows 1"]) -> Scores:
    """Keeps the tokens ahead of which lies less than `budget` of weight.

    Scores are at most 0, so their magnitudes' bits rank them, and bisection replaces a sort.
    """

    def depth() -> Array:  # Computed where it is used, so that it takes no memory.
        return jnp.abs(scores).view(jnp.int32)

    def weight_above(cut: Array) -> Array:
        return jnp.where(depth() < cut, weights, 0).sum(axis=1, keepdims=True)

    def settle_bit(i: Array, cut: Array) -> Array:
        deeper = cut | (jnp.int32(1 << 30) >> i.astype(jnp.int32))
        return jnp.where(weight_above(deeper) < budget, deeper, cut)

    # A loop in its branch would keep the conditional out of a CUDA graph.
    search = functools.partial(lax.fori_loop, 0, 31, settle_bit, jnp.zeros(budget.shape, jnp.int32))
    cut = lax.platform_dependent(cpu=search, default=lambda: search(unroll=True))
    tied = depth() == cut
    each = jnp.where(tied, weights, 0).max(axis=1, keepdims=True)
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
