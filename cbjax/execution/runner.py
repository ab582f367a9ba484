"""`Runner`: from scheduled steps to calls of the compiled programs."""

import contextlib
import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from cbjax.execution.batch import NO_SLOT, BatchShape, table_entries
from cbjax.execution.programs import Programs
from cbjax.execution.prompt_logprobs import PromptScores
from cbjax.execution.sampler import options
from cbjax.execution.sampler.options import Options
from cbjax.execution.state import State
from cbjax.execution.steps import LastHidden, StepResult
from cbjax.execution.weights import NarrowWeights, Weights
from cbjax.models.protocol import Module, config_of
from cbjax.parallel.meshes import put
from cbjax.planning import program_keys
from cbjax.planning.buckets import smallest_holding
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey, Variant
from cbjax.request import Logprobs, Sample
from cbjax.scheduling.sequence import STEP_KINDS, PromptChunk, ScheduledStep
from cbjax.text.constraints.constraint import Constraint, allowed_tokens
from cbjax.utils.allocator import keep_free, sparing_the_driver
from cbjax.utils.stopwatch import Stopwatch

DONATED_MID_STEP = (
    "its weights were donated in the middle of a step; call sleep() before a training step that "
    "donates them, and update_weights after it"
)


@dataclasses.dataclass(frozen=True)
class StepRoutes:
    """The experts that a step's tokens chose. `places` has a first token and its record's rows."""

    experts: jax.Array
    places: list[tuple[int, np.ndarray]]

    def deliver(self) -> None:
        experts = np.asarray(self.experts)
        for first, rows in self.places:
            rows[...] = experts[first : first + len(rows)]


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """A step whose forward pass has been dispatched. `slots` are those of the rows that sample."""

    step: ScheduledStep[Sample]
    key: ProgramKey
    result: StepResult
    slots: np.ndarray
    routes: StepRoutes | None


@dataclasses.dataclass(frozen=True)
class LaunchedStep:
    """A step that has been dispatched in full. `result` holds tokens if any row samples.

    `predicted` has a draft layer's tokens for each row.
    """

    step: ScheduledStep[Sample]
    result: jax.Array
    logprobs: Logprobs | None
    scores: PromptScores | None
    routes: StepRoutes | None
    predicted: jax.Array | None


