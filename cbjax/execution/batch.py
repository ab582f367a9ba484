"""A step's input: one array of int32 that the host packs and the program unpacks."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.sequence import ScheduledStep

LAST_SAMPLED = -1  # Stands for the token that the slot sampled last, and for drafts after it.
NO_DRAFT = -1
NO_SLOT = np.iinfo(np.int32).max  # Out of bounds, so that scatters drop it.

TableEntry = tuple[int, ...]  # Of a block table: (slot, page, *blocks).


class Batch(NamedTuple):
    """A step's inputs, as views into one packed array: NumPy's on the host, JAX's in a program.

    Attributes:
        token_ids: The rows' new tokens, end to end.
        slots, q_lens, kv_lens: For each row, its slot, its new tokens and its whole length. The
            device has a decode's length, so that is left out.
        samples: For each row, whether its next token is sampled.
        guesses: For each row of a step that verifies drafts, its drafts, or `ON_DEVICE`.
        new_pages: For each layer group, the entries that its table gains.
    """

    token_ids: Any
    slots: Any
    q_lens: Any
    kv_lens: Any
    samples: Any
    guesses: Any
    new_pages: list[Any]


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """The layout of one bucket's packed array."""

    tokens: int
    rows: int
    pages: int
    layout: KVLayout
    guesses: int = 0  # For each row.

    @property
    def size(self) -> int:
        return self._parts[-1].stop

    def unpack(self, packed: Any) -> Batch:
        token_ids, slots, q_lens, kv_lens, samples, guesses, *entries = [
            packed[x] for x in self._parts
        ]
        new_pages = [flat.reshape(self.pages, -1) for flat in entries]
        return Batch(
            token_ids,
            slots,
            q_lens,
            kv_lens,
            samples,
            guesses.reshape(self.rows, self.guesses),
            new_pages,
        )

    def pack(self, step: ScheduledStep[Any], pages: Sequence[Sequence[TableEntry]]) -> np.ndarray:
        """A new array each time: a CPU device may still be reading the last one."""
        packed = np.zeros(self.size, np.int32)
        batch, count = self.unpack(packed), len(step.decodes)
        at = count + step.num_drafts
        batch.token_ids[:at], batch.q_lens[:count] = LAST_SAMPLED, 1
        batch.slots[:count] = step.slots
        if step.drafts is not None:
            batch.q_lens[:count] += step.drafts
            batch.guesses[:count] = step.guesses
        for row, (sequence, start, end) in enumerate(step.chunks, count):
            batch.token_ids[at : at + end - start] = sequence.token_ids[start:end]
            batch.slots[row], batch.q_lens[row], batch.kv_lens[row] = (
                sequence.slot,
                end - start,
                end,
            )
            at += end - start
        batch.samples[: len(step.sampling)] = True
        for view, entries in zip(batch.new_pages, pages, strict=True):
            view[:, 0] = NO_SLOT
            if entries:
                view[: len(entries)] = entries
        return packed

    @functools.cached_property
    def _parts(self) -> list[slice]:
        new_pages = [self.pages * (2 + group.blocks_per_page) for group in self.layout.groups]
        sizes = [self.tokens, *[self.rows] * 4, self.rows * self.guesses, *new_pages]
        bounds = itertools.accumulate(sizes, initial=0)
        return [slice(*pair) for pair in itertools.pairwise(bounds)]


def table_entries(step: ScheduledStep[Any], groups: int) -> list[list[TableEntry]]:
    """For each layer group, what its table lacks for this step."""
    entries: list[list[TableEntry]] = [[] for _ in range(groups)]
    for slot, page in step.new_pages:
        entries[page.group].append((slot, page.number, *page.blocks))
    return entries
