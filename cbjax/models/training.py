"""A model's forward pass for training: whole sequences, dense attention and no pool."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from cbjax.models.protocol import Module, config_of, forward, logits_of
from cbjax_kernels import Filters, Signals, Sinks, dense_attention, dense_recurrence


def dense_logits(
    model: Module, token_ids: Int[Any, "*batch length"]
) -> Float[Array, "*batch length vocab"]:
    """The float32 logits after each token. It can be jitted and differentiated.

    Pad sequences on the right, with any id: no token sees a later one. State that the module
    writes, as dropout and `sow` do, is written to `model`.
    """
    ids, config = jnp.asarray(token_ids), config_of(model)
    if not ids.ndim or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"token_ids must be integers of shape [..., length], not {jax.typeof(ids)}"
        )
    if (length := ids.shape[-1]) > config.max_positions:
        raise ValueError(f"{length} tokens exceed the model's {config.max_positions} positions")

    mesh = jax.typeof(jax.tree.leaves(model)[0]).sharding.mesh
    if not mesh.explicit_axes:
        return _logits(model, ids)
    # `jax.make_mesh` gives explicit axes, under which each product has to name its sharding.
    like_ids = jax.P(*jax.typeof(ids).sharding.spec)
    with jax.sharding.use_abstract_mesh(mesh):
        function = jax.sharding.auto_axes(_logits_and_writes, out_sharding=(like_ids, jax.P()))
        logits, written = function(model, ids)
    nnx.update(model, written)
    return logits


def _logits_and_writes(model: Module, ids: Array) -> tuple[Array, nnx.State]:
    """For a transform that passes in a copy of the model."""
    before = {path: variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(model))}
    logits = _logits(model, ids)
    after = nnx.to_flat_state(nnx.state(model))
    written = [(path, x) for path, x in after if x.get_value() is not before.get(path)]
    return logits, nnx.from_flat_state(written)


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
