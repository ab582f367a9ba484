"""The record of the experts that a sequence's tokens were sent to."""

from collections.abc import Iterator, Sequence

import numpy as np


class RouteRecord:
    """A sequence's routed experts, in an array for each page of tokens.

    The prefix cache shares those arrays as it shares KV, perhaps before a step has filled them.
    A token that is computed again, as after a preemption, keeps the experts of its first time.

    Args:
        earlier: Those of its first tokens, `[tokens, expert layers, top_k]`. It may have none.
    """

    def __init__(self, page_size: int, earlier: np.ndarray) -> None:
        self._page_size = page_size
        self._kept = [earlier]
        self._num_kept = len(earlier)
        self._pages: list[np.ndarray] = []  # For the KV that the sequence has now.
        self._num_computed = 0

    def emptied(self) -> "RouteRecord":
        """Returns a record of the same shape with no tokens."""
        return RouteRecord(self._page_size, self._kept[0][:0])

    def page(self, number: int) -> np.ndarray:
        while len(self._pages) <= number:
            self._pages.append(np.full((self._page_size, *self._kept[0].shape[1:]), -1, np.int16))
        return self._pages[number]

    def places(self, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        """The rows that tokens [start, end) are to fill, each run with its offset from `start`."""
        self._num_computed = end
        return self._rows(start, end)

    def restart(self, cached: Sequence[np.ndarray], tokens: int) -> None:
        """For a sequence that goes on from `tokens`. KV beyond the `cached` pages is its own."""
        self._keep()
        own = self._pages[len(cached) : -(-tokens // self._page_size)]
        self._pages, self._num_computed = [*cached, *own], tokens

    def result(self, tokens: int) -> np.ndarray:
        """A token that has not been computed has -1."""
        self._keep()
        known = np.concatenate(self._kept)[:tokens]
        return np.pad(known, [(0, tokens - len(known)), (0, 0), (0, 0)], constant_values=-1)

    def _keep(self) -> None:
        self._kept += [rows for _, rows in self._rows(self._num_kept, self._num_computed)]
        self._num_kept = max(self._num_kept, self._num_computed)

    def _rows(self, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        at = start
        while at < end:
            number, offset = divmod(at, self._page_size)
            rows = self.page(number)[offset : offset + end - at]
            yield at - start, rows
            at += len(rows)
