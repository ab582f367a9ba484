"""Chooses between the Mosaic GPU kernels and XLA, for each kind of layer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from cbjax.models.config import DecoderConfig
from cbjax.planning.choices import Choices
from cbjax.planning.plan import KernelPart, Kernels
from cbjax.scheduling.kv_layout import KVLayout
from cbjax_kernels import (
    AttentionBackend,
    ExpertBackend,
    RecurrenceBackend,
    attention_backend,
    expert_backend,
    mosaic_obstacle,
    recurrence_backend,
)

# For each part of a model, how its Mosaic GPU kernel failed the self-check, if it did.
Faults = Mapping[KernelPart, str]


class Backends(NamedTuple):
    """The back ends that a plan's `Kernels` name, tuned for a device."""

    attention: tuple[AttentionBackend, ...]
    recurrence: RecurrenceBackend
    experts: ExpertBackend

    @classmethod
    def of(cls, kernels: Kernels, device: Any) -> Self:
        return cls(
            tuple(attention_backend(name, device) for name in kernels.attention),
            recurrence_backend(kernels.recurrence or "xla", device),
            expert_backend(kernels.experts or "xla", device),
        )


def choose_kernels(
    choices: Choices,
    model: DecoderConfig,
    device: Any,
    dtype: str,
    layout: KVLayout,
    faults: Faults,
    width: int,
) -> Kernels:
    """The `attention` option decides for recurrent layers too."""
    for_all = mosaic_obstacle(device, dtype)

    def obstacle(backend: Callable[[str, Any], Any], *layer: Any) -> str | None:
        return for_all or backend("mosaic", device).obstacle(*layer)

    mixers = []
    specs = {layout.places[layer].group: spec for layer, spec in model.attentions.items()}
    for group, spec in sorted(specs.items()):
        layers = f"layers with a window of {spec.window}" if spec.window else "full layers"
        found = obstacle(attention_backend, spec, layout.page_size, layout.lanes, width)
        mixers.append((layers, found or faults.get(group)))
    for recurrence in set(model.recurrences.values()):
        found = obstacle(recurrence_backend, recurrence)
        mixers.append(("recurrent layers", found or faults.get("recurrence")))
    names = _choose(choices, "attention", mixers)

    experts = None
    choices.settle("experts", choices.user.experts, "the model has none")
    for mixture in model.mixtures:
        found = obstacle(expert_backend, mixture, model.hidden_size)
        (experts,) = _choose(choices, "experts", [("the experts", found or faults.get("experts"))])
    return Kernels(names[: len(layout.groups)], names[-1] if model.recurrences else None, experts)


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
    why = "; ".join(reasons) if wish == "auto" else "as configured"
    choices.settle(field, names[0] if len(set(names)) == 1 else "auto", why)
    return names
