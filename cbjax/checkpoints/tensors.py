"""Reads tensors one at a time from one safetensors file, or from indexed shards."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np
import safetensors

from cbjax.checkpoints.files import INDEX, Files

SINGLE_FILE = "model.safetensors"
FLOATS = "BF16", "F16", "F32", "F64"


class Tensors:
    """Where there is an index, it alone decides which shard a tensor comes from."""

    def __init__(self, files: Files) -> None:
        self._name = files.name
        index = files.read_json(INDEX)
        # As in transformers, a single file wins over an index that an earlier save left behind.
        if index is None or (files.folder / SINGLE_FILE).exists():
            files.fetch([SINGLE_FILE])
            with _open(files.folder / SINGLE_FILE) as file:
                shards = dict.fromkeys(file.keys(), SINGLE_FILE)
        elif isinstance(index.get("weight_map"), dict):
            shards = index["weight_map"]
            files.fetch(set(shards.values()))
        else:
            raise ValueError(f"{files.folder / INDEX} has no weight_map")
        self.paths = {name: files.folder / shard for name, shard in shards.items()}

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises unless the tensor is there, in floats of this shape. Reads only a header."""
        if name not in self.paths:
            raise ValueError(f"{self._name} lacks the tensor {name}, which config.json calls for")
        with _open(self.paths[name]) as file:
            header = file.get_slice(name)
            dtype, found = header.get_dtype(), tuple(header.get_shape())
        if dtype not in FLOATS:
            raise ValueError(f"{self._name}: {name} is {dtype}; use an unquantized checkpoint")
        if found != shape:
            raise ValueError(
                f"{self._name}: {name} has shape {found}, and config.json implies {shape}"
            )

    def read(self, name: str) -> np.ndarray:
        with _open(self.paths[name]) as file:
            return file.get_tensor(name)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; cbjax needs all the weights, as safetensors")
    try:
        # Mapping the file would add all that has been read to the process's memory.
        with safetensors.safe_open(path, framework="np", backend="pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}); download or save it again") from error
