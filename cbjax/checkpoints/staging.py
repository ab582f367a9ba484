"""Builds a checkpoint beside its target, and moves it there only when it is whole.

An overwrite takes two renames. If it is stopped between them, the old checkpoint is put back: at
once after an error, and by the next reader or writer after a kill.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from cbjax.utils.locks import locked

SUFFIX = ".cbjax-partial"
NEW = "new"
OLD = "old"
RENAME_SECONDS = 10  # The most that a reader waits for a writer's second rename.


@contextlib.contextmanager
def staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `target` when the block ends."""
    stage = _stage_of(target)
    new = stage / NEW
    target.parent.mkdir(parents=True, exist_ok=True)
    with locked(target):
        _clear_stage(target)
        try:
            new.mkdir(parents=True)
            try:
                yield new
            except OSError as error:
                raise OSError(f"{target} could not be written: {error}") from error
            _sync_files(new)
            if target.exists() and (overwrite or not any(target.iterdir())):
                target.rename(stage / OLD)
            new.rename(target)
        finally:
            _clear_stage(target)


def recover(target: Path) -> None:
    """Makes sure that a checkpoint is at `target`, if an overwrite has just moved it aside."""
    target = target.resolve()
    if target.name and _is_moved_aside(target):
        with locked(target, RENAME_SECONDS):
            _clear_stage(target)


def _stage_of(target: Path) -> Path:
    return target.with_name(target.name + SUFFIX)


def _is_moved_aside(target: Path) -> bool:
    return not target.exists() and (_stage_of(target) / OLD).is_dir()


def _clear_stage(target: Path) -> None:
    stage = _stage_of(target)
    if _is_moved_aside(target):
        (stage / OLD).rename(target)
    # After one of Orbax's writes fails, others may still be adding files.
    shutil.rmtree(stage, ignore_errors=True)


def _sync_files(folder: Path) -> None:
    """Writes a folder's files to the disk, so that a power cut cannot leave them empty."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
