"""Narrows a schema's numbers to those that llguidance, which reads them as float64, gets right."""

import decimal
import math
from typing import Any

MAX_EXACT = 2**53  # Up to here, every integer is a float64.
MAX_BOUND = 9 * 10**18  # llguidance casts bounds to int64.
MAX_FLOAT_MULTIPLE = 10**15  # A float64 with more digits is not the multiple that was written.
OPEN_BOUND_DIGITS = 12


def narrow_numbers(node: dict[str, Any]) -> None:
    _check_literal([node.get("const"), node.get("enum")])
    kinds = node.get("type")
    is_integer = kinds == "integer" or (isinstance(kinds, list) and "number" not in kinds)
    if "multipleOf" in node and not (is_integer and isinstance(node["multipleOf"], int)):
        most = MAX_FLOAT_MULTIPLE * min(abs(node["multipleOf"]), 1)
        node.setdefault("minimum", -max(most, -2 * node.get("maximum", 0)))
        node.setdefault("maximum", max(most, 2 * node["minimum"]))
    limits = [_take_limit(node, "minimum", 1), _take_limit(node, "maximum", -1)]
    if any(MAX_BOUND / 10 < abs(limit) < MAX_BOUND for limit, _ in limits):
        # Unless the other side has a bound, llguidance makes one up, which would overflow.
        limits = [(min(max(limit, -MAX_BOUND), MAX_BOUND), is_open) for limit, is_open in limits]
    finite = [abs(limit) for limit, _ in limits if math.isfinite(limit)]
    for name, inward, (limit, is_open) in zip(("minimum", "maximum"), (1, -1), limits, strict=True):
        if not math.isfinite(limit):
            continue
        if abs(limit) >= MAX_EXACT:
            node[name] = _exact_within(limit, inward, is_open or not is_integer)
        elif is_open:
            # Digits could come so close to an open bound that they are parsed as it.
            scale = abs(limit) or min([1, *filter(None, finite)])
            node[name] = _just_inside(limit, inward, scale)
        else:
            node[name] = limit
    if not is_integer and not node.keys() & {"const", "enum"}:
        _admit_truncations(node)


def _admit_truncations(node: dict[str, Any]) -> None:
    """llguidance leaves out a number that a bound starts with, such as 0.9 below 0.95."""
    bounds = {name: node[name] for name in ("minimum", "maximum") if name in node}
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    missing = set()
    for bound in bounds.values():
        whole, _, fraction = format(decimal.Decimal(repr(bound)), "f").partition(".")
        missing |= {float(f"{whole}.{fraction[:end]}") for end in range(1, len(fraction))}
    if values := sorted(x for x in missing if low < x < high and not x.is_integer()):
        for name in bounds:
            del node[name]
        node["allOf"] = [*node.get("allOf", ()), {"anyOf": [bounds, {"enum": values}]}]


def _check_literal(value: Any) -> None:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and not abs(value) <= MAX_EXACT:
            raise ValueError(
                f"its literal {value!r:.60} is beyond ±2^53; make it a string, or use choices"
            )


def _take_limit(node: dict[str, Any], name: str, inward: int) -> tuple[float, bool]:
    """Removes both bounds of one side. Returns the tighter, and whether it is exclusive."""
    closed = node.pop(name, -inward * math.inf)
    exclusive = node.pop(f"exclusive{name.title()}", False)
    if isinstance(exclusive, bool):  # The spelling of draft 4.
        limit, is_open = closed, exclusive
    elif inward * exclusive >= inward * closed:
        limit, is_open = exclusive, True
    else:
        limit, is_open = closed, False
    if not inward * limit <= MAX_BOUND:
        raise ValueError(f"its {name} of {limit!r:.60} is beyond ±{MAX_BOUND:.0e}; use a string")
    return (-inward * MAX_BOUND if -math.inf < inward * limit < -MAX_BOUND else limit), is_open


def _exact_within(limit: float, inward: int, needs_margin: bool) -> int:
    rounded = float(limit)
    if inward * rounded < inward * limit:
        rounded = math.nextafter(rounded, inward * math.inf)
    return int(math.nextafter(rounded, inward * math.inf) if needs_margin else rounded)


def _just_inside(limit: float, inward: int, scale: float) -> float:
    exponent = min(math.floor(math.log10(scale)) - OPEN_BOUND_DIGITS, 0)
    inside = float(decimal.Decimal(repr(limit)) + decimal.Decimal(inward).scaleb(exponent))
    return inside if inside != limit else math.nextafter(limit, inward * math.inf)
