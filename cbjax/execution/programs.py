"""An engine's compiled programs: which exist, and how each is lowered and compiled."""

import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.sharding import Mesh, NamedSharding

from cbjax.execution.batch import BatchShape
from cbjax.execution.sampler import sampler
from cbjax.execution.sampler.logprobs import logprobs_of
from cbjax.execution.sampler.options import Options
from cbjax.execution.state import (
    State,
    load_history,
    load_token_tables,
    restore_blocks,
    save_blocks,
)
from cbjax.execution.steps import STEPS, LastHidden
from cbjax.models.protocol import Module, config_of, logits_of, without_dropout
from cbjax.parallel.layers import RecurrenceSplit, pool_spec
from cbjax.parallel.splits import device_bytes, gathered, shapes_on
from cbjax.planning import program_keys
from cbjax.planning.backends import Backends
from cbjax.planning.defaults import AUTOTUNE_LEVEL, autotune_level
from cbjax.planning.peaks import mask_words
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import SET_PAGES, ProgramKey, Variant
from cbjax.utils.units import format_bytes

logger = logging.getLogger("cbjax")

Leaves = list[Array]

PAGES_AT_ONCE = 1024


class Programs:
    """An engine's programs, each compiled when it is first needed.

    Each maps (weights, state, *inputs) to (state, result), with `state` donated.

    Only the shapes of `model` matter here, and the devices of `mesh` may be merely described.
    """

    def __init__(self, model: Module, plan: Plan, mesh: Mesh) -> None:
        self._plan, self._config, self._mesh = plan, config_of(model), mesh
        device = mesh.devices.flat[0]
        self._backends = Backends.of(plan.kernels, device)
        self.everywhere = NamedSharding(mesh, jax.P())
        self.pool_sharding = NamedSharding(mesh, pool_spec(mesh))
        fields: Any = dict.fromkeys(State._fields, self.everywhere) | {"pool": self.pool_sharding}
        for spec in self._config.recurrences.values():
            fields["recurrent"] = NamedSharding(mesh, RecurrenceSplit.of(spec, mesh).states)
        self._state_shardings = State(**fields)
        zeros = functools.partial(State.zeros, plan, self._config, device.platform, mesh.size)
        self.empty_state = jax.jit(zeros, out_shardings=self._state_shardings)
        self.model = shapes_on(mesh, model)
        # Programs take a flat list of weights: flattening a module would slow every dispatch.
        self._weights, self._structure = jax.tree.flatten(without_dropout(self.model))
        state = jax.eval_shape(zeros)
        shardings = jax.tree.broadcast(self._state_shardings, state)
        self._state = jax.tree.map(lambda x, own: x.update(sharding=own), state, shardings)
        self._compiled: dict[ProgramKey, Any] = {}
        self._shapes: dict[ProgramKey, BatchShape] = {}
        self._on_gpu = device.platform == "gpu"

    @property
    def compiles(self) -> int:
        return len(self._compiled)

    def __contains__(self, key: ProgramKey) -> bool:
        return key in self._compiled

    def __getitem__(self, key: ProgramKey) -> Callable[..., tuple[State, Any]]:
        if key not in self._compiled:
            self.compile(key)
        return self._compiled[key]

    def compile(self, key: ProgramKey) -> None:
        self._compile(key, self.lower(key))

    def compile_all(self) -> None:
        wanted = program_keys.all_keys(self._plan.config, self._plan.buckets)
        missing = [key for key in wanted if key not in self._compiled]
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "cbjax-compile")
        # The plan has room to tune one program at a time, and processes tune each one together.
        in_order = ThreadPoolExecutor(1, "cbjax-autotune")
        try:
            jobs = []
            for key in missing:
                pool = in_order if self._options(key).get(AUTOTUNE_LEVEL) else threads
                jobs.append(pool.submit(self._compile, key, self.lower(key)))
            for job in jobs:
                job.result()
        finally:
            for pool in threads, in_order:
                pool.shutdown(wait=False, cancel_futures=True)

    def batch_shape(self, key: ProgramKey) -> BatchShape:
        if key not in self._shapes:
            layout, rows = self._plan.layout, min(key.size, self._plan.buckets.max_rows)
            pages = PAGES_AT_ONCE if key == SET_PAGES else rows + key.size // layout.page_size
            self._shapes[key] = BatchShape(key.size, rows, pages, layout)
        return self._shapes[key]

    def lower(self, key: ProgramKey) -> jax.stages.Lowered:
        program, *inputs = self._program(key)
        arguments = self._weights, self._state, *self._abstract(inputs)
        result = self.pool_sharding if key == program_keys.SAVE_BLOCKS else self.everywhere
        jitted = jax.jit(program, donate_argnums=1, out_shardings=(self._state_shardings, result))
        with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
            return jitted.lower(*arguments)

    def _program(self, key: ProgramKey) -> tuple[Any, ...]:
        """Its function, then the shapes of its inputs."""
        if isinstance(key.kind, Variant):
            return self._head(key.kind, key.size)
        if key.kind in STEPS:
            return self._step(key.kind, self.batch_shape(key))
        if key == program_keys.SCORE:
            return self._score(self._plan.buckets.scored_rows)
        copy, *inputs = self._copies()[key]
        return lambda weights, *arguments: copy(*arguments), *inputs

    def _step(self, kind: str, shape: BatchShape) -> tuple[Any, ...]:
        def step(weights: Leaves, state: State, packed: Array) -> tuple[State, LastHidden]:
            state, last_hidden = STEPS[kind](
                jax.tree.unflatten(self._structure, weights),
                state,
                shape.unpack(packed),
                places=self._plan.layout.places,
                backends=self._backends,
                mesh=self._mesh.abstract_mesh,
            )
            # One shape for all buckets, so that head programs add to the steps and not multiply.
            return state, last_hidden.padded(self._plan.buckets.max_rows)

        return step, Shape((shape.size,), jnp.int32)

    def _head(self, variant: Variant, rows: int) -> tuple[Any, ...]:
        def head(
            weights: Leaves, state: State, last_hidden: LastHidden, options: Array, masks: Array
        ) -> Any:
            hidden, slots, lengths = (x[:rows] for x in last_hidden)
            logits, config = self._logits(weights, hidden), self._plan.config
            settings = variant, config.logits_processors, config.logprobs_mode
            return sampler.sample(state, logits, slots, lengths, options, masks, *settings)

        most = self._plan.buckets.max_rows
        hidden: Any = Shape((most, self._config.hidden_size), self._plan.dtype)
        ints: Any = Shape((most,), jnp.int32)
        options = Shape((self._plan.max_requests, len(Options._fields)), jnp.int32)
        masks = Shape((self._plan.max_requests, mask_words(self._config.vocab_size)), jnp.int32)
        return head, LastHidden(hidden, ints, ints), options, masks

    def _score(self, rows: int) -> tuple[Any, ...]:
        def score(weights: Leaves, state: State, start: Array, next_ids: Array) -> Any:
            logits = self._logits(weights, jax.lax.dynamic_slice_in_dim(state.hidden, start, rows))
            return state, logprobs_of(logits, next_ids, ranked=True)

        return score, Shape((), jnp.int32), Shape((rows,), jnp.int32)

    def _logits(self, weights: Leaves, hidden: Array) -> Array:
        logits = logits_of(jax.tree.unflatten(self._structure, weights), hidden)
        return gathered(logits, self._mesh)

    def _copies(self) -> dict[ProgramKey, tuple[Any, ...]]:
        """Each small program's function, then the shapes of its inputs."""

        def ints(*shape: int) -> Shape:
            return Shape(shape, jnp.int32)

        def set_pages(state: State, packed: Array) -> tuple[State, None]:
            return state.with_pages(self.batch_shape(SET_PAGES).unpack(packed).new_pages), None

        vocab, pool, swap = self._config.vocab_size, self._state.pool, self._plan.swap
        bias, blocks = Shape((vocab,), jnp.float32), swap.piece_blocks if swap else 0
        piece = Shape((blocks, *pool.shape[1:]), pool.dtype, sharding=pool.sharding)
        return {
            SET_PAGES: (set_pages, ints(self.batch_shape(SET_PAGES).size)),
            program_keys.LOAD_TOKEN_TABLES: (load_token_tables, ints(), ints(vocab), bias),
            program_keys.LOAD_HISTORY: (load_history, ints(), ints(self._state.history.shape[1])),
            program_keys.SAVE_BLOCKS: (save_blocks, ints(blocks)),
            program_keys.RESTORE_BLOCKS: (restore_blocks, ints(blocks), piece),
        }

    def _options(self, key: ProgramKey) -> dict[str, Any]:
        options = dict(self._plan.config.compiler_options or {})
        if self._on_gpu:
            options[AUTOTUNE_LEVEL] = autotune_level(options, key.size if key.kind in STEPS else 0)
        return options

    def _compile(self, key: ProgramKey, lowered: jax.stages.Lowered) -> None:
        compiled = lowered.compile(self._options(key))
        self._check_memory(key, compiled)
        self._compiled[key] = compiled

    def _check_memory(self, key: ProgramKey, compiled: Any) -> None:
        """Holds what the compiler reports to the plan, before the program can run out of memory."""
        if compiled.memory_analysis().alias_size_in_bytes < device_bytes(self._state):
            raise RuntimeError(f"the program for {key} would copy the KV pool on every step")
        needed, plan = working_bytes(compiled), self._plan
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

    def _abstract(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.update(sharding=x.sharding or self.everywhere), tree)


def working_bytes(compiled: Any) -> int:
    """What a program needs beside its arguments: its temporaries, and the results that are new."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
