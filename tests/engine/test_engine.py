"""Batching never changes a request's tokens, and every request has exactly one ending."""

import concurrent.futures
import dataclasses
import itertools

import jax
import numpy as np
import pytest

import cbjax
from cbjax.execution.runner import Runner
from cbjax.planning.program_keys import ProgramKey, StepKind
from tests.helpers import (
    compilations,
    completions_of,
    drain,
    exactly,
    random_prompts,
    runner_of,
    tokens,
)
from tests.tiny import ENGINE, VOCAB

pytestmark = pytest.mark.newest_jax

PROMPTS, LENGTHS = (
    random_prompts([5, 1, 70, 3, 4, 33, 8, 17, 2, 9]),
    [9, 14, 3, 1, 20, 6, 2, 11, 5, 7],
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scheduler": "prefill_first"},
        {"mixed_batches": False},
        {"decode_fast_path": False},
        {"async_batching": True},
        {"async_batching": True, "scheduler": "prefill_first", "mixed_batches": False},
    ],
    ids=str,
)
def test_greedy_tokens_are_transformers_under_every_policy(llama, options):
    with llama.engine(**options) as engine:
        llama.check_greedy(engine.generate(PROMPTS, exactly(LENGTHS)), LENGTHS)
        stats = engine.stats()
    assert stats.pages_in_use == 0
    assert 1 < stats.peak_running <= ENGINE["max_batch_requests"]
    assert (stats.steps["decode"] > 0) == options.get("decode_fast_path", True)
    assert stats.steps["prefill"] > 0 < stats.steps["mixed"]


@pytest.mark.parametrize("chunk", [1, 2, 3, 4, 5, 8])
def test_a_prompt_arrives_while_others_decode(llama, chunk):
    with llama.engine(max_batch_tokens=chunk, async_batching=chunk % 2 == 1) as engine:
        deltas = []
        for prompt, sampling in zip(PROMPTS[3:8], exactly(LENGTHS[3:8]), strict=True):
            engine.add_request(prompt, sampling)
            deltas += engine.step() + engine.step()
        llama.check_greedy(completions_of(deltas + drain(engine)), LENGTHS[3:8])
        assert engine.stats().pages_in_use == 0


@pytest.mark.parametrize("late", [False, True])
def test_eight_requests_in_room_for_one_and_a_half(llama, late):
    prompts, lengths = random_prompts([6, 2, 9, 4, 1, 12, 7, 3]), [30, 34, 27, 20, 35, 24, 9, 33]
    with llama.cramped_engine(async_batching=late) as engine:
        for prompt, sampling in zip(prompts, exactly(lengths), strict=True):
            engine.add_request(prompt, sampling)
        llama.check_greedy(completions_of(drain(engine, max_steps=2 * sum(lengths))), lengths)
        assert engine.stats().preemptions > 0
        assert engine.stats().pages_in_use == 0


def test_a_prompt_larger_than_the_pool_is_refused_and_holds_nobody_up(llama):
    with llama.cramped_engine() as engine:
        with pytest.raises(ValueError, match=r"100 tokens .* limit of 56.* raise kv_cache_bytes"):
            engine.add_request([5] * 100)
        llama.check_greedy(engine.generate(PROMPTS[:2], exactly([3, 3])), [3, 3])


def test_requests_end_at_the_length_limit(llama, engine):
    prompts = random_prompts([255, 250])
    for asked in 50, None:
        completions = engine.generate(prompts, max_new_tokens=asked, ignore_eos=True)
        llama.check_greedy(completions, [1, 6])
        assert {c.finish_reason for c in completions} == {"length"}


def test_results_are_ordered_by_prompt_then_sample_and_run_in_waves(engine):
    sampling = [
        cbjax.SamplingParams(n=n, max_new_tokens=new) for n, new in [(2, 9), (19, 1), (1, 2)]
    ]
    completions = engine.generate([[4], [5], [6]], sampling)
    expected = [(0, 0), (0, 1), *((1, i) for i in range(19)), (2, 0)]
    assert [(c.prompt_index, c.sample_index) for c in completions] == expected
    assert all(0 < c.timing.first_token <= c.timing.total for c in completions)
    assert engine.generate([]) == []


@pytest.mark.slow
def test_a_hundred_thousand_prompts(llama):
    with llama.engine(max_batch_requests=256, token_buckets=(256,)) as engine:
        completions = engine.generate([[3 + i % 200] for i in range(100_000)], max_new_tokens=1)
        assert engine.stats().steps["prefill"] == 391
    llama.check_greedy(completions[:200], [1] * 200)
    assert tokens(completions) == tokens(completions[:200]) * 500


@pytest.mark.parametrize("late", [False, True])
def test_cancel_ends_a_request_with_what_it_has(llama, late):
    with llama.engine(async_batching=late, max_batch_requests=8) as engine:
        running = engine.add_request(PROMPTS[0], n=8, max_new_tokens=50, ignore_eos=True)
        waiting = engine.add_request(PROMPTS[1])
        before = [delta for _ in range(5) for delta in engine.step()]
        for request_id in running, waiting, running:
            engine.cancel(request_id)
        assert engine.stats().pages_in_use == 0
        after = drain(engine) + engine.step() + engine.step()

    assert [(d.completion.finish_reason, d.token_ids) for d in after] == [("cancelled", [])] * 9
    first, *_, never_ran = completions_of(after)
    streamed = [delta for delta in before + after[:1] if delta.sample_index == 0]
    assert first.token_ids == [token for delta in streamed for token in delta.token_ids]
    assert first.text == "".join(delta.text for delta in streamed)
    llama.check_greedy([first], [4 if late else 5])
    assert (never_ran.token_ids, never_ran.timing.first_token) == ([], None)


