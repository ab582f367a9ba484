"""The training pass: logprobs, hidden states and logits of whole sequences, with gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.config import dtype_name
from cbjax.models.decoder import Decoder
from cbjax.models.dense_pass import DensePass, Sequences, has_layers, keeping_writes
from cbjax.models.protocol import Module, config_of, forward, logits_of, main_dtype
from cbjax.utils import checks
from cbjax_kernels import Filters, Signals, Sinks, dense_attention, dense_recurrence

TokenIds = Int[Any, "*batch length"]


def token_logprobs(
    model: Module,
    token_ids: TokenIds,
    *,
    segment_ids: TokenIds | None = None,
    temperature: Any = 1.0,
    dtype: DTypeLike | None = None,
    routed_experts: Any = None,
    adapters: bool = True,
    return_entropy: bool = False,
) -> Any:
    """The float32 logprob of each token but the first, given those before it: `[..., length - 1]`.

    It can be jitted and differentiated, and its memory grows only with the number of tokens. Pad
    sequences on the right, with any id. One outside the vocabulary, such as -100, gets NaN, so mask
    a loss with `where`.

    Args:
        segment_ids: For packed sequences. A new one starts wherever this changes, and its first
            token gets a logprob of 0.
        temperature: Divides the logits.
        dtype: The one to compute in, if not that of the weights.
        routed_experts: `[..., length - 1, expert layers, top_k]`, as completions have them. They
            replace the routers' choices, except where they are -1.
        adapters: Without them, the result is the base model's.
        return_entropy: Returns the entropies of the tokens' distributions too, as a pair.
    """
    ids, dense = _checked_ids(token_ids), _dense_pass(model, dtype, adapters)
    if jnp.ndim(temperature):
        raise ValueError(f"temperature must be one number, not of shape {jnp.shape(temperature)}")
    if not isinstance(temperature, jax.core.Tracer):
        checks.real("finite and above 0", lambda x: 0 < x < math.inf)("temperature", temperature)
    segments = _checked_segments(model, ids, segment_ids)
    experts = None if routed_experts is None else _checked_experts(model, ids, routed_experts)

    def run(model: Module, ids: Array, segments: Any, experts: Any, temperature: Any) -> Any:
        batch = _sequences(ids, segments, experts)
        hidden = dense.layer_outputs(model, batch)[-1].reshape(*batch.token_ids.shape, -1)
        next_ids = jnp.roll(batch.token_ids, -1, axis=1)
        results = dense.logprobs(model, hidden, next_ids, temperature, return_entropy)
        results[0] = jnp.where(_can_be_scored(model, batch, next_ids), results[0], jnp.nan)
        positions = batch.positions[:, 1:]
        results = [jnp.where(positions > 0, x[:, :-1], 0) for x in results]
        results = [_within_limit(model, positions, x) for x in results]
        return [x.reshape(*ids.shape[:-1], ids.shape[-1] - 1) for x in results]

    results = _on_its_mesh(run, model, ids, segments, experts, temperature)
    return tuple(results) if return_entropy else results[0]


def dense_hidden(
    model: Module,
    token_ids: TokenIds,
    *,
    layers: Sequence[int] | None = None,
    segment_ids: TokenIds | None = None,
    dtype: DTypeLike | None = None,
    adapters: bool = True,
) -> Any:
    """The final hidden states, `[..., length, hidden]`, after a decoder's last norm.

    With `layers`, it is a list of those layers' outputs. The other arguments are those of
    `token_logprobs`.
    """
    ids, dense = _checked_ids(token_ids), _dense_pass(model, dtype, adapters)
    segments, depth = _checked_segments(model, ids, segment_ids), len(config_of(model).layers)
    if layers is not None:
        if not has_layers(model):
            raise ValueError("layers needs a loaded model; a module of your own can sow its states")
        layers = checks.several(checks.integer(-depth, depth - 1))("layers", layers)

    def run(model: Module, ids: Array, segments: Any) -> list[Array]:
        batch = _sequences(ids, segments, None)
        outputs = dense.layer_outputs(model, batch)
        if layers is not None:
            outputs = [outputs[index] for index in layers]
        elif isinstance(model, Decoder):
            outputs = [dense.prepared(model.norm)(outputs[-1])]
        outputs = [_within_limit(model, batch.positions.reshape(-1, 1), x) for x in outputs]
        return [x.reshape(*ids.shape, -1) for x in outputs]

    results = _on_its_mesh(run, model, ids, segments)
    return results[0] if layers is None else results


def dense_logits(model: Module, token_ids: TokenIds) -> Float[Array, "*batch length vocab"]:
    """The float32 logits after each token. It can be jitted and differentiated.

    It keeps every logit and every score of attention, so for a loss use `token_logprobs`.

    Pad sequences on the right, with any id: no token sees a later one. State that the module
    writes, as dropout and `sow` do, is written to `model`.
    """
    ids = _checked_ids(token_ids)
    _checked_segments(model, ids, None)
    return _on_its_mesh(_logits, model, ids)


def _logits(model: Module, ids: Array) -> Array:
    config, length = config_of(model), ids.shape[-1]

    def each_sequence(function: Callable[..., Array], *inputs: Any) -> Array:
        sequences = jax.tree.map(lambda x: x.reshape(-1, length, *x.shape[1:]), inputs)
        return jax.lax.collapse(jax.vmap(function)(*sequences), 0, 2)

    def attend(layer: int, q: Array, k: Array, v: Array, sinks: Sinks) -> Array:
        attention = functools.partial(dense_attention, config.attentions[layer], sinks=sinks)
        return each_sequence(attention, q, k, v)

    def recur(layer: int, signals: Signals, filters: Filters) -> Array:
        rule = functools.partial(dense_recurrence, config.recurrences[layer], filters=filters)
        return each_sequence(rule, signals)

    positions = jnp.broadcast_to(jnp.arange(length), ids.shape)
    hidden = forward(model, ids.ravel(), positions.ravel(), attend, dtype=None, recur=recur)
    return logits_of(model, hidden).reshape(*ids.shape, -1)


def _on_its_mesh(function: Callable[..., Any], model: Module, ids: Array, *inputs: Any) -> Any:
    """Calls `function(model, ids, *inputs)`, whose results are sharded like the batch of `ids`."""
    mesh = jax.typeof(jax.tree.leaves(model)[0]).sharding.mesh
    if not mesh.explicit_axes:
        return function(model, ids, *inputs)
    # `jax.make_mesh` gives explicit axes, under which each product has to name its sharding.
    like_ids = jax.P(*jax.typeof(ids).sharding.spec[: ids.ndim - 1])
    automatic = functools.partial(jax.sharding.auto_axes, out_sharding=(like_ids, jax.P()))
    with jax.sharding.use_abstract_mesh(mesh):
        return keeping_writes(function, automatic)(model, ids, *inputs)


def _dense_pass(model: Module, dtype: DTypeLike | None, adapters: bool) -> DensePass:
    config_of(model)  # It refuses what is no model.
    stored = main_dtype(model)
    dtype = stored if dtype is None else jnp.dtype(dtype_name("dtype", dtype))
    return DensePass(stored, dtype, checks.flag("adapters", adapters))


def _sequences(ids: Array, segments: Array | None, experts: Array | None) -> Sequences:
    rows = ids.reshape(-1, ids.shape[-1])
    if segments is None:
        positions = jnp.broadcast_to(jnp.arange(rows.shape[1]), rows.shape)
    else:
        positions = _positions(segments.reshape(rows.shape))
    if experts is not None:
        experts = experts.reshape(len(rows), *experts.shape[-3:])
        lacking = rows.shape[1] - experts.shape[1]
        experts = jnp.pad(experts, [(0, 0), (0, lacking), (0, 0), (0, 0)], constant_values=-1)
    return Sequences(rows, positions, experts)


def _positions(segments: Array) -> Array:
    index = jnp.arange(segments.shape[-1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=-1), index, 0)
    return index - jax.lax.cummax(starts, axis=segments.ndim - 1)


def _can_be_scored(model: Module, batch: Sequences, next_ids: Array) -> Array:
    """Says where the next id, and any replayed experts, exist. Under jit nothing can be refused."""
    config = config_of(model)
    exists = (next_ids >= 0) & (next_ids < config.vocab_size)
    if batch.experts is None:
        return exists
    (spec,) = config.mixtures
    return exists & (batch.experts < spec.count).all(axis=(2, 3))


def _within_limit(model: Module, positions: Array, x: Array) -> Array:
    """Under jit, a segment that is too long cannot be refused, so it gets NaN."""
    return jnp.where(positions < config_of(model).max_positions, x, jnp.nan)


def _checked_ids(token_ids: Any) -> Array:
    ids = jnp.asarray(token_ids)
    if not ids.ndim or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"token_ids must be integers of shape [..., length], not {jax.typeof(ids)}"
        )
    return ids


def _checked_segments(model: Module, ids: Array, segment_ids: Any) -> Array | None:
    """Holds each sequence to the model's positions, as far as its length is known."""
    length, limit = ids.shape[-1], config_of(model).max_positions
    segments = None if segment_ids is None else jnp.asarray(segment_ids)
    if segments is not None:
        if segments.shape != ids.shape or jnp.issubdtype(segments.dtype, jnp.inexact):
            raise ValueError(
                f"segment_ids must be integers of shape {ids.shape}, not {jax.typeof(segments)}"
            )
        if length > limit:
            longest = _positions(segments).max() + 1
            length = 0 if isinstance(longest, jax.core.Tracer) else int(longest)
    if length > limit:
        raise ValueError(f"{length} tokens exceed the model's {limit} positions")
    return segments


def _checked_experts(model: Module, ids: Array, routed_experts: Any) -> Array:
    config, experts = config_of(model), jnp.asarray(routed_experts)
    if not (config.mixtures and has_layers(model)):
        raise ValueError("routed_experts needs a loaded model that has experts")
    (spec,), (*batch, length) = config.mixtures, ids.shape
    shapes = [(*batch, n, len(config.expert_layers), spec.chosen) for n in (length - 1, length)]
    if experts.shape not in shapes or not jnp.issubdtype(experts.dtype, jnp.integer):
        raise ValueError(
            f"routed_experts must be integers of shape {shapes[0]}, not {jax.typeof(experts)}"
        )
    if isinstance(routed_experts, np.ndarray) and routed_experts.max(initial=0) >= spec.count:
        raise ValueError(f"routed_experts has {routed_experts.max()}, of {spec.count} experts")
    return experts.astype(jnp.int32)
