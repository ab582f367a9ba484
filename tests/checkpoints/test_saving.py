"""`save_model`, against what transformers loads."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import cbjax
from examples.custom_model import ParallelTransformer
from tests.helpers import dense_logits, file_size_limit, random_prompts
from tests.models.test_models import FAMILIES
from tests.tiny import SHAPE, Reference, Tiny, check_same_tensors, edit_json, stored_tensors

IDS = random_prompts([30])[0]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}


def halved(model):
    return jax.tree.map(lambda x: np.asarray(x) / 2, model)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_saved_as_transformers_saved_it(name, tmp_path):
    tiny = Tiny(tmp_path / "source", name.split()[0], **FAMILIES[name])
    cbjax.save_model(halved(cbjax.load_model(tiny.folder)), tmp_path / "half")
    expected = {name: x / 2 for name, x in stored_tensors(tiny.folder).items()}
    check_same_tensors(stored_tensors(tmp_path / "half"), expected)
    for tensor in {x.data_ptr(): x for x in tiny.model.state_dict().values()}.values():
        tensor /= 2
    saved = Reference(tmp_path / "half")
    np.testing.assert_array_equal(saved.logits(IDS), tiny.logits(IDS))
    assert saved.tokenizer.chat_template == tiny.tokenizer.chat_template


@pytest.fixture
def multimodal(tmp_path):
    text, vision = SHAPE | {"head_dim": 16}, VISION | {"num_attention_heads": 2, "patch_size": 14}
    settings = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    return Tiny(tmp_path / "source", "gemma3", **settings)


def test_another_modalitys_tensors_go_on_unchanged(multimodal, tmp_path):
    cbjax.save_model(cbjax.load_model(multimodal.folder), tmp_path / "saved")
    check_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(multimodal.folder))


def test_a_model_whose_source_is_gone_keeps_its_tensors_and_tokenizer(multimodal, tmp_path):
    model, expected = cbjax.load_model(multimodal.folder), stored_tensors(multimodal.folder)
    shutil.rmtree(multimodal.folder)
    cbjax.save_model(model, tmp_path / "saved")
    check_same_tensors(stored_tensors(tmp_path / "saved"), expected)
    with cbjax.Engine(model, kv_cache_bytes=2**20) as engine:
        assert engine.tokenizer.encode("hi") == multimodal.tokenizer.encode("hi")


def test_orbax_with_a_cast_and_overrides_loads_and_converts(llama, tmp_path):
    model = cbjax.load_model(
        llama.folder, config_overrides={"num_hidden_layers": 1, "rope_theta": 50.0}
    )
    cbjax.save_model(model, tmp_path / "orbax", format="orbax", dtype="bfloat16")
    cbjax.convert(tmp_path / "orbax", tmp_path / "hf", to="hf")
    again = cbjax.load_model(tmp_path / "hf", dtype="bfloat16")
    assert again.config == model.config
    assert Reference(tmp_path / "hf").load("auto").dtype.itemsize == 2
    for found, before in zip(*map(jax.tree.leaves, (again, model)), strict=True):
        np.testing.assert_array_equal(found, np.asarray(before).astype(found.dtype))


def test_it_replaces_its_source_only_when_asked_and_only_once_it_is_whole(llama, tmp_path):
    folder = llama.copy(tmp_path)
    model, before = halved(cbjax.load_model(folder)), stored_tensors(folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        cbjax.save_model(model, folder)
    with file_size_limit(30_000), pytest.raises(OSError, match="copy could not be written"):
        cbjax.save_model(model, folder, overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]
    check_same_tensors(stored_tensors(folder), before)
    for _ in range(2):
        cbjax.save_model(model, folder, overwrite=True)
    check_same_tensors(stored_tensors(folder), {name: x / 2 for name, x in before.items()})


def test_what_cannot_be_saved_is_refused_with_the_cause(llama, tmp_path):
    model, target = cbjax.load_model(llama.folder), tmp_path / "saved"
    with pytest.raises(ValueError, match="format must be 'orbax' or 'hf' or 'peft'"):
        cbjax.save_model(model, target, format="gguf")
    with pytest.raises(ValueError, match="has no adapters"):
        cbjax.save_model(model, target, format="peft")
    with pytest.raises(ValueError, match="not a local folder"):
        cbjax.save_model(model, "gs://bucket/model")
    with pytest.raises(TypeError, match="takes what load_model returns, not ParallelTransformer"):
        cbjax.save_model(ParallelTransformer(8, nnx.Rngs(0)), target)
    model.config = dataclasses.replace(model.config, norm_eps=0.5)
    with pytest.raises(ValueError, match=r"norm_eps is 0\.5, where its checkpoint has"):
        cbjax.save_model(model, target)
    model.norm.weight[...].delete()
    with pytest.raises(ValueError, match=r"norm\.weight has been donated"):
        cbjax.save_model(model, target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("overrides", [{}, {"rope_theta": 77.0}, {"rope_scaling": None}])
def test_the_sources_fields_stay_and_agree_with_overrides(llama, tmp_path, overrides):
    folder = llama.copy(tmp_path)
    older = {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    edit_json(folder / "config.json", rope_parameters=None, torch_dtype="float32", mine=1, **older)
    model = cbjax.load_model(folder, config_overrides=overrides)
    cbjax.save_model(model, tmp_path / "saved", dtype="float16")
    saved = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert saved.items() >= (older | overrides | {"torch_dtype": "float16", "mine": 1}).items()
    assert cbjax.load_model(tmp_path / "saved").config == model.config


def test_a_module_with_long_rotary_factors_is_saved_with_them(tmp_path):
    tiny = Tiny(tmp_path / "source", "phi3", **FAMILIES["phi3"])
    model = cbjax.load_model(tiny.folder, max_model_len=256)
    cbjax.save_model(model, tmp_path / "saved")
    found = Reference(tmp_path / "saved").logits(IDS)
    np.testing.assert_allclose(found, dense_logits(model, np.array(IDS)), atol=1e-3)


def test_weights_in_several_dtypes_are_not_rounded(llama, tmp_path):
    model = cbjax.load_model(llama.folder, dtype="bfloat16")
    model.norm.weight.set_value(model.norm.weight[...].astype("float32") + 1e-4)
    cbjax.save_model(model, tmp_path / "saved")
    saved = Reference(tmp_path / "saved").load("auto").model.norm.weight
    np.testing.assert_array_equal(saved.detach().numpy(), model.norm.weight[...])


def test_an_edit_that_no_config_can_say_is_refused(llama, tmp_path):
    model = cbjax.load_model(llama.folder)
    model.layers[1].input_layernorm.eps = 0.5
    with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm\.eps is 0\.5"):
        cbjax.save_model(model, tmp_path / "saved")
