"""A model's forward pass over whole sequences, with no pool, in memory linear in their length."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.context import Context, TokenArgs
from cbjax.models.decoder import Decoder, DecoderLayer, LayerInputs, LayerOutputs
from cbjax.models.experts import mix_in_xla
from cbjax.models.forward import Ops, forward, has_layers, logits_of
from cbjax.models.hooks import Hook
from cbjax.models.layers import Hidden, Linear, stays_float32
from cbjax.models.protocol import Module, config_of
from cbjax.models.rollout_images import RolloutImages
from cbjax_kernels import RecurrenceSpec, Signals, blockwise_attention, dense_recurrence
from cbjax_kernels.packed import is_packed

M = TypeVar("M")
Function = Callable[..., Any]
Chunk = tuple[Array, Array, Array | None]  # Hidden states, the next ids and any candidates.

LOGITS_AT_ONCE = 2**27


class Layout(NamedTuple):
    """How sequences lie in rows.

    Attributes:
        positions: A position of 0 starts a segment.
        seen_until: For shared prompts, the column after the last token that attends to each token.
    """

    positions: Int[Array, "batch length"]
    seen_until: Int[Array, "batch length"] | None = None


class Sequences(NamedTuple):
    """A batch of sequences.

    Attributes:
        positions, seen_until: As in `Layout`.
        args: The `model_args`, as `[batch * length, ...]`.
        experts: Those to replay. Where an entry is negative, the router chooses.
    """

    token_ids: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    args: TokenArgs
    experts: Int[Array, "batch length expert_layers chosen"] | None = None
    seen_until: Int[Array, "batch length"] | None = None
    images: RolloutImages | None = None

    @property
    def layout(self) -> Layout:
        return Layout(self.positions, self.seen_until)

    @property
    def context(self) -> Context:
        return Context(self.positions.ravel(), self.args)


class Scores(NamedTuple):
    """What the head gives for each token. What was not asked for is None."""

    logprobs: Float[Array, "batch length"]
    entropies: Float[Array, "batch length"] | None
    candidates: Float[Array, "batch length k"] | None


@dataclasses.dataclass(frozen=True)
class DensePass:
    """How to run a model: its weights of the `stored` dtype are computed with in `dtype`."""

    stored: DTypeLike
    dtype: DTypeLike
    adapters: bool = True

    def prepared(self, module: M) -> M:
        """Returns a copy of a module to compute with. It shares the arrays that need no cast."""
        copy = _cast(module, self.stored, self.dtype)
        if not self.adapters:
            for _, node in list(nnx.iter_graph(copy)):
                if isinstance(node, Linear) and node.adapters:
                    del node.lora
        return copy

    def _for_embedding(self, model: M) -> M:
        """Returns the model, less any unwanted adapters ahead of its layers, which it shares."""
        adapted = {
            name: node
            for name, node in vars(model).items()
            if isinstance(node, Linear) and node.adapters
        }
        if self.adapters or not adapted:
            return model
        uncast = dataclasses.replace(self, dtype=self.stored)
        shallow = object.__new__(type(model))
        vars(shallow).update(vars(model) | uncast.prepared(adapted))
        return shallow

    def layer_outputs(self, model: Module, batch: Sequences) -> list[Hidden]:
        """Returns the hidden states after each layer. A user's module gives only the last."""
        config = config_of(model)
        token_ids = batch.token_ids.ravel()
        context = batch.context
        if batch.images and isinstance(model, Decoder):
            context = context._replace(images=batch.images.encoded(self.prepared(model.visual)))

        def mix_tokens(index: int, *inputs: Any) -> Array:
            return _mix_tokens(config.layers[index], batch.layout, *inputs)

        ops = Ops(attend=mix_tokens, recur=mix_tokens)
        if not has_layers(model):
            whole = keeping_writes(forward, prepare=self.prepared)
            return [whole(model, token_ids, context, ops)]

        # The cast is inside, so that the gradient keeps no second copy of the weights.
        call_layer = keeping_writes(_call_layer, _rematerialized, self.prepared)
        forced = _by_layer(config, batch.experts)
        layer_inputs = []

        def run_layer(
            index: int, layer: DecoderLayer, x: Hidden, inputs: LayerInputs
        ) -> LayerOutputs:
            # Embeddings are cast once they are read, so that their gradients add up as stored.
            x, per_layer_input = _cast((x, inputs.per_layer_input), self.stored, self.dtype)
            inputs = inputs._replace(per_layer_input=per_layer_input, experts=forced.get(index))
            layer_inputs.append(x)
            return call_layer(layer, config.layers[index], batch.layout, x, inputs)

        # As in a layer, the weights are cast and `context.layer` is traced.
        run_hook = keeping_writes(Hook.__call__, jax.checkpoint, self.prepared)
        ops = ops._replace(run_layer=run_layer, run_hook=run_hook)
        last = forward(self._for_embedding(model), token_ids, context, ops)
        return [*layer_inputs[1:], last]  # So each has been through the hooks.

    def logprobs(
        self,
        model: Module,
        hidden: Float[Array, "batch length hidden"],
        next_ids: Int[Array, "batch length"],
        candidates: Int[Array, "batch length k"] | None,
        temperature: Array | float,
        with_entropy: bool,
    ) -> Scores:
        """Scores the tokens that follow the hidden states, a chunk at a time."""
        batch, length = next_ids.shape
        vocab_size = config_of(model).vocab_size
        longest_chunk = max(LOGITS_AT_ONCE // (batch * vocab_size), 1)
        num_chunks = math.ceil(length / longest_chunk)
        chunk_size = math.ceil(length / num_chunks)
        dtypes = jax.tree.map(lambda x: x.dtype, model)

        def in_chunks(x: Array) -> Array:
            padding = [(0, 0)] * x.ndim
            padding[1] = 0, num_chunks * chunk_size - length
            chunks = jnp.pad(x, padding).reshape(batch, num_chunks, chunk_size, *x.shape[2:])
            return chunks.swapaxes(0, 1)

        def joined(chunks: Array) -> Array:
            by_row = chunks.reshape(num_chunks, batch, chunk_size, *chunks.shape[2:]).swapaxes(0, 1)
            return jax.lax.collapse(by_row, 1, 3)[:, :length]

        def score(wide: Module, chunk: Chunk, temperature: Array) -> Scores:
            hidden, ids, candidates = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), chunk)
            as_stored = jax.tree.map(lambda x, dtype: x.astype(dtype), wide, dtypes)
            logits = logits_of(self.prepared(as_stored), hidden) / temperature
            return _scores(logits, ids, candidates, with_entropy)

        @jax.jit  # So that only the head's weights are widened.
        def score_all(model: Module, chunks: Chunk, temperature: Array) -> Scores:
            wide = _cast(model, self.stored, jnp.float32)  # The chunks' gradients add up in it.
            run = jax.checkpoint(score) if num_chunks > 1 else score
            return jax.lax.map(lambda chunk: run(wide, chunk, temperature), chunks)

        chunks = jax.tree.map(in_chunks, (hidden, next_ids, candidates))
        return jax.tree.map(joined, score_all(model, chunks, temperature))


