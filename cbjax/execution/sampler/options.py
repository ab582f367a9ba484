"""A request's sampling options, in the form that the sampler takes them."""

import struct
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cbjax.config import EngineConfig
from cbjax.planning.program_keys import Variant
from cbjax.request import Request, Sample
from cbjax.sampling import HUGE, MAX_TOP_LOGPROBS

Value = TypeVar("Value", float, jax.Array)

GREEDY_BELOW = 1e-6
SHORTLIST = MAX_TOP_LOGPROBS  # The likeliest tokens that the sampler can list in order.

# The low bits of an entry of `State.token_stats`. The others count its occurrences in the output.
IN_PROMPT = 1
STOPS = 2
ONE_OCCURRENCE = 4


class Options(NamedTuple, Generic[Value]):
    """Sampling options: one request's as numbers on the host, or a batch's as arrays."""

    variant: Value
    key_high: Value
    key_low: Value
    prompt_length: Value
    min_length: Value
    constrained: Value
    top_k: Value
    temperature: Value
    top_p: Value
    min_p: Value
    repetition_penalty: Value
    presence_penalty: Value
    frequency_penalty: Value

    @staticmethod
    def of(sample: Sample) -> "Options[float]":
        request = sample.request
        params: Any = request.params  # Its defaults are filled in.
        key_high, key_low = struct.unpack("<2i", struct.pack("<q", sample.key))
        return Options(
            variant=variant_for(request),
            key_high=key_high,
            key_low=key_low,
            prompt_length=len(request.prompt_ids),
            min_length=min(len(request.prompt_ids) + params.min_new_tokens, sample.max_length),
            constrained=request.constraint is not None,
            top_k=min(params.top_k, HUGE) if params.top_k > 0 else np.inf,
            temperature=0 if _is_greedy(params) else min(params.temperature, HUGE),
            top_p=params.top_p if params.top_p < 1 else np.inf,
            min_p=params.min_p,
            repetition_penalty=min(max(params.repetition_penalty, 1 / HUGE), HUGE),
            presence_penalty=min(max(params.presence_penalty, -HUGE), HUGE),
            frequency_penalty=min(max(params.frequency_penalty, -HUGE), HUGE),
        )

    def pack(self: "Options[Any]") -> np.ndarray:
        return np.frombuffer(PACKED.pack(*self), np.int32)

    @staticmethod
    def unpack(rows: jax.Array) -> "Options[jax.Array]":
        """Unpacks rows into columns of shape [rows, 1], which broadcast against logits."""
        columns = [rows[:, i, None] for i in range(len(Options._fields))]
        floats = [column.view(jnp.float32) for column in columns[FIRST_FLOAT:]]
        return Options(*columns[:FIRST_FLOAT], *floats)


VARIANT = Options._fields.index("variant")
FIRST_FLOAT = Options._fields.index("top_k")  # The fields ahead of it are integers.
PACKED = struct.Struct(f"{FIRST_FLOAT}i{len(Options._fields) - FIRST_FLOAT}f")
NO_LOGPROBS = -1


class OptionTable:
    """The options of each slot's sample, on the host.

    Attributes:
        rows: Each has the packed `Options`, and then a float for each of the `processor_args`.
    """

    def __init__(self, config: EngineConfig, slots: int) -> None:
        self.rows = np.zeros((slots, table_width(config)), np.int32)
        self._default_args = config.processor_args or {}
        self._top_logprobs = np.zeros(slots, np.int32)

    def set(self, sample: Sample) -> None:
        args = {**self._default_args, **(sample.request.params.processor_args or {})}
        packed_args = np.array(list(args.values()), np.float32).view(np.int32)
        self.rows[sample.slot] = np.append(Options.of(sample).pack(), packed_args)
        self._top_logprobs[sample.slot] = sample.logprobs.k if sample.logprobs else NO_LOGPROBS

    def needs_of(self, slots: np.ndarray) -> tuple[Variant, bool]:
        """Returns the cheapest sampler for these slots, and whether any wants logprobs."""
        top_logprobs = self._top_logprobs[slots].max()
        if top_logprobs > 0:
            return Variant.RANKED, True
        return Variant.serving(self.rows[slots, VARIANT]), top_logprobs != NO_LOGPROBS


def table_width(config: EngineConfig) -> int:
    return len(Options._fields) + len(config.processor_args or ())


def variant_for(request: Request) -> Variant:
    """Returns the cheapest sampler that has all of a request's options."""
    params: Any = request.params  # Its defaults are filled in.
    if request.needs_token_tables:
        return Variant.PENALTIES
    if _is_greedy(params):
        return Variant.GREEDY
    if params.top_k > 0:
        return Variant.TOP_K if params.top_k <= SHORTLIST else Variant.PENALTIES
    return Variant.TOP_P if params.top_p < 1 else Variant.RANDOM


def _is_greedy(params: Any) -> bool:
    return params.temperature < GREEDY_BELOW or params.top_k == 1
