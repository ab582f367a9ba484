"""Logprobs of outputs and of prompts, against transformers and the module's own dense pass."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import torch
import transformers

import cbjax
from cbjax import SamplingParams
from tests.helpers import SMALL, command, completions_of, drain, random_prompts, results_in, tokens
from tests.tiny import ENGINE, VOCAB

PROMPTS = random_prompts([5, 1, 35, 2, 17, 9])
ALL = {"logprobs": 3, "prompt_logprobs": 2, "max_new_tokens": 12, "ignore_eos": True}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.6},
    {"temperature": 1.3, "top_k": 2},
    {"temperature": 2.0, "top_k": 100, "top_p": 0.9, "min_p": 0.05},
    {"temperature": 1.0, "repetition_penalty": 1.5},
]
SAMPLING = [SamplingParams(seed=i, **fields) for i, fields in enumerate(OPTIONS)]


def test_they_are_the_models_own_whatever_the_sampling(llama, engine):
    completions = engine.generate(PROMPTS, SAMPLING, **ALL)
    llama.check_logprobs(completions)
    plain = engine.generate(PROMPTS, SAMPLING, max_new_tokens=12, ignore_eos=True)
    assert tokens(plain) == tokens(completions)
    for c, without in zip(completions, plain, strict=True):
        assert without.logprobs is without.top_logprobs is without.prompt_logprobs is None
        assert [len(best) for best in c.top_logprobs] == [3] * 12
        assert [len(best) for best in c.prompt_top_logprobs[1:]] == [2] * (len(c.prompt_ids) - 1)
    greedy = completions[0]
    assert greedy.logprobs == [max(best.values()) for best in greedy.top_logprobs]


def test_each_cheaper_sampler_reports_them_too(llama, engine):
    for params in SAMPLING:
        (completion,) = engine.generate(PROMPTS[0], params, logprobs=0, max_new_tokens=4)
        assert completion.top_logprobs is None
        llama.check_logprobs([completion])


def test_a_seeded_sample_ignores_neighbours_order_chunks_and_preemption(llama, engine):
    alone = [engine.generate([p], [s], **ALL)[0] for p, s in zip(PROMPTS, SAMPLING, strict=True)]
    with llama.cramped_engine(max_batch_tokens=7, async_batching=True) as cramped:
        together = cramped.generate(PROMPTS[::-1], SAMPLING[::-1], **ALL)[::-1]
        assert cramped.stats().preemptions
    assert tokens(together) == tokens(alone)
    llama.check_logprobs(together)


def test_a_warm_prefix_and_top_k_1_leave_them_complete(llama, engine):
    engine.generate(PROMPTS[2], max_new_tokens=1)
    before = engine.stats().computed_tokens
    samples = engine.generate(PROMPTS[2], n=4, top_k=1, **ALL | {"max_new_tokens": 1})
    assert engine.stats().computed_tokens - before == 35 + 3 * 3, "it is scored once"
    llama.check_logprobs(samples)
    assert all(len(c.prompt_logprobs) == 35 for c in samples)
    json.dumps([dataclasses.asdict(c) for c in samples], allow_nan=False)


def test_no_new_tokens_scores_a_prompt_up_to_the_very_limit(llama):
    prompts = random_prompts([1, 2, 256, 100, 30])
    config = cbjax.EngineConfig(**ENGINE | {"token_buckets": (200,)})  # Not in whole pieces.
    scored = cbjax.generate(llama.folder, prompts, config=config, max_new_tokens=0, logprobs=True)
    for prompt, c in zip(prompts, scored, strict=True):
        assert (c.token_ids, c.text, c.logprobs, c.finish_reason) == ([], "", [], "length")
        assert (c.prompt_ids, len(c.prompt_logprobs)) == (prompt, len(prompt))
    llama.check_logprobs(scored)
    with pytest.raises(ValueError, match="prompt 0: its 257 tokens exceed the limit of 256"):
        cbjax.generate(llama.folder, [3] * 257, max_new_tokens=0)


def test_deltas_add_up_also_when_a_request_is_cancelled(llama, engine):
    request = engine.add_request(PROMPTS[0], **ALL)
    deltas = engine.step() + engine.step() + engine.step()
    engine.cancel(request)
    (completion,) = completions_of(deltas := deltas + drain(engine))
    assert len(completion.token_ids) == 3
    assert [x for delta in deltas for x in delta.logprobs] == completion.logprobs
    assert [x for delta in deltas for x in delta.top_logprobs] == completion.top_logprobs
    llama.check_logprobs([completion])


def as_transformers_samples(logits, ids, params):
    scores, ids = torch.tensor(logits)[None], torch.tensor([ids])
    steps = [
        (transformers.RepetitionPenaltyLogitsProcessor, params.repetition_penalty),
        (transformers.TemperatureLogitsWarper, params.temperature),
        (transformers.TopKLogitsWarper, params.top_k if params.temperature else 1),
        (transformers.TopPLogitsWarper, params.top_p),
        (transformers.MinPLogitsWarper, params.min_p),
    ]
    for kind, setting in steps:
        scores = kind(setting)(ids, scores) if setting else scores
    return scores[0].log_softmax(0).numpy()


def test_processed_ones_are_of_the_distribution_that_was_sampled_from(llama, engine):
    with llama.engine(logprobs_mode="processed") as processing:
        completions = processing.generate(PROMPTS, SAMPLING, **ALL)
        (unfiltered,) = processing.generate(PROMPTS[:1], SAMPLING[1:2], **ALL | {"logprobs": 0})
    llama.check_logprobs([unfiltered])
    assert tokens(completions) == tokens(engine.generate(PROMPTS, SAMPLING, **ALL))
    for c, params in zip(completions, SAMPLING, strict=True):
        for at, logits in enumerate(llama.output_logits(c)):
            expected = as_transformers_samples(logits, c.prompt_ids + c.token_ids[:at], params)
            assert c.logprobs[at] == pytest.approx(expected[c.token_ids[at]], abs=1e-3)
            best = {i: expected[i] for i in np.argsort(-expected)[:3] if expected[i] > -np.inf}
            assert c.top_logprobs[at] == pytest.approx(best, abs=1e-3)
    assert completions[0].logprobs == [0] * 12
    llama.check_logprobs([dataclasses.replace(c, logprobs=None) for c in completions])


def test_a_prompt_with_nan_logits_ends_in_an_error_and_valid_json(llama):
    model = cbjax.load_model(llama.folder)
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[VOCAB - 1].set(np.nan)
    with cbjax.Engine(model, **ENGINE) as engine:
        bad, good = engine.generate([[5, VOCAB - 1, 6, 7], PROMPTS[0]], **ALL)
    assert (bad.finish_reason, bad.prompt_logprobs, bad.logprobs) == ("error", None, [])
    llama.check_logprobs([good])


def test_the_dense_pass_agrees_on_a_padded_batch_and_has_transformers_gradients(llama, engine):
    completions = engine.generate(PROMPTS[:3], max_new_tokens=0)
    ids = np.array([np.pad(prompt, (0, 35 - len(prompt))) for prompt in PROMPTS[:3]])

    def scores(model):
        logprobs = jax.nn.log_softmax(cbjax.dense_logits(model, ids[:, :-1]))
        chosen = jax.numpy.take_along_axis(logprobs, ids[:, 1:, None], 2)[..., 0]
        return -chosen.mean(), chosen

    gradients, dense = jax.jit(jax.grad(scores, has_aux=True))(cbjax.load_model(llama.folder))
    for row, c in zip(np.asarray(dense), completions, strict=True):
        np.testing.assert_allclose(row[: len(c.prompt_ids) - 1], c.prompt_logprobs[1:], atol=1e-3)
    theirs = llama.load(torch.float32)
    theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    for ours, expected in (
        (gradients.embed_tokens, theirs.model.embed_tokens),
        (gradients.layers[0].self_attn.o_proj, theirs.model.layers[0].self_attn.o_proj),
    ):
        np.testing.assert_allclose(ours.weight[...], expected.weight.grad, atol=1e-5)


def test_the_command_and_its_jobs_report_them(llama, tmp_path):
    flags = "--raw", "--max-new-tokens=0", *SMALL
    printed = json.loads(command("generate", llama.folder, "--prompt=tide", *flags).stdout)
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "tide", "prompt_logprobs": 2}')
    files = "--input", source, "--output", tmp_path / "o.jsonl"
    command("generate", llama.folder, *files, "--sampling-columns=prompt_logprobs", *flags)
    (row,) = results_in(tmp_path / "o.jsonl")
    assert row["prompt_logprobs"] == printed["prompt_logprobs"]
    assert len(row["prompt_logprobs"]) == len(row["prompt_ids"]) > 1
    assert len(row["prompt_top_logprobs"][1]) == 2
