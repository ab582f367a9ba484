"""The body of a request to `/v1/chat/completions`."""

import contextlib
import json
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from cbjax.server.protocol.common import (
    VLLM_DEFAULTS,
    ChoicesBody,
    Json,
    Limit,
    ListOf,
    Object,
    Ranks,
    required,
)
from cbjax.text.image_files import data_url_bytes
from cbjax.utils import checks

MAX_MESSAGES = 4096  # Some templates take a time that grows with the square of their number.

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ImageUrl(Object):
    """An image in a message. Its `detail` changes nothing."""

    ignored = None

    # It becomes bytes, so no URL is ever fetched and no path opened.
    url: Annotated[str, AfterValidator(data_url_bytes)]


class ContentPart(Object):
    """One part of a message's content."""

    ignored = None

    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if getattr(self, self.type) is None:
            raise required(self.type)
        return self

    @property
    def value(self) -> str | bytes:
        """Its text, or its image's file."""
        value = getattr(self, self.type)
        return value.url if isinstance(value, ImageUrl) else value


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parsed_arguments(arguments: Any) -> Any:
    """Reads OpenAI's text as the dict that templates take.

    A model's broken call stays in the history of every later turn, so it is shown, not refused.
    """
    if not isinstance(arguments, str):
        return arguments
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments.strip() or "{}"), dict):
            return parsed
    return {"invalid_json": arguments}


PastArguments = Annotated[Json, BeforeValidator(_parsed_arguments)]


class CalledFunction(Object):
    """The function of a past call, and its arguments."""

    ignored = None

    name: str
    arguments: PastArguments = Field({})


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
    refusal: str | None = None
    tool_calls: ListOf[PastCall] = Field([])

    @pydantic.model_validator(mode="after")
    def _has_content_unless_it_is_the_models(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise required("content")
        return self


class Function(Object):
    """The function of a tool."""

    ignored = None

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: StrictBool = False


class ChatTool(Object):
    """A tool on offer, or the one that `tool_choice` names."""

    ignored = None

    type: Literal["function"]
    function: Function


class AllowedTools(Object):
    """Those of the tools on offer that the model may call, and whether it has to."""

    mode: Literal["auto", "required"]
    tools: ListOf[ChatTool]


class NamedFunction(AllowedTools):
    """A `tool_choice` that names a function, which is called exactly once."""


class AllowedToolsChoice(Object):
    """A `tool_choice` that lists tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _tool_choice(value: Any) -> str | AllowedTools:
    if isinstance(value, str):
        return checks.one_of("auto", "none", "required")("tool_choice", value)
    if isinstance(value, dict) and value.get("type") == "allowed_tools":
        return AllowedToolsChoice.model_validate(value).allowed_tools
    return NamedFunction.model_construct(mode="required", tools=[ChatTool.model_validate(value)])


class ConversationFields(Object):
    """The fields that shape a chat's prompt and its calls, which `/v1/responses` has too."""

    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field({})
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class ChatBody(ChoicesBody, ConversationFields):
    """The body of a request to `/v1/chat/completions`."""

    neutral: ClassVar = VLLM_DEFAULTS | {
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
    }

    messages: Annotated[ListOf[ChatMessage], Field(max_length=MAX_MESSAGES)]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Ranks = 0
    tools: ListOf[ChatTool] = Field([])
    tool_choice: Annotated[Any, AfterValidator(_tool_choice)] = "auto"
    reasoning_effort: Effort | None = None
