"""The record of the experts that a sequence's tokens were sent to."""

import math
from collections.abc import Iterator, Sequence

import numpy as np


class RouteRecord:
    """A sequence's routed experts, in an array for each page of tokens.

    The prefix cache shares those arrays as it shares KV, perhaps before a step has filled them.
    A token that is computed again, as after a preemption, keeps its first recorded experts.

    Args:
        earlier: The experts of the first tokens, `[tokens, expert layers, top_k]`. May be empty.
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
        """Returns the array for a page of tokens, creating the array if necessary."""
        while len(self._pages) <= number:
            shape = (self._page_size, *self._kept[0].shape[1:])
            self._pages.append(np.full(shape, -1, np.int16))
        return self._pages[number]

    def places(self, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        """Returns the runs of rows that tokens [start, end) fill, each with its offset."""
        self._num_computed = end
        return self._rows(start, end)

    def restart(self, cached: Sequence[np.ndarray], tokens: int) -> None:
        """Resumes the record at `tokens`, with the `cached` pages in place of the first ones."""
        self._keep()
        num_pages = math.ceil(tokens / self._page_size)
        swapped = self._pages[len(cached) : num_pages]
        self._pages = [*cached, *swapped]
        self._num_computed = tokens

    def result(self, tokens: int) -> np.ndarray:
        """Returns the experts of the first `tokens` tokens, with -1 for any not yet computed."""
        self._keep()
        known = np.concatenate(self._kept)[:tokens]
        return np.pad(known, [(0, tokens - len(known)), (0, 0), (0, 0)], constant_values=-1)

    def _keep(self) -> None:
        """Adds the newly computed rows to the permanent record."""
        self._kept += [rows for _, rows in self._rows(self._num_kept, self._num_computed)]
        self._num_kept = max(self._num_kept, self._num_computed)

    def _rows(self, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        position = start
        while position < end:
            number, offset = divmod(position, self._page_size)
            rows = self.page(number)[offset : offset + end - position]
            yield position - start, rows
            position += len(rows)
