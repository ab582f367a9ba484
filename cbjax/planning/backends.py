"""Chooses between cbjax's kernels for a device and XLA, for each kind of layer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax

from cbjax.config import FP8, EngineConfig
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder
from cbjax.models.packing import is_experts, multiplied, packable
from cbjax.parallel.layers import own_matrix
from cbjax.parallel.meshes import AnyMesh
from cbjax.parallel.splits import shapes_on
from cbjax.planning.choices import Choices
from cbjax.planning.plan import AttentionKernels, KernelPart, Kernels
from cbjax.scheduling.kv_layout import KVLayout
from cbjax_kernels import (
    AttentionBackend,
    CombinedAttention,
    ExpertBackend,
    FloatSpec,
    MatmulBackend,
    MatmulSpec,
    Packed,
    RecurrenceBackend,
    attention_backend,
    expert_backend,
    llvm_obstacle,
    matmul_backend,
    mosaic_obstacle,
    recurrence_backend,
    rowwise_backend,
)
from cbjax_kernels.experts.spec import UNPACKED, ExpertPacking
from cbjax_kernels.packed import is_packed
from cbjax_kernels.reductions.xla import XlaRowwise

# For each part of a plan, how it failed the self-check, if it did.
Faults = Mapping[KernelPart, str]
TITLES = {"mosaic": "Mosaic GPU", "llvm": "LLVM"}


class PackedWeights(NamedTuple):
    """The distinct kinds of weights that a model has, as one device holds them.

    Attributes:
        matrices: The packed weights outside the experts.
        experts: The packings of (`gate_up_proj`, `down_proj`) in the expert layers.
        floats: The unpacked weights outside the experts.
        expert_rank: The highest total rank of the adapters on a projection of the experts.
    """

    matrices: tuple[MatmulSpec, ...] = ()
    experts: tuple[ExpertPacking, ...] = (UNPACKED,)
    floats: tuple[FloatSpec, ...] = ()
    expert_rank: int = 0

    @classmethod
    def of(cls, model: object, mesh: AnyMesh) -> Self:
        if not isinstance(model, Decoder):
            return cls()
        linears = packable(shapes_on(mesh, model))
        weights = {name: linear.matrix for name, linear in linears.items()}
        specs = {name: own_matrix(weight) for name, weight in weights.items() if is_packed(weight)}
        packings = {name: spec.packing for name, spec in specs.items()}
        experts = []
        for name in weights:
            if is_experts(name) and "gate_up_proj" in name:
                down_name = name.replace("gate_up_proj", "down_proj")
                experts.append((packings.get(name), packings.get(down_name)))
        matrices = (spec for name, spec in specs.items() if not is_experts(name))
        floats = (
            FloatSpec(linear.matrix.shape[-1], linear.matrix.dtype.name)
            for linear in multiplied(model).values()
            if not isinstance(linear.matrix, Packed)
        )
        adapted = (linear for name, linear in linears.items() if is_experts(name))
        ranks = (adapter.rank for linear in adapted for adapter in linear.adapters.values())
        return cls(
            expert_rank=max(ranks, default=0),
            matrices=tuple(dict.fromkeys(matrices)),
            experts=tuple(dict.fromkeys(experts or [UNPACKED])),
            floats=tuple(dict.fromkeys(floats)),
        )


class Backends(NamedTuple):
    """The back ends that a plan's `Kernels` name, tuned for a device."""

    attention: tuple[AttentionBackend, ...]
    recurrence: RecurrenceBackend
    experts: ExpertBackend
    matmul: Mapping[MatmulSpec, MatmulBackend]
    floats: MatmulBackend | None
    rowwise: XlaRowwise

    @classmethod
    def of(cls, kernels: Kernels, device: jax.Device, config: EngineConfig) -> Self:
        """Builds the back ends. `config` needs `kv_dtype` and `max_batch_requests` filled in."""
        fp8 = config.kv_dtype == FP8
        decodes = config.max_batch_requests or 0
        return cls(
            tuple(_attention(names, device, fp8) for names in kernels.attention),
            recurrence_backend(kernels.recurrence or "xla", device),
            expert_backend(kernels.experts or "xla", device),
            {spec: matmul_backend(name, device, decodes) for spec, name in kernels.matmul.items()},
            matmul_backend(kernels.floats, device) if kernels.floats else None,
            rowwise_backend(kernels.floats or "xla", device),
        )


def _attention(names: AttentionKernels, device: jax.Device, fp8: bool) -> AttentionBackend:
    decode = attention_backend(names.decode, device, fp8)
    if names.ragged == names.decode:
        return decode
    return CombinedAttention(decode, attention_backend(names.ragged, device, fp8))


