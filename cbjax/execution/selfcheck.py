"""Has each Mosaic GPU kernel of a plan prove itself on the device before it serves.

No verdict is stored, so that a fork's edit, a new driver or another card is checked too.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from cbjax.models.config import DecoderConfig
from cbjax.parallel.layers import ExpertSplit, HeadSplit, RecurrenceSplit
from cbjax.parallel.meshes import from_all_processes
from cbjax.planning.backends import Backends
from cbjax.planning.plan import KernelPart, Plan
from cbjax_kernels.attention.selfcheck import attention_cases
from cbjax_kernels.comparison import TOLERANCE, Case
from cbjax_kernels.experts.selfcheck import expert_cases
from cbjax_kernels.matmuls.selfcheck import matmul_cases
from cbjax_kernels.recurrence.selfcheck import recurrence_cases


class Verdict(NamedTuple):
    """A trial's relative error, and what is wrong, if anything is."""

    error: float
    fault: str | None


class Trial(NamedTuple):
    """One comparison of a part's back end with the reference."""

    part: KernelPart
    name: str
    case: Case
    backend: Any

    def run(self, device: Any) -> Verdict:
        try:
            with jax.default_device(device):
                error = self.case.error(self.backend)
        except Exception as failure:  # Lowering, ptxas and the driver each raise their own kinds.
            cause = f"{type(failure).__name__}: {str(failure).strip()}".splitlines()[0]
            return Verdict(math.inf, f"{self.name} failed its self-check with {cause}")
        if error <= (allowed := TOLERANCE[self.case.dtype]):
            return Verdict(error, None)
        found = f"an error of {error:.2g}, above {allowed}" if error < math.inf else "NaN"
        return Verdict(error, f"{self.name} failed its self-check with {found}")


def trials(model: DecoderConfig, plan: Plan, mesh: Mesh, of: str = "mosaic") -> Iterator[Trial]:
    """Those of the parts that the back end called `of` serves, as one device holds them."""
    kernels, layout, dtype = plan.kernels, plan.layout, plan.dtype
    backends = Backends.of(kernels, mesh.devices.flat[0], plan.config)
    groups = {HeadSplit.of(model, i, mesh).local: layout.places[i].group for i in model.attentions}
    for spec, group in groups.items():
        one_block = layout.groups[group].blocks_per_page == 1
        pool = layout.page_size, layout.lanes, one_block
        cases = attention_cases(
            spec, dtype, model.sinks, *pool, plan.drafting.width, plan.has_fp8_pool
        )
        for case in cases if kernels.attention[group] == of else ():
            kind = f"windowed {case.kind}" if spec.window else case.kind
            name = f"{kind} attention with heads of {spec.head_dim}"
            yield Trial(group, name, case, backends.attention[group])

    for recurrence in set(model.recurrences.values()) if kernels.recurrence == of else ():
        for steps in recurrence_cases(RecurrenceSplit.of(recurrence, mesh).local, dtype):
            yield Trial("recurrence", "the recurrent decode", steps, backends.recurrence)

    for mixture in model.mixtures if kernels.experts == of else ():
        local, buckets = ExpertSplit.of(mixture, mesh).local, plan.buckets
        sizes = {backends.experts.tile_size(local, n) for n in buckets.tokens + buckets.decodes}
        for packing in plan.expert_packings:
            kind = next((f" in {x.format.upper()}" for x in packing if x), "")
            for batch in expert_cases(
                local, model.hidden_size, dtype, model.mlp_bias, sizes, packing
            ):
                name = f"the experts' matmul{kind} for {batch.tokens} tokens"
                yield Trial("experts", name, batch, backends.experts)

    matrices = [matrix for matrix, name in kernels.matmul.items() if name == of]
    products = {case: matrix for matrix in matrices for case in matmul_cases(matrix, dtype)}
    for product, matrix in products.items():
        name = (
            f"the matmul in FP8 groups of {product.spec.packing.group} for {product.tokens} tokens"
        )
        yield Trial("matmul", name, product, backends.matmul[matrix])


class SelfCheck:
    """The trials of one engine's start, each of which runs once."""

    def __init__(self, model: DecoderConfig, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self._verdicts: dict[Trial, Verdict] = {}

    def local_faults(self, plan: Plan) -> dict[KernelPart, str]:
        """How each part's kernel went wrong on this process's first device, if it did."""
        faults: dict[KernelPart, str] = {}
        for trial in trials(self._model, plan, self._mesh):
            if trial not in self._verdicts:
                self._verdicts[trial] = trial.run(self._mesh.local_devices[0])
            if fault := self._verdicts[trial].fault:
                faults.setdefault(trial.part, fault)
        return faults

    def faults(self, plan: Plan) -> dict[KernelPart, str]:
        """Those of every process, since all have to run the same programs."""
        own = self.local_faults(plan)
        parts: list[KernelPart] = [
            *range(len(plan.layout.groups)),
            "recurrence",
            "experts",
            "matmul",
        ]
        anywhere = (part for part in parts if any(from_all_processes(self._mesh, part in own)))
        return dict.fromkeys(anywhere, "a kernel failed its self-check in another process") | own
