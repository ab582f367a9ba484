"""Continuous batching: who runs in each step, and who gives way when pages run out.

Every sequence fits the pool alone and the oldest is never preempted, so the oldest always
advances. Nothing here reads a clock or a salted hash: the same calls give the same batches.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Generic

import numpy as np

from cbjax.scheduling.admission import Admission
from cbjax.scheduling.kv_cache_manager import KVCacheManager
from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.page_pool import Allocator
from cbjax.scheduling.sequence import PromptChunk, S, ScheduledStep
from cbjax.scheduling.swap import HostCache


class Decodes(Generic[S]):
    """The running sequences that are past their prompts, as arrays: a step advances hundreds.

    While a sequence is here, its `num_scheduled` and `length` are as of its last `visit`.
    """

    def __init__(self, slots: int) -> None:
        self.sequences = np.empty(slots, object)
        self.lengths, self.limits = np.zeros((2, slots), np.int32)
        self._slots = np.empty(0, np.intp)  # Oldest first.

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, sequence: S) -> bool:
        return self.sequences[sequence.slot] is sequence

    def add(self, sequence: S) -> None:
        slot = sequence.slot
        self.sequences[slot] = sequence
        self.lengths[slot], self.limits[slot] = sequence.length, sequence.max_length
        self._slots = np.concatenate((self._slots, [slot]))

    def discard(self, sequence: S) -> None:
        if sequence in self:
            self.visit(sequence.slot)
            self.sequences[sequence.slot] = None
            self._slots = self._slots[self._slots != sequence.slot]

    def unfinished(self) -> np.ndarray:
        """The slots of those with a token yet to be scheduled, oldest first."""
        return self._slots[(self.lengths < self.limits)[self._slots]]

    def visit(self, slot: int) -> S:
        sequence = self.sequences[slot]
        sequence.length = self.lengths.item(slot)
        sequence.num_scheduled = sequence.length - 1
        return sequence


class Scheduler(Generic[S]):
    """The scheduler, which chooses each step's rows and preempts when pages run out."""

    def __init__(
        self,
        layout: KVLayout,
        *,
        blocks: int,
        max_tokens: int,
        max_requests: int,
        prefill_first: bool,
        mixed: bool,
        host: HostCache | None = None,
        shares_pages: bool = True,
    ) -> None:
        self.layout = layout
        self.max_tokens = max_tokens
        self.prefill_first = prefill_first
        self.mixed = mixed
        self.kv_cache = KVCacheManager(layout, blocks, host, shares_pages)
        self.admission = Admission(layout, self.kv_cache.pool)
        self.slots = Allocator(max_requests)
        # Ordered sets, oldest first. Everyone running is older than everyone waiting.
        self.running: dict[S, None] = {}
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = self.swaps = self.cached_prompt_tokens = self.peak_running = 0
        self._decodes: Decodes[S] = Decodes(max_requests)
        self._prompts_turn = True
        self._steps = 0
        self._advanced: deque[S] = deque()  # In this step, so their windows may have moved.

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None
        self.kv_cache.register(sequence)

    def remove(self, sequence: S, evict_pages: bool = False) -> None:
        """Takes a sequence out for good. A second call for it raises.

        With `evict_pages`, its KV does not stay in the prefix cache.
        """
        if sequence in self.running:
            self._release(sequence)
        else:
            del self.waiting[sequence]
            self.admission.leave(sequence)
        self.kv_cache.unregister(sequence)
        if evict_pages:
            self.kv_cache.evict(sequence)
        sequence.discarded_through = self._steps

    def start_over(self, sequence: S) -> None:
        """Has a sequence compute all its KV itself, as the youngest of those that have run."""
        self.remove(sequence, evict_pages=True)
        sequence.length = len(sequence.token_ids)
        sequence.scope, sequence.had_cache_hit = object(), False
        self._requeue(sequence)

    def empty_pool(self, keep_swapped: bool) -> None:
        """Preempts everyone, and forgets the cache. No step may be in flight."""
        while self.running:
            self._preempt(next(reversed(self.running)), may_swap=keep_swapped)
        self.kv_cache.pool.clear_cache()
        for sequence in () if keep_swapped else self.waiting:
            self.kv_cache.discard_swapped(sequence)

    def schedule(self) -> ScheduledStep[S]:
        """The next step. It is empty only if nothing can run before results arrive."""
        self._steps += 1
        step: ScheduledStep[S] = ScheduledStep(self._steps)
        decodes = self._make_room_for_decodes()
        if self.prefill_first or (self._prompts_turn and not self.mixed):
            self._add_prompts(step)
            if self.mixed or not step.chunks:
                self._add_decodes(step, decodes)
        else:
            self._add_decodes(step, decodes)
            if self.mixed or not step.decodes:
                self._add_prompts(step)
        if step.rows:
            self._prompts_turn = not step.chunks
        while self._advanced:  # Only now, or a chunk could overwrite what another one reads.
            self.kv_cache.free_behind_window(self._advanced.popleft())
        return step

    def _make_room_for_decodes(self) -> np.ndarray:
        """Returns the slots of the decodes that are left."""
        decodes, preemptions = self._decodes, self.preemptions
        slots = decodes.unfinished()
        at_a_new_page = slots[(decodes.lengths[slots] - 1) % self.layout.page_size == 0]
        for sequence in [decodes.visit(slot) for slot in at_a_new_page.tolist()]:
            length = sequence.length
            while sequence in self.running and self.kv_cache.extend(sequence, length) < length:
                self._preempt(next(reversed(self.running)))
        return slots if self.preemptions == preemptions else decodes.unfinished()

    def _add_decodes(self, step: ScheduledStep[S], slots: np.ndarray) -> None:
        decodes = self._decodes
        step.slots = slots = slots[: self.max_tokens - step.tokens]
        step.lengths = lengths = decodes.lengths[slots]
        step.decodes = decodes.sequences[slots].tolist()
        step.sampling[:0] = step.decodes
        decodes.lengths[slots] = lengths + 1
        step.ending += decodes.sequences[slots[(decodes.lengths == decodes.limits)[slots]]].tolist()
        for slot in slots[self.kv_cache.turns_pages[lengths % self.layout.page_size]].tolist():
            self._turn_pages(step, decodes.visit(slot))

    def _add_prompts(self, step: ScheduledStep[S]) -> None:
        budget, prompts = self.max_tokens - step.tokens, self._prompts(step)
        while budget > 0 and (sequence := next(prompts, None)):
            start = sequence.num_scheduled
            end = self.kv_cache.extend(sequence, min(sequence.length, start + budget))
            if end > start:
                step.chunks.append(PromptChunk(sequence, start, end))
                sequence.num_scheduled, budget = end, budget - (end - start)
                self._turn_pages(step, sequence)
                self._score(step, sequence)
            if end < sequence.length:
                break  # Nobody overtakes a prompt, since they may share its pages.
            step.sampling.append(sequence)
            sequence.length += 1
            self._decodes.add(sequence)
            if sequence.length == sequence.max_length:
                step.ending.append(sequence)

    def _prompts(self, step: ScheduledStep[S]) -> Iterator[S]:
        """Unfinished prompts, then newcomers, each admitted only when it is asked for."""
        unfinished = len(self.running) - len(self._decodes)  # They are the youngest.
        yield from reversed([*itertools.islice(reversed(self.running), unfinished)])
        while self.waiting and self.slots.available and not self.admission.is_hopeless:
            sequence = next(iter(self.waiting))
            if sequence.length > len(sequence.token_ids):
                return  # It was preempted, and its last token is still in flight.
            start = self.kv_cache.match_prefix(sequence)
            if not self.admission.enter(sequence, start.shared_blocks):
                return
            del self.waiting[sequence]
            self.running[sequence] = None
            sequence.token_ids = sequence.token_ids.copy()  # It is about to grow.
            (sequence.slot,) = self.slots.take(1)
            self.kv_cache.allocate(sequence, start)
            self.cached_prompt_tokens += 0 if sequence.preempted else start.tokens
            self.peak_running = max(self.peak_running, len(self.running))
            step.newcomers.append(sequence)
            yield sequence

    def _turn_pages(self, step: ScheduledStep[S], sequence: S) -> None:
        step.new_pages += [(sequence.slot, page) for page in sequence.new_pages]
        sequence.new_pages = []
        self.kv_cache.insert(sequence)
        self._advanced.append(sequence)

    def _score(self, step: ScheduledStep[S], sequence: S) -> None:
        if scoring := sequence.scoring:
            positions = range(scoring.num_scheduled, min(sequence.num_scheduled, scoring.end))
            if positions:
                step.scored[sequence], scoring.num_scheduled = positions, positions.stop

    def _preempt(self, sequence: S, may_swap: bool = True) -> None:
        self._decodes.discard(sequence)  # First, to bring its counts up to date.
        if may_swap:
            self.kv_cache.swap_out(sequence)
        self._release(sequence)
        self._requeue(sequence)
        self.preemptions += 1
        self.swaps += sequence.swapped is not None

    def _requeue(self, sequence: S) -> None:
        sequence.preempted = True
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _release(self, sequence: S) -> None:
        del self.running[sequence]
        self._decodes.discard(sequence)
        self.admission.leave(sequence)
        self.slots.release([sequence.slot])
        self.kv_cache.release(sequence)
        sequence.slot = -1
