"""A model's forward pass over whole sequences, with no pool, in memory linear in their length."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.decoder import Decoder, DecoderLayer, LayerInputs, LayerOutputs, through_layers
from cbjax.models.experts import mix_in_xla
from cbjax.models.layers import Hidden, Linear, stays_float32
from cbjax.models.protocol import Module, config_of, forward, logits_of
from cbjax_kernels import RecurrenceSpec, Signals, blockwise_attention, dense_recurrence
from cbjax_kernels.packed import is_packed

M = TypeVar("M")

LOGITS_AT_ONCE = 2**27


class Sequences(NamedTuple):
    """A batch. A position of 0 starts a segment, and a negative expert is the router's choice."""

    token_ids: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    experts: Int[Array, "batch length expert_layers chosen"] | None = None


@dataclasses.dataclass(frozen=True)
class DensePass:
    """How to run a model: its weights of the `stored` dtype are computed with in `dtype`."""

    stored: DTypeLike
    dtype: DTypeLike
    adapters: bool = True

    def prepared(self, module: M) -> M:
        """A copy of a module as it is computed with. It shares the arrays that need no cast."""
        copy: Any = _cast(module, self.stored, self.dtype)
        for _, node in () if self.adapters else list(nnx.iter_graph(copy)):
            if isinstance(node, Linear) and node.adapters:
                del node.lora
        return copy

    def layer_outputs(self, model: Module, batch: Sequences) -> list[Hidden]:
        """Those of each layer of a decoder. Of a user's module, only the last is known."""
        if has_layers(model):
            return self._through_layers(model, batch)  # type: ignore[arg-type]

        def call(model: Module) -> Hidden:
            layers = config_of(model).layers

            def mix_tokens(index: int, *inputs: Any) -> Array:
                return _mix_tokens(layers[index], batch.positions, *inputs)

            ids, positions = batch.token_ids.ravel(), batch.positions.ravel()
            return forward(model, ids, positions, mix_tokens, dtype=None, recur=mix_tokens)

        return [keeping_writes(call, prepare=self.prepared)(model)]

    def logprobs(
        self,
        model: Module,
        hidden: Float[Array, "batch length hidden"],
        next_ids: Int[Array, "batch length"],
        temperature: Any,
        with_entropy: bool,
    ) -> list[Float[Array, "batch length"]]:
        """Of `next_ids`, and then perhaps the entropies. Few logits exist at once."""
        (batch, length), vocab_size = next_ids.shape, config_of(model).vocab_size
        count = -(-length // max(LOGITS_AT_ONCE // (batch * vocab_size), 1))
        size, dtypes = -(-length // count), jax.tree.map(lambda x: x.dtype, model)

        def in_chunks(x: Array) -> Array:
            padded = jnp.pad(x, [(0, 0), (0, count * size - length), *[(0, 0)] * (x.ndim - 2)])
            return padded.reshape(batch, count, size, *x.shape[2:]).swapaxes(0, 1)

        def score(wide: Module, chunk: tuple[Array, Array], temperature: Array) -> list[Array]:
            hidden, ids = (jax.lax.collapse(x, 0, 2) for x in chunk)
            as_stored = jax.tree.map(lambda x, dtype: x.astype(dtype), wide, dtypes)
            logits = logits_of(self.prepared(as_stored), hidden) / temperature
            logprobs = logits - jax.nn.logsumexp(logits, axis=1, keepdims=True)
            results = [jnp.where(ids[:, None] == jnp.arange(vocab_size), logprobs, 0).sum(axis=1)]
            if with_entropy:
                finite = jnp.where(logprobs == -jnp.inf, 0, logprobs)
                results.append(-(jnp.exp(logprobs) * finite).sum(axis=1))
            return [x.reshape(batch, size) for x in results]

        @jax.jit  # So that only the head's weights are widened.
        def score_all(model: Module, chunks: tuple[Array, Array], temperature: Array) -> Any:
            wide = _cast(model, self.stored, jnp.float32)  # The chunks' gradients add up in it.
            run = jax.checkpoint(score) if count > 1 else score
            return jax.lax.map(lambda chunk: run(wide, chunk, temperature), chunks)

        results = score_all(model, (in_chunks(hidden), in_chunks(next_ids)), temperature)
        return [x.swapaxes(0, 1).reshape(batch, -1)[:, :length] for x in results]

    def _through_layers(self, model: Decoder, batch: Sequences) -> list[Hidden]:
        def run_layer(
            layer: DecoderLayer, own: LayerConfig, positions: Array, x: Hidden, inputs: LayerInputs
        ) -> LayerOutputs:
            return layer(x, inputs, functools.partial(_mix_tokens, own, positions), mix_in_xla)

        def rematerialized(function: Callable[..., Any]) -> Callable[..., Any]:
            # With the jit, layers of one kind are traced once.
            return jax.jit(jax.checkpoint(function, static_argnums=(1,)), static_argnums=1)

        # The cast is inside, so that the gradient keeps no second copy of the weights.
        call = keeping_writes(run_layer, rematerialized, self.prepared)
        config, outputs = model.config, []
        forced = _by_layer(config, batch.experts)

        def run(index: int, layer: DecoderLayer, x: Hidden, inputs: LayerInputs) -> LayerOutputs:
            inputs = inputs._replace(experts=forced.get(index))
            x, kv = call(layer, config.layers[index], batch.positions, x, inputs)
            outputs.append(x)
            return x, kv

        # Rows are cast once they are read, so that their gradients add up in the table's dtype.
        embedded = model.embed(batch.token_ids.ravel(), batch.positions.ravel())
        hidden, own_inputs = _cast((embedded.hidden, embedded.own_inputs), self.stored, self.dtype)
        embedded = embedded._replace(hidden=hidden, own_inputs=own_inputs)
        through_layers(config, model.layers, embedded, run)
        return outputs


def has_layers(model: Module) -> bool:
    """Whether it is a decoder whose layers can be run one by one."""
    return isinstance(model, Decoder) and type(model).__call__ is Decoder.__call__


def keeping_writes(
    function: Callable[..., Any],
    transform: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
    prepare: Callable[[Any], Any] = lambda module: module,
) -> Callable[..., Any]:
    """`transform(function)`, whose writes to its copy of a module reach the module itself.

    The module is the first argument. The transformed function returns (result, writes).
    """

    @transform
    def with_writes(module: Any, *inputs: Any) -> tuple[Any, nnx.State]:
        module = prepare(module)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(module))}
        result = function(module, *inputs)
        after = nnx.to_flat_state(nnx.state(module))
        written = [(path, x) for path, x in after if not _are_same(x, before.get(path))]
        return result, nnx.from_flat_state(written)

    def call(module: Any, *inputs: Any) -> Any:
        result, written = with_writes(module, *inputs)
        if written:
            nnx.update(module, written)
        return result

    return call


