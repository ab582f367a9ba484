"""Weights that stay in a checkpoint's 16 bits, in an engine that computes in float32.

The CPU's kernels widen them in registers, which is exact and halves the bytes that a step reads.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from cbjax.checkpoints.names import Names
from cbjax.checkpoints.tensors import Header
from cbjax.models.decoder import Decoder
from cbjax.models.layers import Linear
from cbjax_kernels import Packed

NARROW = {"bfloat16", "float16"}


def narrowed(shapes: Decoder, headers: Mapping[str, Header]) -> Decoder:
    """A copy of a decoder's shapes, with each matrix in the 16-bit dtype of all its tensors."""
    copy = jax.tree.map(lambda x: x, shapes)
    names = Names.find(copy.config, headers)
    for path, node in nnx.iter_graph(copy):
        if not isinstance(node, Linear) or isinstance(node.matrix, Packed):
            continue
        sources = names.sources(".".join([*map(str, path), "weight"]), node.matrix.shape)
        stored = [headers.get(source.name) for source in sources]
        dtypes = {header.dtype if header and not header.packing else None for header in stored}
        if len(dtypes) == 1 and dtypes <= NARROW:
            node.weight.set_value(node.weight.get_value().update(dtype=jnp.dtype(dtypes.pop())))
    return copy


def is_narrow(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return leaf.dtype.name in NARROW


def widened(model: Decoder) -> Decoder:
    """A copy of a narrowed decoder, or of its shapes, in float32."""

    def widen(leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.Array | jax.ShapeDtypeStruct:
        if not is_narrow(leaf):
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(dtype=jnp.float32)
        return leaf.astype(jnp.float32)

    return jax.tree.map(widen, model)
