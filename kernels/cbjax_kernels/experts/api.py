"""The experts' API: sort the tokens, have a back end run the tiles, and add up the results."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from cbjax_kernels.experts.sorting import sort_by_expert
from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights, Hidden, Routes
from cbjax_kernels.hopper import hopper_obstacle
from cbjax_kernels.indexing import take


class ExpertBackend(Protocol):
    def expert_tile(self, spec: ExpertSpec, tokens: int) -> int:
        """The rows in a tile, for a batch of this size: a multiple of 8."""

    def run_experts(
        self, spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights
    ) -> Array:
        """Puts each tile's rows through its expert. The other rows of the result are undefined."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def mix_experts(
    backend: ExpertBackend, spec: ExpertSpec, x: Hidden, routes: Routes, weights: ExpertWeights
) -> Hidden:
    """No token's values, not even NaN, reach another's result. In XLA, it has a gradient."""
    size = backend.expert_tile(spec, len(x))
    sorting = sort_by_expert(routes.experts, len(weights.down), size)
    results = backend.run_experts(spec, size, sorting.tiles, take(x, sorting.tokens), weights)
    # A term for each choice. For a sum along an axis, a CPU would first copy all the results.
    terms = (
        jnp.where(row[:, None] < 0, 0, take(results, row)) * share[:, None].astype(jnp.float32)
        for row, share in zip(sorting.rows.T, routes.shares.T, strict=True)
    )
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def mosaic_expert_obstacle(device: Any, dtype: DTypeLike, hidden: int, inner: int) -> str | None:
    """Why the Mosaic GPU kernel cannot serve these experts, or None if it can."""
    if obstacle := hopper_obstacle(device, dtype):
        return obstacle
    if hidden % 64 or inner % 64:
        return f"they need widths in multiples of 64, and the experts are {hidden} by {inner}"
    return None
