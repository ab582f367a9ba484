"""Continuous batching: which sequences run in each step, and which are preempted.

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
from cbjax.scheduling.step_sizes import StepSizes
from cbjax.scheduling.swap import HostCache


class Scheduler(Generic[S]):
    """The scheduler, which chooses each step's rows and preempts when pages run out.

    Args:
        prefill_first: Gives prompts the token budget ahead of decodes.
        mixed: Allows prompts and decodes in one step.
        host: The host memory to swap preempted sequences to, if any.
        state_slots: For a model with recurrent layers, the slots for cached states.
        sizes: The buckets that steps are padded to, for cutting chunks to fit them.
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
        sizes: StepSizes | None = None,
    ) -> None:
        self.layout = layout
        self.max_tokens = max_tokens
        self.prefill_first = prefill_first
        self.mixed = mixed
        self.sizes = sizes
        self.kv_cache = KVCacheManager(layout, blocks, host, state_slots)
        self.admission = Admission(layout, self.kv_cache.pool)
        self.slots = Allocator(max_requests)
        # Ordered sets, oldest first. Every running sequence is older than every waiting one.
        self.running: dict[S, None] = {}
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        self.swaps = 0
        self.cached_prompt_tokens = 0
        self.peak_running = 0
        self.decodes: Decodes[S] = Decodes(max_requests)
        self._unfinished_prompts: dict[S, None] = {}
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._prompts_turn = True
        self._steps = 0
        # The sequences whose sliding windows may have moved in this step.
        self._advanced: deque[S] = deque()

    def add(self, sequence: S) -> None:
        """Puts a new sequence at the back of the waiting queue."""
        self.waiting[sequence] = None
        self.kv_cache.register(sequence)

    def remove(self, sequence: S, evict_pages: bool = False) -> None:
        """Removes a sequence for good. Raises `KeyError` if the sequence is already gone.

        With `evict_pages`, the sequence's KV does not stay in the prefix cache.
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
        """Requeues a sequence at the front, to recompute all its KV without the prefix cache."""
        self.remove(sequence, evict_pages=True)
        sequence.length = len(sequence.token_ids)
        sequence.scope = object()
        sequence.had_cache_hit = False
        self._requeue(sequence)

    def empty_pool(self, keep_swapped: bool) -> None:
        """Preempts every sequence, and clears the prefix cache. No step may be in flight."""
        while self.running:
            self._preempt(next(reversed(self.running)), may_swap=keep_swapped)
        self.kv_cache.clear_cache()
        if not keep_swapped:
            for sequence in self.waiting:
                self.kv_cache.discard_swapped(sequence)

    def span_update(self) -> None:
        """Has the sequences that are past their prompts keep their KV under new weights.

        All others start again, in a new epoch of the prefix cache. The old epoch's pages stay until
        they are evicted, since a swapped sequence needs those that it shared. No step may be in
        flight.
        """
        self.kv_cache.weights_epoch += 1
        for sequence in reversed(list(self._unfinished_prompts)):
            self._preempt(sequence, may_swap=False)
        for sequence in self.running:
            if sequence.spans_from is None:
                sequence.spans_from = self.decodes.synced(sequence.slot).num_scheduled
        for sequence in self.waiting:
            swapped_tokens = sequence.swapped.tokens if sequence.swapped else 0
            if swapped_tokens < sequence.prompt_length:
                self.kv_cache.renew(sequence)
            elif sequence.spans_from is None:
                sequence.spans_from = swapped_tokens

    def schedule(
        self, add_drafts: Callable[[ScheduledStep[S]], None] | None = None
    ) -> ScheduledStep[S]:
        """Chooses the next step. The step is empty only if all work awaits results in flight."""
        self._steps += 1
        step: ScheduledStep[S] = ScheduledStep(self._steps)
        decodes = self._make_room_for_decodes()
        prompts_go_first = self.prefill_first or (self._prompts_turn and not self.mixed)
        if prompts_go_first:
            self._add_prompts(step, len(decodes))
            if self.mixed or not step.chunks:
                self._add_decodes(step, decodes)
        else:
            self._add_decodes(step, decodes)
            if self.mixed or not step.decodes:
                self._add_prompts(step, len(decodes))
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
        """Gives each decode room for a token, preempting if need be. Returns the ready slots."""
        decodes = self.decodes
        slots = decodes.unfinished()
        longest = decodes.lengths + decodes.unconfirmed
        is_short = (longest > decodes.reserved)[slots]
        if not is_short.any():
            return slots
        short = [decodes.synced(slot) for slot in slots[is_short].tolist()]
        for sequence in short:
            unconfirmed = decodes.unconfirmed.item(sequence.slot)
            length = sequence.length + unconfirmed
            while sequence in self.running and self.extend_decode(sequence, length) < length:
                if unconfirmed:
                    break  # Skip this step: rejected drafts may make the page unnecessary.
                self._preempt(next(reversed(self.running)))
        slots = decodes.unfinished()
        has_room = decodes.lengths + decodes.unconfirmed <= decodes.reserved
        return slots[has_room[slots]]

    def _add_decodes(self, step: ScheduledStep[S], slots: np.ndarray) -> None:
        decodes = self.decodes
        budget = self.max_tokens - step.tokens
        slots = slots[:budget]
        lengths = decodes.lengths[slots]
        step.slots = slots
        step.lengths = lengths
        step.decodes = decodes.sequences[slots].tolist()
        step.sampling = step.decodes + step.sampling
        decodes.lengths[slots] = lengths + 1

        at_limit = decodes.lengths == decodes.limits
        ending_slots = slots[at_limit[slots]]
        step.ending += decodes.sequences[ending_slots].tolist()

        at_page_boundary = self.kv_cache.publishes_at[lengths % self.layout.page_size]
        has_page_changes = at_page_boundary | decodes.has_new_pages[slots]
        for slot in slots[has_page_changes].tolist():
            self.publish_pages(step, decodes.synced(slot))

    def extend_decode(self, sequence: S, tokens: int) -> int:
        """Calls `KVCacheManager.extend` for a decode, and updates the decodes' arrays."""
        reached = self.kv_cache.extend(sequence, tokens)
        self.decodes.reserved[sequence.slot] = sequence.num_reserved
        self.decodes.has_new_pages[sequence.slot] = bool(sequence.new_pages)
        return reached

    def _add_prompts(self, step: ScheduledStep[S], num_decodes: int) -> None:
        """Fills the step's token budget with prompt chunks. Chunks that sample come first."""
        budget = self.max_tokens - step.tokens
        prompts = self._prompts(step)
        unfinished: list[PromptChunk[S]] = []
        while budget > 0:
            sequence = next(prompts, None)
            if sequence is None:
                break
            start = sequence.num_scheduled
            reached = self.kv_cache.extend(sequence, min(sequence.length, start + budget))
            if reached == sequence.length:
                excess = self._excess(step, self.max_tokens - budget + reached - start, num_decodes)
                reached -= excess if excess < reached - start else 0
            stop = self.kv_cache.state_stop(sequence, reached)
            end = stop or reached
            if end > start:
                samples = end == sequence.length and sequence.has_output
                chunks = step.chunks if samples else unfinished
                chunks.append(PromptChunk(sequence, start, end))
                sequence.num_scheduled = end
                budget = budget - (end - start)
                self.publish_pages(step, sequence)
                self._score(step, sequence)
            if stop:
                step.state_saves.append((sequence.slot, self.kv_cache.keep_state(sequence)))
            if reached < sequence.length:
                break  # Later prompts wait, since they may share this prompt's pages.
            if end == sequence.length:
                self._begin_decoding(step, sequence)
        step.chunks += unfinished

    def _excess(self, step: ScheduledStep[S], tokens: int, num_decodes: int) -> int:
        """Returns how much to cut from the last chunk of a step that has `tokens` with it."""
        next_step_runs_anyway = self.mixed and num_decodes > len(step.ending)
        if self.sizes is None or not next_step_runs_anyway or self._has_another_prompt():
            return 0
        later_decodes = num_decodes - len(step.decodes)  # With `prefill_first`.
        return self.sizes.excess(min(tokens + later_decodes, self.max_tokens), num_decodes)

    def _has_another_prompt(self) -> bool:
        """Says whether a prompt could follow the one that is being added to a step."""
        if len(self._unfinished_prompts) > 1:
            return True
        if not self.waiting or not self.slots.available:
            return False
        return self.admission.has_room(next(iter(self.waiting)), shared_blocks=0)

    def _begin_decoding(self, step: ScheduledStep[S], sequence: S) -> None:
        sequence.length += 1
        del self._unfinished_prompts[sequence]
        if not sequence.has_output:  # Its result is in flight, in place of a token.
            step.ending.append(sequence)
            return
        step.sampling.append(sequence)
        self.decodes.add(sequence)
        if sequence.length == sequence.max_length:
            step.ending.append(sequence)

    def _prompts(self, step: ScheduledStep[S]) -> Iterator[S]:
        """Yields the unfinished prompts, then admits and yields waiting ones, one at a time."""
        yield from list(self._unfinished_prompts)
        while self.waiting and self.slots.available and not self.admission.is_blocked:
            sequence = next(iter(self.waiting))
            if sequence.length > len(sequence.token_ids):
                return  # The sequence was preempted, and its last token is still in flight.
            start = self.kv_cache.match_prefix(sequence)
            if start.has_better_soon or not self.admission.enter(sequence, start.shared_blocks):
                return
            del self.waiting[sequence]
            self.running[sequence] = None
            self._unfinished_prompts[sequence] = None
            sequence.token_ids = sequence.token_ids.copy()  # Siblings may share the list.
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
        """Queues a sequence's new pages for the block table, and caches its full pages."""
        step.new_pages += [(sequence.slot, page) for page in sequence.new_pages]
        sequence.new_pages = []
        self.decodes.has_new_pages[sequence.slot] = False
        self.kv_cache.insert(sequence)
        self._advanced.append(sequence)

    def _score(self, step: ScheduledStep[S], sequence: S) -> None:
        """Adds the positions of a chunk that still need prompt logprobs to the step."""
        if scoring := sequence.scoring:
            positions = range(scoring.num_scheduled, min(sequence.num_scheduled, scoring.end))
            if positions:
                step.scored[sequence] = positions
                scoring.num_scheduled = positions.stop

    def _preempt(self, sequence: S, may_swap: bool = True) -> None:
        # With drafts in flight, the host cannot know how many tokens a recurrent state has.
        has_drafts = sequence in self.decodes and self.decodes.unconfirmed[sequence.slot] > 0
        state_is_unknown = has_drafts and self.kv_cache.states is not None
        self.decodes.discard(sequence)  # First, to bring the sequence's counts up to date.
        if may_swap and not state_is_unknown:
            self.kv_cache.swap_out(sequence)
        self._release(sequence)
        self._requeue(sequence)
        self.preemptions += 1
        if sequence.swapped is not None:
            self.swaps += 1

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
