"""Experts on a CPU: each tile of rows times its own expert's weights, which are read in place."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.experts.sorting import routing_bytes, row_capacity
from cbjax_kernels.experts.spec import UNPACKED, ExpertPacking, ExpertSpec, ExpertWeights
from cbjax_kernels.indexing import take
from cbjax_kernels.llvm.weights import TILE_ROWS, obstacle, tiled_matmul
from cbjax_kernels.packed import Weight
from cbjax_kernels.rows import Load


@dataclasses.dataclass(frozen=True)
class LlvmExperts:
    """The `ExpertBackend` for a CPU."""

    cpu: Cpu

    def obstacle(
        self, spec: ExpertSpec, hidden: int, packing: ExpertPacking = UNPACKED
    ) -> str | None:
        return obstacle(self.cpu, hidden, packing[0]) or obstacle(self.cpu, spec.inner, packing[1])

    def workspace(self, spec: ExpertSpec, hidden: int, load: Load) -> int:
        rows = row_capacity(load.tokens * spec.chosen, spec.count, TILE_ROWS)
        return routing_bytes(load.tokens, spec.count) + 4 * rows * (hidden + 2 * spec.inner)

    def tile_size(self, spec: ExpertSpec, tokens: int) -> int:
        """An expert has at most one row for each token."""
        return min(tokens + -tokens % 8, TILE_ROWS)

    def run(
        self, spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights
    ) -> Array:
        gate_up, down, bias = weights
        both = self.grouped_matmul(tiles, rows, gate_up)
        if bias is not None:
            both += take(bias, _expert_of_each_row(tiles, len(rows)))
        joined = spec.join(both[:, 0], both[:, 1]).astype(rows.dtype)
        return tiled_matmul(self.cpu, tiles, joined, down)

    def grouped_matmul(self, tiles: Array, rows: Array, weight: Weight) -> Array:
        """Multiplies each tile by its expert's part of `[experts, *outputs, inputs]`."""
        fused = jax.tree.map(lambda part: part.reshape(len(part), -1, part.shape[-1]), weight)
        return tiled_matmul(self.cpu, tiles, rows, fused).reshape(len(rows), *weight.shape[1:-1])


def _expert_of_each_row(tiles: Array, rows: int) -> Array:
    """The tiles that are in use are sorted by their first rows, and so by expert."""
    experts, firsts, counts = tiles.T
    has_begun = (firsts <= jnp.arange(rows)[:, None]) & (counts > 0)
    return jnp.where(has_begun, experts, 0).max(axis=1)
