"""`embed` and `classify`, and the checkpoints that have no head over the vocabulary."""

import asyncio
import copy
import functools
import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import save_file

import cbjax
from cbjax.engine.output_queue import OutputQueue
from cbjax.engine.pooling import embedding_job
from tests import vocabularies
from tests.helpers import compilations, completions_of, drain, random_prompts
from tests.pictures import TinyVision
from tests.tiny import (
    ENGINE,
    EXPERTS,
    QWEN_3_5,
    Tiny,
    check_same_tensors,
    edit_json,
    stored_tensors,
)

PAD = 7
PROMPTS = random_prompts([1, 9, 75, 32])
PADDED = [[PAD], [PAD, PAD, PAD], [5, PAD, 6, PAD, PAD], [PAD, 5]]
CLASSIFIER = transformers.AutoModelForSequenceClassification


def saved_as(kind, tiny, folder, **settings):
    """Saves a tiny model's backbone under one of transformers' other classes."""
    model = kind.from_pretrained(tiny.folder, **settings)
    if hasattr(model, "score"):
        torch.nn.init.normal_(model.score.weight, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    vocabularies.byte_level().save_pretrained(folder)
    return folder


@torch.no_grad()
def embeddings(model, prompts, pooling="last"):
    states = [model.base_model(torch.tensor([ids])).last_hidden_state[0] for ids in prompts]
    return np.stack([x[-1] if pooling == "last" else x.mean(0) for x in states])


@torch.no_grad()
def scores(folder, prompts):
    model = CLASSIFIER.from_pretrained(folder)
    return np.stack([model(torch.tensor([ids])).logits[0] for ids in prompts])


def check_close(found, expected):
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def interrupted_means(engine, prompts, interrupt, after_steps):
    """Does what `embed` does, a step at a time."""
    queue = OutputQueue(streaming=False)
    job = embedding_job(engine._client.inputs, prompts, "mean", None, None)
    engine._client.submit(job.requests, queue)
    for step in range(1, 60):
        engine.step()
        if step in after_steps:
            interrupt()
    return job.results(completions_of(queue.drain()))


@pytest.fixture(scope="module")
def reward(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    return saved_as(CLASSIFIER, llama, folder, num_labels=3, pad_token_id=PAD)


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_are_transformers_in_chunks_from_the_cache_and_beside_decodes(
    llama, engine, pooling
):
    prompts = random_prompts([1, 9, 75, 32, 256], seed=11 if pooling == "mean" else 12)
    expected = embeddings(llama.model, prompts, pooling)
    engine.add_request(PROMPTS[1], max_new_tokens=30, ignore_eos=True)
    check_close(engine.embed(prompts, pooling=pooling), expected)
    llama.check_greedy(completions_of(drain(engine)), [30])
    cached = engine.stats().cached_prompt_tokens
    check_close(engine.embed(prompts, pooling=pooling), expected)
    reused = engine.stats().cached_prompt_tokens - cached
    assert reused == (8 + 72 + 28 + 252 if pooling == "last" else 0)


@pytest.mark.slow
def test_a_prompt_that_caught_a_nan_from_the_cache_is_computed_again(llama):
    def spoil_pool(core):
        state = core.runner.state
        core.runner.state = state._replace(pool=state.pool * jnp.nan)

    prompts = random_prompts([14], seed=13)
    with llama.engine() as engine:
        engine.embed(prompts)
        engine._client.call(spoil_pool)
        check_close(engine.embed(prompts), embeddings(llama.model, prompts))
        assert engine.stats().computed_tokens == 14 + 2 + 14


def test_prompts_of_every_form_are_embedded_and_bad_ones_refused(llama, engine):
    chat = [{"role": "user", "content": "hi"}]
    ids = [
        llama.tokenizer.encode("hi"),
        llama.tokenizer.apply_chat_template(chat, return_dict=False),
    ]
    check_close(engine.embed(["hi", chat]), embeddings(llama.model, ids))
    assert engine.embed("hi").shape == (1, 48)
    assert engine.embed([]).shape == (0, 48)
    with pytest.raises(ValueError, match="pooling must be"):
        engine.embed("hi", pooling="max")
    with pytest.raises(ValueError, match="prompt 1: it is empty"):
        engine.embed([[5], []])
    with pytest.raises(ValueError, match="prompt 0: its 257 tokens exceed"):
        engine.embed([5] * 257)
    with pytest.raises(ValueError, match="no head for labels"):
        engine.classify("hi")


def test_a_classifier_gives_transformers_logits_and_refuses_to_generate(llama, reward):
    async def classify():
        async with cbjax.AsyncEngine(reward, **ENGINE) as engine:
            with pytest.raises(ValueError, match=r"sequence classifier.*use engine\.classify"):
                await engine.generate("hi")
            return await asyncio.gather(engine.classify(PROMPTS + PADDED), engine.embed(PADDED))

    found, embedded = asyncio.run(classify())
    check_close(found, scores(reward, PROMPTS + PADDED))
    check_close(embedded, embeddings(llama.model, PADDED))


@pytest.mark.slow
@pytest.mark.parametrize("host_cache_bytes", [0, 2**20])
@pytest.mark.parametrize("async_batching", [False, True])
def test_a_mean_counts_each_token_once_under_preemption(llama, async_batching, host_cache_bytes):
    prompts = random_prompts([20, 23, 56, 9])  # The pool holds 56 tokens.
    options = {"async_batching": async_batching, "host_cache_bytes": host_cache_bytes}
    always_swaps = mock.patch("cbjax.scheduling.swap.SwapPlan.pays", return_value=True)

    def preempt():
        engine.sleep()
        engine.wake()

    with llama.cramped_engine(max_batch_tokens=8, **options) as engine, always_swaps:
        found = interrupted_means(engine, prompts, preempt, after_steps={2, 4, 9})
        assert engine.stats().preemptions >= 3
        assert bool(engine.stats().swaps) == bool(host_cache_bytes)
        assert engine.stats().pages_in_use == 0
    check_close(found, embeddings(llama.model, prompts, "mean"))


@pytest.mark.slow
@pytest.mark.parametrize("keep_kv", [False, True])
def test_a_mean_starts_again_with_new_weights(llama, trained, keep_kv):
    with llama.engine() as engine:
        update = functools.partial(engine.update_weights, trained.folder, keep_kv=keep_kv)
        found = interrupted_means(engine, [PROMPTS[2]], update, after_steps={1})
    check_close(found, embeddings(trained.model, [PROMPTS[2]], "mean"))


@pytest.mark.slow
def test_model_args_reach_a_classifier_and_a_nan_stays_with_its_prompt(reward):
    def hook(hidden, context):
        is_spoiled = context.positions == context.args["spoiled"]
        return jnp.where(is_spoiled[:, None], jnp.nan, hidden)

    async def classify():
        async with cbjax.AsyncEngine(model, model_args={"spoiled": 10}, **ENGINE) as engine:
            calls = [engine.classify(PROMPTS[3]), engine.classify(PROMPTS[3][:9])]
            calls.append(engine.classify(PROMPTS[3], model_args={"spoiled": 99}))
            await engine.sleep()  # So that they share a step.
            results = asyncio.gather(*calls, return_exceptions=True)
            while (await engine.stats()).waiting < 3:
                await asyncio.sleep(0.01)
            await engine.wake()
            return await results

    model = cbjax.load_model(reward)
    cbjax.add_hook(model, hook)
    error, *found = asyncio.run(classify())
    assert "prompt 0 has no result: the prompt could not be pooled" in str(error)
    check_close(np.concatenate(found), scores(reward, [PROMPTS[3][:9], PROMPTS[3]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
        ("qwen3_moe", EXPERTS | {"head_dim": 8}),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 10}),
        ("qwen3_5_text", QWEN_3_5),
        ("gpt2", {}),
    ],
)
def test_each_kind_of_backbone_and_classifier(tmp_path, caplog, family, settings):
    tiny = Tiny(tmp_path / "whole", family, **settings)
    backbone = saved_as(transformers.AutoModel, tiny, tmp_path / "backbone")
    with cbjax.Engine(backbone, **ENGINE) as engine:
        for pooling in "mean", "last":
            expected = embeddings(tiny.model, PROMPTS, pooling)
            check_close(engine.embed(PROMPTS, pooling=pooling), expected)
        with pytest.raises(ValueError, match=r"bare backbone.*use engine\.embed"):
            engine.score(["a"], ["b"])
    folder = saved_as(CLASSIFIER, tiny, tmp_path / "reward", num_labels=1)
    with cbjax.Engine(folder, **ENGINE) as engine:
        check_close(engine.classify(PROMPTS + PADDED), scores(folder, PROMPTS + PADDED))
    assert "unused" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", [CLASSIFIER, transformers.AutoModel])
def test_a_model_without_logits_is_trained_updated_saved_and_converted(
    llama, trained, tmp_path, kind
):
    old = saved_as(kind, llama, tmp_path / "old")
    new = saved_as(kind, trained, tmp_path / "new")
    model = cbjax.load_model(new)
    hidden = cbjax.dense_hidden(model, np.array(PROMPTS[1]))
    check_close(np.asarray(hidden[-1:]), embeddings(trained.model, PROMPTS[1:2]))
    if kind is CLASSIFIER:
        check_close(np.asarray(model.score(hidden[-1:])), scores(new, PROMPTS[1:2]))
    for function in cbjax.token_logprobs, cbjax.dense_logits:
        with pytest.raises(ValueError, match="has no logits"):
            function(model, np.array(PROMPTS[1]))

    cbjax.save_model(model, tmp_path / "saved")
    check_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(new))
    assert "Verified" in cbjax.convert(tmp_path / "saved", tmp_path / "orbax", verify=True)
    with cbjax.Engine(old, **ENGINE) as engine:
        engine.warmup()
        with compilations() as compiled:
            engine.embed(PROMPTS)
        assert not compiled
        updates = (model, trained), (stored_tensors(old), llama), (tmp_path / "orbax", trained)
        for source, reference in updates:
            engine.update_weights(source)
            check_close(engine.embed(PROMPTS), embeddings(reference.model, PROMPTS))
        with pytest.raises(ValueError, match=r"score\.weight|generates"):
            engine.update_weights(llama.folder)

    cbjax.add_lora(model, "all-linear", rank=2, alpha=2)
    with pytest.raises(ValueError, match="format='hf'"):
        cbjax.save_model(model, tmp_path / "adapter", format="peft")
    cbjax.save_model(model, tmp_path / "merged")
    check_same_tensors(stored_tensors(tmp_path / "merged"), stored_tensors(new))


