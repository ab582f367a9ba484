"""`resume` and `cancel_all`: a sample that is stopped anywhere goes on as the unbroken one."""

import dataclasses
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal
from unittest import mock

import numpy as np
import pydantic
import pytest

from cbjax import Completion, SamplingParams
from cbjax.engine.input_processor import InputProcessor
from tests.helpers import completions_of, drain, random_prompts

PROMPTS = random_prompts([9, 4])
SEEDED = {"temperature": 1.0, "seed": 3, "max_new_tokens": 24, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"tool": {"enum": ["search", "sum"]}, "n": {"type": "boolean"}},
    "required": ["tool", "n"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


def check_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for name in "logprobs", "prompt_logprobs":
            assert getattr(ours, name) == pytest.approx(getattr(theirs, name), abs=1e-4)
        assert [*map(list, ours.top_logprobs or [])] == [*map(list, theirs.top_logprobs or [])]
        blank = dict.fromkeys(["logprobs", "top_logprobs", "prompt_logprobs"])
        assert dataclasses.replace(ours, **blank) == dataclasses.replace(theirs, **blank)


def options_of(case, engine):
    if case == "constraint":
        return SEEDED | {"json_schema": SCHEMA, "ignore_eos": False, "max_new_tokens": 60}
    if case == "penalties":
        penalties = {"frequency_penalty": 2.0, "presence_penalty": -3.0, "repetition_penalty": 1.4}
        return SEEDED | penalties | {"logprobs": 2, "prompt_logprobs": 0}
    letters = SEEDED | {"logit_bias": {engine.tokenizer.encode(x)[-1]: 30 for x in "ab"}}
    text = engine.generate(PROMPTS[0], **letters)[0].text
    assert text[:3] in text[8:-1]
    return letters | {"stop": text[:3], "min_new_tokens": 8}  # Its first time does not count.


@pytest.mark.parametrize("case", ["penalties", "constraint", "stop string"])
def test_a_sample_that_is_cancelled_after_any_step_goes_on_as_the_unbroken_one(engine, case):
    options = options_of(case, engine)
    (expected,) = engine.generate(PROMPTS[0], **options)
    assert expected.finish_reason == ("length" if case == "penalties" else "stop")
    stopped = []
    for steps in range(len(expected.token_ids)):
        engine.add_request(PROMPTS[0], **options)
        for _ in range(steps):
            engine.step()
        engine.cancel_all()
        stopped += completions_of(drain(engine))
    assert [len(x.token_ids) for x in stopped] == list(range(len(expected.token_ids)))
    check_same(engine.resume(stopped, **options | {"seed": None}), [expected] * len(stopped))


def test_cut_off_samples_go_on_in_their_order_and_finished_ones_stay(engine):
    expected = engine.generate(PROMPTS, n=2, logprobs=0, **SEEDED)
    parts = engine.generate(PROMPTS, n=2, logprobs=0, **SEEDED | {"max_new_tokens": 5})
    parts = engine.resume(pickle.loads(pickle.dumps(parts)), n=2, **SEEDED | {"max_new_tokens": 9})
    assert [len(x.token_ids) for x in parts] == [9] * 4
    stopped = dataclasses.replace(parts[0], finish_reason="stop")
    *found, whole, same = engine.resume([*parts[::-1], expected[1], stopped], **SEEDED)
    check_same(found, expected[::-1])
    assert (whole, same) == (expected[1], stopped)


def test_a_completion_from_an_earlier_release_goes_on_by_its_seed(engine):
    parts = engine.generate(PROMPTS, n=2, **SEEDED | {"max_new_tokens": 5})
    for part in parts:
        del vars(part)["draw_key"], vars(part)["routed_experts"]
    parts = pickle.loads(pickle.dumps(parts))
    assert engine.resume(parts, **SEEDED) == engine.generate(PROMPTS, n=2, **SEEDED)


def test_each_token_keeps_the_logprob_and_the_version_of_its_weights(llama, trained):
    with llama.engine() as engine:
        (part,) = engine.generate(PROMPTS[0], logprobs=0, **SEEDED | {"max_new_tokens": 5})
        engine.update_weights(trained.folder)
        (whole,) = engine.resume(part, **SEEDED)
    assert (whole.weight_versions, whole.version_starts) == ([0, 1], [0, 5])
    assert whole.logprobs[:5] == part.logprobs
    new = trained.logprobs(whole.prompt_ids + whole.token_ids)[range(13, 32), whole.token_ids[5:]]
    assert whole.logprobs[5:] == pytest.approx(new, abs=1e-3)


def test_what_cannot_be_resumed_is_refused(engine):
    (part,) = engine.generate(PROMPTS[0], max_new_tokens=2, ignore_eos=True)
    with pytest.raises(ValueError, match="completion 0: logprobs is 0, but"):
        engine.resume(part, logprobs=0)
    with pytest.raises(TypeError, match="item 1 is 'text'"):
        engine.resume([part, "text"])
    with pytest.raises(ValueError, match="token id 999 is outside"):
        engine.resume(dataclasses.replace(part, token_ids=[999]))


def test_cancel_all_reaches_a_call_that_is_still_tokenizing_while_the_engine_sleeps(engine):
    began, may_go_on, requests = threading.Event(), threading.Event(), InputProcessor.requests

    def slowly(*arguments):
        began.set()
        assert may_go_on.wait(60)
        return requests(*arguments)

    engine.sleep()
    with ThreadPoolExecutor(1) as thread, mock.patch.object(InputProcessor, "requests", slowly):
        call = thread.submit(engine.generate, PROMPTS, **SEEDED)
        assert began.wait(60)
        engine.cancel_all()
        may_go_on.set()
        try:
            parts = call.result(60)
        finally:
            engine.wake()
    assert [(x.finish_reason, x.token_ids) for x in parts] == [("cancelled", [])] * 2
    assert engine.resume(parts, **SEEDED) == engine.generate(PROMPTS, **SEEDED)


def test_what_a_user_does_to_the_tokenizer_does_not_reach_the_engine(llama, engine):
    text = "one two three four"
    assert len(engine.tokenizer(text, truncation=True, max_length=2).input_ids) == 2
    engine.tokenizer.chat_template = "changed"
    (done,) = engine.generate([{"role": "user", "content": text}], max_new_tokens=1)
    assert text in llama.tokenizer.decode(done.prompt_ids)


def test_a_prompt_that_was_cancelled_while_it_was_scored_is_scored_whole(llama, engine):
    engine.add_request(random_prompts([80])[0], max_new_tokens=0)
    engine.step()
    engine.cancel_all()
    (whole,) = engine.resume(completions_of(drain(engine)), max_new_tokens=0)
    assert len(whole.prompt_logprobs) == 80
    llama.check_logprobs([whole])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"token_ids": [5, 6]}, "its logprobs has 4 entries, where 2 are due"),
        ({"prompt_ids": [5]}, "its prompt_logprobs has 9 entries, where 1 are due"),
        ({"weight_versions": []}, "its version_starts has 1 entries"),
        ({"token_ids": "abcd"}, "token_ids must be an integer"),
        ({"draw_key": 2**64}, "draw_key must be from"),
        ({"top_logprobs": [{}] * 4, "sampling": None}, "it has top logprobs; pass logprobs again"),
    ],
)
def test_an_edited_completion_whose_fields_disagree_is_refused(engine, edit, message):
    (part,) = engine.generate(
        PROMPTS[0], logprobs=0, prompt_logprobs=0, **SEEDED | {"max_new_tokens": 4}
    )
    with pytest.raises(ValueError, match=message):
        engine.resume(dataclasses.replace(part, **edit), **SEEDED)
    as_array = dataclasses.replace(part, token_ids=np.array(part.token_ids))
    assert engine.resume(as_array, **SEEDED) == engine.resume(part, **SEEDED)


