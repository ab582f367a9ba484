"""What JAX's allocator can give on a device, and how to keep that in one piece.

The KV pool is one array, so it has to fit the allocator's largest free block. On a GPU the
allocator reserves a share of the card, and fills it from the top. From jax 0.12.1 on, it can grow
above that share, so the first arrays come to lie between two blocks that never join.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbjax.utils import cuda_driver
from cbjax.utils.host_memory import available_host_bytes
from cbjax.utils.units import GIB, MIB
from cbjax_kernels.cards import cuda_capability

FRACTION_NAMES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
# Asked to grow, the allocator tries for more, and backs off in steps of a tenth.
GROWABLE_SHARE = 0.9


class FreeMemory(NamedTuple):
    """The bytes that new arrays can take: in `total`, and as the `largest` single one."""

    total: int
    largest: int

    @classmethod
    def unsplit(cls, size: int) -> "FreeMemory":
        return cls(size, size)

    def less(self, size: int) -> "FreeMemory":
        """What is left beside many small arrays, which fill the smaller blocks first."""
        return FreeMemory(self.total - size, min(self.largest, self.total - size))


def free_memory(device: Any) -> FreeMemory | None:
    """What JAX can still allocate on a device, if it says. That may be far less than a card has."""
    if device.platform == "cpu":
        return FreeMemory.unsplit(available_host_bytes())
    if not (stats := _stats(device)):
        return None
    unused, growth = stats.reserved - stats.in_use, _growth(device, stats)
    return FreeMemory(unused + growth, max(stats.largest_block, growth))


def make_room(device: Any, size: int) -> None:
    """Keeps the next `size` bytes of arrays from splitting the free memory.

    It has the allocator grow first, if that can. New arrays then fill the new memory before they
    touch the largest block, which they at most shorten.
    """
    with sparing_the_driver(device) as growth:
        if (step := min(size, growth)) and (stats := _stats(device)):
            for filler in [_filler(device, stats.largest_block), _filler(device, step)]:
                filler.delete()


def keep_free(device: Any, size: int) -> None:
    """Grows the allocator now, if `size` more bytes would make it take the whole card later."""
    if cuda_capability(device) and (stats := _stats(device)) and stats.largest_block < size:
        make_room(device, size)


@contextlib.contextmanager
def sparing_the_driver(device: Any) -> Iterator[int]:
    """Keeps the allocator from taking the whole card, and yields the bytes that it may grow by."""
    stats = _stats(device) if cuda_capability(device) else None
    if not stats or not (growth := _growth(device, stats)):
        yield 0
        return
    with cuda_driver.holding(device, stats.driver_reserve):
        yield growth


def memory_fraction() -> tuple[str, float | None]:
    """The setting for JAX's share of a GPU, under the name that is in use, and its value if set."""
    for name in FRACTION_NAMES:  # JAX refuses to start with both.
        if value := os.environ.get(name):
            return name, float(value)
    return FRACTION_NAMES[0], None


class _Stats(NamedTuple):
    """An allocator's statistics. Of its `limit`, it has `reserved` some from the driver."""

    limit: int
    reserved: int
    in_use: int
    largest_block: int

    @property
    def driver_reserve(self) -> int:
        """For CUDA graphs, loaded kernels, cuBLAS and NCCL, which JAX does not allocate."""
        return max(GIB, self.limit // 32)


def _stats(device: Any) -> _Stats | None:
    stats = device.memory_stats() or {}
    if stats.get("pool_bytes") == 0:  # It reserves its share at the first allocation.
        _filler(device, 0).delete()
        stats = device.memory_stats()
    if "bytes_limit" not in stats:
        return None
    # Only the default allocator reports the other two. The rest have no blocks to split.
    limit, in_use = stats["bytes_limit"], stats["bytes_in_use"]
    reserved = stats.get("pool_bytes") or limit
    largest = stats.get("largest_free_block_bytes") or reserved - in_use
    return _Stats(limit, reserved if reserved < 0.99 * limit else limit, in_use, largest)


def _growth(device: Any, stats: _Stats) -> int:
    """The limit may be the whole card, some of which CUDA and other processes have."""
    growth = stats.limit - stats.reserved
    if growth and cuda_capability(device):
        spare = cuda_driver.free_bytes(device) - stats.driver_reserve
        growth = min(growth, int(spare * GROWABLE_SHARE))
    return max(growth, 0)


def _filler(device: Any, size: int) -> jax.Array:
    """An array of `size` bytes, rounded down to whole MiB, but not empty."""
    if size < MIB:
        return jax.device_put(np.zeros(1, np.uint8), device).block_until_ready()
    # Outside `jit`, JAX would make the array on the default device first.
    zeros = functools.partial(jnp.zeros, (size // MIB, MIB), jnp.uint8)
    on_device = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    return jax.jit(zeros, out_shardings=on_device)().block_until_ready()