def choose_kernels(
    choices: Choices,
    model: DecoderConfig,
    device: jax.Device,
    dtype: str,
    layout: KVLayout,
    faults: Faults,
    width: int,
    packed: PackedWeights,
) -> Kernels:
    """Chooses a back end for every part of a model, and records the reasons in `choices`."""
    attention = _Option(choices, "attention", device, dtype)
    backend = functools.partial(attention_backend, fp8=layout.itemsize == 1)
    specs = {layout.places[layer].group: spec for layer, spec in model.attentions.items()}
    # Two parts for each layer group, decodes and then prompts, each with its obstacle.
    parts = []
    for group, spec in sorted(specs.items()):
        layers = f"layers with a window of {spec.window}" if spec.window else "full layers"
        obstacle = attention.obstacle(backend, spec, layout.page_size, layout.lanes, width)
        for_prompts = obstacle or faults.get((group, "ragged"))
        for_decodes = obstacle or faults.get((group, "decode"))
        if attention.kernels == "llvm":  # One kernel serves both.
            for_decodes = for_prompts
        if for_decodes == for_prompts:
            parts += [(layers, for_decodes), (layers, for_prompts)]
        else:
            parts += [(f"decodes in {layers}", for_decodes), (f"prompts in {layers}", for_prompts)]
    # The `attention` option decides for recurrent layers too.
    for recurrence in set(model.recurrences.values()):
        obstacle = attention.obstacle(recurrence_backend, recurrence)
        parts.append(("recurrent layers", obstacle or faults.get("recurrence")))
    names = attention.choose(parts)
    by_group = tuple(
        AttentionKernels(decode=names[2 * group], ragged=names[2 * group + 1])
        for group in sorted(specs)
    )

    recurrent = names[-1] if model.recurrences else None
    experts = _choose_experts(_Option(choices, "experts", device, dtype), model, faults, packed)
    matmul, floats = _choose_matmuls(_Option(choices, "matmul", device, dtype), faults, packed)
    return Kernels(by_group, recurrent, experts, matmul, floats)


def _choose_experts(
    option: "_Option", model: DecoderConfig, faults: Faults, packed: PackedWeights
) -> str | None:
    name = None
    option.leave_as_is("the model has none")
    for mixture in model.mixtures:
        obstacle = None
        for packing in packed.experts:
            obstacle = option.obstacle(expert_backend, mixture, model.hidden_size, packing)
            if obstacle:
                break
        if packed.expert_rank and option.kernels == "mosaic":
            obstacle = obstacle or "the experts have adapters, or adapter_targets includes them"
        (name,) = option.choose([("the experts", obstacle or faults.get("experts"))])
    return name


def _choose_matmuls(
    option: "_Option", faults: Faults, packed: PackedWeights
) -> tuple[dict[MatmulSpec, str], str | None]:
    """Returns `Kernels.matmul` and `Kernels.floats`. On a GPU, cuBLAS multiplies the floats."""
    fault = faults.get("matmul")
    parts = [
        (str(spec), option.obstacle(matmul_backend, spec) or fault) for spec in packed.matrices
    ]
    has_floats = option.kernels == "llvm" and bool(packed.floats)
    if has_floats:
        parts.append(("weights of floats", option.device_obstacle or fault))
    if not parts:
        option.leave_as_is("the model has no weights for these kernels")
        return {}, None
    names = option.choose(parts)
    floats = "llvm" if has_floats and names[-1] == "llvm" else None
    return dict(zip(packed.matrices, names, strict=False)), floats


class _Option:
    """One of the config's options for a back end.

    Attributes:
        kernels: The kernels that the option asks for, or else the device's: "mosaic" or "llvm".
        device_obstacle: Why none of those kernels can run on the device, or None.
    """

    def __init__(self, choices: Choices, field: str, device: jax.Device, dtype: str) -> None:
        self._choices = choices
        self._field = field
        self._device = device
        self._requested = getattr(choices.user, field)
        for_mosaic = mosaic_obstacle(device, dtype)
        native = "llvm" if device.platform == "cpu" and for_mosaic else "mosaic"
        self.kernels = self._requested if self._requested in TITLES else native
        self.device_obstacle = for_mosaic
        if self.kernels == "llvm":
            self.device_obstacle = llvm_obstacle(device, choices.config.tensor_parallel or 1)

    def obstacle(self, backend: Callable[[str, jax.Device], Any], *layer: object) -> str | None:
        """Returns why the kernels cannot serve a layer, or None if they can."""
        return self.device_obstacle or backend(self.kernels, self._device).obstacle(*layer)

    def leave_as_is(self, why: str) -> None:
        """Records the option's value unchanged, for a model that has no use for the option."""
        self._choices.settle(self._field, self._requested, why)

    def choose(self, parts: list[tuple[str, str | None]]) -> tuple[str, ...]:
        """Returns a back end's name for each (description, obstacle), and records the choice."""
        names, reasons = zip(*(self._backend(*part) for part in parts), strict=True)
        why = "; ".join(dict.fromkeys(reasons)) if self._requested == "auto" else "as configured"
        value = names[0] if len(set(names)) == 1 else "auto"
        self._choices.settle(self._field, value, why)
        return names

    def _backend(self, part: str, obstacle: str | None) -> tuple[str, str]:
        """Returns the name of one part's back end, and the reason."""
        title = f"the {TITLES[self.kernels]} kernels"
        if self._requested == "xla":
            return "xla", "as configured"
        if obstacle is None:
            return self.kernels, f"{title} serve {part}"
        if self._requested == self.kernels:
            raise ValueError(f"{title} cannot run: {obstacle}; use {self._field}='xla'")
        return "xla", f"XLA and not {title} serves {part}, as {obstacle}"
