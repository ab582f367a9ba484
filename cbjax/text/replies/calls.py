"""The tools on offer, and the calls to them that a stretch of a reply holds."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from regex import Match

from cbjax.text.arrangements import function_of
from cbjax.text.replies.arguments import Arguments, cast, read_gemma
from cbjax.text.replies.formats import TAGS, CallFormat, Syntax


class Tool(NamedTuple):
    """A function that the model may call. The calls of a strict one follow its schema."""

    name: str
    parameters: dict[str, Any]
    is_strict: bool = False


class ToolCall(NamedTuple):
    """A call that the model made."""

    name: str
    arguments: Arguments


def tools_of(schemas: Iterable[Mapping[str, Any]]) -> tuple[Tool, ...]:
    """Reads what a template is given, with or without OpenAI's wrapper around each function."""
    tools = []
    for function in map(function_of, schemas):
        if isinstance(name := function.get("name"), str):
            parameters = function.get("parameters")
            if not (parameters and isinstance(parameters, dict)):
                parameters = {"additionalProperties": False}
            tools.append(Tool(name, parameters, bool(function.get("strict"))))
    return tuple(tools)


def read_calls(
    form: CallFormat,
    opening: Match[str],
    body: str,
    closing: str,
    tools: Sequence[Tool],
    is_enforced: bool,
) -> list[ToolCall]:
    """The calls between a format's markers. There are none if any is malformed or cut off.

    `is_enforced` says that a constraint has given the arguments the types of their schema.
    """
    # Only JSON and its like show by themselves that they are whole.
    needs_closing = form.syntax in TAGS or (form.response_field and form.close)
    if needs_closing and not closing:
        return []
    parsed: Any
    try:
        if form.response_field:
            parsed = _parse_with_transformers(opening[0] + body + closing, form, tools)
        elif name := opening.groupdict().get("name"):
            parsed = {"name": name, "arguments": _read_arguments(form.syntax, body, is_enforced)}
        else:
            parsed = json.loads(body)
        calls = _as_calls(parsed)
        are_text = form.syntax in TAGS and not body.lstrip().startswith("{")
        if are_text or not is_enforced:
            schemas = {tool.name: tool.parameters for tool in tools}
            calls = [ToolCall(name, cast(x, schemas.get(name, {}), are_text)) for name, x in calls]
        json.dumps(calls, allow_nan=False)
    except (ValueError, KeyError, RecursionError):
        return []
    return calls


def _read_arguments(syntax: Syntax, text: str, is_enforced: bool) -> Any:
    if syntax in TAGS:
        return TAGS[syntax].read(text, is_enforced)
    return read_gemma(text) if syntax is Syntax.GEMMA else json.loads(text)


def _parse_with_transformers(text: str, form: CallFormat, tools: Sequence[Tool]) -> Any:
    from transformers.utils.chat_parsing import parse_response

    assert form.response_field is not None
    template = {"start_anchor": "\0", "fields": {"it": form.response_field | {"optional": True}}}
    schemas: list[Any] = [{"type": "function", "function": tool._asdict()} for tool in tools]
    return parse_response(text, template, prefix="", tools=schemas)["it"]


def _as_calls(parsed: Any) -> list[ToolCall]:
    if isinstance(parsed, list):
        return [call for item in parsed for call in _as_calls(item)]
    match parsed.get("function", parsed) if isinstance(parsed, dict) else None:
        case {"name": str(name), "arguments": dict(arguments)}:
            return [ToolCall(name, arguments)]
        case {"name": str(name), **rest} if not rest:
            return [ToolCall(name, {})]
    raise ValueError("it is no call")
