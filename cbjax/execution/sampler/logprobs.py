"""Log-probabilities on the device: of sampled tokens, and of a prompt's tokens."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from cbjax.execution.sampler.draws import Scores, above_floor
from cbjax.execution.sampler.filters import filter_scores, shortlist
from cbjax.execution.sampler.options import Options
from cbjax.request import Logprobs
from cbjax_kernels import rowwise


def log_total(logits: Scores, top: Float[Array, "rows 1"]) -> Float[Array, "rows 1"]:
    """Returns the log-normalizer of `logits - top`: NaN for a row with NaN, +inf or only -inf."""
    return jnp.log(rowwise().total_exp(logits, top))


def logprobs_of(logits: Scores, tokens: Int[Array, "rows"], ranked: bool) -> Logprobs:
    """Returns the logprobs of `tokens`, and with `ranked`, those of the likeliest tokens too."""
    top, _ = rowwise().top(logits)
    total = log_total(logits, top)
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1, mode="clip") - top - total
    if not ranked:
        return Logprobs(chosen[:, 0])
    best, ids = shortlist(logits)
    # Clients find out whether a token was the likeliest by comparing these two for equality.
    best = jnp.where(ids == tokens[:, None], chosen, best - top - total)
    return Logprobs(chosen[:, 0], ids.astype(jnp.int32), best)


def as_sampled(
    scores: Scores, tokens: Int[Array, "rows"], options: Options, filtered: bool
) -> Scores:
    """Returns the scores that `tokens` were drawn from. A greedy row keeps only its token."""
    kept = filter_scores(scores, options.top_k, options.top_p) if filtered else scores
    kept = jnp.where(options.temperature == 0, -jnp.inf, above_floor(kept, options.min_p))
    # A draw finds a filter's edge in another way, so rounding could put its token outside.
    return jnp.where(jnp.arange(scores.shape[1]) == tokens[:, None], scores, kept)
