"""Turns steps into calls of the compiled programs, and holds the device's state between them."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from cbjax.execution import keys, options
from cbjax.execution.batch import BatchShape, table_entries
from cbjax.execution.buckets import smallest_holding
from cbjax.execution.keys import Key
from cbjax.execution.options import Options, Variant
from cbjax.execution.programs import Programs
from cbjax.execution.steps import Ends
from cbjax.models.decoder import Decoder
from cbjax.planning.plan import Plan
from cbjax.request import Sample
from cbjax.scheduling.sequence import STEP_KINDS, Step, StepKind
from cbjax.stopwatch import Stopwatch


@dataclasses.dataclass(frozen=True)
class Launch:
    """A step on its way through the device. `result` holds tokens if any row samples."""

    step: Step[Sample]
    result: jax.Array


class Runner:
    def __init__(self, model: Decoder, plan: Plan, device: Any) -> None:
        self.programs = Programs(model, plan, device)
        self.steps: dict[str, int] = dict.fromkeys(STEP_KINDS, 0)
        self.computed_tokens = self.padding_tokens = 0
        self.stopwatch = Stopwatch()
        self._plan, self._vocab_size = plan, model.config.vocab_size
        self._upload = functools.partial(jax.device_put, device=self.programs.sharding)
        self._weights = self._upload(jax.tree.leaves(model))
        self.state = jax.jit(self.programs.empty_state, out_shardings=self.programs.sharding)()
        # By slot. The device gets a new copy only when a slot changes hands.
        self._options = np.zeros((plan.max_requests, len(Options._fields)), np.int32)
        self._device_options = self._upload(self._options.copy())

    def launch(self, step: Step[Sample]) -> Launch:
        """Dispatches a step without waiting for it."""
        for sample in step.newcomers:
            self._take_slot(sample)
        if step.newcomers:
            self._device_options = self._upload(self._options.copy())

        kind, tokens, buckets = self._kind(step), step.tokens, self._plan.buckets
        size = smallest_holding(buckets.decodes if kind == "decode" else buckets.tokens, tokens)
        self.steps[kind] += 1
        self.computed_tokens += tokens
        self.padding_tokens += size - tokens

        key = Key(kind, size)
        packed, head = self._pack(self.programs.batch_shape(key), step), self._head(step)
        ends = self._run(key, packed)
        return Launch(step, self._sample(head, ends) if head else ends.slots)

    def wait(self, launch: Launch) -> list[int]:
        """The tokens of the rows that sample."""
        with self.stopwatch("wait"):
            result = np.asarray(launch.result)
        return result[: len(launch.step.sampling)].tolist()

    def save(self, blocks: list[int]) -> jax.Array:
        """Waits for the copy, as `restore` does, or the pieces would pile up on the device."""
        piece = self._run(keys.SAVE_BLOCKS, np.array(blocks, np.int32))
        host = self.programs.sharding.with_memory_kind("pinned_host")
        with self.stopwatch("wait"):
            return jax.device_put(piece, host).block_until_ready()

    def restore(self, piece: jax.Array, blocks: list[int]) -> None:
        self._run(keys.RESTORE_BLOCKS, np.array(blocks, np.int32), self._upload(piece))
        with self.stopwatch("wait"):
            self.state.pool.block_until_ready()

    def _pack(self, shape: BatchShape, step: Step[Sample]) -> np.ndarray:
        """Table entries that the step has no room for, as after a cache hit, go up ahead of it."""
        entries = table_entries(step, len(self._plan.layout.groups))
        while max(map(len, entries)) > shape.pages:
            ahead = self.programs.batch_shape(keys.SET_PAGES)
            self._run(keys.SET_PAGES, ahead.pack(Step(0), [x[: ahead.pages] for x in entries]))
            entries = [x[ahead.pages :] for x in entries]
        return shape.pack(step, entries)

    def _kind(self, step: Step[Sample]) -> StepKind:
        if not step.decodes and all(chunk.start == 0 for chunk in step.chunks):
            return "prefill"
        is_decode = step.tokens == step.rows and self._plan.config.decode_fast_path
        return "decode" if is_decode else "mixed"

    def _take_slot(self, sample: Sample) -> None:
        settings = Options.of(sample)
        self._options[sample.slot] = settings.pack()
        if settings.variant == Variant.EVERYTHING:
            tables = options.token_tables(sample, self._vocab_size)
            self._run(keys.LOAD_TOKEN_TABLES, np.int32(sample.slot), *tables)
        if self._plan.config.logits_processors:
            history = np.zeros(self.state.history.shape[1], np.int32)
            history[: len(sample.token_ids)] = sample.token_ids
            self._run(keys.LOAD_HISTORY, np.int32(sample.slot), history)

    def _head(self, step: Step[Sample]) -> Key | None:
        """The cheapest program that serves all the rows that sample."""
        if not step.sampling:
            return None
        variants, prompts = self._options[:, options.VARIANT], step.sampling[len(step.decodes) :]
        needs = [
            variants[step.slots].max(initial=0),
            *(variants[sample.slot] for sample in prompts),
        ]
        variant = Variant(int(max(needs)))
        return Key(variant, smallest_holding(self._plan.buckets.sampled, len(step.sampling)))

    def _sample(self, head: Key, ends: Ends) -> jax.Array:
        tokens = self._run(head, ends, self._device_options)
        with self.stopwatch("dispatch"):
            tokens.copy_to_host_async()
        return tokens

    def _run(self, key: Key, *inputs: Any) -> Any:
        if key not in self.programs:
            with self.stopwatch("compile"):
                self.programs.compile(key)
        with self.stopwatch("dispatch"):
            self.state, result = self.programs[key](self._weights, self.state, *inputs)
        return result
