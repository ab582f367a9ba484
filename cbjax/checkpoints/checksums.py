"""Checksums of a decoder's base weights, which show whether they have changed since its load."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from cbjax.models.decoder import Decoder
from cbjax.models.layers import Frozen
from cbjax.models.protocol import named_weights

Checksums = dict[str, list[int]]  # By the weight's name. A packed weight has several arrays.

BASE_WEIGHTS = nnx.All(nnx.Any(nnx.Param, Frozen), nnx.Not(nnx.LoRAParam))
ODD_FACTOR = np.uint32(0x9E3779B1)


def base_checksums(model: Decoder) -> Checksums:
    """Computes them on the weights' devices. A cast that is exact changes none."""
    weights = named_weights(nnx.state(model, BASE_WEIGHTS))
    return {
        name: [int(_checksum(array)) for array in jax.tree.leaves(weight)]
        for name, weight in weights.items()
    }


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """Adds up each number's bits, mixed with its index."""
    bits = array.astype(jnp.float32).view(jnp.uint32)
    for axis in range(array.ndim):
        bits = (bits + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)) * ODD_FACTOR
        bits ^= bits >> 16
    return bits.sum()
