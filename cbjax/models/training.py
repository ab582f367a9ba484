"""The training pass: logprobs, hidden states and logits of whole sequences, with gradients."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.config import dtype_name
from cbjax.models.decoder import Decoder
from cbjax.models.dense_pass import DensePass, Scores, keeping_writes
from cbjax.models.forward import Ops, forward, has_layers, logits_of
from cbjax.models.protocol import Module, config_of, main_dtype
from cbjax.models.rollout_batch import RolloutBatch
from cbjax.models.training_inputs import (
    PackedInputs,
    TrainingInputs,
    check_temperature,
    checked_candidates,
)
from cbjax.utils import checks
from cbjax_kernels import Filters, Signals, Sinks, dense_attention, dense_recurrence

T = TypeVar("T")
TokenIds = Int[Any, "*batch length"]
RowArgs = Mapping[str, ArrayLike]
Inputs = TrainingInputs | PackedInputs


def token_logprobs(
    model: Module,
    token_ids: TokenIds | RolloutBatch,
    *,
    segment_ids: TokenIds | None = None,
    temperature: Array | float = 1.0,
    dtype: DTypeLike | None = None,
    routed_experts: ArrayLike | None = None,
    model_args: RowArgs | None = None,
    candidates: ArrayLike | None = None,
    adapters: bool = True,
    return_entropy: bool = False,
) -> Any:
    """Returns the logprob of each token but the first, as float32 `[..., length - 1]`.

    For a `RolloutBatch` the result is `[rows, length]`, in line with the batch's `token_ids`, and 0
    for padding and for a prompt's first token. The batch has its segments, experts, arguments and
    images.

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
        candidates: Ids of shape `[..., k]`, with k for each logprob in the result. The logprobs
            that those ids would have there are returned too, as the last item of a tuple.
        adapters: Without them, the result is the base model's.
        return_entropy: Returns the entropies of the tokens' distributions too, after the logprobs.
    """
    dense = _dense_pass(model, dtype, adapters)
    inputs: Inputs
    if isinstance(token_ids, RolloutBatch):
        _refuse_beside_a_batch(
            segment_ids=segment_ids, routed_experts=routed_experts, model_args=model_args
        )
        inputs = PackedInputs.checked(model, token_ids)
        first_column = 0
    else:
        inputs = TrainingInputs.checked(model, token_ids, segment_ids, routed_experts, model_args)
        first_column = 1
    check_temperature(temperature)
    *batch_shape, length = inputs.token_ids.shape
    shape = *batch_shape, length - first_column
    if candidates is not None:
        candidates = checked_candidates(candidates, shape)

    def run(
        model: Module, inputs: Inputs, candidates: Array | None, temperature: Array
    ) -> list[Array]:
        if candidates is not None:
            by_row = candidates.reshape(math.prod(batch_shape), *candidates.shape[-2:])
            candidates = jnp.pad(by_row, [(0, 0), (first_column, 0), (0, 0)])
        scores = _scores(dense, model, inputs, candidates, temperature, return_entropy)
        return [x[:, first_column:].reshape(shape + x.shape[2:]) for x in scores if x is not None]

    results = _on_its_mesh(run, model, inputs, candidates, temperature)
    return tuple(results) if len(results) > 1 else results[0]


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


def _on_its_mesh(function: Callable[..., T], model: Module, inputs: Inputs, *others: object) -> T:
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


def _refuse_beside_a_batch(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} cannot be given with a RolloutBatch, which carries them")


def _scores(
    dense: DensePass,
    model: Module,
    inputs: Inputs,
    candidates: Array | None,
    temperature: Array,
    with_entropy: bool,
) -> Scores:
    """Scores each token in its column. What does not exist gets NaN, since jit refuses nothing."""
    config = config_of(model)
    batch = inputs.sequences()
    ids = batch.token_ids
    hidden = dense.layer_outputs(model, batch)[-1].reshape(*ids.shape, -1)
    before = inputs.before_each(hidden)
    scores = dense.logprobs(model, before, ids, candidates, temperature, with_entropy)

    def if_in_vocabulary(ids: Array, logprobs: Array) -> Array:
        return jnp.where((ids >= 0) & (ids < config.vocab_size), logprobs, jnp.nan)

    def finished(x: Array) -> Array:
        def like_x(by_token: Array) -> Array:
            return jnp.expand_dims(by_token, range(2, x.ndim))

        if batch.experts is not None:
            (spec,) = config.mixtures
            experts_exist = inputs.before_each((batch.experts < spec.count).all(axis=(2, 3)))
            x = jnp.where(like_x(experts_exist), x, jnp.nan)
        positions = like_x(batch.positions)
        return _within_limit(model, positions, jnp.where(positions > 0, x, 0))

    scores = scores._replace(logprobs=if_in_vocabulary(ids, scores.logprobs))
    if candidates is not None and scores.candidates is not None:
        scores = scores._replace(candidates=if_in_vocabulary(candidates, scores.candidates))
    return jax.tree.map(finished, scores)


def _within_limit(model: Module, positions: Array, x: Array) -> Array:
    """Puts NaN past the model's positions, since under jit a long segment cannot be refused."""
    return jnp.where(positions < config_of(model).max_positions, x, jnp.nan)