def _scores(
    logits: Float[Array, "tokens vocab"], ids: Array, candidates: Array | None, with_entropy: bool
) -> Scores:
    log_total = jax.nn.logsumexp(logits, axis=1, keepdims=True)

    def logprobs_of(ids: Int[Array, "tokens k"]) -> Float[Array, "tokens k"]:
        return jnp.take_along_axis(logits, ids, axis=1, mode="clip") - log_total

    entropies = None
    if with_entropy:
        logprobs = logits - log_total
        finite = jnp.where(logprobs == -jnp.inf, 0, logprobs)
        entropies = -(jnp.exp(logprobs) * finite).sum(axis=1)
    of_candidates = None if candidates is None else logprobs_of(candidates)
    return Scores(logprobs_of(ids[:, None])[:, 0], entropies, of_candidates)


def keeping_writes(
    function: Function,
    transform: Callable[[Function], Function] = lambda function: function,
    prepare: Callable[[Any], Any] = lambda module: module,
) -> Function:
    """Returns `transform(function)`, whose writes to its copy of a module reach the module itself.

    The module is the first argument. The function that is transformed returns (result, writes).
    """

    @transform
    def with_writes(module: nnx.Module, *inputs: object) -> tuple[object, nnx.State]:
        module = prepare(module)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(module))}
        result = function(module, *inputs)
        after = nnx.to_flat_state(nnx.state(module))
        written = [(path, x) for path, x in after if not _are_same(x, before.get(path))]
        return result, nnx.from_flat_state(written)

    def call(module: nnx.Module, *inputs: object) -> Any:
        result, written = with_writes(module, *inputs)
        if written:
            nnx.update(module, written)
        return result

    return call


def _are_same(variable: nnx.Variable, leaves: list[Array] | None) -> bool:
    if leaves is None:
        return False
    return [id(x) for x in jax.tree.leaves(variable)] == [id(x) for x in leaves]


def _call_layer(
    layer: DecoderLayer, described: LayerConfig, layout: Layout, x: Hidden, inputs: LayerInputs
) -> LayerOutputs:
    return layer(x, inputs, functools.partial(_mix_tokens, described, layout), mix_in_xla)


def _rematerialized(call_layer: Function) -> Function:
    """Has the gradient compute a layer again. With the jit, layers of one kind are traced once."""
    return jax.jit(jax.checkpoint(call_layer, static_argnums=(1,)), static_argnums=1)


def _mix_tokens(layer: LayerConfig, layout: Layout, *inputs: Any) -> Array:
    """Runs a layer's attention or recurrence, for tokens that lie end to end."""
    positions, seen_until = layout

    def by_sequence(x: Array) -> Array:
        return x.reshape(*positions.shape, *x.shape[1:])

    if isinstance(layer.attention, RecurrenceSpec):
        signals, filters = inputs
        rule = jax.vmap(functools.partial(dense_recurrence, layer.attention), (0, None, 0))
        results = rule(Signals(*map(by_sequence, signals)), filters, positions)
    else:
        q, k, v, *sinks = inputs
        q, k, v = map(by_sequence, (q, k, v))
        results = blockwise_attention(
            layer.attention, q, k, v, positions, *sinks, seen_until=seen_until
        )
    return jax.lax.collapse(results, 0, 2)


def _by_layer(config: DecoderConfig, experts: Array | None) -> dict[int, Array]:
    if experts is None:
        return {}
    of_each_layer = jnp.unstack(jax.lax.collapse(experts, 0, 2), axis=1)
    return dict(zip(config.expert_layers, of_each_layer, strict=True))


def _cast(tree: M, old: DTypeLike, new: DTypeLike) -> M:
    """Returns a copy of a pytree in which the floats of the `old` dtype have the `new` one."""

    def cast(path: jax.tree_util.KeyPath, x: Array) -> Array:
        if is_packed(x) or x.dtype != old or old == new:
            return x
        return x if stays_float32(jax.tree_util.keystr(path)) else x.astype(new)

    return jax.tree.map_with_path(cast, tree, is_leaf=is_packed)
