"""What cbjax asks of the device that it runs on."""

import os
from typing import Any

import jax

from cbjax.memory.host import available_host_bytes
from cbjax.memory.units import GIB, format_bytes

MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


def default_device() -> Any:
    """The device that JAX would put a new array on."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def default_dtype(device: Any) -> str:
    return "float32" if device.platform == "cpu" else "bfloat16"


def free_bytes(device: Any) -> int | None:
    """What JAX's allocator can still hand out, if it says. That may be far less than a card has."""
    if device.platform == "cpu":
        return available_host_bytes()
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    free = stats["bytes_limit"] - stats["bytes_in_use"]
    # The pool is one array, so it has to fit one gap of an allocator that cannot grow.
    is_reserved = stats.get("pool_bytes", 0) > 0.99 * stats["bytes_limit"]
    return min(free, stats.get("largest_free_block_bytes") or free) if is_reserved else free


def check_host_cache(device: Any, size: int, devices: int = 1) -> None:
    """Host memory is taken as requests are swapped out, when it is too late to refuse."""
    pinned = int(os.environ.get(PINNED_LIMIT) or 64) * GIB
    if device.platform == "gpu" and size >= pinned:
        raise ValueError(
            f"host_cache_bytes is {format_bytes(size)}, but has to stay below the "
            f"{format_bytes(pinned)} that XLA may pin; lower it, or raise {PINNED_LIMIT}"
        )
    if size > (available := available_host_bytes() // devices):
        raise ValueError(
            f"host_cache_bytes is {format_bytes(size)}, but the host has "
            f"{format_bytes(available)} available{' for each device' * (devices > 1)}; lower it"
        )


def memory_fraction() -> tuple[str, float | None]:
    """The setting for JAX's share of a GPU, under the name that is in use, and its value if set."""
    for name in MEMORY_FRACTION, "XLA_CLIENT_MEM_FRACTION":
        if value := os.environ.get(name):
            return name, float(value)
    return MEMORY_FRACTION, None


def nbytes(tree: Any) -> int:
    """The size of a pytree's arrays, which may be mere shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
