"""`update_weights(keep_kv=True)`, against transformers with a cache that outlives the weights."""

import asyncio
from unittest import mock

import numpy as np
import pytest
import torch

import cbjax
from cbjax.engine import weight_updates
from tests.helpers import completions_of, drain, random_prompts
from tests.speculation.scripted import eagerly
from tests.tiny import ENGINE, GEMMA_4, QWEN_3_5, Tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PROMPT, LONG = random_prompts([13, 80])
SEEDED = {"temperature": 1.0, "seed": 3, "max_new_tokens": 20, "ignore_eos": True, "logprobs": 0}


@torch.no_grad()
def check_kept(done, references):
    """Each token's logprob is its version's, over the KV that earlier versions left."""
    cache = None
    inputs = done.prompt_ids
    expected = []
    for index, token in enumerate(done.token_ids):
        version = done.weight_versions[np.searchsorted(done.version_starts, index, "right") - 1]
        model = references[version].model
        output = model(torch.tensor([inputs]), past_key_values=cache, use_cache=True)
        expected.append(output.logits[0, -1].log_softmax(0)[token].item())
        cache = output.past_key_values
        inputs = [token]
    assert done.logprobs == pytest.approx(expected, abs=1e-3)


def take_steps(engine, count):
    return [delta for _ in range(count) for delta in engine.step()]


@pytest.mark.parametrize("async_batching", [False, True])
def test_samples_go_on_and_new_requests_get_none_of_their_kv(llama, trained, async_batching):
    with llama.engine(async_batching=async_batching, weight_version=7) as engine:
        engine.add_request(PROMPT, n=2, **SEEDED)
        take_steps(engine, 6)
        assert engine.update_weights(trained.folder, keep_kv=True) == 8
        take_steps(engine, 5)
        assert engine.update_weights(llama.folder, keep_kv=True, version=7) == 7
        kept = completions_of(drain(engine))
        assert engine.stats().computed_tokens == 13 + 1 + 2 * 19
        # The version is the first one again, and the cache has pages of all these tokens.
        (later,) = engine.generate([PROMPT + kept[0].token_ids], **SEEDED)
    for done in kept:
        assert (done.weight_versions, done.version_starts) == ([7, 8, 7], [0, 6, 11])
        check_kept(done, {7: llama, 8: trained})
    assert later.cached_tokens == 0
    llama.check_logprobs([later])


def test_unfinished_prompts_and_waiting_siblings_start_under_a_repeated_version(llama, trained):
    with llama.engine() as engine:
        engine.add_request(PROMPT, n=7, **SEEDED)
        engine.add_request(LONG, n=2, prompt_logprobs=0, **SEEDED)
        take_steps(engine, 2)
        engine.update_weights(trained.folder, keep_kv=True, version=0)
        engine.add_request(PROMPT, **SEEDED)
        results = completions_of(drain(engine))
    assert all((x.weight_versions, x.version_starts) == ([0], [0]) for x in results)
    trained.check_logprobs(results[7:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("gemma4_text", GEMMA_4), ("qwen3_5_text", QWEN_3_5)]
)
def test_swapped_samples_windows_and_recurrent_states_go_on(tmp_path, family, settings):
    old, new = (Tiny(tmp_path / str(seed), family, seed, **settings) for seed in (0, 1))
    always_swaps = mock.patch("cbjax.scheduling.swap.SwapPlan.pays", return_value=True)
    with old.engine(host_cache_bytes=2**24) as engine, always_swaps:
        engine.add_request(PROMPT, n=3, **SEEDED)
        take_steps(engine, 6)
        engine.update_weights(new.folder, keep_kv=True)
        take_steps(engine, 6)
        engine.sleep()
        engine.update_weights(old.folder, keep_kv=True)
        engine.wake()
        results = completions_of(drain(engine))
        assert engine.stats().swaps == 3
        engine.update_weights(new.folder, keep_kv=True)
        new.check_logprobs(engine.generate([PROMPT + results[0].token_ids], **SEEDED))
    for done in results:
        assert done.weight_versions == [0, 1, 2]
        check_kept(done, [old, new, old])


@pytest.mark.slow
def test_drafts_in_flight_are_verified_by_the_weights_of_their_step(llama, trained):
    repeating = SEEDED | {"logit_bias": {5: 50.0}, "max_new_tokens": 40}
    with eagerly(), llama.engine(speculation="ngram", async_batching=True) as engine:
        engine.add_request([5] * 9, n=2, **repeating)
        take_steps(engine, 4)
        engine.update_weights(trained.folder, keep_kv=True)
        accepted = engine.stats().accepted_tokens
        results = completions_of(drain(engine))
        assert 0 < accepted < engine.stats().accepted_tokens
    for done in results:
        assert done.weight_versions == [0, 1]
        check_kept(done, [llama, trained])


@pytest.mark.slow
def test_a_sample_that_loses_its_kept_kv_computes_it_with_the_newest_weights(llama, trained):
    with llama.engine() as engine:
        engine.add_request(PROMPT, **SEEDED)
        take_steps(engine, 6)
        engine.update_weights(trained.folder, keep_kv=True)
        engine.sleep()
        engine.wake()
        (done,) = completions_of(drain(engine))
    expected = trained.logprobs(PROMPT + done.token_ids)[range(18, 32), done.token_ids[6:]]
    assert done.logprobs[6:] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_kv_outlasts_updates_that_are_refused_or_fail(llama, trained):
    with llama.engine() as engine:
        engine.add_request(PROMPT, **SEEDED)
        take_steps(engine, 6)
        for name, value in ("version", -1), ("version", 1.5), ("keep_kv", "yes"):
            with pytest.raises(ValueError, match=f"{name} must be"):
                engine.update_weights(trained.folder, **{name: value})
        failing = mock.patch.object(weight_updates, "assemble", side_effect=OSError("damaged"))
        with failing, pytest.raises(RuntimeError, match="damaged"):
            engine.update_weights(trained.folder, keep_kv=True, version=9)
        with pytest.raises(RuntimeError, match="failed part way"):
            engine.step()
        assert engine.update_weights(trained.folder, keep_kv=True) == 1
        (done,) = completions_of(drain(engine))
    assert done.version_starts == [0, 6]
    check_kept(done, [llama, trained])


@pytest.mark.slow
def test_an_async_engine_is_updated_while_it_streams(llama, trained):
    async def sample():
        async with cbjax.AsyncEngine(llama.folder, **ENGINE) as engine:
            model = cbjax.load_model(trained.folder)
            stream = engine.stream(PROMPT, **SEEDED | {"max_new_tokens": 240})
            await anext(stream)
            await engine.update_weights(model, keep_kv=True, version=40)
            deltas = [delta async for delta in stream]
            assert (await engine.stats()).preemptions == 0
            return deltas[-1].completion

    check_kept(asyncio.run(sample()), {0: llama, 40: trained})
