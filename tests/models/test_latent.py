"""Latent attention in an engine, against transformers. `FAMILIES` covers training and saves."""

import json
import re

import numpy as np
import pytest
import torch
from flax import nnx

import cbjax
from cbjax.bench.shapes import SHAPES
from cbjax.checkpoints.checkpoint import Checkpoint
from tests.checkpoints.test_adapters import adapted, in_peft, train
from tests.checkpoints.test_published_adapters import published
from tests.engine.test_named_adapters import check_one_batch
from tests.helpers import collectives, command, dense_logits, exactly, random_prompts, runner_of
from tests.parallel.test_parallel import as_completions, result_of, start
from tests.quantization.checkpoints import block_fp8, in_fp8, packings, rounded
from tests.speculation.scripted import eagerly
from tests.tiny import (
    DEEPSEEK_V3,
    ENGINE,
    SHAPE,
    Reference,
    Tiny,
    check_bfloat16_error,
    check_simulated_generate,
    edit_json,
)

slow = pytest.mark.slow

PROMPTS = random_prompts([5, 45, 1])
# Rounding would change a choice of experts now and then.
ALL_CHOSEN = {"n_routed_experts": 3, "n_group": 1, "topk_group": 1}
# The published sizes of heads, which the kernels for a card need.
WIDE = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 2}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("deepseek"), "deepseek_v3", **DEEPSEEK_V3)


def check(engine, reference, prompts=PROMPTS):
    lengths = exactly([8, 3, 5][: len(prompts)])
    reference.check_logprobs(engine.generate(prompts, lengths, logprobs=2))


@pytest.mark.parametrize("attention", ["llvm", pytest.param("xla", marks=slow)])
def test_the_pool_has_each_latent_once_and_shares_it(deepseek, attention):
    with deepseek.engine(attention=attention) as engine:
        check(engine, deepseek)
        (again,) = engine.generate([PROMPTS[1]], exactly([4]), logprobs=0)
        pool = runner_of(engine).state.pool
    assert again.cached_tokens == 44
    deepseek.check_logprobs([again])
    assert pool[0].size == ENGINE["page_size"] * 2 * (16 + 8)


@slow
@pytest.mark.parametrize("attention", ["llvm", "xla"])
def test_drafts(deepseek, attention):
    with eagerly(), deepseek.engine(attention=attention, speculation="ngram") as engine:
        prompts = [list(range(200)), [7, 8, 9] * 5]
        deepseek.check_logprobs(engine.generate(prompts, exactly([20, 20]), logprobs=0))
        assert engine.stats().drafted_tokens > 5


@slow
def test_new_weights_and_adapters_reach_what_derives_from_kv_b_proj(deepseek, tmp_path):
    other = Tiny(tmp_path / "other", "deepseek_v3", seed=1, **DEEPSEEK_V3)
    with deepseek.engine() as engine:
        check(engine, deepseek)
        engine.update_weights(other.folder)
        check(engine, other)

    model = adapted(deepseek, ["kv_b_proj"])
    with cbjax.Engine(model, **ENGINE) as engine:
        engine.update_weights(nnx.state(train(model, seed=1), nnx.LoRAParam))
        cbjax.save_model(model, tmp_path / "adapter", format="peft")
        check(engine, in_peft(deepseek, tmp_path / "adapter"))


@slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_each_request_has_its_adapter_on_kv_b_proj(deepseek, tmp_path):
    every = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    named = {
        "one": published(deepseek, tmp_path / "one", target_modules=["kv_b_proj"], r=2),
        "every": published(deepseek, tmp_path / "every", 1, target_modules=every),
    }
    with deepseek.engine(max_adapters=2, max_adapter_rank=4) as engine:
        for name, reference in named.items():
            engine.add_adapter(name, reference.folder)
        check_one_batch(engine, {None: deepseek, **named})


@slow
def test_fp8_weights_as_stored_and_as_quantized(deepseek, tmp_path):
    folder, reference = in_fp8(deepseek, tmp_path, **block_fp8((16, 8)))
    with cbjax.Engine(folder, **ENGINE) as engine:
        check(engine, reference)
        packed = packings(runner_of(engine).programs.model)
    assert sum("layers.0.self_attn" in name for name in packed) == 5
    with deepseek.engine(quantization="fp8") as engine:
        check(engine, rounded(deepseek))


