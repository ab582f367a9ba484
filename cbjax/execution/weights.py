"""An engine's weights, which may be the very arrays that a trainer holds."""

import dataclasses
from collections.abc import Collection, Iterable

import jax

LOST = (
    "some of the engine's weights are gone: their arrays were donated or deleted, or an update "
    "failed part way; give it new ones with update_weights"
)


@dataclasses.dataclass
class Weights:
    """An engine's weights and their version. `arrays` are the model's leaves."""

    arrays: list[jax.Array]
    version: int = 0
    _torn: set[int] = dataclasses.field(default_factory=set)

    @property
    def are_whole(self) -> bool:
        return not self._torn and not any(array.is_deleted() for array in self.arrays)

    def replace(self, indices: Collection[int], new: Iterable[jax.Array]) -> None:
        """One at a time, since the pool leaves no room for a second model."""
        self._torn.update(indices)
        for index, array in zip(indices, new, strict=True):
            self.arrays[index] = array.block_until_ready()
        self._torn.difference_update(indices)
        self.version += 1
