"""Takes a record of a job's input apart: its prompt, its sampling fields, and its columns."""

import contextlib
import dataclasses
import difflib
import enum
import functools
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple, Self

from cbjax.jobs.behaviours import NEWEST, Behaviours
from cbjax.jobs.conversations import read_messages, spells_a_chat
from cbjax.jobs.padding import schema_without_padding, without_nulls
from cbjax.jobs.records import TextRow, column, folded, from_json
from cbjax.sampling import FOREIGN_NAMES, PYTHON_ONLY, SamplingParams, with_integer_keys
from cbjax.text.prompts import Prompt

PROMPT_FIELDS = "prompt", "prompt_ids", "messages"
ADAPTER = "adapter"  # A sampling column of any job that has adapters.
CHAT_COLUMNS = "system", "tools", "image", "images"
SAMPLING_FIELDS = (
    frozenset(field.name for field in dataclasses.fields(SamplingParams)) - PYTHON_ONLY
)
OUR_NAMES = {theirs: ours for theirs, ours in FOREIGN_NAMES.items() if theirs not in CHAT_COLUMNS}
OUR_NAMES |= dict.fromkeys(
    ("sampling", "sampling_params"), "fields such as temperature, beside the prompt"
)
LONGEST_NEAR_MISS = 40
COUNTS = "max_new_tokens", "min_new_tokens", "n", "seed", "top_k"
THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")  # As much of Europe writes them.


class ChatText(enum.StrEnum):
    """What to do with a prompt's text that spells out a conversation."""

    PARSE = "parse"
    KEEP = "keep"


@dataclasses.dataclass(frozen=True)
class Columns:
    """What the flags say about the input's columns. None stands for a flag that is not given."""

    prompt: str | None = None
    sampling: Collection[str] | None = None
    chat: Collection[str] = CHAT_COLUMNS
    chat_text: ChatText | None = None
    has_adapters: bool = False

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return PROMPT_FIELDS if self.prompt is None else (self.prompt,)

    def chat_value(self, record: dict[str, Any], name: str) -> Any:
        """The record's value in one of `CHAT_COLUMNS`, unless that is data or is the prompt."""
        if name not in self.chat or name in map(folded, self.prompt_names):
            return None
        return column(record, name)


class Entry(NamedTuple):
    """One record of the input. `carried` goes to the output."""

    prompt: Prompt
    sampling: dict[str, Any]
    carried: dict[str, Any]

    @classmethod
    def parse(cls, record: Any, columns: Columns, behaviours: Behaviours = NEWEST) -> Self:
        """Tables write null where a row has no value, so null counts as absent."""
        if isinstance(record, str):
            text = _prompt_value("prompt", record, columns.chat_text, behaviours)
            return cls(text, {}, {"prompt": record})
        if not isinstance(record, dict):
            raise ValueError(
                f"it must be an object with prompt, prompt_ids or messages, not {record!r:.40}"
            )
        prompt = _prompt(record, columns, behaviours)
        taken = set(map(folded, columns.prompt_names))
        others = [x for x, value in record.items() if value is not None and folded(x) not in taken]
        if columns.sampling is None:
            _check_unambiguous(others)
        else:
            _check_spelling(others, set(columns.sampling).difference(map(folded, record)))
        sampling = {
            name: _sampling_value(name, value, isinstance(record, TextRow))
            for name in columns.sampling or ()
            if name != ADAPTER and (value := column(record, name)) is not None
        }
        if ADAPTER in map(folded, others):
            sampling |= _adapter_field(column(record, ADAPTER), columns, behaviours)
        return cls(prompt, sampling, record)


def parse_sampling_columns(text: str) -> list[str]:
    """The value of `--sampling-columns`."""
    names = _listed(text)
    for name in sorted(set(names) - SAMPLING_FIELDS - {ADAPTER}):
        advice = f"use {OUR_NAMES[name]}" if name in OUR_NAMES else "list those that are, or none"
        raise ValueError(f"{name!r} is not a sampling field; {advice}")
    return names


def parse_chat_columns(text: str) -> list[str]:
    """The value of `--chat-columns`."""
    names = _listed(text)
    if not set(names) <= set(CHAT_COLUMNS):
        raise ValueError("list some of system, tools, image and images, or give none")
    return names


def plain_sampling_value(name: str, value: Any) -> Any:
    """A sampling field's value, without what JSON and pandas do to it."""
    if name == "logit_bias" and isinstance(value, dict):
        return with_integer_keys(without_nulls(value))
    # pandas writes a column of integers as floats, if it has gaps.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(text: str) -> list[str]:
    names = set(map(folded, text.split(",")))
    return [] if names == {"none"} else sorted(names)


