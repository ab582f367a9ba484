"""Takes a record of a job's input apart: its prompt, its sampling fields, and the rest."""

import dataclasses
import difflib
import functools
import logging
from typing import Any, NamedTuple, Self

from cbjax.sampling import FOREIGN_NAMES, SamplingParams, with_integer_keys
from cbjax.text.prompts import Prompt

logger = logging.getLogger("cbjax")

PROMPT_FIELDS = "prompt", "prompt_ids", "messages"
SAMPLING_FIELDS = frozenset(field.name for field in dataclasses.fields(SamplingParams))
REFUSED = FOREIGN_NAMES | dict.fromkeys(
    ("sampling", "sampling_params"), "fields such as temperature, beside the prompt"
)


class Entry(NamedTuple):
    """`carried` goes to the output."""

    prompt: Prompt
    sampling: dict[str, Any]
    carried: dict[str, Any]

    @classmethod
    def parse(cls, record: Any) -> Self:
        """Tables write null where a row has no value, so null counts as absent."""
        if isinstance(record, str):
            return cls(record, {}, {})
        if not isinstance(record, dict):
            raise ValueError(
                f"it must be an object with prompt, prompt_ids or messages, not {record!r:.40}"
            )
        sampling: dict[str, Any] = {}
        carried = {}
        for name, value in record.items():
            if name in SAMPLING_FIELDS:
                sampling |= {} if value is None else {name: _sampling_value(name, value)}
            elif name in REFUSED and value is not None:
                raise ValueError(f"{name} is not a field here: use {REFUSED[name]}")
            elif name not in PROMPT_FIELDS:
                _warn_if_misspelt(name)
                carried[name] = value
        return cls(_prompt(record), sampling, carried)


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
def _warn_if_misspelt(name: str) -> None:
    if close := difflib.get_close_matches(name.strip().lower(), SAMPLING_FIELDS, 1, 0.85):
        logger.warning("the field %r is only carried to the output; is it %s?", name, close[0])
