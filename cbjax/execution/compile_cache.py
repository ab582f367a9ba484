"""Switches on JAX's persistent compilation cache, unless the user has decided otherwise."""

import contextlib
import os
from pathlib import Path

import jax

from cbjax.utils.units import GIB

# The setting is global, so the cache also takes the user's jitted functions.
MAX_BYTES = 4 * GIB
# By default JAX stores only what took a second to compile, which one layer does not on a CPU.
MIN_COMPILE_SECONDS = 0.1
JAX_DEFAULT_SECONDS = 1.0


def use_persistent_cache() -> None:
    """Points JAX at cbjax's cache folder. JAX creates the folder, and only warns if that fails."""
    user_has_folder = jax.config.jax_compilation_cache_dir is not None
    if user_has_folder or not jax.config.jax_enable_compilation_cache:
        return
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = caches / "cbjax" / "xla"
    _delete_undated_entries(folder)
    if jax.config.jax_compilation_cache_max_size < 0:
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    if jax.config.jax_persistent_cache_min_compile_time_secs == JAX_DEFAULT_SECONDS:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
    jax.config.update("jax_compilation_cache_dir", str(folder))


def _delete_undated_entries(folder: Path) -> None:
    """Deletes entries with no access time, which on jax 0.10 fail every later write.

    A killed process leaves such entries, and so does a run with no size limit.
    """
    with contextlib.suppress(OSError):
        for entry in folder.glob("*-cache"):
            access_time = entry.with_name(entry.name.removesuffix("cache") + "atime")
            if not access_time.exists():
                entry.unlink(missing_ok=True)