def test_a_stream_adds_up_to_the_completion(engine):
    deltas = list(engine.stream("hello", max_new_tokens=30, ignore_eos=True))
    (completion,) = engine.generate("hello", max_new_tokens=30, ignore_eos=True)
    assert [delta.completion for delta in deltas] == [None] * 29 + [completion]
    assert [token for delta in deltas for token in delta.token_ids] == completion.token_ids
    assert "".join(delta.text for delta in deltas) == completion.text


def test_leaving_a_stream_cancels_it(llama, engine):
    for _ in engine.stream(PROMPTS[0], ignore_eos=True):
        assert engine.stats().pages_in_use > 0
        break
    assert engine.stats().pages_in_use == 0
    llama.check_greedy(engine.generate(PROMPTS, exactly(LENGTHS)), LENGTHS)


def test_added_requests_keep_their_deltas_while_another_call_steps(llama, engine):
    engine.add_request(PROMPTS[0], exactly([4])[0])
    engine.generate(PROMPTS[1], exactly([9])[0])
    assert engine.has_unfinished()
    llama.check_greedy(completions_of(drain(engine)), [4])


def test_threads_share_the_batch(llama, monkeypatch):
    monkeypatch.setattr("cbjax.engine.core.TURN_SECONDS", 0)  # Or one turn could end a request.
    with llama.engine() as engine, concurrent.futures.ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(engine.generate, [p], exactly([40])) for p in PROMPTS[:4]]
        llama.check_greedy([call.result()[0] for call in calls], [40] * 4)
        assert engine.stats().peak_running == 4


def test_nan_in_unused_pages_changes_nothing(llama):
    with llama.engine() as engine:
        runner = runner_of(engine)
        runner.state = runner.state._replace(pool=runner.state.pool * np.nan)
        llama.check_greedy(engine.generate(PROMPTS, exactly(LENGTHS)), LENGTHS)


def test_a_request_whose_logits_turn_nan_ends_alone(llama):
    model, poison = cbjax.load_model(llama.folder), VOCAB - 1
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[poison].set(np.inf)
    prompts = [PROMPTS[0], [4, poison, 5], PROMPTS[7], [4, 5], *PROMPTS[:2]]
    sampling = exactly([9] * 6, temperature=0, logit_bias={poison: -np.inf})
    sampling[3] = dataclasses.replace(sampling[3], logit_bias={poison: 100})
    with cbjax.Engine(model, **ENGINE) as engine:
        completions = engine.generate(prompts, sampling)
        again = engine.generate(prompts[0], sampling[0])  # In the pages that were poisoned.
    for index, output in (3, [poison]), (1, []):
        broken = completions.pop(index)
        assert (broken.finish_reason, broken.token_ids) == ("error", output)
        assert "NaN" in broken.error
    with llama.engine() as healthy:
        expected = healthy.generate([c.prompt_ids for c in completions + again], sampling[0])
    assert tokens(completions + again) == tokens(expected)


def test_inputs_can_be_overwritten_once_they_are_submitted(llama, monkeypatch):
    uploads, run = [], Runner.run

    def spy(self, key, *inputs):
        uploads.extend((x, x.copy()) for x in inputs if isinstance(x, np.ndarray))
        return run(self, key, *inputs)

    monkeypatch.setattr(Runner, "run", spy)
    prompt = np.array(PROMPTS[2])
    with llama.engine(async_batching=True) as engine:
        engine.add_request(prompt, exactly([6])[0])
        prompt[:] = 3
        (completion,) = completions_of(drain(engine))
    assert completion.prompt_ids == PROMPTS[2]
    llama.check_greedy([completion], [6])
    assert len(uploads) > 6
    assert all(np.array_equal(*pair) for pair in uploads), "the engine reused a dispatched array"


def test_nothing_compiles_after_warmup(llama):
    options = [{}, {"temperature": 1}, {"top_p": 0.5}, {"top_k": 5}]
    options += [{"logit_bias": {3: 1}, "min_new_tokens": 2}, {"logprobs": 2, "prompt_logprobs": 2}]
    with llama.engine(token_buckets=(8, 32), max_batch_requests=10) as engine:
        engine.warmup()
        warm = engine.stats().compiles
        with compilations() as compiled:
            for count, fields in itertools.product([1, 2, 3, 10], options):
                engine.generate(PROMPTS[:count], max_new_tokens=9, **fields)
            assert not compiled
            assert engine.stats().compiles == warm
            jax.jit(lambda x: x + 1)(1)
            assert compiled, "the listener hears nothing"


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_steps_work_does_not_grow_with_the_pool_or_the_length_limit(llama, dtype):
    model = cbjax.load_model(llama.folder, config_overrides={"max_position_embeddings": 2**16})

    def costs(scale):
        options = {"dtype": dtype, "kv_cache_bytes": scale * 2**21, "max_model_len": scale * 2**12}
        with cbjax.Engine(model, **(ENGINE | options)) as engine:
            program = runner_of(engine).programs[ProgramKey(StepKind.MIXED, 32)]
        return program.memory_analysis().temp_size_in_bytes, program.cost_analysis()["flops"]

    assert costs(16) == pytest.approx(costs(1), rel=0.01)
