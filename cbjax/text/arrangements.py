"""Other ways to write a chat, for templates that refuse or drop some part of it as it stands.

Each keeps all that the chat says, and returns an equal chat if it has nothing to change.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Message = Mapping[str, Any]

CALL_ID_LENGTH = 9  # Mistral's templates take no other.
PART_SEPARATOR = "\n"  # Between the text parts of one message, as in vLLM.
# Copies in place of references could otherwise be far larger and deeper than a tool's schema.
MAX_GROWTH, MAX_DEPTH = 16, 32


class Chat(NamedTuple):
    """The messages and the tools that a template is given."""

    messages: list[Message]
    tools: list[Mapping[str, Any]]


Arrangement = Callable[[Chat], Chat]


def arrangements_for(template: str) -> list[Arrangement]:
    """In the order to try them in, which is from the least change to the most."""
    steps: list[Arrangement] = [
        _with_described_tools,
        _with_short_call_ids,
        _with_developer_as_system,
        _with_system_messages_joined,
        _with_one_call_each,
        _with_text_ahead_of_calls,
        _with_one_system_message,
        _with_system_message_as_the_users,
        _with_alternating_roles,
        _with_arguments_as_text,
    ]
    # SmolLM3's asks for calls in these tags, and expects to find them in the content.
    is_left_to_content = "<tool_call>" in template and "tool_calls" not in template
    return [_with_calls_as_content, *steps] if is_left_to_content else steps


def arrangements_around_images() -> list[Arrangement]:
    """Those that join or move only system messages, and so keep the other messages' parts."""
    return [
        _with_described_tools,
        _with_developer_as_system,
        _with_system_messages_joined,
        _with_one_system_message,
    ]


def with_function(item: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    """A tool or a call with new fields, which may or may not lie under "function"."""
    if isinstance(item.get("function"), Mapping):
        return {**item, "function": {**item["function"], **fields}}
    return {**item, **fields}


def function_of(item: Mapping[str, Any]) -> Mapping[str, Any]:
    return item["function"] if isinstance(item.get("function"), Mapping) else item


def with_references_replaced(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each `$ref` gives way to what it refers to, short of a cycle and within limits."""
    parameters = function_of(tool).get("parameters")
    if not isinstance(parameters, dict) or not isinstance(parameters.get("$defs"), dict):
        return tool
    named = {f"#/$defs/{name}": x for name, x in parameters["$defs"].items() if isinstance(x, dict)}
    sizes = {name: len(repr(definition)) for name, definition in named.items()}
    room = MAX_GROWTH * len(repr(parameters))

    def replaced(value: Any, within: tuple[str, ...], depth: int) -> Any:
        nonlocal room
        if depth > MAX_DEPTH or not isinstance(value, list | dict):
            return value
        if isinstance(value, list):
            return [replaced(item, within, depth + 1) for item in value]
        name = str(value.get("$ref"))
        if name in named and name not in within and sizes[name] <= room:
            room -= sizes[name]
            beside = {key: x for key, x in value.items() if key != "$ref"}
            return replaced(named[name] | beside, (*within, name), depth + 1)
        return {k: x if k == "$defs" else replaced(x, within, depth + 1) for k, x in value.items()}

    return with_function(tool, parameters=replaced(parameters, (), 0))


def _with_described_tools(chat: Chat) -> Chat:
    """gpt-oss's template needs a description, and a default among listed values as text."""
    tools: list[Mapping[str, Any]] = []
    for tool in chat.tools:
        function = function_of(tool)
        fields = {"description": function.get("description") or ""}
        parameters = function.get("parameters")
        if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            listed = {key: _with_default_as_text(x) for key, x in parameters["properties"].items()}
            fields["parameters"] = parameters | {"properties": listed}
        tools.append(with_function(tool, **fields))
    return chat._replace(tools=tools)


def _with_default_as_text(schema: Any) -> Any:
    is_listed = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf", "$ref"}
    if is_listed and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], default=str)}
    return schema


