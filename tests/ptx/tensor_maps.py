"""Tensor maps, which tell TMA where a tensor lies and what box of it a copy moves.

ISA: "Tensors". Their 128 bytes are opaque to a kernel, so the simulator has a format of its own.
"""

import ctypes
import functools

import numpy as np

from tests.ptx import Fault
from tests.ptx.machine import Mask
from tests.ptx.shared_memory import Ints

MOST_AXES = 5
NO_SWIZZLE = 16  # A swizzle permutes chunks of 16 bytes, so over 16 bytes it does nothing.
SIGNATURE = 0x7E50


class TensorMap(ctypes.Structure):
    """Axes run from the outermost to the innermost. `strides` count elements."""

    _fields_ = (
        ("base", ctypes.c_int64),
        ("shape", ctypes.c_int64 * MOST_AXES),
        ("strides", ctypes.c_int64 * MOST_AXES),
        ("box", ctypes.c_int32 * MOST_AXES),
        ("rank", ctypes.c_int16),
        ("itemsize", ctypes.c_int16),
        ("swizzle", ctypes.c_int16),
        ("signature", ctypes.c_int16),
    )

    def check(self) -> None:
        """Applies the conditions of the driver's `cuTensorMapEncodeTiled`."""
        if self.signature != SIGNATURE:
            raise Fault("TMA is given something other than a tensor map")
        shape = self.shape[: self.rank]
        box = self.box[: self.rank]
        *strides, innermost_stride = (x * self.itemsize for x in self.strides[: self.rank])
        row_bytes = box[-1] * self.itemsize
        conditions = {
            "an address in multiples of 16": self.base % 16 == 0,
            "sizes of 1 to 2^32": all(0 < size <= 2**32 for size in shape),
            "a box of 1 to 256 each way": all(0 < size <= 256 for size in box),
            "contiguous rows": innermost_stride == self.itemsize,
            "strides in multiples of 16 bytes": all(stride % 16 == 0 for stride in strides),
            "strides below 2^40 bytes": all(stride < 2**40 for stride in strides),
            "a box's rows in multiples of 16 bytes": row_bytes % 16 == 0,
            "a box's rows within the swizzle": self.swizzle == NO_SWIZZLE
            or row_bytes <= self.swizzle,
        }
        for condition, holds in conditions.items():
            if not holds:
                raise Fault(f"a tensor map needs {condition}; its shape is {shape}, its box {box}")

    def elements(self, corner: list[int]) -> tuple[Ints, Mask]:
        """The address of each element of the box at `corner`, and whether the tensor has it."""
        indices = _box_indices(tuple(self.box[: self.rank])) + corner
        is_inside = ((indices >= 0) & (indices < self.shape[: self.rank])).all(axis=1)
        addresses = self.base + self.itemsize * (indices @ self.strides[: self.rank])
        return addresses, is_inside


@functools.cache
def _box_indices(box: tuple[int, ...]) -> Ints:
    return np.indices(box).reshape(len(box), -1).T


def swizzled(addresses: Ints, swizzle: int) -> Ints:
    """Where bytes of shared memory really lie, in a layout that is `swizzle` bytes wide.

    ISA: "Swizzling Modes". A chunk's number is XORed with that of its line of 128 bytes. Both come
    from the address itself, wherever the buffer starts.
    """
    line = addresses // 128 % (swizzle // 16)
    return addresses ^ (line * 16)
