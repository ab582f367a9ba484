"""Speculation changes no sample: an engine with drafts, against the same one without."""

from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import pytest

from cbjax import SamplingParams
from cbjax.speculation.ngram import FINISHED_KEPT, NgramDrafter, NgramIndex
from tests.helpers import completions_of, drain, exactly, random_prompts
from tests.speculation.scripted import check_same, scripted
from tests.tiny import GPT_OSS, QWEN_3_5, Tiny

PROMPTS = random_prompts([5, 1, 20, 9, 3, 12])
SEEDED = {"seed": 1, "ignore_eos": True, "logprobs": 0}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.0, "logprobs": 3},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 5, "presence_penalty": -4.0, "frequency_penalty": 0.7},
    {
        "temperature": 1.0,
        "repetition_penalty": 1.5,
        "min_new_tokens": 9,
        "logit_bias": {9: 6},
        "stop_token_ids": [9],
    },
    {"temperature": 1.0, "regex": "[a-z]{12}", "ignore_eos": False},
]
SAMPLING = [SamplingParams(**SEEDED | x, max_new_tokens=30 - i) for i, x in enumerate(OPTIONS)]
DRAFTING = {"speculation": "ngram", "max_draft_tokens": 3}


@pytest.mark.newest_jax
@pytest.mark.parametrize("late", [False, True])
def test_every_option_gives_the_same_samples_in_a_cramped_pool(llama, engine, late):
    stop = engine.generate(PROMPTS, SAMPLING)[0].text[-9:-6]
    expected = engine.generate(PROMPTS, SAMPLING, stop=stop)
    assert {str, int} <= {type(x.stop_reason) for x in expected}
    with scripted(expected), llama.cramped_engine(**DRAFTING, async_batching=late) as drafting:
        check_same(drafting.generate(PROMPTS, SAMPLING, stop=stop), expected)
        stats = drafting.stats()
    assert 20 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.preemptions > 0 == stats.pages_in_use


@pytest.mark.parametrize(
    ("family", "settings"),
    [pytest.param("gpt_oss", GPT_OSS, marks=pytest.mark.slow), ("qwen3_5_text", QWEN_3_5)],
    ids=["windows and experts", "recurrent"],
)
def test_other_kinds_of_layer_have_transformers_logprobs(tmp_path, family, settings):
    tiny, sampling = Tiny(tmp_path, family, **settings), exactly([30, 25, 9], temperature=1, seed=0)
    with tiny.engine() as engine:
        expected = engine.generate(PROMPTS[:3], sampling, logprobs=0)
    with scripted(expected), tiny.engine(**DRAFTING, async_batching=True) as engine:
        found = engine.generate(PROMPTS[:3], sampling, logprobs=0)
        assert 15 < engine.stats().accepted_tokens < engine.stats().drafted_tokens
    check_same(found, expected)
    tiny.check_logprobs(found)


def test_a_processor_sees_the_drafts_and_a_stream_goes_on_through_new_weights(llama):
    def after_the_last(logits, token_ids, lengths):
        last = jnp.take_along_axis(token_ids, lengths[:, None] - 1, axis=1)
        return jnp.where(jnp.arange(logits.shape[1]) == 40 + (last + 1) % 5, logits, -jnp.inf)

    with llama.engine(**DRAFTING, logits_processors=[after_the_last]) as engine:
        engine.add_request([40], max_new_tokens=60, logprobs=0)
        deltas = [delta for _ in range(14) for delta in engine.step()]
        engine.update_weights(llama.folder)
        deltas += drain(engine)
        assert engine.stats().accepted_tokens == engine.stats().drafted_tokens > 30
    (done,) = completions_of(deltas)
    assert (
        done.token_ids
        == [token for x in deltas for token in x.token_ids]
        == [41, 42, 43, 44, 40] * 12
    )
    assert done.text == "".join(x.text for x in deltas)
    assert done.weight_versions == [0, 1]
    llama.check_logprobs([done])


def test_drafting_stops_while_guesses_are_wrong_and_starts_again(llama):
    noise = {"temperature": 1.0, "seed": 0, "logit_bias": dict.fromkeys(range(40, 48), 50)}
    with llama.engine(**DRAFTING, token_buckets=(8,)) as engine:
        engine.generate([5], exactly([200]), **noise)
        wrong = engine.stats().drafted_tokens
        engine.generate([5], exactly([200]), logit_bias={40: 100})
        assert wrong < 20
        assert engine.stats().accepted_tokens > 100


def test_the_longest_ngram_wins_wherever_it_was():
    request = SimpleNamespace(prompt_ids=[1, 2, 3, 4, 5])
    outputs = [[9, 1, 2], [8, 9, 1, 2, 6, 7], [8, 9, 1, 2], [6, 6, 6], [5, 0]]
    samples = [mock.Mock(request=request, token_ids=request.prompt_ids + x) for x in outputs]
    index = NgramIndex()
    index.catch_up(samples)
    guesses = [index.guess(samples[i], 3) for i in (0, 2, 3, 4)]
    assert [x and x[:2] for x in guesses] == [([3, 4, 5], 2), ([6, 7], 8), ([6, 6, 6], 2), None]


def test_a_setting_that_cannot_work_is_refused(llama):
    with pytest.raises(ValueError, match=r"only Qwen3\.5 and Qwen3-Next have mtp"):
        llama.engine(speculation="mtp")
    with pytest.raises(ValueError, match="max_draft_tokens must be from 1 to 15"):
        llama.engine(speculation="ngram", max_draft_tokens=0)


@pytest.mark.parametrize(("prompts", "n"), [(60, 1), (1, 120)])
def test_the_ngram_indexes_follow_the_running_samples(llama, prompts, n):
    sizes, propose = [], NgramDrafter.propose

    def note(drafter, samples, count):
        guesses = propose(drafter, samples, count)
        sizes.append(sum(len(index._num_read) for index in drafter._indexes.values()))
        return guesses

    with (
        mock.patch.object(NgramDrafter, "propose", note),
        llama.engine(speculation="ngram") as engine,
    ):
        engine.generate([[5, 6, 7]] * prompts, n=n, max_new_tokens=5, ignore_eos=True)
    assert len(sizes) > 10
    assert max(sizes) <= (8 if n == 1 else 3 * 8 + FINISHED_KEPT)
