"""Seeds, defaults, penalties and stops, through the engine."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import pytest
import torch

import cbjax
from cbjax import SamplingParams
from tests.helpers import exactly, random_prompts, tokens
from tests.tiny import ENGINE, VOCAB, edit_json

pytestmark = pytest.mark.newest_jax

PROMPTS = random_prompts([9, 4, 14, 2, 7, 11])
PROMPT = PROMPTS[0]
RANDOM = {"temperature": 1.0, "max_new_tokens": 16, "ignore_eos": True}


def distinct(completions):
    return len({tuple(ids) for ids in tokens(completions)})


def test_a_sample_depends_on_neither_neighbours_nor_chunks_nor_preemption(llama, engine):
    kinds = [
        {"temperature": 0.9},
        {"temperature": 0},
        {"repetition_penalty": 1.8, "top_k": 20},
        {"top_p": 0.8, "min_p": 0.01},
        {"temperature": 0, "frequency_penalty": -0.4, "presence_penalty": 2.0},
        {"temperature": 1.2, "logit_bias": {7: 4.0}, "min_new_tokens": 28, "stop_token_ids": [7]},
    ]
    sampling = [exactly([30], seed=i, **fields)[0] for i, fields in enumerate(kinds)]
    alone = [
        engine.generate(*request)[0].token_ids for request in zip(PROMPTS, sampling, strict=True)
    ]
    unseeded = [SamplingParams(**RANDOM)] * 2
    assert tokens(engine.generate(PROMPTS[:2] + PROMPTS, unseeded + sampling))[2:] == alone
    for late in False, True:
        with llama.cramped_engine(max_batch_tokens=5, async_batching=late) as cramped:
            assert tokens(cramped.generate(PROMPTS[::-1], sampling[::-1])) == alone[::-1]
            assert cramped.stats().preemptions > 2


@pytest.mark.parametrize(("prompts", "n"), [([PROMPT], 4), ([PROMPT] * 8, 1)])
def test_one_seed_gives_distinct_repeatable_samples(engine, prompts, n):
    flat = RANDOM | {"temperature": 1e6}
    first, again, other = (engine.generate(prompts, n=n, seed=seed, **flat) for seed in (5, 5, 6))
    assert first == again
    assert distinct(first + other) == 2 * n * len(prompts)
    assert {len(ids) for ids in tokens(first)} == {16}


def test_a_per_prompt_seed_is_used_as_given(engine):
    seeded = SamplingParams(seed=3, **RANDOM)
    completions = engine.generate([PROMPT] * 3, [seeded] * 3)
    *_, last = engine.stream(PROMPT, seeded)
    assert distinct([*completions, last.completion, *engine.generate(PROMPT, seeded)]) == 1
    assert distinct(engine.generate([PROMPT] * 3, [seeded] * 3, seed=3)) == 3


def test_without_a_seed_each_call_differs(engine):
    assert distinct([engine.generate(PROMPT, **RANDOM)[0] for _ in range(3)]) == 3


def test_a_jax_key_is_a_seed(engine):
    keys = jax.random.key(7), jax.random.PRNGKey(7), *jax.random.split(jax.random.key(7))
    typed, raw, *split = (engine.generate(PROMPT, seed=key, **RANDOM)[0] for key in keys)
    assert typed == raw
    assert distinct([typed, *split]) == 3


def test_the_repetition_penalty_is_transformers(llama, engine):
    options = {"repetition_penalty": 1.6, "max_new_tokens": 40, "min_new_tokens": 40}
    expected = llama.model.generate(torch.tensor([PROMPT]), do_sample=False, **options)
    (completion,) = engine.generate(PROMPT, temperature=0, **options)
    assert PROMPT + completion.token_ids == expected[0].tolist()


def test_a_presence_penalty_counts_the_output_and_not_the_prompt(engine):
    bias = {PROMPT[0]: 300, PROMPT[1]: 200}
    fields = {"temperature": 0, "presence_penalty": 1000, "logit_bias": bias, "ignore_eos": True}
    (completion,) = engine.generate(PROMPT, max_new_tokens=100, **fields)
    assert completion.token_ids[:2] == PROMPT[:2]
    assert len(set(completion.token_ids)) == 100


STORED = {"temperature": 0.7, "top_k": 3, "repetition_penalty": 1.9}
GREEDY = {"temperature": 0, "repetition_penalty": 1.9}


@pytest.mark.parametrize(
    ("do_sample", "cases"),
    [
        (
            True,
            [
                ({}, STORED),
                ({"frequency_penalty": 0, "top_p": 1}, STORED),
                ({"top_k": -1}, STORED | {"top_k": 0}),
                ({"repetition_penalty": 1.1}, STORED | {"repetition_penalty": 1.1}),
                ({"temperature": 1.0}, {"temperature": 1.0}),
            ],
        ),
        (
            False,
            [
                ({}, GREEDY),
                ({"frequency_penalty": 0, "top_p": 1, "top_k": -1, "min_p": 0}, GREEDY),
                ({"repetition_penalty": 1.1}, GREEDY | {"repetition_penalty": 1.1}),
                *((x, GREEDY | x | {"temperature": 1}) for x in [{"top_p": 0.9}, {"min_p": 0.01}]),
                ({"top_k": 9}, GREEDY | {"top_k": 9, "temperature": 1}),
                ({"temperature": 1.0}, {"temperature": 1.0}),
            ],
        ),
    ],
)
def test_only_a_temperature_sets_the_checkpoints_defaults_aside(
    llama, engine, tmp_path, do_sample, cases
):
    folder = llama.copy(tmp_path)
    edit_json(folder / "generation_config.json", do_sample=do_sample, **STORED)
    common = {"seed": 0, "max_new_tokens": 40, "ignore_eos": True}
    with cbjax.Engine(folder, **ENGINE) as opinionated:
        for given, meant in cases:
            expected = engine.generate(PROMPT, **common, **meant)
            assert opinionated.generate(PROMPT, **common, **given) == expected, given


def test_options_that_ban_every_token_are_refused(engine):
    banned = dict.fromkeys(range(VOCAB), -math.inf)
    with pytest.raises(ValueError, match="logit_bias bans every token"):
        engine.generate(PROMPT, logit_bias=banned)
    with pytest.raises(ValueError, match=r"logit_bias and min_new_tokens.* ban every token"):
        engine.generate(PROMPT, logit_bias=banned | {2: 0}, min_new_tokens=1)


def test_a_stop_string_with_a_special_token_and_more_stops(engine):
    (c,) = engine.generate(PROMPT, stop="<s><s>", logit_bias={1: 100}, max_new_tokens=9)
    assert (c.token_ids, c.stop_reason, c.text) == ([1, 1], "<s><s>", "")


def test_a_special_token_works_as_a_stop_string(engine):
    (completion,) = engine.generate(PROMPT, stop="<s>", logit_bias={1: 100}, max_new_tokens=3)
    assert (completion.token_ids, completion.finish_reason) == ([1], "stop")


@pytest.mark.parametrize("listed", [[2, 7], 7], ids=["both", "2-in-the-tokenizer-alone"])
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_each_of_the_checkpoints_eos_ids_stops(llama, tmp_path, file, listed):
    folder = llama.copy(tmp_path)
    (folder / "generation_config.json").unlink()
    fields = json.loads((llama.folder / file).read_text()) | {"eos_token_id": listed}
    (folder / file).write_text(json.dumps(fields))
    sampling = [SamplingParams(logit_bias={eos: 100}, max_new_tokens=3) for eos in (2, 7)]
    sampling += [
        dataclasses.replace(sampling[1], **o) for o in ({"ignore_eos": True}, {"min_new_tokens": 2})
    ]
    with cbjax.Engine(folder, **ENGINE) as engine:
        two, seven, ignored, delayed = engine.generate([PROMPT] * 4, sampling)
    assert (two.token_ids, two.finish_reason, two.stop_reason) == ([2], "stop", 2)
    assert (seven.token_ids, seven.stop_reason, seven.text) == ([7], 7, "")
    assert (ignored.token_ids, ignored.finish_reason) == ([7] * 3, "length")
    assert (delayed.token_ids.index(7), delayed.finish_reason) == (2, "stop")


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_and_stop_tokens(llama, include, late):
    letters = dict.fromkeys(llama.tokenizer.convert_tokens_to_ids(list("abcdefgh")), 50.0)
    fields = RANDOM | {"seed": 1, "logit_bias": letters, "include_stop_in_text": include}
    fields["temperature"] = 3.0
    with llama.engine(async_batching=late) as engine:
        (whole,) = engine.generate(PROMPT, **fields)
        stop = whole.text[5:8]
        end = whole.text.index(stop) + 3
        deltas = list(engine.stream(PROMPT, stop=[stop, whole.text[:2] + "!"], **fields))
        (by_token,) = engine.generate(PROMPT, stop_token_ids=whole.token_ids[5], **fields)
        assert engine.stats().pages_in_use == 0

    stopped = deltas[-1].completion
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", stop)
    assert stopped.token_ids == whole.token_ids[:end]
    assert (
        stopped.text == "".join(d.text for d in deltas) == whole.text[: end if include else end - 3]
    )
    end = whole.token_ids.index(whole.token_ids[5]) + 1
    assert (by_token.token_ids, by_token.stop_reason) == (whole.token_ids[:end], whole.token_ids[5])
    assert by_token.text == whole.text[: end if include else end - 1]


def test_a_processor_reads_each_rows_prompt_length_and_arguments(llama):
    def counting(logits, token_ids, lengths, rows):
        wanted = rows.args["first"] + rows.args["step"] * (lengths - rows.prompt_lengths)
        return jnp.where(jnp.arange(logits.shape[1]) == wanted[:, None], logits, -jnp.inf)

    def with_a_setting(logits, token_ids, lengths, factor=2.0):
        return logits * factor

    options = {"logits_processors": [with_a_setting, counting]}
    with pytest.raises(ValueError, match=r"\[1\] fails under jit: 'first'; is that in processor_"):
        llama.engine(**options)
    with llama.engine(**options, processor_args={"step": 1, "first": 10}) as engine:
        own = [None, {"first": 50}, {"first": 20, "step": 3}]
        sampling = [SamplingParams(max_new_tokens=3, processor_args=x) for x in own]
        found = tokens(engine.generate([[5], [5, 6, 7], [8] * 40], sampling))
        with pytest.raises(ValueError, match="processor_args has 'last'"):
            engine.generate([5], processor_args={"last": 1})
    assert found == [[10, 11, 12], [50, 51, 52], [20, 23, 26]]
