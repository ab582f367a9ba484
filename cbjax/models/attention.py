"""The projections, norms and rotary embedding around attention, which the caller supplies."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.layers import WHOLE, Frozen, Hidden, Linear, RMSNorm, gated, normalize, param
from cbjax.models.rotary import Phases
from cbjax_kernels import AttentionSpec, Heads, KeysOrValues

KV = tuple[KeysOrValues, KeysOrValues]


class Attention(nnx.Module):
    """The projections around attention.

    `qkv_proj` is grouped by KV head, so that it shards. A KV head's outputs are its query heads
    (each followed by its gate, with `has_gate`), then K, then V.

    For an FP8 pool, an engine adds the checkpoint's `k_scale` and `v_scale` of each KV head.
    """

    k_scale: Frozen
    v_scale: Frozen

    def __init__(
        self, config: DecoderConfig, layer: LayerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        spec = layer.attention
        hidden = config.hidden_size
        assert isinstance(spec, AttentionSpec)
        self.group = spec.group
        self.has_kv = layer.kv_from is None
        self.has_gate = config.attention_gate
        heads = spec.kv_heads * spec.group
        fused = spec.kv_heads, self._query_outputs + len(layer.projections) - 1, spec.head_dim
        self.qkv_proj = Linear((*fused, hidden), ("kv_heads",), dtype, rngs, config.qkv_bias)
        self.o_proj = Linear(
            (hidden, heads * spec.head_dim), (None, "heads"), dtype, rngs, config.output_bias
        )
        self.sinks = param(jnp.zeros(heads, dtype), WHOLE) if config.sinks else None

        def qk_norm(num_heads: int) -> RMSNorm | None:
            if config.qk_norm == "projection":
                return RMSNorm(config, num_heads * spec.head_dim, dtype)
            return RMSNorm(config, spec.head_dim, dtype) if config.qk_norm else None

        self.q_norm = qk_norm(heads)
        self.k_norm = qk_norm(spec.kv_heads) if self.has_kv else None
        self.v_norm_eps = config.norm_eps if config.v_norm else None

    def __call__(
        self, x: Hidden, phases: Phases | None, reused: KV | None, attend: Callable[..., Heads]
    ) -> tuple[Hidden, KV | None]:
        """Returns the result, and the layer's K and V, or None if the layer reuses another's."""
        q, kv, gate = self._project(x, phases)
        operands: list[Array] = list(kv or reused or ())
        if self.sinks is not None:
            operands.append(self.sinks[...].reshape(q.shape[1:3]))
        if hasattr(self, "k_scale"):
            heads = self._scaled(attend, q, *operands)
        else:
            heads = attend(q, *operands)
        if gate is not None:
            heads = gated("sigmoid", gate, heads)
        return self.o_proj(heads.reshape(len(heads), -1)), kv

    @property
    def _query_outputs(self) -> int:
        """The outputs of `qkv_proj` that come before K, for each KV head."""
        return 2 * self.group if self.has_gate else self.group

    def _scaled(
        self, attend: Callable[..., Heads], q: Heads, k: Array, v: Array, *sinks: Array
    ) -> Heads:
        """Calls `attend`, with K and V divided by their scales on the way to the pool."""
        k_scale = self.k_scale[...][:, None]
        v_scale = self.v_scale[...][:, None]
        scaled_q = q * k_scale[..., None]
        scaled_k = k / k_scale
        scaled_v = v / v_scale
        heads = attend(
            scaled_q.astype(q.dtype), scaled_k.astype(q.dtype), scaled_v.astype(q.dtype), *sinks
        )
        return (heads * v_scale[..., None]).astype(q.dtype)

    def _project(self, x: Hidden, phases: Phases | None) -> tuple[Heads, KV | None, Heads | None]:
        """Returns Q, (K, V) and the gate. Each of the last two is None if the layer has none."""

        def norm_and_rotate(heads: Array, norm: RMSNorm | None) -> Array:
            if norm:
                size = norm.weight.shape[0]
                spans_all_heads = size > heads.shape[-1]
                if spans_all_heads:
                    heads = norm(heads.reshape(-1, size)).reshape(heads.shape)
                else:
                    heads = norm(heads)
            return phases.rotate(heads) if phases else heads

        k_index = self._query_outputs
        v_index = -1  # The same as K's, if one projection gives both.
        queries = slice(0, k_index, 2 if self.has_gate else 1)
        gates = slice(1, k_index, 2)

        qkv = self.qkv_proj(x)
        q = norm_and_rotate(qkv[:, :, queries], self.q_norm)
        if phases and phases.query_scale is not None:
            q = (q * phases.query_scale[:, None, None, None]).astype(q.dtype)
        gate = qkv[:, :, gates] if self.has_gate else None
        if not self.has_kv:
            return q, None, gate
        k = norm_and_rotate(qkv[:, :, k_index], self.k_norm)
        v = qkv[:, :, v_index]
        if self.v_norm_eps is not None:
            v = normalize(v, self.v_norm_eps).astype(v.dtype)
        return q, (k, v), gate
