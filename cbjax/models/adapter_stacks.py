"""Named adapters within a step: their stacked weights, of which each token takes its request's."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from cbjax.models.lora import Adapter
from cbjax_kernels import LowRank, LowRankSpec, MatmulBackend, add_low_rank
from cbjax_kernels.indexing import take
from cbjax_kernels.matmuls.low_rank import Selected, add_masked, columns_of

NO_ADAPTER = -1  # In place of an adapter's number, it selects the engine's own model.


class Stack(NamedTuple):
    """The named adapters of one `Linear`, end to end along the rank. `b` has their scales in it.

    Each adapter has a part of the rank for each projection that the `Linear` fuses. A dense `b` is
    `[rank, outputs]`. That of experts is `[experts, *outputs, rank]`, as their other weights are.
    A table's `a` is `[ids, rank]`.
    """

    a: Float[Array, "*experts rank inputs"]
    b: Float[Array, "..."]


class SelectedAdapters(nnx.Module):
    """A stack with each token's choice. Among a `Linear`'s adapters, it acts as one more."""

    def __init__(
        self,
        stack: Stack,
        selected: Selected,
        spec: LowRankSpec,
        backend: MatmulBackend | None,
    ) -> None:
        self.stack = nnx.data(stack)
        self.selected = nnx.data(selected)
        self.spec = spec
        self.backend = backend

    def add_to(self, y: Array, x: Array) -> Array:
        return add_low_rank(self.spec, y, x, *self.stack, self.selected, self.backend)

    def add_to_rows(self, rows: Array, ids: Array) -> Array:
        return rows

    def for_experts(self, x: Array, outputs: tuple[int, ...]) -> LowRank:
        a, b = self.stack
        is_selected = columns_of(self.selected, self.spec.adapters, a.shape[1])
        return LowRank(a, b, is_selected.astype(jnp.float32))


class SelectedTableAdapters(SelectedAdapters):
    """The same for an embedding table. It leaves a head that is tied to the table as it is."""

    def add_to(self, y: Array, x: Array) -> Array:
        return y

    def add_to_rows(self, rows: Array, ids: Array) -> Array:
        a, b = self.stack
        return add_masked(self.spec, rows, take(a, ids), b, self.selected)


class UnlessNamed(nnx.Module):
    """An adapter of the engine's own model. A named adapter takes its place."""

    def __init__(self, adapter: Adapter, selected: Selected) -> None:
        self.adapter = adapter
        self.applies = nnx.data(selected == NO_ADAPTER)

    def add_to(self, y: Array, x: Array) -> Array:
        return self._where_it_applies(self.adapter.add_to(y, x), y)

    def add_to_rows(self, rows: Array, ids: Array) -> Array:
        return self._where_it_applies(self.adapter.add_to_rows(rows, ids), rows)

    def for_experts(self, x: Array, outputs: tuple[int, ...]) -> LowRank:
        change = self.adapter.for_experts(x, outputs)
        return change._replace(gains=change.gains * self.applies[:, None])

    def _where_it_applies(self, adapted: Array, plain: Array) -> Array:
        return jnp.where(self.applies.reshape(-1, *[1] * (plain.ndim - 1)), adapted, plain)
