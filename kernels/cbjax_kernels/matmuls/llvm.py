"""The product with a weight on a CPU, in one kernel for floats and for packed weights."""

import dataclasses

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.llvm import low_rank, weights
from cbjax_kernels.llvm.weights import TILE_ROWS
from cbjax_kernels.matmuls.low_rank import LowRankSpec
from cbjax_kernels.matmuls.spec import MatmulSpec
from cbjax_kernels.packed import Weight
from cbjax_kernels.rows import Load


@dataclasses.dataclass(frozen=True)
class LlvmMatmul:
    """The `MatmulBackend` for a CPU. It expands packed weights to float32, whatever the dtype."""

    cpu: Cpu

    def obstacle(self, spec: MatmulSpec) -> str | None:
        return weights.obstacle(self.cpu, spec.inputs, spec.packing)

    def workspace(self, spec: MatmulSpec, load: Load) -> int:
        return 0

    def run(self, x: Array, weight: Weight, dtype: DTypeLike) -> Array:
        firsts = range(0, len(x), TILE_ROWS)
        tiles = np.array([(0, first, min(len(x) - first, TILE_ROWS)) for first in firsts], np.int32)
        matrix = jax.tree.map(lambda part: part.reshape(1, -1, part.shape[-1]), weight)
        y = weights.tiled_matmul(self.cpu, tiles, x, matrix)
        return y.reshape(len(x), *weight.shape[:-1]).astype(dtype)

    run_floats = run

    def add_low_rank(
        self, spec: LowRankSpec, y: Array, x: Array, a: Array, b: Array, selected: Array
    ) -> Array:
        return low_rank.add_low_rank(self.cpu, spec, y, x, a, b, selected)
