"""The engine on a card, against transformers on random weights."""

import re

import jax
import pytest

import cbjax
from tests.helpers import compilations, exactly, random_prompts, rms, tokens
from tests.quantization.checkpoints import block_fp8, in_fp8
from tests.tiny import ALL_CHOSEN, GEMMA_4, Tiny, check_bfloat16_error, check_default_logprobs

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 4096}
WINDOWS = {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 1}
MODELS = {
    "llama": {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128},
    "qwen2": {"hidden_size": 448, "num_attention_heads": 7, "num_key_value_heads": 1, **WINDOWS},
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256},
    "mistral": {"head_dim": 128, "sliding_window": 200},
    "gemma3_text": {"head_dim": 128, "sliding_window": 200, "sliding_window_pattern": 2},
    "gemma2": {"head_dim": 128, "sliding_window": 200, "attn_logit_softcapping": 5.0},
    "gemma4_text": GEMMA_4 | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 200},
    "gpt_oss": ALL_CHOSEN["gpt_oss"]
    | {"hidden_size": 448, "intermediate_size": 192, "head_dim": 64, "sliding_window": 128}
    | {"rope_parameters": None},
    "qwen3_5_moe_text": ALL_CHOSEN["qwen3_5_moe_text"]
    | {"head_dim": 256, "moe_intermediate_size": 128}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
PROMPTS = random_prompts([5, 1, 300, 64, 1500, 129, 33])
OPTIONS = {"token_buckets": (8, 256), "max_batch_requests": 8}


@pytest.fixture(scope="module", params=MODELS)
def tiny(request, tmp_path_factory):
    return Tiny(
        tmp_path_factory.mktemp(request.param), request.param, **WIDE | MODELS[request.param]
    )


def logprob_error(engine, reference):
    gaps = []
    for c in engine.generate(PROMPTS, exactly([20] * 7), logprobs=0):
        exact = reference.logprobs(c.prompt_ids + c.token_ids)[-21:-1]
        gaps.append(exact[range(20), c.token_ids] - c.logprobs)
    return rms(gaps)


@pytest.mark.parametrize("tiny", ["llama"], indirect=True)
def test_generate_at_its_defaults_takes_the_kernels_and_is_as_accurate(tiny, caplog):
    check_default_logprobs(tiny, PROMPTS, caplog)


def test_the_mosaic_engine_is_as_accurate_as_transformers(tiny):
    assert check_bfloat16_error(tiny, PROMPTS, experts="mosaic", **OPTIONS).attention == "mosaic"


@pytest.mark.parametrize("tiny", ["llama", "qwen3_5_moe_text"], indirect=True)
def test_packed_weights_are_as_accurate_as_their_expansion(tiny, tmp_path):
    folder, reference = in_fp8(tiny, tmp_path, **block_fp8((128, 128)))
    errors = []
    for quantization in "stored", "none":
        with cbjax.Engine(folder, quantization=quantization, **OPTIONS) as engine:
            errors.append(logprob_error(engine, reference))
            assert quantization == "none" or engine.config.matmul != "xla"
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("tiny", ["llama", "gemma4_text"], indirect=True)
def test_fp8_kv_is_as_accurate_in_the_kernels_as_in_xla(tiny):
    errors = []
    for backend in "mosaic", "xla":
        with cbjax.Engine(
            tiny.folder, kv_dtype="float8_e4m3fn", attention=backend, **OPTIONS
        ) as engine:
            errors.append(logprob_error(engine, tiny))
    assert errors[0] < 1.5 * errors[1]


def test_float32_gives_transformers_tokens(tiny):
    with cbjax.Engine(tiny.folder, dtype="float32", **OPTIONS) as engine:
        tiny.check_greedy(engine.generate(PROMPTS, exactly([20] * 7)), [20] * 7)


@pytest.mark.parametrize("tiny", ["llama"], indirect=True)
def test_the_highest_pages_of_a_pool_past_2_to_the_32_elements(tiny):
    """The allocator starts from the top, so a wrapped index would alias or miss pages."""
    results = []
    for pool_bytes in 2**27, 9 * 2**30:
        with cbjax.Engine(tiny.folder, kv_cache_bytes=pool_bytes, **OPTIONS) as engine:
            results.append(tokens(engine.generate(PROMPTS, exactly([20] * 7))))
    assert results[0] == results[1]


@pytest.mark.parametrize("tiny", ["qwen2"], indirect=True)
def test_shared_and_swapped_pages_give_transformers_tokens(tiny):
    prompts = [PROMPTS[5] + ending for ending in random_prompts([1, 9, 30])]
    options = {"kv_cache_bytes": 2**21, "host_cache_bytes": 2**24, "page_size": 16}
    with cbjax.Engine(tiny.folder, dtype="float32", **OPTIONS, **options) as engine:
        tiny.check_greedy(engine.generate(prompts, exactly([1500] * 3)), [1500] * 3)
        assert engine.stats().swaps > 0 < engine.stats().cached_prompt_tokens


@pytest.mark.parametrize("tiny", ["llama"], indirect=True)
def test_a_trainer_gets_the_pools_memory_between_rollouts(tiny, tmp_path):
    trained = Tiny(tmp_path, "llama", seed=1, **WIDE | MODELS["llama"])
    model, card = cbjax.load_model(tmp_path, dtype="float32"), jax.devices()[0]
    sampling = {"temperature": 1.0, "max_new_tokens": 20, "logprobs": 2, "prompt_logprobs": 2}
    with cbjax.Engine(tiny.folder, dtype="float32", kv_cache_bytes=2**33, **OPTIONS) as engine:
        tiny.check_logprobs(engine.generate(PROMPTS, **sampling, seed=0, ignore_eos=True))
        awake = card.memory_stats()["bytes_in_use"]
        engine.sleep()
        assert awake - card.memory_stats()["bytes_in_use"] >= engine.config.kv_cache_bytes
        with compilations() as compiled:
            engine.update_weights(model)
            engine.wake()
        assert not compiled
        trained.check_logprobs(engine.generate(PROMPTS, **sampling, seed=0, ignore_eos=True))


@pytest.mark.parametrize("tiny", ["llama"], indirect=True)
def test_constraints_hold_while_steps_overlap(tiny):
    pytest.importorskip("llguidance")
    with cbjax.Engine(tiny.folder, **OPTIONS) as engine:
        completions = engine.generate(PROMPTS, regex="[a-z]{30}", temperature=1.0, seed=0)
    assert all(re.fullmatch("[a-z]{30}", c.text) for c in completions)


@pytest.mark.parametrize("tiny", ["llama"], indirect=True)
def test_all_the_cards_together_are_as_accurate_as_one(tiny):
    if jax.device_count() == 1:
        pytest.skip("needs several GPUs")

    def error(cards):
        with cbjax.Engine(tiny.folder, tensor_parallel=cards, **OPTIONS) as engine:
            assert engine.config.attention == "mosaic"
            return logprob_error(engine, tiny)

    assert error(jax.device_count()) < 1.5 * error(1)
