"""Qwen3.5's draft layer. transformers skips it, so the reference is built from its layers."""

import copy
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx

import cbjax
from cbjax.speculation.mtp import MtpDrafter
from tests.helpers import exactly, random_prompts, runner_of
from tests.speculation.scripted import eagerly
from tests.tiny import ENGINE, QWEN_3_5, Reference, Tiny, check_same_tensors, stored_tensors

PROMPTS = random_prompts([45, 3])
DRAFTING = {"speculation": "mtp", "max_draft_tokens": 2}


class Drafting(Tiny):
    def __init__(self, folder):
        super().__init__(folder, "qwen3_5_text", **QWEN_3_5)
        base, hidden = self.model.model, self.model.config.hidden_size
        parts = {
            x: copy.deepcopy(base.norm)
            for x in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        parts["fc"] = torch.nn.Linear(2 * hidden, hidden, bias=False)
        parts["layers"] = torch.nn.ModuleList([copy.deepcopy(base.layers[1])])
        self.mtp = torch.nn.ModuleDict(parts).requires_grad_(False)
        for weight in self.mtp.parameters():
            weight.normal_(0, 0.3 if weight.ndim < 2 else 1.5 * weight.shape[-1] ** -0.5)
        tensors = {name: torch.tensor(x) for name, x in stored_tensors(folder).items()}
        tensors |= self.mtp.state_dict(prefix="mtp.")
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        # The model's own body, with the draft layer in place of its layers.
        self.body = copy.deepcopy(base)
        self.body.layers, self.body.norm = self.mtp.layers, self.mtp.norm
        self.body.config.num_hidden_layers, self.body.config.layer_types = 1, ["full_attention"]

    @torch.no_grad()
    def drafts(self, ids, count):
        """What follows `ids`, whose last token the model has not read."""
        base, mtp, ids = self.model.model, self.mtp, list(ids)
        hidden = base(torch.tensor([ids[:-1]])).last_hidden_state
        for _ in range(count):
            embedded = mtp.pre_fc_norm_embedding(base.embed_tokens(torch.tensor([ids[1:]])))
            x = mtp.fc(torch.cat([embedded, mtp.pre_fc_norm_hidden(hidden)], -1))
            last = self.body(inputs_embeds=x, use_cache=False).last_hidden_state[:, -1:]
            ids.append(int(self.model.lm_head(last).argmax()))
            hidden = torch.cat([hidden, last], 1)
        return ids[-count:]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Drafting(tmp_path_factory.mktemp("drafting"))


def test_its_drafts_are_the_references_and_change_no_sample(qwen):
    seen, propose = [], MtpDrafter.propose

    def note(drafter, samples, *others):
        seen.extend((list(x.token_ids), x.predicted) for x in samples)
        return propose(drafter, samples, *others)

    with (
        eagerly(),
        mock.patch.object(MtpDrafter, "propose", note),
        qwen.engine(**DRAFTING) as engine,
    ):
        found = engine.generate(PROMPTS, exactly([14, 14], temperature=1.0, seed=0, logprobs=0))
        assert engine.stats().drafted_tokens > 20
    qwen.check_logprobs(found)
    assert {len(predicted) for _, predicted in seen} == {1, 2}
    for ids, predicted in seen:
        assert predicted == qwen.drafts(ids, len(predicted))


def test_right_drafts_are_accepted_a_step_late_too(qwen):
    """With a head of zeros, the model and its draft layer both choose token 0."""
    model = cbjax.load_model(qwen.folder, mtp=True)
    with cbjax.Engine(model, **ENGINE, **DRAFTING, async_batching=True) as engine:
        engine.update_weights({"lm_head.weight": np.zeros(model.lm_head.weight.shape, "f4")})
        (done,) = engine.generate(PROMPTS[1], exactly([60]))
        assert done.token_ids == [0] * 60
        assert engine.stats().accepted_tokens == engine.stats().drafted_tokens > 30


@pytest.mark.slow
def test_it_drafts_from_a_checkpoint_in_16_bits(qwen, tmp_path):
    cbjax.convert(qwen.folder, tmp_path / "narrow", to="hf", dtype="bfloat16")
    with cbjax.Engine(tmp_path / "narrow", **ENGINE, **DRAFTING) as engine, eagerly():
        completions = engine.generate(PROMPTS, max_new_tokens=6, ignore_eos=True, temperature=0)
        assert engine.stats().drafted_tokens
    Reference(tmp_path / "narrow").check_greedy(completions, [6, 6])


def test_updates_and_saving_carry_it(qwen, tmp_path):
    model = cbjax.load_model(qwen.folder, mtp=True)
    model.mtp.fc.weight[...] *= 2
    cbjax.save_model(model, tmp_path / "saved")
    expected = stored_tensors(qwen.folder)
    expected["mtp.fc.weight"] = 2 * expected["mtp.fc.weight"]
    check_same_tensors(stored_tensors(tmp_path / "saved"), expected)
    own = {name: x for name, x in expected.items() if name.startswith("mtp.")}
    with qwen.engine(**DRAFTING) as engine:
        for source in tmp_path / "saved", model, own, nnx.State({"mtp": nnx.state(model.mtp)}):
            engine.update_weights(qwen.folder)
            engine.update_weights(source)
            for found, wanted in zip(
                runner_of(engine).weights.arrays, jax.tree.leaves(model), strict=True
            ):
                np.testing.assert_array_equal(found, wanted)


def test_a_model_without_one_is_refused(qwen, tmp_path):
    with pytest.raises(ValueError, match="has no draft layer; load it with mtp=True"):
        cbjax.Engine(cbjax.load_model(qwen.folder), **DRAFTING)
    with pytest.raises(ValueError, match=r"has no draft layer, which would be its tensors mtp\."):
        Tiny(tmp_path, "qwen3_5_text", **QWEN_3_5).engine(**DRAFTING)
