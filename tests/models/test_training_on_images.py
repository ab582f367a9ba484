"""Rollouts with images in the training pass, against transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from tests.pictures import TinyVision, chat, picture
from tests.tiny import ENGINE, stored_tensors

pytestmark = pytest.mark.slow

CHATS = [
    chat("Compare ", picture(0), " with ", picture(1, 30, 70)),
    chat("Compare ", picture(2), " with ", picture(1, 30, 70)),
    [{"role": "user", "content": "No picture."}],
]


@pytest.mark.parametrize(("family", "shares"), [("qwen3_vl", True), ("qwen3_5", False)])
def test_logprobs_gradients_and_a_saved_tower_are_transformers(tmp_path, family, shares):
    tiny = TinyVision(tmp_path / "model", family)
    model = cbjax.load_model(tiny.folder, vision=True)
    with cbjax.Engine(model, **ENGINE) as engine:
        completions = engine.generate(CHATS, n=2, **tiny.sampling)
    batch = cbjax.pack(completions, length=200, rows=2, share_prompts=shares)
    graph, weights = nnx.split(model)

    def total(weights, batch):
        logprobs = cbjax.token_logprobs(nnx.merge(graph, weights), batch)
        logprobs = jnp.where(batch.is_output, logprobs, 0)
        return logprobs.sum(), logprobs

    gradients, logprobs = jax.jit(jax.grad(total, has_aux=True))(weights, batch)
    for number, done in enumerate(completions):
        expected = tiny.output_logprobs(CHATS[done.prompt_index], done.token_ids)
        expected.sum().backward()
        found = logprobs[batch.is_output & (batch.index == number)]
        np.testing.assert_allclose(found, expected.detach(), atol=1e-3)

    # Saved as if they were weights, the gradients get transformers' names and shapes.
    nnx.update(model, gradients)
    cbjax.save_model(model, tmp_path / "gradients")
    saved = stored_tensors(tmp_path / "gradients")
    assert saved.keys() == stored_tensors(tiny.folder).keys()
    assert (tmp_path / "gradients" / "preprocessor_config.json").exists()
    for name, weight in tiny.model.named_parameters():
        assert weight.grad.abs().max() > 1e-3, name
        np.testing.assert_allclose(saved[name], weight.grad, atol=1e-3, rtol=1e-3, err_msg=name)

    with pytest.raises(ValueError, match="load the model with vision=True"):
        cbjax.token_logprobs(cbjax.load_model(tiny.folder), batch)
    cut = dataclasses.replace(completions[0], prompt_ids=completions[0].prompt_ids[2:])
    with pytest.raises(ValueError, match="image 0 does not fit"):
        cbjax.pack([cut], length=200)


def test_adapters_leave_the_tower_alone(tmp_path):
    model = cbjax.load_model(TinyVision(tmp_path, "qwen3_vl").folder, vision=True)
    cbjax.add_lora(model, "all-linear", rank=2, alpha=2)
    assert nnx.state(model, nnx.LoRAParam)
    assert not nnx.state(model.visual, nnx.LoRAParam)
