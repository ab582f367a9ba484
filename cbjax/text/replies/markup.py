"""How a model marks its reasoning and its tool calls, found out from its tokenizer."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import regex

from cbjax.sampling import SamplingParams, constraint_of
from cbjax.text.chats import tool_schemas
from cbjax.text.replies import formats
from cbjax.text.replies.calls import Tool, ToolCall, tools_of
from cbjax.text.replies.formats import CallFormat, ReasoningFormat
from cbjax.text.replies.reply_format import ReplyFormat, Start, ToolChoice
from cbjax.text.tokenizer import Tokenizer

REASONING_FIELDS = "thinking", "reasoning", "reasoning_content"
PROMPT_TAIL = 64  # Tokens, enough to show how a template opens the model's turn.

PROBE = ToolCall("probe_tool", {"key": "value"})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
_TOOL = {"name": PROBE.name, "description": "Any.", "parameters": _PARAMETERS}
_CALL = {"id": "123456789", "type": "function", "function": PROBE._asdict()}
QUESTION = {"role": "user", "content": "Call it."}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "It is done."}


@dataclasses.dataclass(frozen=True)
class Markup:
    """How a model marks its reasoning and its calls, and whether its template shows tools.

    Attributes:
        turn_openings: The texts after which the model's turn begins.
        reasoning_tokens, call_tokens: The special tokens of each format.
    """

    tokenizer: Tokenizer
    reasoning: ReasoningFormat | None
    calls: CallFormat | None
    shows_tools: bool
    turn_openings: tuple[str, ...]
    reasoning_tokens: frozenset[int]
    call_tokens: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, eos_ids: Collection[int]) -> Self:
        reasoning, calls = _reasoning_format(tokenizer), _call_format(tokenizer, eos_ids)
        return cls(
            tokenizer,
            reasoning,
            calls,
            shows_tools=PROBE.name in _render(tokenizer, [QUESTION]),
            turn_openings=_turn_openings(tokenizer, reasoning) if reasoning else (),
            reasoning_tokens=_special_tokens(reasoning, tokenizer),
            call_tokens=_special_tokens(calls, tokenizer),
        )

    def start_after(self, prompt_ids: Sequence[int]) -> Start:
        """It goes by the tokens alone, so a chat that its user has rendered is a chat too."""
        if self.reasoning is None:
            return Start.IN_ANSWER
        open, close = self.reasoning.open, self.reasoning.close
        text = self.tokenizer.decode(list(prompt_ids[-PROMPT_TAIL:])).rstrip()
        if regex.search(rf"(?:{open})\s*\Z", f"{text}\n"):
            return Start.IN_REASONING
        if text.endswith(self.turn_openings):
            return Start.NEW_TURN
        if close and regex.search(rf"(?:{close})\s*\Z", text):
            return Start.IN_ANSWER
        text = self.tokenizer.decode(list(prompt_ids))  # The turn has begun, if this is a chat.
        begun = max((text.rfind(x) + len(x) for x in self.turn_openings if x in text), default=0)
        opened = regex.compile(rf"\s*(?:{open})").match(text, begun) if begun else None
        is_open = opened and not (close and regex.search(close, text, pos=opened.end()))
        return Start.IN_REASONING if is_open else Start.IN_ANSWER

    def reply_format(self, params: SamplingParams, choice: ToolChoice, start: Start) -> ReplyFormat:
        """Calls in a format that cannot be enforced are read, unless there is a constraint."""
        offered = tools_of(tool_schemas(params.chat_template_kwargs or {}))
        tools = tuple(x for x in offered if choice.names is None or x.name in choice.names)
        has_answer = constraint_of(params) is not None and not choice.is_required
        enforces_calls = bool(tools) and (
            has_answer
            or choice.is_required
            or len(tools) < len(offered)
            or any(tool.is_strict for tool in tools)
        )
        reasoning, calls = self.reasoning, self.calls if tools else None
        if enforces_calls and not (calls and calls.frame):
            enforces_calls = choice.is_required
            if choice.is_required or has_answer:
                calls = formats.BARE_JSON if choice.is_required else None
        if enforces_calls and calls:
            _check_names(tools, calls)
        if (has_answer or enforces_calls) and not self._reasons_freely(params, start):
            reasoning, start = None, Start.IN_ANSWER
        tokens = self.reasoning_tokens if reasoning else frozenset()
        return ReplyFormat(
            reasoning=reasoning,
            start=start,
            calls=calls,
            tools=tools,
            choice=choice,
            tokens=tokens | self.call_tokens if calls else tokens,
            has_answer=has_answer,
            enforces_calls=enforces_calls,
        )

    def _reasons_freely(self, params: SamplingParams, start: Start) -> bool:
        """A regex or a choice that has a marker in it describes the reasoning too."""
        if start is Start.IN_ANSWER or not (self.reasoning and self.reasoning.markers):
            return False
        described = "\0".join([(params.regex or "").replace("\\", ""), *(params.choices or ())])
        return not any(marker in described for marker in self.reasoning.markers)


def _check_names(tools: Sequence[Tool], calls: CallFormat) -> None:
    names = set()
    for tool in tools:
        if tool.name in names:
            raise ValueError(f"two tools are named {tool.name!r:.60}")
        if not regex.fullmatch(calls.name, tool.name):
            raise ValueError(f"the model cannot call a tool named {tool.name!r:.60}; rename it")
        names.add(tool.name)


def _reasoning_format(tokenizer: Tokenizer) -> ReasoningFormat | None:
    for sign, form in formats.REASONING_FORMATS.items():
        if regex.search(sign, tokenizer.chat_template):
            return form
    own = tokenizer.response_fields
    field = next((own[name] for name in REASONING_FIELDS if name in own), None)
    if field is None:
        return None
    if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
        return formats.between(field["open"].strip(), field["close"].strip())
    open = _pattern(field, "open")
    return ReasoningFormat(open=open, close=_pattern(field, "close")) if open else None


def _call_format(tokenizer: Tokenizer, eos_ids: Collection[int]) -> CallFormat | None:
    """Has the chat template write a call, and takes the first format that reads it back."""
    written = _render(tokenizer, [QUESTION, CALLING]).rpartition(QUESTION["content"])[2]
    if PROBE.name not in written and formats.HERMES.open in _render(tokenizer, [QUESTION]):
        return formats.HERMES  # SmolLM3's template asks for these, but cannot write one.
    for token in tokenizer.printable(eos_ids, skip_special=False):
        written = written.replace(tokenizer.decode([token]), "")
    candidates = list(formats.CALL_FORMATS)
    if (own := tokenizer.response_fields.get("tool_calls")) and (open := _pattern(own, "open")):
        close = _pattern(own, "close")
        if close or own.get("content") == "json":  # Otherwise a cut call would look whole.
            candidates.append(CallFormat(open=open, close=close, response_field=own))
    for form in candidates:
        if ReplyFormat(calls=form, tools=tools_of([_TOOL])).parse(written).calls == [PROBE]:
            return form
    return None


def _turn_openings(tokenizer: Tokenizer, reasoning: ReasoningFormat) -> tuple[str, ...]:
    """What the template writes after a user's message and after a result, up to any reasoning."""
    openings = set()
    chats: list[list[Any]] = [[QUESTION], [QUESTION, CALLING, RESULT]]
    for chat in chats:
        text = _render(tokenizer, chat, add_generation_prompt=True)
        _, found, after = text.rpartition(chat[-1]["content"])
        ids = tokenizer.encode(regex.split(reasoning.open, after)[0], add_special_tokens=False)
        if found and (opening := tokenizer.decode(ids).strip()):
            openings.add(opening)
    return tuple(openings)


def _render(tokenizer: Tokenizer, chat: list[Any], add_generation_prompt: bool = False) -> str:
    """It is empty if there is no template, or one that refuses the chat."""
    for tools in [{"type": "function", "function": _TOOL}], None:
        options = {"tools": tools, "add_generation_prompt": add_generation_prompt}
        with contextlib.suppress(ValueError):
            return tokenizer.render_chat(chat, options)
    return ""


def _pattern(field: Mapping[str, Any], end: str) -> str | None:
    """What opens or closes a field of one of transformers' response templates."""
    literals = field.get(end, [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return field.get(f"{end}_pattern") or "|".join(map(formats.literal, literals)) or None


def _special_tokens(
    form: ReasoningFormat | CallFormat | None, tokenizer: Tokenizer
) -> frozenset[int]:
    if form is None:
        return frozenset()
    spelt_out = str(form).replace("\\", "")
    return frozenset(token for text, token in tokenizer.special_ids.items() if text in spelt_out)
