"""The projections around a recurrent layer's rule, which the decoder is handed like attention."""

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
    """A key head's share of each projection that is fused into `in_proj`, in order."""
    return {
        "in_proj_qkv": spec.channels,
        "in_proj_z": spec.group * spec.value_dim,
        "in_proj_b": spec.group,
        "in_proj_a": spec.group,
    }


class GatedDeltaNet(nnx.Module):
    """A recurrent layer's projections. Each key head's lie together, so that they shard."""

    def __init__(
        self, config: DecoderConfig, spec: RecurrenceSpec, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden, heads = config.hidden_size, spec.key_heads * spec.group
        fused = spec.key_heads, sum(projected_widths(spec).values())
        self.in_proj = Linear((*fused, hidden), ("key_heads",), dtype, rngs)
        self.in_proj.float_tail = 2 * spec.group  # The gates, as in Qwen's own FP8 checkpoints.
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
        admitted = gated("silu", gate.reshape(values.shape), self.norm(values))
        return self.out_proj(admitted.reshape(len(values), -1))

    def _project(self, x: Hidden) -> tuple[Signals, Array]:
        """The rule's inputs, and the gate for its results."""
        group, widths = self.spec.group, projected_widths(self.spec)
        qkv, gate, b, a = jax.lax.split(self.in_proj(x), [*widths.values()], axis=2)
        speed, bias = (
            w[...].astype(jnp.float32).reshape(-1, group) for w in (self.A_log, self.dt_bias)
        )
        log_decay = -jnp.exp(speed) * jax.nn.softplus(a + bias)
        return Signals(qkv, log_decay, jax.nn.sigmoid(b.astype(jnp.float32))), gate
