"""A model's forward pass for training: whole sequences, dense attention and no pool."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from cbjax.models.protocol import Module, config_of, forward, logits_of
from cbjax_kernels import dense_attention


def dense_logits(
    model: Module, token_ids: Int[Any, "*batch length"]
) -> Float[Array, "*batch length vocab"]:
    """The float32 logits after each token. It can be jitted and differentiated.

    Pad sequences on the right, with any id: no token sees a later one.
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
        return jax.sharding.auto_axes(_logits, out_sharding=like_ids)(model, ids)


def _logits(model: Module, ids: Array) -> Array:
    layers, length = config_of(model).layers, ids.shape[-1]

    def attend(layer: int, *qkv: Array) -> Array:
        attention = functools.partial(dense_attention, layers[layer].attention)
        sequences = (x.reshape(-1, length, *x.shape[1:]) for x in qkv)
        return jax.vmap(attention)(*sequences)

    positions = jnp.broadcast_to(jnp.arange(length), ids.shape)
    hidden = forward(model, ids.ravel(), positions.ravel(), attend, dtype=None)
    return logits_of(model, hidden).reshape(*ids.shape, -1)
