"""What each device holds of a model's weights, and of its logits."""

import dataclasses
import math
from typing import Any, TypeVar

import jax
from jax import P
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.decoder import Decoder
from cbjax.models.protocol import main_dtype, named_weights
from cbjax.parallel.layers import ExpertSplit, HeadSplit, RecurrenceSplit
from cbjax.parallel.meshes import AnyMesh, axes_for, described_mesh, spec_on
from cbjax_kernels import RecurrenceSpec

M = TypeVar("M")


def gathered(logits: jax.Array, mesh: AnyMesh) -> jax.Array:
    """Whole on every device, or each of the sampler's many passes would end in a collective."""
    if mesh.size == 1:
        return logits
    # Left to itself, XLA gathers the head's weights, or leaves the logits in column order.
    axes, each = axes_for(logits.shape[1], mesh)
    parts = logits.reshape(len(logits), -1, each).swapaxes(0, 1)
    for spec in P(axes), P():
        parts = jax.lax.with_sharding_constraint(parts, spec)
    return parts.swapaxes(0, 1).reshape(logits.shape)


def per_device(config: DecoderConfig, devices: int) -> DecoderConfig:
    """The part of a model that one device holds, for planning."""
    mesh = described_mesh(devices)

    def part(index: int, layer: LayerConfig) -> LayerConfig:
        spec = layer.attention
        if isinstance(spec, RecurrenceSpec):
            spec = RecurrenceSplit.of(spec, mesh).local
        else:
            spec = dataclasses.replace(spec, kv_heads=axes_for(spec.kv_heads, mesh)[1])
        experts = layer.experts and ExpertSplit.of(layer.experts, mesh).local
        mlp_size = axes_for(layer.mlp_size, mesh)[1]
        return dataclasses.replace(layer, attention=spec, experts=experts, mlp_size=mlp_size)

    return config.with_layers(part)


def shapes_on(mesh: Any, model: M, dtype: DTypeLike | None = None) -> M:
    """The model with each weight's shape, dtype and sharding in an engine, in place of its value.

    The weights of a user's own module stay as they are sharded over these devices, if they are.
    """
    main, shapes = main_dtype(model), []  # type: ignore[arg-type]
    for name, weight in named_weights(model).items():
        if isinstance(model, Decoder):
            spec = _weight_spec(model.config, name, weight.shape, mesh)
        else:
            spec = spec_on(mesh, getattr(weight, "sharding", None))
        own = dtype if dtype and weight.dtype == main else weight.dtype
        shapes.append(jax.ShapeDtypeStruct(weight.shape, own, sharding=NamedSharding(mesh, spec)))
    return jax.tree.unflatten(jax.tree.structure(model), shapes)


def device_bytes(shapes: Any) -> int:
    """What one device holds of a pytree of sharded arrays, or of their shapes."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _weight_spec(config: DecoderConfig, name: str, shape: tuple[int, ...], mesh: AnyMesh) -> P:
    match name.split("."):
        case "layers", index, "self_attn", "o_proj", "weight":
            heads = HeadSplit.of(config, int(index), mesh)
            return P(None, heads.kv_axes + heads.group_axes)
        case "layers", index, "linear_attn", "in_proj" | "conv1d" | "out_proj" as module, _:
            axes = RecurrenceSplit.of(config.recurrences[int(index)], mesh).axes
            return P(None, axes) if module == "out_proj" else P(axes)
        case "layers", index, *_, "experts", _, _:
            experts = config.layers[int(index)].experts
            return ExpertSplit.of(experts, mesh).weights if experts and len(shape) > 2 else P()
        case [*_, "gate_up_proj", _] | [*_, "down_proj", "weight"]:
            return P(None, axes_for(shape[1], mesh)[0])
        case *_, "qkv_proj" | "up_proj" | "embed_tokens" | "embed_tokens_per_layer" | "lm_head", _:
            return P(axes_for(shape[0], mesh)[0])
    return P()
