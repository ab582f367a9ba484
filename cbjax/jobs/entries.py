"""Takes a record of a job's input apart: its prompt, its sampling fields, and its columns."""

import dataclasses
import difflib
import functools
from collections.abc import Collection
from typing import Any, NamedTuple, Self

from cbjax.sampling import FOREIGN_NAMES, PYTHON_ONLY, SamplingParams, with_integer_keys
from cbjax.text.prompts import Prompt

PROMPT_FIELDS = "prompt", "prompt_ids", "messages"
SAMPLING_FIELDS = (
    frozenset(field.name for field in dataclasses.fields(SamplingParams)) - PYTHON_ONLY
)
OUR_NAMES = FOREIGN_NAMES | dict.fromkeys(
    ("sampling", "sampling_params"), "fields such as temperature, beside the prompt"
)
LONGEST_NEAR_MISS = 40


class Entry(NamedTuple):
    """One record of the input. `carried` goes to the output."""

    prompt: Prompt
    sampling: dict[str, Any]
    carried: dict[str, Any]

    @classmethod
    def parse(cls, record: Any, sampling_columns: Collection[str] | None) -> Self:
        """Tables write null where a row has no value, so null counts as absent."""
        if isinstance(record, str):
            return cls(record, {}, {})
        if not isinstance(record, dict):
            raise ValueError(
                f"it must be an object with prompt, prompt_ids or messages, not {record!r:.40}"
            )
        prompt = _prompt(record)
        given = {name: value for name, value in record.items() if value is not None}
        if sampling_columns is None:
            _check_unambiguous(given)
        else:
            _check_spelling(given, set(sampling_columns) - record.keys())
        names = (name for name in given if name in (sampling_columns or ()))
        return cls(prompt, {name: _sampling_value(name, given[name]) for name in names}, record)


def parse_sampling_columns(text: str) -> list[str]:
    """The value of `--sampling-columns`."""
    names = {name.strip() for name in text.split(",")}
    if names == {"none"}:
        return []
    for name in sorted(names - SAMPLING_FIELDS):
        advice = f"use {OUR_NAMES[name]}" if name in OUR_NAMES else "list those that are, or none"
        raise ValueError(f"{name!r} is not a sampling field; {advice}")
    return sorted(names)


def _check_unambiguous(record: dict[str, Any]) -> None:
    """A data set may have a `temperature` or `choices` of its own, which no sampler should see."""
    as_data = "or pass --sampling-columns none if it is data"
    for name in record:
        if name in OUR_NAMES:
            raise ValueError(f"{name} is not a field here: use {OUR_NAMES[name]}, {as_data}")
    if names := [name for name in record if name in SAMPLING_FIELDS]:
        raise ValueError(
            f"its {' and '.join(names)} could be for sampling, or data; "
            f"pass --sampling-columns {','.join(names)} to sample with it, {as_data}"
        )
    _check_spelling(record, SAMPLING_FIELDS)


def _check_spelling(record: dict[str, Any], expected: Collection[str]) -> None:
    for name in record.keys() - SAMPLING_FIELDS:
        if (meant := _near_miss(name[:LONGEST_NEAR_MISS])) in expected:
            raise ValueError(
                f"its {name!r:.60} looks like {meant}; rename it, "
                f"or pass --sampling-columns without {meant} if it is data"
            )


def _prompt(record: dict[str, Any]) -> Prompt:
    given = [name for name in PROMPT_FIELDS if record.get(name) is not None]
    if not given:
        raise ValueError(f"it needs prompt, prompt_ids or messages, and has {list(record)!r:.200}")
    if len(given) > 1:
        raise ValueError(f"it has {' and '.join(given)}; keep one, and rename the others")
    name, prompt = given[0], record[given[0]]
    if name != "prompt":
        kind, what = (int, "token ids") if name == "prompt_ids" else (dict, "chat messages")
        if not isinstance(prompt, list) or not all(isinstance(item, kind) for item in prompt):
            raise ValueError(f"{name} must be a list of {what}, not {prompt!r:.60}")
    return prompt


def _sampling_value(name: str, value: Any) -> Any:
    if name == "logit_bias" and isinstance(value, dict):
        return with_integer_keys({token: x for token, x in value.items() if x is not None})
    # pandas writes a column of integers as floats, if it has gaps.
    return int(value) if isinstance(value, float) and value.is_integer() else value


@functools.lru_cache(1024)
def _near_miss(name: str) -> str | None:
    """The sampling field that this may be a misspelling of."""
    close = difflib.get_close_matches(name.strip().lower(), SAMPLING_FIELDS, 1, 0.85)
    return close[0] if close else None
