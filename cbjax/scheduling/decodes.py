"""The running sequences that are past their prompts, as arrays: a step advances hundreds."""

from typing import Generic

import numpy as np

from cbjax.scheduling.sequence import S


class Decodes(Generic[S]):
    """While a sequence is here, its `scheduled` and `length` are as of its last `visit`."""

    def __init__(self, slots: int) -> None:
        self.sequences = np.empty(slots, object)
        self.lengths, self.limits = np.zeros((2, slots), np.int32)
        self._slots = np.empty(0, np.intp)  # Oldest first.

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, sequence: S) -> bool:
        return self.sequences[sequence.slot] is sequence

    def add(self, sequence: S) -> None:
        slot = sequence.slot
        self.sequences[slot] = sequence
        self.lengths[slot], self.limits[slot] = sequence.length, sequence.max_length
        self._slots = np.concatenate((self._slots, [slot]))

    def discard(self, sequence: S) -> None:
        if sequence in self:
            self.visit(sequence.slot)
            self.sequences[sequence.slot] = None
            self._slots = self._slots[self._slots != sequence.slot]

    def unfinished(self) -> np.ndarray:
        """The slots of those with a token yet to be scheduled, oldest first."""
        return self._slots[(self.lengths < self.limits)[self._slots]]

    def visit(self, slot: int) -> S:
        sequence = self.sequences[slot]
        sequence.length = self.lengths.item(slot)
        sequence.scheduled = sequence.length - 1
        return sequence
