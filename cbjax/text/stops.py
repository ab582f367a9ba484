"""Finds stop strings in text that arrives piece by piece."""

import bisect
from collections.abc import Mapping, Sequence

FIRST_MARK = 0xD800  # A lone surrogate, which decoded text never has.


class Stops:
    """A request's stop strings, as they will look in its text.

    A special token that the text leaves out can still be part of a stop string. It then stands in
    the text as a mark, one character that is never shown.

    Attributes:
        marks: The mark of each such token, by its id.
        by_spelling: Each stop string, by every way in which it can appear.
    """

    def __init__(self, strings: Sequence[str], skipped_ids: Mapping[str, int]) -> None:
        self.marks: dict[int, str] = {}
        spellings = list(strings)
        all_text = "\0".join(strings)
        used = [special for special in skipped_ids if special in all_text] if strings else []
        for special in sorted(used, key=len, reverse=True):
            mark = self.marks[skipped_ids[special]] = chr(FIRST_MARK + len(self.marks))
            spellings = [spelling.replace(special, mark) for spelling in spellings]
        self.by_spelling = dict(zip([*strings, *spellings], [*strings, *strings], strict=True))
        self.longest = max(map(len, strings), default=0)
        self._sorted = sorted(self.by_spelling)
        self._hidden = dict.fromkeys(map(ord, self.marks.values()))

    def could_start_with(self, text: str) -> bool:
        """Whether a stop string starts with this, and is longer."""
        index = bisect.bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def without_marks(self, text: str) -> str:
        return text.translate(self._hidden) if self._hidden else text


class StopFilter:
    """A filter that holds a sample's text back while it could be the start of a stop string."""

    def __init__(self, stops: Stops, include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._held = ""
        self.found: str | None = None

    def push(self, piece: str, armed: bool) -> str:
        """The text that is now safe to show. A stop string counts only if `armed`."""
        stops, text, self._held = self._stops, self._held + piece, ""
        if found := [spelling for spelling in stops.by_spelling if armed and spelling in text]:
            # The first to be complete, so that the result does not depend on the pieces.
            first = min(found, key=lambda x: (text.index(x) + len(x), -len(x)))
            self.found = stops.by_spelling[first]
            before = stops.without_marks(text.partition(first)[0])
            return before + self.found if self._include_stop else before

        for start in range(max(len(text) - stops.longest, 0), len(text)):
            if stops.could_start_with(text[start:]):
                text, self._held = text[:start], text[start:]
                break
        return stops.without_marks(text)

    def flush(self) -> str:
        return self._stops.without_marks(self._held)
