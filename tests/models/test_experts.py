"""The ways in which checkpoints store experts, on loading and in updates."""

import itertools
import re
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import cbjax
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.jobs.identity import _fingerprint
from tests.helpers import command, exactly, random_prompts
from tests.models.test_models import FAMILIES, check_logits
from tests.tiny import EXPERTS, GPT_OSS, Tiny, check_same_tensors, edit_json, stored_tensors

PROMPTS = random_prompts([21, 3])
FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")


def fused(tiny):
    """As transformers holds them, and as trainers hand them over."""
    tensors = {name: x.numpy().copy() for name, x in tiny.model.state_dict().items()}
    assert any(map(FUSED.fullmatch, tensors))
    return tensors


def one_by_one(tiny):
    """As transformers saves them, if that is how it does."""
    tensors, is_gpt_oss = {}, tiny.model.config.model_type == "gpt_oss"
    for name, tensor in stored_tensors(tiny.folder).items():
        if not (match := FUSED.fullmatch(name)):
            tensors[name] = tensor
            continue
        for number, own in enumerate(tensor):
            parts = {"down": own.T if is_gpt_oss else own}
            if match[2] == "gate_up":
                gate, up = (own.T[::2], own.T[1::2]) if is_gpt_oss else np.split(own, 2)
                parts = {"gate": gate, "up": up}
            leaf = "bias" if match[3] else "weight"
            tensors |= {f"{match[1]}.{number}.{x}_proj.{leaf}": y.copy() for x, y in parts.items()}
    assert any(".experts.4." in name for name in tensors)
    return tensors


def saved(tiny, tensors, folder):
    folder = tiny.copy(folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def check_both_conversions(folder, tiny):
    orbax, back = folder.with_name("orbax"), folder.with_name("back")
    command("convert", folder, orbax)
    command("convert", orbax, back, "--to=hf")
    check_same_tensors(stored_tensors(back), stored_tensors(folder))
    for source in folder, orbax:
        check_logits(cbjax.load_model(source), tiny)


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "mixtral", "gemma4_text with experts", "gpt_oss", "qwen3_5_moe_text"]
)
def test_the_way_that_transformers_does_not_save(tmp_path, caplog, name):
    """tests/models/test_models.py has the one that it does."""
    tiny = Tiny(tmp_path / "saved", name.split()[0], **FAMILIES[name])
    other = one_by_one if any(map(FUSED.fullmatch, stored_tensors(tiny.folder))) else fused
    check_both_conversions(saved(tiny, other(tiny), tmp_path), tiny)
    assert "unused" not in caplog.text


@pytest.fixture
def packed(tmp_path):
    """A gpt-oss whose experts are what transformers expands from these MXFP4 tensors."""
    tiny, rng = Tiny(tmp_path / "saved", "gpt_oss", **GPT_OSS), np.random.default_rng(0)
    tensors = stored_tensors(tiny.folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        parts = {
            f"{name}_blocks": rng.integers(256, size=(experts, outputs, inputs // 32, 16)),
            f"{name}_scales": rng.integers(121, 125, (experts, outputs, inputs // 32)),
        }
        tensors |= {part: np.uint8(x) for part, x in parts.items()}
        expanded = convert_moe_packed_tensors(*map(torch.tensor, parts.values()))
        tiny.model.load_state_dict({name: expanded.float()}, strict=False)
    folder = saved(tiny, tensors, tmp_path)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return tiny, folder


def test_mxfp4_is_expanded_on_load_and_in_updates_and_converted_as_it_is(packed):
    tiny, folder = packed
    check_both_conversions(folder, tiny)
    with tiny.engine() as engine:
        engine.update_weights(folder)
        tiny.check_logprobs(engine.generate(PROMPTS, max_new_tokens=0))


def test_a_job_does_not_resume_with_other_packed_experts(packed):
    _, folder = packed
    before, tensors = _fingerprint(Checkpoint.open(folder)), stored_tensors(folder)
    tensors["model.layers.1.mlp.experts.down_proj_blocks"][0, 0, 0, 0] ^= 1
    save_file(tensors, folder / "model.safetensors")
    assert _fingerprint(Checkpoint.open(folder)) != before


def test_broken_mxfp4_is_refused_by_name(packed):
    _, folder = packed
    tensors, name = stored_tensors(folder), "model.layers.1.mlp.experts.down_proj"
    scales = tensors.pop(f"{name}_scales")
    for changes, message in (
        ({}, f"{name} is in MXFP4, but lacks {name}_scales"),
        ({f"{name}_scales": scales[1:]}, f"{name} is not in MXFP4"),
        ({f"{name}_scales": np.float32(scales)}, f"{name} is not in MXFP4"),
    ):
        save_file(tensors | changes, folder / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            cbjax.load_model(folder)


def test_updates_in_both_ways_and_of_a_single_expert(tmp_path):
    old, new = (Tiny(tmp_path / str(n), "mixtral", n, **FAMILIES["mixtral"]) for n in range(2))

    def check(reference):
        reference.check_logprobs(engine.generate(PROMPTS, exactly([4, 4]), logprobs=2))

    with old.engine() as engine:
        engine.update_weights({name: jnp.asarray(x) for name, x in fused(new).items()})
        check(new)
        engine.update_weights(old.folder)
        check(old)
        name = "model.layers.0.block_sparse_moe.experts.3.w3.weight"
        engine.update_weights([(name, up := stored_tensors(new.folder)[name])])
        old.model.model.layers[0].mlp.experts.gate_up_proj.data[3, len(up) :] = torch.tensor(up)
        check(old)


def test_orbax_does_not_compare_all_pairs_of_tensors(llama, tmp_path):
    """For Qwen3-30B-A3B's 18,867, that takes most of a conversion's time."""
    with mock.patch("itertools.permutations", side_effect=itertools.permutations) as pairs:
        command("convert", llama.folder, tmp_path / "orbax")
    assert not pairs.called


def test_a_missing_expert_is_named(tmp_path):
    tiny = Tiny(tmp_path, "qwen3_moe", **EXPERTS)
    tensors, name = one_by_one(tiny), "model.layers.1.mlp.experts.4.up_proj.weight"
    del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"lacks the tensor {name}"):
        cbjax.load_model(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "cannot choose 9 of 8 experts"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "None of None experts"),
        ({"model_type": "mixtral", "quantization_config": {"quant_method": "mxfp4"}}, "quantized"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "awq"}}, "quantized"),
    ],
)
def test_experts_that_cannot_run_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint.describe(fields, None)
