"""Keeps two commands from writing to one place."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def locked(target: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Locks a file or folder until the block or the process ends. `target` need not exist."""
    real = target.resolve()
    path = real.with_name(f".{real.name}.lock")
    lock = filelock.FileLock(path, timeout=wait_seconds)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(
            f"another cbjax command is writing {target}; wait for it, or choose another path"
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # On Windows, filelock deletes the file itself.
            path.unlink()
        lock.release()
