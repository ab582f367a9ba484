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
        self._decodes: Decodes[S] = Decodes(max_requests)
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

    def confirm(self, step: ScheduledStep[S], accepted: list[int]) -> None:
        """Takes the number of each decode's drafts that were right, once it has those tokens."""
        assert step.drafts is not None
        decodes = self._decodes
        self.accepted_tokens += sum(accepted)
        for sequence, drafts, count in zip(
            step.decodes, step.drafts.tolist(), accepted, strict=True
        ):
            if not drafts or step.number <= sequence.discarded_through:
                continue
            if sequence not in decodes:  # It was preempted meanwhile.
                sequence.length += count
                continue
            decodes.unconfirmed[sequence.slot] -= drafts
            decodes.lengths[sequence.slot] += count
            self.kv_cache.insert(decodes.visit(sequence.slot))
            self.kv_cache.free_behind_window(sequence)

    def schedule(
        self, speculate: Callable[[ScheduledStep[S]], np.ndarray | None] | None = None
    ) -> ScheduledStep[S]:
        """The next step. It is empty only if nothing can run before results arrive.

        `speculate` gives the drafts that it wants for each of a step's decodes, if any.
        """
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
            if speculate and (wanted := speculate(step)) is not None:
                self._add_drafts(step, wanted)
        if self.kv_cache.states:
            self.kv_cache.states.unwritten.clear()
        while self._advanced:  # Only now, or a chunk could overwrite what another one reads.
            self.kv_cache.free_behind_window(self._advanced.popleft())
        return step

    def _make_room_for_decodes(self) -> np.ndarray:
        """Returns the slots of the decodes that are left."""
        decodes = self._decodes
        slots = decodes.unfinished()
        is_short = (decodes.lengths + decodes.unconfirmed > decodes.reserved)[slots]
        if not is_short.any():
            return slots
        for sequence in [decodes.visit(slot) for slot in slots[is_short].tolist()]:
            unconfirmed = decodes.unconfirmed.item(sequence.slot)
            length = sequence.length + unconfirmed
            while sequence in self.running and self._extend(sequence, length) < length:
                if unconfirmed:
                    break  # It sits this step out, since it may not need the page.
                self._preempt(next(reversed(self.running)))
        slots = decodes.unfinished()
        return slots[(decodes.lengths + decodes.unconfirmed <= decodes.reserved)[slots]]

    def _add_decodes(self, step: ScheduledStep[S], slots: np.ndarray) -> None:
        decodes = self._decodes
        step.slots = slots = slots[: self.max_tokens - step.tokens]
        step.lengths = lengths = decodes.lengths[slots]
        step.unconfirmed = decodes.unconfirmed[slots]
        step.decodes = decodes.sequences[slots].tolist()
        step.sampling[:0] = step.decodes
        decodes.lengths[slots] = lengths + 1
        step.ending += decodes.sequences[slots[(decodes.lengths == decodes.limits)[slots]]].tolist()
        turns = self.kv_cache.turns_pages[lengths % self.layout.page_size]
        for slot in slots[turns | decodes.has_new_pages[slots]].tolist():
            self._turn_pages(step, decodes.visit(slot))

    def _add_drafts(self, step: ScheduledStep[S], wanted: np.ndarray) -> None:
        """Drafts take only pages that are available, and preempt nobody."""
        decodes, drafts = self._decodes, np.zeros(len(wanted), np.int32)
        budget = self.max_tokens - step.tokens
        for row in np.flatnonzero(wanted).tolist():
            slot, unconfirmed = step.slots.item(row), step.unconfirmed.item(row)
            sequence, longest = decodes.visit(slot), step.lengths.item(row) + unconfirmed
            # A windowed group's table has room for `max_tokens` beside the window.
            most = min(wanted.item(row), budget, self.max_tokens - 1 - unconfirmed)
            drafts[row] = (
                self._extend(sequence, min(longest + most, sequence.max_length - 1)) - longest
            )
            budget -= drafts.item(row)
            if sequence.new_pages:
                self._turn_pages(step, sequence)
        if drafts.any():
            step.drafts = drafts
            decodes.unconfirmed[step.slots] += drafts
            self.drafted_tokens += step.num_drafts

    def _extend(self, sequence: S, tokens: int) -> int:
        """As `KVCacheManager.extend`, for a decode."""
        reached = self.kv_cache.extend(sequence, tokens)
        self._decodes.reserved[sequence.slot] = sequence.num_reserved
        self._decodes.has_new_pages[sequence.slot] = bool(sequence.new_pages)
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
                self._turn_pages(step, sequence)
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
        self._decodes.add(sequence)
        if sequence.length == sequence.max_length:
            step.ending.append(sequence)

    def _prompts(self, step: ScheduledStep[S]) -> Iterator[S]:
        """Unfinished prompts, then newcomers, each admitted only when it is asked for."""
        yield from list(self._unfinished_prompts)
        while self.waiting and self.slots.available and not self.admission.is_hopeless:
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
            if start.state_slot is not None:
                step.state_loads.append((start.state_slot, sequence.slot))
            if not sequence.preempted:
                sequence.num_reused = start.tokens
                self.cached_prompt_tokens += start.tokens
            self.peak_running = max(self.peak_running, len(self.running))
            step.newcomers.append(sequence)
            yield sequence

    def _turn_pages(self, step: ScheduledStep[S], sequence: S) -> None:
        step.new_pages += [(sequence.slot, page) for page in sequence.new_pages]
        sequence.new_pages = []
        self._decodes.has_new_pages[sequence.slot] = False
        self.kv_cache.insert(sequence)
        self._advanced.append(sequence)

    def _score(self, step: ScheduledStep[S], sequence: S) -> None:
        if scoring := sequence.scoring:
            positions = range(scoring.num_scheduled, min(sequence.num_scheduled, scoring.end))
            if positions:
                step.scored[sequence], scoring.num_scheduled = positions, positions.stop

    def _preempt(self, sequence: S, may_swap: bool = True) -> None:
        # With drafts in flight, the host cannot know how many tokens a recurrent state has.
        is_unsure = sequence in self._decodes and self._decodes.unconfirmed[sequence.slot] > 0
        self._decodes.discard(sequence)  # First, to bring its counts up to date.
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
        self._decodes.discard(sequence)
        self.admission.leave(sequence)
        self.slots.release([sequence.slot])
        self.kv_cache.release(sequence)
        sequence.slot = -1
