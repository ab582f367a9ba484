"""How each kind of layer is split over a mesh, and runs on each device's part.

Attention is split by KV head, a recurrent layer by key head, and experts by their inner width, so
each ends in one all-reduce. Activations between them are whole on every device.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
from jax import P
from jax.typing import DTypeLike

from cbjax.models.config import DecoderConfig
from cbjax.parallel.meshes import AnyMesh, Axes, axes_for
from cbjax_kernels import (
    Attended,
    AttentionSpec,
    ExpertLora,
    ExpertSpec,
    ExpertWeights,
    LowRank,
    MatmulBackend,
    MatmulSpec,
    Packed,
    RecurrenceSpec,
    Routes,
    matmul,
)


def pool_spec(mesh: AnyMesh) -> P:
    """Each device has tiles of its own, even if its heads are another's too."""
    return P(None, mesh.axis_names)


class HeadSplit(NamedTuple):
    """How a layer's attention is split over a mesh. `local` is one device's part."""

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
        """Maps a function from (pool, q, k, v, sinks, what all have whole) to `Attended`."""
        if self.mesh.size == 1:
            return attend
        tiles = pool_spec(self.mesh)
        by_kv = P(None, self.kv_axes)
        heads = P(None, self.kv_axes, self.group_axes)
        given = tiles, heads, by_kv, by_kv, P(*heads[1:]), P()
        made = Attended(heads=heads, pool=tiles, counters=P())  # type: ignore[arg-type]
        mapped = _mapped(attend, self.mesh, given, made)

        def call(pool: jax.Array, q: jax.Array, *rest: Any) -> Any:
            # Unconstrained, the queries' split would spread to the fused projection, unevenly.
            return mapped(pool, jax.lax.with_sharding_constraint(q, by_kv), *rest)

        return call


class RecurrenceSplit(NamedTuple):
    """How a recurrent layer is split over a mesh: each device has some of its key heads."""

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
        """For a function from (rows, signals, filters, states, layer) to (values, states)."""
        heads = P(None, self.axes)
        given, made = (P(), heads, P(self.axes), self.states, P()), (heads, self.states)
        return _mapped(recur, self.mesh, given, made)


class ExpertSplit(NamedTuple):
    """How experts are split over a mesh.

    Dividing the width keeps the devices' loads even, but the kernel needs whole panels.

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
        """For a function from (x, routes, weights, any `ExpertLora`) to the sum of its results."""

        def own_part(
            x: jax.Array, routes: Routes, weights: ExpertWeights, *lora: ExpertLora
        ) -> jax.Array:
            nth = jax.lax.axis_index(self.expert_axes) if self.expert_axes else 0
            own = routes._replace(experts=routes.experts - nth * weights.held)
            part = mix(x, own, weights, *lora)
            return jax.lax.psum(part, self.inner_axes + self.expert_axes)

        def call(
            x: jax.Array, routes: Routes, weights: ExpertWeights, *lora: ExpertLora
        ) -> jax.Array:
            own, specs = zip(*(_to_split(w, self.weights, self.mesh) for w in weights), strict=True)
            given = P(), P(), ExpertWeights(*specs), *map(self._lora_specs, lora)
            return _mapped(own_part, self.mesh, given, P())(x, routes, ExpertWeights(*own), *lora)

        return call

    def _lora_specs(self, lora: ExpertLora) -> ExpertLora:
        """The half of an adapter that spans the inner width is split as the weight is."""
        by_expert = P(self.expert_axes)
        gate_up = LowRank._make([by_expert, self.weights, P()])
        down = LowRank._make([self.weights, by_expert, P()])
        return ExpertLora([gate_up] * len(lora.gate_up), [down] * len(lora.down))


@dataclasses.dataclass(frozen=True)
class MatmulSplit:
    """The product with a weight, of which each device takes its own part to the back end.

    XLA partitions a product of floats by itself, but not a kernel. `spec` is the weight's.
    """

    mesh: AnyMesh
    spec: P
    backend: MatmulBackend

    def __call__(self, x: jax.Array, weight: Any, dtype: DTypeLike) -> jax.Array:
        *outputs, inputs = _for_each_axis(self.spec, weight)

        def own_part(x: jax.Array, weight: Packed) -> jax.Array:
            part = matmul(x, weight, dtype, self.backend)
            return jax.lax.psum(part, inputs) if inputs else part

        weight, specs = _to_split(weight, self.spec, self.mesh)
        return _mapped(own_part, self.mesh, (P(None, inputs), specs), P(None, *outputs))(x, weight)


def own_matrix(weight: Packed) -> MatmulSpec:
    """What a device's back end gets of a weight whose shapes have shardings."""
    *outputs, columns = weight.values.sharding.shard_shape(weight.values.shape)
    packing = weight.packing
    inputs = columns * packing.per_byte
    own = packing._replace(group=math.gcd(packing.group, inputs), tail=0)
    return MatmulSpec(math.prod(outputs), inputs, own)


def packed_specs(weight: Packed, spec: P, mesh: AnyMesh) -> Packed:
    """How each part is split. If devices share a group of inputs, all have every scale of a row."""
    *outputs, _ = _for_each_axis(spec, weight)
    is_even = _own_inputs(weight, spec, mesh) % weight.packing.group == 0
    return Packed(spec, spec if is_even else P(*outputs), None if weight.tail is None else spec)


def _to_split(weight: Any, spec: P, mesh: AnyMesh) -> tuple[Any, Any]:
    """A weight whose every shard has its own scales, and its specs."""
    if not isinstance(weight, Packed):
        return weight, spec
    if weight.scales.shape[-1] > 1:  # A row's only scale serves each of its shards as it is.
        weight = weight.regrouped(math.gcd(weight.packing.group, _own_inputs(weight, spec, mesh)))
    return weight, packed_specs(weight, spec, mesh)


def _own_inputs(weight: Packed, spec: P, mesh: AnyMesh) -> int:
    return jax.NamedSharding(mesh, spec).shard_shape(weight.shape)[-1]


def _for_each_axis(spec: P, weight: Packed) -> list[Any]:
    return [*spec, *[None] * (len(weight.shape) - len(spec))]


def _mapped(function: Callable[..., Any], mesh: AnyMesh, given: Any, made: Any) -> Any:
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=made, check_vma=False)
