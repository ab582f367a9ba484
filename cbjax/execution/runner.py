"""`Runner`: from scheduled steps to calls of the compiled programs."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from cbjax.execution.batch import BatchShape, table_entries
from cbjax.execution.features.catalog import features_of
from cbjax.execution.features.feature import Delivery, ForwardPass
from cbjax.execution.placement import LastHidden
from cbjax.execution.programs import Programs
from cbjax.execution.sampler.options import OptionTable
from cbjax.execution.state import State
from cbjax.execution.weights import Weights
from cbjax.models.protocol import Module, config_of
from cbjax.parallel.meshes import put
from cbjax.planning.buckets import smallest_holding
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey, StepKind, Task, step_key
from cbjax.request import Logprobs, Sample
from cbjax.scheduling.sequence import ScheduledStep
from cbjax.utils.allocator import keep_free, sparing_the_driver
from cbjax.utils.stopwatch import Stopwatch

DONATED_MID_STEP = (
    "its weights were donated in the middle of a step; call sleep() before a training step that "
    "donates them, and update_weights after it"
)


@dataclasses.dataclass(frozen=True)
class LaunchedStep:
    """A step that has been dispatched in full. If no row samples, `tokens` only marks its end."""

    step: ScheduledStep[Sample]
    tokens: jax.Array
    logprobs: Logprobs | None
    deliveries: list[Delivery]


class Runner:
    """The model runner, which runs steps on the device and holds the state between them.

    Attributes:
        pads_while_compiling: Has a step take a larger program that is ready, and not wait for its
            own. Timing then decides the program, and so perhaps the last bits of the logits.
    """

    state: State

    def __init__(self, model: Module, weights: Weights, plan: Plan, mesh: Mesh) -> None:
        self.programs = Programs(model, plan, mesh)
        self.weights = weights
        self.pads_while_compiling = False
        self.steps = dict.fromkeys(StepKind, 0)
        self.computed_tokens = 0
        self.padding_tokens = 0
        self.stopwatch = Stopwatch()
        self._plan = plan
        self._devices = mesh.local_devices
        self._features = features_of(plan, config_of(model))
        self._options = OptionTable(plan.config, plan.max_requests)
        self.allocate_state()
        self._upload_options()

    def launch_forward(self, step: ScheduledStep[Sample]) -> ForwardPass:
        """Dispatches a step's forward pass, without waiting for it."""
        if step.admitted:
            self._admit(step.admitted)
        for feature in self._features:
            feature.before_forward(self, step)
        kind = self._kind(step)
        tokens = step.tokens
        key = self._usable(step_key(kind, tokens, self._plan.buckets))
        self.steps[kind] += 1
        self.computed_tokens += tokens
        self.padding_tokens += key.size - tokens

        result = self.run(key, self._pack(self.programs.builder.batch_shape(key), step))
        slots = step.slots
        if finished_prompts := step.sampling[len(step.decodes) :]:
            slots = np.append(slots, [sample.slot for sample in finished_prompts])
        return ForwardPass(step, key, result, slots)

    def launch_sampler(self, forward: ForwardPass) -> LaunchedStep:
        """Dispatches the rest of a step. The tokens of the step before have to be on the host."""
        step = forward.step
        for feature in self._features:
            feature.before_sampler(self, forward)

        # If no row samples, any result of the forward pass will do for `wait` to wait on.
        tokens = forward.result.last_hidden.slots
        logprobs = None
        if step.sampling:
            variant, with_logprobs = self._options.needs_of(forward.slots)
            rows = len(forward.slots) + step.num_drafts
            key = ProgramKey(variant, smallest_holding(self._plan.buckets.sampled, rows))
            last_hidden = forward.result.last_hidden
            tokens, logprobs = self._sample(self._usable(key), last_hidden, with_logprobs)

        deliveries = []
        for feature in self._features:
            if delivery := feature.after_sampler(self, forward):
                deliveries.append(delivery)
        return LaunchedStep(step, tokens, logprobs, deliveries)

    def wait(self, launched: LaunchedStep) -> tuple[list[int], Logprobs | None]:
        """Waits for a step. Returns the tokens that it sampled, and their logprobs if wanted."""
        with self.stopwatch("wait"):
            tokens = np.asarray(launched.tokens)
            logprobs = launched.logprobs and jax.device_get(launched.logprobs)
            for delivery in launched.deliveries:
                delivery.deliver()
        rows = len(launched.step.sampling) + launched.step.num_drafts
        return tokens[:rows].tolist(), logprobs

    def run(self, key: ProgramKey, *inputs: object) -> Any:
        """Dispatches a program on the weights and the state, and returns its result."""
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

    def drop_cached(self) -> None:
        """Has the features forget what they computed with the old state or the old weights."""
        for feature in self._features:
            feature.drop_cached()

    def allocate_state(self) -> None:
        self.drop_cached()
        with contextlib.ExitStack() as stack:
            for device in self._devices:
                stack.enter_context(sparing_the_driver(device))
            self.state = jax.block_until_ready(self.programs.empty_state())
        for device in self._devices:
            keep_free(device, self._plan.overhead.peak + self._plan.autotuning)

    def free_state(self) -> None:
        for array in jax.tree.leaves(jax.block_until_ready(self.state)):
            array.delete()

    def _admit(self, samples: list[Sample]) -> None:
        """Fills in the slots that these samples have just taken."""
        for sample in samples:
            self._options.set(sample)
            for feature in self._features:
                feature.admit(self, sample)
        self._upload_options()

    def _upload_options(self) -> None:
        self._device_options = put(self._options.rows.copy(), self.programs.builder.replicated)

    def _kind(self, step: ScheduledStep[Sample]) -> StepKind:
        if step.num_drafts:
            return StepKind.VERIFY
        if not step.decodes and all(chunk.start == 0 for chunk in step.chunks):
            return StepKind.PREFILL
        has_one_token_a_row = step.tokens == step.rows
        # A new sample may share a page that this step writes, which a decode step does not order.
        only_decodes = has_one_token_a_row and not step.admitted and not step.scored
        if only_decodes and self._plan.config.decode_fast_path:
            return StepKind.DECODE
        return StepKind.MIXED

    def _usable(self, key: ProgramKey) -> ProgramKey:
        return self.programs.ready_in_place_of(key) if self.pads_while_compiling else key

    def _pack(self, shape: BatchShape, step: ScheduledStep[Sample]) -> np.ndarray:
        """Packs a step. Table entries that do not fit, as after a cache hit, go up ahead of it."""
        entries = table_entries(step, len(self._plan.layout.groups))
        while max(map(len, entries)) > shape.pages:
            key = ProgramKey(Task.SET_PAGES)
            only_pages = self.programs.builder.batch_shape(key)
            first = [of_group[: only_pages.pages] for of_group in entries]
            entries = [of_group[only_pages.pages :] for of_group in entries]
            self.run(key, only_pages.pack(ScheduledStep(0), first))
        return shape.pack(step, entries)

    def _sample(
        self, key: ProgramKey, last_hidden: LastHidden, with_logprobs: bool
    ) -> tuple[jax.Array, Logprobs | None]:
        tokens, logprobs = self.run(key, last_hidden, self._device_options)
        with self.stopwatch("dispatch"):
            return jax.copy_to_host_async((tokens, logprobs if with_logprobs else None))
