"""A checkpoint's stored tensors, whatever their format."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from cbjax_kernels import Packing

FLOATS = "bfloat16", "float16", "float32", "float64"

# What PyTorch's compile, DDP and FSDP add to names.
WRAPPERS = re.compile(
    r"^((module|_orig_mod)\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
PARTS = re.compile(r"_(scale_inv|scale|scales|blocks)$")  # Of a packed tensor, behind its name.

Piece = dict[str, np.ndarray]


class Header(NamedTuple):
    """A stored tensor's shape, dtype and size.

    `dtype` is NumPy's name for one that cbjax reads, and the format's own for any other. A
    tensor with a `packing` is read as `Packed`, and described as its expansion to float32.
    """

    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    packing: Packing | None = None


def packed_header(shape: tuple[int, ...], packing: Packing) -> Header:
    return Header(shape, "float32", 4 * math.prod(shape), packing)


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


class Overlay(Tensors):
    """Stored tensors with others added, or in place of some. Each has a header and a reader."""

    def __init__(
        self, stored: Tensors, others: Mapping[str, tuple[Header, Callable[[], np.ndarray]]]
    ) -> None:
        self._stored = stored
        self._others = others
        # A packed tensor's scales go with it.
        kept = {x: header for x, header in stored.headers.items() if PARTS.sub("", x) not in others}
        self.headers = kept | {name: header for name, (header, _) in others.items()}

    @classmethod
    def of(cls, stored: Tensors, arrays: Mapping[str, np.ndarray]) -> Self:
        others = {
            name: (Header(x.shape, x.dtype.name, x.nbytes), x.view) for name, x in arrays.items()
        }
        return cls(stored, others)

    def read(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        stream = self._stored.read([name for name in names if name not in self._others])
        for name in names:
            yield self._others[name][1]() if name in self._others else next(stream)


class Unwrapped(Tensors):
    """Tensors under their names without the prefixes of PyTorch's wrappers."""

    def __init__(self, stored: Tensors) -> None:
        self._stored, self._stored_names = stored, dict[str, str]()
        for name in stored.headers:
            if (other := self._stored_names.setdefault(WRAPPERS.sub("", name), name)) != name:
                raise ValueError(f"{other} and {name} are the same weight; keep one")
        self.headers = {name: stored.headers[own] for name, own in self._stored_names.items()}

    def read(self, names: Sequence[str]) -> Iterator[Any]:
        return self._stored.read([self._stored_names[name] for name in names])
