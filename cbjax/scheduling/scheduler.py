"""Continuous batching: who runs in each step, and who gives way when pages run out.

Every sequence fits the pool alone and the oldest is never preempted, so the oldest always
advances. Nothing here reads a clock or a salted hash: the same calls give the same batches.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Generic

import numpy as np

from cbjax.scheduling.admission import Admission
from cbjax.scheduling.decodes import Decodes
from cbjax.scheduling.kv_cache_manager import KVCacheManager
from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.page_pool import Allocator
from cbjax.scheduling.sequence import PromptChunk, S, ScheduledStep
from cbjax.scheduling.swap import HostCache


class Scheduler(Generic[S]):
    """The scheduler, which chooses each step's rows and preempts when pages run out.

    A model with recurrent layers has `state_slots`, those in which states can be kept.
    """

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
        state_slots: range | None = None,
    ) -> None:
        self.layout = layout
        self.max_tokens = max_tokens
        self.prefill_first = prefill_first
        self.mixed = mixed
        self.kv_cache = KVCacheManager(layout, blocks, host, state_slots)
        self.admission = Admission(layout, self.kv_cache.pool)
        self.slots = Allocator(max_requests)
        # Ordered sets, oldest first. Everyone running is older than everyone waiting.
        self.running: dict[S, None] = {}
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = self.swaps = self.cached_prompt_tokens = self.peak_running = 0
        self.decodes: Decodes[S] = Decodes(max_requests)
        self._unfinished_prompts: dict[S, None] = {}
        self.drafted_tokens = self.accepted_tokens = 0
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
        self.kv_cache.clear_cache()
        for sequence in () if keep_swapped else self.waiting:
            self.kv_cache.discard_swapped(sequence)

    def schedule(
        self, add_drafts: Callable[[ScheduledStep[S]], None] | None = None
    ) -> ScheduledStep[S]:
        """Chooses the next step. It is empty only if nothing can run before results arrive."""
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
            if add_drafts:
                add_drafts(step)
        if self.kv_cache.states:
            self.kv_cache.states.unwritten.clear()
        while self._advanced:  # Only now, or a chunk could overwrite what another one reads.
            self.kv_cache.free_behind_window(self._advanced.popleft())
        return step

    def _make_room_for_decodes(self) -> np.ndarray:
        """Returns the slots of the decodes that are left."""
        decodes = self.decodes
        slots = decodes.unfinished()
        is_short = (decodes.lengths + decodes.unconfirmed > decodes.reserved)[slots]
        if not is_short.any():
            return slots
        for sequence in [decodes.synced(slot) for slot in slots[is_short].tolist()]:
            unconfirmed = decodes.unconfirmed.item(sequence.slot)
            length = sequence.length + unconfirmed
            while sequence in self.running and self.extend_decode(sequence, length) < length:
                if unconfirmed:
                    break  # It sits this step out, since it may not need the page.
                self._preempt(next(reversed(self.running)))
        slots = decodes.unfinished()
        return slots[(decodes.lengths + decodes.unconfirmed <= decodes.reserved)[slots]]

    def _add_decodes(self, step: ScheduledStep[S], slots: np.ndarray) -> None:
        decodes = self.decodes
        step.slots = slots = slots[: self.max_tokens - step.tokens]
        step.lengths = lengths = decodes.lengths[slots]
        step.decodes = decodes.sequences[slots].tolist()
        step.sampling[:0] = step.decodes
        decodes.lengths[slots] = lengths + 1
        step.ending += decodes.sequences[slots[(decodes.lengths == decodes.limits)[slots]]].tolist()
        turns = self.kv_cache.publishes_at[lengths % self.layout.page_size]
        for slot in slots[turns | decodes.has_new_pages[slots]].tolist():
            self.publish_pages(step, decodes.synced(slot))

    def extend_decode(self, sequence: S, tokens: int) -> int:
        """As `KVCacheManager.extend`, for a decode."""
        reached = self.kv_cache.extend(sequence, tokens)
        self.decodes.reserved[sequence.slot] = sequence.num_reserved
        self.decodes.has_new_pages[sequence.slot] = bool(sequence.new_pages)
        return reached

    def _add_prompts(self, step: ScheduledStep[S]) -> None:
        budget, prompts = self.max_tokens - step.tokens, self._prompts(step)
        unfinished: list[PromptChunk[S]] = []
        while budget > 0 and (sequence := next(prompts, None)):
            start = sequence.num_scheduled
            reached = self.kv_cache.extend(sequence, min(sequence.length, start + budget))
            stop = self.kv_cache.state_stop(sequence, reached)
            end = stop or reached
            if end > start:
                chunks = step.chunks if end == sequence.length else unfinished
                chunks.append(PromptChunk(sequence, start, end))
                sequence.num_scheduled, budget = end, budget - (end - start)
                self.publish_pages(step, sequence)
                self._score(step, sequence)
            if stop:
                step.state_saves.append((sequence.slot, self.kv_cache.keep_state(sequence)))
            if reached < sequence.length:
                break  # Nobody overtakes a prompt that lacks pages, since they may share them.
            if end == sequence.length:
                self._begin_decoding(step, sequence)
        step.chunks += unfinished

    def _begin_decoding(self, step: ScheduledStep[S], sequence: S) -> None:
        step.sampling.append(sequence)
        sequence.length += 1
        del self._unfinished_prompts[sequence]
        self.decodes.add(sequence)
        if sequence.length == sequence.max_length:
            step.ending.append(sequence)

    def _prompts(self, step: ScheduledStep[S]) -> Iterator[S]:
        """Unfinished prompts, then newcomers, each admitted only when it is asked for."""
        yield from list(self._unfinished_prompts)
        while self.waiting and self.slots.available and not self.admission.is_blocked:
            sequence = next(iter(self.waiting))
            if sequence.length > len(sequence.token_ids):
                return  # It was preempted, and its last token is still in flight.
            start = self.kv_cache.match_prefix(sequence)
            if start.has_better_soon or not self.admission.enter(sequence, start.shared_blocks):
                return
            del self.waiting[sequence]
            self.running[sequence] = self._unfinished_prompts[sequence] = None
            sequence.token_ids = sequence.token_ids.copy()  # It is about to grow.
            (sequence.slot,) = self.slots.take(1)
            self.kv_cache.allocate(sequence, start)
            sequence.cached_state_slot = start.state_slot
            if not sequence.preempted:
                sequence.num_reused = start.tokens
                self.cached_prompt_tokens += start.tokens
            self.peak_running = max(self.peak_running, len(self.running))
            step.admitted.append(sequence)
            yield sequence

    def publish_pages(self, step: ScheduledStep[S], sequence: S) -> None:
        step.new_pages += [(sequence.slot, page) for page in sequence.new_pages]
        sequence.new_pages = []
        self.decodes.has_new_pages[sequence.slot] = False
        self.kv_cache.insert(sequence)
        self._advanced.append(sequence)

    def _score(self, step: ScheduledStep[S], sequence: S) -> None:
        if scoring := sequence.scoring:
            positions = range(scoring.num_scheduled, min(sequence.num_scheduled, scoring.end))
            if positions:
                step.scored[sequence], scoring.num_scheduled = positions, positions.stop

    def _preempt(self, sequence: S, may_swap: bool = True) -> None:
        # With drafts in flight, the host cannot know how many tokens a recurrent state has.
        is_unsure = sequence in self.decodes and self.decodes.unconfirmed[sequence.slot] > 0
        self.decodes.discard(sequence)  # First, to bring its counts up to date.
        if may_swap and not (is_unsure and self.kv_cache.states):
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
        self._unfinished_prompts.pop(sequence, None)
        self.decodes.discard(sequence)
        self.admission.leave(sequence)
        self.slots.release([sequence.slot])
        self.kv_cache.release(sequence)
        sequence.slot = -1
