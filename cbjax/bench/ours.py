"""Times cbjax."""

import dataclasses
import itertools
import time
from pathlib import Path
from typing import Any

import jax

from cbjax.bench.results import Result, SampleTiming, summarize
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject, random_model, text_vocabulary
from cbjax.bench.workloads import REHEARSED_TOKENS, BenchRequest, Workload
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import declared_shapes, load_weights, make_room_for
from cbjax.config import EngineConfig
from cbjax.engine.engine import Engine
from cbjax.execution.programs import Programs
from cbjax.models.decoder import Decoder
from cbjax.outputs import EngineStats
from cbjax.parallel.meshes import choose_mesh
from cbjax.sampling import SamplingParams

TRACED_TOKENS = 64  # New ones, for each request.
KEEP_GRAPHS = {"xla_enable_command_buffers_during_profiling": True}


class CbjaxTimer:
    """The timer of cbjax, which builds an engine for each workload."""

    def __init__(
        self,
        subject: Subject,
        machine: Machine,
        config: EngineConfig,
        warmup: bool,
        traces: Path | None,
    ) -> None:
        checkpoint, mesh = subject.open_for(config), choose_mesh(None, machine.devices)
        if config.speculation == "mtp":
            checkpoint = checkpoint.with_draft_layer()
        self._model: Decoder | Checkpoint
        if subject.is_random:
            self._model = random_model(checkpoint, machine.dtype, mesh, config.quantization)
        elif machine.platform == "cpu":
            self._model = checkpoint  # Only an engine that loads its own weights keeps 16 bits.
        else:
            make_room_for(declared_shapes(checkpoint, machine.dtype, config.quantization), mesh)
            self._model = load_weights(checkpoint, machine.dtype, mesh, config.quantization)
        if traces and machine.platform == "gpu":
            options = {**KEEP_GRAPHS, **(config.compiler_options or {})}
            config = dataclasses.replace(config, compiler_options=options)
        self._machine, self._config, self._warmup, self._traces = machine, config, warmup, traces
        self._warm_programs: Programs | None = None

    def run(self, name: str, workload: Workload) -> Result:
        """After a short rehearsal, it repeats the workload until a run compiles nothing."""
        runs = itertools.count()

        def jobs(most_new: int | None = None) -> list[BenchRequest]:
            return workload.jobs(text_vocabulary(self._model.config), next(runs), most_new)

        start = time.perf_counter()
        with Engine(self._model, self._config, **self._fields(workload)) as engine:
            if self._warmup:
                self._warm_up(engine)
            ready = time.perf_counter() - start
            _generate(engine, workload, jobs(REHEARSED_TOKENS))
            while True:
                before, timed = engine.stats(), jobs()
                seconds, outputs = _generate(engine, workload, timed)
                if (after := engine.stats()).compiles == before.compiles:
                    break
            if self._traces:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # It would slow the host severalfold.
                with jax.profiler.trace(self._traces / name, profiler_options=options):
                    _generate(engine, workload, jobs(TRACED_TOKENS))
        made = sum(output.tokens for output in outputs)
        return Result(
            tokens_per_step=made / (made - after.accepted_tokens + before.accepted_tokens),
            attention=engine.config.attention,
            seconds=seconds,
            startup=ready + after.seconds["compile"],
            **summarize(outputs, timed, workload.n),
            **_between(before, after),
        )

    def _warm_up(self, engine: Engine) -> None:
        """An engine like the last takes over its programs, since lowering them all takes long."""
        programs = engine._client.call(lambda core: core.runner.programs)
        if self._warm_programs is not None:
            programs.adopt(self._warm_programs)
        engine.warmup()
        self._warm_programs = programs

    def _fields(self, workload: Workload) -> dict[str, Any]:
        if not workload.pool_tokens:
            return dict(workload.engine)
        size = self._machine.pool_bytes(self._model.config, workload.pool_tokens, self._config)
        return {**workload.engine, "kv_cache_bytes": size}


def _generate(
    engine: Engine, workload: Workload, jobs: list[BenchRequest]
) -> tuple[float, list[SampleTiming]]:
    sampling = [SamplingParams(max_new_tokens=job.new_tokens, **workload.sampling) for job in jobs]
    prompts, start = [job.prompt for job in jobs], time.perf_counter()
    completions = engine.generate(prompts, sampling, ignore_eos=True, seed=0, progress=False)
    seconds = time.perf_counter() - start
    for completion in completions:
        if completion.error:
            raise ValueError(completion.error)
        if len(completion.token_ids) < jobs[completion.prompt_index].new_tokens:
            limit = engine.config.max_model_len
            raise ValueError(f"its requests outgrow max_model_len, which is {limit} here")
    return seconds, [
        SampleTiming(len(c.token_ids), c.timing.first_token, c.timing.total) for c in completions
    ]


def _between(before: EngineStats, after: EngineStats) -> dict[str, Any]:
    steps = sum(after.steps.values()) - sum(before.steps.values())
    padding = after.padding_tokens - before.padding_tokens
    return {
        "host_per_step": (after.seconds["host"] - before.seconds["host"]) / steps,
        "dispatch_per_step": (after.seconds["dispatch"] - before.seconds["dispatch"]) / steps,
        "padding": padding / (padding + after.computed_tokens - before.computed_tokens),
        "preemptions": after.preemptions - before.preemptions,
    }
