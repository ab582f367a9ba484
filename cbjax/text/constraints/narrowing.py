"""Rewrites a JSON schema as one that llguidance enforces exactly.

Whatever the result admits, the user's schema admits too. Where the two differ, the result is the
narrower one, and a schema for which there is no such result is refused.
"""

import json
import math
import re
from typing import Any

from cbjax.text.constraints import formats
from cbjax.text.constraints.numbers import narrow_numbers
from cbjax.text.constraints.references import (
    CONSTRAINING,
    DEFINITIONS,
    Node,
    Schema,
    flattened,
    subschemas,
    target_of,
)
from cbjax.text.constraints.unique_items import UNIQUE

LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
SHAPING = {"type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
ANNOTATION = re.compile("[$].*|x-.*|title|description|default|examples|definitions")
MAX_LISTED_VALUES = 1024
MAX_UNION_DEPTH = 8
MAX_WORK = 500_000  # Schemas and values visited, which references can make far more than there are.


def narrowed(schema: Node) -> Node:
    schema = _unwrapped(schema)
    _check_constrains(schema)
    root = flattened(schema)
    nodes, rewriter = list(subschemas(root)), Rewriter(root)
    # These read other parts of the schema, so they go ahead of those that rewrite each part.
    for step in rewriter.require_tag, rewriter.list_keys, rewriter.mark_unique_items:
        for node in nodes:
            step(node)
    for node in nodes:
        _drop_look_around(node)
        _narrow_format(node)
        narrow_numbers(node)
    if not isinstance(options := schema.get("x-guidance", {}), dict):
        raise ValueError(f"x-guidance must be an object, not {options!r:.60}")
    return root | {"x-guidance": options}


class Rewriter:
    """The rewrites that follow references, within a limit on their work."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._work = 0

    def require_tag(self, node: Node) -> None:
        """With its tag required, a value can match only one branch, so `anyOf` means `oneOf`."""
        if "oneOf" not in node or "anyOf" in node:
            return
        branches = [self._alternatives(branch) for branch in node["oneOf"]]
        objects = [each for branch in branches for each in branch]
        if not objects or not all(isinstance(each, dict) for each in objects):
            return
        for tag in objects[0].get("properties", ()):
            if self._tells_apart(tag, branches):
                for each in objects:
                    each.setdefault("type", "object")
                    self._spend(len(required := each.get("required", [])))
                    each["required"] = required if tag in required else [*required, tag]
                node["anyOf"] = node.pop("oneOf")
                return

    def list_keys(self, node: Node) -> None:
        """Turns `propertyNames` into the `properties` or the `patternProperties` that it allows."""
        if "propertyNames" not in node:
            return
        names = self._alternatives(node["propertyNames"])
        listed, patterns = node.get("properties", {}), node.get("patternProperties", {})
        are_literals = all(type(x) is dict and x.keys() <= {"type", "enum", "const"} for x in names)
        keys = self._values(node["propertyNames"]) if are_literals and not patterns else None
        pattern = None if len(names) > 1 or listed or patterns else _key_pattern(names[0])
        value = node.get("additionalProperties", True)
        if keys is not None:
            value = self._reference_to(value)  # Copies within copies would grow exponentially.
            allowed = (key if isinstance(key, str) else json.dumps(key) for key in keys)
            node["properties"] = {key: listed.get(key, value) for key in allowed}
            node["additionalProperties"] = False
        elif pattern:
            node["patternProperties"] = {pattern: value}
            node["additionalProperties"] = False
        elif names[0] not in (True, {}, {"type": "string"}):
            return  # It stays, for llguidance to refuse.
        del node["propertyNames"]

    def mark_unique_items(self, node: Node) -> None:
        """No grammar can say that items differ, so `UniqueItems` does. It is told their values."""
        if node.pop("uniqueItems", False):
            values = None if "prefixItems" in node else self._values(node.get("items", True))
            node[UNIQUE] = True
            if values and len(values) <= MAX_LISTED_VALUES:
                node[UNIQUE] = values
                node["maxItems"] = min(node.get("maxItems", len(values)), len(values))

    def _tells_apart(self, tag: str, branches: list[list[Node]]) -> bool:
        taken: set[Any] = set()
        for branch in branches:
            own = set()
            for each in branch:
                values = self._values(each.get("properties", {}).get(tag, True))
                if values is None or each.get("type", "object") != "object":
                    return False
                if any(isinstance(value, list | dict) for value in values):
                    return False
                own.update(values)
            if own & taken:
                return False
            taken |= own
        return True

    def _alternatives(self, schema: Schema) -> list[Schema]:
        """The schemas that a reference, or a union with no other keywords, stands for."""
        found = [schema]
        for _ in range(MAX_UNION_DEPTH):
            parts = [part for each in found for part in self._parts(each)]
            self._spend(len(parts))
            if list(map(id, parts)) == list(map(id, found)):
                break
            found = list({id(part): part for part in parts}.values())
        return found or [False]

    def _parts(self, schema: Schema) -> list[Schema]:
        keywords = set(schema) if isinstance(schema, dict) else None
        if keywords == {"$ref"}:
            return [target_of(schema, self._root)]
        if keywords in ({"anyOf"}, {"oneOf"}):
            return schema.get("anyOf", schema.get("oneOf"))
        return [schema]

    def _values(self, schema: Schema) -> list[Any] | None:
        """The values that a schema lists, or has few enough of to list. It admits no others."""
        values: dict[str, Any] = {}
        for each in self._alternatives(schema):
            if not isinstance(each, dict) or (own := _own_values(each)) is None:
                return None
            for value in own:
                values[text := json.dumps(value)] = value
                self._spend(1 + len(text) // 16)
        return list(values.values())

    def _reference_to(self, schema: Schema) -> Node:
        name = str(len(self._root["$defs"]))
        self._root["$defs"][name] = schema
        return {"$ref": DEFINITIONS + name}

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise ValueError(f"its unions, sets and keys refer to over {MAX_WORK:,} values")


def _unwrapped(schema: Node) -> Node:
    """OpenAI's `response_format`, and the object in it, are often passed for the schema."""
    for name in "json_schema", "schema":
        is_wrapper = schema.get("type") == "json_schema" or not schema.keys() & CONSTRAINING
        if is_wrapper and isinstance(schema.get(name), dict):
            schema = schema[name]
    return schema


def _check_constrains(schema: Node) -> None:
    """Refuses fields that are written as if they were keywords, as in {"age": "integer"}."""
    others = [name for name in schema if name not in CONSTRAINING and name != "x-guidance"]
    if schema.keys() & CONSTRAINING:
        others = [name for name in others if not ANNOTATION.fullmatch(name)]
    if others and not schema.keys() & SHAPING:
        raise ValueError(
            f"it constrains nothing by {others[0]!r:.60}, which is no keyword that does; "
            'fields go in {"type": "object", "properties": {"name": {"type": "string"}}}'
        )


def _key_pattern(names: Schema) -> str | None:
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    keywords = names.keys() - {"type"}
    if keywords == {"pattern"}:
        return names["pattern"]
    if keywords == {"format"} and (pattern := formats.KEY_PATTERNS.get(names["format"])):
        return f"^{pattern}$"
    if keywords and keywords <= {"minLength", "maxLength"}:
        return f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _own_values(node: Node) -> list[Any] | None:
    if "const" in node:
        return [node["const"]]
    if "enum" in node:
        return node["enum"]
    if node.get("type") in ("boolean", "null"):
        return [None] if node["type"] == "null" else [False, True]
    if node.get("type") != "integer":
        return None
    low = node.get("minimum", node.get("exclusiveMinimum", 0.5) + 1)
    high = node.get("maximum", node.get("exclusiveMaximum", 0.5) - 1)
    step = node.get("multipleOf", 1)
    if {type(low), type(high), type(step)} != {int} or step < 1 or high - low > MAX_LISTED_VALUES:
        return None
    return [number for number in range(low, high + 1) if number % step == 0]


def _drop_look_around(node: Node) -> None:
    """Leaves out a union's branches that cannot be enforced, such as a decimal in a string."""
    branches = node.get("anyOf", ())
    kept = [x for x in branches if not (x and x is not True and _looks_around(x))]
    if kept:
        node["anyOf"] = kept


def _looks_around(node: Node) -> bool:
    return bool(LOOK_AROUND.search(node.get("pattern", "")))


def _narrow_format(node: Node) -> None:
    if pattern := formats.PATTERNS.get(node.get("format", "")):
        del node["format"]
        if "pattern" in node:
            node["allOf"] = [*node.get("allOf", ()), {"pattern": node["pattern"]}]
        node["pattern"] = f"^{pattern}$"
        if pattern == formats.PATTERNS["hostname"]:
            node["maxLength"] = min(node.get("maxLength", math.inf), formats.LONGEST_HOSTNAME)
