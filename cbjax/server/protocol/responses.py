"""The body of a request to `/v1/responses`, and the chat that it stands for."""

import functools
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from cbjax.server.protocol.chat import (
    MAX_MESSAGES,
    ConversationFields,
    Effort,
    Function,
    PastArguments,
)
from cbjax.server.protocol.common import (
    ANY_OBJECT,
    UNUSED_FIELDS,
    VLLM_DEFAULTS,
    Body,
    Json,
    Limit,
    ListOf,
    NamedSchema,
    Object,
    required,
    unsupported,
)
from cbjax.text.arrangements import PART_SEPARATOR
from cbjax.text.image_files import data_url_bytes
from cbjax.utils import checks

NO_STATE = "needs stored state, which this server has none of; send the whole conversation as input"
STATEFUL_FIELDS = (
    "previous_response_id",
    "conversation",
    "prompt",
    "background",
    "context_management",
)


class TextPart(Object):
    """One part of an item's content."""

    ignored = None

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: Annotated[str, Field(validation_alias=pydantic.AliasChoices("text", "refusal"))]


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Text = Annotated[ListOf[TextPart], BeforeValidator(_as_parts)]


class ImagePart(Object):
    """An image in an item's content. Its `detail` changes nothing."""

    ignored = None
    neutral: ClassVar = {"file_id": None}

    image_url: str

    @pydantic.field_validator("image_url")
    @classmethod
    def _holds_its_image(cls, url: str) -> str:
        data_url_bytes(url)
        return url


def _part(value: Any) -> TextPart | ImagePart:
    is_image = isinstance(value, dict) and value.get("type") == "input_image"
    return (ImagePart if is_image else TextPart).model_validate(value)


Content = Annotated[ListOf[Annotated[Any, AfterValidator(_part)]], BeforeValidator(_as_parts)]


class ResponseItem(Object):
    """One item of the input. Its id and status say nothing to the model."""

    ignored = None

    def add_to(self, messages: list[Json]) -> None:
        """Adds what it says to a chat, in which all of a turn's items make one message."""
        raise NotImplementedError


class MessageItem(ResponseItem):
    """A message of any role."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, messages: list[Json]) -> None:
        if self.role == "assistant":
            _turn(messages, without="content")["content"] = _for_chat(self.content)
        else:
            messages.append({"role": self.role, "content": _for_chat(self.content)})


class ReasoningItem(ResponseItem):
    """The model's earlier reasoning. Some clients keep it only as a summary."""

    content: Text = Field([])
    summary: Text = Field([])

    def add_to(self, messages: list[Json]) -> None:
        if text := _joined(self.content or self.summary):
            turn = _turn(messages, without="content")
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text


class CallItem(ResponseItem):
    """A call that the model made."""

    call_id: str
    name: str
    namespace: str | None = None
    arguments: PastArguments = Field({})

    def add_to(self, messages: list[Json]) -> None:
        function = {"name": self.name, "arguments": self.arguments}
        call = {"id": self.call_id, "type": "function", "function": function}
        _turn(messages).setdefault("tool_calls", []).append(call)


class CallOutputItem(ResponseItem):
    """What a call returned."""

    call_id: str
    output: Content

    def add_to(self, messages: list[Json]) -> None:
        content = _for_chat(self.output)
        messages.append({"role": "tool", "tool_call_id": self.call_id, "content": content})


ITEMS: dict[str, type[ResponseItem]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "function_call_output": CallOutputItem,
}


def _joined(parts: list[TextPart]) -> str:
    return PART_SEPARATOR.join(part.text for part in parts)


def _for_chat(parts: list[TextPart | ImagePart]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, TextPart)]
    if len(texts) == len(parts):
        return _joined(texts)
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else {"type": "image_url", "image_url": {"url": part.image_url}}
        for part in parts
    ]


def _turn(messages: list[Json], without: str = "") -> Json:
    """The assistant's message under way, or a new one if that has this field already."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(without):
        messages.append({"role": "assistant"})
    return messages[-1]


def _item(value: Any) -> ResponseItem:
    given = value if isinstance(value, dict) else {}
    kind = given.get("type") or ("item_reference" if given.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise unsupported("type", f"is {kind!r}, which {NO_STATE}")
    if not isinstance(kind, str) or kind not in ITEMS:
        raise unsupported("type", f"is {kind!r:.60}; the items here are {', '.join(ITEMS)}")
    return ITEMS[kind].model_validate(value)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class FunctionTool(Function):
    """A tool on offer, or one that `tool_choice` names."""

    neutral: ClassVar = {"defer_loading": False}

    type: Literal["function"]
    namespace: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _is_the_clients_own(cls, value: Any) -> Any:
        if isinstance(value, dict) and (kind := value.get("type")) not in (None, "function"):
            raise unsupported(
                "type", f"is {kind!r:.60}; this server hosts no tools, and takes only functions"
            )
        return value


class Namespace(Object):
    """A tool that groups functions."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: ListOf[FunctionTool]

    def functions(self) -> list[FunctionTool]:
        """Returns its tools, each with the group's description, as templates know no groups."""
        functions = []
        for tool in self.tools:
            description = "\n".join(filter(None, [self.description, tool.description]))
            changes = {"namespace": self.name, "description": description}
            functions.append(tool.model_copy(update=changes))
        return functions


