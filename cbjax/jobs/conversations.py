"""Turns a data set's messages and tools into those that a chat template takes."""

from typing import Any

from cbjax.jobs.padding import schema_without_padding, without_nulls
from cbjax.jobs.records import from_json

Message = dict[str, Any]

# ShareGPT's messages have "from" and "value".
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
SHAREGPT_ROLES |= {role: role for role in ("system", "user", "assistant")}


def read_messages(value: Any) -> list[Message]:
    """What is still wrong with one is reported when the chat is rendered."""
    messages = _objects("messages", "chat messages", value)
    # A call's null argument is meant, unless the messages themselves are padded.
    if any(item is None for x in messages for key, item in x.items() if key != "content"):
        messages = without_nulls(messages)
    return list(map(_message, messages))


def read_tools(value: Any) -> list[dict[str, Any]]:
    if _is_blank(value):
        return []
    tools = _objects("tools", "tools' JSON schemas", value)
    return schema_without_padding([_with_object("parameters", tool) for tool in tools])


def read_system(value: Any) -> str | None:
    if _is_blank(value):
        return None
    if not isinstance(value, str):
        raise ValueError(f"system must be text, not {value!r:.60}")
    return value


def with_system(messages: list[Message], system: str) -> list[Message]:
    """Many data sets have the system message both in its column and in the conversation."""
    first = messages[0]
    if first.get("role") == "system" and first.get("content") == system:
        return messages
    return [{"role": "system", "content": system}, *messages]


def without_last_answer(messages: list[Message]) -> list[Message]:
    """The answer may take several messages."""
    kept = list(messages)
    while kept and kept[-1].get("role") == "assistant":
        kept.pop()
    if not kept:
        raise ValueError("it has only the assistant's messages, so dropping them leaves no prompt")
    return kept


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _objects(name: str, what: str, value: Any) -> list[dict[str, Any]]:
    """The list, or each of its items, may be JSON text."""
    items = from_json(name, value)
    if isinstance(items, list):
        items = [from_json(f"an item of {name}", item) for item in items]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{name} must be a list of {what}, not {value!r:.60}")
    return items


def _message(message: Message) -> Message:
    match message:
        case {"from": str(speaker), "value": str(text)} if "role" not in message:
            if speaker not in SHAREGPT_ROLES:
                raise ValueError(f"a message is from {speaker!r:.40}; give it a role and a content")
            return {"role": SHAREGPT_ROLES[speaker], "content": text}
        case {"content": list(parts)}:
            message = message | {"content": "".join(map(_text_of, parts))}
    calls = from_json("tool_calls", message.get("tool_calls") or [])
    if not calls:
        return {key: item for key, item in message.items() if key != "tool_calls"}
    calls = [_with_object("arguments", call) for call in _objects("tool_calls", "calls", calls)]
    return message | {"content": message.get("content") or "", "tool_calls": calls}


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(f"a message may have only parts of type text, not {part!r:.60}")


def _with_object(key: str, item: dict[str, Any]) -> dict[str, Any]:
    """A tool's `parameters` or a call's `arguments` may be JSON text; templates take objects."""
    if isinstance(item.get("function"), dict):
        return item | {"function": _with_object(key, item["function"])}
    if isinstance(item.get(key), str):
        return item | {key: from_json(key, item[key].strip() or "{}")}
    return item
