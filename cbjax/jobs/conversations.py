"""Turns a data set's messages and tools into those that a chat template takes."""

import ast
import base64
import binascii
import contextlib
import re
from typing import Any

from cbjax.jobs.behaviours import Behaviours
from cbjax.jobs.padding import schema_without_padding, without_nulls
from cbjax.jobs.records import from_json
from cbjax.text.arrangements import PART_SEPARATOR
from cbjax.text.content_parts import is_image
from cbjax.text.image_files import NO_VIDEO

Message = dict[str, Any]

# ShareGPT's messages have "from" and "value".
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
SHAREGPT_ROLES |= dict.fromkeys(["observation", "function_response"], "tool")
SHAREGPT_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
SHAREGPT_CALLERS = "function_call", "tool_call"

LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*,?\s*\]\s*", re.DOTALL)
SPEAKER = re.compile(rf"""["'](role["']\s*:|from["']\s*:\s*["']({"|".join(SHAREGPT_ROLES)})["'])""")


def spells_a_chat(value: Any) -> bool:
    """Whether it is text that looks like a list of messages, in JSON or as Python prints one."""
    if not isinstance(value, str):
        return False
    return bool(LIST_OF_OBJECTS.fullmatch(value) and SPEAKER.search(value))


def read_messages(value: Any, behaviours: Behaviours) -> list[Message]:
    """Reads a conversation. What is still wrong with it is reported when it is rendered."""
    messages = _objects("messages", "chat messages", value)
    # A call's null argument is meant, unless the messages themselves are padded.
    has_nulls = any(item is None for x in messages for key, item in x.items() if key != "content")
    have_same_keys = len({frozenset(message) for message in messages}) == 1
    if has_nulls and (have_same_keys or not behaviours.keeps_null_arguments):
        messages = without_nulls(messages)
    elif has_nulls:
        messages = [{key: item for key, item in x.items() if item is not None} for x in messages]
    return [_message(message, behaviours) for message in messages]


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
    """Reads a list of objects. The list, or each of its items, may be text."""
    items = from_text(name, value)
    if isinstance(items, list):
        items = [from_json(f"an item of {name}", item) for item in items]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{name} must be a list of {what}, not {value!r:.60}")
    return items


def from_text(name: str, value: Any) -> Any:
    """Reads JSON, or a list as Python or NumPy prints it, which is how pandas writes a CSV."""
    try:
        return from_json(name, value)
    except ValueError:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(re.sub(r"\}\r?\n \{", "}, {", value.strip()))
        raise


def _from_sharegpt(speaker: str, text: str) -> Message:
    if speaker in SHAREGPT_CALLERS:
        value = from_json(f"a message from {speaker}", text)
        functions = _objects(speaker, "calls", value if isinstance(value, list) else [value])
        calls = [x if "function" in x else {"type": "function", "function": x} for x in functions]
        return {"role": "assistant", "tool_calls": calls}
    if speaker not in SHAREGPT_ROLES:
        raise ValueError(f"a message is from {speaker!r:.40}; give it a role and a content")
    return {"role": SHAREGPT_ROLES[speaker], "content": text}


def _message(message: Message, behaviours: Behaviours) -> Message:
    match message:
        case {"from": str(speaker), "value": str(text), **others} if "role" not in message:
            message = _from_sharegpt(speaker, text)
            if behaviours.reads_whole_messages:
                message = others | message
        case {"content": list(parts)} if behaviours.reads_images and any(map(is_image, parts)):
            message = message | {"content": list(map(_image_or_text, parts))}
        case {"content": list(parts)}:
            separator = PART_SEPARATOR if behaviours.separates_text_parts else ""
            message = message | {"content": separator.join(map(_text_of, parts))}
    if behaviours.reads_whole_messages and isinstance(message.get("refusal"), str):
        texts = filter(None, [message.get("content"), message["refusal"]])
        message = message | {"content": PART_SEPARATOR.join(map(str, texts))}
    calls = from_json("tool_calls", message.get("tool_calls") or [])
    if not calls:
        return {key: item for key, item in message.items() if key != "tool_calls"}
    calls = [_with_object("arguments", call) for call in _objects("tool_calls", "calls", calls)]
    return message | {"content": message.get("content") or "", "tool_calls": calls}


def _image_or_text(part: Any) -> dict[str, Any]:
    if is_image(part):
        return {key: with_bytes(value) for key, value in part.items()}
    return {"type": "text", "text": _text_of(part)}


def with_bytes(image: Any) -> object:
    """Decodes an image's bytes, which JSON has in base64."""
    if not (isinstance(image, dict) and isinstance(image.get("bytes"), str)):
        return image
    try:
        return image | {"bytes": base64.b64decode(image["bytes"], validate=True)}
    except binascii.Error:
        raise ValueError("an image's bytes are text that is not base64") from None


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "video" | "video_url"}:
            raise ValueError(NO_VIDEO)
    raise ValueError(f"a message may have only parts of type text or image, not {part!r:.60}")


def _with_object(key: str, item: dict[str, Any]) -> dict[str, Any]:
    """A tool's `parameters` or a call's `arguments` may be JSON text; templates take objects."""
    if isinstance(item.get("function"), dict):
        return item | {"function": _with_object(key, item["function"])}
    if isinstance(item.get(key), str):
        return item | {key: from_json(key, item[key].strip() or "{}")}
    return item
