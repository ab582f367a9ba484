"""Renders a chat through its template, and makes sure that the template drops no part of it.

A template that does not know a field or a role leaves it out without a word. To find out, the chat
is rendered a second time with a tag in each part, and every tag has to be in the result.
"""

import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from cbjax.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
TemplateOptions = Mapping[str, Any]

# Random, so that no text of a user's can pass for one.
TAG = "tag" + secrets.token_hex(6)
TAGS = re.compile(rf"{TAG}x(\d+)x")


def chat_text(messages: Sequence[Message], tokenizer: Tokenizer, options: TemplateOptions) -> str:
    """Where a template takes one system message or one call at a time, it is given them so."""
    for index, message in enumerate(messages):
        _check_message(index, message)
    for name in "tools", "documents":
        if not isinstance(options.get(name) or [], list | tuple):
            raise ValueError(f"{name} must be a list, not {options[name]!r:.60}")
    refusals, tried = [], None
    for arrange in list, _with_one_system_message, _with_one_call_each, _with_text_ahead_of_calls:
        messages = arrange(messages)
        if messages == tried:
            continue
        tried = messages
        try:
            text = tokenizer.render_chat(messages, options)
            _check_nothing_is_dropped(messages, tokenizer, options)
            return text
        except ValueError as error:
            refusals.append(error)
    raise refusals[0]


def tool_schemas(options: TemplateOptions) -> list[Mapping[str, Any]]:
    """The tools on offer. transformers also takes a Python function for one."""
    from transformers.utils import get_json_schema

    return [get_json_schema(x) if callable(x) else x for x in options.get("tools") or ()]


def _check_message(index: int, message: Any) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"message {index} must be a dict with a 'role' and a 'content'")
    calls, content = message.get("tool_calls") or [], message.get("content")
    # Templates drop other content, or print it as Python would.
    if not isinstance(content, str) and not (calls and content is None):
        raise ValueError(f"the 'content' of message {index} must be a string")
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
    is_reasoning = has_text_beside_calls and _shows_text_beside_calls(tokenizer)
    tagged = []
    for index, message in enumerate(messages):
        own, calls = dict(message), message.get("tool_calls") or []
        if message.get("content") and not (calls and is_reasoning):
            own["content"] += tag(f"message {index}, whose role is {message['role']!r:.40}")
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


def _shows_text_beside_calls(tokenizer: Tokenizer) -> bool:
    """Such a template may still drop it from finished turns on purpose, as it does reasoning."""
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
    answer = {"role": "assistant", "content": TAG, "tool_calls": [call]}
    try:
        return TAG in tokenizer.render_chat([{"role": "user", "content": "?"}, answer], {})
    except ValueError:
        return False


def _renamed(item: Mapping[str, Any], tag: str) -> dict[str, Any]:
    """A tool or a call with a tag in its name, which may or may not lie under "function"."""
    if isinstance(item.get("function"), Mapping):
        return {**item, "function": _renamed(item["function"], tag)}
    return {**item, "name": f"{item.get('name', '')}{tag}"}


def _with_tagged_text(document: Mapping[str, Any], tag: str) -> dict[str, Any]:
    return {name: x + tag if isinstance(x, str) else x for name, x in document.items()}


def _with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins system messages that follow one another."""
    result: list[Message] = []
    for is_system, group in itertools.groupby(messages, lambda x: x["role"] == "system"):
        run = list(group)
        if is_system and not any(x.get("tool_calls") for x in run):
            run = [{**run[0], "content": "\n\n".join(x["content"] for x in run)}]
        result += run
    return result


def _with_one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Gives each of several calls a message of its own, with its result right behind it."""
    result: list[Message] = []
    index = 0
    while index < len(messages):
        message, calls = messages[index], messages[index].get("tool_calls") or []
        index += 1
        if len(calls) < 2:
            result.append(message)
            continue
        answers: list[Message] = []
        while index < len(messages) and messages[index]["role"] == "tool":
            answers.append(messages[index])
            index += 1
        for call, answer in zip(calls, _answers_to(calls, answers), strict=True):
            result += [{**message, "tool_calls": [call]}, *answer]
            message = {"role": message["role"], "content": ""}
    return result


def _answers_to(calls: Sequence[Message], answers: list[Message]) -> list[list[Message]]:
    """For each call, the results that name its id, or else the one in its place."""
    places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
    by_call: list[list[Message]] = [[] for _ in calls]
    for place, answer in enumerate(answers):
        by_id = places.get(str(answer.get("tool_call_id"))) if len(places) == len(calls) else None
        by_call[min(place, len(calls) - 1) if by_id is None else by_id].append(answer)
    return by_call


def _with_text_ahead_of_calls(messages: Sequence[Message]) -> list[Message]:
    """Moves the text that stands beside a call to a message of its own."""
    result: list[Message] = []
    for message in messages:
        if message.get("content") and message.get("tool_calls"):
            result.append({"role": message["role"], "content": message["content"]})
            message = {**message, "content": ""}
        result.append(message)
    return result
