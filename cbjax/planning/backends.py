"""Chooses between the Mosaic GPU kernels and XLA, for each kind of layer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from cbjax.config import FP8, EngineConfig
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder
from cbjax.models.packing import is_experts, packable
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
    MatmulBackend,
    MatmulSpec,
    RecurrenceBackend,
    attention_backend,
    expert_backend,
    matmul_backend,
    mosaic_obstacle,
    recurrence_backend,
)
from cbjax_kernels.experts.spec import UNPACKED, ExpertPacking
from cbjax_kernels.packed import is_packed

# For each part of a plan, how it failed the self-check, if it did.
Faults = Mapping[KernelPart, str]


class PackedWeights(NamedTuple):
    """A model's packed weights as one device holds them, each kind once.

    `experts` has each way in which some layer has its experts, and `matrices` the other weights.
    """

    matrices: tuple[MatmulSpec, ...] = ()
    experts: tuple[ExpertPacking, ...] = (UNPACKED,)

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
        return cls(tuple(dict.fromkeys(matrices)), tuple(dict.fromkeys(experts or [UNPACKED])))


class Backends(NamedTuple):
    """The back ends that a plan's `Kernels` name, tuned for a device."""

    attention: tuple[AttentionBackend, ...]
    recurrence: RecurrenceBackend
    experts: ExpertBackend
    matmul: Mapping[MatmulSpec, MatmulBackend]

    @classmethod
    def of(cls, kernels: Kernels, device: Any, config: EngineConfig) -> Self:
        """`config` has its `kv_dtype` and `max_batch_requests` filled in."""
        fp8, decodes = config.kv_dtype == FP8, config.max_batch_requests or 0
        return cls(
            tuple(_attention(names, device, fp8) for names in kernels.attention),
            recurrence_backend(kernels.recurrence or "xla", device),
            expert_backend(kernels.experts or "xla", device),
            {spec: matmul_backend(name, device, decodes) for spec, name in kernels.matmul.items()},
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
    for_all = mosaic_obstacle(device, dtype)

    def obstacle(backend: Callable[[str, Any], Any], *layer: Any) -> str | None:
        return for_all or backend("mosaic", device).obstacle(*layer)

    mixers = []
    specs = {layout.places[layer].group: spec for layer, spec in model.attentions.items()}
    for group, spec in sorted(specs.items()):
        layers = f"layers with a window of {spec.window}" if spec.window else "full layers"
        backend = functools.partial(attention_backend, fp8=layout.itemsize == 1)
        found = obstacle(backend, spec, layout.page_size, layout.lanes, width)
        for_decodes = found or faults.get((group, "decode"))
        for_prompts = found or faults.get((group, "ragged"))
        if for_decodes == for_prompts:
            mixers += [(layers, for_decodes)] * 2
        else:
            mixers += [(f"decodes in {layers}", for_decodes), (f"prompts in {layers}", for_prompts)]
    for recurrence in set(model.recurrences.values()):
        found = obstacle(recurrence_backend, recurrence)
        mixers.append(("recurrent layers", found or faults.get("recurrence")))
    names = _choose(choices, "attention", mixers)

    experts = None
    choices.settle("experts", choices.user.experts, "the model has none")
    for mixture in model.mixtures:
        each = (obstacle(expert_backend, mixture, model.hidden_size, x) for x in packed.experts)
        found = next(filter(None, each), None)
        (experts,) = _choose(choices, "experts", [("the experts", found or faults.get("experts"))])

    choices.settle("matmul", choices.user.matmul, "the model has no such packed weights")
    matrices = [
        (str(x), obstacle(matmul_backend, x) or faults.get("matmul")) for x in packed.matrices
    ]
    matmul = zip(
        packed.matrices, _choose(choices, "matmul", matrices) if matrices else (), strict=True
    )
    recurrent = names[-1] if model.recurrences else None
    attention = (AttentionKernels(*names[2 * group : 2 * group + 2]) for group in sorted(specs))
    return Kernels(tuple(attention), recurrent, experts, dict(matmul))


def _choose(choices: Choices, field: str, parts: list[tuple[str, str | None]]) -> tuple[str, ...]:
    """`parts` has what needs a back end, and why the kernels cannot serve it."""
    wish = getattr(choices.user, field)

    def backend(part: str, obstacle: str | None) -> tuple[str, str]:
        if wish == "xla" or obstacle is None:
            return "xla" if wish == "xla" else "mosaic", f"the Mosaic GPU kernels serve {part}"
        if wish == "mosaic":
            raise ValueError(f"the Mosaic GPU kernels cannot run: {obstacle}; use {field}='xla'")
        return "xla", f"XLA and not the Mosaic GPU kernels serves {part}, as {obstacle}"

    names, reasons = zip(*(backend(*part) for part in parts), strict=True)
    why = "; ".join(dict.fromkeys(reasons)) if wish == "auto" else "as configured"
    choices.settle(field, names[0] if len(set(names)) == 1 else "auto", why)
    return names
