"""Shared pages are computed once, and never change a request's tokens."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.execution.runner import Runner
from cbjax.models.decoder import Decoder
from tests.helpers import (
    completions_of,
    decoder_config,
    dense_logits,
    drain,
    exactly,
    random_prompts,
    tokens,
)
from tests.tiny import ENGINE, SHAPE, VOCAB, Tiny

PAGE = ENGINE["page_size"]
LONG = {"max_position_embeddings": 2048, "vocab_size": 600}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("full"), "llama", **LONG)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    return Tiny(tmp_path_factory.mktemp("windowed"), "gemma3_text", head_dim=8, **layers, **LONG)


@pytest.fixture(params=["full", "windowed"])
def tiny(request):
    return request.getfixturevalue(request.param)


@contextlib.contextmanager
def computed_positions():
    """Yields the position of every token that a step computes."""
    positions, launch = [], Runner.launch_forward

    def record(self, step):
        positions.extend((step.lengths - 1).tolist())
        positions.extend(p for chunk in step.chunks for p in range(chunk.start, chunk.end))
        return launch(self, step)

    with mock.patch.object(Runner, "launch_forward", record):
        yield positions


@pytest.mark.parametrize("together", [True, False])
def test_a_shared_prefix_of_1000_tokens_is_computed_once(tiny, together):
    prefix, *endings = random_prompts([1000, 1, 5, 40, 3])
    prompts = [prefix + ending for ending in endings]
    with tiny.engine(async_batching=together) as engine, computed_positions() as positions:
        calls = [prompts] if together else [[prompt] for prompt in prompts]
        completions = [c for call in calls for c in engine.generate(call, exactly([6])[0])]
        assert engine.stats().cached_prompt_tokens == 3 * 1000
    assert sorted(p for p in positions if p < 1000) == list(range(1000))
    tiny.check_greedy(completions, [6] * 4)


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("length", [10, 101])
def test_eight_samples_compute_their_prompt_once_and_hold_it_once(tiny, length, prefix_cache):
    (prompt,) = random_prompts([length])
    shared = length // PAGE * PAGE
    windowed = tiny.model.config.model_type == "gemma3_text"
    with tiny.engine(prefix_cache=prefix_cache) as engine:
        with computed_positions() as positions:
            engine.add_request(prompt, n=8, max_new_tokens=2, ignore_eos=True)
            while engine.stats().peak_running < 8:
                engine.step()
            window = (shared // PAGE - (length - 7) // PAGE + 8) * windowed
            assert engine.stats().pages_in_use == shared // PAGE + 8 + window
            tiny.check_greedy(completions_of(drain(engine)), [2] * 8)
        assert sorted(p for p in positions if p < shared) == list(range(shared))
        engine.generate(prompt, max_new_tokens=1)
        assert engine.stats().cached_prompt_tokens == (7 + prefix_cache) * shared


@pytest.mark.parametrize("length", [PAGE - 1, PAGE, PAGE + 1, 2 * PAGE])
def test_the_last_prompt_token_is_always_computed(tiny, length):
    (prompt,) = random_prompts([length])
    with tiny.engine() as engine:
        completions = engine.generate([prompt] * 2, exactly([7] * 2))
        completions += engine.generate(prompt, exactly([7]))
        assert engine.stats().cached_prompt_tokens == 2 * ((length - 1) // PAGE * PAGE)
    tiny.check_greedy(completions, [7] * 3)


@pytest.mark.parametrize("late", [False, True])
def test_a_prompt_that_is_cancelled_halfway_leaves_only_what_it_computed(tiny, late):
    (prompt,) = random_prompts([150])
    with tiny.engine(async_batching=late) as engine:
        first, _ = (engine.add_request(prompt, exactly([5])[0]) for _ in range(2))
        engine.step(), engine.step()
        engine.cancel(first)
        tiny.check_greedy(completions_of(drain(engine))[1:], [5])
        assert engine.stats().cached_prompt_tokens == 2 * 32


def test_pages_that_only_look_alike_are_not_shared(full):
    a, b, common = random_prompts([PAGE, PAGE, 2 * PAGE + 1])
    with full.engine() as engine:
        for prompt in a + common, b + common, [a[0] + 256, *a[1:], *common], common:
            full.check_greedy(engine.generate(prompt, exactly([4])), [4])
        assert engine.stats().cached_prompt_tokens == 0


def test_a_collision_of_hashes_is_no_hit(full):
    class Colliding(int):
        def __hash__(self):
            return 0

    with full.engine() as engine:
        tree = engine._client.call(lambda core: core.scheduler.kv_cache.pool.tree)
        first, second = (tuple(map(Colliding, ids)) for ids in random_prompts([PAGE, PAGE]))
        assert hash(first) == hash(second)
        tree.descend(None, first)
        assert [len(list(tree.path(None, ids, PAGE))) for ids in (first, second)] == [1, 0]


def test_a_prefix_is_reused_after_windows_of_8_and_32_have_passed():
    """No family mixes two windows, so the reference is the module's own dense pass."""
    config = decoder_config("llama", **SHAPE)
    layers = tuple(
        replace(layer, attention=replace(layer.attention, window=window))
        for layer, window in zip(config.layers, (8, 32), strict=True)
    )
    model, hits = Decoder(replace(config, layers=layers), "float32", nnx.Rngs(0)), []
    with (
        cbjax.Engine(model, **ENGINE) as engine,
        cbjax.Engine(model, **ENGINE, prefix_cache=False) as uncached,
    ):
        (first,) = engine.generate(random_prompts([21]), exactly([60]))
        for length in 81, 50, 21, 10:
            before = engine.stats().cached_prompt_tokens
            prompt = [*(first.prompt_ids + first.token_ids)[:length], 7]
            (again,) = engine.generate(prompt, exactly([127 - length]))
            assert [again] == uncached.generate(prompt, exactly([127 - length]))
            dense = dense_logits(model, np.array(prompt + again.token_ids))
            assert dense[length:-1].argmax(axis=1).tolist() == again.token_ids
            hits.append(engine.stats().cached_prompt_tokens - before)
    # Mid-output the windows' pages are gone, so that hit ends with the first prompt's pages.
    assert hits == [80, 24, 20, 8]


def test_a_full_cache_makes_way(llama):
    prompts = random_prompts([21] * 6)
    with llama.cramped_engine() as engine:
        for prompt in *prompts, prompts[0]:
            llama.check_greedy(engine.generate(prompt, exactly([4])), [4])
        assert engine.stats().cached_prompt_tokens == 0
        llama.check_greedy(engine.generate(prompts[-1], exactly([4])), [4])
        assert (engine.stats().cached_prompt_tokens, engine.stats().preemptions) == (20, 0)


@pytest.mark.parametrize("late", [False, True])
def test_a_nan_reaches_neither_the_cache_nor_those_who_share_its_prefix(llama, late):
    model, poison = cbjax.load_model(llama.folder), VOCAB - 1
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[poison].set(np.inf)
    (prefix,) = random_prompts([13])
    sampling = exactly([5], logit_bias={poison: -np.inf}, temperature=0)[0]
    with cbjax.Engine(model, **ENGINE, async_batching=late) as engine, llama.engine() as healthy:
        broken, *sound = engine.generate([[*prefix, poison], prefix, [*prefix, 4]], sampling)
        sound += engine.generate(prefix, sampling)
        assert tokens(sound) == tokens(healthy.generate([c.prompt_ids for c in sound], sampling))
        assert (broken.finish_reason, engine.stats().pages_in_use) == ("error", 0)
