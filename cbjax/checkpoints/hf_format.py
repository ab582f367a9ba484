"""Hugging Face's format: one safetensors file, or shards with an index."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16 and 8-bit floats)
import numpy as np
import safetensors.numpy

from cbjax.checkpoints.files import INDEX, SINGLE_FILE, Files, Stamp
from cbjax.checkpoints.tensors import Header, Piece
from cbjax_kernels.fp8 import FP8

WEIGHTS_FIELD = (
    "transformers_weights"  # In config.json, it names a file in place of the usual ones.
)
INDEX_SUFFIX = ".safetensors.index.json"
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
DTYPES |= {"F8_E4M3": FP8.name, "U8": "uint8"}


class Safetensors:
    """The tensors of a Hugging Face folder.

    Where there is an index, it alone decides which shard a tensor comes from.
    """

    def __init__(self, files: Files, main_file: str | None = None) -> None:
        """`main_file` is a safetensors file or an index. Unset, it is the model's."""
        self._files = files
        self.headers: dict[str, Header] = {}
        with files.one_version():
            shards = _shard_of_each_tensor(files, main_file or weights_file(files))
            self._path_of = {name: files.folder / shard for name, shard in shards.items()}
            for path in sorted(set(self._path_of.values())):
                with _open(path) as file:
                    names = (name for name, shard in self._path_of.items() if shard == path)
                    self.headers |= {name: _header(file.get_slice(name)) for name in names}

    def read(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        """Opens all the shards first, so that a save which replaces the folder disturbs nothing."""
        with contextlib.ExitStack() as stack:
            with self._files.one_version():
                paths = {self._path_of[name] for name in names}
                shards = {path: _Shard(path, stack) for path in paths}
            for name in names:
                shard = shards[self._path_of[name]]
                try:
                    tensor = shard.read(name, self.headers[name])
                finally:
                    if shard.was_rewritten:
                        raise self._files.changed_error()
                yield tensor
                del tensor  # Before the next one is read.


class _Shard:
    """A safetensors file, which stays open for as long as `stack` does."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._path = path
        self._tensors = stack.enter_context(_safe_open(path))
        self._file = stack.enter_context(path.open("rb"))
        self._first_stamp = self._stamp()
        self._offsets: dict[str, int] = {}

    @property
    def was_rewritten(self) -> bool:
        return self._stamp() != self._first_stamp

    def read(self, name: str, header: Header) -> np.ndarray:
        if header.dtype != FP8.name:
            with _naming_damage(self._path):
                return self._tensors.get_tensor(name)
        # safetensors writes NumPy arrays in FP8, but does not read them.
        self._offsets = self._offsets or _offsets(self._file)
        self._file.seek(self._offsets[name])
        return np.fromfile(self._file, np.uint8, header.nbytes).view(FP8).reshape(header.shape)

    def _stamp(self) -> Stamp:
        return Stamp.of(os.fstat(self._file.fileno()))


def weights_file(files: Files) -> str:
    """Returns the name of the safetensors file or the index that transformers would load."""
    named = (files.read_json("config.json") or {}).get(WEIGHTS_FIELD)
    if named is None:  # A single file wins over an index that an earlier save left behind.
        return INDEX if files.has(INDEX) and not files.has(SINGLE_FILE) else SINGLE_FILE
    is_safetensors = isinstance(named, str) and named.endswith((".safetensors", INDEX_SUFFIX))
    if not is_safetensors or Path(named).is_absolute() or ".." in Path(named).parts:
        raise ValueError(
            f"{files.name}: {WEIGHTS_FIELD} must name safetensors in its folder, not {named!r}"
        )
    return named


def _shard_of_each_tensor(files: Files, main_file: str) -> dict[str, str]:
    """Downloads the shards, if they are on the Hub."""
    files.fetch([main_file])
    index = files.read_json(main_file) if main_file.endswith(INDEX_SUFFIX) else None
    if index is None:
        with _open(files.folder / main_file) as file:
            return dict.fromkeys(file.keys(), main_file)
    if not isinstance(index.get("weight_map"), dict):
        raise ValueError(f"{files.folder / main_file} has no weight_map")
    files.fetch(set(index["weight_map"].values()))
    return index["weight_map"]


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


def _offsets(file: BinaryIO) -> dict[str, int]:
    """Where each tensor starts in a file: after the header's length, the header, and the others."""
    file.seek(0)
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
    with _safe_open(path) as file, _naming_damage(path):
        yield file


def _safe_open(path: Path) -> Any:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing; cbjax needs all the weights, as safetensors: "
            "it does not read PyTorch's .bin files or GGUF"
        )
    with _naming_damage(path):
        # Mapping the file would add all that has been read to the process's memory.
        return safetensors.safe_open(path, framework="np", backend="pread")


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}); download or save it again") from error
