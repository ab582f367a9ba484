"""A decoder-only transformer that is handed its attention, and so knows nothing of pages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.layers import KV, MLP, Attention, Hidden, Linear, RMSNorm, gated, hidden_norm
from cbjax.models.rotary import Phases
from cbjax_kernels import Heads, KeysOrValues

Attend = Callable[[int, Heads, KeysOrValues, KeysOrValues], Heads]


class DecoderLayer(nnx.Module):
    """Its two halves are jitted, so that a step traces them once and not once a layer."""

    def __init__(
        self, config: DecoderConfig, layer: LayerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden = config.hidden_size
        norm = functools.partial(hidden_norm, config, dtype)
        self.config = config
        self.input_layernorm = norm()
        self.self_attn = Attention(config, layer, dtype, rngs)
        self.post_attention_layernorm = norm()
        self.mlp = MLP(config, layer.mlp_size, dtype, rngs)
        if config.output_norms:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        if config.per_layer_table:
            _, width = config.per_layer_table
            self.per_layer_input_gate = Linear(hidden, (width,), False, dtype, rngs)
            self.per_layer_projection = Linear(width, (hidden,), False, dtype, rngs)
            self.post_per_layer_input_norm = norm()
        if config.layer_scalar:
            self.layer_scalar = nnx.Param(jnp.ones(1, dtype))

    @jax.jit
    def before_attention(self, x: Hidden, phases: Phases | None) -> tuple[Heads, KV | None]:
        return self.self_attn.project(self.input_layernorm(x), phases)

    @jax.jit
    def after_attention(self, x: Hidden, heads: Heads, own_input: Array | None) -> Hidden:
        if self.config.output_norms:
            x += self.post_attention_layernorm(self.self_attn.combine(heads))
            x += self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        else:
            x += self.self_attn.combine(heads)
            x += self.mlp(self.post_attention_layernorm(x))
        if own_input is not None:
            admitted = gated(self.config.activation, self.per_layer_input_gate(x), own_input)
            x += self.post_per_layer_input_norm(self.per_layer_projection(admitted))
        return x * self.layer_scalar[...] if self.config.layer_scalar else x


class Decoder(nnx.Module):
    """Starts with random weights. `checkpoint` is where loaded ones came from, if anywhere."""

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, *outputs: int) -> Linear:
            return Linear(inputs, outputs, False, dtype, rngs)

        hidden, depth = config.hidden_size, len(config.layers)
        self.config = config
        self.checkpoint: Any = None
        self.embed_tokens = linear(hidden, config.vocab_size)
        self.layers = nnx.List([DecoderLayer(config, x, dtype, rngs) for x in config.layers])
        self.norm = hidden_norm(config, dtype)
        self.lm_head = None if config.tied_head else linear(hidden, config.vocab_size)
        if config.learned_positions:
            self.embed_positions = linear(hidden, config.max_positions)
        if config.per_layer_table:
            vocab_size, width = config.per_layer_table
            self.embed_tokens_per_layer = linear(depth * width, vocab_size)
            self.per_layer_model_projection = linear(hidden, depth, width)
            self.per_layer_projection_norm = RMSNorm(config, width, dtype)

    @property
    def dtype(self) -> jnp.dtype:
        return self.embed_tokens.weight.dtype

    def __call__(
        self, token_ids: Int[Array, "tokens"], positions: Int[Array, "tokens"], attend: Attend
    ) -> Hidden:
        """`attend(layer, q, k, v)` is that layer's `config.layers[layer].attention`.

        A layer that reuses another's KV is called with that layer's K and V.
        """
        configs = self.config.layers
        rotaries = dict.fromkeys(layer.rotary for layer in configs)
        phases = {rotary: rotary.phases(positions) if rotary else None for rotary in rotaries}
        x = self.embed_tokens.rows(token_ids) * self.config.embedding_scale
        if self.config.learned_positions:
            x += self.embed_positions.rows(positions)
        own_inputs = self._per_layer_inputs(token_ids, x)
        kvs: list[KV] = []
        for i, (layer, config) in enumerate(zip(self.layers, configs, strict=True)):
            q, kv = layer.before_attention(x, phases[config.rotary])
            kvs.append(kv if config.kv_from is None else kvs[config.kv_from])
            x = layer.after_attention(x, attend(i, q, *kvs[i]), own_inputs[i])
        return x

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        logits = (self.lm_head or self.embed_tokens)(self.norm(hidden), jnp.float32)
        cap = self.config.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def _per_layer_inputs(self, token_ids: Array, embedded: Hidden) -> Sequence[Array | None]:
        if not self.config.per_layer_table:
            return [None] * len(self.layers)
        projected = self.per_layer_model_projection(embedded) * self.config.hidden_size**-0.5
        stored = self.embed_tokens_per_layer.rows(token_ids).reshape(projected.shape)
        both = self.per_layer_projection_norm(projected) + stored * stored.shape[-1] ** 0.5
        # Or XLA keeps both terms through all the layers, in place of their sum.
        return jnp.unstack(jax.lax.optimization_barrier(both * 0.5**0.5), axis=1)


def abstract_decoder(config: DecoderConfig, dtype: DTypeLike) -> Decoder:
    """A decoder whose weights are only shapes."""
    return _random_decoder.eval_shape(config, dtype)


# Jitted for its cache of traces: an engine asks for the same shapes twice.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_decoder(config: DecoderConfig, dtype: DTypeLike) -> Decoder:
    return Decoder(config, dtype, nnx.Rngs(0))
