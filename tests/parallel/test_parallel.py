"""Tensor parallelism on simulated devices, and across two processes on loopback."""

import json
import re
import socket
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import cbjax
from cbjax.bench.shapes import SHAPES
from tests.checkpoints.test_adapters import adapted, in_peft
from tests.engine.test_model_args import steered
from tests.helpers import collectives, command, tokens
from tests.parallel.on_devices import PROMPTS, rollouts
from tests.quantization.checkpoints import block_fp8, compressed, in_fp8, in_mxfp4, rounded
from tests.speculation.test_mtp import Drafting
from tests.tiny import GEMMA_4, GPT_OSS, QWEN_3_5_EXPERTS, Reference, Tiny

pytestmark = pytest.mark.usefixtures("quick_processes")
slow = pytest.mark.slow


def start(*arguments):
    line = [sys.executable, "-m", "tests.parallel.on_devices", *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.Popen(line, stdout=subprocess.PIPE, cwd=root)


def result_of(process):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def as_completions(rows):
    return [types.SimpleNamespace(**row | {"prompt_top_logprobs": None}) for row in rows]


def check(rows, reference):
    """They have one device's tokens, and transformers' logprobs."""
    with reference.engine() as engine:
        assert tokens(as_completions(rows)) == tokens(as_completions(rollouts(engine)))
    reference.check_logprobs(as_completions(rows))


@pytest.mark.parametrize("devices", [pytest.param(2, marks=slow), 4])
def test_devices_split_two_kv_heads_and_give_one_devices_tokens(llama, devices):
    result = result_of(start("sharded", llama.folder, devices))
    check(result["rollouts"], llama)
    assert result["swaps"]
    assert result["pool"]
    assert 1 / devices < result["share"] < 1.25 / devices
    # Two in each layer, and one for the embedding.
    assert collectives(result["program"]) == ["all-reduce"] * 5


@slow
@pytest.mark.parametrize(
    ("family", "settings", "devices"),
    [
        ("gemma4_text", GEMMA_4, 4),
        ("gpt2", {"n_embd": 48, "n_layer": 2, "n_head": 6, "bos_token_id": 0}, 4),
        ("qwen2", {"num_attention_heads": 6}, 3),
    ],
    ids=["unlike-layers", "six-heads-on-four", "three-devices"],
)
def test_any_shape_runs_on_any_number_of_devices(tmp_path, family, settings, devices):
    tiny = Tiny(tmp_path, family, **settings)
    tiny.check_logprobs(as_completions(result_of(start("sharded", tmp_path, devices))["rollouts"]))


@slow
@pytest.mark.parametrize(
    ("family", "settings", "all_reduces"),
    [
        # Two devices divide the experts' width, and two their number.
        ("gpt_oss", GPT_OSS | {"intermediate_size": 256}, 2 * 2 + 1),
        ("qwen3_5_moe_text", QWEN_3_5_EXPERTS | {"num_experts": 8}, 3 * 2 + 1),
    ],
    ids=["sinks-and-biases", "recurrent"],
)
def test_devices_divide_experts_and_recurrent_heads(tmp_path, family, settings, all_reduces):
    tiny = Tiny(tmp_path, family, **settings)
    result = result_of(start("sharded", tmp_path, 4))
    tiny.check_logprobs(as_completions(result["rollouts"]))
    assert result["share"] < 0.4
    assert collectives(result["program"]) == ["all-reduce"] * all_reduces


@slow
def test_a_trainers_mesh_and_its_sharded_weights(llama, trained):
    result = result_of(start("trainer", llama.folder, trained.folder))
    np.testing.assert_allclose(result["dense"], llama.logits(PROMPTS[2]), atol=1e-3)
    assert result["shared"]
    for rows, reference in zip(result["rollouts"], (llama, trained, llama), strict=True):
        check(rows, reference)


@slow
def test_a_users_module_keeps_its_own_sharding():
    result = result_of(start("own_module", "-"))
    alone, sharded = map(as_completions, result["rollouts"])
    assert tokens(sharded) == tokens(alone)
    assert result["split"] == [[64, 256]]


@slow
def test_two_processes_agree_on_the_plan_the_seeds_and_the_tokens(llama, trained):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start("process", llama.folder, trained.folder, address, rank) for rank in (0, 1)]
    try:
        first, second = map(result_of, processes)
    finally:
        processes[1].kill()
    assert first == second
    assert first["swaps"]
    assert first["budget"] < 2**24
    seeded, unseeded, updated = first["rollouts"]
    check(seeded, llama)
    check(updated, trained)
    llama.check_logprobs(as_completions(unseeded))
    assert tokens(as_completions(unseeded)) != tokens(as_completions(seeded))


