"""Chooses between a device's own kernels and XLA, for each kind of layer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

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
    """A model's packed weights as one device holds them, each kind once.

    `experts` has each way in which some layer has its experts, and `matrices` the other weights.
    `floats` has the rest of a decoder's weights.
    """

    matrices: tuple[MatmulSpec, ...] = ()
    experts: tuple[ExpertPacking, ...] = (UNPACKED,)
    floats: tuple[FloatSpec, ...] = ()

    @classmethod
    def of(cls, model: Any, mesh: AnyMesh) -> Self:
        if not isinstance(model, Decoder):
            return cls()
        weights = {name: x.matrix for name, x in packable(shapes_on(mesh, model)).items()}
        specs = {name: own_matrix(x) for name, x in weights.items() if is_packed(x)}
        packings = {name: spec.packing for name, spec in specs.items()}
        experts = [
            (packings.get(name), packings.get(name.replace("gate_up_proj", "down_proj")))
            for name in weights
            if is_experts(name) and "gate_up_proj" in name
        ]
        matrices = (spec for name, spec in specs.items() if not is_experts(name))
        floats = (
            FloatSpec(x.matrix.shape[-1], x.matrix.dtype.name)
            for x in multiplied(model).values()
            if not isinstance(x.matrix, Packed)
        )
        return cls(
            tuple(dict.fromkeys(matrices)),
            tuple(dict.fromkeys(experts or [UNPACKED])),
            tuple(dict.fromkeys(floats)),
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
    def of(cls, kernels: Kernels, device: Any, config: EngineConfig) -> Self:
        """`config` has its `kv_dtype` and `max_batch_requests` filled in."""
        fp8, decodes = config.kv_dtype == FP8, config.max_batch_requests or 0
        return cls(
            tuple(_attention(names, device, fp8) for names in kernels.attention),
            recurrence_backend(kernels.recurrence or "xla", device),
            expert_backend(kernels.experts or "xla", device),
            {spec: matmul_backend(name, device, decodes) for spec, name in kernels.matmul.items()},
            matmul_backend(kernels.floats, device) if kernels.floats else None,
            rowwise_backend(kernels.floats or "xla", device),
        )


def _attention(names: AttentionKernels, device: Any, fp8: bool) -> AttentionBackend:
    decode = attention_backend(names.decode, device, fp8)
    if names.ragged == names.decode:
        return decode
    return CombinedAttention(decode, attention_backend(names.ragged, device, fp8))


def choose_kernels(
    choices: Choices,
    model: DecoderConfig,
    device: Any,
    dtype: str,
    layout: KVLayout,
    faults: Faults,
    width: int,
    packed: PackedWeights,
) -> Kernels:
    """The `attention` option decides for recurrent layers too."""
    attention = _Option(choices, "attention", device, dtype)
    mixers = []
    specs = {layout.places[layer].group: spec for layer, spec in model.attentions.items()}
    for group, spec in sorted(specs.items()):
        layers = f"layers with a window of {spec.window}" if spec.window else "full layers"
        backend = functools.partial(attention_backend, fp8=layout.itemsize == 1)
        found = attention.obstacle(backend, spec, layout.page_size, layout.lanes, width)
        for_prompts = found or faults.get((group, "ragged"))
        for_decodes = found or faults.get((group, "decode"))
        if attention.kernels == "llvm":  # One kernel serves both.
            for_decodes = for_prompts
        if for_decodes == for_prompts:
            mixers += [(layers, for_decodes)] * 2
        else:
            mixers += [(f"decodes in {layers}", for_decodes), (f"prompts in {layers}", for_prompts)]
    for recurrence in set(model.recurrences.values()):
        found = attention.obstacle(recurrence_backend, recurrence)
        mixers.append(("recurrent layers", found or faults.get("recurrence")))
    names = attention.choose(mixers)
    by_group = (AttentionKernels(*names[2 * group : 2 * group + 2]) for group in sorted(specs))

    recurrent = names[-1] if model.recurrences else None
    experts = _choose_experts(_Option(choices, "experts", device, dtype), model, faults, packed)
    matmul, floats = _choose_matmuls(_Option(choices, "matmul", device, dtype), faults, packed)
    return Kernels(tuple(by_group), recurrent, experts, matmul, floats)


def _choose_experts(
    option: "_Option", model: DecoderConfig, faults: Faults, packed: PackedWeights
) -> str | None:
    name = None
    option.leave("the model has none")
    for mixture in model.mixtures:
        layers = ((mixture, model.hidden_size, packing) for packing in packed.experts)
        found = next(filter(None, (option.obstacle(expert_backend, *x) for x in layers)), None)
        (name,) = option.choose([("the experts", found or faults.get("experts"))])
    return name


def _choose_matmuls(
    option: "_Option", faults: Faults, packed: PackedWeights
) -> tuple[dict[MatmulSpec, str], str | None]:
    """`Kernels.matmul` and `Kernels.floats`. On a GPU, cuBLAS takes the floats."""
    fault = faults.get("matmul")
    parts = [(str(x), option.obstacle(matmul_backend, x) or fault) for x in packed.matrices]
    has_floats = option.kernels == "llvm" and bool(packed.floats)
    if has_floats:
        parts.append(("weights of floats", option.device_obstacle or fault))
    if not parts:
        option.leave("the model has no weights for these kernels")
        return {}, None
    names = option.choose(parts)
    floats = "llvm" if has_floats and names[-1] == "llvm" else None
    return dict(zip(packed.matrices, names, strict=False)), floats


class _Option:
    """One of the config's options for a back end.

    Attributes:
        kernels: Those that it asks for, or else the device's own: "mosaic" or "llvm".
        device_obstacle: Why none of them can run, or None.
    """

    def __init__(self, choices: Choices, field: str, device: Any, dtype: str) -> None:
        self._choices, self._field, self._device = choices, field, device
        self._wish = getattr(choices.user, field)
        for_mosaic = mosaic_obstacle(device, dtype)
        own = "llvm" if device.platform == "cpu" and for_mosaic else "mosaic"
        self.kernels = self._wish if self._wish in TITLES else own
        self.device_obstacle = for_mosaic
        if self.kernels == "llvm":
            self.device_obstacle = llvm_obstacle(device, choices.config.tensor_parallel or 1)

    def obstacle(self, backend: Callable[[str, Any], Any], *layer: Any) -> str | None:
        return self.device_obstacle or backend(self.kernels, self._device).obstacle(*layer)

    def leave(self, why: str) -> None:
        self._choices.settle(self._field, self._wish, why)

    def choose(self, parts: list[tuple[str, str | None]]) -> tuple[str, ...]:
        """`parts` has what needs a back end, and why the kernels cannot serve it."""
        names, reasons = zip(*(self._backend(*part) for part in parts), strict=True)
        why = "; ".join(dict.fromkeys(reasons)) if self._wish == "auto" else "as configured"
        self._choices.settle(self._field, names[0] if len(set(names)) == 1 else "auto", why)
        return names

    def _backend(self, part: str, obstacle: str | None) -> tuple[str, str]:
        """Its name, and the reason."""
        title = f"the {TITLES[self.kernels]} kernels"
        if self._wish == "xla":
            return "xla", "as configured"
        if obstacle is None:
            return self.kernels, f"{title} serve {part}"
        if self._wish == self.kernels:
            raise ValueError(f"{title} cannot run: {obstacle}; use {self._field}='xla'")
        return "xla", f"XLA and not {title} serves {part}, as {obstacle}"
