"""The product of activations with a weight, in the form that each platform runs fastest."""

import functools

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FEW_TOKENS = 128


def matmul(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "*outputs inputs"], dtype: DTypeLike
) -> Float[Array, "tokens *outputs"]:
    """Contracts the last axes of both, with a result in `dtype`. float32 has full precision."""
    if jax.typeof(weight).sharding.mesh.size > 1:  # Flattening a sharded weight would gather it.
        return _einsum("ti,...i->t...", x, weight, dtype)
    *outputs, inputs = weight.shape
    matrix = weight.reshape(-1, inputs)  # XLA would transpose a weight with more axes.
    y = jax.lax.platform_dependent(
        cpu=functools.partial(_on_cpu, x, matrix, dtype),
        default=functools.partial(_einsum, "ti,oi->to", x, matrix, dtype),
    )
    return y.reshape(len(x), *outputs)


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
