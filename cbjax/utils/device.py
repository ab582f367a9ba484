"""What cbjax asks of the device that it runs on."""

import os
from typing import Any

import jax

from cbjax.utils.forks import check_not_forked
from cbjax.utils.host_memory import available_host_bytes
from cbjax.utils.units import GIB, format_bytes
from cbjax_kernels.cards import cuda_capability

PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


def default_device() -> Any:
    """The device that JAX would put a new array on."""
    check_not_forked()
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def default_dtype(device: Any) -> str:
    """Cards before Ampere have no bfloat16."""
    if device.platform == "cpu":
        return "float32"
    capability = cuda_capability(device)
    return "float16" if capability and capability < (8, 0) else "bfloat16"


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


def nbytes(tree: Any) -> int:
    """The size of a pytree's arrays, which may be mere shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
