"""What both routes share: the fields of a call, and the way from deltas to its answer."""

import abc
import dataclasses
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, Self

from cbjax.engine.input_processor import InputProcessor, eos_ids
from cbjax.outputs import Delta
from cbjax.request import MODEL_ERRORS, Request
from cbjax.sampling import CONSTRAINTS, FIELD_CHECKS, with_integer_keys
from cbjax.server.encoding import LazyList
from cbjax.server.errors import ApiError, bad
from cbjax.server.fields import REQUIRED, Fields, Json
from cbjax.server.markup import Markup
from cbjax.server.tokens import TokenNames
from cbjax.text.prompts import Prompt, TooLongError
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils import checks

MAX_N = 1024
MAX_STOPS = 1024  # Both their number, and each one's characters.
MAX_TOP_LOGPROBS_HELD = 2**25  # For one request. Each takes about 80 bytes.

# These mean what they do in `SamplingParams`.
SAME_NAMES = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "top_k", "min_p"),
    *("repetition_penalty", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
    *("json_schema", "regex", "choices"),
)
OUR_NAMES = {name: name for name in SAME_NAMES} | {
    "min_tokens": "min_new_tokens",
    "include_stop_str_in_output": "include_stop_in_text",
}
HARMLESS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)


@dataclasses.dataclass(frozen=True)
class Served:
    """The model, as the routes need it."""

    name: str
    inputs: InputProcessor
    tokenizer: Tokenizer
    token_names: TokenNames
    markup: Markup

    @classmethod
    def of(cls, name: str, inputs: InputProcessor) -> Self:
        tokenizer, checkpoint = inputs.tokenizer, inputs.checkpoint
        assert tokenizer
        if checkpoint.sampling_defaults.get("temperature") == 0:  # OpenAI's API samples by default.
            defaults = {**checkpoint.sampling_defaults, "temperature": 1.0}
            checkpoint = dataclasses.replace(checkpoint, sampling_defaults=defaults)
            inputs = dataclasses.replace(inputs, checkpoint=checkpoint)
        markup = Markup.of(tokenizer, eos_ids(checkpoint, tokenizer))
        names = TokenNames(tokenizer, checkpoint.config.vocab_size)
        return cls(name, inputs, tokenizer, names, markup)

    def check_name(self, wanted: str) -> None:
        if wanted != self.name:
            message = f"the model {wanted!r:.200} is not served here; {self.name!r} is"
            raise ApiError(404, message, param="model", code="model_not_found")


class Choice(Protocol):
    def __call__(self, delta: Delta, /) -> Json:
        """The fields that are particular to a route. A whole answer comes as one delta."""


