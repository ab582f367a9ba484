"""Structured output, judged by `re`, by jsonschema, and by transformers' logits."""

import json
import re
from typing import Literal
from unittest import mock

import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest
import tokenizers

import cbjax
from cbjax import SamplingParams
from cbjax.engine import startup
from tests import vocabularies
from tests.helpers import SMALL, command, random_prompts, results_in, tokens
from tests.text.test_replies import markup_of
from tests.tiny import ENGINE


class Bird(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=3)
    legs: int = pydantic.Field(ge=0, le=20)
    flies: bool | None


PROMPTS = random_prompts([4, 1, 9, 2, 6, 3])
CHOICES = ["yes", "yes, 🦩", "", 'a "b"\n/c\\', "</s>"]
PATTERN = r"\d{2}/[a-cé]{3,9}</s>"
SAMPLED = {"temperature": 1.0, "seed": 0}


def test_every_sample_follows_its_constraint(engine):
    def texts(n, **constraint):
        completions = engine.generate(PROMPTS[0], n=n, **SAMPLED, **constraint)
        assert {c.finish_reason for c in completions} == {"stop"}
        return [c.text for c in completions]

    assert set(texts(128, choices=CHOICES)) == set(CHOICES)
    for text in texts(8, regex=PATTERN):
        assert re.fullmatch(PATTERN, text, re.ASCII)
    for schema in Bird, Bird.model_json_schema(), json.dumps(Bird.model_json_schema()):
        for text in texts(4, json_schema=schema):
            jsonschema.validate(json.loads(text), Bird.model_json_schema())


