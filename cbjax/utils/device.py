"""What cbjax asks of the device that it runs on, and whether this process can use it."""

import os
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized  # No public call asks without starting.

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


_is_running = _was_forked_while_running = False


def check_not_forked() -> None:
    """Refuses work in a forked child, which has JAX's state but not its threads, and would hang."""
    if _was_forked_while_running:
        raise RuntimeError(
            "this process was forked after JAX had started, and cannot use it; start processes "
            'with multiprocessing.get_context("spawn"), and build an engine in each'
        )


def _before_fork() -> None:
    global _is_running
    _is_running = backends_are_initialized()


def _in_child() -> None:
    global _was_forked_while_running
    _was_forked_while_running = _is_running


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
