"""A launch's buffers, which check that accesses stay inside them and that blocks do not race."""

import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tests.ptx import Fault
from tests.ptx.shared_memory import Ints

# Each buffer lies in a window of its own, so that an address which strays is in no other buffer.
WINDOW = 1 << 40
NOBODY = 0
SEVERAL = -1


class Buffer:
    """An array's bytes. For one that can be written, it notes the thread blocks that use each."""

    def __init__(self, array: NDArray[np.generic]) -> None:
        self._bytes = array.reshape(-1).view(np.uint8)
        self.size = len(self._bytes)
        self._is_writable = array.flags.writeable
        if self._is_writable:
            self._writers = _lazy_zeros(self.size)
            self._readers = _lazy_zeros(self.size)

    def read(self, offsets: Ints, block: int) -> NDArray[np.uint8]:
        if self._is_writable:
            user = block + 1
            if _has_others(self._writers[offsets], user):
                raise Fault("race: a thread block reads what another has written")
            readers = self._readers[offsets]
            is_alone = (readers == NOBODY) | (readers == user)
            self._readers[offsets] = np.where(is_alone, user, SEVERAL)
        return self._bytes[offsets]

    def write(self, offsets: Ints, values: NDArray[np.uint8], block: int) -> None:
        if not self._is_writable:
            raise Fault("the kernel writes to one of its inputs")
        user = block + 1
        if _has_others(self._writers[offsets], user) or _has_others(self._readers[offsets], user):
            raise Fault("race: a thread block writes what another has used")
        self._writers[offsets] = user
        self._bytes[offsets] = values


def _lazy_zeros(count: int) -> Ints:
    """They take memory only where they are used, however large a buffer is."""
    no_reserve = 0x4000  # Linux's MAP_NORESERVE, which Python names from 3.13 on.
    return np.frombuffer(mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE | no_reserve), np.int32)


def _has_others(users: Ints, user: int) -> bool:
    return bool(((users != NOBODY) & (users != user)).any())


class GlobalMemory:
    """The arrays of a launch. One that is listed twice is an input that is also an output."""

    def __init__(self, arrays: Sequence[NDArray[np.generic]]) -> None:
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
