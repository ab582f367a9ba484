"""Checks a plan's kernels, and its loops in CUDA graphs, against references on the device.

No verdict is stored, so that a fork's edit, a new driver or another card is checked too.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, get_args

from jax.sharding import Mesh

from cbjax.checkpoints.adapters import Kind
from cbjax.execution.graph_loops import LoopCase
from cbjax.execution.trial import Trial, Verdict
from cbjax.models.config import DecoderConfig
from cbjax.parallel.layers import ExpertSplit, HeadSplit, RecurrenceSplit
from cbjax.parallel.meshes import from_all_processes
from cbjax.planning.backends import Backends
from cbjax.planning.defaults import COMMAND_BUFFERS, STRAIGHT_COMMANDS, has_loops_in_graphs
from cbjax.planning.plan import AttentionKernel, KernelPart, Plan
from cbjax_kernels import FloatSpec, MatmulBackend
from cbjax_kernels.attention.selfcheck import attention_cases, cpu_attention_case
from cbjax_kernels.comparison import on_few_multiprocessors
from cbjax_kernels.experts.selfcheck import expert_cases
from cbjax_kernels.matmuls.selfcheck import LowRankCase, MatmulCase, cpu_matmul_case, matmul_cases
from cbjax_kernels.recurrence.selfcheck import recurrence_cases
from cbjax_kernels.reductions.selfcheck import RowwiseCase

LOOPS = Trial("loops", "a loop inside a CUDA graph", LoopCase(), "xla", None)


class SelfCheck:
    """The trials of one engine's start, each of which runs once."""

    def __init__(self, model: DecoderConfig, mesh: Mesh) -> None:
        self._model = model
        self._mesh = mesh
        self._verdicts: dict[Trial, Verdict] = {}

    def verdicts(self, plan: Plan, backends: Collection[str]) -> Iterator[tuple[Trial, Verdict]]:
        """Runs the trials of the back ends with these names, on this process's first device."""
        options = dict(plan.config.compiler_options or {})
        if has_loops_in_graphs(options):  # First, since some references have loops too.
            verdict = self._verdict(LOOPS, options)
            yield LOOPS, verdict
            if verdict.fault:
                options[COMMAND_BUFFERS] = STRAIGHT_COMMANDS
        for trial in trials(self._model, plan, self._mesh):
            if trial.backend_name in backends:
                yield trial, self._verdict(trial, options)

    def local_faults(self, plan: Plan) -> dict[KernelPart, str]:
        """Returns how each part failed in this process, for the parts that did."""
        faults: dict[KernelPart, str] = {}
        for trial, verdict in self.verdicts(plan, ["mosaic", "llvm"]):
            if verdict.fault:
                faults.setdefault(trial.part, verdict.fault)
        return faults

    def faults(self, plan: Plan) -> dict[KernelPart, str]:
        """Returns the faults of all processes, since all have to run the same programs."""
        local = self.local_faults(plan)
        groups = range(len(plan.layout.groups))
        parts: list[KernelPart] = ["recurrence", "experts", "matmul", "loops"]
        parts += [(group, kernel) for group in groups for kernel in get_args(AttentionKernel)]
        anywhere = (part for part in parts if any(from_all_processes(self._mesh, part in local)))
        return dict.fromkeys(anywhere, "the self-check failed in another process") | local

    def _verdict(self, trial: Trial, options: Mapping[str, Any]) -> Verdict:
        if trial not in self._verdicts:
            self._verdicts[trial] = trial.run(self._mesh.local_devices[0], options)
        return self._verdicts[trial]


def fallback_of(part: KernelPart) -> str:
    """Describes what an engine does about a part that has failed."""
    if part == "loops":
        return "loops run outside CUDA graphs"
    return "XLA replaces a kernel"


def trials(model: DecoderConfig, plan: Plan, mesh: Mesh) -> Iterator[Trial]:
    """Yields the trials of every back end in a plan, for the layers as one device holds them."""
    backends = Backends.of(plan.kernels, mesh.devices.flat[0], plan.config)
    for trials_of_op in _attention_trials, _recurrence_trials, _expert_trials, _matmul_trials:
        for trial in trials_of_op(model, plan, mesh, backends):
            yield trial._replace(backend=on_few_multiprocessors(trial.backend))


