"""Every expert for every token: the standard that the back ends are held to."""

import jax
import jax.numpy as jnp

from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights, Hidden, Routes
from cbjax_kernels.packed import expand, is_packed


def dense_experts(spec: ExpertSpec, x: Hidden, routes: Routes, weights: ExpertWeights) -> Hidden:
    """In float32."""
    gate_up, down, bias = jax.tree.map(lambda w: expand(w, jnp.float32), weights, is_leaf=is_packed)
    both = jnp.einsum("th,epih->ptei", x.astype(jnp.float32), gate_up, precision="highest")
    gate, up = both if bias is None else both + bias.swapaxes(0, 1)[:, None]
    results = jnp.einsum("tei,ehi->teh", spec.join(gate, up), down, precision="highest")
    shares = (jax.nn.one_hot(routes.experts, len(down)) * routes.shares[..., None]).sum(axis=1)
    return (shares[..., None] * results).sum(axis=1).astype(x.dtype)
