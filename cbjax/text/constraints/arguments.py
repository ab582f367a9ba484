"""Grammars for a call's arguments in the syntaxes that are not JSON.

They cover the schemas that tools commonly have. For any other, the grammar has the arguments in
JSON, which the readers of these syntaxes take too. Either way, what is read follows the schema.
"""

import re
from collections.abc import Callable

from cbjax.text.constraints.lark import ANYTHING, LarkRules, regex, string
from cbjax.text.constraints.references import Node, Schema, subschemas, target_of
from cbjax.text.constraints.unique_items import needs_unique_items
from cbjax.text.replies.arguments import GEMMA_KEY, GEMMA_QUOTE, types_of
from cbjax.text.replies.formats import BLANKS, TAGS, Syntax, literal

MAX_PROPERTIES = 64  # The bits of a rule's parameter, which records those that have been written.
MAX_ALTERNATIVES = 256
MAX_SUBSCHEMAS = 2000
ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
PLAIN_KEY = "[a-zA-Z0-9_-]+"
UUID = "-".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12))
ESCAPES_AND_CLASSES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")

LISTING = {"enum", "const"}
OF_THE_ROOT = {"$defs", "x-guidance"}
# The keywords that are understood for each type. Those of other types say nothing about it.
KEYWORDS = {
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
UNDERSTOOD = {"type", *OF_THE_ROOT}.union(*KEYWORDS.values())


class NeedsJsonError(Exception):
    """A schema has something that only JSON's grammar can enforce."""


def arguments_rule(rules: LarkRules, syntax: Syntax, schema: Node) -> str:
    """`schema` is narrowed, and is that of an object."""
    is_large = sum(1 for _ in subschemas(schema)) > MAX_SUBSCHEMAS
    if syntax is not Syntax.JSON and not is_large and not needs_unique_items(schema):
        kinds = {Syntax.QWEN: QwenArguments, Syntax.GLM: GlmArguments}
        kind = kinds.get(syntax, GemmaArguments)
        try:
            kind(LarkRules(), schema).rule()  # A trial, so that a failure leaves no rule undefined.
            return kind(rules, schema).rule()
        except (NeedsJsonError, RecursionError):
            pass
    blanks = rules.terminal(regex(BLANKS)) if syntax in TAGS else ""
    return f"{blanks} {rules.json(schema)}"


class Arguments:
    """What the syntaxes share: keys in any order, and strings that are written as they are."""

    def __init__(self, rules: LarkRules, root: Node) -> None:
        self._rules, self._root = rules, root

    def _alternatives(self, schema: Schema) -> list[Node]:
        """Those that a schema is the union of. Each has one type, unless it lists its values."""
        found: list[Node] = []
        pending = [schema]
        for _ in range(MAX_ALTERNATIVES):
            if not pending:
                return found
            node = pending.pop()
            if node is False:
                continue
            node = {} if node is True else node
            keywords, types = node.keys() - OF_THE_ROOT, node.get("type", ALL_TYPES)
            if keywords == {"$ref"}:
                pending.append(target_of(node, self._root))
            elif keywords == {"anyOf"}:
                pending += node["anyOf"]
            elif isinstance(types, list) and not keywords & LISTING:
                pending += (node | {"type": name} for name in types)
            else:
                found.append(node)
        raise NeedsJsonError

    def _json(self, node: Schema) -> str:
        own = {} if node is True else node
        has_references = any("$ref" in part for part in subschemas(own))
        return self._rules.json(own | ({"$defs": self._root["$defs"]} if has_references else {}))

    def _listed(self, node: Node) -> list[object] | None:
        """The values of a schema that only lists them."""
        if not node.keys() & LISTING:
            return None
        values = node.get("enum", [node.get("const")])
        if not values or node.keys() - {"type"} not in ({"enum"}, {"const"}):
            raise NeedsJsonError
        types = types_of({"type": node.get("type", ALL_TYPES)}, self._root)
        if not types_of(node, self._root) <= types:
            raise NeedsJsonError
        return values

    def _text(self, node: Node, end: str) -> str:
        """The terminal for the strings that a schema admits, and that do not have `end`."""
        if (values := self._listed(node)) is not None:
            texts = [x for x in values if isinstance(x, str)]
            if any(re.search(end, text) for text in texts):
                raise NeedsJsonError
            return self._rules.terminal(" | ".join(map(string, texts)))
        parts = [self._rules.without(end)]
        if node.get("format") == "uuid":  # Narrowing has made a pattern of most other formats.
            parts.append(regex(UUID))
            node = {keyword: x for keyword, x in node.items() if keyword != "format"}
        _check_understood(node)
        if node.keys() & {"minLength", "maxLength"}:
            parts.append(regex(f"(?s:.){_count(node.get('minLength', 0), node.get('maxLength'))}"))
        if pattern := node.get("pattern"):
            parts.append(regex(_whole_match(pattern), ascii_classes="dw"))
        return self._rules.terminal(" & ".join(parts))

    def _members(self, node: Node, member: Callable[[str | None, Schema], str], comma: str) -> str:
        """An object's members. `member` gives the rule for a key, or with None for any key."""
        _check_understood(node)
        schemas = {key: x for key, x in node.get("properties", {}).items() if x is not False}
        wanted = node.get("required", [])
        required = [key for key in schemas if key in wanted]
        if len(schemas) > MAX_PROPERTIES or any(key not in required for key in wanted):
            raise NeedsJsonError
        if not schemas:
            values = node.get("additionalProperties", True)
            if values is False or node.get("properties"):
                return '""'
            any_member = self._rules.rule(member(None, values))
            return f"({any_member} ({comma} {any_member})*)?"
        name, separator = self._rules.new_name(), self._rules.new_name()
        keys = required + [key for key in schemas if key not in required]
        self._rules.define(
            f"{separator}::_", '"" %if is_zeros(_)', f"""{comma or '""'} %if not(is_zeros(_))"""
        )
        self._rules.define(
            f"{name}::_",
            f'"" %if is_ones([0:{len(required)}])' if required else '""',
            *(
                f"{separator}::_ {self._rules.rule(member(key, schemas[key]))} "
                f"{name}::set_bit({bit}) %if bit_clear({bit})"
                for bit, key in enumerate(keys)
            ),
        )
        return f"{name}::0x0"

    def _only_object(self) -> Node:
        """The root's schema, which may be a reference."""
        node = self._root
        if node.keys() - OF_THE_ROOT == {"type", "$ref"}:
            node = {"$ref": node["$ref"]}
        match self._alternatives(node):
            case [{"type": "object"} as only]:
                return only
        raise NeedsJsonError


class QwenArguments(Arguments):
    """Qwen3-Coder's: each in a `<parameter=key>` tag, a string as it is, and the rest in JSON."""

    OPEN = "<parameter={key}>\n"
    END = "</parameter>|</tool_call>"
    CLOSE = string("\n</parameter>")

    def rule(self) -> str:
        return self._rules.rule(self._members(self._only_object(), self._parameter, ""))

    def _parameter(self, key: str | None, schema: Schema) -> str:
        if key is not None and not re.fullmatch(r"[^<>\n]+", key):
            raise NeedsJsonError
        name = PLAIN_KEY if key is None else literal(key)
        tag = self._rules.terminal(regex(BLANKS + self.OPEN.replace("{key}", name)))
        return f"{tag} {self._rules.rule(*self._values(schema))}"

    def _values(self, schema: Schema) -> list[str]:
        terminal, types = self._rules.terminal, types_of(schema, self._root)
        if schema in (True, {}):
            return [terminal(self._rules.without(self.END), self.CLOSE)]
        alternatives = self._alternatives(schema)
        if not types or ("string" in types and types - {"string", "null"}):
            raise NeedsJsonError  # A text such as 12 would have two meanings.
        # Templates write these as Python does.
        words = ["None", "null"] if {"type": "null"} in alternatives else []
        words += ["True", "False"] if {"type": "boolean"} in alternatives else []
        values = [terminal(string(word), self.CLOSE) for word in words]
        if "string" not in types:
            return [*values, f"{self._json(schema)} {self.CLOSE}"]
        for node in alternatives:
            listed = self._listed(node)
            if None in (listed or ()) or (listed is None and node["type"] == "null"):
                _check_understood({key: x for key, x in node.items() if key not in LISTING})
                values.append(terminal(regex("None|null"), self.CLOSE))
            if "string" in types_of(node, self._root):
                values.append(terminal(self._text(node, self.END), self.CLOSE))
        return values


class GlmArguments(QwenArguments):
    """GLM's: the same, in `<arg_key>` and `<arg_value>` tags."""

    OPEN = "<arg_key>{key}</arg_key>\n?<arg_value>"
    END = "</arg_value>|</tool_call>"
    CLOSE = string("</arg_value>")


class GemmaArguments(Arguments):
    """Gemma 4's: JSON with bare keys, and with strings as they are between `GEMMA_QUOTE`s."""

    def __init__(self, rules: LarkRules, root: Node) -> None:
        super().__init__(rules, root)
        self._comma = rules.terminal(regex(", ?"))
        self._names: dict[int, str] = {}  # Of each schema's rule, by the schema's identity.

    def rule(self) -> str:
        return self._rules.rule(self._of_one_type(self._only_object()))

    def _value(self, schema: Schema) -> str:
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            schema = target_of(schema, self._root)
        if id(schema) not in self._names:
            name = self._names[id(schema)] = self._rules.new_name()
            if not (alternatives := self._alternatives(schema)):
                raise NeedsJsonError
            self._rules.define(name, *map(self._of_one_type, alternatives))
        return self._names[id(schema)]

    def _of_one_type(self, node: Node) -> str:
        values = self._listed(node) or []
        if others := [x for x in values if not isinstance(x, str)]:
            rest = self._json(node | {"enum": others})
            return rest if others == values else self._rules.rule(rest, self._string(node))
        match "string" if values else node.get("type"):
            case "string":
                return self._string(node)
            case "object":
                return f'"{{" {self._members(node, self._member, self._comma)} "}}"'
            case "array":
                return f'"[" {self._items(node)} "]"'
        return self._json(node)

    def _string(self, node: Node) -> str:
        quote = string(GEMMA_QUOTE)
        return self._rules.terminal(quote, self._text(node, literal(GEMMA_QUOTE)), quote)

    def _member(self, key: str | None, schema: Schema) -> str:
        if key is not None and not re.fullmatch(GEMMA_KEY, key):
            raise NeedsJsonError
        name = PLAIN_KEY if key is None else literal(key)
        return f"{self._rules.terminal(regex(f'{name}: ?'))} {self._value(schema)}"

    def _items(self, node: Node) -> str:
        _check_understood(node)
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        if most == 0:
            return ""
        item = self._value(node.get("items", True))
        count = _count(max(least - 1, 0), most and most - 1)
        items = item if most == 1 else f"{item} ({self._comma} {item}){count}"
        return items if least else f"({items})?"


def _check_understood(node: Node) -> None:
    if node.keys() - UNDERSTOOD:
        raise NeedsJsonError


def _count(least: float, most: float | None) -> str:
    """A repetition, as both regexes and Lark write it."""
    return f"{{{int(least)},{'' if most is None else int(most)}}}"


def _whole_match(pattern: str) -> str:
    """A pattern that whole strings match only if a search for `pattern` succeeds in them."""
    has_end = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern.removeprefix("^").removesuffix("$" if has_end else "")
    if set(ESCAPES_AND_CLASSES.sub("", inner)) & {"^", "$"}:
        raise NeedsJsonError
    return f"{'' if pattern.startswith('^') else ANYTHING}(?:{inner}){'' if has_end else ANYTHING}"
