"""Keeps the process under Linux's limit on memory maps, at which XLA would abort it.

On a CPU, each compiled program holds hundreds of maps for as long as its engine is open.
"""

import gc
from pathlib import Path

import jax

MAPS = Path("/proc/self/maps")
LIMIT = Path("/proc/sys/vm/max_map_count")
# The maps to leave free. An engine that has started can then still compile its programs.
ROOM_FOR_AN_ENGINE = 12_000
ROOM_FOR_A_PROGRAM = 5_000


def check_free_maps(needed: int) -> None:
    """Raises `RuntimeError` if fewer are free, even after JAX's own caches are emptied."""
    if not LIMIT.exists() or _free_maps() >= needed:
        return
    jax.clear_caches()
    gc.collect()
    if _free_maps() < needed:
        raise RuntimeError(
            f"compiled programs have nearly used up this process's {int(LIMIT.read_text()):,} "
            "memory maps; close() the engines that you are done with, or raise vm.max_map_count"
        )


def _free_maps() -> int:
    return int(LIMIT.read_text()) - MAPS.read_bytes().count(b"\n")
