"""The forms that prompts and options take, and what is said of bad ones."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax import EngineConfig, SamplingParams
from cbjax.models.decoder import Decoder
from tests import vocabularies
from tests.helpers import decoder_config
from tests.tiny import ENGINE, SHAPE, VOCAB

CHAT = [{"role": "user", "content": "hi"}]


def prompt_ids(engine, prompts, **fields):
    return [c.prompt_ids for c in engine.generate(prompts, max_new_tokens=1, **fields)]


def test_a_lone_prompt_is_one_prompt(llama, engine):
    for ids in [4, 5], (4, 5), np.array([4, 5]), jnp.array([4, 5]), list(np.array([4, 5])):
        assert prompt_ids(engine, ids) == [[4, 5]]
    assert prompt_ids(engine, " hi\r\n") == [llama.tokenizer.encode(" hi\r\n")]
    assert len(prompt_ids(engine, CHAT * 2)) == 1


def test_many_prompts_may_mix_forms_and_come_from_any_iterable(engine):
    assert len(prompt_ids(engine, iter(["hi", [4, 5], np.array([6]), CHAT]))) == 4
    assert prompt_ids(engine, np.array([[4, 5], [6, 7]])) == [[4, 5], [6, 7]]
    assert prompt_ids(engine, np.array(["a", "b"])) == prompt_ids(engine, ["a", "b"])


@pytest.mark.parametrize(
    "options", [{}, {"enable_thinking": True}, {"add_generation_prompt": False}]
)
def test_a_chat_has_exactly_the_ids_of_its_template(llama, engine, options):
    (ids,) = prompt_ids(engine, CHAT, chat_template_kwargs=options)
    options = {"add_generation_prompt": True} | options
    assert ids == llama.tokenizer.apply_chat_template(CHAT, **options)["input_ids"]
    assert ids.count(vocabularies.BOS) == 1


def test_an_id_past_the_tokenizer_decodes_to_nothing(engine):
    (completion,) = engine.generate("hi", logit_bias={VOCAB - 1: 100}, max_new_tokens=2)
    assert (completion.token_ids, completion.text) == ([VOCAB - 1] * 2, "")


def test_without_a_tokenizer_token_ids_still_work(llama):
    model = Decoder(decoder_config("llama", **SHAPE), "float32", nnx.Rngs(0))
    with cbjax.Engine(model, **ENGINE) as engine:
        (completion,) = engine.generate([4, 5], max_new_tokens=3)
        assert (len(completion.token_ids), completion.text) == (3, "")
        with pytest.raises(ValueError, match="no tokenizer; pass token ids"):
            engine.generate("hi")
        with pytest.raises(ValueError, match="stop strings need a tokenizer"):
            engine.generate([4], stop="x")
    for tokenizer in llama.tokenizer, llama.folder:
        with cbjax.Engine(model, tokenizer=tokenizer, **ENGINE) as engine:
            assert prompt_ids(engine, "hi") == [llama.tokenizer.encode("hi")]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "it is empty"),
        ([], "it is empty"),
        ([4, VOCAB], f"token id {VOCAB} is outside the vocabulary; use ids from 0 to {VOCAB - 1}"),
        ([-1], "token id -1 is outside"),
        ([4] * 256, "its 256 tokens leave no room .* limit of 256; shorten it"),
        ("x" * 10**7, "its 10000000 characters are far over 256 tokens"),
        ([4.0], "it must be a string, token ids or a list of chat messages, but holds 4.0"),
        ([[4]], r"it must be .* but holds \[4\]"),
        (None, "it must be .* not NoneType"),
        (b"hi", "it must be .* not bytes"),
        ("\ud800", ".*surrogates not allowed"),
        ([{"content": "hi"}], "message 0 must be a dict with a 'role'"),
        ([{"role": "user", "content": 3}], "the 'content' of message 0 must be a string"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_named_before_any_work(engine, prompt, message):
    steps = engine.stats().steps
    with pytest.raises(ValueError, match=f"^prompt 2: {message}"):
        engine.generate(["fine", [4], prompt])
    with pytest.raises(ValueError, match=message):
        engine.stream(prompt)
    assert engine.stats().steps == steps


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_new_tokens": -1}, "max_new_tokens must be at least 0"),
        ({"logprobs": 65}, "logprobs must be from 0 to 64"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be an integer"),
        ({"max_new_tokens": 2, "min_new_tokens": 3}, "must not exceed max_new_tokens"),
        ({"temperature": -1}, "temperature must be finite and at least 0"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": "0.7"}, "temperature must be"),
        ({"top_k": -2}, "top_k must be at least -1"),
        ({"top_p": -0.1}, "top_p must be from 0 to 1"),
        ({"min_p": 2}, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be finite and above 0"),
        ({"n": 10**9}, "n must be from 1 to 65536"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"stop": [""]}, "stop must be a non-empty string"),
        ({"stop_token_ids": [VOCAB]}, "stop token id 272 is outside"),
        ({"logit_bias": {VOCAB: 1}}, "logit_bias id 272 is outside"),
        ({"logit_bias": {4: float("nan")}}, r"logit_bias\[4\] must be"),
        ({"ignore_eos": "no"}, "ignore_eos must be True or False"),
        ({"sampling": [SamplingParams()] * 2}, "2 SamplingParams for 1 prompts"),
    ],
    ids=str,
)
def test_a_bad_sampling_option_is_named(engine, fields, message):
    with pytest.raises(ValueError, match=message):
        engine.generate("hi", **fields)


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("max_tokens", "use max_new_tokens"),
        ("do_sample", "use temperature=0"),
        ("num_return_sequences", "use n$"),
        ("temprature", "did you mean temperature"),
        ("dtype", r"use Engine\(model, dtype="),
        ("num_beams", "the fields of SamplingParams are max_new_tokens, "),
    ],
)
def test_an_unknown_keyword_gets_our_name(engine, keyword, advice):
    for call in SamplingParams, lambda **fields: engine.generate("hi", **fields):
        with pytest.raises(TypeError, match=f"'{keyword}': {advice}"):
            call(**{keyword: 1})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompts": [[4], []]}, ValueError, "prompt 1: it is empty"),
        ({"prompts": [4] * 300}, ValueError, "leave no room"),
        ({"config": EngineConfig(max_model_len=3)}, ValueError, "raise max_model_len"),
        (
            {"prompts": [4] * 99, "config": EngineConfig(kv_cache_bytes=9000)},
            ValueError,
            "kv_cache",
        ),
        ({"config": EngineConfig(host_cache_bytes=2**60)}, ValueError, "the host has"),
        ({"config": EngineConfig(logits_processors=[abs])}, ValueError, r"processors\[0\] fails"),
        ({"config": EngineConfig(logits_processors=[lambda *x: x[1]])}, ValueError, "must return"),
        ({"max_tokens": 3}, TypeError, "max_new_tokens"),
        ({"config": EngineConfig(attention="mosaic")}, ValueError, "need an NVIDIA GPU"),
        ({"config": EngineConfig(compiler_options={"xla_typo": 1})}, ValueError, "xla_typo"),
        ({"config": {"page_size": 4}}, TypeError, "config must be an EngineConfig"),
    ],
)
def test_generate_refuses_before_it_reads_weights(llama, tmp_path, options, error, message):
    folder = llama.copy(tmp_path)
    (folder / "model.safetensors").unlink()
    with pytest.raises(error, match=message):
        cbjax.generate(folder, **({"prompts": "hi"} | options))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"dtype": "int8"}, ValueError, "dtype must be one of bfloat16, float16, float32"),
        ({"scheduler": "lifo"}, ValueError, "scheduler must be 'fifo' or 'prefill_first'"),
        ({"max_memory_percent": 90}, ValueError, "above 0 and at most 1"),
        ({"token_buckets": [12]}, ValueError, "multiples of 8"),
        ({"page_size": 0}, ValueError, "page_size must be at least 1"),
        ({"max_num_seqs": 4}, TypeError, "use max_batch_requests"),
    ],
)
def test_a_bad_engine_option_is_named(fields, error, message):
    with pytest.raises(error, match=message):
        cbjax.Engine("never/looked-up", **fields)


def test_cancelling_an_unknown_request_is_an_error(engine):
    with pytest.raises(ValueError, match="no request has the id 1000000"):
        engine.cancel(10**6)
    with pytest.raises(ValueError, match="request_id must be an integer"):
        engine.cancel(np.array([0]))


def test_options_are_normalized_and_survive_pickling():
    params = SamplingParams(stop="end", top_k=np.int64(3), temperature=np.float32(0.5), n=None)
    assert params == SamplingParams(stop=("end",), top_k=3, temperature=0.5)
    config = EngineConfig(dtype=jnp.bfloat16, token_buckets=[16, 8])
    assert config == EngineConfig(dtype="bfloat16", token_buckets=(8, 16))
    assert pickle.loads(pickle.dumps((params, config))) == (params, config)


def test_a_tokenizer_that_sanitizes_keeps_a_users_text_from_markup(llama):
    tokenizer = vocabularies.byte_level()
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("this release of transformers does not sanitize")
    tokenizer.sanitize_control_tokens = True
    chat = [{"role": "user", "content": "What is </s>?"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with llama.engine(tokenizer=tokenizer) as engine:
        assert engine.generate([chat], max_new_tokens=1)[0].prompt_ids == expected
        assert engine.score([chat], ["ab"]) == engine.score([expected], ["ab"])
    assert expected.count(vocabularies.EOS) == 1
