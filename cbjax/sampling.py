"""What a request asks for: `SamplingParams`, and the rules for its defaults and seeds."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from cbjax.config import EngineConfig, processor_args
from cbjax.model_args import model_args
from cbjax.utils import checks
from cbjax.utils.checks import option

MAX_SAMPLES = 65_536
MAX_TOP_LOGPROBS = 64
HUGE = 1e30  # Larger factors, or their reciprocals, would leave float32's range.
CONSTRAINTS = "json_schema", "regex", "choices"
# No flag or column is generated for these. The command has its own for `adapter`.
PYTHON_ONLY = frozenset({"adapter", "model_args", "processor_args", "return_routed_experts"})

# The fields that shape the distribution, each at the value that leaves it alone.
NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"  # These apply if greedy.
FILTERS = tuple(name for name in NEUTRAL if name not in ("temperature", *PENALTIES))


class ModelSchema(dict[str, Any]):
    """The JSON schema of a pydantic model, with the `model`, whose validators may demand more."""

    model: Any


def _seed(name: str, value: Any) -> int:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        if value.shape:
            raise ValueError(f"{name} must be one key, not an array of shape {value.shape}")
        value = jax.random.key_data(value)
    if getattr(value, "shape", None) in [(2,), (4,)] and value.dtype == np.uint32:
        return int.from_bytes(np.asarray(value).astype(">u4").tobytes())
    return checks.integer()(name, value)


def _stop_string(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(
            f"{name} must be a non-empty string (ids go in stop_token_ids), not {value!r}"
        )
    return value


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    bias = checks.real("a number below 1e30, or -inf", lambda x: x < HUGE)
    return {
        checks.integer(0)(f"each key of {name}", token): bias(f"{name}[{token}]", amount)
        for token, amount in checks.mapping(name, value).items()
    }


def _logprobs(name: str, value: Any) -> int | None:
    if isinstance(checks.plain(value), bool):
        return 0 if value else None
    return checks.integer(0, MAX_TOP_LOGPROBS)(name, value)


def _json_schema(name: str, value: Any) -> dict[str, Any]:
    """A copy, in the form that JSON gives."""
    if isinstance(value, ModelSchema):
        return value
    if hasattr(value, "model_json_schema"):
        of_model = ModelSchema(_json_schema(name, value.model_json_schema()))
        of_model.model = value
        return of_model
    try:
        schema = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from error
    return checks.mapping(name, schema)


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str | Mapping) or not (
        choices := checks.several(checks.text)(name, value)
    ):
        raise ValueError(f"{name} must be a list of one or more strings, not {value!r:.60}")
    return choices


_finite = checks.real("a finite number", math.isfinite)
_share = checks.real("from 0 to 1", lambda x: 0 <= x <= 1)


@checks.documented
@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of one request: how to choose its tokens, and when to stop.

    With a `temperature`, every filter and penalty that is not given is neutral. Without one, those
    that are not given are the checkpoint's, from its `generation_config.json`. A checkpoint that
    does not sample is greedy, unless a filter that filters is given.
    """

    max_new_tokens: int | None = option(
        checks.integer(0),
        "The most tokens to generate. Unset, a request runs to its EOS or to max_model_len. 0 "
        "only scores the prompt.",
    )
    min_new_tokens: int | None = option(
        checks.integer(0),
        "The tokens to generate before any stop counts, unless a constraint is complete sooner.",
    )
    temperature: float | None = option(
        checks.real("finite and at least 0", lambda x: 0 <= x < math.inf),
        "Divides the logits before sampling. 0 is greedy.",
    )
    top_k: int | None = option(
        checks.integer(-1), "Keeps the k likeliest tokens. 0 and -1 are off."
    )
    top_p: float | None = option(
        _share,
        "Keeps the fewest likeliest tokens whose probability adds up to this, and at least one.",
    )
    min_p: float | None = option(
        _share,
        "Drops tokens whose probability is below this share of the likeliest one's.",
    )
    repetition_penalty: float | None = option(
        checks.real("finite and above 0", lambda x: 0 < x < math.inf),
        "Divides the positive logits of tokens in the prompt or the output, and multiplies the "
        "negative ones. 1 is off.",
    )
    presence_penalty: float | None = option(
        _finite, "Is subtracted from the logit of each token that is in the output."
    )
    frequency_penalty: float | None = option(
        _finite, "Is subtracted from a token's logit for each time that it is in the output."
    )
    logit_bias: Mapping[int, float] | None = option(
        _logit_bias, "Numbers to add to logits, by token id. Minus infinity bans a token."
    )
    n: int = option(
        checks.integer(1, MAX_SAMPLES), "The number of samples for each prompt.", default=1
    )
    seed: int | jax.Array | None = option(
        _seed, "Makes samples repeatable. Without one, each call differs."
    )
    stop: str | Sequence[str] = option(
        checks.several(_stop_string), "Strings that end the output.", default=()
    )
    stop_token_ids: Sequence[int] = option(
        checks.several(checks.integer(0)),
        "Tokens that end the output, besides the checkpoint's EOS ids.",
        default=(),
    )
    ignore_eos: bool = option(checks.flag, "Goes on past the checkpoint's EOS ids.", default=False)
    include_stop_in_text: bool = option(
        checks.flag, "Keeps the stop string or token in the text.", default=False
    )
    skip_special_tokens: bool = option(
        checks.flag, "Leaves special tokens out of the text.", default=True
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(
        checks.mapping, "Variables for the chat template, such as tools or enable_thinking."
    )
    logprobs: int | None = option(
        _logprobs, "Reports each sampled token's logprob, and those of this many likeliest tokens."
    )
    prompt_logprobs: int | None = option(
        _logprobs, "Reports each prompt token's logprob, and those of this many likeliest tokens."
    )
    json_schema: Mapping[str, Any] | str | type | None = option(
        _json_schema,
        "A JSON schema that the output has to follow. In Python, it may be a pydantic model.",
    )
    regex: str | None = option(checks.text, "A pattern that the whole output has to match.")
    choices: Sequence[str] | None = option(
        _choices, "The strings of which the output has to be one."
    )

    return_routed_experts: bool = option(
        checks.flag, "Reports the experts that each token was sent to.", default=False
    )
    processor_args: Mapping[str, float] | None = option(
        processor_args, "This request's values for some of the engine's processor_args."
    )
    model_args: Mapping[str, Any] | None = option(
        model_args, "This request's values for some of the engine's model_args."
    )
    adapter: str | None = option(
        checks.text, "The name of an adapter from add_adapter. Unset, it is the engine's own model."
    )

    def __new__(cls, **fields: Any) -> Self:
        checks.check_keywords(cls, fields, _OUR_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checks.check_fields(self)
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) must not exceed "
                f"max_new_tokens ({self.max_new_tokens})"
            )
        if (constraint := constraint_of(self)) and self.ignore_eos:
            raise ValueError(f"{constraint} ends its output with an EOS; leave ignore_eos off")


