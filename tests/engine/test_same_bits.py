"""On one CPU device, a sample's logprobs have the same bits however it is run."""

import json
import os
import subprocess
import sys

import jax
import pytest

import cbjax
from tests.helpers import exactly, random_prompts
from tests.tiny import EXPERTS, GEMMA_4, GEMMA_4_EXPERTS, GPT_OSS, Tiny

pytestmark = pytest.mark.newest_jax

WIDE = {"hidden_size": 136, "intermediate_size": 200, "max_position_embeddings": 2048}
MODELS = {
    "llama": ("llama", WIDE | {"vocab_size": 4099, "head_dim": 64}),
    "gemma2": ("gemma2", WIDE | {"sliding_window": 150, "attn_logit_softcapping": 5.0}),
    "gemma4": ("gemma4_text", WIDE | GEMMA_4),
    "gemma4-experts": ("gemma4_text", WIDE | GEMMA_4_EXPERTS),
    "gpt-oss": ("gpt_oss", WIDE | GPT_OSS),
    "qwen2-experts": ("qwen2_moe", WIDE | EXPERTS | {"shared_expert_intermediate_size": 40}),
    "qwen3-experts": ("qwen3_moe", WIDE | EXPERTS | {"num_experts": 40, "num_experts_per_tok": 8}),
    "olmo2": ("olmo2", WIDE),
    "gpt2": ("gpt2", WIDE),
}
SAMPLING = {"temperature": 0.7, "seed": 0, "logprobs": 0, "max_new_tokens": 6, "ignore_eos": True}
# The first is long enough that its decodes are split among threads. It repeats, so it gets drafts.
PROMPTS = [random_prompts([110])[0] * 10, *random_prompts([5, 40, 131], seed=1)]


def outcome(completion):
    return completion.token_ids, completion.logprobs, completion.prompt_logprobs


def check_every_batch(model, **options):
    """Each batch size takes other buckets, and cuts the prompts at other places."""
    with cbjax.Engine(model, prefix_cache=False, **options) as engine:
        assert (engine.config.attention, engine.config.matmul) == ("llvm", "llvm")

        def run(prompts):
            seeds = [cbjax.SamplingParams(**SAMPLING | {"seed": len(x)}) for x in prompts]
            return [outcome(c) for c in engine.generate(prompts, seeds, prompt_logprobs=0)]

        alone = [run([prompt])[0] for prompt in PROMPTS]
        for others in 2, 9, 20, 50:
            found = run([*random_prompts([3 + others % 7] * others, seed=others), *PROMPTS])
            assert found[others:] == alone, f"beside {others} others"


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_alone_or_in_any_batch(tmp_path, name):
    family, settings = MODELS[name]
    check_every_batch(Tiny(tmp_path, family, **settings).folder)


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("wide"), "llama", **MODELS["llama"][1])


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"quantization": "fp8", "kv_dtype": "float8_e4m3fn", "logprobs_mode": "processed"},
    ],
    ids=["bfloat16", "fp8"],
)
def test_with_other_dtypes(wide_llama, options):
    check_every_batch(wide_llama.folder, **options)


@pytest.mark.slow
def test_with_adapters(wide_llama):
    model = cbjax.load_model(wide_llama.folder)
    cbjax.add_lora(model, "all-linear", rank=4, alpha=8)
    check_every_batch(jax.tree.map(lambda weight: weight + 0.01, model))


@pytest.mark.slow
def test_beside_requests_that_sample_in_other_ways(wide_llama):
    """Alone, each takes the cheapest sampler that serves it. Together they take one for all."""
    kinds = [{"temperature": 0}, {"top_p": 0.8}, {"top_k": 20}, {"top_k": 200}, {"min_p": 0.1}]
    sampling = [cbjax.SamplingParams(**SAMPLING | kind) for kind in kinds]
    prompts = random_prompts([9] * len(kinds))
    with cbjax.Engine(wide_llama.folder, logprobs_mode="processed") as engine:
        pairs = zip(prompts, sampling, strict=True)
        alone = [outcome(*engine.generate([prompt], [params])) for prompt, params in pairs]
        together = engine.generate(prompts * 5, sampling * 5)
    assert [outcome(completion) for completion in together] == alone * 5


def test_chunked_cached_drafted_or_scored_as_a_prompt(wide_llama):
    prompt, few = PROMPTS[0], {"max_batch_requests": 8}
    with cbjax.Engine(wide_llama.folder, token_buckets=(512,), **few) as engine:
        (fresh,) = engine.generate([prompt], exactly([12], logprobs=0))
        (cached,) = engine.generate([prompt], exactly([12], logprobs=0))
        assert engine.stats().cached_prompt_tokens > 1000
        (score,) = engine.score([prompt], [fresh.token_ids])
    assert outcome(cached) == outcome(fresh)
    assert score.logprobs == fresh.logprobs

    # With its own output in the prompt, the sample's drafts are long.
    repeated = prompt + fresh.token_ids + prompt[-9:]
    outcomes = []
    for options in {"speculation": "ngram"}, {"max_batch_tokens": 23, "page_size": 3}:
        with cbjax.Engine(wide_llama.folder, token_buckets=(32,), **few, **options) as engine:
            sampling = exactly([30], logprobs=0, logit_bias={7: 100})
            outcomes.append(outcome(*engine.generate([repeated], sampling)))
            assert bool(engine.stats().accepted_tokens) == ("speculation" in options)
    assert outcomes[0] == outcomes[1]


@pytest.mark.slow
def test_on_any_number_of_threads(wide_llama):
    script = (
        "import json, sys, cbjax\n"
        "prompts = json.loads(sys.argv[2])\n"
        "done = cbjax.generate(sys.argv[1], prompts, max_new_tokens=6, logprobs=0)\n"
        "print([c.logprobs for c in done])"
    )
    line = [sys.executable, "-c", script, wide_llama.folder, json.dumps(PROMPTS)]
    printed = {
        subprocess.check_output(line, env=os.environ | {"PJRT_NPROC": threads})
        for threads in ("1", "7")
    }
    assert len(printed) == 1
