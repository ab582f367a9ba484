"""`save_model`, against what transformers loads."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import cbjax
from examples.custom_model import ParallelTransformer
from tests.helpers import file_size_limit, random_prompts
from tests.models.test_models import FAMILIES
from tests.tiny import SHAPE, Reference, Tiny, check_same_tensors, stored_tensors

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


def test_a_model_whose_source_is_gone_is_still_saved(multimodal, tmp_path, caplog):
    model = cbjax.load_model(multimodal.folder)
    shutil.rmtree(multimodal.folder)
    cbjax.save_model(model, tmp_path / "saved")
    assert "is gone, so the checkpoint lacks" in caplog.text
    np.testing.assert_array_equal(Reference(tmp_path / "saved").logits(IDS), multimodal.logits(IDS))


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
