"""Which of a decoder's weights can be packed, and the shapes that it has when they are."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from cbjax.models.decoder import Decoder
from cbjax.models.layers import Frozen, Linear
from cbjax_kernels import Packed, Packing
from cbjax_kernels.packed import packing_of

# The large projections. Embeddings, the head and routers stay floats, as in published checkpoints.
PROJECTIONS = "qkv_proj", "o_proj", "in_proj", "out_proj", "gate_up_proj", "up_proj", "down_proj"
TABLES = "embed_positions", "embed_tokens_per_layer"  # The tokens' own may be the head too.

Packings = Mapping[str, Packing | None]  # By the names of the weights. None is for floats.


def packable(model: Decoder) -> dict[str, Linear]:
    """The linear maps whose weights can be packed, by the names of those."""
    return {
        ".".join([*map(str, path), "weight"]): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, Linear) and path[-1] in PROJECTIONS
    }


def multiplied(model: Decoder) -> dict[str, Linear]:
    """The linear maps that are called, by their weights' names: all but experts and tables."""
    found = {
        ".".join([*map(str, path), "weight"]): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, Linear) and path[-1] not in TABLES
    }
    return {name: linear for name, linear in found.items() if not is_experts(name)}


def is_experts(name: str) -> bool:
    """Whether a weight or a module is one of routed experts."""
    return ".experts." in name


def repacked(model: Decoder, quantization: str, stored: Packings | None = None) -> Decoder:
    """A copy in which each weight that changes its packing is only shapes.

    Args:
        quantization: As in `EngineConfig`.
        stored: How a checkpoint has the weights. Unset, they are stored as the model has them.
    """
    copy = jax.tree.map(lambda x: x, model)
    for name, linear in packable(copy).items():
        own, shape = packing_of(linear.matrix), linear.weight.shape
        packing = own if stored is None else stored[name]
        if quantization == "none":
            packing = None
        elif quantization == "fp8" and (packing is None or packing.format != "fp8"):
            packing = Packing("fp8", group=shape[-1], tail=linear.float_tail)
        if packing and packing != own:
            replace_weight(linear, Packed.abstract(shape, packing, model.dtype))
        elif packing != own:
            replace_weight(linear, jax.ShapeDtypeStruct(shape, model.dtype))
    return copy


def replace_weight(linear: Linear, weight: Any) -> None:
    """Only a weight of floats is an `nnx.Param`, so that no optimizer takes a packed one."""
    kind = Frozen if isinstance(weight, Packed) else nnx.Param
    linear.weight = kind(weight, split_axes=linear.weight.split_axes)
