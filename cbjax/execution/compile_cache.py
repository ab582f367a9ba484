"""Switches on JAX's persistent compilation cache, unless the user has decided otherwise."""

import contextlib
import os
from pathlib import Path

import jax

from cbjax.utils.units import GIB

# The setting is global, so the cache also takes every jit of the user's own.
MAX_BYTES = 4 * GIB
# By default JAX stores only what took a second to compile, which one layer does not on a CPU.
MIN_COMPILE_SECONDS, JAX_DEFAULT_SECONDS = 0.1, 1.0


def use_persistent_cache() -> None:
    """JAX creates the folder, and only warns if it cannot write there."""
    if jax.config.jax_compilation_cache_dir is None and jax.config.jax_enable_compilation_cache:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        folder = caches / "cbjax" / "xla"
        _delete_undated_entries(folder)
        if jax.config.jax_compilation_cache_max_size < 0:
            jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        if jax.config.jax_persistent_cache_min_compile_time_secs == JAX_DEFAULT_SECONDS:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
        jax.config.update("jax_compilation_cache_dir", str(folder))


def _delete_undated_entries(folder: Path) -> None:
    """A kill, or a run with no limit, leaves these. On jax 0.10, one fails every later write."""
    with contextlib.suppress(OSError):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)