def test_greedy_takes_transformers_likeliest_token_of_those_allowed(llama, engine):
    (c,) = engine.generate(PROMPTS[0], regex="[a-z]{20}", logprobs=0)
    letters = np.array(llama.tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz")))
    expected = letters[llama.output_logits(c)[:20, letters].argmax(axis=1)]
    assert c.token_ids == [*expected, vocabularies.EOS]
    llama.check_logprobs([c])


def test_neighbours_overlap_and_preemption_change_nothing(llama, engine):
    options = [{"regex": "[a-z ]{25}"}, {}, {"json_schema": Bird}, {"top_p": 0.8}, {}]
    options.append({"choices": CHOICES, "frequency_penalty": 1})
    sampling = [
        SamplingParams(seed=i, temperature=1.0, max_new_tokens=30, **x)
        for i, x in enumerate(options)
    ]
    alone = [engine.generate([p], [s])[0] for p, s in zip(PROMPTS, sampling, strict=True)]
    with llama.cramped_engine(async_batching=True) as cramped:
        assert tokens(cramped.generate(PROMPTS, sampling)) == tokens(alone)
        assert cramped.stats().preemptions


def test_a_sentencepiece_vocabulary_keeps_the_leading_space(llama):
    with cbjax.Engine(llama.folder, tokenizer=vocabularies.sentencepiece(), **ENGINE) as engine:
        completions = engine.generate("a b", choices=[" a é", "ab"], n=16, **SAMPLED)
    assert {c.text for c in completions} == {" a é", "ab"}


def test_a_leading_space_is_kept_behind_a_prompt_of_special_tokens(llama):
    with cbjax.Engine(llama.folder, tokenizer=vocabularies.sentencepiece(), **ENGINE) as engine:
        assert engine.generate([[vocabularies.BOS]], choices=[" a"])[0].text == " a"


def test_a_vocabulary_with_a_metaspace_decoder(llama):
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(["is it yes or no"] * 9, special_tokens=vocabularies.SPECIAL)
    tokenizer = vocabularies.wrap(tokenizers.Tokenizer.from_str(trained.to_str()))
    with cbjax.Engine(llama.folder, tokenizer=tokenizer, **ENGINE) as engine:
        completions = engine.generate("is it", choices=["yes", " no or"], n=16, **SAMPLED)
    assert {c.text for c in completions} == {"yes", " no or"}


def test_an_added_token_is_allowed_where_its_text_is_unless_it_is_special(llama):
    tokenizer = vocabularies.byte_level()
    tokenizer.add_tokens(["<think>"])
    think = tokenizer.convert_tokens_to_ids("<think>")
    with cbjax.Engine(llama.folder, tokenizer=tokenizer, **ENGINE) as engine:
        bias = {think: 99, vocabularies.BOS: 99}
        (c,) = engine.generate("a", regex="<think><s>", logit_bias=bias)
    spelt = tokenizer.convert_tokens_to_ids(list("<s>"))
    assert c.token_ids == [think, *spelt, vocabularies.EOS]


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
def test_a_reasoning_model_reasons_freely_and_then_follows_the_constraint(llama, special):
    tokenizer = vocabularies.tokenizer_that_calls(special=special)
    tokenizer.add_tokens(["<think>", "</think>"])
    close = tokenizer.convert_tokens_to_ids("</think>")
    chat, think = [{"role": "user", "content": "hi"}], {"chat_template_kwargs": {"think": True}}
    fields = {"n": 8, "json_schema": Bird, "logit_bias": {close: 4}, **SAMPLED, **think}
    with cbjax.Engine(llama.folder, tokenizer=tokenizer, **ENGINE) as engine:
        whole = engine.generate(chat, **fields)
        resumed = engine.resume(engine.generate(chat, max_new_tokens=9, **fields), **fields)
        (own,) = engine.generate(chat, regex="a</think>b", **think)
        (plain,) = engine.generate("Say yes:", choices=["yes"], logit_bias={close - 1: 99})
    assert [c.text for c in resumed] == [c.text for c in whole]
    reasonings = set()
    for c in whole:
        reasoning, answer = c.text.split("</think>", 1)
        assert (c.finish_reason, c.answer) == ("stop", answer.lstrip())
        Bird.model_validate_json(c.answer)
        reasonings.add(reasoning)
    assert len(reasonings) > 4
    assert (own.answer, plain.text, plain.answer) == ("a</think>b", "yes", "yes")


def test_a_minimum_length_gives_way_only_where_the_constraint_allows_nothing_else(engine):
    eager = {"min_new_tokens": 8, "logit_bias": {vocabularies.EOS: 99}}
    (short,) = engine.generate(PROMPTS[0], choices=["yes"], **eager)
    (long,) = engine.generate(PROMPTS[0], regex="a+", **eager)
    assert [(c.text, c.finish_reason) for c in (short, long)] == [
        ("yes", "stop"),
        ("a" * 8, "stop"),
    ]


def test_a_bias_that_bans_all_that_a_constraint_allows_is_named(llama, engine):
    bias = {llama.tokenizer.convert_tokens_to_ids("b"): -np.inf}
    (c,) = engine.generate(PROMPTS[0], choices=["ab"], logit_bias=bias, logprobs=0)
    assert (c.text, c.finish_reason, len(c.logprobs)) == ("a", "error", 1)
    assert "logit_bias, the constraint" in c.error


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"regex": "a;b", "stop": ";"}, ("a", "error")),
        ({"regex": "a;b", "stop_token_ids": [29]}, ("a", "error")),
        (
            {"regex": "a(;b)?", "stop": ";", "min_new_tokens": 1, "logit_bias": {29: 99}},
            ("a", "stop"),
        ),
        ({"regex": "a;", "stop": ";", "include_stop_in_text": True}, ("a;", "stop")),
    ],
)
def test_a_users_stop_is_an_error_where_it_leaves_invalid_text(engine, fields, ending):
    (c,) = engine.generate(PROMPTS[0], **fields)
    assert (c.text, c.finish_reason) == ending


def test_an_answer_lacks_the_eos_that_its_text_keeps(engine):
    keeps = {"include_stop_in_text": True, "skip_special_tokens": False}
    (c,) = engine.generate(PROMPTS[0], choices=["a</s>"], **keeps)
    assert (c.text, c.answer, c.finish_reason) == ("a</s></s>", "a</s>", "stop")