def _adapter_field(value: Any, columns: Columns, behaviours: Behaviours) -> dict[str, Any]:
    """Returns the sampling field that a row's `adapter` makes, if that column is no data."""
    if columns.has_adapters or ADAPTER in (columns.sampling or ()):
        # A table's reader makes numbers of names such as a checkpoint's step.
        name = plain_sampling_value(ADAPTER, value)
        return {} if name == "" else {ADAPTER: str(name) if type(name) is int else name}
    if behaviours.notices_adapter_column and columns.sampling is None:
        raise ValueError(
            "its adapter could name a LoRA adapter, or be data; pass --adapter NAME=PATH for "
            "each adapter, or pass --sampling-columns none if it is data"
        )
    return {}


def _check_unambiguous(names: list[str]) -> None:
    """A data set may have a `temperature` or `choices` of its own, which no sampler should see."""
    as_data = "or pass --sampling-columns none if it is data"
    for name in names:
        if ours := OUR_NAMES.get(folded(name)):
            raise ValueError(f"{name} is not a field here: use {ours}, {as_data}")
    if fields := [name for name in map(folded, names) if name in SAMPLING_FIELDS]:
        raise ValueError(
            f"its {' and '.join(fields)} could be for sampling, or data; "
            f"pass --sampling-columns {','.join(fields)} to sample with it, {as_data}"
        )
    _check_spelling(names, SAMPLING_FIELDS)


def _check_spelling(names: list[str], expected: Collection[str]) -> None:
    for name in names:
        if (meant := _near_miss(folded(name)[:LONGEST_NEAR_MISS])) in expected:
            raise ValueError(
                f"its {name!r:.60} looks like {meant}; rename it, "
                f"or pass --sampling-columns without {meant} if it is data"
            )


def _prompt(record: dict[str, Any], columns: Columns, behaviours: Behaviours) -> Prompt:
    names = columns.prompt_names
    given = {
        name: _prompt_value(folded(name), value, columns.chat_text, behaviours)
        for name in names
        if (value := column(record, name)) is not None
    }
    if not given and (empty := [x for x in record if folded(x) in map(folded, names)]):
        raise ValueError(f"its {' and '.join(empty)} has no value; fill it in, or delete the row")
    if not given:
        raise ValueError(
            f"it needs {' or '.join(names)}, and has {list(record)!r:.200}; "
            "name the prompt's column with --prompt-column"
        )
    if given.keys() == {"prompt", "messages"} and _repeats(given["prompt"], given["messages"]):
        return given["messages"]
    if len(given) > 1:
        raise ValueError(f"it has {' and '.join(given)}; choose one with --prompt-column")
    return given.popitem()[1]


def _prompt_value(name: str, value: Any, chat_text: ChatText | None, behaviours: Behaviours) -> Any:
    """Text stays text, unless its column's name or `--chat-text` calls for a list."""
    if name == "messages":
        return read_messages(value, behaviours)
    if name == "prompt_ids":
        ids = from_json(name, value)
        if not isinstance(ids, list) or not all(isinstance(item, int) for item in ids):
            raise ValueError(f"prompt_ids must be a list of token ids, not {value!r:.60}")
        return ids
    is_chat = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if behaviours.notices_chats_in_text and spells_a_chat(value):
        if chat_text is None:
            raise ValueError(
                f"its {name} is text that spells out a conversation; pass --chat-text parse to "
                "read it as one, or --chat-text keep to send the text as it stands"
            )
        is_chat = chat_text is ChatText.PARSE
    return read_messages(value, behaviours) if is_chat else value


def _repeats(prompt: Prompt, messages: list[dict[str, Any]]) -> bool:
    """Whether the prompt only copies a part of the conversation, as in many fine-tuning sets."""
    if isinstance(prompt, str):
        return prompt.strip() in (str(message.get("content")).strip() for message in messages)
    return isinstance(prompt, list) and prompt == messages[: len(prompt)]


def _sampling_value(name: str, value: Any, is_cell: bool) -> Any:
    if is_cell:
        value = _from_cell(name, value)
    if name in ("json_schema", "chat_template_kwargs"):
        value = schema_without_padding(from_json(name, value))
    return plain_sampling_value(name, value)


def _from_cell(name: str, text: str) -> Any:
    """A spreadsheet's cell has a number, TRUE or FALSE, JSON, or the field's own text."""
    if name == "regex":
        return text
    if name == "stop":
        with contextlib.suppress(ValueError):
            if isinstance(stops := json.loads(text), list):
                return stops
        return text
    if name in COUNTS and THOUSANDS.fullmatch(text.strip()):
        raise ValueError(
            f"the point in its {name} {text!r} could mark thousands; write only digits"
        )
    if folded(text) in ("true", "false"):
        return folded(text) == "true"
    for read in int, float, json.loads:
        with contextlib.suppress(ValueError):
            return read(text)
    raise ValueError(
        f"its {name} {text!r:.60} is not TRUE, FALSE, JSON or a number such as 0.7 or 1000"
    )


@functools.lru_cache(1024)
def _near_miss(name: str) -> str | None:
    """The sampling field that this may be a misspelling of."""
    close = difflib.get_close_matches(name, SAMPLING_FIELDS, 1, 0.85)
    return close[0] if close and name not in SAMPLING_FIELDS else None
