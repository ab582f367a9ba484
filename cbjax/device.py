"""What cbjax asks of the device that it runs on."""

from typing import Any

import jax
import psutil


def default_device() -> Any:
    """The device that JAX would put a new array on."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def default_dtype(device: Any) -> str:
    return "float32" if device.platform == "cpu" else "bfloat16"


def free_bytes(device: Any) -> int | None:
    """What JAX's allocator can still hand out, if it says. That may be far less than a card has."""
    if device.platform == "cpu":
        return psutil.virtual_memory().available
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def nbytes(tree: Any) -> int:
    """The size of a pytree's arrays, which may be mere shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
