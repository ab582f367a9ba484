"""A thread block's shared memory, which checks that its accesses are ordered.

Vector clocks track the order. ISA: "Memory Consistency Model". Each warp and each mbarrier is an
agent with a time of its own, and a clock holds the latest time of every agent that its owner has
synchronized with. Two accesses to a cell race if one is a write, and the later one's warp has not
heard of the earlier one.

TMA and wgmma work through the async proxy, and all else through the generic one. A generic access
comes before an async one only if a proxy fence lies between them. ISA: "Async proxy".
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tests.ptx import Fault

Ints = NDArray[np.integer[Any]]
Clock = NDArray[np.int32]  # [2, agents]: the times that are KNOWN, and those that are FENCED too.

DYNAMIC_START = 1024  # CUDA keeps the bytes below for itself.
CELL = 2  # The bytes that share one history.
MOST_MBARRIERS = 32
KNOWN, FENCED = range(2)
POISON = 0xFF  # These bytes are NaN in every type of float.


class Clocks:
    """The clock of each warp in a thread block. The warps are the first agents."""

    def __init__(self, warps: int) -> None:
        self.warps = warps
        self.of = np.zeros((warps, 2, warps + MOST_MBARRIERS), np.int32)
        self._advance(np.arange(warps))

    def empty(self) -> Clock:
        return np.zeros_like(self.of[0])

    def now(self, warps: Ints | int) -> Ints:
        return self.of[warps, KNOWN, warps]

    def release(self, warps: Ints) -> Clock:
        """Returns all that these warps know. Their later accesses are not part of it."""
        known = self.of[warps].max(axis=0)
        self._advance(warps)
        return known

    def acquire(self, warps: Ints, clock: Clock) -> None:
        self.of[warps] = np.maximum(self.of[warps], clock)

    def fence_proxies(self, warps: Ints) -> None:
        self.of[warps, FENCED] = self.of[warps, KNOWN]
        self._advance(warps)

    def _advance(self, warps: Ints) -> None:
        self.of[warps, KNOWN, warps] += 1


class _History:
    """The last accesses to each cell. A time of 0 stands for none."""

    def __init__(self, cells: int, warps: int) -> None:
        self.writer = np.zeros(cells, np.int32)
        self.write_time = np.zeros(cells, np.int32)
        self.generic_read_times = np.zeros((cells, warps), np.int32)
        self.async_read_times = np.zeros((cells, warps), np.int32)
        self.is_filling = np.zeros(cells, bool)
        self.async_readers = np.zeros(cells, np.int32)


class SharedMemory:
    """The bytes of shared memory, and the checks on their use.

    The `warps` of a generic access name the warp that touches each of its `cells`.
    """

    def __init__(self, dynamic_bytes: int, clocks: Clocks) -> None:
        self._end = DYNAMIC_START + dynamic_bytes
        self._clocks = clocks

    # Most thread blocks of a small batch have no work, and never need these two.
    @functools.cached_property
    def bytes(self) -> NDArray[np.uint8]:
        return np.full(self._end + -self._end % 16, POISON, np.uint8)

    @functools.cached_property
    def _history(self) -> _History:
        return _History(len(self.bytes) // CELL, self._clocks.warps)

    def cells(self, addresses: Ints, size: int) -> Ints:
        """The cells of `size` bytes at each address, as one row an address."""
        if addresses.min() < DYNAMIC_START or addresses.max() + size > self._end:
            raise Fault("an access lies outside shared memory")
        return addresses[:, None] // CELL + np.arange(max(size // CELL, 1))

    def read(self, cells: Ints, warps: Ints) -> None:
        history = self._history
        self._check_last_write(cells, self._clocks.of[warps, KNOWN, history.writer[cells]])
        history.generic_read_times[cells, warps] = self._clocks.now(warps)

    def write(self, cells: Ints, warps: Ints) -> None:
        history = self._history
        self._check_last_write(cells, self._clocks.of[warps, KNOWN, history.writer[cells]])
        self._check_last_reads(cells, self._clocks.of[warps, KNOWN])
        history.writer[cells] = warps
        history.write_time[cells] = self._clocks.now(warps)

    def start_async_read(self, cells: Ints, warps: Ints) -> None:
        """Begins a read by wgmma or a TMA store, which each of `warps` has to be ready for."""
        self._check_async_access(cells, self._clocks.of[warps].min(axis=0))
        self._history.async_readers[cells] += 1

    def finish_async_read(self, cells: Ints, warps: Ints) -> None:
        self._history.async_readers[cells] -= 1
        for warp in warps:
            self._history.async_read_times[cells, warp] = self._clocks.now(warp)

    def check_async_write(self, cells: Ints, warp: int) -> None:
        clock = self._clocks.of[warp]
        self._check_async_access(cells, clock)
        self._check_last_reads(cells, clock[KNOWN])
        if (self._history.generic_read_times[cells] > clock[FENCED, : self._clocks.warps]).any():
            raise Fault("no proxy fence lies between a plain load and TMA's write")

    def start_filling(self, cells: Ints) -> None:
        """Spoils the target of a copy, until `finish_filling`."""
        self.bytes.view(np.uint16)[cells] = 0xFFFF
        self._history.is_filling[cells] = True

    def finish_filling(self, cells: Ints, agents: Ints | int, times: Ints | int) -> None:
        """The copy counts as a write by the agents whose clocks announce it."""
        self._history.is_filling[cells] = False
        self._history.writer[cells] = agents
        self._history.write_time[cells] = times

    def _check_last_write(self, cells: Ints, known_times: Ints) -> None:
        if self._history.is_filling[cells].any():
            raise Fault("shared memory is used while a copy into it is in flight")
        if (self._history.write_time[cells] > known_times).any():
            raise Fault("race: no barrier lies between a write and another warp's access")

    def _check_last_reads(self, cells: Ints, known_times: Ints) -> None:
        history = self._history
        if history.async_readers[cells].any():
            raise Fault("shared memory is overwritten while wgmma or a TMA store reads it")
        read_times = np.maximum(history.generic_read_times[cells], history.async_read_times[cells])
        if (read_times > known_times[..., : self._clocks.warps]).any():
            raise Fault("race: no barrier lies between a read and another warp's write")

    def _check_async_access(self, cells: Ints, clock: Clock) -> None:
        writers = self._history.writer[cells]
        self._check_last_write(cells, clock[KNOWN, writers])
        is_generic = writers < self._clocks.warps  # TMA's writes belong to an mbarrier.
        is_unfenced = self._history.write_time[cells] > clock[FENCED, writers]
        if (is_generic & is_unfenced).any():
            raise Fault("no proxy fence lies between a plain store and wgmma or TMA")
