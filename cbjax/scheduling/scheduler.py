"""Continuous batching: admission, chunking and preemption.

Every sequence fits the pool alone and the oldest is never preempted, so the oldest always
advances. Nothing here reads a clock or a hash: the same calls give the same batches.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic

from cbjax.memory.layout import KVLayout
from cbjax.scheduling.allocator import Allocator
from cbjax.scheduling.sequence import Chunk, S


class Scheduler(Generic[S]):
    def __init__(
        self,
        layout: KVLayout,
        *,
        blocks: int,
        max_tokens: int,
        max_requests: int,
        prefill_first: bool,
        mixed: bool,
    ) -> None:
        self.layout = layout
        self.max_tokens = max_tokens
        self.prefill_first = prefill_first
        self.mixed = mixed
        self.blocks = Allocator(blocks)
        self.slots = Allocator(max_requests)
        # Ordered sets, oldest first. Everyone running is older than everyone waiting.
        self.running: dict[S, None] = {}
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        self.peak_running = 0
        self._prompts_turn = True

    @property
    def pages_in_use(self) -> int:
        return sum(len(pages) for sequence in self.running for pages in sequence.pages)

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """The one way out. Removing a sequence twice raises."""
        if sequence in self.running:
            self._release(sequence)
        else:
            del self.waiting[sequence]

    def schedule(self) -> list[Chunk[S]]:
        """The next step's chunks. There are none only if nothing can run before results arrive."""
        self._make_room_for_decodes()
        phases = [self._decodes, self._prompts]
        if self.prefill_first or (self._prompts_turn and not self.mixed):
            phases.reverse()

        batch: dict[S, int] = {}  # Where each sequence's chunk ends.
        budget = self.max_tokens
        for phase in phases:
            candidates = phase()
            while budget > 0 and (sequence := next(candidates, None)):
                if sequence not in batch:  # A new one-token prompt is a decode too.
                    batch[sequence] = min(sequence.length, sequence.scheduled + budget)
                    budget -= batch[sequence] - sequence.scheduled
            if batch and not self.mixed:
                self._prompts_turn = phase == self._decodes
                break
        return [self._start(sequence, end) for sequence, end in batch.items()]

    def _decodes(self) -> Iterator[S]:
        return (s for s in self.running if s.scheduled + 1 == s.length < s.max_length)

    def _prompts(self) -> Iterator[S]:
        """Unfinished prompts, then newcomers, each admitted only when it is asked for."""
        yield from (s for s in self.running if s.scheduled + 1 < s.length)
        while self.waiting and self.slots.available:
            sequence = next(iter(self.waiting))
            sequence.length = len(sequence.token_ids)
            # With pages for the whole prompt, only decodes ever run short. With room for one more
            # token, a sequence cannot be admitted and preempted for ever without gaining any.
            if not self._reserve(sequence, sequence.length + 1):
                return
            del self.waiting[sequence]
            self.running[sequence] = None
            (sequence.slot,) = self.slots.take(1)
            self.peak_running = max(self.peak_running, len(self.running))
            yield sequence

    def _make_room_for_decodes(self) -> None:
        for sequence in [s for s in self.running if s.reserved < s.length < s.max_length]:
            while sequence in self.running and not self._reserve(sequence, sequence.length):
                self._preempt(next(reversed(self.running)))

    def _reserve(self, sequence: S, tokens: int) -> bool:
        """Gives a sequence the pages for `tokens` tokens in all, or nothing."""
        layout = self.layout
        missing = layout.blocks_for(tokens) - layout.blocks_for(sequence.reserved)
        if missing > self.blocks.available:
            return False
        sequence.pages = sequence.pages or [[] for _ in layout.groups]
        wanted = layout.pages_for(tokens)
        for group, pages, count in zip(layout.groups, sequence.pages, wanted, strict=True):
            pages += [self.blocks.take(group.blocks_per_page) for _ in range(count - len(pages))]
        sequence.reserved = tokens + -tokens % layout.page_size
        return True

    def _start(self, sequence: S, end: int) -> Chunk[S]:
        chunk = Chunk(sequence, sequence.scheduled, end, end == sequence.length, sequence.epoch)
        sequence.scheduled = end
        sequence.length += chunk.samples
        return chunk

    def _preempt(self, sequence: S) -> None:
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _release(self, sequence: S) -> None:
        del self.running[sequence]
        self.slots.release([sequence.slot])
        self.blocks.release(block for pages in sequence.pages for page in pages for block in page)
        sequence.pages, sequence.slot = [], -1
        sequence.scheduled = sequence.reserved = 0
        sequence.epoch += 1
