"""A checkpoint's generation config, against transformers' `generate`."""

import pytest
import torch

import cbjax
from tests.tiny import ENGINE, Reference, edit_json

PROMPT = [5, 9, 33, 70]


def theirs(folder):
    reference = Reference(folder)
    options = {"max_new_tokens": 10, "tokenizer": reference.tokenizer}
    return reference.model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


def with_fields(llama, tmp_path, **fields):
    folder = llama.copy(tmp_path)
    edit_json(folder / "generation_config.json", _from_model_config=False, **fields)
    return folder


@pytest.fixture(scope="module")
def plain(llama):
    return theirs(llama.folder)


@pytest.mark.parametrize("case", ["suppress_tokens", "stop_strings", "min_new_tokens", "config"])
def test_what_it_honours_gives_transformers_tokens(llama, plain, tmp_path, case):
    text = next(x for x in map(llama.tokenizer.decode, plain[1:]) if x.isascii() and x.strip())
    fields = {
        "suppress_tokens": {"suppress_tokens": [*plain[:2], 10**6]},
        "stop_strings": {"stop_strings": text},
        "min_new_tokens": {"min_new_tokens": 6, "eos_token_id": plain[1]},
        "config": {},
    }
    folder = with_fields(llama, tmp_path, **fields[case])
    if case == "config":
        (folder / "generation_config.json").unlink()
        edit_json(folder / "config.json", repetition_penalty=0.2)
        cbjax.save_model(cbjax.load_model(folder), folder, overwrite=True)
    with cbjax.Engine(folder, **ENGINE) as engine:
        (done,) = engine.generate([PROMPT], max_new_tokens=10)
    assert plain != done.token_ids == theirs(folder)


def test_suppressed_tokens_hold_for_every_request_unless_it_has_a_bias(llama, plain, tmp_path):
    folder = with_fields(llama, tmp_path, suppress_tokens=plain[:1])
    options = {"max_new_tokens": 1, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    with cbjax.Engine(folder, **ENGINE) as engine:
        (banned,) = engine.generate([PROMPT], **options)
        (allowed,) = engine.generate([PROMPT], logit_bias={plain[0]: 0}, **options)
        (score,) = engine.score([PROMPT], [plain[:1]])
    assert banned.token_ids != allowed.token_ids == plain[:1] == list(banned.top_logprobs[0])
    assert score.is_greedy


@pytest.mark.parametrize(
    "fields",
    [
        {"num_beams": 3},
        {"forced_eos_token_id": 0},
        {"bad_words_ids": [[4, 5]]},
        {"begin_suppress_tokens": [4]},
        {"no_repeat_ngram_size": 2},
        {"min_length": 10},
        {"sequence_bias": [[[7], 1.0]]},
        {"typical_p": 0.5, "do_sample": True},
        {"penalty_alpha": 0.6},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_default_that_it_lacks_is_refused_until_a_temperature_is_given(llama, tmp_path, fields):
    with cbjax.Engine(with_fields(llama, tmp_path, **fields), **ENGINE) as engine:
        with pytest.raises(ValueError, match=f"sets {next(iter(fields))}, .*give a temperature"):
            engine.generate([PROMPT], max_new_tokens=1, top_p=0.9)
        assert engine.generate([PROMPT], max_new_tokens=1, temperature=0)[0].token_ids
        assert engine.generate([PROMPT], max_new_tokens=0)[0].prompt_logprobs


def test_fields_that_are_off_or_only_limit_the_length_change_nothing(llama, plain, tmp_path):
    fields = {"num_beams": 1, "bad_words_ids": [], "typical_p": 0.5, "max_new_tokens": 2}
    with cbjax.Engine(with_fields(llama, tmp_path, min_length=0, **fields), **ENGINE) as engine:
        assert engine.generate([PROMPT], max_new_tokens=10)[0].token_ids == plain
