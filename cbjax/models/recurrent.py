"""The projections around a recurrent layer's delta rule, which the caller supplies."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from cbjax.models.config import DecoderConfig
from cbjax.models.layers import WHOLE, Hidden, Linear, RMSNorm, gated, param
from cbjax_kernels import Filters, RecurrenceSpec, Signals, Values


def projected_widths(spec: RecurrenceSpec) -> dict[str, int]:
    """Returns a key head's share of each projection that is fused into `in_proj`, in order."""
    return {
        "in_proj_qkv": spec.channels,
        "in_proj_z": spec.group * spec.value_dim,
        "in_proj_b": spec.group,
        "in_proj_a": spec.group,
    }


class GatedDeltaNet(nnx.Module):
    """A recurrent layer's projections, grouped by key head so that they shard."""

    def __init__(
        self, config: DecoderConfig, spec: RecurrenceSpec, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden = config.hidden_size
        heads = spec.key_heads * spec.group
        fused = spec.key_heads, sum(projected_widths(spec).values())
        self.in_proj = Linear((*fused, hidden), ("key_heads",), dtype, rngs)
        self.in_proj.float_tail = 2 * spec.group  # The gates, as in Qwen's FP8 checkpoints.
        self.conv1d = Linear(
            (spec.key_heads, spec.channels, spec.taps), ("key_heads",), dtype, rngs
        )
        self.A_log = param(jnp.zeros(heads, dtype), WHOLE)
        self.dt_bias = param(jnp.zeros(heads, dtype), WHOLE)
        self.norm = RMSNorm(dataclasses.replace(config, norm_offset=0), spec.value_dim, dtype)
        self.out_proj = Linear((hidden, heads * spec.value_dim), (None, "value_heads"), dtype, rngs)
        self.spec = spec

    def __call__(self, x: Hidden, recur: Callable[[Signals, Filters], Values]) -> Hidden:
        signals, gate = self._project(x)
        values = recur(signals, self.conv1d.weight[...])
        gated_values = gated("silu", gate.reshape(values.shape), self.norm(values))
        return self.out_proj(gated_values.reshape(len(values), -1))

    def _project(self, x: Hidden) -> tuple[Signals, Array]:
        """Returns the delta rule's inputs, and the gate for its results."""
        group = self.spec.group
        widths = projected_widths(self.spec)
        qkv, gate, b, a = jax.lax.split(self.in_proj(x), [*widths.values()], axis=2)
        log_rate = self.A_log[...].astype(jnp.float32).reshape(-1, group)
        bias = self.dt_bias[...].astype(jnp.float32).reshape(-1, group)
        log_decay = -jnp.exp(log_rate) * jax.nn.softplus(a + bias)
        return Signals(qkv, log_decay, jax.nn.sigmoid(b.astype(jnp.float32))), gate
