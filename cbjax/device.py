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


def free_bytes(device: Any) -> int:
    """What JAX's allocator can still hand out, which may be far less than the card has."""
    if device.platform == "cpu":
        return psutil.virtual_memory().available
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        raise ValueError(
            f"{device.device_kind} reports no memory limit, so the KV pool cannot be sized; "
            "unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return stats["bytes_limit"] - stats["bytes_in_use"]