def _functions(value: Any) -> list[FunctionTool]:
    if isinstance(value, dict) and value.get("type") == "namespace":
        return Namespace.model_validate(value).functions()
    return [FunctionTool.model_validate(value)]


class AllowedFunctions(Object):
    """A `tool_choice` that lists tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ListOf[FunctionTool]


def _tool_choice(value: Any) -> str | AllowedFunctions | FunctionTool:
    if isinstance(value, str):
        return checks.one_of("auto", "none", "required")("tool_choice", value)
    is_list = isinstance(value, dict) and value.get("type") == "allowed_tools"
    return (AllowedFunctions if is_list else FunctionTool).model_validate(value)


class TextFormat(NamedSchema):
    """The `format` of a body's `text`."""

    type: Literal["text", "json_object", "json_schema"]

    @pydantic.model_validator(mode="after")
    def _has_a_schema_if_its_type_does(self) -> Self:
        if ("schema_" in self.model_fields_set) != (self.type == "json_schema"):
            raise required("schema") if self.type == "json_schema" else unsupported("schema")
        return self


class TextOptions(Object):
    """A body's `text`."""

    neutral: ClassVar = {"verbosity": "medium"}

    format: TextFormat | None = None


class ReasoningOptions(Object):
    """A body's `reasoning`. The reasoning is always given in full, so it needs no summary."""

    ignored = "summary", "generate_summary"
    neutral: ClassVar = {"context": "auto", "mode": "standard"}

    effort: Effort | None = None


class ResponsesBody(Body, ConversationFields):
    """The body of a request to `/v1/responses`."""

    ignored = (*UNUSED_FIELDS, "max_tool_calls")  # That limits only hosted tools.
    neutral: ClassVar = VLLM_DEFAULTS | {
        "background": False,
        "truncation": "disabled",
        "top_logprobs": 0,
    }

    input: Annotated[
        ListOf[Annotated[Any, AfterValidator(_item)]],
        Field(max_length=MAX_MESSAGES - 1),
        BeforeValidator(_as_items),
    ]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: ListOf[Annotated[Any, AfterValidator(_functions)]] = Field([])
    tool_choice: Annotated[Any, AfterValidator(_tool_choice)] = "auto"
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    # Clients ask for this one so as to send the reasoning back, which they can do with its text.
    include: ListOf[Literal["reasoning.encrypted_content"]] = Field([])

    @pydantic.model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, value: Any) -> Any:
        for name in STATEFUL_FIELDS if isinstance(value, dict) else ():
            if value.get(name):
                raise unsupported(name, NO_STATE)
        return value

    @property
    def response_schema(self) -> Json | None:
        form = self.text and self.text.format
        if not form or form.type == "text":
            return None
        return form.schema_ if form.type == "json_schema" else ANY_OBJECT

    @functools.cached_property
    def functions(self) -> dict[str, FunctionTool]:
        """The functions on offer, in a namespace or not, by the names that the model sees."""
        return {self._shown_name(tool): tool for group in self.tools for tool in group}

    def as_chat(self) -> Json:
        """The body of the chat request that has the same prompt and the same tools."""
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, CallItem):
                item = item.model_copy(update={"name": self._shown_name(item)})
            item.add_to(messages)
        choice = self.tool_choice
        if isinstance(choice, FunctionTool):
            choice = self._for_chat(choice)
        elif isinstance(choice, AllowedFunctions):
            allowed = {"mode": choice.mode, "tools": list(map(self._for_chat, choice.tools))}
            choice = {"type": choice.type, "allowed_tools": allowed}
        return self.model_dump(include=set(ConversationFields.model_fields)) | {
            "messages": messages,
            "tools": [self._for_chat(tool) for group in self.tools for tool in group],
            "tool_choice": choice,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }

    def _for_chat(self, tool: FunctionTool) -> Json:
        fields = tool.model_dump(include=set(Function.model_fields), exclude_unset=True)
        return {"type": "function", "function": fields | {"name": self._shown_name(tool)}}

    def _shown_name(self, function: FunctionTool | CallItem) -> str:
        """Puts a function's namespace ahead of its name, if another function has that name."""
        if function.namespace and self._uses_of_names[function.name] > 1:
            return f"{function.namespace}__{function.name}"
        return function.name

    @functools.cached_property
    def _uses_of_names(self) -> Counter[str]:
        return Counter(tool.name for group in self.tools for tool in group)
