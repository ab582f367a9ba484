"""What the bodies of all routes are made of, and the errors for those that are wrong."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, Field, StrictInt
from pydantic_core import PydanticCustomError

from cbjax.sampling import CONSTRAINTS, MAX_TOP_LOGPROBS, SamplingParams, with_integer_keys
from cbjax.server.errors import ApiError, bad
from cbjax.utils import checks

Json = dict[str, Any]
T = TypeVar("T")
# Without `fail_fast`, a long list of bad items would be answered with an error for each.
ListOf = Annotated[list[T], Field(fail_fast=True)]
Ranks = Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Limit = Annotated[StrictInt, Field(ge=1)]

ANY_OBJECT = {"type": "object"}
MAX_N = 1024
MAX_SALT = 1024  # The prefix cache keeps a salt for as long as its pages.
MAX_STOPS = 1024  # Both their number, and each one's characters.

UNUSED_FIELDS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("request_id", "client_metadata"),
)
# vLLM's own fields, which its clients often send at these values.
VLLM_DEFAULTS = {
    "use_beam_search": False,
    "length_penalty": 1.0,
    "priority": 0,
    "include_reasoning": True,
    "spaces_between_special_tokens": True,
    "bad_words": [],
    "routed_experts_prompt_start": 0,
    "return_token_offsets": False,
    "enable_response_messages": False,
    "mm_payload": "tensors",
}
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
                raise unsupported(name)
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
            raise unsupported("json_schema")
        if not self.json_schema and self.type == "json_schema":
            raise required("json_schema")
        return self

    @property
    def constraint(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.schema_
        return ANY_OBJECT if self.type == "json_object" else None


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


class StructuredOutputs(Object):
    """vLLM's field for a constraint."""

    json_schema: Any = Field(None, alias="json")
    regex: Any = None
    choices: Any = Field(None, alias="choice")
    json_object: bool = False

    @property
    def constraints(self) -> list[tuple[str, Any]]:
        given = [(name, getattr(self, name)) for name in CONSTRAINTS]
        return [*given, ("json_schema", ANY_OBJECT if self.json_object else None)]


class ModelBody(Object):
    """The body of a request to any route."""

    model: str | None = None

    @classmethod
    def parse(cls, content: Any) -> Self:
        """Raises `ApiError` for the first field that is wrong."""
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            raise _as_api_error(error.errors()[0]) from error


class EngineBody(ModelBody):
    """The fields of the routes that run the model."""

    cache_salt: Annotated[str, Field(max_length=MAX_SALT)] | None = None


class Body(EngineBody, SamplingFields):
    """The fields of the routes that sample."""

    ignored: ClassVar[tuple[str, ...] | None] = UNUSED_FIELDS

    stream: bool = False
    stream_options: StreamOptions | None = None
    structured_outputs: StructuredOutputs | None = None

    @property
    def sampling(self) -> Json:
        """Its fields of `SamplingParams`."""
        fields = {ours: getattr(self, theirs) for theirs, ours in SAMPLING_NAMES.items()}
        others = [("json_schema", self.response_schema)]
        others += self.structured_outputs.constraints if self.structured_outputs else []
        for name, value in others:
            if value is not None:
                if fields[name] is not None:
                    raise bad(name, f"the request has two constraints of the kind {name}; keep one")
                fields[name] = value
        return fields

    @property
    def response_schema(self) -> Json | None:
        """The schema that OpenAI's own field for one has."""
        raise NotImplementedError


class ChoicesBody(Body):
    """The fields of the routes that answer with a list of choices."""

    n: Annotated[StrictInt, Field(ge=1, le=MAX_N)] = 1
    response_format: ResponseFormat | None = None
    prompt_logprobs: Ranks | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def response_schema(self) -> Json | None:
        return self.response_format.constraint if self.response_format else None


def unsupported(name: str, why: str = "is not supported; leave it out") -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{why}", {"field": name, "why": why})


def required(name: str) -> PydanticCustomError:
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
        case "string_too_long":
            message = f"{subject} may have at most {context['max_length']:,} characters"
        case _:
            demand = error["msg"].replace("Input should", "must").replace("a valid list", "a list")
            message = f"{subject} {demand}, not {error['input']!r:.60}"
    return ApiError(400, message, param=param or None)
