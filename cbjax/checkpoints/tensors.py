"""A checkpoint's stored tensors, whatever their format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

FLOATS = "bfloat16", "float16", "float32", "float64"

Piece = dict[str, np.ndarray]


class Header(NamedTuple):
    """`dtype` is NumPy's name for one of `FLOATS`, and the format's own for any other."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int


class Tensors(Protocol):
    """Tensors by their Hugging Face names."""

    headers: dict[str, Header]

    def read(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        """In the order asked for, holding few at a time."""
        ...


def divide(names: Iterable[str], headers: Mapping[str, Header], limit: int) -> list[list[str]]:
    """Runs of at most `limit` bytes. A larger tensor has a run to itself."""
    runs: list[list[str]] = []
    room = -1
    for name in names:
        if headers[name].nbytes > room:
            runs.append([])
            room = limit
        runs[-1].append(name)
        room -= headers[name].nbytes
    return runs
