"""Removes the nulls that Arrow pads objects with.

Arrow gives all objects of a column the same keys, with null where a row had none. So a tool's
schema comes to list the arguments of every other tool, also in JSON that was written from a table.
"""

from typing import Any

# Keywords of JSON Schema whose values are data, and those whose keys are names.
DATA = frozenset({"const", "default", "enum", "examples"})
NAMED = frozenset({"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"})
ANNOTATIONS = frozenset({"title", "description"})


def without_nulls(value: Any) -> Any:
    """A copy in which no object has a null, at any depth. Lists keep theirs."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def schema_without_padding(value: Any) -> Any:
    """The same for a JSON schema or what holds some, in which `const` and `default` can be null.

    A null default is kept, unless other nulls show that the value was padded and its type has none.
    """
    stripped = _strip(value, keeps_defaults=True)
    return value if stripped == value else _strip(value, keeps_defaults=False)


def _strip(node: Any, keeps_defaults: bool, has_names: bool = False) -> Any:
    if isinstance(node, list):
        return [_strip(item, keeps_defaults) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, item in node.items():
        if key in DATA and not has_names:
            is_kept = keeps_defaults and key == "default"
            if item is not None or is_kept or _means_null(key, node):
                kept[key] = item
        elif item is not None:
            kept[key] = _strip(item, keeps_defaults, key in NAMED and not has_names)
    return kept


def _means_null(key: str, schema: dict[str, Any]) -> bool:
    """Whether the rest of the schema agrees with a null under this keyword."""
    if key == "const":
        rest = {name for name, item in schema.items() if item is not None} - ANNOTATIONS
        return not rest or schema.get("type") == "null"
    return key == "default" and _admits_null(schema)


def _admits_null(schema: Any) -> bool:
    match schema:
        case {"type": "null"}:
            return True
        case {"type": list(kinds)}:
            return "null" in kinds
        case {"anyOf": list(options)}:
            return any(map(_admits_null, options))
    return False
