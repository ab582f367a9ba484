"""The scheduler alone, against a pretend device."""

import itertools
import random
from collections import Counter

import pytest

from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.page_pool import Allocator
from cbjax.scheduling.sequence import Sequence
from tests.scheduling.simulation import FULL, NARROW, WINDOWED, Simulation

AMPLE_HOST = {"piece_blocks": 2, "pieces": 1000}
MODELS = [(FULL,), (WINDOWED,), (FULL, WINDOWED, WINDOWED), (WINDOWED, NARROW, 0, FULL, FULL)]
FEATURES = "preemptions", "swaps", "cached_prompt_tokens", "accepted_tokens"
LONGEST = 64


def story(fork, branch):
    """All stories agree until they `fork`."""
    return [0] * fork + [branch] * (LONGEST - fork)


class CutsAtRandom(random.Random):
    """Takes the place of `StepSizes`, whose buckets are too large for these steps."""

    def excess(self, tokens, decodes):
        return self.randint(0, 5)


def random_traffic(seed, updates=0):
    rng = random.Random(seed)
    layers, page, requests = rng.choice(MODELS), rng.choice([1, 2, 3, 4, 16]), rng.randint(1, 8)
    one_request = KVLayout.build(layers, page, itemsize=2).blocks_for(LONGEST)
    host = {"piece_blocks": rng.randint(1, 5), "pieces": rng.choice([5, 20, 1000])}
    run = Simulation(
        round(one_request * rng.choice([1, 1.2, 1.5, 2, 3])),
        layers=layers,
        page=page,
        requests=requests,
        tokens=rng.randint(1, 24),
        max_len=LONGEST,
        swap=rng.choice([None, host, host]),
        states=rng.choice([None, None, None, 0, 1, 4]),
        drafts=rng.choice([0, 0, 1, 5]),
        **{option: rng.random() < 0.5 for option in ("prefill_first", "mixed", "late")},
        sizes=CutsAtRandom(seed) if seed % 3 == 0 else None,
    )
    events = {"arrive": 12, "step": 12, "cancel": 1, "spoil": 1, "restart": 1}
    events |= {"keep_kv": 6 * updates, "update": updates, "sleep": 2 * updates, "pool": 3 * updates}
    for event in rng.choices(list(events), list(events.values()), k=30 + 15 * updates):
        if event == "arrive":
            text = story(rng.choice([0, 4, 9, 16, 35, LONGEST]), rng.randint(1, 3))
            prompt, new = rng.randint(1, rng.choice([5, 20])), rng.randint(1, LONGEST - 20)
            run.arrive(prompt, new, rng.randint(1, 200), text, scope=rng.random() < 0.2)
        elif event == "step":
            for _ in range(rng.randint(1, 20)):
                run.step()
        elif event in ("keep_kv", "update"):
            run.update(keep_kv=event == "keep_kv")
        elif event == "pool":
            run.arrive(rng.choice([1, 16, 30, LONGEST]), 0, story=story(16, 1), scope=False)
        elif event == "sleep":
            run.sleep()
        elif event == "restart" and run.live:
            run.scheduler.start_over(rng.choice(list(run.live)))
        elif run.live:
            run.end(rng.choice(list(run.live)), evict_pages=event == "spoil")
        run.check_pages()
    run.finish()
    assert run.scheduler.slots.available == requests
    run.scheduler.kv_cache.clear_cache()
    assert len(run.pool.tree) == 0
    return run


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 900), marks=pytest.mark.slow)], ids=str
)
def test_random_traffic_with_windows_states_drafts_sharing_and_swapping(seeds):
    seen = Counter()
    for seed in seeds:
        print("seed", seed)
        scheduler = random_traffic(seed).scheduler
        seen.update(name for name in FEATURES if getattr(scheduler, name))
    assert min(seen[name] for name in FEATURES) > len(seeds) / 8, f"too tame: {seen}"


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 700), marks=pytest.mark.slow)], ids=str
)
def test_random_traffic_across_updates_that_keep_kv(seeds):
    restoring = 0
    for seed in seeds:
        print("seed", seed)
        restoring += random_traffic(seed, updates=1).spanning_restores > 0
    assert restoring > len(seeds) / 8, "too tame"


