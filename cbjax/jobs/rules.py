"""What a job's records and flags mean. A job keeps the rules of the format that it began in."""

import dataclasses
import enum
import json
from collections.abc import Collection
from typing import Any, ClassVar, TypeGuard

from cbjax.engine.input_processor import InputProcessor, Settings
from cbjax.jobs import conversations
from cbjax.jobs.entries import PROMPT_FIELDS, SAMPLING_FIELDS, Columns, Entry, plain_sampling_value
from cbjax.jobs.records import portable
from cbjax.outputs import Completion, as_record
from cbjax.request import Request
from cbjax.sampling import NEUTRAL, SamplingParams
from cbjax.text.constraints.references import CONSTRAINING
from cbjax.text.prompts import Prompt, as_user_message
from cbjax.text.replies.parser import Parts, ToolCall
from cbjax.text.tokenizer import Tokenizer

# With either of these template variables, the user has said how a conversation goes on.
TURN_OPTIONS = frozenset({"add_generation_prompt", "continue_final_message"})


class LastAssistant(enum.StrEnum):
    """What to do with a conversation that ends with the assistant's message."""

    DROP = "drop"
    CONTINUE = "continue"


@dataclasses.dataclass(frozen=True)
class Rules:
    """The rules of a new job, from its flags and its model's tokenizer."""

    version: ClassVar[int] = 3

    sampling: SamplingParams
    columns: Columns
    last_assistant: LastAssistant | None
    raw: bool
    tokenizer: Tokenizer | None

    def entry(self, record: Any) -> Entry:
        """With its system message in its prompt, and its tools among its template's variables."""
        entry = self._with_chat_columns(Entry.parse(record, self.columns))
        if not _is_chat(entry.prompt) or entry.prompt[-1].get("role") != "assistant":
            return entry
        if self.last_assistant is LastAssistant.DROP:
            return entry._replace(prompt=conversations.without_last_answer(entry.prompt))
        if self.last_assistant is LastAssistant.CONTINUE:
            return self._with_template_options(entry, continue_final_message=True)
        only_scores = self.params(entry).max_new_tokens == 0
        if only_scores or TURN_OPTIONS.intersection(self._template_options(entry)):
            return entry
        raise ValueError(
            "it ends with the assistant's message; pass --last-assistant drop to answer afresh, "
            "or --last-assistant continue to go on with that message"
        )

    def params(self, entry: Entry) -> SamplingParams:
        """Ahead of the checkpoint's defaults."""
        return dataclasses.replace(self.sampling, **entry.sampling)

    def settings(self, entry: Entry, inputs: InputProcessor) -> Settings:
        return inputs.settings(inputs.with_defaults(self.params(entry), {}))

    def prompt(self, entry: Entry) -> Prompt:
        return entry.prompt if self.raw else as_user_message(entry.prompt, self.tokenizer)

    def to_submit(self, request: Request, inputs: InputProcessor) -> Request:
        return inputs.with_markup(request)

    def result(self, completion: Completion, request: Request, entry: Entry) -> dict[str, Any]:
        """A line of the output. The parts of the reply are named as on the server."""
        parts = request.reply_format.parse(completion.text) if request.reply_format else Parts()
        return as_record(completion) | {
            "content": parts.content if completion.answer is None else completion.answer,
            "reasoning_content": parts.reasoning or None,
            "tool_calls": portable(list(map(_call_record, parts.calls))) or None,
            "input": portable(entry.carried),
        }

    def _with_chat_columns(self, entry: Entry) -> Entry:
        try:
            system = conversations.read_system(self.columns.chat_value(entry.carried, "system"))
            tools = conversations.read_tools(self.columns.chat_value(entry.carried, "tools"))
            if not (system or tools) or not entry.prompt:  # An empty prompt is refused later.
                return entry
            messages = self.prompt(entry)
            if not _is_chat(messages):
                name = "system" if system else "tools"
                raise ValueError(f"only a chat template can show its {name}, and none is used")
        except ValueError as error:
            raise ValueError(
                f"{error}; if that column is data, pass --chat-columns none"
            ) from error
        if system:
            entry = entry._replace(prompt=conversations.with_system(messages, system))
        if tools and self._template_options(entry).get("tools", tools) != tools:
            raise ValueError("it has tools, and chat_template_kwargs has others; keep one")
        return self._with_template_options(entry, tools=tools) if tools else entry

    def _template_options(self, entry: Entry) -> dict[str, Any]:
        return dict(self.params(entry).chat_template_kwargs or {})

    def _with_template_options(self, entry: Entry, **options: Any) -> Entry:
        options = self._template_options(entry) | options
        return entry._replace(sampling=entry.sampling | {"chat_template_kwargs": options})


class Version2(Rules):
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
        """A constraint held from the first token, with no reasoning ahead of it."""
        return inputs.settings(inputs.with_defaults(self.params(entry), {}), knows_markup=False)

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
        if not (self.tokenizer and _is_chat(prompt)):
            return prompt
        text = self.tokenizer.render_chat(prompt, super().params(entry).chat_template_kwargs or {})
        return self.tokenizer.encode(text, add_special_tokens=False)

    @property
    def _sampling_columns(self) -> Collection[str]:
        """Every column with a sampling field's name was one."""
        return SAMPLING_FIELDS if self.columns.sampling is None else self.columns.sampling


RULES = {rules.version: rules for rules in (Version1, Version2, Rules)}


def _is_chat(prompt: Prompt) -> TypeGuard[list[conversations.Message]]:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def _call_record(call: ToolCall) -> dict[str, Any]:
    """The arguments are JSON text, so that all calls have one type in a table."""
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"type": "function", "function": {"name": call.name, "arguments": arguments}}
