"""Checkpoints as they are found: tied, sharded, damaged, unsupported."""

import base64
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cbjax
from cbjax.checkpoints.checkpoint import Checkpoint
from tests.helpers import command, dense_logits
from tests.tiny import Reference, edit_json

IDS = np.arange(3, 23)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def folder(llama, tmp_path):
    return llama.copy(tmp_path)


@pytest.fixture
def sharded(llama, tmp_path):
    llama.model.save_pretrained(tmp_path, max_shard_size="60KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    return tmp_path, tmp_path / index["weight_map"][QUERY]


def edit_tensors(path, edit):
    tensors = load_file(path)
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def check_logits(folder, reference):
    found = dense_logits(cbjax.load_model(folder), IDS)
    np.testing.assert_allclose(found, reference.logits(IDS), atol=2e-4)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.pop(HEAD),
        lambda tensors: tensors.pop(EMBEDDING),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].copy()}),
        lambda tensors: None,
    ],
    ids=["no-head", "no-embedding", "equal", "different"],
)
def test_a_tied_head_however_it_is_stored(folder, edit):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder / "model.safetensors", edit)
    check_logits(folder, Reference(folder))


@pytest.mark.parametrize(
    "wrap",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
    ],
)
def test_names_that_pytorchs_wrappers_left_behind(llama, folder, wrap):
    path = folder / "model.safetensors"
    save_file({wrap(name): tensor for name, tensor in load_file(path).items()}, path)
    check_logits(folder, llama)


def test_a_folder_whose_only_tokenizer_is_mistrals_own(folder, tmp_path):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    edit_json(folder / "config.json", model_type="mistral", architectures=None)
    pieces = [*(bytes([byte]) for byte in range(256)), b"ti", b"de"]
    specials = ["<unk>", "<s>", "</s>", "<pad>"]
    sizes = {"default_vocab_size": len(pieces) + 4, "default_num_special_tokens": 4}
    tekken = {
        "config": {"pattern": r"\s*\S+", "version": "v7", "num_vocab_tokens": len(pieces)} | sizes,
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(specials)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    command("convert", folder, tmp_path / "converted")
    for source in folder, tmp_path / "converted":
        assert Checkpoint.open(source).tokenizer.encode("tide", add_special_tokens=False) == [
            260,
            261,
        ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(HEAD), f"lacks the tensor {HEAD}"),
        (
            lambda tensors: tensors.update({QUERY: tensors[QUERY][:8]}),
            rf"{QUERY} has shape \(8, 48\)",
        ),
        (lambda tensors: tensors.update({QUERY: tensors[QUERY].astype(np.int8)}), f"{QUERY} is I8"),
        (
            lambda tensors: tensors.update({f"{QUERY}_scale": np.ones(1)}),
            f"has {QUERY}_scale, so .* is quantized",
        ),
    ],
)
def test_a_bad_tensor_is_named(folder, edit, message):
    edit_tensors(folder / "model.safetensors", edit)
    with pytest.raises(ValueError, match=message):
        cbjax.load_model(folder)


def test_unused_tensors_are_reported(folder, caplog):
    cbjax.load_model(folder, config_overrides={"num_hidden_layers": 1})
    assert "9 tensors are unused, such as model.layers.1." in caplog.text


def test_the_index_decides_over_stray_copies(llama, sharded):
    folder, shard = sharded
    wrong = {QUERY: np.zeros((48, 48), np.float32)}
    save_file(wrong, folder / "model-99999-of-99999.safetensors")
    for other in set(folder.glob("model-0*")) - {shard}:
        edit_tensors(other, lambda tensors: tensors.update(wrong))
    check_logits(folder, llama)


@pytest.mark.parametrize("keep", [None, 0, 4, -10])
def test_a_missing_or_cut_shard_is_named(sharded, keep):
    folder, shard = sharded
    if keep is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises((ValueError, OSError), match=f"{shard.name} is (missing|damaged)"):
        cbjax.load_model(folder)


def test_16_bit_weights_load_bit_for_bit(llama, folder):
    llama.load("bfloat16").save_pretrained(folder)
    stored, cast = (cbjax.load_model(source, dtype="bfloat16") for source in (folder, llama.folder))
    for a, b in zip(jax.tree.leaves(stored), jax.tree.leaves(cast), strict=True):
        assert a.dtype == "bfloat16"
        np.testing.assert_array_equal(a, b)


def test_a_config_saved_on_windows_reads_like_a_clean_one(llama, folder):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    check_logits(folder, llama)
    with cbjax.Engine(folder) as engine:
        engine.add_request("The tokenizer loads too.")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; use one of .*gemma, .* qwen3"),
        (
            {"architectures": ["LlamaForTokenClassification"]},
            "TokenClassification is not supported",
        ),
        ({"architectures": ["LlamaBiModel"]}, "LlamaBiModel is not supported; use .* LlamaModel"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantized .*\(awq\).* unquantized"),
        ({"quantization": {"bits": 4}}, "quantized"),
        ({"text_config": {"quantization_config": {"quant_method": "gptq"}}}, "gptq"),
        ({"text_config": {"hidden_size": 8}}, "has a text_config, but 'llama' is"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "needs an encoder"),
        (
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
            "'dynamic' is not supported; use",
        ),
        ({"rope_scaling": {"rope_type": "llama3"}}, "config.json: .*factor"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"hidden_size": "wide"}, "config.json: .*hidden_size"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        cbjax.Engine(folder)


def test_a_misspelt_override_is_refused(folder):
    with pytest.raises(ValueError, match="max_positions"):
        cbjax.load_model(folder, config_overrides={"max_positions": 9})


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_a_cut_file_is_named(folder, name):
    (folder / name).write_text("{")
    with pytest.raises(ValueError, match=name.removesuffix(".json")):
        cbjax.Engine(folder)


def test_other_kinds_of_checkpoint_are_refused_by_name(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(OSError, match=r"does not read PyTorch's \.bin"):
        cbjax.load_model(folder)
    with pytest.raises(ValueError, match="GGUF is not supported"):
        cbjax.load_model((folder / "pytorch_model.bin").rename(folder / "q4.gguf"))
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="is a PEFT adapter"):
        cbjax.load_model(folder)


def test_a_wrong_path_gets_one_line(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "weights.bin").touch()
    for source, message in [
        (str(folder / "absent"), "there is no folder .*absent; check the path"),
        (folder / "absent", "there is no folder"),
        (folder / "weights.bin", "is a file; give the folder"),
        (folder, "has no config.json"),
    ]:
        with pytest.raises(OSError, match=message):
            cbjax.Engine(source)
