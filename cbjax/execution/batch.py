"""A step's input: one array of int32 that the host packs and the program unpacks."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import numpy as np

from cbjax.request import Sample
from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.sequence import ScheduledStep

LAST_SAMPLED = -1  # In place of the token that the slot sampled last, and for drafts after it.
NO_DRAFT = -1
NO_SLOT = np.iinfo(np.int32).max  # Out of bounds, so that scatters drop it.

TableEntry = tuple[int, ...]  # Of a block table: (slot, page, *blocks).
A = TypeVar("A", np.ndarray, jax.Array)


class Batch(NamedTuple, Generic[A]):
    """A step's inputs, as views into one packed array: NumPy's on the host, JAX's in a program.

    Attributes:
        token_ids: The rows' new tokens, end to end.
        slots, q_lens, kv_lens: For each row, its slot, its new tokens and its whole length. The
            device has a decode's length, so that is left out.
        is_sampled: For each row, whether its next token is sampled.
        guesses: For each row of a step that verifies drafts, its drafts, or `ON_DEVICE`.
        new_pages: For each layer group, the entries that its table gains.
    """

    token_ids: A
    slots: A
    q_lens: A
    kv_lens: A
    is_sampled: A
    guesses: A
    new_pages: list[A]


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

    def unpack(self, packed: A) -> Batch[A]:
        parts = [packed[part] for part in self._parts]
        token_ids, slots, q_lens, kv_lens, is_sampled, guesses, *entries = parts
        new_pages = [cast(A, flat.reshape(self.pages, -1)) for flat in entries]
        guesses = guesses.reshape(self.rows, self.guesses)
        return Batch(token_ids, slots, q_lens, kv_lens, is_sampled, guesses, new_pages)

    def pack(
        self, step: ScheduledStep[Sample], pages: Sequence[Sequence[TableEntry]]
    ) -> np.ndarray:
        """Packs a step into a new array, since a CPU device may still be reading the last one."""
        packed = np.zeros(self.size, np.int32)
        batch = self.unpack(packed)
        num_decodes = len(step.decodes)
        offset = num_decodes + step.num_drafts
        batch.token_ids[:offset] = LAST_SAMPLED
        batch.slots[:num_decodes] = step.slots
        batch.q_lens[:num_decodes] = 1
        if step.drafts and step.num_drafts:
            batch.q_lens[:num_decodes] += step.drafts.counts
            batch.guesses[:num_decodes] = step.drafts.guesses

        for row, (sample, start, end) in enumerate(step.chunks, num_decodes):
            length = end - start
            batch.token_ids[offset : offset + length] = sample.token_ids[start:end]
            batch.slots[row] = sample.slot
            batch.q_lens[row] = length
            batch.kv_lens[row] = end
            offset += length
        batch.is_sampled[: len(step.sampling)] = True

        for view, entries in zip(batch.new_pages, pages, strict=True):
            view[:, 0] = NO_SLOT
            if entries:
                view[: len(entries)] = entries
        return packed

    @functools.cached_property
    def _parts(self) -> list[slice]:
        """The place of each of `Batch`'s fields in the packed array."""
        rows = self.rows
        sizes = [self.tokens, rows, rows, rows, rows, rows * self.guesses]
        sizes += [self.pages * (2 + group.blocks_per_page) for group in self.layout.groups]
        bounds = itertools.accumulate(sizes, initial=0)
        return [slice(*pair) for pair in itertools.pairwise(bounds)]


def table_entries(step: ScheduledStep[Sample], groups: int) -> list[list[TableEntry]]:
    """Lists, for each layer group, the entries that its block table lacks for this step."""
    entries: list[list[TableEntry]] = [[] for _ in range(groups)]
    for slot, page in step.new_pages:
        entries[page.group].append((slot, page.number, *page.blocks))
    return entries
