"""The ways in which checkpoints store experts, on loading and in updates."""

import itertools
import re
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import cbjax
from cbjax.checkpoints.checkpoint import Checkpoint
from tests.helpers import command, exactly, random_prompts
from tests.models.test_models import FAMILIES, check_logits
from tests.tiny import EXPERTS, Tiny, check_same_tensors, stored_tensors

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
