"""An engine's weights, which may be the very arrays that a trainer holds."""

import dataclasses
from collections.abc import Collection, Iterable

import jax
import numpy as np

from cbjax.checkpoints.narrow import is_narrow

LOST = (
    "some of the engine's weights are gone: their arrays were donated or deleted, or an update "
    "failed part way; give it new ones with update_weights"
)


@dataclasses.dataclass
class Weights:
    """An engine's weights and their version. `arrays` are the model's leaves."""

    arrays: list[jax.Array]
    version: int = 0
    _being_replaced: set[int] = dataclasses.field(default_factory=set)

    @property
    def are_whole(self) -> bool:
        """Whether no array has been deleted, and no update has failed part way."""
        return not self._being_replaced and not any(array.is_deleted() for array in self.arrays)

    def replace(self, indices: Collection[int], new: Iterable[jax.Array]) -> None:
        """Replaces arrays one at a time, since the pool leaves no room for a second model."""
        self._being_replaced.update(indices)
        for index, array in zip(indices, new, strict=True):
            self.arrays[index] = array.block_until_ready()
        self._being_replaced.difference_update(indices)


class NarrowWeights(Weights):
    """The weights of an engine in float32, some of which are still in their checkpoint's 16 bits.

    Those weights stay narrow for as long as 16 bits hold every update exactly.
    """

    def replace(self, indices: Collection[int], new: Iterable[jax.Array]) -> None:
        was_narrow = [index for index, array in enumerate(self.arrays) if is_narrow(array)]
        dtypes = [self.arrays[index].dtype for index in indices]
        try:
            super().replace(indices, map(_narrow_if_exact, new, dtypes))
        finally:  # All are widened at once, so that the programs compile only once more.
            all_still_narrow = all(is_narrow(self.arrays[index]) for index in was_narrow)
            if not all_still_narrow:
                for index in was_narrow:
                    self.arrays[index] = self.arrays[index].astype(np.float32)


def _narrow_if_exact(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Casts to `dtype` if no value changes. Uses NumPy, since JAX compiles for each shape."""
    if array.dtype == dtype:
        return array
    wide = np.asarray(array)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    if not np.array_equal(narrow.astype(wide.dtype), wide, equal_nan=True):
        return array
    return jax.device_put(narrow, array.sharding)
