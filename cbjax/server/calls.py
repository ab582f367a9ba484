"""What both routes share: the way from a body to requests, and from deltas to an answer."""

import abc
import dataclasses
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Protocol, Self

from cbjax.engine.input_processor import InputProcessor, eos_ids
from cbjax.engine.output_processor import MODEL_ERRORS
from cbjax.outputs import Delta
from cbjax.request import Request
from cbjax.sampling import CONSTRAINTS
from cbjax.server.encoding import LazyList
from cbjax.server.errors import ApiError, bad
from cbjax.server.protocol import Body, Json
from cbjax.server.tokens import TokenNames
from cbjax.text.prompts import Prompt, TooLongError
from cbjax.text.replies.markup import Markup
from cbjax.text.tokenizer import Tokenizer

MAX_TOP_LOGPROBS_HELD = 2**25  # For one request. Each takes about 80 bytes.


@dataclasses.dataclass(frozen=True)
class Served:
    """The model that is served, with what the routes need to know of it."""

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
    """Turns one sample's deltas into its choice of the answer."""

    def __call__(self, delta: Delta, /) -> Json:
        """The fields that are particular to a route. A whole answer comes as one delta."""


class Call(abc.ABC):
    """One HTTP request to a route: its prompts, its sampling fields, and its answer's form."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    prompts: list[Prompt]

    def __init__(self, body: Body, served: Served) -> None:
        served.check_name(served.name if body.model is None else body.model)
        self.served = served
        self.n = body.n
        self.streams = body.stream
        self.with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.with_ids = body.return_token_ids
        self.sampling = body.sampling
        if (schema := body.response_format and body.response_format.constraint) is not None:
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