class Call(abc.ABC):
    """One request to a route. A subclass takes its own fields, and refuses what is left."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    prompts: list[Prompt]

    def __init__(self, fields: Fields, served: Served) -> None:
        self.served = served
        served.check_name(fields.take("model", checks.text, served.name))
        self.streams = fields.take("stream", checks.flag, False)
        self.with_usage = fields.take("stream_options", _includes_usage, False)
        self.with_ids = fields.take("return_token_ids", checks.flag, False)
        self.n = fields.take("n", checks.integer(1, MAX_N), 1)
        self.sampling: Json = {
            ours: fields.take(theirs, FIELD_CHECKS[ours]) for theirs, ours in OUR_NAMES.items()
        }
        self.sampling |= {
            "n": self.n,
            "stop": fields.take("stop", _stops),
            "logit_bias": fields.take("logit_bias", _logit_bias),
        }
        if (schema := fields.take("response_format", _response_schema)) is not None:
            if self.sampling["json_schema"] is not None:
                raise bad("json_schema", "give response_format or json_schema, and not both")
            self.sampling["json_schema"] = schema
        self.requests: list[Request] = []
        self._choices: dict[int, Choice] = {}
        self._output_tokens = 0
        self._header = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": served.name,
        }

    @property
    def samples(self) -> int:
        return len(self.prompts) * self.n

    @property
    def needs_each_token(self) -> bool:
        return self.streams

    @property
    def is_constrained(self) -> bool:
        return any(self.sampling[name] is not None for name in CONSTRAINTS)

    def prepare(self) -> None:
        """Tokenizes, and compiles any constraint, which may take a while."""
        try:
            self.requests = self.served.inputs.requests(self.prompts, None, self.sampling)
        except ValueError as error:
            is_long = isinstance(error.__cause__, TooLongError)
            code = "context_length_exceeded" if is_long else None
            raise ApiError(400, str(error), code=code) from error
        if (held := sum(map(_top_logprobs_held, self.requests))) > MAX_TOP_LOGPROBS_HELD:
            raise bad(
                "logprobs",
                f"this request could have {held:,} top logprobs, and the limit is "
                f"{MAX_TOP_LOGPROBS_HELD:,}; split it, or lower max_tokens",
            )

    def whole(self, results: list[tuple[Request, Delta]]) -> Json:
        """The answer, which makes each choice as it is encoded, and takes it out of `results`."""
        results.sort(key=lambda result: self._index(*result), reverse=True)
        for request, delta in reversed(results):
            self._take_in(request, delta)

        def choices() -> Iterator[Json]:
            while results:
                yield self._choice_for(*results.pop())

        return self._object(self.whole_object, choices()) | {"usage": self._usage()}

    def chunk(self, request: Request, delta: Delta) -> Json:
        self._take_in(request, delta)
        chunk = self._object(self.chunk_object, [self._choice_for(request, delta)])
        return chunk | {"usage": None} if self.with_usage else chunk

    def usage_chunk(self) -> Json:
        return self._object(self.chunk_object, []) | {"usage": self._usage()}

    @abc.abstractmethod
    def _new_choice(self, request: Request) -> Choice: ...

    def _object(self, kind: str, choices: Iterable[Json]) -> Json:
        return self._header | {"object": kind, "choices": LazyList(choices)}

    def _index(self, request: Request, delta: Delta) -> int:
        return request.prompt_index * self.n + delta.sample_index

    def _take_in(self, request: Request, delta: Delta) -> None:
        """Counts a finished sample's tokens, or raises its error."""
        if done := delta.completion:
            if done.error:
                status = 500 if done.error in MODEL_ERRORS else 400
                raise ApiError(status, f"choice {self._index(request, delta)}: {done.error}")
            self._output_tokens += len(done.token_ids)

    def _choice_for(self, request: Request, delta: Delta) -> Json:
        done, index = delta.completion, self._index(request, delta)
        if done and not self.needs_each_token:
            so_far = ("token_ids", "text", "logprobs", "top_logprobs")
            delta = dataclasses.replace(delta, **{name: getattr(done, name) for name in so_far})
        choice: Json = {"index": index, "finish_reason": done and done.finish_reason}
        if self.with_ids:
            choice["token_ids"] = delta.token_ids
        if index not in self._choices:
            self._choices[index] = self._new_choice(request)
            if self.with_ids:
                choice["prompt_token_ids"] = request.prompt_ids
        fields_of = self._choices.pop(index) if done else self._choices[index]
        return choice | fields_of(delta)

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt_ids) for request in self.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt_tokens + self._output_tokens,
        }


def _top_logprobs_held(request: Request) -> int:
    """At most. A prompt's are held once for all its samples."""
    params, prompt = request.params, len(request.prompt_ids)
    outputs = params.n * (request.max_length - prompt)
    return prompt * (params.prompt_logprobs or 0) + outputs * (params.logprobs or 0)


def _includes_usage(name: str, value: Any) -> bool:
    options = Fields(name, value)
    includes_usage = options.take("include_usage", checks.flag, False)
    options.refuse_the_rest(["include_obfuscation"], {"continuous_usage_stats": False})
    return includes_usage


def _stops(name: str, value: Any) -> tuple[str, ...]:
    stops = FIELD_CHECKS["stop"](name, value)
    if max([len(stops), *map(len, stops)]) > MAX_STOPS:
        raise ValueError(f"{name} may have {MAX_STOPS} strings of up to {MAX_STOPS} characters")
    return stops


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    return FIELD_CHECKS["logit_bias"](name, with_integer_keys(checks.mapping(name, value)))


def _response_schema(name: str, value: Any) -> Json | None:
    fields = Fields(name, value)
    kind = fields.take("type", checks.one_of("text", "json_object", "json_schema"), REQUIRED)
    schema = {"type": "object"} if kind == "json_object" else None
    if kind == "json_schema":
        described = fields.take("json_schema", Fields, REQUIRED)
        schema = described.take("schema", checks.mapping, {})
        described.refuse_the_rest(["name", "description", "strict"])
    fields.refuse_the_rest()
    return schema
