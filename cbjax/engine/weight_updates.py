"""`WeightUpdate`: checked weights, to be fused, converted and resharded on an engine's devices."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from cbjax.checkpoints.assembly import assemble, place, snapshot
from cbjax.checkpoints.kv_scales import KVScales
from cbjax.checkpoints.packed_tensors import read_floats
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.tensors import Tensors
from cbjax.models.protocol import Module, named_weights
from cbjax.parallel.meshes import put

EMBEDDING = "embed_tokens.weight"


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightUpdate:
    """New weights that fit an engine's model. `update_sources.py` makes one.

    Attributes:
        model: The engine's, with shapes and shardings in place of weights.
        sources: For each weight that changes, the given tensors that it is made of.
        partial: The fused weights for which only some tensors are given. They keep their others.
        lone_head: The name of a tied head's tensor, if it comes without the embedding.
    """

    model: Module
    tensors: Tensors
    sources: dict[str, list[StoredTensor]]
    partial: set[str]
    kv_scales: KVScales
    lone_head: str | None = None

    @property
    def indices(self) -> list[int]:
        """The indices of the model's leaves that change."""
        numbers = self._by_name(range(len(jax.tree.leaves(self.model))))
        return jax.tree.leaves([numbers[name] for name in [*self.sources, *self.kv_scales]])

    def check_tie(self, old: Sequence[jax.Array]) -> None:
        """Refuses a lone tied head that differs from the engine's embedding."""
        if self.lone_head is None:
            return
        embedding = self._by_name(old)[EMBEDDING]
        dtype = named_weights(self.model)[EMBEDDING].dtype
        head = snapshot(next(read_floats(self.tensors, [self.lone_head])), dtype)
        if embedding.is_deleted() or not (put(head, embedding.sharding) == embedding).all():
            raise ValueError(
                f"{self.lone_head} differs from the engine's embedding, but they are tied; "
                "to change both, give the embedding with it or ahead of it"
            )

    def check_same_kv_scales(self, old: Sequence[jax.Array]) -> None:
        """Refuses new scales of K and V, by which the KV in the pool would be misread."""
        if not self.kv_scales:
            return
        current = self._by_name(old)
        for name, scales in self.kv_scales.items():
            if not np.array_equal(scales, current[name]):
                raise ValueError(
                    f"the update changes {name}, and the KV in the pool was stored with the old "
                    "scale; update without keep_kv"
                )

    def arrays(self, old: Sequence[jax.Array]) -> Iterator[jax.Array]:
        """Yields the new leaves, in the order of `indices`. It copies only those that it must."""
        shapes = named_weights(self.model)
        kept = {name: x for name, x in self._by_name(old).items() if name in self.partial}
        names = [source.name for sources in self.sources.values() for source in sources]
        stream = self.tensors.read(names)
        for name, sources in self.sources.items():
            tensors = [next(stream) for _ in sources]
            weight = assemble(sources, tensors, shapes[name], kept.pop(name, None))
            yield from jax.tree.leaves(weight)
        for name, scales in self.kv_scales.items():
            yield from jax.tree.leaves(place(scales, shapes[name]))

    def _by_name(self, leaves: Iterable[Any]) -> dict[str, Any]:
        return named_weights(jax.tree.unflatten(jax.tree.structure(self.model), leaves))
