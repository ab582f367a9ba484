"""What all routes share: the way from a body to requests, and from deltas to an answer."""

import abc
import dataclasses
import secrets
from typing import Self

from cbjax.engine.input_processor import InputProcessor
from cbjax.engine.output_processor import MODEL_ERRORS
from cbjax.engine.replies import Replies
from cbjax.outputs import Completion, Delta
from cbjax.request import Request
from cbjax.sampling import CONSTRAINTS
from cbjax.server.errors import ApiError, bad
from cbjax.server.protocol.common import Body, EngineBody, Json, ModelBody
from cbjax.server.tokens import TokenNames
from cbjax.text.prompts import TooLongError
from cbjax.text.tokenizer import Tokenizer

MAX_TOP_LOGPROBS_HELD = 2**25  # For one request. Each takes about 80 bytes.


@dataclasses.dataclass(frozen=True)
class Served:
    """The model that is served, with what the routes need to know of it."""

    name: str
    inputs: InputProcessor
    tokenizer: Tokenizer
    replies: Replies
    token_names: TokenNames

    @classmethod
    def of(cls, name: str, inputs: InputProcessor) -> Self:
        checkpoint = inputs.checkpoint
        tokenizer = inputs.tokenizer
        replies = inputs.replies
        assert tokenizer and replies
        distribution = checkpoint.defaults.distribution
        if distribution.get("temperature") == 0:  # OpenAI's API samples by default.
            distribution = {**distribution, "temperature": 1.0}
            defaults = dataclasses.replace(checkpoint.defaults, distribution=distribution)
            inputs = dataclasses.replace(inputs, checkpoint=checkpoint.changed(defaults=defaults))
        token_names = TokenNames(tokenizer, checkpoint.config.vocab_size)
        return cls(name, inputs, tokenizer, replies, token_names)

    @property
    def names(self) -> list[str]:
        """The names that a client may give as the model: its own, and then its adapters'."""
        return list(dict.fromkeys([self.name, *self.inputs.adapters.versions]))

    def adapter_for(self, wanted: str | None) -> str | None:
        """Returns the adapter that a request's `model` names, or None for the model itself."""
        if wanted is None or wanted == self.name:
            if clash := self.name_clash():  # A trainer may add an adapter at any time.
                raise ApiError(400, clash, param="model")
            return None
        self.check_name(wanted)
        return wanted

    def name_clash(self) -> str | None:
        """Returns what is wrong if an adapter has the model's name."""
        if self.name not in self.inputs.adapters.versions:
            return None
        return f"{self.name!r} names both the served model and an adapter; rename one of them"

    def check_name(self, wanted: str) -> None:
        if wanted not in self.names:
            names = " and ".join(map(repr, self.names))
            verb = "are" if len(self.names) > 1 else "is"
            message = f"the model {wanted!r:.200} is not served here; {names} {verb}"
            raise ApiError(404, message, param="model", code="model_not_found")


class Call(abc.ABC):
    """One HTTP request to a route: its requests to the engine, and its answer's form."""

    samples = 1

    def __init__(self, body: ModelBody, served: Served) -> None:
        self.adapter = served.adapter_for(body.model)
        self.model_name = self.adapter or served.name
        self.served = served
        self.requests: list[Request] = []
        self._cache_salt = body.cache_salt if isinstance(body, EngineBody) else None

    @property
    def needs_each_token(self) -> bool:
        return False

    @property
    def is_constrained(self) -> bool:
        return False

    def prepare(self) -> None:
        """Tokenizes, and compiles any constraint, which may take a while."""
        try:
            requests = self._new_requests()
        except ValueError as error:
            is_long = isinstance(error.__cause__, TooLongError)
            code = "context_length_exceeded" if is_long else None
            raise ApiError(400, str(error), code=code) from error
        self.requests = [dataclasses.replace(x, cache_salt=self._cache_salt) for x in requests]
        if (held := sum(map(_top_logprobs_held, self.requests))) > MAX_TOP_LOGPROBS_HELD:
            raise bad(
                "logprobs",
                f"this request could have {held:,} top logprobs, and the limit is "
                f"{MAX_TOP_LOGPROBS_HELD:,}; split it, or lower max_tokens",
            )

    @abc.abstractmethod
    def whole(self, results: list[tuple[Request, Delta]]) -> Json:
        """The answer that is not streamed, from one delta for each sample."""

    @abc.abstractmethod
    def _new_requests(self) -> list[Request]:
        """Raises `ValueError` for a bad prompt or option."""


class SamplingCall(Call):
    """A request to a route that samples, and so has sampling fields and may stream."""

    end_of_stream = ""

    def __init__(self, body: Body, served: Served) -> None:
        super().__init__(body, served)
        self.streams = body.stream
        self.sampling = body.sampling | {"adapter": self.adapter}

    @property
    def needs_each_token(self) -> bool:
        return self.streams

    @property
    def is_constrained(self) -> bool:
        return any(self.sampling[name] is not None for name in CONSTRAINTS)

    def first_events(self) -> list[Json]:
        return []

    @abc.abstractmethod
    def events(self, request: Request, delta: Delta) -> list[Json]:
        """What a stream sends for a delta. Raises `ApiError` if its sample has failed."""

    def last_events(self) -> list[Json]:
        return []

    @abc.abstractmethod
    def error_events(self, error: ApiError) -> list[Json]:
        """What a stream sends in place of its last events."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def check_succeeded(done: Completion, subject: str) -> None:
    if done.finish_reason == "cancelled":  # A client would take the part for a whole answer.
        raise ApiError(503, f"{subject}: the engine cancelled it; try again", code="cancelled")
    if done.error:
        raise ApiError(500 if done.error in MODEL_ERRORS else 400, f"{subject}: {done.error}")


def _top_logprobs_held(request: Request) -> int:
    """At most. A prompt's are held once for all its samples."""
    params, prompt = request.params, len(request.prompt_ids)
    outputs = params.n * (request.max_length - prompt)
    return prompt * (params.prompt_logprobs or 0) + outputs * (params.logprobs or 0)
