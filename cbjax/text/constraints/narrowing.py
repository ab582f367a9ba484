"""Rewrites a JSON schema as one that llguidance enforces exactly.

Whatever the result admits, the user's schema admits too. Where the two differ, the result is the
narrower one, and a schema for which there is no such result is refused.
"""

import json
import re
from typing import Any

from cbjax.text.constraints import formats
from cbjax.text.constraints.numbers import narrow_numbers
from cbjax.text.constraints.references import (
    CONSTRAINING,
    Schema,
    flattened,
    subschemas,
    target_of,
)
from cbjax.text.constraints.unique_items import UNIQUE

Node = dict[str, Any]

LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
MAX_LISTED_VALUES = 1024
MAX_UNION_DEPTH = 8


def narrowed(schema: Node) -> Node:
    schema = _unwrapped(schema)
    if schema.keys() - {"x-guidance"} and not schema.keys() & CONSTRAINING:
        raise ValueError(
            f"it constrains nothing, since {next(iter(schema))!r:.60} is no keyword that does; "
            'fields go in {"type": "object", "properties": {"name": {"type": "string"}}}'
        )
    root = flattened(schema)
    nodes = list(subschemas(root))
    # These read other parts of the schema, so they go ahead of those that rewrite each part.
    for step in _narrow_tagged_union, _narrow_keys, _mark_unique_items:
        for node in nodes:
            step(node, root)
    for node in nodes:
        _drop_look_around(node)
        _narrow_format(node)
        narrow_numbers(node)
    if not isinstance(options := schema.get("x-guidance", {}), dict):
        raise ValueError(f"x-guidance must be an object, not {options!r:.60}")
    return root | {"x-guidance": options}


def _unwrapped(schema: Node) -> Node:
    """OpenAI's `response_format`, and the object in it, are often passed for the schema."""
    for name in "json_schema", "schema":
        is_wrapper = schema.get("type") == "json_schema" or not schema.keys() & CONSTRAINING
        if is_wrapper and isinstance(schema.get(name), dict):
            schema = schema[name]
    return schema


def _narrow_tagged_union(node: Node, root: Node) -> None:
    """With its tag required, a value can match only one branch, so `anyOf` means `oneOf`."""
    if "oneOf" not in node or "anyOf" in node:
        return
    branches = [_alternatives(branch, root) for branch in node["oneOf"]]
    objects = [each for branch in branches for each in branch]
    if not objects or not all(isinstance(each, dict) for each in objects):
        return
    for tag in objects[0].get("properties", ()):
        if _tells_apart(tag, branches, root):
            for each in objects:
                each.setdefault("type", "object")
                if tag not in each.get("required", ()):
                    each["required"] = [*each.get("required", ()), tag]
            node["anyOf"] = node.pop("oneOf")
            return


def _tells_apart(tag: str, branches: list[list[Node]], root: Node) -> bool:
    taken: set[Any] = set()
    for branch in branches:
        own = set()
        for each in branch:
            values = _values(each.get("properties", {}).get(tag, True), root)
            if values is None or each.get("type", "object") != "object":
                return False
            if any(isinstance(value, list | dict) for value in values):
                return False
            own.update(values)
        if own & taken:
            return False
        taken |= own
    return True


def _narrow_keys(node: Node, root: Node) -> None:
    """Turns `propertyNames` into the `properties` or the `patternProperties` that it allows."""
    if "propertyNames" not in node:
        return
    names, *others = _alternatives(node["propertyNames"], root)
    listed, patterns = node.get("properties", {}), node.get("patternProperties", {})
    value = node.get("additionalProperties", True)
    if names in (True, {}, {"type": "string"}):
        del node["propertyNames"]
    elif (keys := _values(node["propertyNames"], root)) is not None and not patterns:
        allowed = [key if isinstance(key, str) else json.dumps(key) for key in keys]
        node["properties"] = {key: listed.get(key, value) for key in allowed}
        node["additionalProperties"] = False
        del node["propertyNames"]
    elif not (others or listed or patterns) and (pattern := _key_pattern(names)):
        node["patternProperties"] = {pattern: value}
        node["additionalProperties"] = False
        del node["propertyNames"]


def _key_pattern(names: Schema) -> str | None:
    keywords = names.keys() - {"type"} if names and names.get("type", "string") == "string" else ()
    if keywords == {"pattern"}:
        return names["pattern"]
    if keywords == {"format"} and (pattern := formats.KEY_PATTERNS.get(names["format"])):
        return f"^{pattern}$"
    if keywords and keywords <= {"minLength", "maxLength"}:
        return f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _mark_unique_items(node: Node, root: Node) -> None:
    """No grammar can say that items differ, so `UniqueItems` does. It is told their values."""
    if not node.pop("uniqueItems", False):
        return
    values = None if "prefixItems" in node else _values(node.get("items", True), root)
    node[UNIQUE] = values or True
    if values and len(values) <= MAX_LISTED_VALUES:
        node["maxItems"] = min(node.get("maxItems", len(values)), len(values))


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


def _alternatives(schema: Schema, root: Node) -> list[Schema]:
    """The schemas that a reference, or a union with no other keywords, stands for."""
    found = [schema]
    for _ in range(MAX_UNION_DEPTH):
        found = list({id(x): x for each in found for x in _parts(each, root)}.values())
    return found or [False]


def _parts(schema: Schema, root: Node) -> list[Schema]:
    keywords = set(schema) if isinstance(schema, dict) else None
    if keywords == {"$ref"}:
        return [target_of(schema, root)]
    if keywords in ({"anyOf"}, {"oneOf"}):
        return schema.get("anyOf", schema.get("oneOf"))
    return [schema]


def _values(schema: Schema, root: Node) -> list[Any] | None:
    """The values that a schema lists, or has few enough of to list. It admits no others."""
    values: dict[str, Any] = {}
    for each in _alternatives(schema, root):
        if not isinstance(each, dict) or (own := _own_values(each)) is None:
            return None
        values |= {json.dumps(value): value for value in own}
    return list(values.values())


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
