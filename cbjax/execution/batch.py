"""A step's input: one array of int32 that the host packs and the program unpacks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cbjax.memory.layout import KVLayout
from cbjax.scheduling.sequence import Chunk

IN_FLIGHT = -1  # Stands for the token that the slot sampled last.
NO_SLOT = np.iinfo(np.int32).max  # Out of bounds, so that scatters drop it.


class Batch(NamedTuple):
    """Views into the packed array, padded with zeros: NumPy's on the host, JAX's in a program.

    Attributes:
        token_ids: The rows' new tokens, end to end.
        slots, q_lens, kv_lens: For each row, its slot, its new tokens and its whole length.
        sampled: The indices of the tokens whose next token is sampled.
        new_pages: For each layer group, a (slot, page, *blocks) for each page that is begun.
    """

    token_ids: Any
    slots: Any
    q_lens: Any
    kv_lens: Any
    sampled: Any
    new_pages: list[Any]


@dataclasses.dataclass(frozen=True)
class BatchShape:
    tokens: int
    rows: int
    layout: KVLayout

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._parts()))

    def unpack(self, packed: Any) -> Batch:
        parts, start = [], 0
        for shape in self._parts():
            parts.append(packed[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        token_ids, slots, q_lens, kv_lens, sampled, *new_pages = parts
        return Batch(token_ids, slots, q_lens, kv_lens, sampled, new_pages)

    def pack(self, chunks: Sequence[Chunk[Any]]) -> np.ndarray:
        """A new array each time: a CPU device may still be reading the last one."""
        packed = np.zeros(self.size, np.int32)
        batch, page_size, count = self.unpack(packed), self.layout.page_size, len(chunks)
        token_ids: list[int] = []
        sampled, begun = [], []
        for sequence, start, end, samples, _ in chunks:
            token_ids += sequence.token_ids[start:end] or [IN_FLIGHT]
            if samples:
                sampled.append(len(token_ids) - 1)
            for first in range(start + -start % page_size, end, page_size):
                begun.append((sequence, first // page_size))

        batch.token_ids[: len(token_ids)] = token_ids
        batch.slots[:count] = [chunk.sequence.slot for chunk in chunks]
        batch.q_lens[:count] = [chunk.end - chunk.start for chunk in chunks]
        batch.kv_lens[:count] = [chunk.end for chunk in chunks]
        batch.sampled[: len(sampled)] = sampled
        for group, entries in enumerate(batch.new_pages):
            entries[:, 0] = NO_SLOT
            # Once a ring is full, its entries stay as they are.
            fresh = ((s, page) for s, page in begun if page < len(s.pages[group]))
            for i, (sequence, page) in enumerate(fresh):
                entries[i] = sequence.slot, page, *sequence.pages[group][page]
        return packed

    def _parts(self) -> list[tuple[int, ...]]:
        most_pages = self.rows + self.tokens // self.layout.page_size
        new_pages = [(most_pages, 2 + group.blocks_per_page) for group in self.layout.groups]
        return [(self.tokens,), *[(self.rows,)] * 4, *new_pages]
