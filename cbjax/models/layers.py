"""The parts of a decoder. Attributes are named as in Hugging Face checkpoints."""

from collections.abc import Callable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cbjax.models.config import DecoderConfig
from cbjax.models.lora import Adapter
from cbjax.models.vision_config import VisionConfig
from cbjax_kernels import LowRank, Weight, matmul, rowwise

Hidden = Float[Array, "tokens hidden"]


# What an axis of a weight runs over, if devices may divide it. `parallel/splits.py` says how.
Axis = Literal[
    "vocab", "mlp", "kv_heads", "heads", "key_heads", "value_heads", "experts", "expert_mlp"
]
# The meaning of a weight's leading axes. Its other axes are never split.
WeightAxes = tuple[Axis | None, ...]

WHOLE: WeightAxes = ()


def stays_float32(name: str) -> bool:
    """Returns whether a weight is never cast. A router's bias is large, and needs all its bits."""
    return "e_score_correction_bias" in name


def param(value: Array, axes: WeightAxes) -> nnx.Param:
    """Wraps a weight, with the axes along which tensor parallelism splits it."""
    return nnx.Param(value, split_axes=axes)


class Frozen(nnx.Variable):
    """A weight that is not trained: a packed one, or a scale of K or V."""


class Linear(nnx.Module):
    """A linear map. Its weight is `[*outputs, inputs]`, which a CPU multiplies fastest.

    Attributes:
        float_tail: The outputs at the end of the last output axis that are never packed.
        product: The matmul, which an engine may replace with a back end's.
        row_dtype: The dtype that `rows` returns, if an engine holds the weight in a narrower one.
    """

    float_tail: int = 0
    product: Callable[[Array, Weight, DTypeLike], Array] = staticmethod(matmul)
    row_dtype: str | None = None
    weight: nnx.Variable
    lora: nnx.Dict
    e_score_correction_bias: nnx.Param  # Only some routers have it.

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: WeightAxes,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        bias: bool = False,
    ) -> None:
        *outputs, inputs = shape
        self.weight = param(jax.random.normal(rngs.params(), shape, dtype) * inputs**-0.5, axes)
        self.bias = param(jnp.zeros(outputs, dtype), axes[: len(outputs)]) if bias else None

    def __call__(self, x: Float[Array, "tokens inputs"], dtype: DTypeLike | None = None) -> Array:
        y = self.product(x, self.matrix, dtype or x.dtype)
        for _, adapter in sorted(self.adapters.items()):
            y = adapter.add_to(y, x)
        return y if self.bias is None else y + self.bias[...]

    @property
    def matrix(self) -> Weight:
        """The weight's value, which may be `Packed`."""
        return self.weight.get_value()

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        """The LoRA adapters by projection name. The attribute `lora` exists only if any do."""
        return getattr(self, "lora", {})

    def changes(self, x: Array) -> list[LowRank]:
        """Returns the adapters as factors, for a caller that multiplies by the weight itself."""
        outputs = self.weight.shape[:-1]
        return [adapter.as_factors(x, outputs) for _, adapter in sorted(self.adapters.items())]

    def rows(self, ids: Array) -> Array:
        """Looks up rows of the weight, as an embedding table."""
        rows = self.weight[...].at[ids].get(mode="clip")
        rows = rows.astype(self.row_dtype or rows.dtype)
        for _, adapter in sorted(self.adapters.items()):
            rows = adapter.add_to_rows(rows, ids)
        return rows


class ScoreHead(Linear):
    """A classifier's head. A trainer applies it to hidden states with any leading axes."""

    def __call__(self, x: Float[Array, "*tokens hidden"], dtype: DTypeLike | None = None) -> Array:
        scores = super().__call__(x.reshape(-1, x.shape[-1]), dtype)
        return scores.reshape(*x.shape[:-1], -1)


def normalize(x: Array, eps: float, gain: Array | None = None) -> Array:
    """Divides by the root mean square of the last axis, and multiplies by a gain, in float32."""
    return rowwise().normalize(x.astype(jnp.float32), eps, gain)


def activate(activation: str, x: Array) -> Array:
    """Applies the function of this name in `jax.nn`, in float32."""
    return getattr(jax.nn, activation)(x.astype(jnp.float32))


def gated(activation: str, gate: Array, value: Array) -> Array:
    """Returns `activation(gate) * value`, in the gate's dtype."""
    return (activate(activation, gate) * value).astype(gate.dtype)


class RMSNorm(nnx.Module):
    """Root-mean-square normalization over the last axis, with a gain."""

    def __init__(self, config: DecoderConfig, size: int, dtype: DTypeLike) -> None:
        self.weight = param(jnp.full(size, 1 - config.norm_offset, dtype), WHOLE)
        self.eps = config.norm_eps
        self.offset = config.norm_offset

    def __call__(self, x: Array) -> Array:
        gain = self.weight[...].astype(jnp.float32)
        if self.offset:
            gain = gain + self.offset
        return normalize(x, self.eps, gain).astype(x.dtype)


class LayerNorm(nnx.Module):
    """Layer normalization over the last axis, with a gain and a bias."""

    def __init__(self, config: DecoderConfig | VisionConfig, size: int, dtype: DTypeLike) -> None:
        self.weight = param(jnp.ones(size, dtype), WHOLE)
        self.bias = param(jnp.zeros(size, dtype), WHOLE)
        self.eps = config.norm_eps

    def __call__(self, x: Array) -> Array:
        centred = x - rowwise().total(x.astype(jnp.float32)) / x.shape[-1]
        return (normalize(centred, self.eps, self.weight[...]) + self.bias[...]).astype(x.dtype)


def hidden_norm(config: DecoderConfig, dtype: DTypeLike) -> LayerNorm | RMSNorm:
    """Builds the model's kind of norm for a hidden state."""
    norm = LayerNorm if config.layer_norm else RMSNorm
    return norm(config, config.hidden_size, dtype)


class MLP(nnx.Module):
    """A feed-forward block. If it is gated, one weight holds the gate and the up projection."""

    def __init__(self, config: DecoderConfig, inner: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        bias = config.mlp_bias
        if config.mlp_gate:
            self.gate_up_proj = Linear((2, inner, hidden), (None, "mlp"), dtype, rngs, bias)
        else:
            self.up_proj = Linear((inner, hidden), ("mlp",), dtype, rngs, bias)
        self.down_proj = Linear((hidden, inner), (None, "mlp"), dtype, rngs, bias)
        self.activation = config.activation
        self.has_gate = config.mlp_gate

    def __call__(self, x: Hidden) -> Hidden:
        if not self.has_gate:
            return self.down_proj(activate(self.activation, self.up_proj(x)).astype(x.dtype))
        gate, up = jnp.unstack(self.gate_up_proj(x), axis=1)
        return self.down_proj(gated(self.activation, gate, up))
