"""An engine's compiled programs: which exist, and how each is lowered and compiled."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.sharding import Mesh, NamedSharding

from cbjax.execution import draft_layer
from cbjax.execution.batch import BatchShape
from cbjax.execution.sampler import sampler
from cbjax.execution.sampler.logprobs import logprobs_of
from cbjax.execution.sampler.options import Options
from cbjax.execution.state import (
    State,
    copy_state,
    load_history,
    load_masks,
    load_token_tables,
    restore_blocks,
    restore_state,
    save_blocks,
    save_state,
)
from cbjax.execution.steps import Computed, LastHidden, Placement, Step, StepResult, Uncommitted
from cbjax.models.decoder import Decoder
from cbjax.models.layers import Linear
from cbjax.models.lora import Adapter
from cbjax.models.packing import multiplied
from cbjax.models.protocol import Module, config_of, logits_of, without_dropout
from cbjax.parallel.layers import MatmulSplit, RecurrenceSplit, own_matrix, pool_spec
from cbjax.parallel.splits import device_bytes, gathered, shapes_on
from cbjax.planning import program_keys
from cbjax.planning.backends import Backends
from cbjax.planning.defaults import AUTOTUNE_LEVEL, autotune_level
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import SET_PAGES, STEPS, ProgramKey, Variant
from cbjax.utils.memory_maps import ROOM_FOR_A_PROGRAM, check_free_maps
from cbjax.utils.units import format_bytes
from cbjax_kernels import Packed, Rows, Signals
from cbjax_kernels.reductions.api import using

logger = logging.getLogger("cbjax")

Leaves = list[Array]

PAGES_AT_ONCE = 1024
MASKS_AT_ONCE = 32


class Programs:
    """An engine's programs, each compiled when it is first needed.

    Each maps (weights, state, *inputs) to (state, result), with `state` donated.

    Only the shapes of `model` matter here, and the devices of `mesh` may be merely described.
    """

    def __init__(self, model: Module, plan: Plan, mesh: Mesh) -> None:
        self._plan, self._config, self._mesh = plan, config_of(model), mesh
        device = mesh.devices.flat[0]
        self._backends = Backends.of(plan.kernels, device, plan.config)
        self.everywhere = NamedSharding(mesh, jax.P())
        self.pool_sharding = NamedSharding(mesh, pool_spec(mesh))
        fields: Any = dict.fromkeys(State._fields, self.everywhere) | {"pool": self.pool_sharding}
        for spec in self._config.recurrences.values():
            fields["recurrent"] = NamedSharding(mesh, RecurrenceSplit.of(spec, mesh).states)
        self._state_shardings, self.recurrent_sharding = State(**fields), fields["recurrent"]
        zeros = functools.partial(State.zeros, plan, self._config, device.platform, mesh.size)
        self.empty_state = jax.jit(zeros, out_shardings=self._state_shardings)
        self.model = shapes_on(mesh, model)
        # Programs take a flat list of weights: flattening a module would slow every dispatch.
        self._weights, self._structure = jax.tree.flatten(self._for_steps(self.model))
        state = jax.eval_shape(zeros)
        shardings = jax.tree.broadcast(self._state_shardings, state)
        self._state = jax.tree.map(lambda x, own: x.update(sharding=own), state, shardings)
        self._compiled: dict[ProgramKey, Any] = {}
        self._earlier_compiles = 0
        self._shapes: dict[ProgramKey, BatchShape] = {}
        self._background_thread = ThreadPoolExecutor(1, "cbjax-background")
        self._background: Future[None] | None = None
        self._autotuning = threading.Lock()  # The plan has room to tune one program at a time.
        self._on_gpu = device.platform == "gpu"

    def _for_steps(self, model: Module) -> Module:
        """A copy with no dropout, whose weights go to the plan's back ends."""
        copy = without_dropout(model)
        if not isinstance(copy, Decoder):
            return copy
        mesh = self._mesh.abstract_mesh
        if self._backends.floats:
            for _, node in nnx.iter_graph(copy):
                if isinstance(node, Linear | Adapter):
                    node.product = MatmulSplit(mesh, jax.P(), self._backends.floats)
                if isinstance(node, Linear):
                    node.row_dtype = self._plan.dtype
        for linear in multiplied(copy).values():
            if isinstance(weight := linear.matrix, Packed):
                backend = self._backends.matmul[own_matrix(weight)]
                linear.product = MatmulSplit(mesh, weight.values.sharding.spec, backend)
        return copy

    def for_weights(self, weights: Leaves) -> "Programs":
        """Itself, or new programs if the weights' dtypes are no longer those that these take."""
        if all(x.dtype == like.dtype for x, like in zip(weights, self._weights, strict=True)):
            return self
        model = jax.tree.unflatten(jax.tree.structure(self.model), weights)
        programs = Programs(model, self._plan, self._mesh)
        programs._earlier_compiles = self.compiles
        return programs

    @property
    def compiles(self) -> int:
        return self._earlier_compiles + len(self._compiled)

    def adopt(self, other: "Programs") -> None:
        """Takes what another has compiled, if its model and plan lead to the same programs."""
        is_alike = self._config == other._config and self._weights == other._weights
        if is_alike and self._plan.has_programs_of(other._plan):
            self._compiled |= other._compiled

    def __contains__(self, key: ProgramKey) -> bool:
        return key in self._compiled

    def __getitem__(self, key: ProgramKey) -> Callable[..., tuple[State, Any]]:
        if key not in self._compiled:
            self.compile(key)
        return self._compiled[key]

    def compile(self, key: ProgramKey) -> None:
        self._compile(key, self.lower(key))

    @property
    def all_keys(self) -> list[ProgramKey]:
        is_recurrent = bool(self._config.recurrences)
        return program_keys.all_keys(self._plan.config, self._plan.buckets, is_recurrent)

    def compile_all(self) -> None:
        self.compile_together(self.all_keys)

    def compile_ahead(self, keys: list[ProgramKey]) -> None:
        """Leaves out those that are autotuned, since that needs the device to itself."""
        self.compile_together([key for key in keys if not self._is_autotuned(key)])

    def ready_in_place_of(self, key: ProgramKey) -> ProgramKey:
        """This program, or the next larger one that is ready, while another thread compiles it."""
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

    def compile_together(self, keys: list[ProgramKey]) -> None:
        """Lowers in this order, which the persistent cache needs, and compiles on other threads."""
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "cbjax-compile")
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

    @property
    def masks_shape(self) -> tuple[int, int]:
        """That of the masks which `LOAD_MASKS` takes."""
        slots, words = self._state.masks.shape
        return min(slots, MASKS_AT_ONCE), words

    def batch_shape(self, key: ProgramKey) -> BatchShape:
        if key not in self._shapes:
            layout, rows = self._plan.layout, min(key.size, self._plan.buckets.max_rows)
            pages = PAGES_AT_ONCE if key == SET_PAGES else rows + key.size // layout.page_size
            self._shapes[key] = BatchShape(key.size, rows, pages, layout)
            if key.kind == "verify":
                drafting = self._plan.drafting
                rows, guesses = min(rows, drafting.max_rows), drafting.max_drafts
                self._shapes[key] = BatchShape(key.size, rows, pages, layout, guesses)
        return self._shapes[key]

    def lower(self, key: ProgramKey) -> jax.stages.Lowered:
        program, *inputs = self._program(key)
        saved = {
            program_keys.SAVE_BLOCKS: self.pool_sharding,
            program_keys.SAVE_STATE: self.recurrent_sharding,
        }
        shardings = self._state_shardings, saved.get(key, self.everywhere)
        jitted = jax.jit(program, donate_argnums=1, out_shardings=shardings)
        with (
            jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh),
            using(self._backends.rowwise),
        ):
            return jitted.lower(self._weights, self._state, *self._abstract(inputs))

    def _program(self, key: ProgramKey) -> tuple[Any, ...]:
        """Its function, then the shapes of its inputs."""
        if isinstance(key.kind, Variant):
            return self._head(key.kind, key.size)
        if key.kind in STEPS:
            return self._packed_step(self._step(key), self.batch_shape(key))
        if key.kind == "commit":
            return self._commit(key._replace(kind="verify"))
        if key.kind == "draft":
            return self._draft(key._replace(kind="mixed"))
        if key == program_keys.SCORE:
            return self._score(self._plan.buckets.scored_rows)
        copy, *inputs = self._copies()[key]
        return lambda weights, *arguments: copy(*arguments), *inputs

    def _step(self, key: ProgramKey) -> Step:
        plan, mesh = self._plan, self._mesh.abstract_mesh
        sizes = plan.buckets.max_rows, plan.drafting.width
        return Step(str(key.kind), self._config, plan.layout.places, self._backends, mesh, *sizes)

    def _commit(self, verify: ProgramKey) -> tuple[Any, ...]:
        def commit(weights: Leaves, state: State, uncommitted: Uncommitted) -> Any:
            return self._step(verify).commit(state, uncommitted)

        (spec, *_), layers = self._config.recurrences.values(), len(self._config.recurrences)
        tokens, heads = (layers, verify.size, spec.key_heads), (layers, spec.key_heads)
        qkv: Any = Shape((*tokens, spec.channels), self._plan.dtype)
        gate: Any = Shape((*tokens, spec.group), jnp.float32)
        filters: Any = Shape((*heads, spec.channels, spec.taps), self._plan.dtype)
        rows = Rows._make([_ints(self.batch_shape(verify).rows)] * 4)
        return commit, Uncommitted(rows, Signals(qkv, gate, gate), filters)

    def _draft(self, mixed: ProgramKey) -> tuple[Any, ...]:
        def draft(weights: Leaves, state: State, *inputs: Any) -> Any:
            model = jax.tree.unflatten(self._structure, weights)
            return draft_layer.draft(self._step(mixed), model, state, *inputs)

        rows, tokens = _ints(self.batch_shape(mixed).rows), _ints(mixed.size)
        placement = Placement(Rows(rows, rows, rows, rows), rows, tokens, tokens)
        hidden: Any = Shape((mixed.size, self._config.hidden_size), self._plan.dtype)
        return draft, Computed(placement, tokens, hidden), rows, rows, _ints()

    def _packed_step(self, run: Step, shape: BatchShape) -> tuple[Any, ...]:
        def step(weights: Leaves, state: State, packed: Array) -> tuple[State, StepResult]:
            return run(jax.tree.unflatten(self._structure, weights), state, shape.unpack(packed))

        return step, Shape((shape.size,), jnp.int32)

    def _head(self, variant: Variant, rows: int) -> tuple[Any, ...]:
        arg_names = tuple(self._plan.config.processor_args or ())

        def head(weights: Leaves, state: State, last_hidden: LastHidden, options: Array) -> Any:
            hidden, slots, lengths, drafts = jax.tree.map(lambda x: x[:rows], last_hidden)
            logits, config = self._logits(weights, hidden), self._plan.config
            settings = variant, config.logits_processors, config.logprobs_mode, arg_names
            return sampler.sample(state, logits, slots, lengths, drafts, options, *settings)

        most = self._plan.buckets.max_rows
        hidden: Any = Shape((most, self._config.hidden_size), self._plan.dtype)
        ints: Any = Shape((most,), jnp.int32)
        options = Shape((self._plan.max_requests, len(Options._fields) + len(arg_names)), jnp.int32)
        return (
            head,
            LastHidden(hidden, ints, ints, ints if self._plan.drafting.max_drafts else None),
            options,
        )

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

        def set_pages(state: State, packed: Array) -> tuple[State, None]:
            return state.with_pages(self.batch_shape(SET_PAGES).unpack(packed).new_pages), None

        vocab, pool, swap = self._config.vocab_size, self._state.pool, self._plan.swap
        bias, blocks = Shape((vocab,), jnp.float32), swap.piece_blocks if swap else 0
        piece = Shape((blocks, *pool.shape[1:]), pool.dtype, sharding=pool.sharding)
        own = jax.tree.map(
            lambda x: x.update(shape=(x.shape[0], 1, *x.shape[2:])), self._state.recurrent
        )
        return {
            program_keys.COPY_STATE: (copy_state, _ints(), _ints()),
            program_keys.SAVE_STATE: (save_state, _ints()),
            program_keys.RESTORE_STATE: (restore_state, _ints(), own),
            SET_PAGES: (set_pages, _ints(self.batch_shape(SET_PAGES).size)),
            program_keys.LOAD_TOKEN_TABLES: (load_token_tables, _ints(), _ints(vocab), bias),
            program_keys.LOAD_MASKS: (
                load_masks,
                _ints(self.masks_shape[0]),
                _ints(*self.masks_shape),
            ),
            program_keys.LOAD_HISTORY: (load_history, _ints(), _ints(self._state.history.shape[1])),
            program_keys.SAVE_BLOCKS: (save_blocks, _ints(blocks)),
            program_keys.RESTORE_BLOCKS: (restore_blocks, _ints(blocks), piece),
        }

    def _options(self, key: ProgramKey) -> dict[str, Any]:
        options = dict(self._plan.config.compiler_options or {})
        if self._on_gpu:
            options[AUTOTUNE_LEVEL] = autotune_level(options, key.size if key.kind in STEPS else 0)
        return options

    def _is_autotuned(self, key: ProgramKey) -> bool:
        return bool(self._options(key).get(AUTOTUNE_LEVEL))

    def _compile(self, key: ProgramKey, lowered: jax.stages.Lowered) -> None:
        check_free_maps(ROOM_FOR_A_PROGRAM)
        with self._autotuning if self._is_autotuned(key) else contextlib.nullcontext():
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


def _ints(*shape: int) -> Any:
    return Shape(shape, jnp.int32)
