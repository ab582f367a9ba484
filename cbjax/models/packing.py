"""Which of a decoder's weights can be packed, and the shapes that it has when they are."""

from collections.abc import Mapping

import jax
from flax import nnx

from cbjax.models.decoder import Decoder
from cbjax.models.layers import Frozen, Linear
from cbjax_kernels import Packed, Packing, Weight
from cbjax_kernels.packed import packing_of

# The large projections. Embeddings, the head and routers stay floats, as in published checkpoints.
PROJECTIONS = "qkv_proj", "o_proj", "in_proj", "out_proj", "gate_up_proj", "up_proj", "down_proj"
LATENT_PROJECTIONS = "q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"
# Not `embed_tokens`, which may be the head too.
TABLES = "embed_positions", "embed_tokens_per_layer", "pos_embed"

Packings = Mapping[str, Packing | None]  # By the names of the weights. None is for floats.


def packable(model: Decoder) -> dict[str, Linear]:
    """Returns the linear maps whose weights can be packed, by weight name."""
    return {
        ".".join([*map(str, path), "weight"]): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, Linear) and path[-1] in (*PROJECTIONS, *LATENT_PROJECTIONS)
    }


def multiplied(model: Decoder) -> dict[str, Linear]:
    """Returns the linear maps that are called, by weight name: all but experts and tables."""
    found = {
        ".".join([*map(str, path), "weight"]): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, Linear) and path[-1] not in TABLES
    }
    return {name: linear for name, linear in found.items() if not is_experts(name)}


def is_experts(name: str) -> bool:
    """Returns whether a weight or a module belongs to routed experts."""
    return ".experts." in name


def repacked(model: Decoder, quantization: str, stored: Packings | None = None) -> Decoder:
    """Returns a copy in which each weight that changes its packing is only a shape.

    Args:
        quantization: As in `EngineConfig`.
        stored: The weights' packings in a checkpoint. The default is the model's packings.
    """
    copy = jax.tree.map(lambda x: x, model)
    for name, linear in packable(copy).items():
        current = packing_of(linear.matrix)
        shape = linear.weight.shape
        packing = current if stored is None else stored[name]
        is_fp8 = packing is not None and packing.format == "fp8"
        if quantization == "none":
            packing = None
        elif quantization == "fp8" and not is_fp8:
            packing = Packing("fp8", group=shape[-1], tail=linear.float_tail)
        if packing == current:
            continue
        if packing:
            replace_weight(linear, Packed.abstract(shape, packing, model.dtype))
        else:
            replace_weight(linear, jax.ShapeDtypeStruct(shape, model.dtype))
    return copy


def replace_weight(linear: Linear, weight: Weight | jax.ShapeDtypeStruct) -> None:
    """Sets a linear map's weight. A packed one is no `nnx.Param`, so optimizers skip it."""
    kind = Frozen if isinstance(weight, Packed) else nnx.Param
    linear.weight = kind(weight, split_axes=linear.weight.split_axes)
