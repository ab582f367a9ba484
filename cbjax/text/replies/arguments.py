"""Reads a call's arguments in each syntax that models write them in, and gives them their types.

Each reader raises `ValueError` for text that is malformed.
"""

import ast
import json
import re
from typing import Any, NamedTuple

from cbjax.text.constraints.references import Node, Schema, applicable, flattened

Arguments = dict[str, Any]

JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"'
GEMMA_QUOTE = '<|"|>'
GEMMA_STRING = r'<\|"\|>(?P<text>.*?)(?:<\|"\|>|\Z)'
GEMMA_KEY = r'[^\s{}\[\],:<"](?:[^\n{}\[\],:<"]*[^\s{}\[\],:<"])?'
GEMMA_SYNTAX = re.compile(
    rf"{GEMMA_STRING}|{JSON_STRING}|(?<=[{{,])\s*+(?P<key>(?>{GEMMA_KEY}))(?=\s*:)", re.DOTALL
)
PRINTED = re.compile(r"\s*([\[{]|True|False|None)")  # Where Python's values differ from JSON's.

TYPE_NAMES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


class Tags(NamedTuple):
    """A syntax in which each argument lies in tags, and every value is text.

    Attributes:
        argument: The pattern of a key and its value. A value that is never closed runs to the
            end, or each would be searched to the end in vain.
        opening: The pattern of markup that starts another argument or another call.
    """

    argument: re.Pattern[str]
    opening: re.Pattern[str]

    def read(self, text: str, is_enforced: bool) -> Any:
        """Reads the arguments, or else a JSON object. A constraint closes every value."""
        if text.lstrip().startswith("{"):
            return json.loads(text)
        if self.argument.sub("", text).strip():
            raise ValueError("there is text outside the arguments")
        arguments = dict(self.argument.findall(text))
        if not is_enforced and any(map(self.opening.search, arguments.values())):
            raise ValueError("a value lacks its closing tag")
        return arguments


QWEN_TAGS = Tags(
    re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL),
    re.compile(r"<(parameter|function)=[^<>\n]+>"),
)
GLM_TAGS = Tags(
    re.compile(r"<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)", re.DOTALL),
    re.compile(r"<arg_key>|<arg_value>"),
)


def read_gemma(text: str) -> Any:
    """JSON in which keys may be bare, and strings may lie unescaped between `GEMMA_QUOTE`s."""

    def as_json(part: re.Match[str]) -> str:
        unquoted = part["key"] or part["text"]
        return part[0] if unquoted is None else json.dumps(unquoted)

    return json.loads(GEMMA_SYNTAX.sub(as_json, text))


def cast(arguments: Arguments, parameters: Node, are_text: bool) -> Arguments:
    """Decodes each string that stands for a value of another type in the tool's schema.

    With `are_text`, the syntax has no types of its own, so any other type goes ahead of a string.
    """
    try:
        root = flattened(parameters)
    except ValueError:  # The schema of a tool that is not strict is never checked.
        return arguments
    objects, result = applicable([root], root), dict(arguments)
    for key, text in arguments.items():
        if isinstance(text, str):
            own = (x.get("properties", {}).get(key, x.get("additionalProperties")) for x in objects)
            types = set().union(*(types_of(schema, root) for schema in own))
            if are_text or "string" not in types:
                result[key] = _decoded(text, types - {"string"})
    return result


def types_of(schema: Schema, root: Node) -> set[str]:
    """The JSON types that a part of a flattened schema admits. With no type, it is a string."""
    types: set[str] = {"string"} if schema is True else set()
    for node in applicable([schema], root):
        declared = node.get("type")
        if "const" in node or "enum" in node:
            types.update(TYPE_NAMES[type(x)] for x in node.get("enum", [node.get("const")]))
        elif declared:
            names = declared if isinstance(declared, list) else [declared]
            types.update("number" if name == "integer" else str(name) for name in names)
        elif "properties" in node or "items" in node:
            types.add("object" if "properties" in node else "array")
        elif not node:
            types.add("string")
    return types


def _decoded(text: str, types: set[str]) -> Any:
    """Some templates write values as Python prints them, and their models do too."""
    decoders: list[Any] = [json.loads, ast.literal_eval] if PRINTED.match(text) else [json.loads]
    for decode in decoders if types else ():
        try:
            value = json.loads(json.dumps(decode(text.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if TYPE_NAMES[type(value)] in types:
            return value
    return text
