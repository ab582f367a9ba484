"""Attention as the textbook has it: the standard that the back ends are held to."""

import jax
import jax.numpy as jnp

from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Sinks


def dense_attention(
    spec: AttentionSpec, q: Heads, k: KeysOrValues, v: KeysOrValues, sinks: Sinks = None
) -> Heads:
    """Causal attention over one sequence, in float32. `q` holds its last `len(q)` tokens."""
    queries, keys, values = (x.astype(jnp.float32) for x in (q, k, v))
    scores = jnp.einsum("qhgd,khd->hgqk", queries, keys, precision="highest") * spec.scale
    if spec.soft_cap is not None:
        scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
    age = jnp.arange(len(k) - len(q), len(k))[:, None] - jnp.arange(len(k))
    visible = (age >= 0) & (age < (spec.window or len(k)))
    scores = jnp.where(visible, scores, -jnp.inf)
    if sinks is not None:
        extra = jnp.broadcast_to(sinks[:, :, None, None], (*scores.shape[:-1], 1))
        scores = jnp.concatenate([scores, extra], axis=-1)
    weights = jax.nn.softmax(scores)[..., : len(k)]
    return jnp.einsum("hgqk,khd->qhgd", weights, values, precision="highest").astype(q.dtype)
