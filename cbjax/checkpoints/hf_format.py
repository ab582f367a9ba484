"""Hugging Face's format: one safetensors file, or shards with an index."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16 and 8-bit floats)
import numpy as np
import safetensors.numpy

from cbjax.checkpoints.files import INDEX, Files
from cbjax.checkpoints.tensors import Header, Piece
from cbjax_kernels.fp8 import FP8

SINGLE_FILE = "model.safetensors"
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
DTYPES |= {"F8_E4M3": FP8.name, "U8": "uint8"}


class Safetensors:
    """The tensors of a Hugging Face folder.

    Where there is an index, it alone decides which shard a tensor comes from.
    """

    def __init__(self, files: Files, single_file: str = SINGLE_FILE) -> None:
        index = files.read_json(INDEX)
        # As in transformers, a single file wins over an index that an earlier save left behind.
        if index is None or (files.folder / single_file).exists():
            files.fetch([single_file])
            with _open(files.folder / single_file) as file:
                shards = dict.fromkeys(file.keys(), single_file)
        elif isinstance(index.get("weight_map"), dict):
            shards = index["weight_map"]
            files.fetch(set(shards.values()))
        else:
            raise ValueError(f"{files.folder / INDEX} has no weight_map")
        self._path_of = {name: files.folder / shard for name, shard in shards.items()}
        self._offsets: dict[Path, dict[str, int]] = {}
        self.headers: dict[str, Header] = {}
        for path in sorted(set(self._path_of.values())):
            with _open(path) as file:
                names = (name for name, own in self._path_of.items() if own == path)
                self.headers |= {name: _header(file.get_slice(name)) for name in names}

    def read(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        # Opening a shard parses its whole header, which may list thousands of experts' tensors.
        for path, run in itertools.groupby(names, self._path_of.__getitem__):
            with _open(path) as file:
                for name in run:
                    is_fp8 = self.headers[name].dtype == FP8.name
                    yield self._read_fp8(name) if is_fp8 else file.get_tensor(name)

    def _read_fp8(self, name: str) -> np.ndarray:
        """safetensors writes such NumPy arrays, but does not read them."""
        path, header = self._path_of[name], self.headers[name]
        if path not in self._offsets:
            self._offsets[path] = _offsets(path)
        start = self._offsets[path][name]
        return (
            np.fromfile(path, np.uint8, header.nbytes, offset=start).view(FP8).reshape(header.shape)
        )


def write(folder: Path, pieces: Iterator[Piece], count: int) -> None:
    """A shard for each of the `count` pieces, since a safetensors file cannot be added to."""
    shards: dict[str, str] = {}
    size = 0
    for number in range(1, count + 1):
        shard, piece = f"model-{number:05}-of-{count:05}.safetensors", next(pieces)
        shards |= dict.fromkeys(piece, shard)
        size += sum(tensor.nbytes for tensor in piece.values())
        save_file(folder / shard, piece)
        del piece  # Before the next one is read.
    index = {"metadata": {"total_size": size}, "weight_map": shards}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def save_file(path: Path, piece: Piece) -> None:
    # safetensors silently writes wrong data for an array in any other order.
    ordered = {name: np.asarray(tensor, order="C") for name, tensor in piece.items()}
    try:
        safetensors.numpy.save_file(ordered, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # It makes files that only their owner can read.


def _offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts in a file: after the header's length, the header, and the others."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + x["data_offsets"][0] for name, x in header.items()}


def _header(tensor: Any) -> Header:
    shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
    bits = re.search(r"\d+", dtype)
    size = math.prod(shape) * (int(bits[0]) if bits else 8) // 8
    return Header(shape, DTYPES.get(dtype, dtype), size)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing; cbjax needs all the weights, as safetensors: "
            "it does not read PyTorch's .bin files or GGUF"
        )
    try:
        # Mapping the file would add all that has been read to the process's memory.
        with safetensors.safe_open(path, framework="np", backend="pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}); download or save it again") from error