def test_swapped_siblings_get_their_shared_pages_back_after_an_update():
    run = Simulation(swap=AMPLE_HOST)
    for branch in 1, 2, 3:
        run.arrive(13, 20, story=story(13, branch))
    for _ in range(5):
        run.step()
    run.sleep()
    run.update(keep_kv=True)
    run.finish()
    assert run.spanning_restores == 3
    assert run.computed == 13 + 2 + 3 * 19


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["finish", "cancel", "preempt"])), ids="-".join
)
def test_finish_cancel_and_preempt_in_one_step_release_once(order):
    run = Simulation(blocks=6, late=True)
    run.arrive(3, 20)
    target = run.arrive(3, 20)
    while len(target.token_ids) < 11:
        run.step()
    step = run.scheduler.schedule()
    assert target in step.sampling
    for event in order:
        if event == "preempt":
            run.scheduler.schedule()  # The older one needs the target's page.
        elif target in run.live and (event == "cancel" or step.number > target.discarded_through):
            run.end(target)
        run.check_pages()
    assert run.ended == [target]
    assert run.scheduler.preemptions == (order[0] == "preempt")
    with pytest.raises(KeyError):
        run.scheduler.remove(target)


def test_a_second_release_raises():
    allocator = Allocator(3)
    taken = allocator.take(2)
    allocator.release(taken)
    with pytest.raises(RuntimeError, match="not taken"):
        allocator.release(taken[:1])
    with pytest.raises(RuntimeError, match="3 are free"):
        allocator.take(4)
    pool = Simulation().pool
    pool.release(page := pool.new_page(0, 0))
    with pytest.raises(RuntimeError, match="not held"):
        pool.release(page)


def test_a_budget_used_up_by_decodes_yields_no_chunk():
    run = Simulation(tokens=2)
    for prompt in 1, 1, 9:
        run.arrive(prompt, 3)
    assert [run.step() for _ in range(4)] == [
        [(0, 1), (0, 1)],
        [(1, 2), (1, 2)],
        [(2, 3), (2, 3)],
        [(0, 2)],
    ]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, [[(2, 3), (0, 7)], [(3, 4), (7, 12)]]),
        ({"prefill_first": True}, [[(0, 8)], [(2, 3), (8, 12)]]),
        ({"mixed": False}, [[(2, 3)], [(0, 8)], [(3, 4)], [(8, 12)]]),
        ({"mixed": False, "prefill_first": True}, [[(0, 8)], [(8, 12)], [(2, 3), (12, 13)]]),
    ],
)
def test_policies(policy, expected):
    run = Simulation(tokens=8, **policy)
    run.arrive(2, 9)
    run.step()
    run.arrive(12, 9)
    assert [run.step() for _ in expected] == expected


def test_decodes_are_not_limited_by_their_total_context():
    run = Simulation(blocks=8 * 40, tokens=16)
    for _ in range(8):
        run.arrive(50, 100)
    batches = [run.step() for _ in range(40)]
    assert [end - start for start, end in batches[-1]] == [1] * 8


def test_a_window_bounds_the_pages_of_a_long_decode(monkeypatch):
    run = Simulation(tokens=16, page=4, layers=(WINDOWED,))
    held, slide = [], run.scheduler.kv_cache.free_behind_window

    def count_and_slide(sequence):
        held.append(run.pool.held_pages)
        slide(sequence)

    monkeypatch.setattr(run.scheduler.kv_cache, "free_behind_window", count_and_slide)
    run.arrive(50, 500)
    run.finish()
    # 9 tokens of window and a chunk of 16, or of 1, starting anywhere in a page.
    assert (max(held), max(held[4:])) == (7, 4)
    assert (run.layout.blocks_for(550, chunk=16), run.layout.blocks_for(550)) == (7, 4)


def test_a_step_does_not_look_at_the_queue():
    class Watched(Sequence):
        def __getattribute__(self, name):
            touched.add(id(self))
            return super().__getattribute__(name)

    touched, scheduler = set(), Simulation(requests=4).scheduler
    for _ in range(100_000):
        scheduler.add(Watched(token_ids=[0], max_length=2))
    touched.clear()
    for _ in range(5):
        for chunk in scheduler.schedule().chunks:
            scheduler.remove(chunk.sequence)
    assert len(touched) == 20


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    run = Simulation(blocks=10)

    def hit(branch, prompt=13):
        before = run.scheduler.cached_prompt_tokens
        run.arrive(prompt, 1, story=story(0, branch))
        run.finish()
        return run.scheduler.cached_prompt_tokens - before

    assert [hit(branch) for branch in (1, 2, 3, 1)] == [0, 0, 0, 12]
    hit(4, prompt=5)  # Two pages, where one is free.
    assert [hit(branch) for branch in (2, 1)] == [8, 12]


