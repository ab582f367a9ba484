"""What the reply to one prompt can consist of. Its parser and its grammar both follow from that."""

import dataclasses
import enum
from typing import NamedTuple

from cbjax.text.replies.calls import Tool
from cbjax.text.replies.formats import CallFormat, ReasoningFormat, literal, with_any_blanks
from cbjax.text.replies.parser import ConstrainedParser, Parser, Parts


class Start(enum.Enum):
    """Where a prompt leaves the model."""

    NEW_TURN = enum.auto()  # It may open its reasoning.
    IN_REASONING = enum.auto()
    IN_ANSWER = enum.auto()  # Its reasoning is over, or the prompt is no chat.


class ToolChoice(NamedTuple):
    """Which calls a reply may have, as OpenAI's `tool_choice` and `parallel_tool_calls` say.

    Attributes:
        is_required: Whether the reply is one or more calls and nothing else.
        names: The tools that it may call, if not all.
    """

    is_required: bool = False
    names: frozenset[str] | None = None
    is_parallel: bool = True


ANY_CALLS = ToolChoice()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """The parts that the reply to one prompt can have.

    Attributes:
        tools: Those that it may call, in the format `calls`.
        tokens: The special tokens of the markup, which have to stay in the text.
        has_answer: Whether a constraint applies to its content.
        enforces_calls: Whether a constraint holds it to well-formed calls.
    """

    reasoning: ReasoningFormat | None = None
    start: Start = Start.IN_ANSWER
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = ANY_CALLS
    tokens: frozenset[int] = frozenset()
    has_answer: bool = False
    enforces_calls: bool = False

    @property
    def is_constrained(self) -> bool:
        return self.has_answer or self.enforces_calls

    @property
    def allows_free_text(self) -> bool:
        return not (self.has_answer or self.choice.is_required)

    def first_call(self, *tools: Tool) -> str:
        """The pattern that opens a first call to any of these tools, or with none to any at all."""
        assert self.calls and self.calls.frame
        pattern = with_any_blanks(self.calls.frame.first)
        return with_names(pattern, tools) if tools else pattern.replace("NAME", self.calls.name)

    def parser(self) -> Parser:
        is_reasoning = self.start is Start.IN_REASONING
        if not self.is_constrained:
            return Parser(self.reasoning, is_reasoning, self.calls, self.tools)
        first_call = self.first_call(*self.tools) if self.calls else None
        return ConstrainedParser(
            self.reasoning, is_reasoning, self.calls, self.tools, first_call, self.has_answer
        )

    def parse(self, text: str, is_cut: bool = False) -> Parts:
        return self.parser().push(text, is_last=True, is_cut=is_cut)


def with_names(pattern: str, tools: tuple[Tool, ...]) -> str:
    """A pattern of a `Frame`, for any of these tools."""
    return pattern.replace("NAME", f"(?:{'|'.join(literal(tool.name) for tool in tools)})")
