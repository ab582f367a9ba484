"""Chooses between the Mosaic GPU kernels and XLA, for each kind of layer."""

from typing import Any

from cbjax.memory.layout import KVLayout
from cbjax.models.config import DecoderConfig
from cbjax.planning.choices import Choices
from cbjax.planning.plan import Kernels
from cbjax_kernels import mosaic_expert_obstacle, mosaic_obstacle, mosaic_recurrence_obstacle


def choose_kernels(
    choices: Choices, model: DecoderConfig, device: Any, dtype: str, layout: KVLayout
) -> Kernels[str]:
    """`attention` decides for recurrent layers too."""
    mixers = []
    for _, head_dim, window in (group.shape for group in layout.groups):
        layers = f"layers with a window of {window}" if window else "full layers"
        mixers.append(
            (layers, mosaic_obstacle(device, dtype, head_dim, layout.page_size, layout.lanes))
        )
    for spec in set(model.recurrences.values()):
        mixers.append(("recurrent layers", mosaic_recurrence_obstacle(device, dtype, spec)))
    names = _choose(choices, "attention", mixers)

    experts = None
    choices.settle("experts", choices.user.experts, "the model has none")
    for inner in {layer.experts.inner for layer in model.layers if layer.experts}:
        obstacle = mosaic_expert_obstacle(device, dtype, model.hidden_size, inner)
        (experts,) = _choose(choices, "experts", [("the experts", obstacle)])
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
