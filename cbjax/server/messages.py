"""From OpenAI's messages and tools to what a chat template takes."""

from cbjax.server.errors import bad
from cbjax.server.protocol import ChatMessage, Json, PastCall, Tool


def for_template(message: ChatMessage) -> Json:
    result = dict(message.model_extra or {})
    result["role"] = "system" if message.role == "developer" else message.role
    result["content"] = "".join(getattr(part, part.type) for part in message.content or ())
    if message.tool_calls:
        result["tool_calls"] = list(map(_call_for_template, message.tool_calls))
        # gpt-oss's template keeps what led to a call, but under this name, and not beside content.
        if result.get("reasoning_content") and not result["content"]:
            result["thinking"] = result["reasoning_content"]
    return result


def schema_of_a_call(tools: list[Json], choice: str | Tool) -> Json:
    """Admits `{"name": ..., "arguments": ...}` for any of the tools that `choice` allows."""
    options, wanted = [], None if isinstance(choice, str) else choice.function.name
    for index, function in enumerate(tool["function"] for tool in tools):
        if wanted in (None, function["name"]):
            # With an id of its own, it keeps the meaning of its "#/..." references.
            arguments = {"$id": f"urn:tool:{index}", "type": "object"}
            arguments |= function.get("parameters") or {"additionalProperties": False}
            properties = {"name": {"const": function["name"]}, "arguments": arguments}
            closed = {"required": list(properties), "additionalProperties": False}
            options.append({"type": "object", "properties": properties} | closed)
    if not options:
        raise bad(
            "tool_choice", f"tool_choice is {wanted or choice!r}, and tools has no such function"
        )
    return {"anyOf": options}


def _call_for_template(call: PastCall) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {**(call.model_extra or {}), "function": function}
