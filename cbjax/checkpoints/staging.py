"""Builds a checkpoint beside its target, and moves it there only when it is whole."""

import contextlib
import fnmatch
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from cbjax.checkpoints.files import ADAPTER_WEIGHTS, FORMAT_FILE, SMALL_FILES
from cbjax.checkpoints.orbax_format import WEIGHTS
from cbjax.utils.locks import lock

SUFFIX = ".cbjax-partial"
SAFETENSORS = "model*.safetensors", ADAPTER_WEIGHTS
REPLACEABLE = WEIGHTS, *SAFETENSORS, *(name.partition("/")[0] for name in SMALL_FILES)


def local_folder(target: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(target):
        raise ValueError(f"{target} is not a local folder; write to one, then upload it")
    return Path(target).expanduser().resolve()


def check_target(target: Path, overwrite: bool, source: Path | None) -> None:
    """`source` is a folder that has to stay."""
    if source and source.resolve().is_relative_to(target):
        raise ValueError(f"{target} holds the source; choose another folder")
    if target.is_mount() or target == Path.cwd():
        raise ValueError(f"{target} cannot be replaced; give a new folder inside it")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not any(any(target.glob(pattern)) for pattern in (FORMAT_FILE, *SAFETENSORS)):
        raise FileExistsError(f"{target} exists and is not a checkpoint; choose another folder")
    for name in sorted(path.name for path in target.iterdir()):
        if not any(fnmatch.fnmatch(name, pattern) for pattern in REPLACEABLE):
            raise FileExistsError(
                f"{target} holds {name} beside a checkpoint, and is not replaced; "
                "choose another folder"
            )
    if not overwrite:
        raise FileExistsError(
            f"{target} exists; choose another folder, or pass --overwrite (overwrite=True)"
        )


@contextlib.contextmanager
def staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder. What a killed run left is cleared away."""
    stage = target.with_name(target.name + SUFFIX)
    new, old = stage / "new", stage / "old"
    stage.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        descriptor = os.open(stage, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        lock(descriptor, target)
        # After one of Orbax's writes fails, others may still be adding files.
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        for leftover in stage.iterdir():
            shutil.rmtree(leftover)
        new.mkdir()
        try:
            yield new
        except OSError as error:
            raise OSError(f"{target} could not be written: {error}") from error
        for path in new.rglob("*"):  # Unsynced, they could be empty after a power cut.
            _sync(path)
        if overwrite and target.exists():
            target.rename(old)
        new.rename(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
