"""Arrays in memory, read like a checkpoint's tensors."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from cbjax.checkpoints.tensors import Header, Tensors, packed_header
from cbjax.models.protocol import named_weights
from cbjax_kernels import Packed

FORMS = "a model, its parameter pytree, a checkpoint folder, or (tensor name, array) pairs"


class ArraysInMemory(Tensors):
    """The arrays of a module, a pytree or (name, array) pairs, by their dotted names."""

    def __init__(self, source: object) -> None:
        if not isinstance(source, nnx.Module | Mapping):
            source = _from_pairs(source)
        self._arrays = named_weights(source)
        check_arrays(self._arrays)
        self.headers = {name: _header(array) for name, array in self._arrays.items()}

    def read(self, names: Sequence[str]) -> Iterator[Any]:
        return (self._arrays[name] for name in names)


def check_arrays(weights: Mapping[str, object]) -> None:
    """Refuses named weights with a leaf that is no array, or an array that has been deleted."""
    for name, weight in weights.items():
        for leaf in jax.tree.leaves(weight):
            if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
                raise TypeError(f"{name} must be a JAX or NumPy array, not {type(leaf).__name__}")
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ValueError(f"{name} has been donated or deleted")


def _header(weight: jax.Array | np.ndarray | Packed) -> Header:
    if isinstance(weight, Packed):
        return packed_header(weight.shape, weight.packing)
    return Header(weight.shape, str(weight.dtype), weight.nbytes)


def _from_pairs(source: object) -> dict[str, Any]:
    if not isinstance(source, Iterable):
        raise TypeError(f"update_weights takes {FORMS}, not {type(source).__name__}")
    pairs = list(source)
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or not isinstance(pair[0], str):
            raise TypeError(f"update_weights takes {FORMS}, but one item is {pair!r:.60}")
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name} is given twice")
    return dict(pairs)
