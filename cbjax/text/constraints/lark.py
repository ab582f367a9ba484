"""Writes grammars in llguidance's dialect of Lark.

Its lexer is greedy and never backtracks: a terminal ends only where none can take the next byte.
So free text and the marker that ends it have to be one terminal.
"""

import json
from typing import Any

from cbjax.text.constraints.references import Node

ANYTHING = "(?s:.*)"
# llguidance sees at once that the complement of this is empty. For `ANYTHING`, which has only valid
# UTF-8, it searches until it runs out of fuel.
ANY_BYTES = '(~("a" & "b"))'
# Without a bound, a model that is at a loss writes blanks until its length limit.
JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
# With "\u0061" for "a", a further key could stand for a listed one, and evade its schema.
SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}


class LarkRules:
    """A grammar's rules and terminals. Each is given a name, and equal ones share it."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def terminal(self, *parts: str) -> str:
        """One lexeme for a sequence of patterns, literals and other terminals."""
        return self._named("T", " ".join(filter(None, parts)))

    def rule(self, *alternatives: str) -> str:
        return self._named("r", " | ".join(alternatives))

    def json(self, schema: Node) -> str:
        """The rule for a narrowed schema."""
        text = json.dumps(schema, ensure_ascii=False).replace("\\\\", "")
        has_control_characters = "\\u00" in text or "\x7f" in text
        options: dict[str, Any] = JSON_OPTIONS | ({} if has_control_characters else SHORT_ESCAPES)
        own = schema.get("x-guidance", {})
        if own.get("whitespace_flexible") is False:
            del options["whitespace_pattern"]  # It would win over that.
        options |= own
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options}, allow_nan=False)}")

    def without(self, marker: str) -> str:
        """The terminal for any text that has no match of this pattern."""
        return self.terminal(f"{regex(ANYTHING)} & ~({ANY_BYTES} {regex(marker)} {ANY_BYTES})")

    def new_name(self) -> str:
        """For a rule that refers to itself, which `define` then adds."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, *alternatives: str) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(alternatives))

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _named(self, kind: str, body: str) -> str:
        if not body:
            return ""
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().replace("r", kind)
            self.define(name, body)
        return self._names[kind, body]


def regex(pattern: str, ascii_classes: str = "d") -> str:
    """It is empty for an empty pattern, which Lark has no way to write."""
    import llguidance

    return pattern and f"/{llguidance.regex_to_lark(pattern, use_ascii=ascii_classes)}/"


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
