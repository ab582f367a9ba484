"""Finds stop strings in text that arrives piece by piece."""

from collections.abc import Sequence


class StopFilter:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.found: str | None = None

    def push(self, piece: str, armed: bool) -> str:
        """The text that is now safe to show. A stop string counts only if `armed`."""
        text, self._held = self._held + piece, ""
        found = [stop for stop in self._stops if armed and stop in text]
        if found:
            # The first to be complete, so that the result does not depend on the pieces.
            self.found = min(found, key=lambda stop: (text.index(stop) + len(stop), -len(stop)))
            before, stop, _ = text.partition(self.found)
            return before + stop if self._include_stop else before

        for start in range(max(len(text) - self._longest, 0), len(text)):
            rest = text[start:]
            if any(stop.startswith(rest) and stop != rest for stop in self._stops):
                self._held = rest
                return text[:start]
        return text

    def flush(self) -> str:
        return self._held
