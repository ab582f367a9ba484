"""`cbjax plan`: how an engine would divide a device's memory, from the model's config alone."""

import dataclasses
import enum
from types import SimpleNamespace
from typing import Annotated, Any

import typer

from cbjax.checkpoints.loading import open_model
from cbjax.checkpoints.weights import declared_shapes
from cbjax.cli.flags import Revision, from_flags, parse_flag, with_flags
from cbjax.config import EngineConfig
from cbjax.parallel.meshes import described_mesh
from cbjax.parallel.splits import device_bytes, shapes_on
from cbjax.planning.backends import PackedWeights
from cbjax.planning.plan import Plan
from cbjax.planning.resolve import resolve
from cbjax.utils.allocator import FreeMemory, memory_fraction
from cbjax.utils.device import default_dtype
from cbjax.utils.units import format_bytes, parse_bytes
from cbjax_kernels.cards import ARCHITECTURES

BAR_WIDTH = 50
USUAL_LENGTHS = 1024, 4096, 16384


class Device(enum.StrEnum):
    """The kinds of device that `cbjax plan` knows."""

    HOPPER = "hopper"
    GPU = "gpu"
    CPU = "cpu"


def _card(architecture: str) -> SimpleNamespace:
    """What planning reads of a JAX device."""
    card = ARCHITECTURES[architecture]
    return SimpleNamespace(
        platform="gpu",
        device_kind=architecture,
        compute_capability="{}.{}".format(*card.capability),
        core_count=card.multiprocessors,
        shared_memory_per_block_optin=card.shared_memory,
    )


DEVICES = {
    Device.HOPPER: _card("sm_90"),
    Device.GPU: _card("sm_80"),
    Device.CPU: SimpleNamespace(platform="cpu", device_kind="a CPU"),
}


@with_flags(EngineConfig)
def plan(
    model: Annotated[str, typer.Argument(help="A Hub id, or a folder with a config.json.")],
    memory: Annotated[str, typer.Option(help="What JAX may use of a device, such as 80GiB.")],
    length: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A request's length in tokens, to see how many fit. Repeatable."),
    ] = None,
    device: Annotated[
        Device, typer.Option(help="The kind of device. gpu is any other card from Ampere on.")
    ] = Device.HOPPER,
    revision: Revision = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Explain each choice.")] = False,
    **flags: Any,
) -> None:
    """Show how a device's memory would be divided, with no GPU and no weights."""
    total, config = parse_flag("memory", memory, parse_bytes), from_flags(EngineConfig, flags)
    checkpoint, described = open_model(model, revision), DEVICES[device]
    checkpoint = checkpoint.with_vision() if config.vision else checkpoint
    decoder = checkpoint.config.for_length(config.max_model_len)
    decoder = decoder.with_draft_layer() if config.speculation == "mtp" else decoder
    dtype, devices = config.dtype or default_dtype(described), config.tensor_parallel or 1
    shapes = declared_shapes(
        dataclasses.replace(checkpoint, config=decoder), dtype, config.quantization
    )
    mesh = described_mesh(devices)
    weights, packed = device_bytes(shapes_on(mesh, shapes)), PackedWeights.of(shapes, mesh)
    if weights >= total:
        raise ValueError(
            f"--memory is {format_bytes(total)}, but the weights alone take {format_bytes(weights)}"
        )
    planned = resolve(
        config, decoder, described, FreeMemory.unsplit(total - weights), packed=packed
    )

    kernels = planned.kernels
    mixers = {*kernels.attention_names, kernels.recurrence}
    backends = " and ".join(sorted(filter(None, mixers)))
    backends += " attention" + f" and {kernels.experts} experts" * bool(kernels.experts)
    backends += f" and {kernels.summary.get('matmul')} matmuls" * ("matmul" in kernels.summary)
    room = format_bytes(total) + f" on each of {devices} devices" * (devices > 1)
    print(f"{model} in {_formats(planned)}, with {backends}, in {room}\n")
    print(*_bars(planned, weights, total), sep="\n")
    print(
        f"\nThe {planned.overhead.binding_peak} peak binds. A step takes up to "
        f"{planned.max_tokens:,} tokens and {_running(planned):,} requests.\n"
    )
    usual = [*(n for n in USUAL_LENGTHS if n < planned.max_len), planned.max_len]
    print(*_capacities(planned, length or usual), sep="\n")
    if device != Device.CPU:
        print(f"\nBefore 0.12.1, JAX uses 75% of a card unless {memory_fraction()[0]} says more.")
    if verbose:
        print("", *planned.reasons, sep="\n")
    elif device != Device.CPU and "xla" in backends:
        print("--verbose says why XLA runs in place of a kernel.")


def _formats(planned: Plan) -> str:
    experts = (packing for both in planned.expert_packings for packing in both if packing)
    packings = [*(spec.packing for spec in planned.kernels.matmul), *experts]
    narrow = sorted({f"{packing.format.upper()} weights" for packing in packings})
    return " and ".join([planned.dtype, *narrow, *["FP8 KV"] * planned.has_fp8_pool])


def _running(planned: Plan) -> int:
    return min(planned.max_requests, planned.max_tokens)


def _bars(planned: Plan, weights: int, total: int) -> list[str]:
    """Each bar lies where its bytes do. The two peaks take turns in one place."""
    overhead, pool = planned.overhead, planned.pool_bytes
    held, used = weights + pool + overhead.slots, weights + pool + overhead.total
    states_end = weights + pool + overhead.recurrent
    adapters_end = states_end + overhead.adapters
    parts = {
        "weights": (0, weights),
        "KV pool": (weights, pool),
        **({"recurrent": (weights + pool, overhead.recurrent)} if overhead.recurrent else {}),
        **({"adapters": (states_end, overhead.adapters)} if overhead.adapters else {}),
        "slots": (adapters_end, held - adapters_end),
        "layer peak": (held, overhead.layer_peak),
        "head peak": (held, overhead.head_peak),
        "spare": (used, total - used),
    }
    lines = []
    for name, (start, size) in parts.items():
        left = min(round(BAR_WIDTH * start / total), BAR_WIDTH - 1)
        right = max(round(BAR_WIDTH * (start + size) / total), left + 1)
        bar = ("#" * (right - left)).rjust(right, ".").ljust(BAR_WIDTH, ".")
        lines.append(f"{name:<10} {bar} {format_bytes(size):>10}")
    return lines


def _capacities(planned: Plan, lengths: list[int]) -> list[str]:
    lines = [f"{'Tokens':>10}  Requests that fit"]
    for length in lengths:
        count, note = planned.capacity(length), ""
        if length > planned.max_len:
            note = f" (the limit is {planned.max_len:,}; {planned.length_limit})"
        elif count > _running(planned):
            note = f" ({_running(planned):,} run at once)"
        lines.append(f"{length:>10,}  {count:,}{note}")
    return lines
