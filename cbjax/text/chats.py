"""Renders a chat through its template, and makes sure that the template drops no part of it.

A template that does not know a field or a role leaves it out without a word. To find out, the chat
is rendered a second time with a tag in each part, and every tag has to be in the result.
"""

import contextlib
import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cbjax.text.arrangements import (
    Arrangement,
    Chat,
    Message,
    arrangements_around_images,
    arrangements_for,
    function_of,
    with_function,
    with_references_replaced,
)
from cbjax.text.content_parts import for_template, has_images
from cbjax.text.tokenizer import Tokenizer

TemplateOptions = Mapping[str, Any]

# Random, so that no text of a user's can pass for one.
TAG = "tag" + secrets.token_hex(6)
TAGS = re.compile(rf"{TAG}x(\d+)x")
RESULT = {"role": "tool", "tool_call_id": "123456789", "content": "the result"}


class RenderedChat(NamedTuple):
    """The messages and options that a template took, and the text that it made of them."""

    messages: list[Message]
    options: TemplateOptions
    text: str


def render_chat(
    messages: Sequence[Message], tokenizer: Tokenizer, options: TemplateOptions
) -> RenderedChat:
    """Renders a chat. If the template refuses it, it is rearranged as far as it has to be."""
    messages = [for_template(index, message) for index, message in enumerate(messages)]
    for index, message in enumerate(messages):
        _check_message(index, message)
    if not isinstance(options.get("documents") or [], list | tuple):
        raise ValueError(f"documents must be a list, not {options['documents']!r:.60}")
    chat = Chat(list(messages), tool_schemas(options))
    try:
        return _render_whole(chat, tokenizer, options)
    except ValueError:
        if rendered := _rearranged(chat, tokenizer, options):
            return rendered
        raise


def _rearranged(chat: Chat, tokenizer: Tokenizer, options: TemplateOptions) -> RenderedChat | None:
    """Adds arrangements until the template takes the chat, and then drops the needless ones."""

    def render_with(steps: list[Arrangement]) -> RenderedChat | None:
        arranged = functools.reduce(lambda so_far, step: step(so_far), steps, chat)
        with contextlib.suppress(ValueError):
            return _render_whole(arranged, tokenizer, options)
        return None

    needed, last, rendered = [], chat, None
    for step in _arrangements(chat, tokenizer):
        if rendered is None and (arranged := step(last)) != last:
            needed.append(step)
            last, rendered = arranged, render_with(needed)
    for step in needed[:-1] if rendered else ():
        fewer = [other for other in needed if other is not step]
        if simpler := render_with(fewer):
            needed, rendered = fewer, simpler
    return rendered


def _arrangements(chat: Chat, tokenizer: Tokenizer) -> list[Arrangement]:
    """Lists those that leave a chat's images in their messages and in their order."""
    if not has_images(chat.messages):
        return arrangements_for(tokenizer.chat_template)
    instructions = [x for x in chat.messages if x["role"] in ("system", "developer")]
    return [] if has_images(instructions) else arrangements_around_images()


def _render_whole(chat: Chat, tokenizer: Tokenizer, options: TemplateOptions) -> RenderedChat:
    """Raises `ValueError` if the template refuses the chat, or drops a part of it."""
    if chat.tools:
        options = {**options, "tools": chat.tools}
    text = tokenizer.render_chat(chat.messages, options)
    # A template that prints a schema in a syntax of its own shows nothing for a reference.
    tools = chat.tools if "$defs" in text else list(map(with_references_replaced, chat.tools))
    if tools != chat.tools:
        options = {**options, "tools": tools}
        text = tokenizer.render_chat(chat.messages, options)
    _check_nothing_is_dropped(chat.messages, tokenizer, options)
    return RenderedChat(chat.messages, options, text)


def tool_schemas(options: TemplateOptions) -> list[Mapping[str, Any]]:
    """The tools on offer. transformers also takes a Python function for one."""
    from transformers.utils import get_json_schema

    tools = options.get("tools") or []
    if not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list, not {tools!r:.60}")
    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise ValueError("each of tools must be a JSON schema or a Python function")
    return schemas


def _check_message(index: int, message: Any) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"message {index} must be a dict with a 'role' and a 'content'")
    calls, content = message.get("tool_calls") or [], message.get("content")
    # Templates drop other content, or print it as Python would.
    if not isinstance(content, str | list) and not (calls and content is None):
        raise ValueError(f"the 'content' of message {index} must be a string or a list of parts")
    if not isinstance(calls, Sequence) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError(f"the 'tool_calls' of message {index} must be a list of dicts")


def _check_nothing_is_dropped(
    messages: Sequence[Message], tokenizer: Tokenizer, options: TemplateOptions
) -> None:
    parts: list[str] = []

    def tag(part: str) -> str:
        parts.append(part)
        return f"{TAG}x{len(parts) - 1}x"

    tagged_options = dict(options)
    if tools := tool_schemas(options):
        tagged_options["tools"] = [_renamed(tool, tag("tools")) for tool in tools]
    if documents := options.get("documents"):
        tagged_options["documents"] = [_with_tagged_text(x, tag("documents")) for x in documents]
    has_text_beside_calls = any(x.get("content") and x.get("tool_calls") for x in messages)
    # A template that shows it may still drop it from finished turns, as it does reasoning.
    is_reasoning = has_text_beside_calls and _text_beside_a_call(tokenizer)
    if is_reasoning and messages[-1]["role"] == "tool":
        # Gemma 4's puts it behind the results, and then ends the turn that should go on.
        text = _text_beside_a_call(tokenizer, RESULT)
        if text and RESULT["content"] not in text:
            raise ValueError("the model's chat template misplaces the text beside a call")
    tagged = []
    for index, message in enumerate(messages):
        own, calls = dict(message), message.get("tool_calls") or []
        if message.get("content") and not (calls and is_reasoning):
            text = tag(f"message {index}, whose role is {message['role']!r:.40}")
            ending = text if isinstance(own["content"], str) else [{"type": "text", "text": text}]
            own["content"] = own["content"] + ending
        if calls:
            where = f"the tool_calls of message {index}"
            own["tool_calls"] = [_renamed(call, tag(where)) for call in calls]
        if isinstance(older_call := message.get("function_call"), Mapping):
            own["function_call"] = _renamed(
                older_call, tag(f"the function_call of message {index}")
            )
        tagged.append(own)

    shown = set(map(int, TAGS.findall(tokenizer.render_chat(tagged, tagged_options))))
    for number, part in enumerate(parts):
        if number not in shown:
            raise ValueError(f"the model's chat template drops {part}")


def _text_beside_a_call(tokenizer: Tokenizer, *later: Message) -> str:
    """What the template writes from such a text on. It is empty if the text is not shown."""
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
    answer = {"role": "assistant", "content": TAG, "tool_calls": [call]}
    try:
        text = tokenizer.render_chat([{"role": "user", "content": "?"}, answer, *later], {})
    except ValueError:
        return ""
    return "".join(text.partition(TAG)[1:])


def _renamed(item: Mapping[str, Any], tag: str) -> dict[str, Any]:
    """A tool or a call with a tag in its name."""
    return with_function(item, name=f"{function_of(item).get('name', '')}{tag}")


def _with_tagged_text(document: Mapping[str, Any], tag: str) -> dict[str, Any]:
    return {name: x + tag if isinstance(x, str) else x for name, x in document.items()}
