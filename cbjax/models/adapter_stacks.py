"""Named adapters within a step: their stacked weights, of which each token takes its request's."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from cbjax.models.lora import Adapter
from cbjax_kernels import LowRank, matmul
from cbjax_kernels.indexing import take

NO_ADAPTER = -1  # In place of an adapter's number, it selects the engine's own model.

Selected = Int[Array, "tokens"]  # Each token's adapter.


class Stack(NamedTuple):
    """The named adapters of one `Linear`, end to end along the rank. `b` has their scales in it.

    Each adapter has a part of the rank for each projection that the `Linear` fuses. A dense `b` is
    `[rank, outputs]`. That of experts is `[experts, *outputs, rank]`, as their other weights are.
    A table's `a` is `[ids, rank]`.
    """

    a: Float[Array, "*experts rank inputs"]
    b: Float[Array, "..."]


def columns_of(selected: Selected, adapters: int, rank: int) -> Array:
    """Says for each token which of a stack's `rank` columns are its adapter's."""
    return selected[:, None] == jnp.arange(rank) // (rank // adapters)


def add_by_masking(adapters: int, y: Array, x: Array, stack: Stack, selected: Selected) -> Array:
    """Adds each token's change to `y`. All adapters are computed, and the others' are masked."""
    low_rank = matmul(x, stack.a, x.dtype)
    return _add_masked(adapters, y, low_rank, stack.b, selected)


def _add_masked(adapters: int, y: Array, low_rank: Array, b: Array, selected: Selected) -> Array:
    masked = jnp.where(columns_of(selected, adapters, len(b)), low_rank, 0)
    precision = "highest" if b.dtype == jnp.float32 else None
    change = jnp.dot(masked, b, precision=precision, preferred_element_type=y.dtype)
    return y + change.reshape(y.shape)


class SelectedAdapters(nnx.Module):
    """A stack with each token's choice. Among a `Linear`'s adapters, it acts as one more."""

    def __init__(
        self,
        stack: Stack,
        selected: Selected,
        adapters: int,
        add: Callable[[Array, Array, Stack, Selected], Array],
    ) -> None:
        self.stack = nnx.data(stack)
        self.selected = nnx.data(selected)
        self.adapters = adapters
        self.add = add

    def add_to(self, y: Array, x: Array) -> Array:
        return self.add(y, x, self.stack, self.selected)

    def add_to_rows(self, rows: Array, ids: Array) -> Array:
        return rows

    def for_experts(self, x: Array, outputs: tuple[int, ...]) -> LowRank:
        a, b = self.stack
        is_selected = columns_of(self.selected, self.adapters, a.shape[1])
        return LowRank(a, b, is_selected.astype(jnp.float32))


class SelectedTableAdapters(SelectedAdapters):
    """The same for an embedding table. It leaves a head that is tied to the table as it is."""

    def add_to(self, y: Array, x: Array) -> Array:
        return y

    def add_to_rows(self, rows: Array, ids: Array) -> Array:
        a, b = self.stack
        return _add_masked(self.adapters, rows, take(a, ids), b, self.selected)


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
