"""Switches on JAX's persistent compilation cache, unless the user has decided otherwise."""

import os
from pathlib import Path

import jax


def use_persistent_cache() -> None:
    """The setting is global. JAX creates the folder, and only warns if it cannot write there."""
    if jax.config.jax_compilation_cache_dir is None and jax.config.jax_enable_compilation_cache:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(caches / "cbjax" / "xla"))