@slow
def test_an_fp8_pool_rounds_the_latent_and_the_rotated_key(deepseek):
    def rounding_first(expand_kv):
        return lambda *stored: expand_kv(*(x.to(torch.float8_e4m3fn).float() for x in stored))

    reference = Reference(deepseek.folder)
    for layer in reference.model.model.layers:
        layer.self_attn.expand_kv = rounding_first(layer.self_attn.expand_kv)
    with deepseek.engine(kv_dtype="float8_e4m3fn") as engine:
        check(engine, reference)


@slow
def test_bfloat16(tmp_path):
    tiny = Tiny(tmp_path, "deepseek_v3", **DEEPSEEK_V3 | ALL_CHOSEN)
    check_bfloat16_error(tiny, PROMPTS, **ENGINE | {"dtype": "bfloat16"})


@slow
@pytest.mark.simulates
@pytest.mark.parametrize("card", [pytest.param("sm_86", marks=pytest.mark.whole_matrix), "sm_90"])
def test_generate_through_a_cards_kernels(tmp_path, caplog, card):
    tiny = Tiny(tmp_path, "deepseek_v3", **DEEPSEEK_V3 | WIDE)
    launched = check_simulated_generate(tiny, random_prompts([5, 70]), caplog, card)
    assert launched == {"decode_kernel", "merge_kernel", "ragged_kernel"}


@slow
@pytest.mark.usefixtures("quick_processes")
def test_devices_divide_the_heads_with_no_further_collective(deepseek, tmp_path):
    result = result_of(start("sharded", deepseek.folder, 4))
    deepseek.check_logprobs(as_completions(result["rollouts"]))
    assert result["swaps"]
    assert set(collectives(result["program"])) == {"all-reduce"}
    assert len(collectives(result["program"])) == 2 * 2 + 1

    folder, reference = in_fp8(deepseek, tmp_path, **block_fp8((16, 8)))
    result = result_of(start("packed", folder))
    reference.check_logprobs(as_completions(result["rollouts"][0]))
    assert set(collectives(result["program"])) == {"all-reduce"}


@slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v2", {"n_group": None, "topk_group": None, "norm_topk_prob": True}),
        ("deepseek_v3", {"n_shared_experts": 0, "first_k_dense_replace": 0}),
    ],
    ids=["greedy-router", "no-shared-expert"],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_other_routers(tmp_path, family, settings):
    tiny = Tiny(tmp_path, family, **DEEPSEEK_V3 | settings)
    found = dense_logits(cbjax.load_model(tmp_path), np.array(PROMPTS[1]))
    np.testing.assert_allclose(found, tiny.logits(PROMPTS[1]), atol=2e-4)


@slow
def test_kimi_k2_loads_as_v3_and_transformers_reads_its_save(deepseek, tmp_path):
    folder = deepseek.copy(tmp_path)
    edit_json(folder / "config.json", model_type="kimi_k2")
    cbjax.save_model(cbjax.load_model(folder), tmp_path / "saved")
    saved = Reference(tmp_path / "saved")
    np.testing.assert_array_equal(saved.logits(PROMPTS[1]), deepseek.logits(PROMPTS[1]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"topk_method": "noaux_tc"}, "topk_method 'noaux_tc' is not supported"),
        ({"scoring_func": "sigmoid"}, "scoring_func is 'sigmoid'"),
        ({"mlp_bias": True}, "mlp_bias is not supported"),
        ({"topk_method": "group_limited_greedy", "n_group": None}, "cannot form None groups"),
        ({"kv_lora_rank": 0}, "kv_lora_rank"),
    ],
)
def test_configs_that_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint.describe(SHAPE | DEEPSEEK_V3 | {"model_type": "deepseek_v2"} | fields, {})


@slow
@pytest.mark.parametrize("devices", [1, 8])
def test_the_plan_counts_1152_bytes_a_token_and_layer(tmp_path, devices):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["DeepSeek-V2-Lite"]))
    pool = f"--kv-cache-bytes={1152 * 27 * 1024 * 10}"
    flags = "--memory=80GiB", pool, "--length=1024", f"--tensor-parallel={devices}"
    assert re.search(r"1,024  10\b", command("plan", tmp_path, *flags).stdout)
