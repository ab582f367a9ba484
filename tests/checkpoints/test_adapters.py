"""LoRA, against peft."""

import copy
import functools
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx

import cbjax
from tests.helpers import dense_logits, exactly, random_prompts, runner_of
from tests.models.test_models import FAMILIES
from tests.tiny import ENGINE, QWEN_3_5, SHAPE, Reference, Tiny, edit_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_prompts([30])[0]
EVERYDAY = "qwen2", "gpt2", "qwen3_5_text"  # A tied head, and each way to fuse projections.


def train(model, seed=0):
    """Stands in for training the adapters."""
    random, state = np.random.default_rng(seed), nnx.state(model, nnx.LoRAParam)
    nnx.update(
        model, jax.tree.map(lambda x: x + random.normal(0, 0.1, x.shape).astype("f4"), state)
    )
    return model


def adapted(tiny, targets=("q_proj", "v_proj", "up_proj"), **options):
    model = cbjax.load_model(tiny.folder, **options)
    cbjax.add_lora(model, targets, rank=4, alpha=6)
    return train(model)


def in_peft(tiny, folder):
    """The reference, with an adapter that peft has loaded."""
    reference = copy.copy(tiny)
    reference.model = peft.PeftModel.from_pretrained(tiny.load(torch.float32), folder)
    return reference


def pefts_own(tiny, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | settings)
    peft.get_peft_model(tiny.load(torch.float32), config).save_pretrained(folder)
    return folder


def check_logits(model, reference):
    np.testing.assert_allclose(dense_logits(model, np.array(IDS)), reference.logits(IDS), atol=5e-4)


@pytest.mark.parametrize(
    "name", [x if x in EVERYDAY else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]
)
def test_peft_loads_ours_and_merging_changes_nothing(name, tmp_path):
    tiny = Tiny(tmp_path / "base", name.split()[0], **FAMILIES[name])
    model = adapted(tiny, ["all-linear", "lm_head"])
    cbjax.save_model(model, tmp_path / "adapter", format="peft")
    theirs = in_peft(tiny, tmp_path / "adapter")
    assert np.abs(theirs.logits(IDS) - tiny.logits(IDS)).max() > 0.5
    check_logits(model, theirs)
    again = cbjax.load_model(tmp_path / "adapter")
    for found, before in zip(*map(jax.tree.leaves, (again, model)), strict=True):
        np.testing.assert_array_equal(found, before)

    cbjax.save_model(model, tmp_path / "merged")
    merged = Reference(tmp_path / "merged")
    np.testing.assert_allclose(merged.logits(IDS), theirs.logits(IDS), atol=5e-4)
    cbjax.merge_lora(model)
    loaded = cbjax.load_model(tmp_path / "merged")
    assert loaded.config == model.config
    for found, saved in zip(*map(jax.tree.leaves, (model, loaded)), strict=True):
        np.testing.assert_array_equal(found, saved)


def test_pefts_own_adapter_loads_with_its_patterns(llama, tmp_path):
    patterns = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"1.mlp.gate_proj": 20}}
    targets = ["k_proj", "gate_proj", "o_proj", "lm_head"]
    pefts_own(llama, tmp_path / "a", target_modules=targets, use_rslora=True, **patterns)
    model = cbjax.load_model(llama.folder, adapter=tmp_path / "a")
    check_logits(model, in_peft(llama, tmp_path / "a"))
    cbjax.save_model(model, tmp_path / "b", format="peft")
    check_logits(model, in_peft(llama, tmp_path / "b"))


