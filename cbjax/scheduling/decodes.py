"""The scheduler's arrays for the sequences that are decoding."""

from typing import Generic

import numpy as np

from cbjax.scheduling.sequence import S


class Decodes(Generic[S]):
    """The running sequences that are past their prompts, as arrays: a step advances hundreds.

    While a sequence is here, its `num_scheduled` and `length` are as of the last call of `synced`.

    Attributes:
        unconfirmed: Its drafts in flight. Its length on the device is at most `lengths` plus these.
        reserved: The tokens that its pages reach to.
        has_new_pages: Whether the device's table lacks some of those pages.
    """

    def __init__(self, slots: int) -> None:
        self.sequences = np.empty(slots, object)
        self.lengths, self.limits, self.unconfirmed, self.reserved = np.zeros((4, slots), np.int32)
        self.has_new_pages = np.zeros(slots, bool)
        self._slots = np.empty(0, np.intp)  # Oldest first.

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, sequence: S) -> bool:
        return self.sequences[sequence.slot] is sequence

    def add(self, sequence: S) -> None:
        slot = sequence.slot
        self.sequences[slot] = sequence
        self.lengths[slot], self.limits[slot] = sequence.length, sequence.max_length
        self.unconfirmed[slot], self.reserved[slot] = 0, sequence.num_reserved
        self._slots = np.concatenate((self._slots, [slot]))

    def discard(self, sequence: S) -> None:
        if sequence in self:
            self.synced(sequence.slot)
            self.sequences[sequence.slot] = None
            self._slots = self._slots[self._slots != sequence.slot]

    def unfinished(self) -> np.ndarray:
        """The slots of those that are sure to have a token yet to be scheduled, oldest first."""
        return self._slots[(self.lengths + self.unconfirmed < self.limits)[self._slots]]

    def synced(self, slot: int) -> S:
        sequence = self.sequences[slot]
        sequence.length = self.lengths.item(slot)
        sequence.num_scheduled = sequence.length - 1
        return sequence
