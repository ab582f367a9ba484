"""A record of a job's input, in any format, and how its columns are found and written."""

import base64
import json
import re
from typing import Any

Record = tuple[str, Any]  # Its place, such as "prompts.jsonl, line 3", and its value.

SURROGATE = re.compile("[\ud800-\udfff]")
SIGNED = range(-(2**63), 2**63)  # The integers that pandas and datasets read exactly.
UNSIGNED_TOO = range(-(2**63), 2**64)


class TextRow(dict[str, str | None]):
    """A row of a CSV or TSV file, in which numbers and lists are text too."""


def folded(name: str) -> str:
    """A column's name as it is compared: without its case, or the blanks around it."""
    return name.strip().casefold()


def column(record: dict[str, Any], name: str) -> Any:
    """The value under this name, or under another spelling of it, or None."""
    if name in record:
        return record[name]
    wanted = folded(name)
    found = [own for own in record if folded(own) == wanted]
    if len(found) > 1:
        raise ValueError(f"both {found[0]!r} and {found[1]!r} could be its {name}; rename one")
    return record[found[0]] if found else None


def from_json(name: str, value: Any) -> Any:
    """The value of a list or an object, which tables often hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{name} is text that is not valid JSON ({error.msg}, character {error.pos + 1}): "
            f"{value!r:.60}"
        ) from error


def as_text(value: Any) -> str:
    """For `json.dumps`, the text of a value from Arrow that JSON has no type for."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def portable(value: Any, spells_out_unsigned: bool = False) -> Any:
    """A copy without the values for which datasets or pandas refuse a whole file.

    NaN becomes null. Infinity, an integer past 64 bits and a lone surrogate are spelt out as text.
    """
    integers = SIGNED if spells_out_unsigned else UNSIGNED_TOO
    text = json.dumps(value, ensure_ascii=False, default=as_text)
    return json.loads(
        SURROGATE.sub(lambda match: rf"\\u{ord(match[0]):04x}", text),
        parse_int=lambda digits: int(digits) if int(digits) in integers else digits,
        parse_constant=lambda word: None if word == "NaN" else word,
    )