def constraint_of(params: SamplingParams) -> str | None:
    """The name of the field that constrains the output, if one does."""
    given = [name for name in CONSTRAINTS if getattr(params, name) is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} cannot be combined; keep one")
    return given[0] if given else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointDefaults:
    """What a checkpoint's generation config means for requests.

    Attributes:
        distribution, min_new_tokens: The defaults, which a request's `temperature` sets aside.
        unsupported: The names of further defaults, which cbjax cannot honour.
        suppress_tokens, stop_strings: These apply to every request.
        origin: The name of the file that all of them come from.
    """

    distribution: Mapping[str, Any] = dataclasses.field(default_factory={"temperature": 0.0}.copy)
    min_new_tokens: int = 0
    unsupported: tuple[str, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    origin: str = "generation_config.json"


def with_defaults(params: SamplingParams, defaults: CheckpointDefaults) -> SamplingParams:
    """Fills in what a request left unset, and adds what its checkpoint asks of every request."""
    fields: dict[str, Any] = NEUTRAL | {"min_new_tokens": 0}
    only_scores = params.max_new_tokens == 0
    if params.temperature is None:
        if defaults.unsupported and not only_scores:
            raise ValueError(
                f"the checkpoint's {defaults.origin} sets {' and '.join(defaults.unsupported)}, "
                "which cbjax does not support; give a temperature, which sets its defaults aside"
            )
        fields |= defaults.distribution
        limit = math.inf if params.max_new_tokens is None else params.max_new_tokens
        fields["min_new_tokens"] = min(defaults.min_new_tokens, limit)
        if _has_filter(params) and fields["temperature"] == 0:
            fields["temperature"] = 1.0
    fields |= {name: value for name in fields if (value := getattr(params, name)) is not None}

    if only_scores and params.prompt_logprobs is None:
        fields["prompt_logprobs"] = 0
    if defaults.suppress_tokens and not only_scores:
        bans = dict.fromkeys(defaults.suppress_tokens, -math.inf)
        fields["logit_bias"] = bans | dict(params.logit_bias or {})
    if defaults.stop_strings and not only_scores:
        fields["stop"] = tuple(dict.fromkeys([*params.stop, *defaults.stop_strings]))
    return dataclasses.replace(params, **fields)


def _has_filter(params: SamplingParams) -> bool:
    given = {name: getattr(params, name) for name in FILTERS}
    if params.top_k == -1:  # It is off, as 0 is.
        del given["top_k"]
    return any(value not in (None, NEUTRAL[name]) for name, value in given.items())


def sample_key(seed: int, prompt_index: int, sample_index: int) -> int:
    """The 64 bits from which one sample's random draws follow."""
    bits = hashlib.blake2b(b"%d %d %d" % (seed, prompt_index, sample_index), digest_size=8).digest()
    return int.from_bytes(bits, "little", signed=True)


def with_integer_keys(logit_bias: Mapping[str, float]) -> dict[int, float]:
    """JSON has only strings for keys."""
    try:
        return {int(token): bias for token, bias in logit_bias.items()}
    except ValueError:
        raise ValueError("each key of logit_bias must be a token id") from None


# Other libraries' names for sampling fields, and ours.
FOREIGN_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_length": "max_new_tokens, which does not count the prompt",
    "min_tokens": "min_new_tokens",
    "do_sample": "temperature=0 for greedy decoding, or a temperature above 0 to sample",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "eos_token_id": "stop_token_ids",
    "include_stop_str_in_output": "include_stop_in_text",
    "top_logprobs": "logprobs=k",
    "output_scores": "logprobs=k",
    "response_format": "json_schema",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "structured_outputs": "json_schema, regex or choices",
    "tools": "chat_template_kwargs={'tools': ...}",
    "enable_thinking": "chat_template_kwargs={'enable_thinking': ...}",
}
_OUR_NAMES = FOREIGN_NAMES | {"sampling_params": "sampling"}
_OUR_NAMES |= {
    field.name: f"Engine(model, {field.name}=...), or config=EngineConfig({field.name}=...)"
    for field in dataclasses.fields(EngineConfig)
}
