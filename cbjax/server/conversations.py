"""What the routes for chats share: from messages and tools to a request, and on to its reply."""

import contextlib
import json
import secrets
import typing
from typing import NamedTuple

from cbjax.engine.image_prompts import EncodedPrompt
from cbjax.engine.input_processor import naming
from cbjax.outputs import CUT_SHORT, Delta
from cbjax.request import Request
from cbjax.sampling import CONSTRAINTS, SamplingParams
from cbjax.server.calls import Served
from cbjax.server.errors import bad
from cbjax.server.protocol.chat import (
    AllowedTools,
    ChatBody,
    ChatMessage,
    Effort,
    NamedFunction,
    PastCall,
)
from cbjax.server.protocol.common import Json
from cbjax.text.arrangements import CALL_ID_LENGTH
from cbjax.text.content_parts import as_content
from cbjax.text.replies.parser import Parser
from cbjax.text.replies.reply_format import Start, ToolChoice
from cbjax.text.tokenizer import Tokenizer

EFFORTS = typing.get_args(Effort)


class SentCall(NamedTuple):
    """A call as a client gets it: with its place among the reply's calls, and its JSON as text."""

    place: int
    id: str
    name: str
    arguments: str


class Reply:
    """The reader of one sample's deltas.

    Attributes:
        calls: Those that it has given so far.
    """

    def __init__(self, parser: Parser, is_parallel: bool) -> None:
        self._parser, self._is_parallel = parser, is_parallel
        self.calls: list[SentCall] = []

    def read(self, delta: Delta) -> tuple[str, str, list[SentCall]]:
        """The new reasoning, content and calls."""
        done = delta.completion
        is_cut = done is not None and done.finish_reason in CUT_SHORT
        parts = self._parser.push(delta.text, is_last=done is not None, is_cut=is_cut)
        earlier = len(self.calls)
        for name, arguments in parts.calls:
            if self._is_parallel or not self.calls:
                id = secrets.token_hex(CALL_ID_LENGTH)[:CALL_ID_LENGTH]
                text = json.dumps(arguments, ensure_ascii=False)
                self.calls.append(SentCall(len(self.calls), id, name, text))
        return parts.reasoning, parts.content, self.calls[earlier:]


class Conversation:
    """A chat with its tools and options, checked against what the model's template can do.

    `tools` are the body's as they came, since a template may print them. `messages_field` is the
    route's name for the messages.
    """

    def __init__(
        self, body: ChatBody, tools: list[Json], sampling: Json, served: Served, messages_field: str
    ) -> None:
        if not served.tokenizer.has_chat_template:
            raise bad(messages_field, f"{served.name} has no chat template; use /v1/completions")
        has_called = any(message.tool_calls for message in body.messages)
        if (tools or has_called) and not served.replies.markup.shows_tools:
            message = f"the chat template of {served.name} drops tools and their calls"
            raise bad("tools" if tools else messages_field, message)
        self._body, self._served = body, served
        self._choice = _tool_choice(body)
        options = _template_options(body, served.tokenizer)
        self.is_constrained = any(sampling[name] is not None for name in CONSTRAINTS)
        if tools and body.tool_choice != "none":
            options["tools"] = tools
            self.is_constrained |= self._choice.is_required or self._choice.names is not None
            self.is_constrained |= any(tool.function.strict for tool in body.tools)
            self._check_format_of_calls()
        self._sampling = sampling | {"chat_template_kwargs": options}

    def request(self) -> Request:
        """Tokenizes, and compiles any constraint."""
        inputs = self._served.inputs
        params = inputs.with_defaults(SamplingParams(), self._sampling)
        with naming("prompt 0"):
            settings = inputs.settings(params, self._choice)
            ids, images = self.prompt()
            request = inputs.request(0, ids, settings, shared_seed=True, images=images)
            return self._served.replies.with_markup(request)

    def prompt(self) -> EncodedPrompt:
        body = self._body
        params = SamplingParams(chat_template_kwargs=self._sampling["chat_template_kwargs"])
        messages = list(map(for_template, body.messages))
        ids, images = self._served.inputs.encode(messages, params, body.add_special_tokens)
        if body.reasoning_effort == "none":
            ids += self._end_of_reasoning(ids)
        return EncodedPrompt(ids, images)

    def reply_to(self, request: Request) -> Reply:
        assert request.reply_format is not None
        return Reply(request.reply_format.parser(), self._choice.is_parallel)

    def _check_format_of_calls(self) -> None:
        """A call that is required can be written as plain JSON by any model."""
        calls = self._served.replies.markup.calls
        if self._choice.is_required or (calls and (calls.frame or not self.is_constrained)):
            return
        kind = "a format that cannot be enforced" if calls else "an unknown format"
        advice = "set tool_choice to 'required' or to a function"
        raise bad("tools", f"{self._served.name} calls tools in {kind}; {advice}")

    def _end_of_reasoning(self, prompt_ids: list[int]) -> list[int]:
        """Empty reasoning, for a model that reasons unless its template has a switch for that."""
        tokenizer, markup = self._served.tokenizer, self._served.replies.markup
        has_switch = any(x in tokenizer.chat_template for x in ("enable_thinking", "_effort"))
        start = markup.start_after(prompt_ids)
        if (
            has_switch
            or start is Start.IN_ANSWER
            or not (markup.reasoning and markup.reasoning.markers)
        ):
            return []
        open, close = markup.reasoning.markers
        text = f"\n{close}\n\n" if start is Start.IN_REASONING else f"{open}\n\n{close}\n\n"
        return tokenizer.encode(text, add_special_tokens=False)


