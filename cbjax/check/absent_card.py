"""Compiles an engine's steps for a card that is not there, and reports what the compilers made."""

import dataclasses
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from cbjax.bench import processes
from cbjax.bench.shapes import Subject, one_of_each_kind
from cbjax.check.dumps import Launches, mosaic_dumps, spills_in
from cbjax.check.report import Report
from cbjax.check.targets import absent_cards
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import declared_shapes
from cbjax.config import EngineConfig
from cbjax.execution.programs import Programs, working_bytes
from cbjax.models.config import DecoderConfig
from cbjax.planning.backends import PackedWeights
from cbjax.planning.buckets import smallest_holding
from cbjax.planning.defaults import AUTOTUNE_LEVEL
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey, StepKind, Task, Variant
from cbjax.planning.resolve import resolve
from cbjax.utils.allocator import FreeMemory
from cbjax.utils.device import default_dtype
from cbjax.utils.units import GIB, format_bytes
from cbjax_kernels.cards import ARCHITECTURES

FREE = FreeMemory.unsplit(48 * GIB)  # Whatever the card has, so that a copy of the pool stands out.
PLUGINS = "jax_cuda13_plugin", "jax_cuda12_plugin"


def check(subject: Subject, config: EngineConfig, target: str) -> Report:
    """Compiles in a child process, since that patches JAX and fixes Mosaic's target for good."""
    if target not in ARCHITECTURES:
        raise ValueError(f"--target takes one of {', '.join(ARCHITECTURES)}, not {target!r}")
    if jax.__version_info__ < (0, 11, 2) or not any(map(importlib.util.find_spec, PLUGINS)):
        raise ValueError(
            "--target needs jax 0.11.2 or later with its CUDA plugin, though no GPU; "
            "install cbjax[compile], on Python 3.12 or later"
        )
    with processes.process(apart=True) as call:
        return call(_check_here, subject, config, target)


def _check_here(subject: Subject, config: EngineConfig, target: str) -> Report:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A hit would leave no dump.
    report, checkpoint = Report(), subject.open_for(config)
    model = one_of_each_kind(checkpoint.config)
    model = model.with_draft_layer() if config.speculation == "mtp" else model
    report.add_versions()
    what = f"{subject.model}, one layer of each kind, compiled for {target}"
    report.add(what, model=subject.model, target=target)
    with (
        absent_cards(target, config.tensor_parallel or 1) as mesh,
        tempfile.TemporaryDirectory() as folder,
        mosaic_dumps("PTXAS") as ptxas_log,
    ):
        # Autotuning would need the card.
        options = {**(config.compiler_options or {}), "xla_dump_to": folder, AUTOTUNE_LEVEL: 0}
        config = dataclasses.replace(config, compiler_options=options)
        programs, plan = _programs(dataclasses.replace(checkpoint, config=model), config, mesh)
        report.add_kernels(plan)
        found = {}
        for name, key in _keys(plan).items():
            with report.surviving(f"the {name} program"):
                found[name] = _inspect(programs[key], Path(folder), plan)
        with report.surviving("the count of a layer's launches"):
            launches = _layer_launches(checkpoint, model, config, mesh, Path(folder))
            counts = ", ".join(f"{count} in a {kind} step" for kind, count in launches.items())
            report.add(f"launches for one more layer: {counts}", layer_launches=launches)
    for name, facts in found.items():
        _describe(report, name, facts, plan)

    waits = sum(facts["host_waits"] for facts in found.values())
    in_place = len(found) == len(_keys(plan)) and all(x["pool_in_place"] for x in found.values())
    report.facts.update(host_waits=waits, pool_in_place=in_place, programs=found)
    spills = spills_in(ptxas_log.getvalue())
    spilled = ", ".join(f"{name} {size}" for name, size in spills.items())
    report.add(f"bytes of registers spilled: {spilled or 'none'}", spills=spills)
    return report


def _programs(checkpoint: Checkpoint, config: EngineConfig, mesh: Mesh) -> tuple[Programs, Plan]:
    device = mesh.devices.flat[0]
    dtype = config.dtype or default_dtype(device)
    shapes = declared_shapes(checkpoint, dtype, config.quantization)
    packed = PackedWeights.of(shapes, mesh)
    plan = resolve(config, checkpoint.config, device, FREE, packed=packed)
    return Programs(shapes, plan, mesh), plan


def _layer_launches(
    checkpoint: Checkpoint, model: DecoderConfig, config: EngineConfig, mesh: Mesh, dumps: Path
) -> dict[str, int]:
    """Counts the kernels that one more layer like the last adds to a decode and a mixed step.

    The first layer shares launches with the embedding, so both models have at least two.
    """
    kernels = []
    for extra in 1, 2:
        layers = model.layers + model.layers[-1:] * extra
        deeper = dataclasses.replace(checkpoint, config=dataclasses.replace(model, layers=layers))
        programs, plan = _programs(deeper, config, mesh)
        counts = {}
        for name in "decode", "mixed":
            programs.compile(_keys(plan)[name])
            counts[name] = Launches.read(dumps).kernels
        kernels.append(counts)
    fewer, more = kernels
    return {name: more[name] - fewer[name] for name in more}


def _keys(plan: Plan) -> dict[str, ProgramKey]:
    """One bucket of each kind of step, and the sampler that has a loop."""

    def near(size: int, ladder: tuple[int, ...]) -> int:
        return smallest_holding(ladder, min(size, ladder[-1]))

    buckets, verified = plan.buckets, near(64, plan.buckets.decodes)
    for_drafts: dict[StepKind | Task, object] = {
        StepKind.VERIFY: plan.drafting.max_drafts,
        Task.COMMIT: plan.drafting.max_drafts and plan.overhead.recurrent,
        Task.DRAFT: plan.config.speculation == "mtp",
    }
    tower = {"tower": ProgramKey(Task.ENCODE_IMAGE, plan.images.sizes[0])} if plan.images else {}
    return {
        **tower,
        **{
            kind.value: ProgramKey(kind, verified)
            for kind, is_used in for_drafts.items()
            if is_used
        },
        "prefill": ProgramKey(StepKind.PREFILL, buckets.tokens[-1]),
        "mixed": ProgramKey(StepKind.MIXED, near(512, buckets.tokens)),
        "decode": ProgramKey(StepKind.DECODE, near(64, buckets.decodes)),
        "top-p sampler": ProgramKey(Variant.TOP_P, near(64, buckets.sampled)),
    }


def _inspect(compiled: Any, dumps: Path, plan: Plan) -> dict[str, Any]:
    is_donated = compiled.memory_analysis().alias_size_in_bytes >= plan.pool_bytes
    return {
        "mosaic_kernels": compiled.as_text().count('custom_call_target="mosaic_gpu'),
        **Launches.read(dumps)._asdict(),
        "working_bytes": working_bytes(compiled),
        # A copy of the pool would be among the temporaries.
        "pool_in_place": is_donated and working_bytes(compiled) <= plan.overhead.peak,
    }


def _describe(report: Report, name: str, facts: dict[str, Any], plan: Plan) -> None:
    needed, planned = map(format_bytes, (facts["working_bytes"], plan.overhead.peak))
    counts = ", ".join(
        f"{field.replace('_', ' ')} {facts[field]}"
        for field in ("mosaic_kernels", *Launches._fields)
    )
    report.add(f"{name}: {counts}, {needed} beside the pool")
    if facts["host_waits"]:
        report.problems.append(f"the {name} program has loops or branches outside its CUDA graphs")
    if not facts["pool_in_place"]:
        report.problems.append(f"the {name} program needs {needed}, and {planned} were planned")
