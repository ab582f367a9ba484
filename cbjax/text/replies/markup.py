"""How a model marks its reasoning and its tool calls, found out from its tokenizer.

A format is a field of one of transformers' response templates, and may add `headers` for its
`Section`. A tokenizer's own come first.
"""

import dataclasses
import json
from collections.abc import Callable, Collection
from typing import Any, Self

import regex

from cbjax.text.replies.parser import Parts, Reply, Section, ToolCall
from cbjax.text.tokenizer import Tokenizer

Format = dict[str, Any]

NAME = r"(?P<name>[\w.-]+)"
# In this shape, transformers casts the arguments to the types of the tool's schema.
NAMED = {"content": "json", "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
NEXT_MESSAGE = r"(<\|end\|>)?(<\|start\|>assistant)?"  # A reply of gpt-oss's is several.
CHANNEL, BODY = r"<\|channel\|>\w+", r" ?(<\|constrain\|> ?)?\w*<\|message\|>"
CUT_SHORT = r"<\|(end|start|channel)\|>((?!<\|message\|>).)*\Z"
# One that is never closed runs to the end, or each would be searched to the end in vain.
PARAMETER = r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?(</parameter>|\Z)"
CALL_FORMATS: dict[str, Format] = {
    "Hermes, Qwen2.5, Qwen3": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "Qwen3-Coder": NAMED
    | {
        "open_pattern": rf"<tool_call>\s*<function={NAME}>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": PARAMETER},
    },
    "Llama 3": NAMED
    | {
        "open_pattern": rf'\{{\s*("type": "function",\s*)?"name": "{NAME}",\s*"parameters":',
        "close_pattern": r"\}\s*\Z",
    },
    "Mistral, as a list": {"open": "[TOOL_CALLS]", "content": "json"},
    "Mistral": NAMED
    | {
        "open_pattern": rf"\[TOOL_CALLS\]{NAME}(\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
    },
    "Gemma 4": NAMED
    | {
        "open_pattern": rf"<\|tool_call>call:{NAME}",
        "close": "<tool_call|>",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>'] * 2]},
    },
    "gpt-oss": NAMED
    | {"open_pattern": rf"{NEXT_MESSAGE}({CHANNEL})? to=functions\.{NAME}({CHANNEL})?{BODY}"},
}
REASONING_FORMATS: list[Format] = [
    {"open": "<think>", "close": "</think>"},
    {"open": "[THINK]", "close": "[/THINK]"},
    {"open": "<|channel>thought", "close": "<channel|>"},
    {
        "open": "<|channel|>analysis<|message|>",
        "close": "<|end|>",
        "headers": f"{NEXT_MESSAGE}{CHANNEL}{BODY}|{CUT_SHORT}",
    },
]
REASONING_FIELDS = "thinking", "reasoning", "reasoning_content"

PROBE = ToolCall("probe_tool", {"key": "value"})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
_TOOL = {"name": PROBE.name, "description": "Any.", "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _TOOL}]


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """The parts that the reply to one prompt can have."""

    reasoning: Section | None
    calls: Section | None
    tools: list[Any]
    prompt_tail: str

    @property
    def tokens(self) -> list[int]:
        """The special tokens of its markup, which have to stay in the text."""
        return [token for x in (self.reasoning, self.calls) if x for token in x.tokens]

    def parse(self, text: str) -> Parts:
        return Reply(self.reasoning, self.calls, self.tools, self.prompt_tail).push(text, True)


@dataclasses.dataclass(frozen=True)
class Markup:
    """How a model marks its reasoning and its calls, and whether its template shows tools."""

    reasoning: Section | None
    shows_tools: bool
    calls: Section | None

    @classmethod
    def of(cls, tokenizer: Tokenizer, eos_ids: Collection[int]) -> Self:
        """Has the chat template write a call, and takes the first format that reads it back."""
        own = tokenizer.response_fields
        thoughts = [own[name] for name in REASONING_FIELDS if name in own]
        thoughts += (x for x in REASONING_FORMATS if x["open"] in tokenizer.chat_template)
        reasoning = _section(thoughts[0], tokenizer) if thoughts else None

        question = {"role": "user", "content": "Call it."}
        call = {"id": "123456789", "type": "function", "function": PROBE._asdict()}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        offer, whole = (_render(tokenizer, chat) for chat in ([question], [question, answer]))
        written = whole.rpartition(question["content"])[2]
        for end in (tokenizer.decode([token]) for token in tokenizer.printable(eos_ids, False)):
            written = written.replace(end, "")

        def reads_it_back(section: Section) -> bool:
            return Reply(None, section, PROBE_TOOLS, "").push(written, is_last=True).calls == [
                PROBE
            ]

        formats = filter(None, [own.get("tool_calls"), *CALL_FORMATS.values()])
        calls = next(filter(reads_it_back, (_section(x, tokenizer) for x in formats)), None)
        return cls(reasoning, PROBE.name in offer, calls)


def _render(tokenizer: Tokenizer, chat: list[Any]) -> str:
    try:
        return tokenizer.render_chat(chat, {"tools": PROBE_TOOLS, "add_generation_prompt": False})
    except ValueError:  # It has no template, or one that refuses tools.
        return ""


def _section(form: Format, tokenizer: Tokenizer) -> Section:
    from transformers.utils.chat_parsing import parse_response

    field = {name: value for name, value in form.items() if name != "headers"}
    template = {"start_anchor": "\0", "fields": {"it": field | {"optional": True}}}
    spelt_out = str(form).replace("\\", "")

    def read_calls(text: str, tools: list[Any]) -> list[ToolCall]:
        return _calls(lambda: parse_response(text, template, prefix="", tools=tools)["it"])

    return Section(
        open=_marker(form, "open"),
        close=_marker(form, "close"),
        tokens=[token for text, token in tokenizer.special_ids.items() if text in spelt_out],
        read_calls=read_calls,
        headers=regex.compile(form["headers"], regex.DOTALL) if "headers" in form else None,
    )


def _marker(form: Format, end: str) -> Any:
    """The pattern that opens or closes a section, with the blanks around it, if it has one."""
    literals = form.get(end, [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    pattern = form.get(f"{end}_pattern") or "|".join(map(regex.escape, literals))
    return regex.compile(rf"(?:(?<!\s)\s+)?(?:{pattern})\s*", regex.DOTALL) if pattern else None


def _calls(parse: Callable[[], Any]) -> list[ToolCall]:
    try:
        parsed = parse()
        json.dumps(parsed, allow_nan=False)
    except (ValueError, KeyError, RecursionError):
        return []
    items = [parsed]
    while items and all(isinstance(item, list) for item in items):
        items = [inner for item in items for inner in item]
    calls = []
    for item in items:
        match item.get("function", item) if isinstance(item, dict) else None:
            case {"name": str(name), "arguments": dict(arguments)}:
                calls.append(ToolCall(name, arguments))
            case {"name": str(name), **rest} if not rest:
                calls.append(ToolCall(name, {}))
            case _:
                return []
    return calls


# The whole reply is one call in JSON, since a schema makes it so.
BARE_CALL = Section(regex.compile(""), None, (), lambda text, _: _calls(lambda: json.loads(text)))