def test_a_pickled_completion_goes_on_with_its_own_options(engine):
    class Answer(pydantic.BaseModel, extra="forbid"):  # A local class does not pickle.
        word: Literal["abcdefgh", "abcdwxyz"]

    each = [
        SamplingParams(temperature=1.0, seed=1, regex="[xyz]{12}", logprobs=2),
        SamplingParams(temperature=0.7, seed=2, json_schema=Answer),
        SamplingParams(temperature=2.0, seed=3, top_k=5, frequency_penalty=1.0),
    ]
    prompts = [PROMPTS[0]] * 3
    wholes = engine.generate(prompts, each, max_new_tokens=20)
    parts = pickle.loads(pickle.dumps(engine.generate(prompts, each, max_new_tokens=4)))
    check_same(engine.resume(parts, max_new_tokens=20), wholes)
    from_json = Completion(**json.loads(json.dumps(dataclasses.asdict(parts[2]))))
    assert engine.resume([from_json], max_new_tokens=20)[0].token_ids == wholes[2].token_ids

    (other,) = engine.resume(parts[0], max_new_tokens=20, regex="[xyz]{4}ab")
    assert other.text == parts[0].text + "ab"
    (greedy,) = engine.generate([prompts[2] + parts[2].token_ids], max_new_tokens=4)
    from_old_release = dataclasses.replace(parts[2], sampling=None)
    for done, sampling in (parts[2], SamplingParams()), (from_old_release, None):
        assert engine.resume(done, sampling, max_new_tokens=8)[0].token_ids[4:] == greedy.token_ids
