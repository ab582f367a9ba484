"""A decoder-only transformer that is handed its attention, and so knows nothing of pages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.models.attention import KV, Attention
from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.context import Context, TokenArgs
from cbjax.models.experts import Experts, Forced, Mix, ScaledRouter, SparseMLP, mix_in_xla
from cbjax.models.hooks import Hook, HookFunction, RunHook, hooks_of
from cbjax.models.latent_attention import LatentAttention
from cbjax.models.layers import (
    MLP,
    WHOLE,
    Hidden,
    Linear,
    RMSNorm,
    ScoreHead,
    gated,
    hidden_norm,
    param,
)
from cbjax.models.recurrent import GatedDeltaNet
from cbjax.models.rotary import Phases
from cbjax.models.vision import VisionTower
from cbjax_kernels import Filters, Heads, RecurrenceSpec, Signals, Values

Attend = Callable[..., Heads]  # (layer, q, k, v), and the sinks of a layer that has them.
Recur = Callable[[int, Signals, Filters], Values]


class Embedded(NamedTuple):
    """What the layers start from.

    Attributes:
        phases: An entry for each of the config's `rotaries`.
        per_layer_inputs: An entry for each layer, in a model that has embeddings for each.
    """

    hidden: Hidden
    phases: Sequence[Phases | None]
    per_layer_inputs: Sequence[Array | None]


class LayerInputs(NamedTuple):
    """What a layer reads beside the hidden states.

    Attributes:
        kv: Another layer's K and V, for a layer that reuses them.
        experts: Experts that replace the router's choice.
    """

    context: Context
    phases: Phases | None
    per_layer_input: Array | None = None
    kv: KV | None = None
    experts: Forced = None


LayerOutputs = tuple[Hidden, KV | None]  # The new hidden states, and the layer's own K and V.
RunLayer = Callable[[int, "DecoderLayer", Hidden, LayerInputs], LayerOutputs]


class DecoderLayer(nnx.Module):
    """One layer: attention or a recurrence, then an MLP or experts."""

    def __init__(
        self, config: DecoderConfig, layer: LayerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden = config.hidden_size
        norm = functools.partial(hidden_norm, config, dtype)
        self.config = config
        self.is_recurrent = isinstance(layer.attention, RecurrenceSpec)
        if config.norm_places != "after":
            self.input_layernorm = norm()
        if isinstance(layer.attention, RecurrenceSpec):
            self.linear_attn = GatedDeltaNet(config, layer.attention, dtype, rngs)
        else:
            attention = LatentAttention if config.latent_heads else Attention
            self.self_attn = attention(config, layer, dtype, rngs)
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
            self.post_feedforward_layernorm_1 = norm()
            self.post_feedforward_layernorm_2 = norm()
        if config.norm_places == "around":
            self.pre_feedforward_layernorm = norm()
        if config.norm_places != "before":
            self.post_feedforward_layernorm = norm()

        if config.per_layer_table:
            _, width = config.per_layer_table
            self.per_layer_input_gate = Linear((width, hidden), WHOLE, dtype, rngs)
            self.per_layer_projection = Linear((hidden, width), WHOLE, dtype, rngs)
            self.post_per_layer_input_norm = norm()
        if config.layer_scalar:
            self.layer_scalar = param(jnp.ones(1, dtype), WHOLE)

    def __call__(
        self, x: Hidden, inputs: LayerInputs, attend: Callable[..., Array], mix: Mix
    ) -> LayerOutputs:
        """Runs the layer. `attend` is its `Attend` or its `Recur`, with the number bound."""
        places = self.config.norm_places
        normed = x if places == "after" else self.input_layernorm(x)
        if self.is_recurrent:
            attended = self.linear_attn(normed, attend)
            kv = None
        else:
            attended, kv = self.self_attn(normed, inputs.phases, inputs.kv, attend)

        if places == "before":
            x += attended
            x += self._feed_forward(x, self.post_attention_layernorm(x), mix, inputs.experts)
        else:
            x += self.post_attention_layernorm(attended)
            normed = x if places == "after" else self.pre_feedforward_layernorm(x)
            x += self.post_feedforward_layernorm(self._feed_forward(x, normed, mix, inputs.experts))

        if inputs.per_layer_input is not None:
            gate = self.per_layer_input_gate(x)
            admitted = gated(self.config.activation, gate, inputs.per_layer_input)
            x += self.post_per_layer_input_norm(self.per_layer_projection(admitted))
        if self.config.layer_scalar:
            x *= self.layer_scalar[...]
        return x, kv

    def _feed_forward(self, x: Hidden, normed: Hidden, mix: Mix, forced: Forced) -> Hidden:
        if isinstance(self.mlp, SparseMLP):
            return self.mlp(normed, mix, forced)
        dense = self.mlp(normed)
        if not hasattr(self, "experts"):
            return dense
        sparse = self.experts(self.pre_feedforward_layernorm_2(x), self.router(x, forced), mix)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse)


class DraftLayer(nnx.Module):
    """Qwen3.5's layer for multi-token prediction. It shares the model's embedding and head."""

    def __init__(
        self, config: DecoderConfig, layer: LayerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden = config.hidden_size
        self.pre_fc_norm_embedding = hidden_norm(config, dtype)
        self.pre_fc_norm_hidden = hidden_norm(config, dtype)
        self.fc = Linear((hidden, 2 * hidden), WHOLE, dtype, rngs)
        self.layers = nnx.List([DecoderLayer(config, layer, dtype, rngs)])
        self.norm = hidden_norm(config, dtype)

    def join(self, embedded: Hidden, hidden: Hidden) -> Hidden:
        """Makes the layer's input from the next token's embedding and a normalized hidden state."""
        both = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
        return self.fc(jnp.concatenate(both, axis=1))


class Decoder(nnx.Module):
    """A decoder-only transformer of any family. It starts with random weights.

    `checkpoint` is where loaded weights came from, if anywhere.
    """

    layer_hooks: nnx.List[Hook]  # From `add_hook`.

    def __init__(self, config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        depth = len(config.layers)
        self.config = config
        self.checkpoint: Any = None
        table = config.vocab_size, hidden
        self.embed_tokens = Linear(table, ("vocab",), dtype, rngs)
        self.layers = nnx.List([DecoderLayer(config, x, dtype, rngs) for x in config.layers])
        self.norm = hidden_norm(config, dtype)
        has_lm_head = config.generates and not config.tied_head
        self.lm_head = Linear(table, ("vocab",), dtype, rngs) if has_lm_head else None
        if config.classifier:
            self.score = ScoreHead((config.classifier.labels, hidden), WHOLE, dtype, rngs)
        if config.draft_layer:
            self.mtp = DraftLayer(config, config.draft_layer, dtype, rngs)
        if config.vision:
            self.visual = VisionTower(config.vision, dtype, rngs)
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
        *,
        context: Context | None = None,
        run_layer: RunLayer | None = None,
        run_hook: RunHook | None = None,
    ) -> Hidden:
        """Returns the tokens' hidden states after the last layer.

        Engines and the training pass all run this loop, so a change here reaches them all.

        Args:
            attend: Computes `config.layers[layer].attention`. A layer that reuses another's KV
                calls it with that layer's K and V.
            recur: Takes the place of `attend` in a recurrent layer.
            mix: Runs the experts.
            run_layer: Calls a layer in place of this loop, with ops of its own.
            run_hook: Does the same for a hook.
        """

        def call_layer(
            index: int, layer: DecoderLayer, x: Hidden, inputs: LayerInputs
        ) -> LayerOutputs:
            mix_tokens = recur if layer.is_recurrent else attend
            if mix_tokens is None:
                raise ValueError(f"layer {index} is recurrent, so the decoder needs `recur` too")
            return layer(x, inputs, functools.partial(mix_tokens, index), mix)

        run_layer = run_layer or call_layer
        context = context or Context(positions, TokenArgs())
        config = self.config
        rotaries = config.rotaries
        lenders = {layer.kv_from for layer in config.layers}
        lent_kv: dict[int | None, KV | None] = {}

        x, phases, per_layer_inputs = self.embed(token_ids, positions)
        images = context.images
        if images and config.vision:
            x = images.embedded(x)
            sections = config.vision.rotary_sections
            phases = [images.phases(rotary, sections) if rotary else None for rotary in rotaries]
        for index, (layer, described) in enumerate(zip(self.layers, config.layers, strict=True)):
            inputs = LayerInputs(
                context=context.at_layer(index),
                phases=phases[rotaries.index(described.rotary)],
                per_layer_input=per_layer_inputs[index],
                kv=lent_kv.get(described.kv_from),
            )
            x, kv = run_layer(index, layer, x, inputs)
            if images:
                x = images.after_layer(index, x)
            for hook in hooks_of(self):
                x = run_hook(hook, x, inputs.context) if run_hook else hook(x, inputs.context)
            if index in lenders:
                lent_kv[index] = kv
        return x

    def embed(self, token_ids: Int[Array, "tokens"], positions: Int[Array, "tokens"]) -> Embedded:
        phases = [rotary.phases(positions) if rotary else None for rotary in self.config.rotaries]
        x = self.embed_tokens.rows(token_ids) * self.config.embedding_scale
        if self.config.learned_positions:
            x += self.embed_positions.rows(positions)
        return Embedded(x, phases, self._per_layer_inputs(token_ids, x))

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return self.head(self.norm(hidden))

    def head(self, normalized: Hidden) -> Float[Array, "tokens vocab"]:
        self.config.check_generates()
        logits = (self.lm_head or self.embed_tokens)(normalized, jnp.float32)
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


def add_hook(model: Decoder, hook: HookFunction) -> None:
    """Has `hook(hidden, context)` change the hidden states after each layer of a loaded model.

    The model is changed in place, for the training pass and for engines that are built later.
    `hidden` is `[tokens, hidden]`, with many sequences end to end, so a hook must not mix tokens.
    An engine runs the hook as it was at the engine's start. For weights that change, pass an NNX
    module as the hook.
    """
    if not isinstance(model, Decoder):
        raise TypeError(
            f"add_hook takes what load_model returns, not {type(model).__name__}; "
            "a module of your own can have a `context` parameter"
        )
    if not callable(hook):
        raise TypeError(f"hook must be a function (hidden, context), not {hook!r:.60}")
    model.layer_hooks = nnx.List([*hooks_of(model), Hook(hook)])


def abstract_decoder(config: DecoderConfig, dtype: DTypeLike) -> Decoder:
    """Makes a decoder whose weights are only shapes."""
    return jax.eval_shape(lambda: Decoder(config, dtype, nnx.Rngs(0)))


def initial_state(config: DecoderConfig, dtype: DTypeLike) -> nnx.State:
    """Returns a new decoder's variables other than weights, such as a fork's dropout keys."""
    return jax.jit(lambda: nnx.state(Decoder(config, dtype, nnx.Rngs(0)), nnx.Not(nnx.Param)))()
