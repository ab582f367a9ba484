"""Which folders a checkpoint may be written to."""

import fnmatch
import os
from pathlib import Path

from cbjax.checkpoints.files import ADAPTER_WEIGHTS, FORMAT_FILE, SMALL_FILES, WEIGHTS
from cbjax.checkpoints.staging import recover

SAFETENSORS = "model*.safetensors", ADAPTER_WEIGHTS
REPLACEABLE = WEIGHTS, *SAFETENSORS, *(name.partition("/")[0] for name in SMALL_FILES)


def local_folder(target: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(target):
        raise ValueError(f"{target} is not a local folder; write to one, then upload it")
    return Path(target).expanduser().resolve()


def check_target(target: Path, overwrite: bool, source: Path | None) -> None:
    """Refuses a target whose replacement would lose files. `source` is a folder that must stay."""
    recover(target)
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
