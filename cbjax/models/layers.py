"""The parts of a decoder. Attributes are named as in Hugging Face checkpoints."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cbjax.models.config import DecoderConfig
from cbjax.models.rotary import Phases
from cbjax_kernels import AttentionSpec, Heads, KeysOrValues

Hidden = Float[Array, "tokens hidden"]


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
        y = jnp.tensordot(
            x,
            self.weight[...].reshape(-1, inputs),  # XLA would transpose a weight with more axes.
            (1, 1),
            precision="highest" if x.dtype == jnp.float32 else None,
            preferred_element_type=dtype or x.dtype,
        ).reshape(len(x), *outputs)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: DTypeLike) -> None:
        self.weight = nnx.Param(jnp.ones(size, dtype))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.eps)
        return (y * self.weight[...]).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden, inner, bias = config.hidden_size, config.mlp_size, config.mlp_bias
        self.gate_up_proj = Linear(hidden, (2, inner), bias, dtype, rngs)
        self.down_proj = Linear(inner, (hidden,), bias, dtype, rngs)

    def __call__(self, x: Hidden) -> Hidden:
        gate, up = jnp.unstack(self.gate_up_proj(x).astype(jnp.float32), axis=1)
        return self.down_proj((jax.nn.silu(gate) * up).astype(x.dtype))


class Attention(nnx.Module):
    """The projections around attention. Each KV head's Q, K and V lie together, so they shard."""

    def __init__(
        self, config: DecoderConfig, spec: AttentionSpec, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden, heads = config.hidden_size, spec.kv_heads * spec.group
        fused = spec.kv_heads, spec.group + 2, spec.head_dim
        self.qkv_proj = Linear(hidden, fused, config.qkv_bias, dtype, rngs)
        self.o_proj = Linear(heads * spec.head_dim, (hidden,), config.output_bias, dtype, rngs)
        self.q_norm = RMSNorm(spec.head_dim, config.norm_eps, dtype) if config.qk_norm else None
        self.k_norm = RMSNorm(spec.head_dim, config.norm_eps, dtype) if config.qk_norm else None

    def project(self, x: Hidden, phases: Phases) -> tuple[Heads, KeysOrValues, KeysOrValues]:
        qkv = self.qkv_proj(x)
        q, k, v = qkv[:, :, :-2], qkv[:, :, -2:-1], qkv[:, :, -1]
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return phases.rotate(q), phases.rotate(k)[:, :, 0], v

    def combine(self, heads: Heads) -> Hidden:
        return self.o_proj(heads.reshape(len(heads), -1))
