"""A pretend device for the scheduler, which remembers what each block holds."""

import itertools
import random
from collections import Counter, deque

import numpy as np

from cbjax.scheduling.drafts import add_drafts, confirm
from cbjax.scheduling.kv_layout import KVLayout, KVShape
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import Drafts, PromptChunk, Sequence
from cbjax.scheduling.swap import NO_BLOCK, HostCache, SwapPlan

FULL = KVShape(kv_heads=1, head_dim=8, window=None)
WINDOWED = KVShape(kv_heads=2, head_dim=8, window=10)
NARROW = KVShape(kv_heads=1, head_dim=24, window=3)
FREE_COPIES = {"piece_cost": 0, "token_cost": 1, "key_cost": 0}


class Simulation:
    """A token's KV stands for all the tokens up to it, and has to be there whenever it is read.

    Like the device, it finds pages only through tables that the chunks update, and it alone
    knows how many drafts were right. With `states`, it has a recurrent state for each slot too.

    KV also stands for the weights that computed each of those tokens, which `made_by` has for each
    sequence. A sequence that is admitted may only have its swapped KV, or the current weights'.
    """

    def __init__(
        self,
        blocks=100,
        *,
        tokens=16,
        requests=8,
        page=4,
        layers=(FULL,),
        late=False,
        swap=None,
        max_len=1024,
        states=None,
        drafts=0,
        **policy,
    ):
        self.layout, self.late = KVLayout.build(layers, page, itemsize=2), late
        self.is_recurrent, self.most_drafts, self.random = (
            states is not None,
            drafts,
            random.Random(0),
        )
        swap = swap and FREE_COPIES | swap | {"state_pieces": int(self.is_recurrent)}
        self.host = HostCache(SwapPlan(**swap), self) if swap else None
        if self.is_recurrent:
            policy["state_slots"] = range(requests, requests + states)
        self.states = {}
        policy = {"prefill_first": False, "mixed": True, "host": self.host} | policy
        self.scheduler = Scheduler(
            self.layout, blocks=blocks, max_tokens=tokens, max_requests=requests, **policy
        )
        self.pool = self.scheduler.kv_cache.pool
        self.rings = [pages for pages, _ in self.layout.table_rows(max_len, tokens)]
        self.tables, self.contents, self.last_sampled, self.in_flight = {}, {}, {}, deque()
        self.live, self.ended, self.computed = {}, [], 0  # `live` has each one's whole text.
        self.weights = 0
        self.made_by = {}
        self.spanning_restores = 0

    def arrive(self, prompt, new, stop_after=None, story=None, scope=None):
        """Sequences of one `story` have the same token at each position. By default none do."""
        story = [len(self.live) + len(self.ended)] * (prompt + new) if story is None else story
        sequence = Sequence(token_ids=story[:prompt], max_length=prompt + new, scope=scope)
        text = story[: prompt + min(new, stop_after or new)]
        self.live[sequence] = text, list(itertools.accumulate(story, lambda *pair: hash(pair)))
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence, evict_pages=False):
        text, _ = self.live.pop(sequence)
        assert sequence.token_ids == text[: len(sequence.token_ids)]
        self.scheduler.remove(sequence, evict_pages)
        self.ended.append(sequence)

    def update(self, keep_kv):
        """Changes the weights, as an engine does."""
        self.collect()
        self.weights += 1
        if not keep_kv:
            return self.scheduler.empty_pool(keep_swapped=False)
        decoding = [x for x in self.scheduler.running if x in self.scheduler.decodes]
        swapped = [x for x in self.live if x.swapped and x.swapped.tokens >= x.prompt_length]
        self.scheduler.span_update()
        assert list(self.scheduler.running) == decoding
        assert [x for x in self.live if x.swapped] == swapped

    def sleep(self):
        self.collect()
        self.scheduler.empty_pool(keep_swapped=True)
        self.contents.clear()
        self.states.clear()

    def collect(self):
        while self.in_flight:
            self.confirm(*self.in_flight.popleft())

    def step(self):
        """Returns each chunk's (start, end)."""
        oldest = next(iter(self.scheduler.running), None)
        step = self.scheduler.schedule(self.speculate if self.most_drafts else None)
        chunks, accepted = self.rows_of(step)
        assert not oldest or oldest is next(iter(self.scheduler.running)), "the oldest gave way"
        assert chunks or any(x.sampling or x.ending for x, *_ in self.in_flight) or not self.live, (
            "nothing runs"
        )
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.scheduler.max_tokens
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        self.compute(step, chunks, accepted)
        self.in_flight.append((step, chunks, accepted))
        if len(self.in_flight) > self.late:
            self.confirm(*self.in_flight.popleft())
        self.check_pages()
        return [(chunk.start, chunk.end) for chunk in chunks]

    def speculate(self, step):
        wanted = [self.random.randint(0, self.most_drafts) for _ in step.decodes]
        if not step.chunks:
            add_drafts(self.scheduler, step, Drafts(np.array(wanted), guesses=None, depth=0))

    def rows_of(self, step):
        """Every row of a step, with the device's lengths, and the drafts that each gets right."""
        drafts = [0] * len(step.decodes) if step.drafts is None else step.drafts.counts.tolist()
        rows = []
        for row, (slot, sequence) in enumerate(zip(step.slots, step.decodes, strict=True)):
            owner, length = self.last_sampled[slot]
            assert owner is sequence, "the device has another token"
            assert (
                0
                <= length - step.lengths[row]
                <= self.scheduler.decodes.unconfirmed[slot] - drafts[row]
            )
            rows.append(PromptChunk(sequence, length - 1, length + drafts[row]))
        return rows + step.chunks, [
            self.random.randint(0, n) for n in drafts + [0] * len(step.chunks)
        ]

    def confirm(self, step, chunks, accepted):
        for row, (sequence, chunk) in enumerate(zip(step.sampling, chunks, strict=False)):
            assert sequence is chunk.sequence
            first = chunk.start + 1 if row < len(step.decodes) else chunk.end
            for position in range(first, first + accepted[row] + 1):
                if step.number > sequence.discarded_through:
                    text, _ = self.live[sequence]
                    assert position == len(sequence.token_ids)
                    sequence.token_ids.append(text[position])
                    is_last = position + 1 == sequence.max_length
                    assert (sequence in step.ending) == is_last or (self.most_drafts and is_last)
                    if position + 1 == len(text):
                        self.end(sequence)
        for sequence in step.ending:
            if not sequence.has_output and step.number > sequence.discarded_through:
                self.end(sequence)
        if step.num_drafts:
            confirm(self.scheduler, step, accepted[: len(step.decodes)])

    def finish(self):
        for _ in range(3 * sum(sequence.max_length + 1 for sequence in self.live) ** 2):
            if not self.live:
                break
            self.step()
        assert not self.live
        assert (self.pool.available, self.pool.held_pages) == (self.pool.size, 0)
        assert not self.host or self.host.used_pieces == 0

    def save(self, blocks):
        return [dict(self.contents.get(block, {})) for block in blocks]

    def restore(self, piece, blocks):
        self.contents |= {b: kv for b, kv in zip(blocks, piece, strict=True) if b != NO_BLOCK}

    def save_state(self, slot):
        return self.states.get(slot)

    def restore_state(self, state, slot):
        self.states[slot] = state

    def kv(self, sequence, position):
        _, kvs = self.live[sequence]
        return kvs[position], self.made_by[sequence][position]

    def note_weights(self, step, chunks):
        """Extends `made_by`. An entry is a hash of its token's weights and the entry before."""
        for sequence in step.admitted:
            if sequence.spans_from is None:
                self.made_by[sequence] = []
            else:
                assert sequence.num_scheduled >= sequence.prompt_length
                self.spanning_restores += 1
        for sequence, start, end in chunks:
            made_by = self.made_by[sequence]
            del made_by[start:]
            while len(made_by) < end:
                made_by.append(hash((self.weights, *made_by[-1:])))

    def cells(self, sequence, group, positions):
        """Each place in the pool for these positions, and what belongs there."""
        for position in positions:
            page, offset = divmod(position, self.layout.page_size)
            blocks = self.tables[sequence.slot, group, page % self.rings[group]]
            for column, block in enumerate(blocks):
                yield block, offset, (group, column, position, self.kv(sequence, position))

    def compute(self, step, chunks, accepted):
        # Where each row's right tokens end. What a wrong draft leaves has to be written again.
        right = [
            x.start + 1 + n for x, n in zip(chunks[: len(step.decodes)], accepted, strict=False)
        ]
        right += [chunk.end for chunk in step.chunks]
        for sequence, end in zip(step.sampling, right, strict=False):
            self.last_sampled[sequence.slot] = sequence, end + 1
        self.note_weights(step, chunks)
        if self.is_recurrent:
            self.recur(step, chunks, right)
        assert all(end <= len(sequence.token_ids) for sequence, _, end in step.chunks)
        for chunk in chunks:
            assert chunk.start < chunk.end <= chunk.sequence.max_length - chunk.sequence.has_output
            self.computed += chunk.end - chunk.start
        starts = {chunk.sequence.slot: chunk.start for chunk in chunks}
        for slot, page in step.new_pages:
            self.tables[slot, page.group, page.number % self.rings[page.group]] = page.blocks
            # A page that was swapped out with drafts in flight has KV past the confirmed tokens.
            known = starts[slot] - page.number * self.layout.page_size
            for block in page.blocks if known < self.layout.page_size else ():
                cells = self.contents.get(block, {})
                self.contents[block] = {at: kv for at, kv in cells.items() if at < known}
        for index, group in enumerate(self.layout.groups):
            for (sequence, start, end), stop in zip(chunks, right, strict=True):
                for block, offset, kv in self.cells(sequence, index, range(start, end)):
                    assert self.contents[block].get(offset) is None, "a page was written twice"
                    self.contents[block][offset] = kv if kv[2] < stop else None
            for (sequence, start, _), end in zip(chunks, right, strict=True):
                seen = range(max(start + 1 - (group.shape.window or end), 0), end)
                for block, offset, kv in self.cells(sequence, index, seen):
                    assert self.contents[block][offset] == kv

    def recur(self, step, chunks, right):
        for sequence in step.admitted:
            if sequence.cached_state_slot is not None:
                self.states[sequence.slot] = self.states[sequence.cached_state_slot]
        for (sequence, start, _), end in zip(chunks, right, strict=True):
            assert not start or self.states[sequence.slot] == (start, self.kv(sequence, start - 1))
            self.states[sequence.slot] = end, self.kv(sequence, end - 1)
        for source, target in step.state_saves:
            self.states[target] = self.states[source]

    def check_pages(self):
        running = self.scheduler.running
        holders = Counter(page for s in self.live for pages in s.pages for page in pages)
        assert all(page.ref_count == count for page, count in holders.items())
        blocks = [block for page in holders for block in page.blocks]
        assert len(blocks) == len(set(blocks)) == self.pool.size - self.pool.available
        assert len(holders) == self.pool.held_pages
        assert len({sequence.slot for sequence in running}) == len(running)
        assert {*running, *self.scheduler.waiting} == set(self.live)
        if self.host:
            pieces = sum(len(s.swapped.pieces) + self.is_recurrent for s in self.live if s.swapped)
            assert pieces == self.host.used_pieces <= self.host.plan.pieces
