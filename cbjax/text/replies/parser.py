"""Takes a model's reply apart as it streams: reasoning first, then content and tool calls.

transformers' streaming parser will not do: at a malformed call it raises, and loses the text.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import regex
from regex import Match, Pattern

from cbjax.text.replies.calls import Tool, ToolCall, read_calls
from cbjax.text.replies.formats import CallFormat, ReasoningFormat

# Past this many characters, held text is searched again only once it has grown by an eighth.
# Otherwise a long call would cost the square of its length.
ALWAYS_SEARCHED = 1024
LONGEST_OPTIONAL_TAG = 16  # A call's end is certain once this many characters follow it.
LEADING_BLANKS = r"(?:(?<!\s)\s+)?"


@dataclasses.dataclass
class Parts:
    """The reasoning, content and calls in a piece of a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)


class Parser:
    """The parser of one reply, which takes it piece by piece.

    The parts add up to the same, however the text is cut. A malformed call stays content.

    Attributes:
        has_malformed_call: Whether there has been one.
    """

    is_enforced = False

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        is_reasoning: bool,
        calls: CallFormat | None,
        tools: Sequence[Tool],
    ) -> None:
        self._calls, self._tools = calls, tools
        self._open = _marker(reasoning.open if reasoning else None)
        self._close = _marker(reasoning.close if reasoning else None)
        self._headers = _compiled(reasoning and reasoning.headers)
        self._call_open = _marker(calls.open if calls else None)
        self._call_close = _compiled(calls and calls.close and rf"(?:{calls.close})\s*")
        self._after_reasoning = _either(self._close, self._call_open)
        self._after_content = _either(self._headers, self._call_open)
        self._held, self._is_last, self._searched = "", False, 0
        self._is_cut = False
        self._opening: Match[str] | None = None  # Of the call that `_held` is the rest of.
        self._early_calls: list[ToolCall] = []  # Made in the reasoning, and perhaps again after it.
        self.has_malformed_call = False
        # Each state reads what it can, and returns the next one, or None to wait for more.
        self._state: Callable[[Parts], Any] = self._in_reasoning if is_reasoning else self._at_start

    @property
    def call_so_far(self) -> str | None:
        """The text of a call that is not yet complete."""
        return self._opening[0] + self._held if self._opening else None

    def push(self, text: str, is_last: bool, is_cut: bool = False) -> Parts:
        """Reads a piece. With `is_cut`, the reply ends here though the model would have gone on."""
        self._is_cut = is_cut
        self._held, self._is_last, parts = self._held + text, is_last, Parts()
        if not is_last and ALWAYS_SEARCHED < len(self._held) < self._searched * 9 // 8:
            return parts
        while (self._held or self._opening) and (following := self._state(parts)):
            self._state = following
        self._searched = len(self._held)
        return parts

    def _at_start(self, parts: Parts) -> Any:
        marker = self._starting(self._open)
        if not marker:
            return self._past_reasoning
        if self._is_settled(marker):
            self._take(marker.end())
            return self._in_reasoning

    def _in_reasoning(self, parts: Parts) -> Any:
        text, marker = self._take_until(self._after_reasoning)
        parts.reasoning += text
        if marker is None:
            return None
        if self._close and self._close.fullmatch(marker):
            self._take(len(marker))
            return self._past_reasoning
        return self._at_call_in_reasoning

    def _at_call_in_reasoning(self, parts: Parts) -> Any:
        """A call counts only if the model itself ends its reasoning, or its reply, with calls."""
        close = self._close and self._close.search(self._held)
        if not (close or self._is_last):
            return None
        text = self._take(close.start() if close else len(self._held))
        inner = Parser(None, False, self._calls, self._tools).push(text, is_last=True)
        is_draft = bool(inner.content) or (self._is_cut and not close)
        parts.reasoning += text if is_draft else ""
        self._early_calls = [] if is_draft else inner.calls
        parts.calls += self._early_calls
        return self._in_reasoning

    def _past_reasoning(self, parts: Parts) -> Any:
        return self._in_content

    def _in_content(self, parts: Parts) -> Any:
        text, marker = self._take_until(self._after_content)
        parts.content += text
        if marker is None:
            return None
        if self._open and self._headers and self._headers.fullmatch(marker):
            self._take(len(marker))
            return self._in_reasoning if self._open.search(marker) else self._in_content
        assert self._call_open is not None
        self._opening = self._call_open.match(self._held)
        self._take(len(marker))
        return self._in_call

    def _in_call(self, parts: Parts) -> Any:
        assert self._calls and self._opening
        close = self._call_close and self._call_close.search(self._held)
        if not (self._is_last or (close and close.end() + LONGEST_OPTIONAL_TAG < len(self._held))):
            return None
        opening, self._opening = self._opening, None
        body = self._take(close.start() if close else len(self._held))
        closing = self._take(len(close[0])) if close else ""
        if calls := read_calls(self._calls, opening, body, closing, self._tools, self.is_enforced):
            parts.calls += [call for call in calls if call not in self._early_calls]
        else:
            parts.content += opening[0] + body + closing
            self.has_malformed_call = True
        return self._in_content

    def _starting(self, pattern: Pattern[str] | None) -> Match[str] | None:
        """The marker that the held text starts with, or may yet turn out to."""
        return pattern and pattern.match(self._held, partial=not self._is_last)

    def _take_until(self, pattern: Pattern[str] | None) -> tuple[str, str | None]:
        """Takes the text that is ahead of any marker. The marker is given if it is all there."""
        marker = pattern and pattern.search(self._held, partial=not self._is_last)
        if not marker:
            return self._take(len(self._held)), None
        if self._is_settled(marker):
            return self._take(marker.start()), marker[0]
        # A search prefers a whole match to a partial one, which may start ahead of it.
        return self._take(marker.start() if marker.partial else 0), None

    def _is_settled(self, marker: Match[str]) -> bool:
        """One that reaches the end of the text so far may yet grow, or turn out to be none."""
        return self._is_last or (not marker.partial and marker.end() < len(self._held))

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken


