"""The CUDA driver, for what JAX does not report: the memory of a card that nobody has taken."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

LIBRARY = "libcuda.so.1"


def free_bytes(device: Any) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with _context_of(device):
        _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


@contextlib.contextmanager
def holding(device: Any, size: int) -> Iterator[None]:
    """Takes `size` bytes of the card, and gives them back afterwards."""
    address = ctypes.c_uint64()
    with _context_of(device):
        _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    try:
        yield
    finally:
        with _context_of(device):
            _call("cuMemFree_v2", address)


@contextlib.contextmanager
def _context_of(device: Any) -> Iterator[None]:
    """Makes the card's primary context current, which is the one that XLA uses."""
    card, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(card), device.local_hardware_id)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", card)


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(ctypes.CDLL(LIBRARY), name)(*arguments):
        raise RuntimeError(f"the CUDA driver's {name} failed with error {code}")
