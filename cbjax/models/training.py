"""The training pass: logprobs, hidden states and logits of whole sequences, with gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.config import dtype_name
from cbjax.models.decoder import Decoder
from cbjax.models.dense_pass import DensePass, Sequences, keeping_writes
from cbjax.models.forward import Ops, forward, has_layers, logits_of
from cbjax.models.protocol import Module, config_of, main_dtype
from cbjax.models.training_inputs import TrainingInputs, check_temperature
from cbjax.utils import checks
from cbjax_kernels import Filters, Signals, Sinks, dense_attention, dense_recurrence

T = TypeVar("T")
TokenIds = Int[Any, "*batch length"]
RowArgs = Mapping[str, ArrayLike]


def token_logprobs(
    model: Module,
    token_ids: TokenIds,
    *,
    segment_ids: TokenIds | None = None,
    temperature: Array | float = 1.0,
    dtype: DTypeLike | None = None,
    routed_experts: ArrayLike | None = None,
    model_args: RowArgs | None = None,
    adapters: bool = True,
    return_entropy: bool = False,
) -> Any:
    """Returns the logprob of each token but the first, as float32 `[..., length - 1]`.

    It can be jitted and differentiated, and its memory grows only with the number of tokens. Pad
    sequences on the right, with any id. An id outside the vocabulary, such as -100, gets NaN, so
    mask a loss with `where`.

    Args:
        segment_ids: For packed sequences. A new one starts wherever this changes, and its first
            token gets a logprob of 0.
        temperature: Divides the logits.
        dtype: The dtype to compute in, if not that of the weights.
        routed_experts: `[..., length - 1, expert layers, top_k]`, as completions have them. They
            replace the routers' choices, except where they are -1.
        model_args: For the layers and hooks, by name. Each array has a value for every row.
        adapters: Without them, the result is the base model's.
        return_entropy: Returns the entropies of the tokens' distributions too, as a pair.
    """
    dense = _dense_pass(model, dtype, adapters)
    inputs = TrainingInputs.checked(model, token_ids, segment_ids, routed_experts, model_args)
    check_temperature(temperature)
    *batch_shape, length = inputs.token_ids.shape

    def run(model: Module, inputs: TrainingInputs, temperature: Array) -> list[Array]:
        batch = inputs.sequences()
        hidden = dense.layer_outputs(model, batch)[-1].reshape(*batch.token_ids.shape, -1)
        next_ids = jnp.roll(batch.token_ids, -1, axis=1)
        results = dense.logprobs(model, hidden, next_ids, temperature, return_entropy)
        results[0] = jnp.where(_can_be_scored(model, batch, next_ids), results[0], jnp.nan)
        positions = batch.positions[:, 1:]
        results = [jnp.where(positions > 0, x[:, :-1], 0) for x in results]
        results = [_within_limit(model, positions, x) for x in results]
        return [x.reshape(*batch_shape, length - 1) for x in results]

    results = _on_its_mesh(run, model, inputs, temperature)
    return tuple(results) if return_entropy else results[0]


def dense_hidden(
    model: Module,
    token_ids: TokenIds,
    *,
    layers: Sequence[int] | None = None,
    segment_ids: TokenIds | None = None,
    dtype: DTypeLike | None = None,
    model_args: RowArgs | None = None,
    adapters: bool = True,
) -> Any:
    """Returns the final hidden states, `[..., length, hidden]`, after a decoder's last norm.

    With `layers`, it returns a list of those layers' outputs. The other arguments are those of
    `token_logprobs`.
    """
    dense = _dense_pass(model, dtype, adapters)
    inputs = TrainingInputs.checked(model, token_ids, segment_ids, model_args=model_args)
    if layers is not None:
        if not has_layers(model):
            raise ValueError("layers needs a loaded model; a module of your own can sow its states")
        depth = len(config_of(model).layers)
        layers = checks.several(checks.integer(-depth, depth - 1))("layers", layers)

    def run(model: Module, inputs: TrainingInputs) -> list[Array]:
        batch = inputs.sequences()
        outputs = dense.layer_outputs(model, batch)
        if layers is not None:
            outputs = [outputs[index] for index in layers]
        elif isinstance(model, Decoder):
            outputs = [dense.prepared(model.norm)(outputs[-1])]
        outputs = [_within_limit(model, batch.positions.reshape(-1, 1), x) for x in outputs]
        return [x.reshape(*inputs.token_ids.shape, -1) for x in outputs]

    results = _on_its_mesh(run, model, inputs)
    return results[0] if layers is None else results


def dense_logits(
    model: Module, token_ids: TokenIds, *, model_args: RowArgs | None = None
) -> Float[Array, "*batch length vocab"]:
    """Returns the float32 logits after each token. It can be jitted and differentiated.

    It keeps every logit and every score of attention, so for a loss use `token_logprobs`.

    Pad sequences on the right, with any id: no token sees a later one. State that the module
    writes, as dropout and `sow` do, is written to `model`.
    """
    inputs = TrainingInputs.checked(model, token_ids, model_args=model_args)
    return _on_its_mesh(_logits, model, inputs)


def _logits(model: Module, inputs: TrainingInputs) -> Array:
    config = config_of(model)
    shape = inputs.token_ids.shape

    def each_sequence(function: Callable[..., Array], *arrays: object) -> Array:
        sequences = jax.tree.map(lambda x: x.reshape(-1, shape[-1], *x.shape[1:]), arrays)
        return jax.lax.collapse(jax.vmap(function)(*sequences), 0, 2)

    def attend(layer: int, q: Array, k: Array, v: Array, sinks: Sinks) -> Array:
        attention = functools.partial(dense_attention, config.attentions[layer], sinks=sinks)
        return each_sequence(attention, q, k, v)

    def recur(layer: int, signals: Signals, filters: Filters) -> Array:
        rule = functools.partial(dense_recurrence, config.recurrences[layer], filters=filters)
        return each_sequence(rule, signals)

    batch = inputs.sequences()
    hidden = forward(model, batch.token_ids.ravel(), batch.context, Ops(attend, recur))
    return logits_of(model, hidden).reshape(*shape, -1)


def _on_its_mesh(
    function: Callable[..., T], model: Module, inputs: TrainingInputs, *others: object
) -> T:
    """Calls `function(model, inputs, *others)`, whose results are sharded like the batch."""
    mesh = jax.typeof(jax.tree.leaves(model)[0]).sharding.mesh
    if not mesh.explicit_axes:
        return function(model, inputs, *others)
    # `jax.make_mesh` gives explicit axes, under which each product has to name its sharding.
    ids = inputs.token_ids
    like_ids = jax.P(*jax.typeof(ids).sharding.spec[: ids.ndim - 1])
    automatic = functools.partial(jax.sharding.auto_axes, out_sharding=(like_ids, jax.P()))
    with jax.sharding.use_abstract_mesh(mesh):
        return keeping_writes(function, automatic)(model, inputs, *others)


def _dense_pass(model: Module, dtype: DTypeLike | None, adapters: bool) -> DensePass:
    config_of(model)  # It refuses what is no model.
    stored = main_dtype(model)
    dtype = stored if dtype is None else jnp.dtype(dtype_name("dtype", dtype))
    return DensePass(stored, dtype, checks.flag("adapters", adapters))


def _can_be_scored(model: Module, batch: Sequences, next_ids: Array) -> Array:
    """Says where the next id, and any replayed experts, exist. Under jit nothing can be refused."""
    config = config_of(model)
    exists = (next_ids >= 0) & (next_ids < config.vocab_size)
    if batch.experts is None:
        return exists
    (spec,) = config.mixtures
    return exists & (batch.experts < spec.count).all(axis=(2, 3))


def _within_limit(model: Module, positions: Array, x: Array) -> Array:
    """Puts NaN past the model's positions, since under jit a long segment cannot be refused."""
    return jnp.where(positions < config_of(model).max_positions, x, jnp.nan)
