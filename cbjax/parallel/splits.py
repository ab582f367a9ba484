"""How weights, heads and the pool are split over a mesh.

Attention is split by KV head, a recurrent layer by key head, and the MLP and the experts by their
inner width, so each ends in one all-reduce. Activations between them are whole on every device.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
from jax import P
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.typing import DTypeLike

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.decoder import Decoder
from cbjax.models.protocol import main_dtype, named_weights
from cbjax.parallel.meshes import described_mesh, spec_on
from cbjax_kernels import AttentionSpec, ExpertSpec, ExpertWeights, RecurrenceSpec, Routes

M = TypeVar("M")
Axes = tuple[str, ...]
AnyMesh = Mesh | AbstractMesh


def axes_for(size: int, mesh: AnyMesh, taken: Axes = ()) -> tuple[Axes, int]:
    """The axes that `size` things can be split along, and how many a device then has."""
    axes = []
    for name, devices in mesh.shape.items():
        if devices > 1 and size % devices == 0 and name not in taken:
            axes.append(name)
            size //= devices
    return tuple(axes), size


def pool_spec(mesh: AnyMesh) -> P:
    """Each device has tiles of its own, even if its heads are another's too."""
    return P(None, mesh.axis_names)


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


class HeadSplit(NamedTuple):
    """`local` is a device's part of the attention."""

    mesh: AnyMesh
    kv_axes: Axes
    group_axes: Axes
    local: AttentionSpec

    @classmethod
    def of(cls, config: DecoderConfig, layer: int, mesh: AnyMesh) -> Self:
        """Devices that have the same single KV head divide its queries.

        Not if those have gates, by way of which the split would spread to the fused projection.
        """
        spec = config.attentions[layer]
        kv_axes, kv_heads = axes_for(spec.kv_heads, mesh)
        divides = kv_heads == 1 and not config.attention_gate
        axes, group = axes_for(spec.group, mesh, kv_axes) if divides else ((), spec.group)
        return cls(mesh, kv_axes, axes, dataclasses.replace(spec, kv_heads=kv_heads, group=group))

    def on_each_device(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        """For a function from (pool, q, k, v, sinks, what all have whole) to (pool, heads)."""
        if self.mesh.size == 1:
            return attend
        tiles, by_kv = pool_spec(self.mesh), P(None, self.kv_axes)
        heads = P(None, self.kv_axes, self.group_axes)
        given, made = (tiles, heads, by_kv, by_kv, P(*heads[1:]), P()), (tiles, heads)
        mapped = _mapped(attend, self.mesh, given, made)

        def call(pool: jax.Array, q: jax.Array, *rest: Any) -> Any:
            # Or the queries' split spreads back to the fused projection, which it cuts unevenly.
            return mapped(pool, jax.lax.with_sharding_constraint(q, by_kv), *rest)

        return call


class RecurrenceSplit(NamedTuple):
    mesh: AnyMesh
    axes: Axes
    local: RecurrenceSpec

    @classmethod
    def of(cls, spec: RecurrenceSpec, mesh: AnyMesh) -> Self:
        axes, key_heads = axes_for(spec.key_heads, mesh)
        return cls(mesh, axes, dataclasses.replace(spec, key_heads=key_heads))

    @property
    def states(self) -> P:
        return P(None, None, self.axes)

    def on_each_device(self, recur: Callable[..., Any]) -> Callable[..., Any]:
        """For a function from (rows, signals, filters, states) to (values, states)."""
        heads = P(None, self.axes)
        return _mapped(
            recur, self.mesh, (P(), heads, P(self.axes), self.states), (heads, self.states)
        )


class ExpertSplit(NamedTuple):
    """Dividing the width keeps the devices' loads even, but the kernel needs whole panels.

    So the axes that are left over divide the experts, which narrow ones have many of.
    """

    mesh: AnyMesh
    inner_axes: Axes
    expert_axes: Axes
    local: ExpertSpec

    @classmethod
    def of(cls, spec: ExpertSpec, mesh: AnyMesh) -> Self:
        panel = math.gcd(spec.inner, 128)
        inner_axes, panels = axes_for(spec.inner // panel, mesh)
        expert_axes, _ = axes_for(spec.count, mesh, inner_axes)
        return cls(mesh, inner_axes, expert_axes, dataclasses.replace(spec, inner=panels * panel))

    @property
    def weights(self) -> P:
        """Both projections have the experts on their first axis, and the width on their third."""
        return P(self.expert_axes, None, self.inner_axes)

    def on_each_device(self, mix: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """For a function from (x, routes, weights) to the sum of those weights' results."""

        def own_part(x: jax.Array, routes: Routes, weights: ExpertWeights) -> jax.Array:
            first = (
                jax.lax.axis_index(self.expert_axes) * len(weights.down) if self.expert_axes else 0
            )
            part = mix(x, routes._replace(experts=routes.experts - first), weights)
            return jax.lax.psum(part, self.inner_axes + self.expert_axes)

        return _mapped(own_part, self.mesh, (P(), P(), self.weights), P())


def _mapped(function: Callable[..., Any], mesh: AnyMesh, given: Any, made: Any) -> Any:
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=made, check_vma=False)


def per_device(config: DecoderConfig, devices: int) -> DecoderConfig:
    """The part of a model that one device holds, for planning."""
    mesh = described_mesh(devices)

    def part(layer: LayerConfig) -> LayerConfig:
        spec = layer.attention
        if isinstance(spec, RecurrenceSpec):
            spec = RecurrenceSplit.of(spec, mesh).local
        else:
            spec = dataclasses.replace(spec, kv_heads=axes_for(spec.kv_heads, mesh)[1])
        experts = layer.experts and ExpertSplit.of(layer.experts, mesh).local
        mlp_size = axes_for(layer.mlp_size, mesh)[1]
        return dataclasses.replace(layer, attention=spec, experts=experts, mlp_size=mlp_size)

    return dataclasses.replace(config, layers=tuple(map(part, config.layers)))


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
