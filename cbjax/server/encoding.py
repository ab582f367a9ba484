"""Writes an answer as JSON, a piece at a time.

With logprobs, an answer can be gigabytes. Built whole, it would take that much memory, and one call
of the encoder would keep every other thread waiting. So its long lists are iterators.
"""

import dataclasses
import itertools
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

BLOCK_CHARACTERS = 2**16
ITEMS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class LazyList:
    """A list whose items are made one by one, and may hold iterators themselves."""

    items: Iterable[Any]


def encoded(content: Any) -> str:
    """All at once, for what is known to be small."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False, default=_as_list)


def blocks(content: Any) -> Iterator[str]:
    """The same text in blocks, of which only the last is shorter than `BLOCK_CHARACTERS`."""
    block, size = [], 0
    for piece in _pieces(content):
        block.append(piece)
        size += len(piece)
        if size >= BLOCK_CHARACTERS:
            yield "".join(block)
            block, size = [], 0
    yield "".join(block)


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{encoded(key)}:"
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, LazyList):
        yield "["
        for index, item in enumerate(value.items):
            yield "," if index else ""
            yield from _pieces(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for index, items in enumerate(iter(lambda: [*itertools.islice(value, ITEMS_AT_ONCE)], [])):
            yield ("," if index else "") + encoded(items)[1:-1]
            time.sleep(0)  # Hands the GIL to the engine's thread, if that is waiting for it.
        yield "]"
    else:
        yield encoded(value)


def _as_list(value: Any) -> list[Any]:
    return list(value.items if isinstance(value, LazyList) else value)
