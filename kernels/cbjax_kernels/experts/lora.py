"""Experts with LoRA adapters.

An adapter on the gate acts ahead of the activation, which the back ends fuse with their products.
So these experts are a sequence of grouped matmuls: one for each weight, and two for each adapter.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cbjax_kernels.experts.api import ExpertBackend, sum_choices
from cbjax_kernels.experts.grouped import grouped_matmul
from cbjax_kernels.experts.sorting import row_capacity, sort_by_expert
from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights, Hidden, Routes
from cbjax_kernels.experts.xla import LARGEST_TILE
from cbjax_kernels.indexing import put, take
from cbjax_kernels.packed import Weight


class LowRank(NamedTuple):
    """A change to one projection of every expert: `b @ (gains * (a @ x))` for each token.

    A gain of 0 shuts a column off, even if the token's value in that column is not finite.
    """

    a: Float[Array, "experts rank inputs"]
    b: Float[Array, "experts *outputs rank"]
    gains: Float[Array, "tokens rank"]


class ExpertLora(NamedTuple):
    """The changes to both projections of a layer's experts."""

    gate_up: Sequence[LowRank]
    down: Sequence[LowRank]


@functools.partial(jax.jit, static_argnums=(0, 1))
def mix_adapted_experts(
    backend: ExpertBackend,
    spec: ExpertSpec,
    x: Hidden,
    routes: Routes,
    weights: ExpertWeights,
    lora: ExpertLora,
) -> Hidden:
    """`mix_experts` with adapters. A back end without a `grouped_matmul` only sizes the tiles."""
    size = backend.tile_size(spec, len(x))
    sorting = sort_by_expert(routes.experts, weights.held, size)
    in_xla = functools.partial(grouped_matmul, size)
    product = functools.partial(getattr(backend, "grouped_matmul", in_xla), sorting.tiles)

    def project(rows: Array, weight: Weight, changes: Sequence[LowRank]) -> Array:
        y = product(rows, weight)
        for a, b, gains in changes:
            row_gains = take(gains, sorting.tokens)
            low_rank = jnp.where(row_gains == 0, 0, product(rows, a) * row_gains)
            y += product(low_rank.astype(rows.dtype), b)
        return y

    both = project(take(x, sorting.tokens), weights.gate_up, lora.gate_up)
    if weights.gate_up_bias is not None:
        row_experts = put(jnp.zeros_like(sorting.tokens), sorting.rows, routes.experts)
        both += take(weights.gate_up_bias, row_experts)
    joined = spec.join(both[:, 0], both[:, 1]).astype(x.dtype)
    results = project(joined, weights.down, lora.down)
    return sum_choices(results, sorting.rows, routes.shares).astype(x.dtype)


def adapted_workspace(spec: ExpertSpec, hidden: int, tokens: int, rank: int) -> int:
    """Returns the bytes that adapters of this total rank add to a back end's workspace."""
    rows = row_capacity(tokens * spec.chosen, spec.count, LARGEST_TILE)
    widths = 3 * hidden, 6 * spec.inner, 3 * rank
    return 4 * rows * sum(widths)
