"""The scheduler alone, against a pretend device that remembers what each block holds."""

import itertools
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbjax.memory.layout import KVLayout, KVShape
from cbjax.scheduling.allocator import Allocator
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import Sequence

FULL = KVShape(kv_heads=1, head_dim=8, window=None)
WINDOWED = KVShape(kv_heads=2, head_dim=8, window=10)


def build(blocks=100, tokens=16, requests=8, page=4, layers=(FULL,), **policy):
    layout = KVLayout.build(layers, page, itemsize=2, max_chunk=tokens)
    policy = {"prefill_first": False, "mixed": True} | policy
    return Scheduler(layout, blocks=blocks, max_tokens=tokens, max_requests=requests, **policy)


def add(scheduler, prompt, new):
    sequence = Sequence(token_ids=[0] * prompt, max_length=prompt + new)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """Schedules, confirms at once, and returns each chunk's (start, end)."""
    chunks = scheduler.schedule()
    for chunk in chunks:
        if chunk.samples:
            chunk.sequence.token_ids.append(0)
            if len(chunk.sequence.token_ids) == chunk.sequence.max_length:
                scheduler.remove(chunk.sequence)
    return [(chunk.start, chunk.end) for chunk in chunks]


class Simulation:
    """Each sequence's token at position p must be p, and its KV must be there when it is read."""

    def __init__(self, scheduler, blocks, late):
        self.scheduler, self.blocks, self.late = scheduler, blocks, late
        self.contents, self.in_flight, self.live, self.ended = {}, deque(), {}, []

    def arrive(self, prompt, new, stop_after):
        sequence = Sequence(token_ids=list(range(prompt)), max_length=prompt + new)
        self.live[sequence] = prompt + min(new, stop_after)
        self.scheduler.add(sequence)

    def end(self, sequence):
        del self.live[sequence]
        self.scheduler.remove(sequence)
        self.ended.append((sequence, len(sequence.token_ids)))

    def step(self):
        oldest = next(iter(self.live), None)
        epoch = oldest and oldest.epoch
        chunks = self.scheduler.schedule()
        assert not oldest or oldest.epoch == epoch, "the oldest was preempted"
        assert chunks or any(self.in_flight) or not self.live, "nothing runs"
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.scheduler.max_tokens
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        self.compute(chunks)
        self.in_flight.append([chunk for chunk in chunks if chunk.samples])
        for chunk in self.in_flight.popleft() if len(self.in_flight) > self.late else ():
            if chunk.is_current:
                chunk.sequence.token_ids.append(chunk.end)
                if len(chunk.sequence.token_ids) == self.live[chunk.sequence]:
                    self.end(chunk.sequence)
        self.check_pages()

    def finish(self):
        for _ in range(200 * len(self.live)):
            if self.live:
                self.step()
        assert not self.live

    def cells(self, sequence, group, position):
        page, offset = divmod(position, self.scheduler.layout.page_size)
        ring = self.scheduler.layout.groups[group].ring or page + 1
        return [(block, offset) for block in sequence.pages[group][page % ring]]

    def compute(self, chunks):
        groups = list(enumerate(self.scheduler.layout.groups))
        for (sequence, start, end, *_), (index, _) in itertools.product(chunks, groups):
            assert start < end < sequence.max_length
            assert end <= len(sequence.token_ids) or start == end - 1 == len(sequence.token_ids)
            for position in range(start, end):
                for cell in self.cells(sequence, index, position):
                    self.contents[cell] = sequence, position
        for (sequence, start, end, *_), (index, group) in itertools.product(chunks, groups):
            for position in range(max(start + 1 - (group.shape.window or end), 0), end):
                for cell in self.cells(sequence, index, position):
                    assert self.contents[cell] == (sequence, position)

    def check_pages(self):
        running = self.scheduler.running
        held = [block for s in self.live for pages in s.pages for page in pages for block in page]
        assert len(held) == len(set(held)) == self.blocks - self.scheduler.blocks.available
        assert len({sequence.slot for sequence in running}) == len(running)
        assert [*running, *self.scheduler.waiting] == list(self.live)


arrivals = st.tuples(st.just("arrive"), st.integers(1, 20), st.integers(1, 20), st.integers(1, 30))
cancels = st.tuples(st.just("cancel"), st.integers(0, 7))
steps = st.tuples(st.just("step"), st.integers(1, 6))


