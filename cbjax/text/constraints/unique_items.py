"""Enforces `uniqueItems`, which no grammar can, by banning the tokens that would repeat an item.

The same goes for the keys of an object with `minProperties`, since a repeated key counts once.
"""

import bisect
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import regex

from cbjax.text.constraints.references import Node, applicable, subschemas
from cbjax.text.constraints.vocabulary import BLANKS, Vocabulary
from cbjax.text.replies.reply_format import ReplyFormat

UNIQUE = "x-unique"  # In a narrowed schema: true, or all the values that an item can have.
LONGEST_TOKEN = 128  # In bytes. A longer one that repeats an item is an error, and not banned.
NUMBER_ENDS = [bytes([byte]) for byte in b",]" + BLANKS]


def needs_unique_items(root: Node) -> bool:
    return any(UNIQUE in node or node.get("minProperties", 0) > 1 for node in subschemas(root))


@dataclasses.dataclass
class Container:
    """An array or an object that the output has opened. An object's items are its keys.

    Attributes:
        schemas: All that may apply to it, in any branch of a union.
        start: Where its current item starts in the text. None while an object is at a value.
        unused: The texts of the values that are left for items, sorted, if the schema lists them.
        dead_ends: By an item's text so far, what it could go on with only to be a repeat.
    """

    schemas: list[Node]
    is_array: bool
    is_unique: bool
    start: int | None
    unused: list[bytes] | None
    count: int = 0
    key: str = ""
    used: dict[str, bytes] = dataclasses.field(default_factory=dict)  # Texts, by their values.
    dead_ends: dict[bytes, list[bytes]] = dataclasses.field(default_factory=dict)

    def schemas_of_value(self) -> list[Any]:
        if self.is_array:
            listed = (x.get("prefixItems", [])[self.count :] for x in self.schemas)
            return [
                (own or [x.get("items")])[0] for own, x in zip(listed, self.schemas, strict=True)
            ]
        values = [
            x.get("properties", {}).get(self.key, x.get("additionalProperties"))
            for x in self.schemas
        ]
        return values + [y for x in self.schemas for y in x.get("patternProperties", {}).values()]

    def add(self, text: bytes, vocabulary: Vocabulary) -> bool:
        """Notes a finished item, and returns whether it is new."""
        value = _value_of(text)
        is_new = value not in self.used
        self.used[value] = text
        if self.unused is None:
            dead_ends = self._endings(text)
        else:
            self.unused = [other for other in self.unused if other != text]
            self.dead_ends = {}
            dead_ends = [end for x in self.used.values() for end in self._beginnings(x)]
        for end in dead_ends:
            for at in range(max(len(end) - LONGEST_TOKEN, 0), len(end)):
                if next(vocabulary.starting_with(end[at:]), None) is not None:
                    self.dead_ends.setdefault(end[:at], []).append(end[at:])
        return is_new

    def _endings(self, text: bytes) -> list[bytes]:
        if text in (b"0", b"-0"):  # No digit can follow a zero.
            return [b"0", b"-0"] if self._has_only_integers else [text + x for x in NUMBER_ENDS]
        if text in (b"true", b"false", b"null"):
            return [text[:1]]
        return [text + end for end in NUMBER_ENDS] if text[-1:].isdigit() else [text]

    def _beginnings(self, text: bytes) -> list[bytes]:
        assert self.unused is not None
        for length in range(1, len(text) + 1):
            index = bisect.bisect_left(self.unused, text[:length])
            if not any(x.startswith(text[:length]) for x in self.unused[index : index + 1]):
                return [b"0", b"-0"] if text in (b"0", b"-0") else [text[:length]]
        return self._endings(text)

    @property
    def _has_only_integers(self) -> bool:
        return all(
            x and x is not True and x.get("type") != "number" for x in self.schemas_of_value()
        )


