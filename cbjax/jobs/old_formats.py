"""The rules of the jobs that began in formats 1 to 3. Later jobs store their `Behaviours`."""

import dataclasses
from collections.abc import Collection
from typing import Any

from cbjax.engine.input_processor import InputProcessor, Settings
from cbjax.engine.replies import ReplyConstraint
from cbjax.jobs.entries import PROMPT_FIELDS, SAMPLING_FIELDS, Entry, plain_sampling_value
from cbjax.jobs.rules import Rules, is_chat
from cbjax.outputs import Completion, as_record
from cbjax.request import Request
from cbjax.sampling import NEUTRAL, SamplingParams, constraint_of
from cbjax.text.constraints.references import CONSTRAINING
from cbjax.text.prompts import Prompt
from cbjax.text.replies.reply_format import ANY_CALLS, ReplyFormat, Start


class FromFirstToken(ReplyConstraint):
    """A constraint of formats 1 and 2: it had no reasoning ahead of it, and no tool was strict."""

    def start_after(self, prompt_ids: list[int]) -> Start:
        return Start.IN_ANSWER

    def reply_format(self, start: Start) -> ReplyFormat:
        return ReplyFormat(has_answer=constraint_of(self.params) is not None)


class Version3(Rules):
    """The migration from format 3, which had the default of every behaviour."""

    version = 3

    def flags(self) -> dict[str, Any]:
        """A `--min-new-tokens` of 0 was the same as none."""
        return {
            name: x for name, x in super().flags().items() if (name, x) != ("min_new_tokens", 0)
        }


class Version2(Version3):
    """The migration from format 2, in which a chat was used as it stood and no reply was parsed.

    Its records need no checks, since they have to match the digest of those that were accepted.
    """

    version = 2

    def entry(self, record: Any) -> Entry:
        if not isinstance(record, dict):
            return Entry(record, {}, {})
        given = {name: value for name, value in record.items() if value is not None}
        prompt = next((given[name] for name in PROMPT_FIELDS if name in given), None)
        names = (name for name in given if name in self._sampling_columns)
        return Entry(prompt, {x: plain_sampling_value(x, given[x]) for x in names}, record)

    def settings(self, entry: Entry, inputs: InputProcessor) -> Settings:
        settings = super().settings(entry, inputs)
        if settings.constraint is None:
            return settings
        constraint = FromFirstToken(settings.constraint.replies, settings.params, ANY_CALLS)
        return settings._replace(constraint=constraint)

    def to_submit(self, request: Request, inputs: InputProcessor) -> Request:
        return request

    def result(self, completion: Completion, request: Request, entry: Entry) -> dict[str, Any]:
        return as_record(completion) | {"input": entry.carried}

    @property
    def _sampling_columns(self) -> Collection[str]:
        return self.columns.sampling or ()


class Version1(Version2):
    """The migration from format 1: it says in format 2's terms what a record meant then."""

    version = 1

    def entry(self, record: Any) -> Entry:
        """Only the columns that were neither the prompt nor sampling fields were carried."""
        entry = super().entry(record)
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
        if not (self.tokenizer and is_chat(prompt)):
            return prompt
        text = self.tokenizer.render_chat(prompt, super().params(entry).chat_template_kwargs or {})
        return self.tokenizer.encode(text, add_special_tokens=False)

    @property
    def _sampling_columns(self) -> Collection[str]:
        """Every column with a sampling field's name was one."""
        return SAMPLING_FIELDS if self.columns.sampling is None else self.columns.sampling


OLD_RULES = {rules.version: rules for rules in (Version1, Version2, Version3)}
