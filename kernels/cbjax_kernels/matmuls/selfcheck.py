"""Compares a back end for weights with a product in float32."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbjax_kernels.comparison import Case, random_packed, worst_error
from cbjax_kernels.matmuls.api import MatmulBackend, add_low_rank, matmul
from cbjax_kernels.matmuls.low_rank import LowRankSpec, add_by_masking
from cbjax_kernels.matmuls.spec import FloatSpec, MatmulSpec
from cbjax_kernels.packed import Weight, expand

TILE_SIZES = 8, 32, 64, 136  # Tokens that take each size of the Mosaic GPU kernel's tile.
# On `FEW_MULTIPROCESSORS`, the kernel splits the first and not the second. Every split is longer
# than its ring.
SPLIT_INPUTS = 30 * 128
UNSPLIT_INPUTS = 11 * 128
FEW_OUTPUTS = 56  # For the LLVM kernel, two items of work, whose last panel is not whole.
CPU_TOKENS = 65  # It takes a whole tile of them, and a single row.


@dataclasses.dataclass(frozen=True)
class MatmulCase(Case):
    """A batch for one weight. One of floats has `FEW_OUTPUTS`."""

    spec: MatmulSpec | FloatSpec
    tokens: int
    dtype: str

    def inputs(self) -> tuple[Any, Weight]:
        random, spec = np.random.default_rng(0), self.spec

        def normal(rows: int, dtype: str) -> Any:
            return random.standard_normal((rows, spec.inputs), np.float32).astype(jnp.dtype(dtype))

        x = normal(self.tokens, self.dtype)
        if isinstance(spec, FloatSpec):
            return x, normal(FEW_OUTPUTS, spec.dtype)
        return x, random_packed(random, (spec.outputs, spec.inputs), spec.packing)

    def compare(self, backend: MatmulBackend, /, *inputs: Any) -> Array:
        """The back end gets NaN for the first token."""
        x, weight = inputs
        wide = x.astype(jnp.float32), expand(weight, jnp.float32)
        expected = jnp.einsum("ti,oi->to", *wide, precision="highest")
        found = matmul(x.at[0].set(jnp.nan), weight, x.dtype, backend)
        return worst_error(found[1:], expected[1:])


def matmul_cases(spec: MatmulSpec, dtype: str) -> list[MatmulCase]:
    """Small batches with this packing, with inputs for several splits, or for one."""

    def shrunk(outputs: int, inputs: int) -> MatmulSpec:
        has_one_group = spec.packing.group == spec.inputs
        group = inputs if has_one_group else math.gcd(spec.packing.group, 128)
        return MatmulSpec(outputs, inputs, spec.packing._replace(group=group))

    split = [MatmulCase(shrunk(192, SPLIT_INPUTS), tokens, dtype) for tokens in TILE_SIZES]
    return [*split, MatmulCase(shrunk(128, UNSPLIT_INPUTS), 16, dtype)]


def cpu_matmul_case(spec: MatmulSpec | FloatSpec, dtype: str) -> MatmulCase:
    """A batch that runs the very LLVM kernel that such a weight will."""
    if isinstance(spec, MatmulSpec):
        spec = spec._replace(outputs=FEW_OUTPUTS)
    return MatmulCase(spec, CPU_TOKENS, dtype)


@dataclasses.dataclass(frozen=True)
class LowRankCase(Case):
    """A batch for one stack of adapters, in which some tokens select none."""

    spec: LowRankSpec
    inputs_size: int
    outputs: int
    dtype: str

    def inputs(self) -> tuple[Any, ...]:
        random = np.random.default_rng(0)
        spec = self.spec
        is_output = np.zeros((len(spec.spans), 1, self.outputs), bool)
        for projection, spans in enumerate(spec.spans):
            for start, length, repeats, stride in spans:
                for first in start + stride * np.arange(repeats):
                    is_output[projection, 0, first : first + length] = True
        rows = spec.adapters, len(spec.spans), spec.rank
        y = random.standard_normal((CPU_TOKENS, self.outputs))
        x = random.standard_normal((CPU_TOKENS, self.inputs_size))
        a = random.standard_normal((math.prod(rows), self.inputs_size)) * self.inputs_size**-0.5
        b = random.standard_normal((*rows, self.outputs)) * is_output
        floats = (z.astype(jnp.dtype(self.dtype)) for z in (y, x, a, b.reshape(len(a), -1)))
        return *floats, random.integers(-1, spec.adapters, CPU_TOKENS, np.int32)

    def compare(self, backend: MatmulBackend, /, *inputs: Any) -> Array:
        """The back end gets NaN for the first token."""
        y, x, a, b, selected = inputs
        expected = add_by_masking(self.spec, *jax.tree.map(_widened, inputs))
        found = add_low_rank(self.spec, y, x.at[0].set(jnp.nan), a, b, selected, backend)
        return worst_error(found[1:], expected[1:])


def _widened(array: Array) -> Array:
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array