@settings(max_examples=400)
@given(
    events=st.lists(st.one_of(arrivals, arrivals, steps, cancels), min_size=8, max_size=40),
    layers=st.sampled_from([(FULL,), (WINDOWED,), (FULL, WINDOWED, WINDOWED)]),
    spare_blocks=st.integers(0, 12),
    late=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "tokens": st.integers(1, 24),
            "requests": st.integers(1, 6),
            "page": st.sampled_from([1, 3, 4, 16]),
            "prefill_first": st.booleans(),
            "mixed": st.booleans(),
        }
    ),
)
def test_random_traffic_conserves_pages_and_ends(events, layers, spare_blocks, late, options):
    blocks = build(layers=layers, **options).layout.blocks_for(40) + spare_blocks
    run = Simulation(build(blocks, layers=layers, **options), blocks, late)
    for kind, *values in events:
        if kind == "arrive":
            run.arrive(*values)
        elif kind == "cancel" and run.live:
            run.end(list(run.live)[values[0] % len(run.live)])
        elif kind == "step":
            for _ in range(values[0]):
                run.step()
        run.check_pages()
    run.finish()
    assert run.scheduler.blocks.available == blocks
    assert run.scheduler.slots.available == options["requests"]
    for sequence, length in run.ended:
        assert sequence.token_ids == list(range(length))


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["finish", "cancel", "preempt"])), ids="-".join
)
def test_finish_cancel_and_preempt_in_one_step_release_once(order):
    run = Simulation(build(blocks=2), blocks=2, late=True)
    run.arrive(3, 4, 4)
    run.arrive(3, 4, 2)
    _, target = run.live
    run.step()
    (chunk,) = [chunk for chunk in run.scheduler.schedule() if chunk.sequence is target]
    for event in order:
        if event == "preempt":
            run.scheduler.schedule()  # The older one needs the target's page.
        elif target in run.live and (event == "cancel" or chunk.is_current):
            run.end(target)
        run.check_pages()
    assert len(run.ended) == 1
    assert run.scheduler.preemptions == (order[0] == "preempt")
    with pytest.raises(KeyError):
        run.scheduler.remove(target)


def test_a_victim_that_is_readmitted_at_once_cannot_starve_the_oldest():
    run = Simulation(build(40, tokens=2, page=1, prefill_first=True, mixed=False), 40, late=True)
    run.arrive(19, 8, 8)
    run.arrive(8, 8, 8)
    run.finish()
    assert run.scheduler.preemptions == 1


def test_a_second_release_raises():
    allocator = Allocator(3)
    taken = allocator.take(2)
    allocator.release(taken)
    with pytest.raises(RuntimeError, match="not taken"):
        allocator.release(taken[:1])
    with pytest.raises(RuntimeError, match="3 are free"):
        allocator.take(4)


def test_a_budget_used_up_by_decodes_yields_no_chunk():
    scheduler = build(tokens=2)
    for prompt in 1, 1, 9:
        add(scheduler, prompt, 3)
    assert [step(scheduler) for _ in range(4)] == [
        [(0, 1), (0, 1)],
        [(1, 2), (1, 2)],
        [(2, 3), (2, 3)],
        [(0, 2)],
    ]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, [[(2, 3), (0, 7)], [(3, 4), (7, 12)]]),
        ({"prefill_first": True}, [[(0, 8)], [(8, 12), (2, 3)]]),
        ({"mixed": False}, [[(2, 3)], [(0, 8)], [(3, 4)], [(8, 12)]]),
        ({"mixed": False, "prefill_first": True}, [[(0, 8)], [(8, 12)], [(2, 3), (12, 13)]]),
    ],
)
def test_policies(policy, expected):
    scheduler = build(tokens=8, **policy)
    add(scheduler, 2, 9)
    step(scheduler)
    add(scheduler, 12, 9)
    assert [step(scheduler) for _ in expected] == expected


def test_decodes_are_not_limited_by_their_total_context():
    scheduler = build(blocks=8 * 300, tokens=16)
    for _ in range(8):
        add(scheduler, 500, 600)
    batches = [step(scheduler) for _ in range(400)]
    assert [end - start for start, end in batches[-1]] == [1] * 8


def test_a_window_bounds_the_pages_of_a_long_decode():
    scheduler = build(tokens=16, page=4, layers=(WINDOWED,))
    add(scheduler, 50, 500)
    held = [scheduler.pages_in_use for _ in iter(lambda: step(scheduler), [])]
    assert max(held) == 7  # 9 tokens of window and 16 of chunk, starting anywhere in a page.


def test_a_step_does_not_look_at_the_queue():
    class Watched(Sequence):
        def __getattribute__(self, name):
            touched.add(id(self))
            return super().__getattribute__(name)

    touched, scheduler = set(), build(requests=4)
    for _ in range(100_000):
        scheduler.add(Watched(token_ids=[0], max_length=3))
    touched.clear()
    for _ in range(10):
        step(scheduler)
    assert len(touched) == 20
