"""A request's sampling options, in the form that the sampler takes them."""

import struct
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cbjax.planning.program_keys import Variant
from cbjax.request import Sample
from cbjax.sampling import HUGE, MAX_TOP_LOGPROBS

GREEDY_BELOW = 1e-6
SHORTLIST = MAX_TOP_LOGPROBS  # The likeliest tokens that the sampler can list in order.

# The low bits of an entry of `State.token_stats`. The others count its occurrences in the output.
IN_PROMPT, STOPS, ONE_OCCURRENCE = 1, 2, 4


class Options(NamedTuple):
    """Sampling options: one request's as numbers on the host, or a batch's as arrays."""

    variant: Any
    key_high: Any
    key_low: Any
    prompt_length: Any
    min_length: Any
    constrained: Any
    top_k: Any
    temperature: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any

    @classmethod
    def of(cls, sample: Sample) -> Self:
        request = sample.request
        params: Any = request.params  # Its defaults are filled in.
        greedy = params.temperature < GREEDY_BELOW or params.top_k == 1
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        constrained = request.constraint is not None
        if penalties != (1, 0, 0) or params.logit_bias or params.min_new_tokens or constrained:
            variant = Variant.PENALTIES
        elif greedy:
            variant = Variant.GREEDY
        elif params.top_k > 0:
            variant = Variant.TOP_K if params.top_k <= SHORTLIST else Variant.PENALTIES
        else:
            variant = Variant.TOP_P if params.top_p < 1 else Variant.RANDOM
        key_high, key_low = struct.unpack("<2i", struct.pack("<q", sample.key))
        return cls(
            variant=variant,
            key_high=key_high,
            key_low=key_low,
            prompt_length=len(request.prompt_ids),
            min_length=min(len(request.prompt_ids) + params.min_new_tokens, sample.max_length),
            constrained=constrained,
            top_k=min(params.top_k, HUGE) if params.top_k > 0 else np.inf,
            temperature=0 if greedy else min(params.temperature, HUGE),
            top_p=params.top_p if params.top_p < 1 else np.inf,
            min_p=params.min_p,
            repetition_penalty=min(max(params.repetition_penalty, 1 / HUGE), HUGE),
            presence_penalty=min(max(params.presence_penalty, -HUGE), HUGE),
            frequency_penalty=min(max(params.frequency_penalty, -HUGE), HUGE),
        )

    def pack(self) -> np.ndarray:
        return np.frombuffer(PACKED.pack(*self), np.int32)

    @classmethod
    def unpack(cls, rows: jax.Array) -> Self:
        """Columns of shape [rows, 1], which broadcast against logits."""
        columns = [rows[:, i, None] for i in range(len(cls._fields))]
        return cls(*columns[:FIRST_FLOAT], *(x.view(jnp.float32) for x in columns[FIRST_FLOAT:]))


VARIANT, CONSTRAINED, FIRST_FLOAT = map(Options._fields.index, ["variant", "constrained", "top_k"])
PACKED = struct.Struct("i" * FIRST_FLOAT + "f" * (len(Options._fields) - FIRST_FLOAT))


def token_tables(sample: Sample, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """A sample's rows of `State.token_stats` and `State.bias`, from its confirmed tokens."""
    request = sample.request
    output = np.array(sample.output_ids, np.int64)
    token_stats = np.bincount(output, minlength=vocab_size).astype(np.int32) * ONE_OCCURRENCE
    token_stats[request.prompt_ids] |= IN_PROMPT
    token_stats[[token for token in request.stop_ids if token < vocab_size]] |= STOPS
    bias = np.zeros(vocab_size, np.float32)
    if given := request.params.logit_bias:
        amounts = np.fromiter(given.values(), np.float64)
        bias[np.fromiter(given, np.int64)] = np.where(amounts > -HUGE, amounts, -np.inf)
    return token_stats, bias
