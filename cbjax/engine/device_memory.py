"""Finds the device memory that an engine can plan with, and says why if that is little."""

import gc
import logging
import sys
import weakref

import jax
from jax.sharding import Mesh

from cbjax.config import EngineConfig
from cbjax.execution.runner import Runner
from cbjax.parallel.meshes import from_all_processes
from cbjax.planning.plan import Plan
from cbjax.utils.allocator import FreeMemory, free_memory, memory_fraction
from cbjax.utils.device import check_host_cache
from cbjax.utils.units import MIB, format_bytes

logger = logging.getLogger("cbjax")

JAX_DEFAULT_FRACTION = 0.75
AMPLE_FRACTION = 0.9
GROWING_ALLOCATOR = 0, 12, 1  # The version of JAX from which it can grow past its fraction.
MOSTLY_WHOLE = 0.7  # Of the free memory, in one block.
WORTH_COLLECTING = 64 * MIB  # A collection walks every object, which is slow.

# The model names of the engines that hold device memory now.
holders: weakref.WeakKeyDictionary[Runner, str] = weakref.WeakKeyDictionary()


def free_for_planning(mesh: Mesh, config: EngineConfig, incoming_bytes: int) -> FreeMemory:
    """Returns what the fullest device will have free once the incoming weights are on it.

    Every process gets the same figure, since all have to arrive at the same plan.
    """
    local = _free_in_this_process(mesh, config).less(incoming_bytes)
    return FreeMemory._make(min(from_all_processes(mesh, size)) for size in local)


def release_dropped_engines() -> None:
    """Frees the pools of engines that only a reference cycle keeps alive."""
    if sum(map(_held_bytes, holders)) >= WORTH_COLLECTING:
        gc.collect()


def advice_on_holders() -> str:
    return "".join(f". The engine for {x} holds memory too; close() it" for x in holders.values())


def report_small_pool(plan: Plan, device: jax.Device) -> None:
    """Logs it if the way that JAX allocates keeps the pool small."""
    variable, fraction = memory_fraction()
    is_ample = (fraction or 0) >= AMPLE_FRACTION
    if device.platform != "gpu" or not plan.budget_binds or is_ample:
        return
    if fraction or jax.__version_info__ < GROWING_ALLOCATOR:
        cause = f"JAX may use only {fraction or JAX_DEFAULT_FRACTION:.0%} of the card"
    elif _is_fragmented(device):
        cause = "earlier arrays split the card's free memory"
    else:
        return
    logger.log(
        logging.INFO if fraction else logging.WARNING,  # For those who may not know the setting.
        f"{cause}, which limits the KV pool to {format_bytes(plan.pool_bytes)}; "
        f"for more, set {variable}=0.95 before JAX starts",
    )


def _held_bytes(runner: Runner) -> int:
    return sum(array.nbytes for array in jax.tree.leaves((runner.state, runner.weights.arrays)))


def _is_fragmented(device: jax.Device) -> bool:
    free = free_memory(device)
    return free is not None and free.largest < MOSTLY_WHOLE * free.total


def _free_in_this_process(mesh: Mesh, config: EngineConfig) -> FreeMemory:
    devices = mesh.local_devices
    swap_space = config.host_cache_bytes or 0
    if swap_space:
        check_host_cache(devices[0], swap_space, len(devices))
    reported = [free for free in map(free_memory, devices) if free]
    if not reported and config.kv_cache_bytes is None:
        raise ValueError(f"{devices[0].device_kind} does not report its memory; set kv_cache_bytes")
    if not reported:
        return FreeMemory.unsplit(sys.maxsize)
    total = min(free.total for free in reported)
    if devices[0].platform == "cpu":  # They all share the host's memory.
        return FreeMemory.unsplit(total // len(devices) - swap_space)
    return FreeMemory(total=total, largest=min(free.largest for free in reported))