def test_an_engine_samples_the_policy_and_takes_the_adapters_alone(llama, tmp_path):
    model = adapted(llama)
    with cbjax.Engine(model, **ENGINE) as engine:
        before = list(runner_of(engine).weights.arrays)
        engine.update_weights(nnx.state(train(model, seed=1), nnx.LoRAParam))
        moved = [x for x in runner_of(engine).weights.arrays if not any(x is y for y in before)]
        assert len(moved) == 2 * 3 * 2
        completions = engine.generate([IDS, IDS[:3]], exactly([4, 4]), logprobs=0)
        with pytest.raises(ValueError, match="has adapters, which would stay"):
            engine.update_weights(llama.folder)
        cbjax.merge_lora(merged := nnx.clone(model))
        with pytest.raises(ValueError, match="after merge_lora build a new engine"):
            engine.update_weights(nnx.state(merged, nnx.Param))
    cbjax.save_model(model, tmp_path, format="peft")
    in_peft(llama, tmp_path).check_logprobs(completions)


@pytest.mark.newest_jax
def test_the_base_is_the_reference_policy_and_only_adapters_get_gradients(llama, tmp_path):
    model, ids = adapted(llama), np.array(IDS)
    base = nnx.jit(functools.partial(cbjax.token_logprobs, adapters=False))(model, ids)
    np.testing.assert_allclose(base, llama.logprobs(IDS)[range(29), IDS[1:]], atol=1e-4)

    loss = nnx.grad(
        lambda x: cbjax.token_logprobs(x, ids).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam)
    )
    gradient = nnx.jit(loss)(model)
    assert len(jax.tree.leaves(gradient)) == 2 * 3 * 2
    cbjax.save_model(model, tmp_path, format="peft")
    theirs = peft.PeftModel.from_pretrained(llama.load(torch.float32), tmp_path, is_trainable=True)
    (-theirs(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss).backward()
    own = theirs.get_base_model().model.layers[0].self_attn.v_proj
    ours = gradient["layers"][0]["self_attn"]["qkv_proj"]["lora"]["v_proj"]
    np.testing.assert_allclose(ours["a"][...], own.lora_A["default"].weight.grad, atol=1e-4)
    np.testing.assert_allclose(ours["b"][...], own.lora_B["default"].weight.grad, atol=1e-4)


def test_new_adapters_change_nothing_and_bad_ones_are_refused(llama, engine):
    model = cbjax.load_model(llama.folder)
    with pytest.raises(ValueError, match="no adapters to merge"):
        cbjax.merge_lora(model)
    with pytest.raises(ValueError, match=r"no projection 'query', only down_proj, gate_proj, k_"):
        cbjax.add_lora(model, ["q_proj", "query"], rank=2, alpha=2)
    with pytest.raises(ValueError, match="rank must be at least 1"):
        cbjax.add_lora(model, "q_proj", rank=0, alpha=2)
    cbjax.add_lora(model, "layers.1.self_attn.qkv_proj", rank=2, alpha=2)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.q_proj has an adapter already"):
        cbjax.add_lora(model, "q_proj", rank=2, alpha=2)
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == 3 * 2
    check_logits(model, llama)
    with pytest.raises(ValueError, match="call add_lora before building it"):
        engine.update_weights(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "sets use_dora to True"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights to 'pissa'"),
    ],
)
def test_an_adapter_that_is_more_than_lora_is_refused(llama, tmp_path, settings, message):
    pefts_own(llama, tmp_path, **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(ValueError, match=message):
        cbjax.load_model(tmp_path)


def test_an_adapter_for_another_base_is_refused(llama, tmp_path):
    for name, changes, message in [
        ("wide", {"hidden_size": 64}, r"does not fit.*q_proj is 48 by 48.*its base is .*wide"),
        ("deep", {"num_hidden_layers": 3}, r"does not fit.*no projection for model\.layers\.2"),
    ]:
        other = Tiny(tmp_path / name, "llama", **changes)
        folder = pefts_own(other, tmp_path / f"{name} adapter", target_modules=["q_proj"])
        with pytest.raises(ValueError, match=message):
            cbjax.load_model(llama.folder, adapter=folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(FileNotFoundError, match=r"the base of .*gone.*load_model\(BASE, adapter="):
        cbjax.load_model(folder)
    with pytest.raises(ValueError, match=r"is a PEFT adapter; load it with cbjax\.load_model"):
        cbjax.convert(folder, tmp_path / "converted")


def test_adapters_are_never_saved_beside_a_base_that_is_not_theirs(llama, tmp_path):
    model = cbjax.load_model(folder := llama.copy(tmp_path))
    cbjax.add_lora(model, "q_proj", rank=2, alpha=2)
    with pytest.raises(ValueError, match="holds the source"):
        cbjax.save_model(model, folder, overwrite=True)
    cbjax.merge_lora(train(model))
    cbjax.add_lora(model, "q_proj", rank=2, alpha=2)
    with pytest.raises(ValueError, match=r"is not the base .* merge_lora"):
        cbjax.save_model(model, tmp_path / "adapter", format="peft")


@pytest.mark.parametrize("merges_first", [False, True])
def test_a_small_adapter_on_a_16_bit_base_survives_its_merge(llama, tmp_path, merges_first):
    model = cbjax.load_model(llama.folder, dtype="bfloat16")
    cbjax.save_model(model, tmp_path / "base")
    cbjax.add_lora(model, ["o_proj"], rank=4, alpha=8)
    adapter = model.layers[0].self_attn.o_proj.adapters["o_proj"]
    adapter.b.set_value(adapter.b[...] + 1e-4)
    change = 2 * np.asarray(adapter.b[...]) @ np.asarray(adapter.a[...])
    if merges_first:
        cbjax.merge_lora(model)
    cbjax.save_model(model, tmp_path / "saved")
    before, after = (
        Reference(tmp_path / name).load("auto").model.layers[0].self_attn.o_proj.weight.float()
        for name in ("base", "saved")
    )
    np.testing.assert_allclose((after - before).detach(), change, atol=1e-7)


@pytest.mark.parametrize("cause", ["training", "config_overrides", "overwritten"])
def test_adapters_alone_are_refused_unless_their_base_is_the_stored_one(
    llama, trained, tmp_path, cause
):
    base = copy.copy(llama)
    base.folder = llama.copy(tmp_path)
    model = adapted(base, config_overrides={"rope_theta": 9.0} if "config" in cause else None)
    if cause == "training":
        model.norm.weight.set_value(model.norm.weight[...][::-1])
    if cause == "overwritten":
        cbjax.save_model(cbjax.load_model(trained.folder), base.folder, overwrite=True)
    with pytest.raises(ValueError, match=f"is not the base of these adapters: .*{cause}"):
        cbjax.save_model(model, tmp_path / "adapter", format="peft")


def test_autopeft_opens_the_adapter_of_a_multimodal_checkpoint(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    text = SHAPE | QWEN_3_5 | {"head_dim": 128}
    tiny = Tiny(tmp_path / "base", "qwen3_5", text_config=text, vision_config=vision)
    model = adapted(tiny)
    cbjax.save_model(model, tmp_path / "adapter", format="peft")
    found = tiny.logits(IDS, peft.AutoPeftModel.from_pretrained(tmp_path / "adapter"))
    np.testing.assert_allclose(found, dense_logits(model, np.array(IDS)), atol=1e-3)


def test_an_adapter_beside_weights_takes_those_as_its_base(llama, trained, tmp_path):
    folder = pefts_own(llama, tmp_path / "both", target_modules=["q_proj"])
    cbjax.save_model(cbjax.load_model(trained.folder), tmp_path / "shards")
    shutil.copytree(tmp_path / "shards", folder, dirs_exist_ok=True)
    expected = Reference(folder).logits(IDS)
    for adapter in None, folder:
        found = dense_logits(cbjax.load_model(folder, adapter=adapter), np.array(IDS))
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_an_update_with_another_alpha_is_refused(llama):
    other = cbjax.load_model(llama.folder)
    cbjax.add_lora(other, ["q_proj", "v_proj", "up_proj"], rank=4, alpha=32)
    with cbjax.Engine(adapted(llama), **ENGINE) as engine:
        for source in train(other), nnx.state(other, nnx.LoRAParam):
            with pytest.raises(ValueError, match=r"alpha is 32\.0, where .* has 6\.0"):
                engine.update_weights(source)