def _are_same(variable: nnx.Variable, leaves: list[Any] | None) -> bool:
    return leaves is not None and [*map(id, jax.tree.leaves(variable))] == [*map(id, leaves)]


def _mix_tokens(layer: LayerConfig, positions: Int[Array, "batch length"], *inputs: Any) -> Array:
    """A layer's attention or recurrence, for tokens that lie end to end."""

    def by_sequence(x: Array) -> Array:
        return x.reshape(*positions.shape, *x.shape[1:])

    if isinstance(layer.attention, RecurrenceSpec):
        signals, filters = inputs
        rule = jax.vmap(functools.partial(dense_recurrence, layer.attention), (0, None, 0))
        results = rule(Signals(*map(by_sequence, signals)), filters, positions)
    else:
        q, k, v = map(by_sequence, inputs[:3])
        results = blockwise_attention(layer.attention, q, k, v, positions, *inputs[3:])
    return jax.lax.collapse(results, 0, 2)


def _by_layer(config: DecoderConfig, experts: Array | None) -> dict[int, Array]:
    if experts is None:
        return {}
    each: Sequence[Array] = jnp.unstack(jax.lax.collapse(experts, 0, 2), axis=1)
    return dict(zip(config.expert_layers, each, strict=True))


def _cast(tree: M, old: DTypeLike, new: DTypeLike) -> M:
    def cast(path: Any, x: Array) -> Array:
        is_due = (
            not is_packed(x)
            and x.dtype == old != new
            and not stays_float32(jax.tree_util.keystr(path))
        )
        return x.astype(new) if is_due else x

    return jax.tree.map_with_path(cast, tree, is_leaf=is_packed)
