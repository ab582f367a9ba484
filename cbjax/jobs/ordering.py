"""Moves lines that show each field's type to the top of a finished output.

Hugging Face's datasets takes the types of a file's columns from its first 10 MiB, and fails at a
later line that does not fit them: the first with an `error`, a call, or another input column.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cbjax.jobs.results import Results, read_lines, writing

HEAD_BYTES = 2**23  # Well within those 10 MiB, whatever the line endings.
# Arrow reads a column of such strings as timestamps, which no other string can be cast to.
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d(:\d\d){0,2}(Z|[+-]\d\d(:?\d\d)?)?)?")


class FieldType:
    """What has been seen at one place in the results, and below it.

    datasets reads a place whose objects differ in their keys as free JSON, which anything fits.
    """

    def __init__(self) -> None:
        self._kinds: set[type | re.Pattern[str]] = set()
        self._is_free = False
        self._fields: dict[str, FieldType] | None = None
        self._items: FieldType | None = None

    def add(self, value: Any) -> bool:
        """Takes a value in, and says whether it showed anything new."""
        if value is None or self._is_free:
            return False
        is_timestamp = isinstance(value, str) and TIMESTAMP.fullmatch(value)
        kind = TIMESTAMP if is_timestamp else type(value)
        is_new = kind not in self._kinds
        self._kinds.add(kind)
        if isinstance(value, dict):
            return self._add_fields(value) or is_new
        if isinstance(value, list):
            return self._add_items(value) or is_new
        return is_new

    def _add_fields(self, value: dict[str, Any]) -> bool:
        if self._fields is None:
            self._fields = {name: FieldType() for name in value}
        if value.keys() != self._fields.keys():
            self._is_free = True
            return True
        return sum(self._fields[name].add(item) for name, item in value.items()) > 0

    def _add_items(self, items: list[Any]) -> bool:
        self._items = self._items or FieldType()
        one_of_each = {type(item): item for item in items}
        are_numbers = one_of_each.keys() <= {int, float}
        return sum(map(self._items.add, one_of_each.values() if are_numbers else items)) > 0


def put_types_first(results: Results) -> None:
    """Replaces the file in one step, and only if that is needed. Nothing may be appended after."""
    path = results.path
    if path.stat().st_size <= HEAD_BYTES:
        return
    first, is_needed = _lines_with_new_types(path)
    if not is_needed:
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.reordered")
    try:
        with writing(draft), draft.open("wb") as file:
            file.writelines(first.values())
            file.writelines(line for i, line in enumerate(_lines(path)) if i not in first)
            file.flush()
            os.fsync(file.fileno())
        results.check_untouched()
        shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _lines_with_new_types(path: Path) -> tuple[dict[int, bytes], bool]:
    """Those lines by their index, and whether moving them brings one into the head."""
    lines: dict[int, bytes] = {}
    results, start, is_needed = FieldType(), 0, False
    for index, line in enumerate(_lines(path)):
        if results.add(json.loads(line.decode(errors="surrogateescape"))):
            is_needed |= start >= HEAD_BYTES and index > len(lines)
            lines[index] = line
        start += len(line)
    return lines, is_needed


def _lines(path: Path) -> Iterator[bytes]:
    return (line.encode(errors="surrogateescape") for line in read_lines(path) if line.strip())
