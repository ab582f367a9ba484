"""What a job's records and flags mean. A job keeps the rules of the format that it began in."""

import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar

from cbjax.jobs.entries import PROMPT_FIELDS, SAMPLING_FIELDS, Entry
from cbjax.sampling import NEUTRAL, SamplingParams
from cbjax.text.constraints.references import CONSTRAINING
from cbjax.text.prompts import Prompt, as_user_message
from cbjax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Rules:
    """The rules of a new job, from its flags and its model's tokenizer."""

    version: ClassVar[int] = 2

    sampling: SamplingParams
    sampling_columns: Collection[str] | None
    raw: bool
    tokenizer: Tokenizer | None

    def entry(self, record: Any) -> Entry:
        return Entry.parse(record, self.sampling_columns)

    def params(self, entry: Entry) -> SamplingParams:
        """Ahead of the checkpoint's defaults."""
        return dataclasses.replace(self.sampling, **entry.sampling)

    def prompt(self, entry: Entry) -> Prompt:
        return entry.prompt if self.raw else as_user_message(entry.prompt, self.tokenizer)


class Version1(Rules):
    """The migration from format 1: it says in today's terms what a record meant then."""

    version = 1

    def entry(self, record: Any) -> Entry:
        """Every column with a sampling field's name was one, and only the others were carried."""
        named = self.sampling_columns
        if named is None:
            named = SAMPLING_FIELDS.intersection(record if isinstance(record, dict) else ())
        entry = Entry.parse(record, named)
        taken = {*SAMPLING_FIELDS, *PROMPT_FIELDS}
        return entry._replace(carried={k: v for k, v in entry.carried.items() if k not in taken})

    def params(self, entry: Entry) -> SamplingParams:
        params = super().params(entry)
        changes: dict[str, Any] = {}
        # Any filter or penalty made the others neutral, as only a temperature does now.
        if params.temperature is None and any(getattr(params, x) is not None for x in NEUTRAL):
            changes["temperature"] = 1.0
        # A stop string with a skipped token in it, and more, never matched.
        if self.tokenizer and params.stop and params.skip_special_tokens:
            skipped = self.tokenizer.skipped_ids
            changes["stop"] = [
                stop
                for stop in params.stop
                if stop in skipped or not any(x in stop for x in skipped)
            ]
        # A schema with no keyword, such as OpenAI's wrapper around one, admitted any JSON.
        if isinstance(params.json_schema, dict) and not params.json_schema.keys() & CONSTRAINING:
            changes["json_schema"] = {}
        return dataclasses.replace(params, **changes, chat_template_kwargs=None)

    def prompt(self, entry: Entry) -> Prompt:
        """A chat was what its template made of it, with the next turn opened even for scoring."""
        prompt = super().prompt(entry)
        if not (self.tokenizer and isinstance(prompt, list) and prompt and type(prompt[0]) is dict):
            return prompt
        text = self.tokenizer.render_chat(prompt, super().params(entry).chat_template_kwargs or {})
        return self.tokenizer.encode(text, add_special_tokens=False)


RULES = {rules.version: rules for rules in (Version1, Rules)}
