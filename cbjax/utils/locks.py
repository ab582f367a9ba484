"""Keeps two commands from writing to one place."""

import os


def lock(descriptor: int, path: os.PathLike[str]) -> None:
    """Holds an open file or folder until it is closed, or the process ends in any way."""
    import fcntl  # Windows lacks it, and only the commands that write need it.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BlockingIOError(
            f"another cbjax command is writing {path}; wait for it, or choose another path"
        ) from None
