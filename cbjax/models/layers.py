"""The parts of a decoder. Attributes are named as in Hugging Face checkpoints."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import optimization_barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cbjax.models.config import DecoderConfig

Hidden = Float[Array, "tokens hidden"]


FEW_TOKENS = 128


class Linear(nnx.Module):
    """A weight of shape `[*outputs, inputs]`, the order in which a CPU multiplies fastest."""

    def __init__(
        self, inputs: int, outputs: tuple[int, ...], bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        weight = jax.random.normal(rngs.params(), (*outputs, inputs), dtype) * inputs**-0.5
        self.weight = nnx.Param(weight)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: Float[Array, "tokens inputs"], dtype: DTypeLike | None = None) -> Array:
        *outputs, inputs = self.weight.shape
        precision, result = "highest" if x.dtype == jnp.float32 else None, dtype or x.dtype
        dot = functools.partial(jnp.einsum, precision=precision)
        if jax.typeof(self.weight[...]).sharding.mesh.size > 1:  # Flattening would gather it.
            y = dot("ti,...i->t...", x, self.weight[...], preferred_element_type=result)
            return self._biased(y)
        matrix = self.weight[...].reshape(-1, inputs)  # XLA would transpose one with more axes.

        def on_cpu() -> Array:
            # Any other form of a bfloat16 product makes jax 0.10 copy every weight to float32.
            wide = functools.partial(dot, preferred_element_type=jnp.float32)
            if len(x) > FEW_TOKENS or x.dtype != jnp.float32:
                return wide("ti,oi->to", x, matrix).astype(result)
            # XLA repacks the right operand in every call. The barriers keep the small one there.
            y = wide("oi,it->ot", matrix, optimization_barrier(x.T))
            return optimization_barrier(y).T

        y = jax.lax.platform_dependent(
            cpu=on_cpu, default=lambda: dot("ti,oi->to", x, matrix, preferred_element_type=result)
        )
        return self._biased(y.reshape(len(x), *outputs))

    def rows(self, ids: Array) -> Array:
        """Uses the weight as an embedding table."""
        return self.weight[...].at[ids].get(mode="clip")

    def _biased(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias[...]


def normalize(x: Array, eps: float) -> Array:
    """In float32."""
    y = x.astype(jnp.float32)
    return y * jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + eps)


def activate(activation: str, x: Array) -> Array:
    """In float32."""
    return getattr(jax.nn, activation)(x.astype(jnp.float32))


def gated(activation: str, gate: Array, value: Array) -> Array:
    return (activate(activation, gate) * value).astype(gate.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, config: DecoderConfig, size: int, dtype: DTypeLike) -> None:
        self.weight = nnx.Param(jnp.full(size, 1 - config.norm_offset, dtype))
        self.eps, self.offset = config.norm_eps, config.norm_offset

    def __call__(self, x: Array) -> Array:
        gain = self.weight[...].astype(jnp.float32)
        gain = gain + self.offset if self.offset else gain
        return (normalize(x, self.eps) * gain).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, config: DecoderConfig, size: int, dtype: DTypeLike) -> None:
        self.weight, self.bias = nnx.Param(jnp.ones(size, dtype)), nnx.Param(jnp.zeros(size, dtype))
        self.eps = config.norm_eps

    def __call__(self, x: Array) -> Array:
        centred = x - jnp.mean(x, axis=-1, dtype=jnp.float32, keepdims=True)
        return (normalize(centred, self.eps) * self.weight[...] + self.bias[...]).astype(x.dtype)


def hidden_norm(config: DecoderConfig, dtype: DTypeLike) -> LayerNorm | RMSNorm:
    return (LayerNorm if config.layer_norm else RMSNorm)(config, config.hidden_size, dtype)


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, inner: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden, bias = config.hidden_size, config.mlp_bias
        if config.mlp_gate:
            self.gate_up_proj = Linear(hidden, (2, inner), bias, dtype, rngs)
        else:
            self.up_proj = Linear(hidden, (inner,), bias, dtype, rngs)
        self.down_proj = Linear(inner, (hidden,), bias, dtype, rngs)
        self.activation, self.has_gate = config.activation, config.mlp_gate

    def __call__(self, x: Hidden) -> Hidden:
        if not self.has_gate:
            return self.down_proj(activate(self.activation, self.up_proj(x)).astype(x.dtype))
        return self.down_proj(gated(self.activation, *jnp.unstack(self.gate_up_proj(x), axis=1)))
