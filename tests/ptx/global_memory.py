"""A launch's buffers, which check that accesses stay inside them and that blocks do not race."""

import itertools
import mmap
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tests.ptx import Fault
from tests.ptx.shared_memory import Ints

# Each buffer lies in a window of its own, so that an address which strays is in no other buffer.
WINDOW = 1 << 40
NOBODY = 0
SEVERAL = -1


class Visibility:
    """Which accesses to global memory a thread block is ordered after.

    A block's accesses belong to its current `epoch`, which ends at each atomic and proxy fence.

    Attributes:
        known: The epochs that the block is ordered after, its own included.
        fenced: Those whose stores its TMA copies see too.
    """

    def __init__(self, epochs: Iterator[int]) -> None:
        self._epochs = epochs
        self.known = [NOBODY]
        self.fenced = [NOBODY]
        self._begin_epoch()

    def acquire_and_release(self, released: list[int]) -> None:
        """Exchanges epochs with those that earlier atomics have `released` at an address."""
        self.known = sorted({*self.known, *released})
        released[:] = self.known
        self._begin_epoch()

    def fence_proxies(self) -> None:
        self.fenced = self.known.copy()
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self.epoch = next(self._epochs)
        self.known.append(self.epoch)


class Buffer:
    """An array's bytes. For one that can be written, it notes the epochs that use each."""

    def __init__(self, array: NDArray[np.generic]) -> None:
        self._bytes = array.reshape(-1).view(np.uint8)
        self.size = len(self._bytes)
        self._is_writable = array.flags.writeable
        self._released: dict[int, list[int]] = {}  # By the offset of an atomic.
        if self._is_writable:
            self._writers = _lazy_zeros(self.size)
            self._readers = _lazy_zeros(self.size)

    def read(self, offsets: Ints, user: Visibility, by_tma: bool = False) -> NDArray[np.uint8]:
        if self._is_writable:
            writers = self._writers[offsets]
            if not np.isin(writers, user.known).all():
                raise Fault("race: a thread block reads what another has written")
            if by_tma and not np.isin(writers, user.fenced).all():
                raise Fault("no proxy fence lies between a store to global memory and TMA's read")
            is_after_all = np.isin(self._readers[offsets], user.known)
            self._readers[offsets] = np.where(is_after_all, user.epoch, SEVERAL)
        return self._bytes[offsets]

    def write(self, offsets: Ints, values: NDArray[np.uint8], user: Visibility) -> None:
        if not self._is_writable:
            raise Fault("the kernel writes to one of its inputs")
        if not np.isin([self._writers[offsets], self._readers[offsets]], user.known).all():
            raise Fault("race: a thread block writes what another has used")
        self._writers[offsets] = user.epoch
        self._bytes[offsets] = values

    def atomic_add(self, offsets: Ints, amount: int, user: Visibility) -> NDArray[np.uint32]:
        """Adds to a word, with acquire and release semantics. Returns the word's earlier value."""
        released = self._released.setdefault(int(offsets.flat[0]), [])
        user.acquire_and_release(released)
        earlier = self.read(offsets, user).view(np.uint32)
        self.write(offsets, (earlier + np.uint32(amount)).view(np.uint8), user)
        user.acquire_and_release(released)
        return earlier


def _lazy_zeros(count: int) -> Ints:
    """They take memory only where they are used, however large a buffer is."""
    no_reserve = 0x4000  # Linux's MAP_NORESERVE, which Python names from 3.13 on.
    return np.frombuffer(mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE | no_reserve), np.int32)


class GlobalMemory:
    """The arrays of a launch. One that is listed twice is an input that is also an output."""

    def __init__(self, arrays: Sequence[NDArray[np.generic]]) -> None:
        self.epochs = itertools.count(NOBODY + 1)
        self._buffers: dict[int, Buffer] = {}
        windows: dict[int, int] = {}
        for array in arrays:
            if id(array) not in windows:
                window = windows[id(array)] = len(windows) + 1
                self._buffers[window] = Buffer(array)
        self.addresses = [windows[id(array)] * WINDOW for array in arrays]

    def locate(self, addresses: Ints, size: int) -> tuple[Buffer, Ints]:
        """The buffer that holds `size` bytes at each address, and their offsets, a row for each."""
        window = int(addresses.min()) // WINDOW
        starts = addresses - window * WINDOW
        buffer = self._buffers.get(window)
        if buffer is None or starts.max() + size > buffer.size:
            raise Fault(f"the address {addresses.max():#x} lies outside every buffer")
        return buffer, starts[:, None] + np.arange(size)
