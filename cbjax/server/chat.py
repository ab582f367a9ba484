"""`/v1/chat/completions`."""

import dataclasses
import itertools
import json
import secrets
from collections.abc import Iterable
from typing import Any

from cbjax.outputs import Delta
from cbjax.request import Request
from cbjax.sampling import MAX_TOP_LOGPROBS
from cbjax.server import messages
from cbjax.server.calls import HARMLESS, Call, Choice, Served
from cbjax.server.errors import bad
from cbjax.server.fields import REQUIRED, Fields, Json, list_of
from cbjax.server.markup import BARE_CALL
from cbjax.server.replies import Reply, Section, ToolCall
from cbjax.utils import checks

PROMPT_TAIL = 16  # Tokens, enough to show whether the template has opened the reasoning.
MAX_MESSAGES = 4096  # Some templates take a time that grows with the square of their number.


class ChatCall(Call):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Any, served: Served) -> None:
        fields = Fields("", body)
        super().__init__(fields, served)
        if not served.tokenizer.has_chat_template:
            raise bad("messages", f"{served.name} has no chat template; use /v1/completions")
        conversation = fields.take("messages", list_of(messages.message), REQUIRED)
        if len(conversation) > MAX_MESSAGES:
            raise bad("messages", f"there may be at most {MAX_MESSAGES:,} messages")
        self.prompts = [conversation]
        older_limit = fields.take("max_tokens", checks.integer(1))
        self.sampling |= {
            "max_new_tokens": fields.take("max_completion_tokens", checks.integer(1), older_limit),
            "logprobs": _ranks(fields),
            "chat_template_kwargs": _template_options(fields, served),
        }
        self._tools = fields.take("tools", list_of(messages.tool), [])
        has_called = any("tool_calls" in message for message in conversation)
        if (self._tools or has_called) and not served.markup.shows_tools:
            message = f"the chat template of {served.name} drops tools and their calls"
            raise bad("tools" if self._tools else "messages", message)
        self._calls = self._section_of_calls(
            fields.take("tool_choice", messages.tool_choice, "auto")
        )
        self._reasoning = None if self.is_constrained else served.markup.reasoning
        self.most_calls = None if fields.take("parallel_tool_calls", checks.flag, True) else 1
        fields.refuse_the_rest(HARMLESS, {"modalities": ["text"], "verbosity": "medium"})

    def prepare(self) -> None:
        super().prepare()
        markers = [
            token
            for section in (self._reasoning, self._calls)
            if section
            for token in section.tokens
        ]
        tokenizer = self.served.tokenizer.printing(markers)
        self.requests = [dataclasses.replace(x, tokenizer=tokenizer) for x in self.requests]

    def _section_of_calls(self, choice: str | Json) -> Section | None:
        """Offers the tools to the model, and says how its calls will look."""
        if choice == "none" or (choice == "auto" and not self._tools):
            return None
        if self.is_constrained:
            raise bad("tools", "a response_format or other constraint leaves no way to call tools")
        self.sampling["chat_template_kwargs"]["tools"] = self._tools
        if choice != "auto":
            self.sampling["json_schema"] = messages.schema_of_a_call(self._tools, choice)
            return BARE_CALL
        otherwise = "set tool_choice to 'required' or to a function"
        if any(tool["function"].get("strict") for tool in self._tools):
            raise bad("tools", f"only a forced call can be strict; turn that off, or {otherwise}")
        if self.served.markup.calls is None:
            raise bad("tools", f"{self.served.name} calls tools in an unknown format; {otherwise}")
        return self.served.markup.calls

    def _new_choice(self, request: Request) -> Choice:
        tail = self.served.tokenizer.decode(request.prompt_ids[-PROMPT_TAIL:])
        return ChatChoice(self, Reply(self._reasoning, self._calls, self._tools, tail))

    def _object(self, kind: str, choices: Iterable[Json]) -> Json:
        """A chat has one prompt, so its ids stand beside the choices."""
        choices = list(choices)
        prompt = {k: x.pop(k) for x in choices for k in x.keys() & {"prompt_token_ids"}}
        return super()._object(kind, choices) | prompt


class ChatChoice:
    def __init__(self, call: ChatCall, reply: Reply) -> None:
        self._call, self._reply = call, reply
        self._role, self._calls_made = {"role": "assistant"}, 0

    def __call__(self, delta: Delta) -> Json:
        parts = self._reply.push(delta.text, is_last=delta.completion is not None)
        message: Json = self._role | {"content": parts.content}
        self._role = {}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        room = self._call.most_calls and self._call.most_calls - self._calls_made
        if calls := parts.calls[:room]:
            message["tool_calls"] = list(map(self._tool_call, calls))
            message["content"] = parts.content or None

        choice: Json = (
            {"delta": message} if self._call.streams else {"message": message | {"refusal": None}}
        )
        if self._calls_made and delta.completion and delta.completion.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice | {"logprobs": self._logprobs(delta)}

    def _tool_call(self, call: ToolCall) -> Json:
        place = {"index": self._calls_made} if self._call.streams else {}
        self._calls_made += 1
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        # Mistral's templates take back only an id of nine letters or digits.
        return place | {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.logprobs is None:
            return None
        entry, ranked = self._call.served.token_names.entry, delta.top_logprobs
        content = (
            entry(token, logprob) | {"top_logprobs": list(itertools.starmap(entry, best.items()))}
            for token, logprob, best in zip(
                delta.token_ids, delta.logprobs, ranked or itertools.repeat({}), strict=False
            )
        )
        return {"content": content, "refusal": None}


def _ranks(fields: Fields) -> int | None:
    ranks = fields.take("top_logprobs", checks.integer(0, MAX_TOP_LOGPROBS), 0)
    if fields.take("logprobs", checks.flag, False):
        return ranks
    if ranks:
        raise bad("top_logprobs", "top_logprobs needs logprobs to be true")
    return None


def _template_options(fields: Fields, served: Served) -> Json:
    options = fields.take("chat_template_kwargs", checks.mapping, {})
    # A template is a program, and a client may not bring its own.
    for name in options.keys() & {"chat_template", "tools"}:
        raise bad("chat_template_kwargs", f"chat_template_kwargs may not have {name}")
    if "reasoning_effort" in fields.rest and "reasoning_effort" in served.tokenizer.chat_template:
        options["reasoning_effort"] = fields.take("reasoning_effort", checks.text)
    return options
