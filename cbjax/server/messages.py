"""From OpenAI's messages and tools to what a chat template takes."""

import json
from typing import Any

from cbjax.server.errors import bad
from cbjax.server.fields import REQUIRED, Fields, Json, list_of
from cbjax.utils import checks

ROLES = "system", "developer", "user", "assistant", "tool"


def message(name: str, value: Any) -> Json:
    """Fields that OpenAI does not have go to the template as they are."""
    fields = Fields(name, value)
    role = fields.take("role", checks.one_of(*ROLES), REQUIRED)
    result = {
        "role": "system" if role == "developer" else role,
        "content": fields.take("content", _content, "" if role == "assistant" else REQUIRED),
    }
    if calls := fields.take("tool_calls", list_of(_tool_call)):
        result["tool_calls"] = calls
        # gpt-oss's template keeps what led to a call, but under this name, and not beside content.
        if fields.rest.get("reasoning_content") and not result["content"]:
            result["thinking"] = fields.rest["reasoning_content"]
    fields.refuse_the_rest(fields.rest.keys() - {"audio", "function_call"})
    return fields.rest | result


def tool(name: str, value: Any) -> Json:
    """Unchanged, since a template may print it whole."""
    fields = Fields(name, value)
    fields.take("type", checks.one_of("function"), REQUIRED)
    function = fields.take("function", Fields, REQUIRED)
    function.take("name", checks.text, REQUIRED)
    function.take("parameters", checks.mapping)
    return value


def tool_choice(name: str, value: Any) -> str | Json:
    """A mode, or `{"name": ...}`."""
    if isinstance(value, str):
        return checks.one_of("auto", "none", "required")(name, value)
    fields = Fields(name, value)
    fields.take("type", checks.one_of("function"), REQUIRED)
    return {"name": fields.take("function", Fields, REQUIRED).take("name", checks.text, REQUIRED)}


def schema_of_a_call(tools: list[Json], choice: str | Json) -> Json:
    """Admits `{"name": ..., "arguments": ...}` for any of the tools that `choice` allows."""
    options = []
    for index, function in enumerate(tool["function"] for tool in tools):
        if isinstance(choice, str) or choice["name"] == function["name"]:
            # With an id of its own, it keeps the meaning of its "#/..." references.
            arguments = {"$id": f"urn:tool:{index}", "type": "object"}
            arguments |= function.get("parameters") or {"additionalProperties": False}
            properties = {"name": {"const": function["name"]}, "arguments": arguments}
            closed = {"required": list(properties), "additionalProperties": False}
            options.append({"type": "object", "properties": properties} | closed)
    if not options:
        raise bad("tool_choice", f"tool_choice is {choice!r}, and tools has no such function")
    return {"anyOf": options}


def _content(name: str, value: Any) -> str:
    return value if isinstance(value, str) else "".join(list_of(_part)(name, value))


def _part(name: str, value: Any) -> str:
    fields = Fields(name, value)
    kind = fields.take("type", checks.one_of("text", "refusal"), REQUIRED)
    return fields.take(kind, checks.text, REQUIRED)


def _tool_call(name: str, value: Any) -> Json:
    function = Fields(name, value).take("function", Fields, REQUIRED)
    called = {
        "name": function.take("name", checks.text, REQUIRED),
        "arguments": function.take("arguments", _arguments, {}),
    }
    return value | {"function": called}


def _arguments(name: str, value: Any) -> Json:
    """OpenAI has them as text, and templates as a dict."""
    try:
        return checks.mapping(name, json.loads(value or "{}") if isinstance(value, str) else value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} must be a JSON object: {error}") from error
