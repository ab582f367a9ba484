"""A decoder-only transformer that is handed its attention, and so knows nothing of pages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.models.attention import KV, Attention
from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.experts import Experts, Mix, ScaledRouter, SparseMLP, mix_in_xla
from cbjax.models.layers import MLP, WHOLE, Hidden, Linear, RMSNorm, gated, hidden_norm, param
from cbjax.models.recurrent import GatedDeltaNet
from cbjax.models.rotary import Phases
from cbjax_kernels import Filters, Heads, RecurrenceSpec, Signals, Values

Attend = Callable[..., Heads]  # (layer, q, k, v), and the sinks of a layer that has them.
Recur = Callable[[int, Signals, Filters], Values]


class DecoderLayer(nnx.Module):
    """One layer, as the two halves on either side of its attention."""

    def __init__(
        self, config: DecoderConfig, layer: LayerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden = config.hidden_size
        norm = functools.partial(hidden_norm, config, dtype)
        self.config, self.is_recurrent = config, isinstance(layer.attention, RecurrenceSpec)
        self.input_layernorm = norm()
        if isinstance(layer.attention, RecurrenceSpec):
            self.linear_attn = GatedDeltaNet(config, layer.attention, dtype, rngs)
        else:
            self.self_attn = Attention(config, layer, dtype, rngs)
        self.post_attention_layernorm = norm()
        self.mlp: MLP | SparseMLP
        if layer.experts and not config.parallel_experts:
            self.mlp = SparseMLP(config, layer, dtype, rngs)
        else:
            self.mlp = MLP(config, layer.mlp_size, dtype, rngs)
        if layer.experts and config.parallel_experts:
            self.router = ScaledRouter(config, layer.experts, dtype, rngs)
            self.experts = Experts(config, layer.experts, dtype, rngs)
            self.pre_feedforward_layernorm_2 = norm()
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(), norm()
        if config.output_norms:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        if config.per_layer_table:
            _, width = config.per_layer_table
            self.per_layer_input_gate = Linear((width, hidden), WHOLE, dtype, rngs)
            self.per_layer_projection = Linear((hidden, width), WHOLE, dtype, rngs)
            self.post_per_layer_input_norm = norm()
        if config.layer_scalar:
            self.layer_scalar = param(jnp.ones(1, dtype), WHOLE)

    def before_attention(self, x: Hidden, phases: Phases | None) -> tuple[Any, ...]:
        if self.is_recurrent:
            return self.linear_attn.project(self.input_layernorm(x))
        return self.self_attn.project(self.input_layernorm(x), phases)

    def after_attention(
        self, x: Hidden, heads: Heads, gate: Any, own_input: Array | None, mix: Mix
    ) -> Hidden:
        attended = (self.linear_attn if self.is_recurrent else self.self_attn).combine(heads, gate)
        if self.config.output_norms:
            x += self.post_attention_layernorm(attended)
            fed = self._feed_forward(self.pre_feedforward_layernorm, x, mix)
            x += self.post_feedforward_layernorm(fed)
        else:
            x += attended
            x += self._feed_forward(self.post_attention_layernorm, x, mix)
        if own_input is not None:
            admitted = gated(self.config.activation, self.per_layer_input_gate(x), own_input)
            x += self.post_per_layer_input_norm(self.per_layer_projection(admitted))
        return x * self.layer_scalar[...] if self.config.layer_scalar else x

    def _feed_forward(self, norm: Callable[[Hidden], Hidden], x: Hidden, mix: Mix) -> Hidden:
        if isinstance(self.mlp, SparseMLP):
            return self.mlp(norm(x), mix)
        dense = self.mlp(norm(x))
        if not hasattr(self, "experts"):
            return dense
        sparse = self.experts(self.pre_feedforward_layernorm_2(x), self.router(x), mix)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse)


class Decoder(nnx.Module):
    """A decoder-only transformer of any family. It starts with random weights.

    `checkpoint` is where loaded weights came from, if anywhere.
    """

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden, depth = config.hidden_size, len(config.layers)
        self.config = config
        self.checkpoint: Any = None
        table = config.vocab_size, hidden
        self.embed_tokens = Linear(table, ("vocab",), dtype, rngs)
        self.layers = nnx.List([DecoderLayer(config, x, dtype, rngs) for x in config.layers])
        self.norm = hidden_norm(config, dtype)
        self.lm_head = None if config.tied_head else Linear(table, ("vocab",), dtype, rngs)
        if config.learned_positions:
            self.embed_positions = Linear((config.max_positions, hidden), WHOLE, dtype, rngs)
        if config.per_layer_table:
            vocab_size, width = config.per_layer_table
            self.embed_tokens_per_layer = Linear(
                (vocab_size, depth * width), ("vocab",), dtype, rngs
            )
            self.per_layer_model_projection = Linear((depth, width, hidden), WHOLE, dtype, rngs)
            self.per_layer_projection_norm = RMSNorm(config, width, dtype)

    @property
    def dtype(self) -> jnp.dtype:
        return self.embed_tokens.weight.dtype

    def __call__(
        self,
        token_ids: Int[Array, "tokens"],
        positions: Int[Array, "tokens"],
        attend: Attend,
        recur: Recur | None = None,
        mix: Mix = mix_in_xla,
        jit_layers: bool = False,
    ) -> Hidden:
        """`attend(layer, q, k, v)` is that layer's `config.layers[layer].attention`.

        A layer that reuses another's KV is called with that layer's K and V. A recurrent layer
        calls `recur(layer, signals, filters)` instead, and `mix` runs the experts.

        With `jit_layers`, layers of one shape are traced once, and state that they write is lost.
        """

        def before(layer: DecoderLayer, *inputs: Any) -> tuple[Any, ...]:
            return layer.before_attention(*inputs)

        def after(layer: DecoderLayer, *inputs: Any) -> Hidden:
            return layer.after_attention(*inputs)

        if jit_layers:  # These traces last for this call, so a later edit to a layer is not missed.
            before, after = jax.jit(before), jax.jit(after)
        configs = self.config.layers
        rotaries = dict.fromkeys(layer.rotary for layer in configs)
        phases = {rotary: rotary.phases(positions) if rotary else None for rotary in rotaries}
        x = self.embed_tokens.rows(token_ids) * self.config.embedding_scale
        if self.config.learned_positions:
            x += self.embed_positions.rows(positions)
        own_inputs = self._per_layer_inputs(token_ids, x)
        kvs: dict[int, KV] = {}
        for i, (layer, config) in enumerate(zip(self.layers, configs, strict=True)):
            if not layer.is_recurrent:
                q, kv, gate = before(layer, x, phases[config.rotary])
                kvs[i] = kv if config.kv_from is None else kvs[config.kv_from]
                sinks = layer.self_attn.sinks
                extra = [] if sinks is None else [sinks[...].reshape(q.shape[1:3])]
                heads = attend(i, q, *kvs[i], *extra)
            elif recur:
                signals, gate = before(layer, x, None)
                heads = recur(i, signals, layer.linear_attn.conv1d.weight[...])
            else:
                raise ValueError(f"layer {i} is recurrent, so the decoder needs `recur` too")
            x = after(layer, x, heads, gate, own_inputs[i], mix)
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
        # Without this barrier, XLA keeps both terms through all the layers in place of their sum.
        return jnp.unstack(jax.lax.optimization_barrier(both * 0.5**0.5), axis=1)


def abstract_decoder(config: DecoderConfig, dtype: DTypeLike) -> Decoder:
    """A decoder whose weights are only shapes."""
    return jax.eval_shape(lambda: Decoder(config, dtype, nnx.Rngs(0)))


def initial_state(config: DecoderConfig, dtype: DTypeLike) -> nnx.State:
    """A new decoder's variables other than weights, such as the keys of a fork's dropout."""
    return jax.jit(lambda: nnx.state(Decoder(config, dtype, nnx.Rngs(0)), nnx.Not(nnx.Param)))()
