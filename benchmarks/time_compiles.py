"""Times the part of a card's start-up that needs no card: lowering and compiling for it.

The programs are Llama-3.1-8B's. It needs cbjax[compile].
"""

import argparse
import os
import time
from collections.abc import Callable
from typing import Any

import jax

from cbjax import EngineConfig
from cbjax.bench.shapes import shape
from cbjax.check.targets import absent_cards, shapes_like
from cbjax.execution.programs import Programs
from cbjax.execution.selfcheck import trials
from cbjax.models.decoder import abstract_decoder
from cbjax.planning.defaults import AUTOTUNE_LEVEL
from cbjax.planning.program_keys import ProgramKey, StepKind, Variant
from cbjax.planning.resolve import resolve
from cbjax.utils.allocator import FreeMemory
from cbjax.utils.units import GIB
from cbjax_kernels.cards import ARCHITECTURES


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def cpu_seconds() -> float:
    """Returns the CPU time of this process and of its children, such as ptxas."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=ARCHITECTURES)
    parser.add_argument("--warmup", action="store_true", help="Time all of a default warmup().")
    arguments = parser.parse_args()
    target = arguments.target
    model = shape("Llama-3.1-8B")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    with absent_cards(target) as mesh:
        config = EngineConfig(compiler_options={AUTOTUNE_LEVEL: 0})  # Tuning would need the card.
        plan = resolve(config, model, mesh.devices.item(), FreeMemory.unsplit(56 * GIB))
        programs = Programs(abstract_decoder(model, plan.dtype), plan, mesh)
        print(f"jax {jax.__version__}, for {target}")
        if arguments.warmup:
            before = cpu_seconds()
            wall = seconds(programs.compile_all)
            cpu = cpu_seconds() - before
            print(f"{programs.compiles} programs take {wall:.0f} s, and {cpu:.0f} s of CPU time")
            return

        def lower_self_check() -> None:
            for trial in trials(model, plan, mesh):
                trial.case.program(trial.backend).lower(*shapes_like(trial.case.inputs(), mesh))

        print(f"the self-check lowers in {seconds(lower_self_check):.1f} s")
        for key in (
            ProgramKey(StepKind.PREFILL, 4096),
            ProgramKey(StepKind.MIXED, 512),
            ProgramKey(StepKind.DECODE, 64),
        ):
            print(f"a {key.kind} step lowers in {seconds(programs.lower, key):.1f} s")

        totals = dict.fromkeys(Variant, 0.0)
        for rows in plan.buckets.sampled:  # In turn, since the machine's speed drifts.
            for variant in Variant:
                totals[variant] += seconds(programs.compile, ProgramKey(variant, rows))
        for variant, total in totals.items():
            mean = total / len(plan.buckets.sampled)
            ratio = total / totals[Variant.GREEDY]
            print(f"the {variant.name} sampler takes {mean:.2f} s, {ratio:.1f} times GREEDY's")


if __name__ == "__main__":
    main()
