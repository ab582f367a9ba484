"""How stored tensors fill a weight, which may fuse several of them."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

# A slice of a weight: a range along each of its first axes. Unlike a slice, a range has a hash.
Part = tuple[range, ...]


def part_shape(part: Part, whole: tuple[int, ...]) -> tuple[int, ...]:
    return *map(len, part), *whole[len(part) :]


def side_by_side(heads: int, widths: Iterable[int]) -> list[Part]:
    """Consecutive parts of the second axis."""
    bounds = itertools.accumulate(widths, initial=0)
    return [(range(heads), range(*pair)) for pair in itertools.pairwise(bounds)]


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A stored tensor, and the parts of a weight that it fills. Those of like layers are equal.

    Attributes:
        view, axes: If its order is not ours, the shape to give it and how to transpose that.
    """

    name: str = dataclasses.field(compare=False)
    shape: tuple[int, ...]
    parts: tuple[Part, ...] = ((),)
    view: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()

    def pieces(self, tensor: Any, weight: tuple[int, ...]) -> Iterator[tuple[Any, Any]]:
        """Each part's index into a weight of this shape, and its values."""
        rest = tensor.reshape(self.view).transpose(self.axes) if self.axes else tensor
        for part in self.parts:
            shape = part_shape(part, weight)
            rows = math.prod(shape) // math.prod(rest.shape[1:])
            yield tuple(slice(x.start, x.stop) for x in part), rest[:rows].reshape(shape)
            rest = rest[rows:]

    def taken_from(self, weight: np.ndarray) -> np.ndarray:
        """The tensor whose `pieces` this weight has."""
        parts = (weight[tuple(slice(x.start, x.stop) for x in part)] for part in self.parts)
        ours = np.concatenate([part.ravel() for part in parts])
        if self.axes:
            ours = ours.reshape([self.view[axis] for axis in self.axes])
            ours = np.moveaxis(ours, range(ours.ndim), self.axes)
        return ours.reshape(self.shape)


def fuse_on_host(sources: Iterable[StoredTensor], tensors: Iterator[Any], like: Any) -> np.ndarray:
    """Takes a tensor for each source. Together they must fill a weight that is `like` this."""
    weight = np.empty(like.shape, like.dtype)
    for source in sources:
        for index, piece in source.pieces(next(tensors), like.shape):
            weight[index] = piece
    return weight