@pytest.mark.parametrize("family", ["its-own", "unknown"])
def test_a_strict_tool_is_refused_if_its_calls_cannot_be_enforced(llama, family):
    tokenizer = vocabularies.tokenizer_that_calls("{{ c.function.name }}!")
    if family == "its-own":
        tokenizer = markup_of(family)[1]
    inputs = startup.prepare(llama.folder, None, tokenizer, **ENGINE).input_processor()

    def submit(strict):
        tools = [{"type": "function", "function": {"name": "f", "strict": strict}}]
        chat = [{"role": "user", "content": "hi"}]
        return inputs.requests([chat], None, {"chat_template_kwargs": {"tools": tools}})[0]

    assert submit(strict=False).constraint is None
    with pytest.raises(ValueError, match="cannot be enforced; leave strict out"):
        submit(strict=True)


def test_sets_and_validators_hold_in_an_engine(engine):
    class Hand(pydantic.BaseModel, extra="forbid"):
        cards: set[Literal[1, 2, 3]] = pydantic.Field(min_length=2)

        @pydantic.model_validator(mode="after")
        def is_short(self):
            assert len(self.cards) == 2, "too many"
            return self

    completions = engine.generate(PROMPTS[0], json_schema=Hand, n=16, **SAMPLED)
    for c in completions:
        cards = json.loads(c.text)["cards"]
        assert len(set(cards)) == len(cards)
        assert c.finish_reason == "stop" if len(cards) == 2 else "too many" in c.error
    assert {c.finish_reason for c in completions} == {"stop", "error"}


def test_a_constraint_that_gives_up_is_an_error_and_never_a_stop(engine):
    few_states = llguidance.LLParserLimits(max_lexer_states=30, verbose_errors=False)
    with mock.patch("llguidance.LLParserLimits", return_value=few_states):
        sampling = [SamplingParams(regex="[xy]{200}"), SamplingParams(max_new_tokens=3)]
        broken, plain = engine.generate(PROMPTS[:2], sampling)
    assert (broken.finish_reason, plain.finish_reason) == ("error", "length")
    assert "could not be followed" in broken.error


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"json_schema": {"type": "bird"}}, "prompt 0: json_schema cannot .* Invalid type: bird$"),
        ({"json_schema": {"type": "array", "contains": {}}}, "contains"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "json_schema cannot be enforced"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": "[]"}, "json_schema must be a dict"),
        ({"regex": "a("}, "(?s)regex cannot be enforced.*unclosed group"),
        ({"regex": "(?=a)a"}, "(?s)regex cannot be enforced.*look-around"),
        ({"choices": []}, "one or more strings"),
        ({"choices": "ab"}, "one or more strings"),
        ({"choices": [1]}, "each of choices must be a string"),
        ({"choices": ["a"], "regex": "a"}, "regex and choices cannot be combined"),
        ({"regex": "a", "ignore_eos": True}, "leave ignore_eos off"),
    ],
)
def test_a_bad_one_is_refused_when_it_is_submitted(engine, fields, message):
    with pytest.raises(ValueError, match=message):
        engine.add_request(PROMPTS[0], **fields)


def test_a_job_takes_them_as_flags_and_on_its_lines(llama, tmp_path):
    lines = [{"prompt": "a"}, {"prompt": "b", "json_schema": {"const": [1]}}]
    (source := tmp_path / "in.json").write_text(json.dumps(lines))
    flags = "--input", source, "--output", tmp_path / "o.jsonl", '--json-schema={"enum": ["x"]}'
    flags += ("--sampling-columns=json_schema",)
    for new in 2, 0:
        assert f"{new} of them new" in command("generate", llama.folder, *flags, *SMALL).stderr
    assert [json.loads(row["text"]) for row in results_in(tmp_path / "o.jsonl")] == ["x", [1]]