class UniqueItems:
    """The guard against repeated items in one sample's JSON, which it reads as it comes."""

    def __init__(self, root: Node, vocabulary: Vocabulary) -> None:
        self._root, self._vocabulary = root, vocabulary
        self._text = bytearray()  # Without the blanks between values.
        self._open: list[Container] = []
        self._in_string = self._is_escaped = False
        self.failure: str | None = None

    def read(self, text: bytes) -> None:
        """Text after the JSON's end is passed over."""
        try:
            for byte in text:
                if self._open or not self._text:
                    self._read(byte)
        except (ValueError, IndexError, RecursionError) as error:  # `x-guidance` can break JSON.
            self.failure = self.failure or f"its items could not be read to compare them: {error}"

    def banned_tokens(self) -> Iterator[int]:
        for container in self._open:
            if container.start is not None and container.dead_ends:
                for rest in container.dead_ends.get(bytes(self._text[container.start :]), ()):
                    yield from self._vocabulary.starting_with(rest)
                    if not self._in_string:
                        yield from self._vocabulary.starting_after_blanks_with(rest)

    def _read(self, byte: int) -> None:
        if self._in_string:
            self._in_string = self._is_escaped or byte != ord('"')
            self._is_escaped = not self._is_escaped and byte == ord("\\")
        elif byte in BLANKS:
            return
        elif byte in b"[{":
            self._enter(is_array=byte == ord("["))
        elif byte in b":,]}":
            self._end_item(byte)
        else:
            self._in_string = byte == ord('"')
        self._text.append(byte)

    def _enter(self, is_array: bool) -> None:
        around = self._open[-1].schemas_of_value() if self._open else [self._root]
        schemas = applicable(around, self._root)
        marks = [x[UNIQUE] for x in schemas if UNIQUE in x and is_array]
        counts_keys = not is_array and any(x.get("minProperties", 0) > 1 for x in schemas)
        unused = None
        if marks and True not in marks:
            unused = sorted({_text_of(value) for values in marks for value in values})
        is_unique = bool(marks) or counts_keys
        self._open.append(Container(schemas, is_array, is_unique, len(self._text) + 1, unused))

    def _end_item(self, mark: int) -> None:
        container = self._open[-1]
        if container.start is not None and container.start < len(self._text):
            if not container.is_array:
                container.key = json.loads(self._text[container.start :])
            if container.is_unique:
                item = bytes(self._text[container.start :])
                if not container.add(item, self._vocabulary):
                    self.failure = f"the output repeats {item.decode():.60} where none may repeat"
            container.count += 1
        container.start = len(self._text) + 1 if mark == ord(",") else None
        if mark in b"]}":
            self._open.pop()


class ReplyGuard:
    """The guard against repeated items in a reply's answer, or in its one call.

    `schema` is the answer's and `parameters` are the tools', of those that need a guard.
    """

    def __init__(
        self,
        form: ReplyFormat,
        schema: Node | None,
        parameters: Mapping[str, Node],
        vocabulary: Vocabulary,
    ) -> None:
        self._parser, self._vocabulary = form.parser(), vocabulary
        self._items = UniqueItems(schema, vocabulary) if schema else None
        self._tools = {
            regex.compile(form.first_call(tool)): parameters[tool.name]
            for tool in form.tools
            if tool.name in parameters
        }
        self._call_read: int | None = None  # Its characters so far, once its arguments have begun.

    @property
    def failure(self) -> str | None:
        return self._items.failure if self._items else None

    def banned_tokens(self) -> Iterable[int]:
        return self._items.banned_tokens() if self._items else ()

    def follow(self, token_ids: Iterable[int]) -> None:
        # A token may be part of a character, whose bytes then pass through the parser unchanged.
        text = self._vocabulary.text_of(token_ids).decode(errors="surrogateescape")
        text = self._parser.push(text, is_last=False).content
        if call := self._parser.call_so_far:
            text = self._new_arguments(call)
        if self._items:
            self._items.read(text.encode(errors="surrogateescape"))

    def _new_arguments(self, call: str) -> str:
        if self._call_read is None:
            for pattern, schema in self._tools.items():
                opening = pattern.search(call)
                if opening and call[opening.end() :].lstrip().startswith("{"):
                    self._items, self._call_read = (
                        UniqueItems(schema, self._vocabulary),
                        opening.end(),
                    )
        if self._call_read is None:
            return ""
        new, self._call_read = call[self._call_read :], len(call)
        return new


def _text_of(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _value_of(text: bytes) -> str:
    """One spelling for all the texts that JSON Schema takes to be equal, such as 1 and 1.0."""

    def number(digits: str) -> float:
        return float(digits) + 0.0

    return json.dumps(json.loads(text, parse_int=number, parse_float=number), sort_keys=True)
