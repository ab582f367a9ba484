"""`WeightUpdate`: checked weights, to be fused, converted and resharded on an engine's devices."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from cbjax.checkpoints.assembly import assemble, place, snapshot
from cbjax.checkpoints.kv_scales import KVScales
from cbjax.checkpoints.packed_tensors import read_floats
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.tensors import Tensors
from cbjax.parallel.meshes import put

EMBEDDING = "embed_tokens.weight"


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightUpdate:
    """New weights that fit an engine's model. `update_sources.py` makes one.

    Attributes:
        shapes: The shape and sharding of each of the engine's weights.
        leaf_indices: Each weight, with indices among the model's leaves in place of its arrays.
        sources: For each weight that changes, the given tensors that it is made of.
        partial: The fused weights for which only some tensors are given. They keep their others.
        lone_head: The name of a tied head's tensor, if it comes without the embedding.
    """

    shapes: Mapping[str, Any]
    leaf_indices: Mapping[str, Any]
    tensors: Tensors
    sources: dict[str, list[StoredTensor]]
    partial: set[str]
    kv_scales: KVScales
    lone_head: str | None = None

    @property
    def indices(self) -> list[int]:
        """The indices of the model's leaves that change."""
        names = [*self.sources, *self.kv_scales]
        return jax.tree.leaves([self.leaf_indices[name] for name in names])

    def check_tie(self, old: Sequence[jax.Array]) -> None:
        """Refuses a lone tied head that differs from the engine's embedding."""
        if self.lone_head is None:
            return
        embedding = self._weight(EMBEDDING, old)
        dtype = self.shapes[EMBEDDING].dtype
        head = snapshot(next(read_floats(self.tensors, [self.lone_head])), dtype)
        if embedding.is_deleted() or not (put(head, embedding.sharding) == embedding).all():
            raise ValueError(
                f"{self.lone_head} differs from the engine's embedding, but they are tied; "
                "to change both, give the embedding with it or ahead of it"
            )

    def check_same_kv_scales(self, old: Sequence[jax.Array]) -> None:
        """Refuses new scales of K and V, by which the KV in the pool would be misread."""
        for name, scales in self.kv_scales.items():
            if not np.array_equal(scales, self._weight(name, old)):
                raise ValueError(
                    f"the update changes {name}, and the KV in the pool was stored with the old "
                    "scale; update without keep_kv"
                )

    def arrays(self, old: Sequence[jax.Array]) -> Iterator[jax.Array]:
        """Yields the new leaves, in the order of `indices`. It copies only those that it must."""
        kept = {name: self._weight(name, old) for name in self.partial}
        names = [source.name for sources in self.sources.values() for source in sources]
        stream = self.tensors.read(names)
        for name, sources in self.sources.items():
            tensors = [next(stream) for _ in sources]
            weight = assemble(sources, tensors, self.shapes[name], kept.pop(name, None))
            yield from jax.tree.leaves(weight)
        for name, scales in self.kv_scales.items():
            yield from jax.tree.leaves(place(scales, self.shapes[name]))

    def _weight(self, name: str, leaves: Sequence[jax.Array]) -> Any:
        return jax.tree.map(leaves.__getitem__, self.leaf_indices[name])