def test_devices_that_are_not_there_are_refused(llama):
    with pytest.raises(ValueError, match="tensor_parallel is 2, but JAX has only 1 CPU device;"):
        llama.engine(tensor_parallel=2)
    with pytest.raises(ValueError, match="tensor_parallel is 2, but mesh has 1"):
        llama.engine(tensor_parallel=2, mesh=jax.make_mesh((1,), ("x",)))
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh, not list"):
        llama.engine(mesh=jax.devices())


def test_the_plan_is_for_each_device(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3.1-8B"]))

    def planned(devices):
        flags = "--memory=40GiB", "--kv-cache-bytes=1GiB", "--length=1024"
        text = command("plan", tmp_path, *flags, f"--tensor-parallel={devices}").stdout
        return float(re.search(r"weights .* ([\d.]+) GiB", text)[1]), re.search(
            r"1,024  (\d+)", text
        )[1]

    # A token takes 128 KiB, over 8 KV heads. Each of 16 devices has one head, and its projections.
    assert [planned(n) for n in (1, 8, 16)] == [(15.0, "8"), (1.9, "64"), (1.0, "64")]


@slow
@pytest.mark.every_jax
def test_adapters_train_sample_and_save_on_a_mesh(llama, tmp_path):
    result = result_of(start("training", llama.folder, tmp_path / "saved"))
    alone, *sharded = result["results"]
    np.testing.assert_allclose(sharded, [alone] * 2, rtol=1e-4, atol=1e-4)
    Reference(tmp_path / "saved").check_logprobs(as_completions(result["rollouts"]))


@slow
def test_a_step_on_a_mesh_compiles_once(llama):
    assert result_of(start("training_twice", llama.folder)) == [1, 1]


@slow
def test_a_hook_steers_a_model_that_drafts_on_two_devices(tmp_path):
    qwen = Drafting(tmp_path)
    result = result_of(start("steered", tmp_path))
    assert result["drafted"] > 20
    with steered(qwen, np.linspace(-1, 1, 48), layer=1):
        qwen.check_logprobs(as_completions(result["rollouts"]))


@slow
def test_a_recurrent_model_drafts_on_two_devices(tmp_path):
    qwen = Drafting(tmp_path)
    result = result_of(start("drafting", tmp_path))
    assert result["drafted"] > 20
    qwen.check_logprobs(as_completions(result["rollouts"]))


@slow
@pytest.mark.parametrize(
    ("family", "settings", "storage", "group"),
    [
        # A device has 20 inputs of the down projection, so blocks of 16 span devices.
        ("llama", {"num_key_value_heads": 4}, block_fp8((8, 16)), 16),
        (
            "qwen3_5_moe_text",
            QWEN_3_5_EXPERTS | {"moe_intermediate_size": 256},
            compressed("channel"),
            None,
        ),
    ],
    ids=["blocks", "experts-by-channel"],
)
def test_fp8_is_sharded_and_updated(tmp_path, family, settings, storage, group):
    tiny = Tiny(tmp_path / "saved", family, **settings)
    folder, reference = in_fp8(tiny, tmp_path, **storage)
    result = result_of(start("packed", folder, tiny.folder))
    for rows, expected in zip(result["rollouts"], [reference, rounded(tiny, group)], strict=True):
        expected.check_logprobs(as_completions(rows))
    assert result["share"] < 0.3
    assert set(collectives(result["program"])) == {"all-reduce"}


@slow
def test_mxfp4_is_sharded(tmp_path):
    folder, reference = in_mxfp4(tmp_path / "saved", intermediate_size=256)
    result = result_of(start("packed", folder))
    reference.check_logprobs(as_completions(result["rollouts"][0]))
    assert result["share"] == 0.25


@slow
def test_blocks_that_span_the_devices_of_an_explicit_mesh(llama, tmp_path):
    folder, reference = in_fp8(llama, tmp_path, **block_fp8())
    result = result_of(start("packed_on_an_explicit_mesh", folder))
    np.testing.assert_allclose(result["dense"], [reference.logits(PROMPTS[2])] * 2, atol=1e-4)
    reference.check_logprobs(as_completions(result["rollouts"]))


@slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_named_adapters_run_on_devices_that_split_experts_both_ways(tmp_path):
    shape = QWEN_3_5_EXPERTS | {"moe_intermediate_size": 256}
    tiny = Tiny(tmp_path / "base", "qwen3_5_moe_text", **shape)
    targets = ["all-linear", "experts", "gate", "embed_tokens", "lm_head"]
    cbjax.save_model(adapted(tiny, targets), tmp_path / "adapter", format="peft")
    base, named = result_of(start("adapted", tiny.folder, tmp_path / "adapter"))
    tiny.check_logprobs(as_completions(base))
    in_peft(tiny, tmp_path / "adapter").check_logprobs(as_completions(named))