def _attention_trials(
    model: DecoderConfig, plan: Plan, mesh: Mesh, backends: Backends
) -> Iterator[Trial]:
    layout = plan.layout
    groups = {HeadSplit.of(model, i, mesh).local: layout.places[i].group for i in model.attentions}
    for spec, group in groups.items():
        one_block = layout.groups[group].blocks_per_page == 1
        layers = spec, plan.dtype, model.sinks, layout.page_size, layout.lanes
        if plan.kernels.attention[group].ragged == "llvm":
            cases = [cpu_attention_case(*layers, plan.has_fp8_pool)]
        else:
            cases = attention_cases(*layers, one_block, plan.drafting.width, plan.has_fp8_pool)
        for case in cases:
            if case.kind == "prefill" and not plan.buckets.has_prefill:
                continue
            kernel: AttentionKernel = "decode" if case.kind == "decode" else "ragged"
            kind = f"windowed {case.kind}" if spec.window else case.kind
            drafts = " and drafts" if case.width > 1 else ""
            name = f"{kind} attention with heads of {spec.head_dim}{drafts}"
            backend_name = getattr(plan.kernels.attention[group], kernel)
            yield Trial((group, kernel), name, case, backend_name, backends.attention[group])


def _recurrence_trials(
    model: DecoderConfig, plan: Plan, mesh: Mesh, backends: Backends
) -> Iterator[Trial]:
    backend_name = str(plan.kernels.recurrence)
    for spec in set(model.recurrences.values()):
        for case in recurrence_cases(RecurrenceSplit.of(spec, mesh).local, plan.dtype):
            yield Trial(
                "recurrence", "the recurrent decode", case, backend_name, backends.recurrence
            )


def _expert_trials(
    model: DecoderConfig, plan: Plan, mesh: Mesh, backends: Backends
) -> Iterator[Trial]:
    backend_name = str(plan.kernels.experts)
    buckets = plan.buckets.tokens + plan.buckets.decodes
    for mixture in model.mixtures:
        spec = ExpertSplit.of(mixture, mesh).local
        sizes = {backends.experts.tile_size(spec, tokens) for tokens in buckets}
        if backend_name == "llvm":  # Its one kernel takes tiles of any size.
            sizes = {min(sizes)}
        for packing in plan.expert_packings:
            formats = [weight.format.upper() for weight in packing if weight]
            kind = f" in {formats[0]}" if formats else ""
            cases = expert_cases(
                spec, model.hidden_size, plan.dtype, model.mlp_bias, sizes, packing
            )
            for case in cases:
                name = f"the experts' matmul{kind} for {case.tokens} tokens"
                yield Trial("experts", name, case, backend_name, backends.experts)


def _matmul_trials(
    model: DecoderConfig, plan: Plan, mesh: Mesh, backends: Backends
) -> Iterator[Trial]:
    # Weights of many shapes shrink to the same few cases.
    distinct: dict[tuple[MatmulCase, str], MatmulBackend | None] = {}
    for matrix, backend_name in plan.kernels.matmul.items():
        if backend_name == "llvm":
            cases = [cpu_matmul_case(matrix, plan.dtype)]
        else:
            cases = matmul_cases(matrix, plan.dtype)
        distinct |= {(case, backend_name): backends.matmul[matrix] for case in cases}
    if plan.kernels.floats:
        cases = [cpu_matmul_case(spec, plan.dtype) for spec in plan.float_weights]
        distinct |= {(case, plan.kernels.floats): backends.floats for case in cases}
    for (case, backend_name), backend in distinct.items():
        spec = case.spec
        kind = spec.dtype if isinstance(spec, FloatSpec) else f"FP8 groups of {spec.packing.group}"
        name = f"the matmul in {kind} for {case.tokens} tokens of {spec.inputs}"
        yield Trial("matmul", name, case, backend_name, backend)
    if plan.kernels.floats:
        sums = RowwiseCase(model.hidden_size, model.vocab_size)
        yield Trial("matmul", "the norm and the head's sums", sums, "llvm", backends.rowwise)
        yield from _adapter_trials(plan, backends)


def _adapter_trials(plan: Plan, backends: Backends) -> Iterator[Trial]:
    """Tries the CPU's kernel for named adapters, on the linear map that fuses most projections."""
    rooms = [room for room in plan.adapter_rooms if room.kind not in (Kind.TABLE, Kind.EXPERTS)]
    if rooms:
        room = max(rooms, key=lambda room: len(room.projections))
        *outputs, inputs = room.shape
        spec = room.spec(plan.config.max_adapters)
        case = LowRankCase(spec, inputs, math.prod(outputs), plan.dtype)
        yield Trial("matmul", f"the adapters of {room.path}", case, "llvm", backends.floats)
