"""The scheduler's arrays for the sequences that are decoding."""

from typing import Generic

import numpy as np

from cbjax.scheduling.sequence import S


class Decodes(Generic[S]):
    """The running sequences that are past their prompts, as arrays indexed by slot.

    A step advances hundreds of decodes at once, in these arrays only. A sequence's `num_scheduled`
    and `length` are stale until `synced` is called.

    Attributes:
        lengths: Each sequence's `length`.
        limits: Each sequence's `max_length`.
        unconfirmed: The drafts in flight. The device's length is at most `lengths + unconfirmed`.
        reserved: The tokens that the sequence's pages have room for.
        has_new_pages: Whether the device's block table lacks some of those pages.
    """

    def __init__(self, slots: int) -> None:
        self.sequences = np.empty(slots, object)
        self.lengths = np.zeros(slots, np.int32)
        self.limits = np.zeros(slots, np.int32)
        self.unconfirmed = np.zeros(slots, np.int32)
        self.reserved = np.zeros(slots, np.int32)
        self.has_new_pages = np.zeros(slots, bool)
        self._slots = np.empty(0, np.intp)  # Oldest first.

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, sequence: S) -> bool:
        return self.sequences[sequence.slot] is sequence

    def add(self, sequence: S) -> None:
        slot = sequence.slot
        self.sequences[slot] = sequence
        self.lengths[slot] = sequence.length
        self.limits[slot] = sequence.max_length
        self.unconfirmed[slot] = 0
        self.reserved[slot] = sequence.num_reserved
        self._slots = np.concatenate((self._slots, [slot]))

    def discard(self, sequence: S) -> None:
        """Removes a sequence, if present, and brings the sequence's counts up to date."""
        if sequence in self:
            self.synced(sequence.slot)
            self.sequences[sequence.slot] = None
            self._slots = self._slots[self._slots != sequence.slot]

    def unfinished(self) -> np.ndarray:
        """Returns the slots that are sure to need another token, oldest first."""
        is_below_limit = self.lengths + self.unconfirmed < self.limits
        return self._slots[is_below_limit[self._slots]]

    def synced(self, slot: int) -> S:
        """Returns a slot's sequence, with its counts updated from the arrays."""
        sequence = self.sequences[slot]
        sequence.length = self.lengths.item(slot)
        sequence.num_scheduled = sequence.length - 1
        return sequence