@pytest.mark.slow
def test_a_backbone_that_names_a_generating_class_loads_by_an_override(llama, tmp_path):
    folder = saved_as(transformers.AutoModel, llama, tmp_path)
    edit_json(folder / "config.json", architectures=["LlamaForCausalLM"])
    with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight"):
        cbjax.load_model(folder)
    model = cbjax.load_model(folder, config_overrides={"architectures": ["LlamaModel"]})
    with cbjax.Engine(model, **ENGINE) as engine:
        check_close(engine.embed(PROMPTS), embeddings(llama.model, PROMPTS))


@pytest.mark.slow
@pytest.mark.parametrize("is_multimodal", [False, True])
def test_a_lora_reward_model_over_a_generating_base(llama, tmp_path, is_multimodal):
    base = TinyVision(tmp_path / "base", "qwen3_5") if is_multimodal else llama
    classifier = CLASSIFIER.from_pretrained(base.folder, num_labels=3)
    for step in range(2):
        config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"], r=4)
        model = peft.get_peft_model(copy.deepcopy(classifier), config).eval()
        for weight in model.parameters():
            weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)
        model.save_pretrained(tmp_path / f"step-{step}")
    with torch.no_grad():
        expected = np.stack([model(input_ids=torch.tensor([ids])).logits[0] for ids in PROMPTS])

    with cbjax.Engine(tmp_path / "step-0", **ENGINE) as engine:
        engine.update_weights(tmp_path / "step-1")
        check_close(engine.classify(PROMPTS), expected)
    cbjax.save_model(cbjax.load_model(tmp_path / "step-1"), tmp_path / "merged")
    check_close(scores(tmp_path / "merged", PROMPTS), expected)


def test_a_head_that_transformers_class_lacks_gets_a_warning(reward, tmp_path, caplog):
    folder = shutil.copytree(reward, tmp_path / "custom")
    bias = {"score.bias": np.ones(3, np.float32)}
    save_file(stored_tensors(folder) | bias, folder / "model.safetensors")
    cbjax.load_model(folder)
    assert "1 tensors are unused, such as score.bias" in caplog.text


def test_a_classifiers_head_takes_a_batch_of_hidden_states(reward):
    model = cbjax.load_model(reward)
    prompts = random_prompts([9, 9])
    found = model.score(cbjax.dense_hidden(model, np.array(prompts)))
    check_close(np.asarray(found[:, -1]), scores(reward, prompts))


def test_a_model_that_is_loaded_as_a_backbone_is_saved_with_its_head(llama, tmp_path):
    backbone = cbjax.load_model(llama.folder, config_overrides={"architectures": ["LlamaModel"]})
    cbjax.save_model(backbone, tmp_path / "saved")
    check_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(llama.folder))