class Runner:
    """The model runner, which runs steps on the device and holds its state between them.

    With `pads_while_compiling`, a step takes a larger program that is ready, and does not wait for
    its own. Timing then decides the program, and so perhaps the last bits of the logits. A model
    that `is_narrow` has `NarrowWeights`.
    """

    def __init__(self, model: Module, plan: Plan, mesh: Mesh, is_narrow: bool = False) -> None:
        self.programs = Programs(model, plan, mesh)
        self.pads_while_compiling = False
        self.weights = (NarrowWeights if is_narrow else Weights)(jax.tree.leaves(model))
        self.steps: dict[str, int] = dict.fromkeys(STEP_KINDS, 0)
        self.computed_tokens = self.padding_tokens = 0
        self.stopwatch = Stopwatch()
        self._plan, self._vocab_size = plan, config_of(model).vocab_size
        self._upload = functools.partial(put, sharding=self.programs.everywhere)
        self._devices = mesh.local_devices
        self.allocate_state()
        # By slot. The device gets a new copy only when a slot changes hands.
        self._default_args = plan.config.processor_args or {}
        width = len(Options._fields) + len(self._default_args)
        self._options = np.zeros((plan.max_requests, width), np.int32)
        self._device_options = self._upload(self._options.copy())
        self._ranks = np.zeros(plan.max_requests, np.int32)  # Each one's `logprobs`, or -1.
        self._records_routes = np.zeros(plan.max_requests, bool)

    def launch_forward(self, step: ScheduledStep[Sample]) -> ForwardPass:
        """Dispatches a step's forward pass, without waiting for it."""
        for sample in step.newcomers:
            self._take_slot(sample)
        if step.newcomers:
            self._device_options = self._upload(self._options.copy())

        kind, tokens = self._kind(step), step.tokens
        key = self._usable(program_keys.step_key(kind, tokens, self._plan.buckets))
        self.steps["decode" if kind == "verify" else kind] += 1
        self.computed_tokens += tokens
        self.padding_tokens += key.size - tokens

        self._copy_states(step.state_loads)
        result = self._run(key, self._pack(self.programs.batch_shape(key), step))
        self._copy_states(step.state_saves)
        slots = step.slots
        if prompts := step.sampling[len(step.decodes) :]:
            slots = np.append(slots, [sample.slot for sample in prompts])
        return ForwardPass(step, key, result, slots, self._launch_routes(step, result.experts))

    def launch_sampler(self, forward: ForwardPass) -> LaunchedStep:
        """Dispatches the rest of a step. Constrained samples need their earlier tokens by now."""
        step, slots = forward.step, forward.slots
        last_hidden, uncommitted = forward.result.last_hidden, forward.result.uncommitted
        result, logprobs, scores = last_hidden.slots, None, None
        if step.sampling:
            self._upload_masks(step.sampling, slots)
            ranks = self._ranks[slots].max()
            needed = self._options[slots, options.VARIANT]
            variant = Variant.RANKED if ranks > 0 else Variant.serving(needed)
            size = smallest_holding(self._plan.buckets.sampled, len(slots) + step.num_drafts)
            key = self._usable(ProgramKey(variant, size))
            result, logprobs = self._sample(key, last_hidden, with_logprobs=ranks >= 0)
        if uncommitted:
            self._run(forward.key._replace(kind="commit"), uncommitted)
        if step.scored:
            scores = PromptScores.launch(step, self._plan.buckets.scored_rows, self._score)
        return LaunchedStep(
            step, result, logprobs, scores, forward.routes, self._launch_draft_layer(forward)
        )

    def wait(self, launched: LaunchedStep) -> tuple[list[int], Logprobs | None]:
        """The tokens of the rows that sample and of their drafts, and any logprobs."""
        step = launched.step
        with self.stopwatch("wait"):
            result = np.asarray(launched.result)
            logprobs = launched.logprobs and jax.device_get(launched.logprobs)
            if launched.scores:
                launched.scores.deliver()
            if launched.routes:
                launched.routes.deliver()
            if launched.predicted is not None:
                predicted = np.asarray(launched.predicted)[:, : step.depth].tolist()
                for sample, own in zip(step.sampling, predicted, strict=False):
                    sample.predicted = own
        return result[: len(step.sampling) + step.num_drafts].tolist(), logprobs

    def free_state(self) -> None:
        for array in jax.tree.leaves(jax.block_until_ready(self.state)):
            array.delete()

    def allocate_state(self) -> None:
        with contextlib.ExitStack() as stack:
            for device in self._devices:
                stack.enter_context(sparing_the_driver(device))
            self.state: State = jax.block_until_ready(self.programs.empty_state())
        for device in self._devices:
            keep_free(device, self._plan.overhead.peak + self._plan.autotuning)

    def save(self, blocks: list[int]) -> jax.Array:
        piece = self._run(program_keys.SAVE_BLOCKS, np.array(blocks, np.int32))
        return self._to_host(piece, self.programs.pool_sharding)

    def restore(self, piece: jax.Array, blocks: list[int]) -> None:
        piece = jax.device_put(piece, self.programs.pool_sharding)
        self._restore(program_keys.RESTORE_BLOCKS, np.array(blocks, np.int32), piece)

    def save_state(self, slot: int) -> Any:
        own = self._run(program_keys.SAVE_STATE, np.int32(slot))
        return self._to_host(own, self.programs.recurrent_sharding)

    def restore_state(self, state: Any, slot: int) -> None:
        own = jax.device_put(state, self.programs.recurrent_sharding)
        self._restore(program_keys.RESTORE_STATE, np.int32(slot), own)

    def _to_host(self, arrays: Any, sharding: jax.sharding.Sharding) -> Any:
        """Waits for the copy, as `_restore` does, or the pieces would pile up on the device."""
        host = sharding.with_memory_kind("pinned_host")
        with self.stopwatch("wait"):
            return jax.block_until_ready(jax.device_put(arrays, host))

    def _restore(self, key: ProgramKey, where: Any, arrays: Any) -> None:
        self._run(key, where, arrays)
        with self.stopwatch("wait"):
            self.state.pool.block_until_ready()

    def _copy_states(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            self._run(program_keys.COPY_STATE, np.int32(source), np.int32(target))

    def _launch_draft_layer(self, forward: ForwardPass) -> jax.Array | None:
        step, computed = forward.step, forward.result.computed
        if computed is None:
            return None
        following, reserved = np.zeros((2, len(computed.placement.samples)), np.int32)
        reserved[: len(step.sampling)] = [sample.num_reserved for sample in step.sampling]
        for row, (sample, _, end) in enumerate(step.chunks, len(step.decodes)):
            following[row] = sample.token_ids[min(end, len(sample.token_ids) - 1)]
        inputs = computed, following, reserved, np.int32(step.depth)
        return jax.copy_to_host_async(self._run(forward.key._replace(kind="draft"), *inputs))

    def _pack(self, shape: BatchShape, step: ScheduledStep[Sample]) -> np.ndarray:
        """Table entries that the step has no room for, as after a cache hit, go up ahead of it."""
        entries = table_entries(step, len(self._plan.layout.groups))
        while max(map(len, entries)) > shape.pages:
            ahead = self.programs.batch_shape(program_keys.SET_PAGES)
            self._run(
                program_keys.SET_PAGES,
                ahead.pack(ScheduledStep(0), [x[: ahead.pages] for x in entries]),
            )
            entries = [x[ahead.pages :] for x in entries]
        return shape.pack(step, entries)

    def _kind(self, step: ScheduledStep[Sample]) -> str:
        if step.drafts is not None:
            return "verify"
        if not step.decodes and all(chunk.start == 0 for chunk in step.chunks):
            return "prefill"
        is_decode = step.tokens == step.rows and self._plan.config.decode_fast_path
        return "decode" if is_decode and not step.scored else "mixed"

    def _launch_routes(self, step: ScheduledStep[Sample], experts: Any) -> StepRoutes | None:
        if experts is None:
            return None
        wanted, places = [], []
        drafts = np.zeros(len(step.slots), int) if step.drafts is None else step.drafts
        for row in np.flatnonzero(self._records_routes[step.slots]).tolist():
            length = step.lengths.item(row)
            wanted.append(
                (row + drafts[:row].sum(), PromptChunk(step.decodes[row], length - 1, length))
            )
        starts = itertools.accumulate(
            (x.end - x.start for x in step.chunks), initial=len(step.decodes)
        )
        for at, (sample, start, end) in [*wanted, *zip(starts, step.chunks, strict=False)]:
            if sample.routes:
                places += [(at + offset, x) for offset, x in sample.routes.places(start, end)]
        return StepRoutes(jax.copy_to_host_async(experts), places) if places else None

    def _usable(self, key: ProgramKey) -> ProgramKey:
        return self.programs.ready_in_place_of(key) if self.pads_while_compiling else key

    def _take_slot(self, sample: Sample) -> None:
        settings = Options.of(sample)
        args = {**self._default_args, **(sample.request.params.processor_args or {})}
        packed_args = np.array([*args.values()], np.float32).view(np.int32)
        self._options[sample.slot] = np.append(settings.pack(), packed_args)
        self._records_routes[sample.slot] = sample.routes is not None
        self._ranks[sample.slot] = sample.logprobs.k if sample.logprobs else -1
        if settings.variant == Variant.PENALTIES:
            tables = options.token_tables(sample, self._vocab_size)
            self._run(program_keys.LOAD_TOKEN_TABLES, np.int32(sample.slot), *tables)
        if self._plan.config.logits_processors:
            history = np.zeros(self.state.history.shape[1], np.int32)
            history[: len(sample.token_ids)] = sample.token_ids
            self._run(program_keys.LOAD_HISTORY, np.int32(sample.slot), history)

    def _upload_masks(self, samples: list[Sample], slots: np.ndarray) -> None:
        """Only those of the constrained rows go up, in pieces of one size."""
        rows = np.flatnonzero(self._options[slots, options.CONSTRAINED])
        if not len(rows):
            return
        size, words = self.programs.masks_shape
        padded = np.append(slots[rows], np.full(-len(rows) % size, NO_SLOT)).astype(np.int32)
        constraints = [_caught_up_constraint(samples[row]) for row in rows.tolist()]
        masks = allowed_tokens(constraints, (len(padded), words))
        for piece in zip(padded.reshape(-1, size), masks.reshape(-1, size, words), strict=True):
            self._run(program_keys.LOAD_MASKS, *piece)

    def _sample(
        self, key: ProgramKey, last_hidden: LastHidden, with_logprobs: bool
    ) -> tuple[jax.Array, Logprobs | None]:
        tokens, logprobs = self._run(key, last_hidden, self._device_options)
        with self.stopwatch("dispatch"):
            return jax.copy_to_host_async((tokens, logprobs if with_logprobs else None))

    def _score(self, start: np.int32, next_ids: np.ndarray) -> Logprobs:
        return jax.copy_to_host_async(self._run(program_keys.SCORE, start, next_ids))

    def _run(self, key: ProgramKey, *inputs: Any) -> Any:
        if key not in self.programs:
            with self.stopwatch("compile"):
                self.programs.compile(key)
        try:
            with self.stopwatch("dispatch"):
                self.state, result = self.programs[key](self.weights.arrays, self.state, *inputs)
        except (RuntimeError, ValueError) as error:
            if self.weights.are_whole:
                raise
            raise RuntimeError(DONATED_MID_STEP) from error
        return result


def _caught_up_constraint(sample: Sample) -> Constraint:
    """The sample's constraint, after all its tokens so far."""
    request = sample.request
    assert request.constraint is not None
    sample.constraint = sample.constraint or request.constraint()
    sample.constraint.follow(sample.token_ids, len(request.prompt_ids))
    return sample.constraint
