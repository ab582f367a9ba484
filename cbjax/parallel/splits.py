"""What each device holds of a model's weights, and of its logits."""

import dataclasses
import math
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import P
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.decoder import Decoder
from cbjax.models.layers import Axis, Frozen, stays_float32
from cbjax.models.protocol import main_dtype, named_weights, with_weights
from cbjax.parallel.layers import ExpertSplit, HeadSplit, RecurrenceSplit, packed_specs
from cbjax.parallel.meshes import AnyMesh, Axes, axes_for, described_mesh, spec_on
from cbjax_kernels import Packed, Packing, RecurrenceSpec
from cbjax_kernels.packed import packing_of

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
        elif spec.latent is not None:
            spec = HeadSplit.of(config, index, mesh).local
        else:
            spec = dataclasses.replace(spec, kv_heads=axes_for(spec.kv_heads, mesh)[1])
        experts = layer.experts and ExpertSplit.of(layer.experts, mesh).local
        mlp_size = axes_for(layer.mlp_size, mesh)[1]
        return dataclasses.replace(layer, attention=spec, experts=experts, mlp_size=mlp_size)

    draft_layer = config.draft_layer and part(-1, config.draft_layer)
    return dataclasses.replace(config.with_layers(part), draft_layer=draft_layer)


def shapes_on(mesh: Any, model: M, dtype: DTypeLike | None = None) -> M:
    """The model with each weight's shape, dtype and sharding in an engine, in place of its value.

    A weight that declares no axes, as in a user's own module, keeps its sharding if that is over
    these devices, and is repeated otherwise.
    """
    main, shapes = main_dtype(model), []  # type: ignore[arg-type]
    specs = _declared_specs(model, mesh) if isinstance(model, Decoder) else {}
    for name, weight in named_weights(model).items():
        spec = specs[name] if name in specs else spec_on(mesh, getattr(weight, "sharding", None))
        floats = weight.tail if isinstance(weight, Packed) else weight
        own = main if floats is None else floats.dtype
        own = dtype if dtype and own == main and not stays_float32(name) else own
        sharding = NamedSharding(mesh, spec)
        shapes.append(weight_shapes(weight.shape, packing_of(weight), own, sharding))
    return with_weights(model, shapes)


def weight_shapes(
    shape: tuple[int, ...], packing: Packing | None, dtype: DTypeLike, sharding: Any
) -> Any:
    """A weight's shape with its sharding, or those of its parts if it is packed."""
    if packing is None:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    weight = Packed.abstract(shape, packing, dtype)
    if not isinstance(sharding, NamedSharding):
        return jax.tree.map(lambda x: x.update(sharding=sharding), weight)
    specs = packed_specs(weight, sharding.spec, sharding.mesh)
    return jax.tree.map(
        lambda x, spec: x.update(sharding=sharding.update(spec=spec)), weight, specs
    )


def device_bytes(shapes: Any) -> int:
    """What one device holds of a pytree of sharded arrays, or of their shapes."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def undeclared_weights(model: Decoder) -> list[str]:
    """The names of those that `param` did not make, and that so say nothing of how they split."""
    return [_name(path) for path, weight in _params(model) if not hasattr(weight, "split_axes")]


def _declared_specs(model: Decoder, mesh: AnyMesh) -> dict[str, P]:
    specs = {}
    for path, weight in _params(model):
        if hasattr(weight, "split_axes"):
            layer = path[1] if path[0] == "layers" else -1
            if path[0] == "mtp" and model.config.draft_layer:
                layer = model.config.layers.index(model.config.draft_layer)
            sized = zip(weight.split_axes, weight.shape, strict=False)
            specs[_name(path)] = P(*(_mesh_axes(model.config, layer, *x, mesh) for x in sized))
    return specs


def _mesh_axes(
    config: DecoderConfig, layer: int, axis: Axis | None, size: int, mesh: AnyMesh
) -> Axes | None:
    """The axes of the mesh that divide one axis of a weight."""
    match axis:
        case None:
            return None
        case "vocab" | "mlp" | "kv_heads" | "key_heads":
            return axes_for(size, mesh)[0]
        case "heads":
            heads = HeadSplit.of(config, layer, mesh)
            return heads.kv_axes + heads.group_axes
        case "value_heads":
            return RecurrenceSplit.of(config.recurrences[layer], mesh).axes
        case "experts" | "expert_mlp":
            spec = config.layers[layer].experts
            assert spec is not None
            experts = ExpertSplit.of(spec, mesh)
            return experts.expert_axes if axis == "experts" else experts.inner_axes
    raise ValueError(f"{axis!r} is not an axis that a weight can split along")


def _params(model: Decoder) -> list[tuple[tuple[Any, ...], nnx.Variable]]:
    return [
        (path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param | Frozen)
    ]


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
