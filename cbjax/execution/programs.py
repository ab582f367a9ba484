"""`Programs`: lowers, compiles and caches an engine's programs."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered, Traced

from cbjax.execution.builder import ProgramBuilder
from cbjax.execution.features.catalog import features_of
from cbjax.execution.program import Leaves, Program
from cbjax.models.protocol import Module
from cbjax.parallel.splits import device_bytes
from cbjax.planning import program_keys
from cbjax.planning.defaults import AUTOTUNE_LEVEL, autotune_level
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey, StepKind
from cbjax.utils.memory_maps import ROOM_FOR_A_PROGRAM, check_free_maps
from cbjax.utils.units import format_bytes
from cbjax_kernels.reductions.api import using

logger = logging.getLogger("cbjax")

MAX_COMPILE_THREADS = 8


class Programs:
    """An engine's programs, each compiled when it is first needed.

    Each maps (weights, state, *inputs) to (state, result), with `state` donated.
    """

    def __init__(self, model: Module, plan: Plan, mesh: Mesh) -> None:
        self.builder = ProgramBuilder(model, plan, mesh)
        self.model = self.builder.model
        self.empty_state = jax.jit(
            self.builder.zero_state, out_shardings=self.builder.state_shardings
        )
        self._plan = plan
        self._feature_programs: dict[ProgramKey, Program] = {}
        for feature in features_of(plan, self.builder.config):
            self._feature_programs |= feature.programs(self.builder)
        self._compiled: dict[ProgramKey, Compiled] = {}
        self._earlier_compiles = 0
        self._background_thread = ThreadPoolExecutor(1, "cbjax-background")
        self._background: Future[None] | None = None
        self._autotuning = threading.Lock()  # The plan has room to tune one program at a time.

    def __contains__(self, key: ProgramKey) -> bool:
        return key in self._compiled

    def __getitem__(self, key: ProgramKey) -> Compiled:
        if key not in self._compiled:
            self.compile(key)
        return self._compiled[key]

    @property
    def compiles(self) -> int:
        return self._earlier_compiles + len(self._compiled)

    @property
    def all_keys(self) -> list[ProgramKey]:
        is_recurrent = bool(self.builder.config.recurrences)
        plan = self._plan
        image_sizes = plan.images.sizes if plan.images else ()
        keys = program_keys.all_keys(
            plan.config, plan.buckets, is_recurrent, plan.has_token_tables, image_sizes
        )
        return keys if self.builder.config.generates else program_keys.keys_without_logits(keys)

    def trace(self, key: ProgramKey) -> Traced:
        builder = self.builder
        program = self._feature_programs.get(key) or builder.plain_program(key)
        shardings = builder.state_shardings, program.result_sharding or builder.replicated
        jitted = jax.jit(program.function, donate_argnums=1, out_shardings=shardings)
        with self._tracing():
            return jitted.trace(builder.weights, builder.state, *builder.placed(program.inputs))

    def lower(self, key: ProgramKey) -> Lowered:
        traced = self.trace(key)
        with self._tracing():
            return traced.lower()

    def compile(self, key: ProgramKey) -> None:
        self._compile(key, self.lower(key))

    def compile_all(self) -> None:
        self.compile_together(self.all_keys)

    def compile_ahead(self, keys: list[ProgramKey]) -> None:
        """Compiles while the weights load, and so leaves out programs that are autotuned."""
        self.compile_together([key for key in keys if not self._is_autotuned(key)])

    def compile_together(self, keys: list[ProgramKey]) -> None:
        """Lowers in this order, which the persistent cache needs, and compiles on other threads."""
        num_threads = min(os.cpu_count() or 1, MAX_COMPILE_THREADS)
        threads = ThreadPoolExecutor(num_threads, "cbjax-compile")
        in_order = ThreadPoolExecutor(1, "cbjax-autotune")  # Processes tune each one together.
        try:
            jobs = []
            for key in keys:
                if key not in self._compiled:
                    pool = in_order if self._is_autotuned(key) else threads
                    jobs.append(pool.submit(self._compile, key, self.lower(key)))
            for job in jobs:
                job.result()
        finally:
            for pool in threads, in_order:
                pool.shutdown(wait=False, cancel_futures=True)

    def ready_in_place_of(self, key: ProgramKey) -> ProgramKey:
        """Returns the next larger program that is ready, while another thread compiles this one."""
        if key in self._compiled:
            return key
        larger = [x for x in list(self._compiled) if x.kind == key.kind and x.size > key.size]
        if not larger:
            return key
        if self._background is None or self._background.done():
            if self._background:
                self._background.result()  # A failure is the engine's, as on its own thread.
            self._background = self._background_thread.submit(self.compile, key)
        return min(larger)

    def for_weights(self, weights: Leaves) -> Self:
        """Returns these programs, or new ones if an update has changed the weights' dtypes."""
        pairs = zip(weights, self.builder.weights, strict=True)
        if all(weight.dtype == expected.dtype for weight, expected in pairs):
            return self
        model = jax.tree.unflatten(jax.tree.structure(self.model), weights)
        programs = type(self)(model, self._plan, self.builder.mesh)
        programs._earlier_compiles = self.compiles
        return programs

    def adopt(self, other: "Programs") -> None:
        """Takes what another has compiled, if its model and plan lead to the same programs."""
        has_same_config = self.builder.config == other.builder.config
        has_same_weights = self.builder.weights == other.builder.weights
        if has_same_config and has_same_weights and self._plan.has_programs_of(other._plan):
            self._compiled |= other._compiled

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        mesh = self.builder.mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(mesh), using(self.builder.backends.rowwise):
            yield

    def _compiler_options(self, key: ProgramKey) -> dict[str, Any]:
        options = dict(self._plan.config.compiler_options or {})
        if self.builder.mesh.devices.flat[0].platform == "gpu":
            tokens = key.size if isinstance(key.kind, StepKind) else 0
            options[AUTOTUNE_LEVEL] = autotune_level(options, tokens)
        return options

    def _is_autotuned(self, key: ProgramKey) -> bool:
        return bool(self._compiler_options(key).get(AUTOTUNE_LEVEL))

    def _compile(self, key: ProgramKey, lowered: Lowered) -> None:
        check_free_maps(ROOM_FOR_A_PROGRAM)
        with self._autotuning if self._is_autotuned(key) else contextlib.nullcontext():
            compiled = lowered.compile(self._compiler_options(key))
        self._check_memory(key, compiled)
        self._compiled[key] = compiled

    def _check_memory(self, key: ProgramKey, compiled: Any) -> None:
        """Holds what the compiler reports to the plan, before the program can run out of memory."""
        if compiled.memory_analysis().alias_size_in_bytes < device_bytes(self.builder.state):
            raise RuntimeError(f"the program for {key} would copy the KV pool on every step")
        plan = self._plan
        needed = working_bytes(compiled)
        if needed <= plan.overhead.peak:
            return
        excess = (
            f"the program for {key} needs {format_bytes(needed)}, and "
            f"{format_bytes(plan.overhead.peak)} were planned"
        )
        if needed > plan.largest_program:
            raise RuntimeError(
                f"{excess}; only {format_bytes(plan.largest_program)} are free beside the KV pool, "
                "so lower max_memory_percent, kv_cache_bytes or the batch limits"
            )
        logger.info(f"{excess}; it fits the memory that was left spare")


def working_bytes(compiled: Any) -> int:
    """Returns what a program needs beside its arguments: its temporaries and its new results."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
