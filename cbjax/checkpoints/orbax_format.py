"""The converted format: an Orbax checkpoint of one flat dict. docs/checkpoints.md defines it."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from cbjax.checkpoints.files import FORMAT_FILE, FORMAT_VERSION, WEIGHTS, Files
from cbjax.checkpoints.tensors import Header, Piece, divide
from cbjax.utils.units import KIB, MIB

# Each call to Orbax goes through the metadata of every tensor, so with many it should read more.
READ_BYTES, READ_BYTES_A_TENSOR = 128 * MIB, 64 * KIB
CHUNK_BYTES = 16 * MIB


class OrbaxTensors:
    """The tensors of a converted folder."""

    def __init__(self, files: Files) -> None:
        files.fetch([f"{WEIGHTS}/*"])
        self._files = files
        self._folder = (files.folder / WEIGHTS).absolute()
        if not self._folder.is_dir():
            raise FileNotFoundError(f"{self._folder} is missing; copy or convert the model again")
        with self._reading() as ocp:
            # Orbax answers in kind: given its own metadata, it would look for the saver's devices.
            self._abstract = {
                name: np.broadcast_to(np.zeros((), x.dtype), x.shape)
                for name, x in ocp.metadata(self._folder).metadata.items()
            }
        self.headers = {
            n: Header(x.shape, x.dtype.name, x.nbytes) for n, x in self._abstract.items()
        }

    def read(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        limit = max(READ_BYTES, READ_BYTES_A_TENSOR * len(self.headers))
        for run in divide(names, self.headers, limit):
            with self._reading() as ocp:
                piece = ocp.load(self._folder, {name: self._abstract[name] for name in run})
            yield from map(piece.pop, run)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        ocp = _import_orbax()
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        with self._files.one_version():
            try:
                with context:
                    yield ocp
            except Exception as error:  # Orbax raises plain `Exception` too.
                raise ValueError(
                    f"{self._folder} is damaged ({_cause(error)}); copy or convert the model again"
                ) from error


def write(folder: Path, pieces: Iterator[Piece], count: int) -> None:
    ocp = _import_orbax()
    context, weights = ocp.Context(), folder.absolute() / WEIGHTS
    if "[" in str(weights):  # It takes the path for a pattern, and then finds none of its pieces.
        raise OSError("Orbax cannot write to a path with [ in it")
    context.array.saving.use_compression = False  # Weights barely shrink, and would load slower.
    context.array.saving.storage_options.chunk_byte_size = CHUNK_BYTES
    for _ in range(count):
        piece = next(pieces)
        with _writing(), context:
            ocp.partial.save(weights, piece)
        del piece  # Before the next one is read.
    with _writing(), context, _without_search_for_nested_keys(ocp):
        ocp.partial.finalize(weights)
    (folder / FORMAT_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")


def _without_search_for_nested_keys(ocp: Any) -> Any:
    """For each piece, Orbax compares all pairs of keys: billions, with experts stored one by one.

    A flat dict has none that nest.
    """
    module = sys.modules[ocp.partial.finalize.__module__]
    return mock.patch.object(module, "_filter_conflicting_keys", lambda keys: keys, create=True)


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # As TensorStore reports a full disk.
        raise OSError(_cause(error)) from error


def _cause(error: BaseException) -> str:
    """Without the pages of detail that TensorStore adds."""
    return str(error.__cause__ or error).partition("\n")[0].partition(" [source locations")[0]


def _import_orbax() -> Any:
    """It takes a second, which a Hugging Face checkpoint can do without."""
    from orbax.checkpoint import v1

    return v1