def for_template(message: ChatMessage) -> Json:
    result = dict(message.model_extra or {})
    result["role"] = "system" if message.role == "developer" else message.role
    parts = [part.value for part in message.content or ()]
    if message.refusal:
        parts = [*filter(None, parts), message.refusal]
    result["content"] = as_content(parts)
    if isinstance(result.get("reasoning"), str):  # vLLM's name for it, which few templates read.
        result.setdefault("reasoning_content", result["reasoning"])
    if message.tool_calls:
        result["tool_calls"] = list(map(_call_for_template, message.tool_calls))
        # gpt-oss's template keeps what led to a call, but under this name, and not beside content.
        if result.get("reasoning_content") and not result["content"]:
            result["thinking"] = result["reasoning_content"]
    return result


def _call_for_template(call: PastCall) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {**(call.model_extra or {}), "function": function}


def _tool_choice(body: ChatBody) -> ToolChoice:
    given, offered = body.tool_choice, {tool.function.name for tool in body.tools}
    if not isinstance(given, AllowedTools):
        if given == "required" and not offered:
            raise bad("tool_choice", "tool_choice is 'required', and there are no tools")
        return ToolChoice(given == "required", None, body.parallel_tool_calls)
    names = frozenset(tool.function.name for tool in given.tools)
    for name in sorted(names - offered):
        raise bad("tool_choice", f"tool_choice names {name!r}, and tools has no such function")
    if not names:
        raise bad("tool_choice", "tool_choice allows no tool; set it to 'none'")
    is_parallel = body.parallel_tool_calls and not isinstance(given, NamedFunction)
    return ToolChoice(given.mode == "required", names, is_parallel)


def _template_options(body: ChatBody, tokenizer: Tokenizer) -> Json:
    # A template is a program, and a client may not bring its own.
    for name in body.chat_template_kwargs.keys() & {"chat_template", "tools"}:
        raise bad("chat_template_kwargs", f"chat_template_kwargs may not have {name}")
    options = body.model_dump(
        include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
    )
    if effort := body.reasoning_effort:
        if "enable_thinking" in tokenizer.chat_template:
            options["enable_thinking"] = effort != "none"
        if "reasoning_effort" in tokenizer.chat_template:
            options["reasoning_effort"] = _nearest_effort(effort, tokenizer)
    return options | body.chat_template_kwargs


def _nearest_effort(wanted: str, tokenizer: Tokenizer) -> str:
    """Some templates refuse all but a few. Of two that are as near, it is the higher."""
    place = EFFORTS.index(wanted)
    for effort in sorted(EFFORTS, key=lambda x: abs(EFFORTS.index(x) - place - 0.1)):
        with contextlib.suppress(ValueError):
            tokenizer.render_chat([{"role": "user", "content": "?"}], {"reasoning_effort": effort})
            return effort
    return wanted
