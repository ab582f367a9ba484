"""Real weights: HuggingFaceTB/SmolLM2-135M-Instruct, from the Hub."""

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import cbjax
from benchmarks.measure_quantization import prose, scores
from tests.helpers import command, exactly
from tests.tiny import Reference, check_bfloat16_error, check_simulated_generate

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # So that a new upload changes no test.
PROMPTS = [
    "The tide comes in because",
    "A",
    [{"role": "user", "content": "Name three flamingo facts 🦩"}],
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Lisbon, Porto, Coimbra and Braga are cities of Portugal. " * 3,
]
LENGTHS = [50, 56, 8, 12, 8]
FEW_PROGRAMS = {"token_buckets": (32,), "max_batch_requests": 8}


@pytest.fixture(scope="module")
def folder():
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    return huggingface_hub.snapshot_download(MODEL, revision=REVISION, allow_patterns=files)


@pytest.fixture(scope="module")
def smollm2(folder):
    return Reference(folder)


def test_tokens_and_logprobs_with_room_for_one_and_a_half_requests(smollm2):
    token_bytes = 30 * 2 * 3 * 64 * 4
    options = {"kv_cache_bytes": 96 * token_bytes, "max_batch_tokens": 7, "async_batching": True}
    model = cbjax.load_model(MODEL, revision=REVISION, dtype="float32")
    with cbjax.Engine(model, page_size=8, **options, **FEW_PROGRAMS) as engine:
        completions = engine.generate(PROMPTS, exactly(LENGTHS), logprobs=0, prompt_logprobs=2)
        assert engine.stats().preemptions > 0
    smollm2.check_greedy(completions, LENGTHS)
    smollm2.check_logprobs(completions)


def test_converted_it_answers_a_chat_as_transformers_does(smollm2, tmp_path):
    command("convert", smollm2.source, tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = smollm2.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = smollm2.model.generate(torch.tensor([ids]), max_new_tokens=60)[0, len(ids) :]
    (answer,) = cbjax.generate(tmp_path, chat, max_new_tokens=60)
    assert (answer.token_ids, answer.finish_reason) == (expected.tolist(), "stop")
    assert answer.text == smollm2.tokenizer.decode(expected, skip_special_tokens=True)


def test_bfloat16_is_as_accurate_as_transformers(smollm2):
    check_bfloat16_error(smollm2, PROMPTS, **FEW_PROGRAMS)


@pytest.fixture(scope="module")
def first_layers(folder, tmp_path_factory):
    target = tmp_path_factory.mktemp("first-layers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=2)
    model.save_pretrained(target)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(target)
    return Reference(target)


@pytest.mark.simulates
@pytest.mark.parametrize("card", ["sm_80", pytest.param("sm_90", marks=pytest.mark.oldest_jax)])
def test_generate_runs_its_first_layers_through_a_cards_ptx(first_layers, caplog, card):
    launches = check_simulated_generate(first_layers, PROMPTS, caplog, card)
    assert launches == {"decode_kernel", "ragged_kernel"}


def test_fp8_kv_and_weights_each_keep_its_perplexity_within_two_percent(folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(prose()[:20000])
    windows, model = np.reshape(ids[:1536], (3, 512)).tolist(), cbjax.load_model(folder)

    def perplexity(**options):
        with cbjax.Engine(model, **options) as engine:
            return np.exp(-scores(engine, windows, [1] * 3).mean())

    exact = perplexity()
    assert 0 < abs(perplexity(kv_dtype="float8_e4m3fn") / exact - 1) < 0.02
    assert 0 < abs(perplexity(quantization="fp8") / exact - 1) < 0.02
