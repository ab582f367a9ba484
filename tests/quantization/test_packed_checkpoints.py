"""Checkpoints in FP8 and MXFP4: loaded, run, converted, planned and refused."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from safetensors.torch import load_file

import cbjax
from cbjax.bench.shapes import SHAPES
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import declared_shapes
from cbjax.jobs.identity import _fingerprint
from cbjax_kernels import Packing
from tests.helpers import command, dense_logits, exactly, random_prompts, runner_of
from tests.quantization.checkpoints import (
    WHOLE,
    block_fp8,
    compressed,
    edit_tensors,
    in_fp8,
    packings,
)
from tests.tiny import ENGINE, EXPERTS, QWEN_3_5_EXPERTS, SHAPE, Reference, Tiny, edit_json

PROMPTS = random_prompts([5, 40])
IDS = np.array(PROMPTS[1])
FORMATS = "fp8_llama", pytest.param("gpt_oss", marks=pytest.mark.slow)
QUERY = "model.layers.0.self_attn.q_proj.weight"


def check_logits(folder, reference):
    """Packed and expanded. Returns the packings, which the config alone has to foretell."""
    for quantization in "none", "stored":
        model = cbjax.load_model(folder, quantization=quantization)
        assert bool(packings(model)) == (quantization == "stored")
        np.testing.assert_allclose(dense_logits(model, IDS), reference.logits(IDS), atol=1e-4)
    assert packings(declared_shapes(model.checkpoint, "float32", "stored")) == packings(model)
    return packings(model)


def check_engine(folder, reference, **config):
    with cbjax.Engine(folder, **ENGINE | config) as engine:
        completions = engine.generate(PROMPTS, exactly([6, 3]), logprobs=0, prompt_logprobs=0)
        reference.check_logprobs(completions)
        return packings(runner_of(engine).programs.model)


def test_block_fp8_is_what_transformers_itself_expands(fp8_llama, caplog):
    folder, _ = fp8_llama
    assert len(check_engine(folder, Reference(folder))) == 8
    assert "unused" not in caplog.text


@pytest.mark.parametrize(
    ("strategy", "group"), [("tensor", 80), ("channel", 80), ("block", 16)], ids=str
)
def test_compressed_tensors(llama, tmp_path, caplog, strategy, group):
    """Blocks of 32 divide none of the widths."""
    folder, reference = in_fp8(llama, tmp_path, **compressed(strategy))
    edit_tensors(folder, **{QUERY.replace("weight", "input_scale"): torch.ones(1)})
    assert check_logits(folder, reference)["layers.1.mlp.down_proj"] == Packing("fp8", group)
    assert "unused" not in caplog.text


def test_modelopts_fp8_which_config_json_does_not_declare(llama, tmp_path):
    folder, reference = in_fp8(llama, tmp_path, (WHOLE, WHOLE), "_scale", None, skip="layers.1.mlp")
    details = {"quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.1.mlp*"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": details}))
    cbjax.convert(folder, tmp_path / "converted")
    assert len(check_logits(tmp_path / "converted", reference)) == 6


@pytest.mark.parametrize(
    ("config", "block"),
    [
        ({"quant_method": "fbgemm_fp8"}, (1, WHOLE)),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, WHOLE)),
        ({"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}, (128, 128)),
    ],
)
def test_other_names_for_fp8_by_row_and_by_block(llama, tmp_path, config, block):
    folder, reference = in_fp8(llama, tmp_path, block, "_scale", config)
    if block == (128, 128):  # ModelOpt keeps an axis for each side of a block.
        tensors = safetensors.torch.load_file(folder / "model.safetensors").items()
        edit_tensors(folder, **{n: x[:, None, :, None] for n, x in tensors if n.endswith("_scale")})
    assert len(check_logits(folder, reference)) == 8


def test_a_fused_weight_that_is_only_partly_fp8_is_expanded(llama, tmp_path):
    settings = compressed("channel")
    settings["config"]["ignore"] += [r"re:.*\.0\..*k_proj"]
    found = check_logits(*in_fp8(llama, tmp_path, **settings, skip=r"\.0\..*k_proj"))
    assert ("layers.0.self_attn.qkv_proj" in found, len(found)) == (False, 7)


@pytest.mark.parametrize("stored", ["one by one", "fused"])
def test_experts_in_fp8(tmp_path, stored):
    tiny = Tiny(tmp_path / "saved", "qwen3_moe", **EXPERTS)
    tensors = tiny.model.state_dict() if stored == "fused" else None
    folder, reference = in_fp8(tiny, tmp_path, **block_fp8((8, 8)), tensors=tensors)
    assert check_logits(folder, reference)["layers.0.mlp.experts.down_proj"] == Packing("fp8", 8)


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_moe", "mlp.experts.0.gate_proj"), ("mixtral", "_moe.experts.0.w1")]
)
def test_a_config_may_name_experts_one_by_one(family, name):
    config = compressed("channel")["config"] | {"ignore": [rf"re:.*\.0\..*{name}"]}
    fields = SHAPE | {"model_type": family, "quantization_config": config}
    found = packings(declared_shapes(Checkpoint.describe(fields, {}), "float32", "stored"))
    assert [f"layers.{n}.mlp.experts.gate_up_proj" in found for n in (0, 1)] == [False, True]


@pytest.mark.slow
def test_a_recurrent_layers_gates_stay_floats_beside_its_packed_projections(tmp_path):
    tiny = Tiny(tmp_path / "saved", "qwen3_5_moe_text", **QWEN_3_5_EXPERTS)
    found = check_engine(*in_fp8(tiny, tmp_path, **block_fp8((8, 8))))
    assert found["layers.0.linear_attn.in_proj"] == Packing("fp8", 8, tail=6)


def test_mxfp4(gpt_oss):
    assert check_logits(*gpt_oss) == check_engine(*gpt_oss)
    assert len(packings(cbjax.load_model(gpt_oss[0], quantization="stored"))) == 4


@pytest.mark.parametrize("name", FORMATS)
def test_conversion_keeps_packed_tensors_and_their_scales(request, tmp_path, name):
    folder, _ = request.getfixturevalue(name)
    assert "Verified" in cbjax.convert(folder, tmp_path / "orbax", dtype="bfloat16", verify=True)
    cbjax.convert(tmp_path / "orbax", tmp_path / "back", to="hf")
    back = {
        n: x for path in tmp_path.glob("back/*.safetensors") for n, x in load_file(path).items()
    }
    stored = load_file(folder / "model.safetensors")
    assert back.keys() == stored.keys()
    for name, tensor in stored.items():
        is_kept = tensor.element_size() == 1 or "_scale" in name
        assert back[name].dtype == (tensor.dtype if is_kept else torch.bfloat16), name
        assert not is_kept or torch.equal(back[name].float(), tensor.float()), name


@pytest.mark.parametrize("name", FORMATS)
def test_lora_trains_over_a_packed_base_and_is_saved_merged(request, tmp_path, name):
    folder, _ = request.getfixturevalue(name)
    models = [cbjax.load_model(folder, quantization=x) for x in ("stored", "none")]

    @nnx.jit
    def train(model):
        def loss(model):
            return -cbjax.token_logprobs(model, IDS[None]).mean()

        gradients = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        adapters = nnx.state(model, nnx.LoRAParam)
        nnx.update(model, jax.tree.map(lambda x, gradient: x - gradient, adapters, gradients))
        return jax.tree.leaves(gradients)

    for model in models:
        cbjax.add_lora(model, ["q_proj", "o_proj"], rank=2, alpha=4)
    packed, expanded = (np.concatenate([x.ravel() for x in train(model)]) for model in models)
    assert np.abs(expanded).max() > 0.01
    np.testing.assert_allclose(packed, expanded, atol=1e-5)

    cbjax.save_model(models[0], tmp_path / "saved")
    expected = Reference(tmp_path / "saved").logits(IDS)
    np.testing.assert_allclose(dense_logits(models[0], IDS), expected, atol=1e-4)
    cbjax.merge_lora(models[0])
    np.testing.assert_allclose(dense_logits(models[0], IDS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("fp8_llama", QUERY), ("gpt_oss", "model.layers.1.mlp.experts.down_proj_blocks")],
)
def test_a_job_does_not_resume_with_other_packed_values(request, tmp_path, name, tensor):
    folder = shutil.copytree(request.getfixturevalue(name)[0], tmp_path / "copy")
    before, changed = _fingerprint(Checkpoint.open(folder)), load_file(folder / "model.safetensors")
    changed[tensor].view(torch.uint8).ravel()[0] ^= 1
    edit_tensors(folder, **{tensor: changed[tensor]})
    assert _fingerprint(Checkpoint.open(folder)) != before


DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8_llama", {QUERY + "_scale_inv": None}, f"{QUERY} is float8_e4m3fn, and not FP8 with"),
        ("fp8_llama", {QUERY + "_scale_inv": torch.ones(5, 3)}, "must be a float for each block"),
        ("fp8_llama", {QUERY + "_scale_inv": torch.ones(6, 3).byte()}, "and is uint8"),
        ("fp8_llama", {QUERY: torch.ones(48, 48)}, f"has {QUERY}_scale_inv, so"),
        ("fp8_llama", {QUERY + "_zero_point": torch.ones(1)}, f"has {QUERY}_zero_point, so"),
        ("gpt_oss", {DOWN + "_scales": None}, f"{DOWN} is in MXFP4, but lacks {DOWN}_scales"),
        ("gpt_oss", {DOWN + "_scales": torch.ones(5, 64, 1).byte()}, f"{DOWN} is not in MXFP4"),
        ("gpt_oss", {DOWN + "_scales": torch.ones(6, 64, 1)}, f"{DOWN} is not in MXFP4"),
    ],
)
def test_broken_tensors_are_refused_by_name(request, tmp_path, name, changes, message):
    folder = shutil.copytree(request.getfixturevalue(name)[0], tmp_path / "copy")
    edit_tensors(folder, **changes)
    with pytest.raises(ValueError, match=message):
        cbjax.load_model(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (compressed("channel", type="int")["config"], r"\(compressed-tensors in int8 by channel\)"),
        (compressed("block", num_bits=4)["config"], "in float4 by block"),
        (compressed("tensor", symmetric=False)["config"], "not supported"),
        (compressed("tensor")["config"] | {"transform_config": {"a": 1}}, "with transforms"),
        (compressed("tensor")["config"] | {"ignore": ["re:("]}, "is not a regex"),
        (compressed("tensor")["config"] | {"config_groups": [1]}, "is malformed"),
        (compressed("block", scale_dtype="torch.uint8")["config"], "in MXFP8"),
        (block_fp8((0, 128))["config"], "two positive integers"),
        (block_fp8()["config"] | {"fmt": "e5m2"}, "fp8 with fmt e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"\(NVFP4\)"),
    ],
)
def test_other_formats_are_refused_by_the_config(llama, tmp_path, config, message):
    folder = llama.copy(tmp_path)
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=message):
        Checkpoint.open(folder)


@pytest.mark.parametrize(
    ("fields", "formats", "most"),
    [
        (SHAPES["gpt-oss-20b"], "MXFP4", 14),
        (SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 36, "num_local_experts": 128}, "MXFP4", 62),
        (
            SHAPES["Qwen3-30B-A3B"] | {"quantization_config": block_fp8((128, 128))["config"]},
            "FP8",
            31,
        ),
    ],
    ids=["gpt-oss-20b", "gpt-oss-120b", "Qwen3-30B-A3B-FP8"],
)
def test_plan_counts_packed_weights_on_one_card(tmp_path, fields, formats, most):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    (tmp_path / "model.safetensors").write_text("A pointer that Git LFS left.")
    plan = command("plan", tmp_path, "--memory=80GiB").stdout
    assert f"in bfloat16 and {formats} weights" in plan
    assert most - 1.5 < float(re.search(r"^weights .* ([\d.]+) GiB", plan, re.M)[1]) < most
