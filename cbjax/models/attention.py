"""The projections, norms and rotation around attention, which the decoder is handed."""

import functools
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
    """The projections around attention. Each KV head's Q, K and V lie together, so they shard.

    For a pool in FP8, an engine gives it the checkpoint's `k_scale` and `v_scale` of each KV head.
    """

    k_scale: Frozen
    v_scale: Frozen

    def __init__(
        self, config: DecoderConfig, layer: LayerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        spec, hidden = layer.attention, config.hidden_size
        assert isinstance(spec, AttentionSpec)
        self.group, self.has_kv = spec.group, layer.kv_from is None
        self.has_gate, heads = config.attention_gate, spec.kv_heads * spec.group
        own = spec.group * (1 + self.has_gate)
        fused = spec.kv_heads, own + len(layer.projections) - 1, spec.head_dim
        self.qkv_proj = Linear((*fused, hidden), ("kv_heads",), dtype, rngs, config.qkv_bias)
        self.o_proj = Linear(
            (hidden, heads * spec.head_dim), (None, "heads"), dtype, rngs, config.output_bias
        )
        self.sinks = param(jnp.zeros(heads, dtype), WHOLE) if config.sinks else None
        self.q_norm, self.k_norm = (
            RMSNorm(config, spec.head_dim * (count if config.qk_norm == "projection" else 1), dtype)
            if config.qk_norm and present
            else None
            for count, present in ((heads, True), (spec.kv_heads, self.has_kv))
        )
        self.v_norm_eps = config.norm_eps if config.v_norm else None

    def __call__(
        self, x: Hidden, phases: Phases | None, reused: KV | None, attend: Callable[..., Heads]
    ) -> tuple[Hidden, KV | None]:
        """The result, and its own K and V, unless it attends to the `reused` ones."""
        q, own, gate = self._project(x, phases)
        sinks = [] if self.sinks is None else [self.sinks[...].reshape(q.shape[1:3])]
        attend = functools.partial(self._scaled, attend) if hasattr(self, "k_scale") else attend
        heads = attend(q, *(own or reused or ()), *sinks)
        heads = heads if gate is None else gated("sigmoid", gate, heads)
        return self.o_proj(heads.reshape(len(heads), -1)), own

    def _scaled(
        self, attend: Callable[..., Heads], q: Heads, k: Array, v: Array, *sinks: Array
    ) -> Heads:
        """The same attention, with K and V divided by their scales on the way to the pool."""
        k_scale, v_scale = self.k_scale[...][:, None], self.v_scale[...][:, None]
        scaled = (x.astype(q.dtype) for x in (q * k_scale[..., None], k / k_scale, v / v_scale))
        return (attend(*scaled, *sinks) * v_scale[..., None]).astype(q.dtype)

    def _project(self, x: Hidden, phases: Phases | None) -> tuple[Heads, KV | None, Heads | None]:
        """Q, then K and V and the gate if it has them."""

        def prepare(heads: Array, norm: RMSNorm | None) -> Array:
            if norm and (size := norm.weight.shape[0]) > heads.shape[-1]:
                heads = norm(heads.reshape(-1, size)).reshape(heads.shape)
            elif norm:
                heads = norm(heads)
            return phases.rotate(heads) if phases else heads

        qkv, own = self.qkv_proj(x), self.group * (1 + self.has_gate)
        q = prepare(qkv[:, :, : own : 1 + self.has_gate], self.q_norm)
        if phases and phases.query_scale is not None:
            q = (q * phases.query_scale[:, None, None, None]).astype(q.dtype)
        gate = qkv[:, :, 1:own:2] if self.has_gate else None
        if not self.has_kv:
            return q, None, gate
        k, v = prepare(qkv[:, :, own, None], self.k_norm)[:, :, 0], qkv[:, :, -1]
        if self.v_norm_eps is not None:
            v = normalize(v, self.v_norm_eps).astype(v.dtype)
        return q, (k, v), gate