class ConstrainedParser(Parser):
    """The parser of a reply that follows a grammar, which it has to read as the grammar does.

    A call in the reasoning ends it. An answer is given as it is, whatever markup it holds.
    """

    is_enforced = True

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        is_reasoning: bool,
        calls: CallFormat | None,
        tools: Sequence[Tool],
        first_call: str | None,
        has_answer: bool,
    ) -> None:
        super().__init__(reasoning, is_reasoning, calls, tools)
        self._has_answer = has_answer
        self._first_call = _marker(first_call)
        self._answer_header = _compiled(reasoning and reasoning.answer_header)
        if reasoning:
            gap = rf"(?:{reasoning.gap}|.*\Z)"  # The reply may be cut off within it.
            self._close = _compiled(f"{LEADING_BLANKS}{reasoning.close}{gap}")
            self._after_reasoning = _either(self._close, self._first_call)

    def _at_call_in_reasoning(self, parts: Parts) -> Any:
        return self._in_content

    def _past_reasoning(self, parts: Parts) -> Any:
        if not self._has_answer:
            return self._in_content
        if call := self._starting(self._first_call):
            return self._in_content if self._is_settled(call) else None
        if self._answer_header is None:
            return self._in_answer
        header = self._starting(self._answer_header)
        if not header:  # The reply was cut off within it.
            return self._in_content
        if self._is_settled(header):
            self._take(header.end())
            return self._in_answer

    def _in_answer(self, parts: Parts) -> Any:
        parts.content += self._take(len(self._held))


@functools.lru_cache(maxsize=256)
def _compiled(pattern: str | None) -> Pattern[str] | None:
    return regex.compile(pattern, regex.DOTALL, cache_pattern=False) if pattern else None


def _marker(pattern: str | None) -> Pattern[str] | None:
    """The pattern with the blanks around it."""
    return _compiled(pattern and rf"{LEADING_BLANKS}(?:{pattern})\s*")


def _either(*patterns: Pattern[str] | None) -> Pattern[str] | None:
    return _compiled("|".join(x.pattern for x in patterns if x))
