"""A decoder-only transformer that is handed its attention, and so knows nothing of pages."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.models.config import DecoderConfig
from cbjax.models.layers import MLP, Attention, Hidden, Linear, RMSNorm
from cbjax.models.rotary import Phases
from cbjax_kernels import AttentionSpec, Heads, KeysOrValues

Attend = Callable[[int, Heads, KeysOrValues, KeysOrValues], Heads]


class DecoderLayer(nnx.Module):
    """Its two halves are jitted, so that a step traces them once and not once a layer."""

    def __init__(
        self, config: DecoderConfig, spec: AttentionSpec, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps, dtype)
        self.self_attn = Attention(config, spec, dtype, rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps, dtype)
        self.mlp = MLP(config, dtype, rngs)

    @jax.jit
    def before_attention(
        self, x: Hidden, phases: Phases
    ) -> tuple[Heads, KeysOrValues, KeysOrValues]:
        return self.self_attn.project(self.input_layernorm(x), phases)

    @jax.jit
    def after_attention(self, x: Hidden, heads: Heads) -> Hidden:
        x += self.self_attn.combine(heads)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nnx.Module):
    """Starts with random weights. `checkpoint` is where loaded ones came from, if anywhere."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        def table() -> Linear:
            return Linear(config.hidden_size, (config.vocab_size,), False, dtype, rngs)

        self.config = config
        self.checkpoint: Any = None
        self.embed_tokens = table()
        self.layers = nnx.List(
            [DecoderLayer(config, layer.attention, dtype, rngs) for layer in config.layers]
        )
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, dtype)
        self.lm_head = None if config.tied_head else table()

    @property
    def dtype(self) -> jnp.dtype:
        return self.embed_tokens.weight.dtype

    def __call__(
        self, token_ids: Int[Array, "tokens"], positions: Int[Array, "tokens"], attend: Attend
    ) -> Hidden:
        """`attend(layer, q, k, v)` is that layer's `config.layers[layer].attention`."""
        rotaries = [layer.rotary for layer in self.config.layers]
        phases = {rotary: rotary.phases(positions) for rotary in dict.fromkeys(rotaries)}
        x = self.embed_tokens.weight[...].at[token_ids].get(mode="clip")
        for i, layer in enumerate(self.layers):
            heads = attend(i, *layer.before_attention(x, phases[rotaries[i]]))
            x = layer.after_attention(x, heads)
        return x

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return (self.lm_head or self.embed_tokens)(self.norm(hidden), jnp.float32)


def abstract_decoder(config: DecoderConfig, dtype: DTypeLike) -> Decoder:
    """A decoder whose weights are only shapes."""
    return _random_decoder.eval_shape(config, dtype)


# Jitted for its cache of traces: an engine asks for the same shapes twice.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_decoder(config: DecoderConfig, dtype: DTypeLike) -> Decoder:
    return Decoder(config, dtype, nnx.Rngs(0))
