"""The experts' API: sort the tokens, have a back end run the tiles, and add up the results."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from cbjax_kernels.cards import Card
from cbjax_kernels.cpus import Cpu
from cbjax_kernels.experts.sorting import sort_by_expert
from cbjax_kernels.experts.spec import (
    UNPACKED,
    ExpertPacking,
    ExpertSpec,
    ExpertWeights,
    Hidden,
    Routes,
)
from cbjax_kernels.experts.xla import XlaExperts
from cbjax_kernels.indexing import take
from cbjax_kernels.reductions.api import rowwise
from cbjax_kernels.rows import Load


class ExpertBackend(Protocol):
    """A back end for experts. It runs tiles of rows, each through one expert."""

    def obstacle(
        self, spec: ExpertSpec, hidden: int, packing: ExpertPacking = UNPACKED
    ) -> str | None:
        """Why it cannot serve these experts, or None if it can."""

    def workspace(self, spec: ExpertSpec, hidden: int, load: Load) -> int:
        """The bytes that `mix_experts` needs with it, beside its inputs and its result."""

    def tile_size(self, spec: ExpertSpec, tokens: int) -> int:
        """The rows in a tile, for a batch of this size: a multiple of 8."""

    def run(
        self, spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights
    ) -> Array:
        """Puts each tile's rows through its expert. The other rows of the result are undefined."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def mix_experts(
    backend: ExpertBackend, spec: ExpertSpec, x: Hidden, routes: Routes, weights: ExpertWeights
) -> Hidden:
    """No token's values, not even NaN, reach another's result. In XLA, it has a gradient."""
    size = backend.tile_size(spec, len(x))
    sorting = sort_by_expert(routes.experts, weights.held, size)
    results = backend.run(spec, size, sorting.tiles, take(x, sorting.tokens), weights)
    return sum_choices(results, sorting.rows, routes.shares).astype(x.dtype)


def sum_choices(results: Array, rows: Array, shares: Array) -> Array:
    """Adds up each token's rows of `results`, weighted by their shares, in float32."""
    # A term for each choice. For a sum along an axis, a CPU would first copy all the results.
    terms = (
        jnp.where(row[:, None] < 0, 0, take(results, row)) * share[:, None].astype(jnp.float32)
        for row, share in zip(rows.T, shares.T, strict=True)
    )
    return functools.reduce(jnp.add, map(rowwise().rounded, terms))


def expert_backend(name: str, device: Any) -> ExpertBackend:
    """The back end called "xla", "llvm" or "mosaic", tuned for a JAX device."""
    if name == "xla":
        return XlaExperts(device.platform)
    if name == "llvm":
        from cbjax_kernels.experts.llvm import LlvmExperts  # An engine on a GPU needs no llvmlite.

        return LlvmExperts(Cpu.host())
    from cbjax_kernels.experts.mosaic import MosaicExperts  # Pallas is slow to import.

    return MosaicExperts(Card.of(device))
