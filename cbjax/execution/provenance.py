"""Tells whether the code that runs is still the code in cbjax's files."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cbjax_kernels
from cbjax.execution import copies, sampler, steps  # noqa: F401  With them, all that is traced.

PACKAGES = Path(__file__).parent.parent, Path(cbjax_kernels.__file__).parent
TRACED = "cbjax.execution.", "cbjax.models.", "cbjax_kernels."


def source_digest() -> bytes | None:
    """None once a file has been edited since its import, or a name in it has been patched."""
    is_patched = any(space.get(name) is not value for space, name, value in _IMPORTED_NAMES)
    return None if is_patched or _hash_files() != _IMPORTED_FILES else _IMPORTED_FILES


def _hash_files() -> bytes:
    paths = (path for package in PACKAGES for path in sorted(package.rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).digest()


def _names(space: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], str, Any]]:
    """Those of a module, and of its classes and tables."""
    for name, value in list(space.items()):
        if callable(value) or name.isupper():
            yield space, name, value
        if isinstance(value, type) and value.__module__ == space.get("__name__"):
            yield from _names(vars(value))
        elif isinstance(value, dict) and name.isupper():
            yield from ((value, *item) for item in value.items())


_IMPORTED_FILES = _hash_files()
_IMPORTED_NAMES = [
    entry
    for name, module in list(sys.modules.items())
    if name.startswith(TRACED)
    for entry in _names(vars(module))
]
