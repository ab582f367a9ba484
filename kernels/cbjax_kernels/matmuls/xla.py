"""The product with a weight in XLA, in the form that each platform runs fastest."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cbjax_kernels.indexing import take_weights
from cbjax_kernels.matmuls.spec import MatmulSpec
from cbjax_kernels.packed import Packed, expand
from cbjax_kernels.rows import Load

FEW_TOKENS = 128
ALIGNMENT = 8
MANY_OUTPUTS = 1024  # With fewer, the launch of a transposition costs more than it saves.
SLICE = 2**20  # The numbers of a packed weight that a CPU expands at a time.


@dataclasses.dataclass(frozen=True)
class XlaMatmul:
    """The `MatmulBackend` in XLA, which expands a weight for as long as its product takes."""

    def obstacle(self, spec: MatmulSpec) -> None:
        return None

    def workspace(self, spec: MatmulSpec, load: Load) -> int:
        return load.itemsize * spec.outputs * spec.inputs

    def run(self, x: Array, weight: Packed, dtype: DTypeLike) -> Array:
        whole = functools.partial(_expanding, x, weight, dtype)
        mesh = jax.typeof(weight.values).sharding.mesh
        if mesh.size > 1 and not mesh.are_all_axes_manual:  # Slices would gather the weight.
            return whole()
        return jax.lax.platform_dependent(
            cpu=functools.partial(_expanding_in_slices, x, weight, dtype), default=whole
        )

    def run_floats(self, x: Array, weight: Array, dtype: DTypeLike) -> Array:
        return float_matmul(x, weight, dtype)


def _expanding(x: Array, weight: Packed, dtype: DTypeLike) -> Array:
    # Without this barrier, XLA may expand all of a model's weights before it uses the first.
    x, weight = optimization_barrier((x, weight))
    return float_matmul(x, expand(weight, x.dtype), dtype)


def _expanding_in_slices(x: Array, weight: Packed, dtype: DTypeLike) -> Array:
    """A slice stays in a CPU's cache. XLA there schedules across a barrier, but not into a loop."""
    outputs = MatmulSpec.of(weight).outputs
    fewest = min(max(weight.size // SLICE, 2), outputs)
    count = next(n for n in range(fewest, outputs + 1) if outputs % n == 0)
    slices = jax.tree.map(lambda part: part.reshape(count, -1, part.shape[-1]), weight)
    y = jax.lax.map(
        lambda nth: float_matmul(x, expand(take_weights(slices, nth), x.dtype), dtype),
        jnp.arange(count),
    )
    return y.swapaxes(0, 1).reshape(len(x), *weight.shape[:-1])


def float_matmul(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "*outputs inputs"], dtype: DTypeLike
) -> Float[Array, "tokens *outputs"]:
    if jax.typeof(weight).sharding.mesh.size > 1:  # Flattening a sharded weight would gather it.
        return _einsum("ti,...i->t...", x, weight, dtype)
    *outputs, inputs = weight.shape
    matrix = weight.reshape(-1, inputs)  # XLA would transpose a weight with more axes.
    y = jax.lax.platform_dependent(
        cpu=functools.partial(_on_cpu, x, matrix, dtype),
        default=functools.partial(_on_accelerator, x, matrix, dtype),
    )
    return y.reshape(len(x), *outputs)


def is_transposed(outputs: int) -> bool:
    """Whether an accelerator computes a product of this width transposed, in an extra array."""
    return outputs % ALIGNMENT != 0 and outputs > MANY_OUTPUTS


def _on_accelerator(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    if not is_transposed(len(matrix)):
        return _einsum("ti,oi->to", x, matrix, dtype)
    # cuBLAS's fast kernels need aligned rows in the result, which a vocabulary's size may prevent.
    # So the rows run over a step's tokens. XLA cannot give a flat array another layout.
    flat = optimization_barrier(_einsum("ti,oi->ot", x, matrix, dtype).ravel())
    return flat.reshape(len(matrix), len(x)).T


def _on_cpu(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    if len(x) == 1 and x.dtype != jnp.float32:  # For a single row, XLA would widen the weight.
        return _on_cpu(optimization_barrier(jnp.tile(x, (2, 1))), matrix, dtype)[:1]
    # Any other form of a bfloat16 product makes jax 0.10 copy every weight to float32.
    if len(x) > FEW_TOKENS or x.dtype != jnp.float32:
        return _einsum("ti,oi->to", x, matrix, jnp.float32).astype(dtype)
    # XLA repacks the right operand in every call. The barriers keep the small one there.
    y = jnp.einsum("oi,it->ot", matrix, optimization_barrier(x.T), precision="highest")
    return optimization_barrier(y).T.astype(dtype)


def _einsum(subscripts: str, x: Array, weight: Array, dtype: DTypeLike) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x, weight, precision=precision, preferred_element_type=dtype)
