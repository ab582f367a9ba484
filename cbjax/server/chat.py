"""`/v1/chat/completions`."""

import dataclasses
import itertools
import json
import secrets
from collections.abc import Iterable
from typing import Any

from cbjax.outputs import Delta
from cbjax.request import Request
from cbjax.server import messages
from cbjax.server.calls import Call, Choice, Served
from cbjax.server.errors import ApiError, bad
from cbjax.server.protocol import ChatBody, Json, Tool
from cbjax.text.replies.markup import BARE_CALL
from cbjax.text.replies.parser import Reply, Section, ToolCall

PROMPT_TAIL = 16  # Tokens, enough to show whether the template has opened the reasoning.


class ChatCall(Call):
    """A request to `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, content: Any, served: Served) -> None:
        body = ChatBody.parse(content)
        super().__init__(body, served)
        if not served.tokenizer.has_chat_template:
            raise bad("messages", f"{served.name} has no chat template; use /v1/completions")
        if body.top_logprobs and not body.logprobs:
            raise bad("top_logprobs", "top_logprobs needs logprobs to be true")
        self.prompts = [list(map(messages.for_template, body.messages))]
        self.sampling |= {
            "max_new_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "chat_template_kwargs": _template_options(body, served),
        }
        self._tools = content.get("tools") or []  # As they came, since a template may print them.
        has_called = any(message.tool_calls for message in body.messages)
        if (self._tools or has_called) and not served.markup.shows_tools:
            message = f"the chat template of {served.name} drops tools and their calls"
            raise bad("tools" if self._tools else "messages", message)
        self._calls = self._section_of_calls(body.tool_choice)
        self._reasoning = None if self.is_constrained else served.markup.reasoning
        self.most_calls = None if body.parallel_tool_calls else 1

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

    def _section_of_calls(self, choice: str | Tool) -> Section | None:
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
    """One sample of a chat's answer: its reasoning, content, calls and logprobs."""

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


def _template_options(body: ChatBody, served: Served) -> Json:
    options = dict(body.chat_template_kwargs)
    # A template is a program, and a client may not bring its own.
    for name in options.keys() & {"chat_template", "tools"}:
        raise bad("chat_template_kwargs", f"chat_template_kwargs may not have {name}")
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in served.tokenizer.chat_template:
            message = "reasoning_effort is not supported; leave it out"
            raise ApiError(400, message, param="reasoning_effort", code="unsupported_parameter")
        options["reasoning_effort"] = body.reasoning_effort
    return options
