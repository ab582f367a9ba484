"""What a job's records and flags mean. A job keeps the rules of the format that it began in."""

import copy
import dataclasses
import enum
import json
from typing import Any, ClassVar, TypeGuard

from cbjax.engine.input_processor import InputProcessor, Settings
from cbjax.engine.startup import Setup
from cbjax.jobs import conversations, images
from cbjax.jobs.behaviours import Behaviours
from cbjax.jobs.entries import Columns, Entry
from cbjax.jobs.records import column, portable
from cbjax.outputs import CUT_SHORT, Completion, as_record
from cbjax.request import Request
from cbjax.sampling import CheckpointDefaults, SamplingParams
from cbjax.text.image_files import NO_VIDEO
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
    """The rules of a job, from its flags, its behaviours and its model's tokenizer."""

    version: ClassVar[int] = 4

    sampling: SamplingParams
    columns: Columns
    last_assistant: LastAssistant | None
    raw: bool
    tokenizer: Tokenizer | None
    behaviours: Behaviours
    model_takes_images: bool = False
    model_is_multimodal: bool = False

    def flags(self) -> dict[str, Any]:
        """Returns the flags that are set. So a later release's new flags change no job file."""
        flags = {
            field.name: value
            for field in dataclasses.fields(self.sampling)
            if (value := getattr(self.sampling, field.name)) != field.default
        }
        flags |= {
            "raw": self.raw or None,
            "prompt_column": self.columns.prompt,
            "last_assistant": self.last_assistant,
        }
        return {name: value for name, value in flags.items() if value is not None}

    def model_as_it_was(self, setup: Setup) -> Setup:
        """Leaves out the checkpoint's settings that the job's first release did not read."""
        tokenizer = setup.tokenizer
        if tokenizer and not self.behaviours.sanitizes_chats:
            tokenizer = copy.copy(tokenizer)
            tokenizer.sanitizes_chats = False
        defaults = setup.checkpoint.defaults
        if not self.behaviours.reads_whole_generation_config:
            was_read = defaults.origin == CheckpointDefaults.origin
            distribution = (defaults if was_read else CheckpointDefaults()).distribution
            defaults = CheckpointDefaults(distribution=distribution)
        checkpoint = setup.checkpoint.changed(defaults=defaults)
        return dataclasses.replace(setup, tokenizer=tokenizer, checkpoint=checkpoint)

    def entry(self, record: Any) -> Entry:
        """With its system message in its prompt, and its tools among its template's variables."""
        entry = self._with_chat_columns(Entry.parse(record, self.columns, self.behaviours))
        if self.behaviours.reads_images and self.model_is_multimodal:
            entry = self._with_images(entry)
        if not is_chat(entry.prompt) or entry.prompt[-1].get("role") != "assistant":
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
        return inputs.replies.with_markup(request) if inputs.replies else request

    def result(self, completion: Completion, request: Request, entry: Entry) -> dict[str, Any]:
        """A line of the output. The parts of the reply are named as on the server."""
        parts = Parts()
        if request.reply_format:
            is_cut = completion.finish_reason in CUT_SHORT
            parts = request.reply_format.parse(completion.text, is_cut)
        return as_record(completion) | {
            "content": parts.content if completion.answer is None else completion.answer,
            "reasoning_content": parts.reasoning or None,
            "tool_calls": portable(list(map(_call_record, parts.calls))) or None,
            "input": portable(entry.carried, self.behaviours.spells_out_unsigned),
        }

    def _with_chat_columns(self, entry: Entry) -> Entry:
        try:
            system = conversations.read_system(self.columns.chat_value(entry.carried, "system"))
            tools = conversations.read_tools(self.columns.chat_value(entry.carried, "tools"))
            if not (system or tools) or not entry.prompt:  # An empty prompt is refused later.
                return entry
            messages = self.prompt(entry)
            if not is_chat(messages):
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

    def _with_images(self, entry: Entry) -> Entry:
        as_data = "if that column is data, leave it out of --chat-columns"
        has_video = any(column(entry.carried, name) for name in ("video", "videos"))
        if has_video and "images" in self.columns.chat:
            raise ValueError(
                f"{NO_VIDEO}; if that column is data, pass --chat-columns system,tools"
            )
        values = [self.columns.chat_value(entry.carried, name) for name in ("image", "images")]
        single, several = map(images.read_images, values)
        if not (single or several):
            return entry
        if not self.model_takes_images:
            raise ValueError(f"it has an image, and cbjax has no vision for this model; {as_data}")
        if single and several:
            raise ValueError("it has both image and images; choose one with --chat-columns")
        messages = self.prompt(entry)
        if not is_chat(messages):
            raise ValueError(f"only a chat can show its images, and it is none; {as_data}")
        return entry._replace(prompt=images.with_images(messages, single or several))

    def _template_options(self, entry: Entry) -> dict[str, Any]:
        return dict(self.params(entry).chat_template_kwargs or {})

    def _with_template_options(self, entry: Entry, **options: Any) -> Entry:
        options = self._template_options(entry) | options
        return entry._replace(sampling=entry.sampling | {"chat_template_kwargs": options})


def is_chat(prompt: Prompt) -> TypeGuard[list[conversations.Message]]:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def _call_record(call: ToolCall) -> dict[str, Any]:
    """The arguments are JSON text, so that all calls have one type in a table."""
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"type": "function", "function": {"name": call.name, "arguments": arguments}}
