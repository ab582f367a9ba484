"""`/v1/completions` through OpenAI's client, against the library and transformers."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
from openai.types import Completion

from benchmarks.serving import MODEL
from cbjax.server import encoding
from tests import vocabularies
from tests.helpers import random_prompts
from tests.server.serving import serving, token_counts

pytestmark = pytest.mark.newest_jax

PROMPTS = ["the tide", "é 🦩"]
SAMPLED = {"temperature": 0.9, "seed": 3, "n": 2}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"max_new_tokens": 16}),
        ({"max_tokens": None, "stop": ["e", "x"]}, {"stop": ["e", "x"]}),
        (
            {"frequency_penalty": 1, "presence_penalty": -1, "top_p": 0.7, "logit_bias": {"70": 4}},
            {"frequency_penalty": 1, "presence_penalty": -1, "top_p": 0.7, "logit_bias": {70: 4}}
            | {"max_new_tokens": 16},
        ),
        (
            {"extra_body": {"regex": "[ab]+", "min_tokens": 4, "top_k": 2}, "user": "me"},
            {"regex": "[ab]+", "min_new_tokens": 4, "top_k": 2, "max_new_tokens": 16},
        ),
        ({"top_p": 0, "logprobs": False}, {"top_k": 1, "max_new_tokens": 16}),
        ({"extra_body": {"structured_outputs": {"regex": "[ab]{3}"}}}, {"regex": "[ab]{3}"}),
    ],
)
def test_whole_and_streamed_it_gives_the_librarys_samples(server, engine, theirs, ours):
    expected = engine.generate(PROMPTS, **SAMPLED, **ours)
    whole = server.complete(PROMPTS, **SAMPLED, **theirs)
    Completion.model_validate(whole.to_dict(), strict=True)
    assert [(x.index, x.text, x.finish_reason) for x in whole.choices] == [
        (i, c.text, c.finish_reason) for i, c in enumerate(expected)
    ]
    assert whole.usage.prompt_tokens == sum(len(c.prompt_ids) for c in expected[::2])
    assert whole.usage.completion_tokens == sum(len(c.token_ids) for c in expected)

    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = server.complete(PROMPTS, **SAMPLED, **theirs, stream=True, **usage)
    assert (last.choices, token_counts(last.usage)) == ([], token_counts(whole.usage))
    assert {(chunk.id, chunk.model, chunk.usage) for chunk in chunks} == {(last.id, MODEL, None)}
    for choice in whole.choices:
        own = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert "".join(x.text for x in own) == choice.text
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_has_transformers_logprobs(llama, server, max_tokens, stream):
    prompts = random_prompts([12, 1])
    fields = {"echo": True, "logprobs": 2, "extra_body": {"return_token_ids": True}}
    answer = server.complete(prompts, max_tokens=max_tokens, stream=stream, **fields)
    choices = [x for part in (answer if stream else [answer]) for x in part.choices]
    for prompt, choice in zip(prompts, sorted(choices, key=lambda x: x.index), strict=True):
        ids, found = prompt + choice.token_ids, choice.logprobs
        assert (choice.prompt_token_ids, len(choice.token_ids)) == (prompt, max_tokens)
        assert choice.text.startswith(llama.tokenizer.decode(prompt))
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert len(found.tokens) == len(found.text_offset) == len(ids)
        rows = llama.logprobs(ids)
        for at in range(1, len(ids)):
            row, best = rows[at - 1], found.top_logprobs[at]
            assert best[found.tokens[at]] == found.token_logprobs[at]
            assert found.token_logprobs[at] == pytest.approx(row[ids[at]], abs=1e-3)
            np.testing.assert_allclose(list(best.values())[:2], -np.sort(-row)[:2], atol=1e-3)


def test_vllms_prompt_logprobs_have_transformers_values_and_ranks(llama, server):
    fields = {"prompt_logprobs": 2, "add_special_tokens": False, "return_tokens_as_token_ids": True}
    (choice,) = server.complete(
        "tide", echo=True, logprobs=0, max_tokens=0, extra_body=fields
    ).choices
    ids = llama.tokenizer.encode("tide", add_special_tokens=False)
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in ids]
    assert choice.logprobs.text_offset == [0, 1, 2, 3]
    assert [len(best) for best in choice.logprobs.top_logprobs[1:]] == [1, 1, 1]
    first, *others = choice.prompt_logprobs
    assert first is None
    for token, found, row in zip(ids[1:], others, llama.logprobs(ids)[:-1], strict=True):
        ranks = {token: None} | {int(x): rank + 1 for rank, x in enumerate(np.argsort(-row)[:2])}
        assert {int(x): entry["rank"] for x, entry in found.items()} == ranks
        assert [x["logprob"] for x in found.values()] == pytest.approx(row[list(ranks)], abs=1e-3)


def test_tokens_have_their_names_and_their_places_in_the_text(server):
    with server.saying("aé!"):
        (echoed,) = server.complete("x</s>é", echo=True, logprobs=0).choices
        pieces = [x.choices[0].logprobs for x in server.complete("x</s>é", logprobs=0, stream=True)]
    accent = [r"bytes:\xc3", r"bytes:\xa9"]
    assert echoed.text == "x</s>éaé!"
    assert echoed.logprobs.tokens == ["<s>", "x", "</s>", *accent, "a", *accent, "!", "</s>"]
    assert echoed.logprobs.text_offset == [0, 0, 1, 5, 5, 6, 7, 7, 8, 9]
    assert [at for piece in pieces for at in piece.text_offset] == [6, 7, 7, 8, 9]


def test_a_checkpoint_that_does_not_sample_samples_at_openais_default_temperature(server, engine):
    (expected,) = engine.generate("a", temperature=1.0, seed=3, max_new_tokens=16)
    assert server.complete("a", seed=3).choices[0].text == expected.text


def test_tokens_with_one_text_have_a_name_each(llama):
    """`a` and `<0x61>` are two tokens, and the ids that pad the vocabulary have no text."""
    with serving(llama.folder, vocabularies.sentencepiece()) as server:
        (choice,) = server.complete("ab", max_tokens=40, logprobs=64, temperature=0).choices
    ranked = choice.logprobs.top_logprobs
    assert {len(best) for best in ranked} == {64}
    assert {"a", r"bytes:\x61", "z", "token_id:270", "token_id:271"} <= set().union(*ranked)


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_answer_is_the_small_ones_choice_repeated(server, stream):
    fields = {"echo": True, "logprobs": 64, "max_tokens": 0}
    expected, _ = server.complete([40] * 20, n=2, **fields).choices
    answer = server.complete([40] * 20, n=8, stream=stream, **fields)
    choices = [x for part in (answer if stream else [answer]) for x in part.choices]
    assert [x.logprobs for x in choices] == [expected.logprobs] * 8


def test_an_answer_is_encoded_no_further_than_it_is_read():
    items = itertools.count()
    content = {"a": [1], "choices": encoding.LazyList({"b": items} for _ in itertools.count())}
    assert next(encoding.blocks(content)).startswith('{"a":[1],"choices":[{"b":[0,1,2,')
    assert next(items) < encoding.BLOCK_CHARACTERS


def test_a_stream_is_server_sent_events_and_a_saved_body_reads_like_a_clean_one(server):
    body = json.dumps({"prompt": "a", "stream": True, "max_tokens": 2, "stop": None}, indent=1)
    status, text = server.ask("/v1/completions", body.replace("\n", "\r\n").encode("utf-8-sig"))
    *events, done, nothing = text.split("\n\n")
    assert (status, done, nothing) == (200, "data: [DONE]", "")
    assert [json.loads(x.removeprefix("data: "))["object"] for x in events] == [
        "text_completion"
    ] * 2


@pytest.mark.parametrize("stop", [None, "never"])
def test_tokens_share_a_chunk_when_there_are_too_many_to_send(server, stop):
    fields = {"n": 8, "max_tokens": 30, "logprobs": 2, "seed": 1, "temperature": 1, "stop": stop}
    whole = server.complete([40, 41], **fields).choices
    with mock.patch("cbjax.engine.output_processor.MERGED_DELTAS_A_SECOND", 1e-9):
        chunks = [x.choices[0] for x in server.complete([40, 41], stream=True, **fields)]
    assert len(chunks) <= 2 * 8 + 30
    for choice in whole:
        own = [x for x in chunks if x.index == choice.index]
        assert len(own[0].logprobs.tokens) == 1, "a first token never waits"
        assert "".join(x.text for x in own) == choice.text
        assert [t for x in own for t in x.logprobs.text_offset] == choice.logprobs.text_offset
        logprobs = [t for x in own for t in x.logprobs.token_logprobs]
        assert logprobs == pytest.approx(choice.logprobs.token_logprobs, abs=1e-5)
