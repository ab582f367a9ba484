"""Tells whether the code that runs is still the code in cbjax's files."""

import hashlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cbjax_kernels

PACKAGES = Path(__file__).parent.parent, Path(cbjax_kernels.__file__).parent
MOSAIC = "cbjax_kernels.mosaic"

Binding = tuple[Mapping[str, Any], str, Any]  # A namespace, a name, and its value when imported.
_watched: dict[str, list[Binding]] = {}


def watch(*prefixes: str) -> None:
    """Notes what the names of these modules stand for. They must have just been imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes):
            _watched[name] = list(_bindings(vars(module)))


def import_mosaic() -> None:
    """If a user imported it first, it may be patched already, and stays unwatched."""
    if MOSAIC not in sys.modules:
        importlib.import_module(MOSAIC)
        watch(MOSAIC)


def source_digest(with_mosaic: bool) -> bytes | None:
    """None once a file has been edited since its import, or a name in it may have been patched."""
    bindings = (binding for module in _watched.values() for binding in module)
    is_patched = any(space.get(name) is not value for space, name, value in bindings)
    if is_patched or (with_mosaic and MOSAIC not in _watched):
        return None
    return _IMPORTED_FILES if _hash_files() == _IMPORTED_FILES else None


def _hash_files() -> bytes:
    paths = (path for package in PACKAGES for path in sorted(package.rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).digest()


def _bindings(space: Mapping[str, Any]) -> Iterator[Binding]:
    """The functions and constants of a module, and of its classes and tables."""
    for name, value in list(space.items()):
        if callable(value) or name.isupper():
            yield space, name, value
        if isinstance(value, type) and value.__module__ == space.get("__name__"):
            yield from _bindings(vars(value))
        elif isinstance(value, dict) and name.isupper():
            yield from ((value, *item) for item in value.items())


_IMPORTED_FILES = _hash_files()
