"""Copies a JSON schema into a form in which every reference is `#/$defs/N`."""

from collections.abc import Callable, Iterator
from typing import Any

Node = dict[str, Any]
Schema = Any  # A node, True or False.

MAX_REFERENCE_DEPTH = 256
MAX_NESTING = 50
DEFINITIONS = "#/$defs/"

# Keywords, by the form of their values.
ONE_SCHEMA = {"items", "additionalProperties", "propertyNames"}
LISTED_SCHEMAS = {"prefixItems", "anyOf", "oneOf", "allOf"}
NAMED_SCHEMAS = {"properties", "patternProperties"}
PLAIN = {
    *("type", "const", "enum", "pattern", "format", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "required", "uniqueItems"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
}
# These are kept for llguidance to refuse.
UNSUPPORTED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
}
CONSTRAINING = {"$ref", *ONE_SCHEMA, *LISTED_SCHEMAS, *NAMED_SCHEMAS, *PLAIN, *UNSUPPORTED}


def flattened(schema: Node) -> Node:
    """The copy has only the keywords that constrain, and the definitions that are used."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    root = DRAFT202012.create_resource(schema)
    numbers: dict[int, int] = {}  # By the identity of each schema that is referred to.
    targets: list[Any] = []
    referred_to: dict[int, list[int]] = {-1: []}

    def copy(node: Schema, resolver: Any, found: list[int], nesting: int) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise ValueError(f"a schema must be an object, and one is {node!r:.60}")
        if nesting > MAX_NESTING:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        if nesting and isinstance(node.get("$id"), str):
            resolver = resolver.in_subresource(DRAFT202012.create_resource(node))
        result = _with_children(node, lambda child: copy(child, resolver, found, nesting + 1))
        if "$ref" in node:
            try:
                target = resolver.lookup(node["$ref"])
            except (Unresolvable, TypeError, AttributeError, ValueError) as error:
                raise ValueError(f"its $ref {node['$ref']!r:.200} leads nowhere") from error
            found.append(numbers.setdefault(id(target.contents), len(targets)))
            if found[-1] == len(targets):
                targets.append(target)
            result["$ref"] = f"{DEFINITIONS}{found[-1]}"
        return result

    if not isinstance(schema.get("$id", ""), str):
        raise ValueError("its $id must be a string")
    registry = Registry().with_resource(root.id() or "", root)
    result = copy(schema, _crawled(registry).resolver(root.id() or ""), referred_to[-1], 0)
    definitions = {}
    for number, target in enumerate(targets):  # The list grows on the way.
        found = referred_to[number] = []
        definitions[str(number)] = copy(target.contents, target.resolver, found, 0)
    _check_depth(referred_to)
    return result | {"$defs": definitions}


def subschemas(schema: Schema) -> Iterator[Node]:
    """Every object among a flattened schema and its parts, each ahead of its own parts."""
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += (node[name] for name in node.keys() & ONE_SCHEMA)
            for name in node.keys() & LISTED_SCHEMAS:
                pending += node[name]
            for name in node.keys() & {*NAMED_SCHEMAS, "$defs"}:
                pending += node[name].values()


def target_of(node: Node, root: Node) -> Schema:
    return root["$defs"][node["$ref"].removeprefix(DEFINITIONS)]


def applicable(schemas: list[Schema], root: Node) -> list[Node]:
    """These schemas, and all that may apply to the same value through references and unions."""
    found: dict[int, Node] = {}
    pending = list(schemas)
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            pending += [target_of(node, root)] if "$ref" in node else []
            pending += (part for name in ("anyOf", "oneOf", "allOf") for part in node.get(name, ()))
    return list(found.values())


def _crawled(registry: Any) -> Any:
    """Knows each `$id` and `$anchor`. Otherwise, every reference to one would search for it."""
    try:
        return registry.crawl()
    except (TypeError, AttributeError, ValueError):
        # Draft 7's list of `items` is malformed to it. Pointers still resolve, and `copy` names
        # anything else that is wrong.
        return registry


def _with_children(node: Node, copy: Callable[[Schema], Schema]) -> Node:
    if isinstance(node.get("items"), list):  # The spelling of draft 7.
        node = node | {"prefixItems": node["items"], "items": node.get("additionalItems", True)}
    result = {}
    for name, value in node.items():
        if name in ONE_SCHEMA:
            result[name] = copy(value)
        elif name in LISTED_SCHEMAS:
            result[name] = [copy(part) for part in _expect(name, value, list)]
        elif name in NAMED_SCHEMAS:
            result[name] = {key: copy(part) for key, part in _expect(name, value, dict).items()}
        elif name in PLAIN or name in UNSUPPORTED:
            result[name] = True if name in UNSUPPORTED else _plain(name, value)
    return result


def _plain(name: str, value: Any) -> Any:
    """Checks the type of each keyword that narrowing reads."""
    if name in ("enum", "required"):
        return _expect(name, value, list)
    if name in ("pattern", "format"):
        return _expect(name, value, str)
    kinds = (int, float, bool) if name.startswith(("exclusive", "unique")) else (int, float)
    if name not in ("type", "const") and type(value) not in kinds:
        raise ValueError(f"{name} must be a number, not {value!r:.60}")
    return value


def _expect(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {value!r:.60}")
    return value


def _check_depth(referred_to: dict[int, list[int]]) -> None:
    """Follows references as llguidance does: depth first, and each one once."""
    path, seen = [iter(referred_to[-1])], set()
    while path:
        number = next(path[-1], None)
        if number is None:
            path.pop()
        elif number not in seen:
            if len(path) > MAX_REFERENCE_DEPTH:
                raise ValueError(f"it has a chain of over {MAX_REFERENCE_DEPTH} references")
            seen.add(number)
            path.append(iter(referred_to[number]))
