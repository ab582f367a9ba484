"""The bodies of requests, as pydantic models. A field that none of them declares is refused."""

import functools
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictInt
from pydantic_core import PydanticCustomError

from cbjax.sampling import MAX_TOP_LOGPROBS, SamplingParams, with_integer_keys
from cbjax.server.errors import ApiError
from cbjax.text.prompts import Prompt, split_prompts
from cbjax.utils import checks

Json = dict[str, Any]
T = TypeVar("T")
# Without `fail_fast`, a long list of bad items would be answered with an error for each.
ListOf = Annotated[list[T], Field(fail_fast=True)]
Ranks = Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Limit = Annotated[StrictInt, Field(ge=1)]

MAX_N = 1024
MAX_STOPS = 1024  # Both their number, and each one's characters.
MAX_MESSAGES = 4096  # Some templates take a time that grows with the square of their number.
DEFAULT_MAX_TOKENS = 16  # OpenAI's, for completions.

# Fields that mean what they do in `SamplingParams`, and their names there.
SAMPLING_NAMES = {
    name: name
    for name in (
        *("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "top_k"),
        *("min_p", "repetition_penalty", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
        *("json_schema", "regex", "choices", "stop", "logit_bias"),
    )
} | {"min_tokens": "min_new_tokens", "include_stop_str_in_output": "include_stop_in_text"}


class Object(pydantic.BaseModel, extra="allow"):
    """A JSON object of a request, in which a null counts as absent.

    Attributes:
        ignored: Further fields that change no result. None stands for all.
        neutral: Further fields that are accepted at these values alone.
    """

    ignored: ClassVar[tuple[str, ...] | None] = ()
    neutral: ClassVar[Mapping[str, Any]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError(f"must be an object, not {value!r:.60}")
        return {name: item for name, item in value.items() if item is not None}

    @pydantic.model_validator(mode="after")
    def _refuse_other_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            is_ignored = self.ignored is None or name in self.ignored
            if value != self.neutral[name] if name in self.neutral else not is_ignored:
                raise _unsupported(name)
        return self


class StreamOptions(Object):
    """A body's `stream_options`."""

    ignored = ("include_obfuscation",)
    neutral: ClassVar = {"continuous_usage_stats": False}

    include_usage: bool = False


class NamedSchema(Object):
    """The `json_schema` of a response format."""

    ignored = "name", "description", "strict"

    schema_: Json = Field({}, alias="schema")


class ResponseFormat(Object):
    """A body's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @pydantic.model_validator(mode="after")
    def _has_a_schema_if_its_type_does(self) -> Self:
        if self.json_schema and self.type != "json_schema":
            raise _unsupported("json_schema")
        if not self.json_schema and self.type == "json_schema":
            raise _required("json_schema")
        return self

    @property
    def constraint(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


def _check_sampling_field(name: str, value: Any) -> Any:
    if name == "logit_bias":
        value = with_integer_keys(checks.mapping(name, value))
    value = checks.check_of(SamplingParams, SAMPLING_NAMES[name])(name, value)
    if name == "stop" and max([len(value), *map(len, value)]) > MAX_STOPS:
        raise ValueError(f"stop may have {MAX_STOPS} strings of up to {MAX_STOPS} characters")
    return value


_sampling_fields: dict[str, Any] = {
    name: (Annotated[Any, AfterValidator(functools.partial(_check_sampling_field, name))], None)
    for name in SAMPLING_NAMES
}
SamplingFields: Any = pydantic.create_model("SamplingFields", __base__=Object, **_sampling_fields)


class Body(SamplingFields):
    """The fields that both routes have."""

    ignored = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )

    model: str | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None

    @classmethod
    def parse(cls, content: Any) -> Self:
        """Raises `ApiError` for the first field that is wrong."""
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            raise _as_api_error(error.errors()[0]) from error

    @property
    def sampling(self) -> Json:
        """Its fields of `SamplingParams`."""
        return {ours: getattr(self, theirs) for theirs, ours in SAMPLING_NAMES.items()} | {
            "n": self.n
        }


def _prompts(value: Any) -> list[Prompt]:
    prompts = split_prompts(value)
    for prompt in prompts or [None]:
        is_ids = isinstance(prompt, list) and not any(isinstance(x, dict) for x in prompt[:1])
        if not is_ids and not isinstance(prompt, str):
            raise ValueError("must be a string, token ids, or a list of either")
    return prompts


class CompletionBody(Body):
    """The body of a request to `/v1/completions`."""

    neutral: ClassVar = {"suffix": ""}

    prompt: Annotated[Any, AfterValidator(_prompts)]
    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = None
    logprobs: Ranks | None = None
    echo: bool = False
    best_of: StrictInt | None = None

    @classmethod
    def parse(cls, content: Any) -> Self:
        """Here alone a null differs from no value: for `max_tokens`, it means no limit."""
        defaults = {"max_tokens": DEFAULT_MAX_TOKENS}
        return super().parse(defaults | content if isinstance(content, dict) else content)

    @pydantic.model_validator(mode="after")
    def _keeps_all_its_samples(self) -> Self:
        if self.best_of not in (None, self.n):
            raise _unsupported("best_of")
        return self


class ContentPart(Object):
    """One part of a message's content."""

    ignored = None

    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if getattr(self, self.type) is None:
            raise _required(self.type)
        return self


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parsed_arguments(arguments: Any) -> Any:
    """OpenAI has them as text, and templates as a dict."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"must be a JSON object: {error}") from error


class CalledFunction(Object):
    """The function of a past call, and its arguments."""

    ignored = None

    name: str
    arguments: Annotated[Json, BeforeValidator(_parsed_arguments)] = {}


class PastCall(Object):
    """A call in an assistant's message."""

    ignored = None

    function: CalledFunction


class ChatMessage(Object):
    """One message of a chat. Fields that OpenAI does not have go to the template as they are."""

    ignored = None
    neutral: ClassVar = {"audio": None, "function_call": None}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[ListOf[ContentPart], BeforeValidator(_as_parts)] | None = None
    tool_calls: ListOf[PastCall] = Field([])

    @pydantic.model_validator(mode="after")
    def _has_content_unless_it_is_the_models(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise _required("content")
        return self


class Function(Object):
    """The function of a tool."""

    ignored = None

    name: str
    parameters: Json | None = None


class Tool(Object):
    """A tool on offer, or the one that `tool_choice` names."""

    ignored = None

    type: Literal["function"]
    function: Function


def _tool_choice(value: Any) -> str | Tool:
    if isinstance(value, str):
        return checks.one_of("auto", "none", "required")("tool_choice", value)
    return Tool.model_validate(value)


class ChatBody(Body):
    """The body of a request to `/v1/chat/completions`."""

    neutral: ClassVar = {"modalities": ["text"], "verbosity": "medium"}

    messages: Annotated[ListOf[ChatMessage], Field(max_length=MAX_MESSAGES)]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Ranks = 0
    tools: ListOf[Tool] = Field([])
    tool_choice: Annotated[Any, AfterValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field({})
    reasoning_effort: str | None = None


def _unsupported(name: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "is not supported; leave it out", {"field": name})


def _required(name: str) -> PydanticCustomError:
    return PydanticCustomError("missing", "is required", {"field": name})


def _as_api_error(error: Mapping[str, Any]) -> ApiError:
    context = error.get("ctx", {})
    path = [*error["loc"], *([context["field"]] if "field" in context else [])]
    param = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in path).removeprefix(".")
    subject = param or "the body"
    match error["type"]:
        case "missing":
            message = f"{subject} is required"
        case "unsupported":
            message = f"{subject} {error['msg']}"
            return ApiError(400, message, param=param, code="unsupported_parameter")
        case "value_error":  # The checks that `SamplingParams` shares name their field themselves.
            cause = str(context["error"])
            message = f"{subject} {cause}" if cause.startswith("must") else cause
        case "too_long":
            message = f"{subject} may have at most {context['max_length']:,} items"
        case _:
            demand = error["msg"].replace("Input should", "must").replace("a valid list", "a list")
            message = f"{subject} {demand}, not {error['input']!r:.60}"
    return ApiError(400, message, param=param or None)