def long_prompts(requests):
    """Each takes 63 blocks while it runs, and fills 235 on its way."""
    run = Simulation(blocks=63 * requests + 40, layers=(FULL, *[WINDOWED] * 2), max_len=256)
    assert run.layout.blocks_for(188) == 63
    return run


def with_a_full_cache(run):
    for _ in range(3):
        run.arrive(185, 1)
        run.finish()
    return run


def test_pages_behind_the_window_do_not_flush_the_cache():
    run = long_prompts(3)
    for question in 4, 5:
        for document in 1, 2, 3:
            run.arrive(185, 1, story=[document] * 180 + [question] * 6)
            run.finish()
    assert run.scheduler.cached_prompt_tokens == 3 * 180


@pytest.mark.parametrize(("together", "computed"), [(True, 1), (False, 2)])
def test_the_window_before_a_fork_outlasts_long_suffixes(together, computed):
    """Unless the second request has come, the first cannot know where they will part."""
    run = with_a_full_cache(long_prompts(2))
    for branch in 1, 2, 3, 4:
        run.arrive(185, 1, story=[0] * 40 + [branch] * 146)
        if not together:
            run.finish()
    run.finish()
    assert run.scheduler.cached_prompt_tokens == (4 - computed) * 40


def test_the_window_of_a_hit_outlasts_a_long_suffix():
    run = with_a_full_cache(long_prompts(2))
    run.arrive(41, 1, story=[0] * 42)
    for branch in 1, 2, 3:
        run.finish()
        run.arrive(185, 1, story=[0] * 40 + [branch] * 146)
    run.finish()
    assert run.scheduler.cached_prompt_tokens == 3 * 40


def test_a_victim_leaves_its_shared_pages_out_of_host_memory():
    run = Simulation(blocks=36, swap={"piece_blocks": 1, "pieces": 6})
    for branch in 1, 2:
        run.arrive(101, 40, story=[0] * 101 + [branch] * 40)
    run.finish()
    assert (run.scheduler.preemptions, run.scheduler.swaps) == (1, 1)
    assert run.computed == 100 + 2 * 40


@pytest.mark.parametrize("swap", [None, AMPLE_HOST], ids=["recomputing", "swapping"])
def test_long_outputs_in_a_small_pool_make_no_storm_of_preemptions(swap):
    run = Simulation(blocks=150, tokens=64, requests=40, swap=swap)
    for _ in range(40):
        run.arrive(10, 190)
    run.finish()
    assert 0 < run.scheduler.preemptions < 2 * 40
    assert run.scheduler.swaps == (run.scheduler.preemptions if swap else 0)
    assert run.computed == 40 * 199 if swap else run.computed < 1.5 * 40 * 199


@pytest.mark.parametrize(
    ("host", "swaps"),
    [({}, 1), ({"pieces": 2}, 0), ({"piece_cost": 2}, 1), ({"piece_cost": 4}, 0)],
    ids=["free", "no room", "cheap", "dear"],
)
def test_a_victim_is_swapped_only_where_that_fits_and_pays(host, swaps):
    """It has 20 tokens in 3 pieces, which go there and back."""
    run = Simulation(blocks=10, swap=AMPLE_HOST | host)
    run.arrive(3, 30)
    run.arrive(3, 30)
    run.finish()
    assert (run.scheduler.preemptions, run.scheduler.swaps) == (1, swaps)


def test_a_recurrent_model_keeps_states_where_prompts_end_and_part():
    run = Simulation(states=4, tokens=64)
    for branch in 1, 1, 2:
        run.arrive(30, 2, story=story(9, branch))
    run.finish()
    assert run.scheduler.cached_prompt_tokens == 28 + 8


def test_prompts_that_stop_to_keep_a_state_still_share_their_steps():
    run = Simulation(states=8, tokens=64)
    for _ in range(6):
        run.arrive(10, 1)
    assert [run.step(), run.step()] == [[(0, 8)] * 6, [(8, 10)] * 6]
