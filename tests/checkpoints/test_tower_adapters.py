"""PEFT adapters that reach a vision tower, as `all-linear` does, against peft."""

import copy

import numpy as np
import peft
import pytest
import torch

import cbjax
from tests.pictures import TEMPLATE, TinyVision, chat, picture
from tests.tiny import ENGINE

WITH_IMAGE = [chat("Look: ", picture(0))]
TEXT_ONLY = [[{"role": "user", "content": "No picture."}]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyVision(tmp_path_factory.mktemp("vision"), "qwen3_vl")


def trained(tiny, folder, idle=(), **settings):
    """Saves a random adapter. Weights whose names have a word of `idle` stay as they start."""
    settings = {"r": 4, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(tiny.load(torch.float32), peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad and not any(word in name for word in idle):
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def check(tiny, engine, chats, model, **sampling):
    tiny.check(chats, engine.generate(chats, **tiny.sampling, **sampling), model)


def check_same_logprobs(tiny, found, expected):
    logprobs = (tiny.output_logprobs(WITH_IMAGE[0], [5, 6], x).detach() for x in (found, expected))
    np.testing.assert_allclose(*logprobs, atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"target_modules": ["q_proj", "qkv", "proj"]}, marks=pytest.mark.slow),
        pytest.param(
            {"target_modules": ["q_proj"], "modules_to_save": ["merger"]}, marks=pytest.mark.slow
        ),
    ],
    ids=["all-linear", "convolution", "whole-merger"],
)
def test_images_pass_through_the_adapted_tower(tiny, tmp_path, settings):
    reference = trained(tiny, tmp_path, **settings)
    with cbjax.Engine(tmp_path, vision=True, **ENGINE) as engine:
        check(tiny, engine, WITH_IMAGE, reference)


@pytest.mark.slow
def test_a_save_keeps_the_towers_adapter_or_is_refused(tiny, tmp_path):
    reference = trained(tiny, tmp_path / "adapter", target_modules=["q_proj", "qkv", "proj"])
    with pytest.raises(ValueError, match=r"visual.*would be lost.*vision=True"):
        cbjax.save_model(cbjax.load_model(tmp_path / "adapter"), tmp_path / "text")

    model = cbjax.load_model(tmp_path / "adapter", vision=True)
    cbjax.save_model(model, tmp_path / "peft", format="peft")
    again = peft.PeftModel.from_pretrained(tiny.load(torch.float32), tmp_path / "peft")
    check_same_logprobs(tiny, again, reference)
    cbjax.save_model(model, tmp_path / "whole")
    check_same_logprobs(tiny, type(tiny.model).from_pretrained(tmp_path / "whole"), reference)


@pytest.mark.slow
def test_updates_and_the_training_pass_reach_the_towers_adapter(tiny, tmp_path):
    trained(tiny, tmp_path / "first", idle=["lora_B"])
    second = trained(tiny, tmp_path / "second")
    for source in tmp_path / "first", tiny.folder:  # The second engine has to merge.
        with cbjax.Engine(source, vision=True, **ENGINE) as engine:
            engine.update_weights(tmp_path / "second")
            rollouts = engine.generate(WITH_IMAGE, **tiny.sampling)
        tiny.check(WITH_IMAGE, rollouts, second)
    with cbjax.Engine(tmp_path / "first", **ENGINE) as engine:
        engine.update_weights(tmp_path / "second")
        check(tiny, engine, TEXT_ONLY, second)

    policy = cbjax.load_model(tmp_path / "second", vision=True)
    batch = cbjax.pack(rollouts, length=64)
    for has_adapters, model in (True, second), (False, tiny.model):
        found = cbjax.token_logprobs(policy, batch, adapters=has_adapters)[batch.is_output]
        expected = tiny.output_logprobs(WITH_IMAGE[0], rollouts[0].token_ids, model)
        np.testing.assert_allclose(found, expected.detach(), atol=1e-3)


@pytest.mark.slow
def test_a_named_adapter_takes_images_only_with_the_bases_tower(tiny, tmp_path):
    whole = trained(tiny, tmp_path / "whole")
    on_text = trained(tiny, tmp_path / "text", idle=["visual"])
    with tiny.engine(vision=True, max_adapters=2) as engine:
        engine.add_adapter("text", tmp_path / "text")
        check(tiny, engine, WITH_IMAGE, on_text, adapter="text")
        for source in tmp_path / "whole", cbjax.load_model(tmp_path / "whole", vision=True):
            engine.add_adapter("whole", source)
            check(tiny, engine, TEXT_ONLY, whole, adapter="whole")
            with pytest.raises(ValueError, match="its adapter changes the vision tower"):
                engine.generate(WITH_IMAGE, adapter="whole")
        with pytest.raises(ValueError, match="lacks its adapter on the vision tower"):
            engine.add_adapter("whole", cbjax.load_model(tmp_path / "whole"))

    for source in tmp_path / "whole", cbjax.load_model(tmp_path / "whole", vision=True):
        with cbjax.Engine(source, vision=True, max_adapters=1, **ENGINE) as engine:
            engine.add_adapter("text", tmp_path / "text")
            with pytest.raises(ValueError, match="own adapter changes the vision tower"):
                engine.generate(WITH_IMAGE, adapter="text")


@pytest.mark.slow
def test_an_adapters_processor_and_template_replace_the_bases(tiny, tmp_path):
    reference = trained(tiny, tmp_path / "adapter")
    tuned = copy.copy(tiny)
    size = {"shortest_edge": 4 * 8**2, "longest_edge": 6 * 8**2}
    tuned.processor = type(tiny.processor).from_pretrained(tiny.folder, size=size)
    tuned.processor.save_pretrained(tmp_path / "adapter")
    tuned.tokenizer = copy.deepcopy(tiny.tokenizer)
    tuned.tokenizer.chat_template = "New: " + TEMPLATE
    (tmp_path / "adapter" / "chat_template.jinja").write_text(tuned.tokenizer.chat_template)

    cbjax.save_model(cbjax.load_model(tmp_path / "adapter", vision=True), tmp_path / "saved")
    for folder in "adapter", "saved":
        with cbjax.Engine(tmp_path / folder, vision=True, **ENGINE) as engine:
            check(tuned, engine, WITH_IMAGE, reference)