def _with_short_call_ids(chat: Chat) -> Chat:
    """An id depends on no later message, so a chat's earlier turns stay in the prefix cache."""

    def short(given: Any) -> str:
        if isinstance(given, str) and len(given) == CALL_ID_LENGTH:
            return given
        return hashlib.sha256(repr(given).encode()).hexdigest()[:CALL_ID_LENGTH]

    result, unanswered = [], []
    for index, message in enumerate(chat.messages):
        if calls := message.get("tool_calls"):
            unanswered = [short(x.get("id") or (index, place)) for place, x in enumerate(calls)]
            calls = [{**call, "id": id} for call, id in zip(calls, unanswered, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            in_its_place = unanswered.pop(0) if unanswered else index
            message = {
                **message,
                "tool_call_id": short(message.get("tool_call_id") or in_its_place),
            }
        result.append(message)
    return chat._replace(messages=result)


def _with_calls_as_content(chat: Chat) -> Chat:
    result = []
    for message in chat.messages:
        if calls := message.get("tool_calls"):
            texts = [message.get("content"), *map(_call_as_text, calls)]
            message = {**message, "content": "\n".join(filter(None, texts)), "tool_calls": []}
        result.append(message)
    return chat._replace(messages=result)


def _call_as_text(call: Mapping[str, Any]) -> str:
    function = function_of(call)
    fields = {"name": function.get("name"), "arguments": function.get("arguments", {})}
    return f"<tool_call>\n{json.dumps(fields, ensure_ascii=False, default=str)}\n</tool_call>"


def _with_developer_as_system(chat: Chat) -> Chat:
    """OpenAI has both names for that role."""
    renamed = [{**x, "role": "system"} if x["role"] == "developer" else x for x in chat.messages]
    return chat._replace(messages=renamed)


def _with_system_messages_joined(chat: Chat) -> Chat:
    """Joins those that follow one another."""
    result: list[Message] = []
    for is_system, group in itertools.groupby(chat.messages, _is_system):
        run = list(group)
        result += [_joined(run)] if is_system else run
    return chat._replace(messages=result)


def _with_one_system_message(chat: Chat) -> Chat:
    """Joins them all, at the start."""
    systems = list(filter(_is_system, chat.messages))
    others = list(itertools.filterfalse(_is_system, chat.messages))
    return chat._replace(messages=[_joined(systems), *others]) if systems else chat


def _with_system_message_as_the_users(chat: Chat) -> Chat:
    """Gemma 2's template has no such role, and Mistral's drops it after a tool's result."""
    if not _is_system(chat.messages[0]):
        return chat
    count = 2 if [x["role"] for x in chat.messages[1:2]] == ["user"] else 1
    first = {**_joined(chat.messages[:count]), "role": "user"}
    return chat._replace(messages=[first, *chat.messages[count:]])


def _with_alternating_roles(chat: Chat) -> Chat:
    """Joins one speaker's messages that only calls and their results lie between, if anything."""
    result: list[Message | None] = []
    last = None  # The place of the last message that is neither.
    for message in chat.messages:
        if message.get("tool_calls") or message["role"] not in ("user", "assistant"):
            result.append(message)
            continue
        earlier = None if last is None else result[last]
        if last is not None and earlier and earlier["role"] == message["role"]:
            if message["role"] == "user" and last < len(result) - 1:
                result.append(
                    {"role": "assistant", "content": ""}
                )  # The calls need their question.
            else:
                message, result[last] = _joined([earlier, message]), None
        last = len(result)
        result.append(message)
    return chat._replace(messages=list(filter(None, result)))


def _with_arguments_as_text(chat: Chat) -> Chat:
    """DeepSeek-V3's template takes a call's arguments only as JSON text."""

    def in_text(call: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = function_of(call).get("arguments")
        if not isinstance(arguments, Mapping):
            return call
        return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))

    result = []
    for message in chat.messages:
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": list(map(in_text, calls))}
        result.append(message)
    return chat._replace(messages=result)


def _is_system(message: Message) -> bool:
    return message["role"] == "system" and not message.get("tool_calls")


def _joined(messages: Sequence[Message]) -> Message:
    return {**messages[0], "content": "\n\n".join(x.get("content") or "" for x in messages)}


def _with_one_call_each(chat: Chat) -> Chat:
    """Gives each of several calls a message of its own, with its result right behind it."""
    result: list[Message] = []
    messages, index = chat.messages, 0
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
    return chat._replace(messages=result)


def _answers_to(calls: Sequence[Message], answers: list[Message]) -> list[list[Message]]:
    """For each call, the results that name its id, or else the one in its place."""
    places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
    by_call: list[list[Message]] = [[] for _ in calls]
    for place, answer in enumerate(answers):
        by_id = places.get(str(answer.get("tool_call_id"))) if len(places) == len(calls) else None
        by_call[min(place, len(calls) - 1) if by_id is None else by_id].append(answer)
    return by_call


def _with_text_ahead_of_calls(chat: Chat) -> Chat:
    """Moves the text that stands beside a call to a message of its own."""
    result: list[Message] = []
    for message in chat.messages:
        if message.get("content") and message.get("tool_calls"):
            result.append({"role": message["role"], "content": message["content"]})
            message = {**message, "content": ""}
        result.append(message)
    return chat._replace(messages=result)
