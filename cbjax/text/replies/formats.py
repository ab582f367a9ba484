"""The ways in which models mark their reasoning and their tool calls.

Each format has lenient patterns, by which any reply is read, and exact ones, to which a constraint
holds a reply. llguidance compiles the exact ones too, so they have no look-around.
"""

import dataclasses
import enum
import re
from typing import NamedTuple

from cbjax.text.replies.arguments import GEMMA_STRING, GLM_TAGS, JSON_STRING, QWEN_TAGS

NAME = r'[^ \t\r\n"\\<>{}\[\]]+'
JSON_NAME = r'[^"\\\x00-\x1f]+'
# Without a bound, a model that is at a loss writes only blanks. Each costs work for every tool.
BLANKS = r"[ \t\r\n]{0,8}"


def literal(text: str) -> str:
    """A pattern for this text, in the syntax that Python and llguidance share."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def with_any_blanks(pattern: str) -> str:
    return pattern.replace(BLANKS, r"[ \t\r\n]*")


def _spaced(*parts: str) -> str:
    return BLANKS.join(parts)


class Syntax(enum.Enum):
    """How a call's arguments are written."""

    JSON = enum.auto()
    QWEN = enum.auto()
    GLM = enum.auto()
    GEMMA = enum.auto()


TAGS = {Syntax.QWEN: QWEN_TAGS, Syntax.GLM: GLM_TAGS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """The markup around a model's reasoning.

    Attributes:
        open, close: Patterns. With no `close`, it runs to the reply's end.
        markers: Their texts, if they are literal, which a constraint needs.
        headers: The pattern ahead of each later part of the reply, which may be reasoning again.
        gap: The exact pattern between `close` and what follows.
        answer_header: The exact pattern ahead of an answer.
    """

    open: str
    close: str | None
    markers: tuple[str, str] | None = None
    headers: str | None = None
    gap: str = r"[ \n]{0,2}"
    answer_header: str = ""


def between(open: str, close: str, **patterns: str) -> ReasoningFormat:
    markers = open, close
    return ReasoningFormat(open=literal(open), close=literal(close), markers=markers, **patterns)


class Frame(NamedTuple):
    """The exact patterns around the arguments of calls. `NAME` in them stands for a tool's name.

    Attributes:
        first, further: What opens the first call, and each further one if there can be any.
        closing, end: What follows each call's arguments, and then the last call.
        trigger: Text that has this in it is a call, and so has to be a valid one.
    """

    first: str
    further: str | None
    closing: str
    end: str
    trigger: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallFormat:
    """The markup of a model's tool calls.

    Attributes:
        open: A pattern. With a group `name`, the arguments follow; otherwise whole calls in JSON.
        close: A pattern, which is searched from the end of `open`. None is the reply's end.
        frame: None for a format that no constraint can enforce.
        name: The pattern of the tool names that it can hold.
        arguments_key: If a call is a JSON object with no marker, the key of its arguments.
        response_field: For a tokenizer's own format, the field by which transformers parses it.
    """

    open: str
    close: str | None
    frame: Frame | None = None
    syntax: Syntax = Syntax.JSON
    name: str = NAME
    arguments_key: str | None = None
    response_field: dict[str, object] | None = dataclasses.field(default=None, hash=False)


def _outside(quoted: str, pattern: str) -> str:
    """`pattern`, except where it lies within a match of `quoted`."""
    return f"(?:{quoted})(*SKIP)(*FAIL)|{pattern}"


def _json_call(arguments_key: str) -> str:
    return _spaced('"name"', ":", '"NAME"', ",", f'"{arguments_key}"', ":", "")


def _after_brace(pattern: str) -> str:
    return _spaced(r"\{", pattern)


_NAMED = f"(?P<name>{NAME})"
_STRING_SO_FAR = JSON_STRING + "?"
_BRACE = _spaced("", r"\}")

_HERMES_CALL = _spaced("<tool_call>", r"\{", _json_call("arguments"))
HERMES = CallFormat(
    open="<tool_call>",
    close=_outside(_STRING_SO_FAR, "</tool_call>"),
    name=JSON_NAME,
    frame=Frame(
        first=_HERMES_CALL,
        further=BLANKS + _HERMES_CALL,
        closing=_spaced(_BRACE, "</tool_call>"),
        end=BLANKS,
        trigger="<tool_call>",
    ),
)

_XML_CALL = f"(<tool_call>{BLANKS})?<function=NAME>"
_XML_END = f"({BLANKS}</tool_call>)?{BLANKS}"
QWEN3_CODER = CallFormat(
    open=rf"(<tool_call>\s*)?<function={_NAMED}>",
    close=_outside(
        rf"<parameter=.*?(</parameter>|(?=</function>\s*</tool_call>)|\Z)|{_STRING_SO_FAR}",
        r"</function>(\s*</tool_call>)?",
    ),
    syntax=Syntax.QWEN,
    frame=Frame(
        first=_XML_CALL,
        further=_XML_END + _XML_CALL,
        closing=BLANKS + "</function>",
        end=_XML_END,
        trigger="<tool_call>|<function=",
    ),
)

GLM = CallFormat(
    open=rf"<tool_call>{_NAMED}(?=\s*(<arg_key>[^<>\n]+</arg_key>|</tool_call>|\{{))",
    close=_outside(rf"<arg_value>.*?(</arg_value>|\Z)|{_STRING_SO_FAR}", "</tool_call>"),
    syntax=Syntax.GLM,
    frame=Frame(
        first="<tool_call>NAME",
        further=BLANKS + "<tool_call>NAME",
        closing=BLANKS + "</tool_call>",
        end=BLANKS,
        trigger="<tool_call>",
    ),
)

_LLAMA_TYPE = "(" + _spaced('"type"', ":", '"function"', ",", "") + ")?"
_LLAMA_CALL = _after_brace(_LLAMA_TYPE + _json_call("parameters"))
_PYTHON_TAG = r"(<\|python_tag\|>)?"
_BALANCED = rf'(?P<object>\{{(?:[^{{}}"]++|{JSON_STRING}|(?&object))*+\}})'
LLAMA_3 = CallFormat(
    open=_PYTHON_TAG + with_any_blanks(_LLAMA_CALL).replace("NAME", _NAMED),
    close=rf"\G{_BALANCED}\K\s*\}}(\s*;)?",
    arguments_key="parameters",
    frame=Frame(
        first=_PYTHON_TAG + _LLAMA_CALL,
        further=_spaced("", ";", _LLAMA_CALL),
        closing=_BRACE,
        end=BLANKS,
        trigger=with_any_blanks(_LLAMA_CALL).replace("NAME", JSON_NAME),
    ),
)

_TOOL_CALLS = r"\[TOOL_CALLS\]"
_MISTRAL_ID = "[a-zA-Z0-9]{9}"
MISTRAL_LIST = CallFormat(
    open=_TOOL_CALLS,
    close=None,
    name=JSON_NAME,
    frame=Frame(
        first=_spaced(_TOOL_CALLS, r"\[", r"\{", _json_call("arguments")),
        further=_spaced("", ",", r"\{", _json_call("arguments")),
        closing="(" + _spaced("", ",", '"id"', ":", f'"{_MISTRAL_ID}"') + f")?{_BRACE}",
        end=_spaced("", r"\]"),
        trigger=_TOOL_CALLS,
    ),
)

_MISTRAL_CALL = rf"{_TOOL_CALLS}NAME(\[CALL_ID\]{_MISTRAL_ID})?\[ARGS\]{BLANKS}"
MISTRAL = CallFormat(
    open=rf"{_TOOL_CALLS}{_NAMED}(\[CALL_ID\]\w+)?\[ARGS\]",
    close=_outside(_STRING_SO_FAR, f"(?={_TOOL_CALLS})"),
    frame=Frame(
        first=_MISTRAL_CALL, further=_MISTRAL_CALL, closing="", end="", trigger=_TOOL_CALLS
    ),
)

_GEMMA_CALL = r"<\|tool_call>call:NAME"
GEMMA_4 = CallFormat(
    open=_GEMMA_CALL.replace("NAME", _NAMED),
    close=_outside(f"{GEMMA_STRING}|{_STRING_SO_FAR}", r"<tool_call\|>"),
    syntax=Syntax.GEMMA,
    frame=Frame(
        first=_GEMMA_CALL,
        further=BLANKS + _GEMMA_CALL,
        closing=r"<tool_call\|>",
        end=BLANKS,
        trigger=r"<\|tool_call>",
    ),
)

# A reply of gpt-oss's is several messages, each with a header.
_NEXT_MESSAGE = r"(<\|end\|>)?(<\|start\|>assistant)?"
_CHANNEL, _BODY = r"<\|channel\|>\w+", r" ?(<\|constrain\|> ?)?\w*<\|message\|>"
_CUT_SHORT = r"<\|(end|start|channel)\|>((?!<\|message\|>).)*\Z"
_CALL_CHANNEL, _RECIPIENT = r"<\|channel\|>(commentary|analysis)", r" to=functions\.NAME"
_JSON_BODY = r"( ?<\|constrain\|> ?(json|JSON)| json)?<\|message\|>"
GPT_OSS = CallFormat(
    open=rf"{_NEXT_MESSAGE}({_CHANNEL})? to=functions\.{_NAMED}({_CHANNEL})?{_BODY}",
    close=None,
    frame=Frame(
        first=f"({_CALL_CHANNEL}{_RECIPIENT}|{_RECIPIENT}{_CALL_CHANNEL}){_JSON_BODY}",
        further=None,
        closing="",
        end="",
        trigger=r" to=functions\.",
    ),
)

CALL_FORMATS = HERMES, QWEN3_CODER, GLM, LLAMA_3, MISTRAL_LIST, MISTRAL, GEMMA_4, GPT_OSS

# What a model is made to write if it has to call, and its own format cannot be enforced.
_BARE_CALL = _after_brace(_json_call("arguments"))
BARE_JSON = CallFormat(
    open=r"(?=\{)",
    close=None,
    name=JSON_NAME,
    frame=Frame(first=_BARE_CALL, further=None, closing=_BRACE, end="", trigger=r"\{"),
)

# By the pattern that gives each away in a chat template. Some only ever strip earlier reasoning.
REASONING_FORMATS = {
    "</?think>": between("<think>", "</think>"),
    r"\[/?THINK\]": between("[THINK]", "[/THINK]"),
    r"<channel\|>": between("<|channel>thought", "<channel|>"),
    r"<\|channel\|>analysis": between(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        headers=f"{_NEXT_MESSAGE}{_CHANNEL}{_BODY}|{_CUT_SHORT}",
        gap=r"<\|start\|>assistant",
        answer_header=rf"<\|channel\|>final{_JSON_BODY}",
    ),
}
