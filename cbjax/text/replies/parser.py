"""Takes a model's reply apart as it streams: reasoning first, then content and tool calls.

transformers' streaming parser will not do: at a malformed call it raises, and loses the text.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import regex
from regex import Match, Pattern

# Past this many characters, held text is searched again only once it has grown by an eighth.
# Otherwise a long call would cost the square of its length.
ALWAYS_SEARCHED = 1024


class ToolCall(NamedTuple):
    """A call that the model made."""

    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Section:
    """A marked stretch of a reply.

    Attributes:
        close: None if it runs to the reply's end.
        tokens: The special tokens of its markup, which have to stay in the text.
        read_calls: From its text and the tools on offer to its calls; none if it is malformed.
        headers: For reasoning, the markup ahead of each later part, which may be reasoning again.
    """

    open: Pattern[str]
    close: Pattern[str] | None
    tokens: Collection[int]
    read_calls: Callable[[str, list[Any]], list[ToolCall]]
    headers: Pattern[str] | None = None


@dataclasses.dataclass
class Parts:
    """The reasoning, content and calls in a piece of a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)


class Reply:
    """The parser of one reply, which takes it piece by piece.

    The parts add up to the same, however the text is cut. A malformed call stays content.
    """

    def __init__(
        self, reasoning: Section | None, calls: Section | None, tools: list[Any], prompt_tail: str
    ) -> None:
        self._reasoning, self._calls, self._tools = reasoning, calls, tools
        self._held, self._is_last, self._call_body = "", False, 0
        self._searched = 0
        markers = [x.pattern for x in (reasoning and reasoning.headers, calls and calls.open) if x]
        self._after_content = regex.compile("|".join(markers), regex.DOTALL) if markers else None
        # Each state reads what it can, and returns the next one, or None to wait for more.
        self._state: Callable[[Parts], Any] = self._at_start if reasoning else self._in_content
        opened = reasoning.open.finditer(prompt_tail) if reasoning else ()
        if any(marker.end() == len(prompt_tail) for marker in opened):
            self._state = self._in_reasoning

    def push(self, text: str, is_last: bool) -> Parts:
        self._held, self._is_last, parts = self._held + text, is_last, Parts()
        if not is_last and ALWAYS_SEARCHED < len(self._held) < self._searched * 9 // 8:
            return parts
        while self._held and (following := self._state(parts)):
            self._state = following
        self._searched = len(self._held)
        return parts

    def _at_start(self, parts: Parts) -> Any:
        assert self._reasoning is not None
        marker = self._reasoning.open.match(self._held, partial=not self._is_last)
        if marker is None:
            return self._in_content
        if self._is_settled(marker):
            self._take(marker.end())
            return self._in_reasoning

    def _in_reasoning(self, parts: Parts) -> Any:
        text, marker_length = self._take_until(self._reasoning and self._reasoning.close)
        parts.reasoning += text
        if marker_length is not None:
            self._take(marker_length)
            return self._in_content

    def _in_content(self, parts: Parts) -> Any:
        text, marker_length = self._take_until(self._after_content)
        parts.content += text
        if marker_length is None:
            return None
        section = self._reasoning
        if section and section.headers and section.headers.fullmatch(self._held[:marker_length]):
            reasons_again = section.open.search(self._take(marker_length))
            return self._in_reasoning if reasons_again else self._in_content
        self._call_body = marker_length
        return self._in_call

    def _in_call(self, parts: Parts) -> Any:
        assert self._calls is not None
        marker = self._calls.close and self._calls.close.search(self._held, self._call_body)
        if self._is_last or (marker and self._is_settled(marker)):
            text = self._take(marker.end() if marker else len(self._held))
            calls = self._calls.read_calls(text, self._tools)
            parts.calls += calls
            parts.content += "" if calls else text
            return self._in_content

    def _take_until(self, pattern: Pattern[str] | None) -> tuple[str, int | None]:
        """The text that is ahead of any marker, and the marker's length if it is all there."""
        marker = pattern and pattern.search(self._held, partial=not self._is_last)
        if not marker:
            return self._take(len(self._held)), None
        length = len(marker[0]) if self._is_settled(marker) else None
        return self._take(marker.start()), length

    def _is_settled(self, marker: Match[str]) -> bool:
        """One that reaches the end of the text so far may yet grow, or turn out to be none."""
        return self._is_last or (not marker.partial and marker.end() < len(self._held))

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken
