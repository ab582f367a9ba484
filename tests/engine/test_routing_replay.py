"""The experts that a rollout reports, and a training pass that takes them."""

from unittest import mock

import jax
import numpy as np
import pytest
import torch

import cbjax
from tests.helpers import completions_of, drain, exactly, random_prompts
from tests.tiny import EXPERTS, Tiny

SETTINGS = EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 16}
ROUTED = {"return_routed_experts": True, "temperature": 1.0, "seed": 0}
PROMPTS = random_prompts([21, 18, 3])
PROMPTS[1][:13] = PROMPTS[0][:13]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", **SETTINGS)


def routes_of(reference, completion):
    ids = torch.tensor([completion.prompt_ids + completion.token_ids])[:, :-1]
    with torch.no_grad():
        logits = reference.model(ids, output_router_logits=True).router_logits
    return torch.stack(logits, dim=1).topk(2).indices.numpy()


def check(reference, completions):
    for completion in completions:
        np.testing.assert_array_equal(completion.routed_experts, routes_of(reference, completion))


@pytest.mark.parametrize("swap", [0, 2**20])
def test_they_are_transformers_through_prefix_hits_and_preemption(moe, swap):
    sizes = {"kv_cache_bytes": 64 * 3 * 2 * 2 * 16 * 4, "host_cache_bytes": swap}
    with (
        moe.engine(async_batching=True, **sizes) as engine,
        mock.patch("cbjax.scheduling.swap.SwapPlan.pays", return_value=True),
    ):
        assert engine.generate(PROMPTS[0], max_new_tokens=1)[0].routed_experts is None
        for _ in range(2):
            check(moe, engine.generate(PROMPTS, exactly([25, 30, 9]), n=2, **ROUTED))
        stats = engine.stats()
    assert stats.preemptions and stats.cached_prompt_tokens
    assert bool(stats.swaps) == bool(swap)


def test_a_token_keeps_the_experts_of_the_weights_that_it_was_sampled_with(moe, tmp_path):
    newer = Tiny(tmp_path, "qwen3_moe", seed=1, **SETTINGS)
    with moe.engine() as engine:
        (part,) = engine.generate(PROMPTS[0], exactly([6]), **ROUTED)
        engine.update_weights(newer.folder)
        (whole,) = engine.resume(part, exactly([12]))
        check(newer, engine.generate(PROMPTS[0], exactly([2]), **ROUTED))
        assert engine.stats().cached_prompt_tokens == 20
    np.testing.assert_array_equal(whole.routed_experts[:26], routes_of(moe, whole)[:26])
    np.testing.assert_array_equal(whole.routed_experts[26:], routes_of(newer, whole)[26:])


def test_the_training_pass_sends_tokens_where_it_is_told(moe):
    ids, random = np.array(PROMPTS[0]), np.random.default_rng(0)
    forced = np.argsort(random.random((20, 2, 6)))[..., :2]
    forced[15:] = -1
    layers, top_k = iter(torch.tensor(forced).unbind(1)), torch.topk

    def forcing(scores, k, **options):
        own = next(layers)
        experts = torch.where(own < 0, top_k(scores, k, **options).indices, own)
        return scores.gather(1, experts), experts

    with mock.patch.object(torch, "topk", forcing):
        expected = moe.logprobs(ids[:-1])[range(20), ids[1:]]
    assert np.abs(expected - moe.logprobs(ids[:-1])[range(20), ids[1:]]).max() > 0.05
    model = cbjax.load_model(moe.folder)
    found = jax.jit(cbjax.token_logprobs)(model, ids, routed_experts=forced)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    with pytest.raises(ValueError, match=r"must be integers of shape \(20, 2, 2\)"):
        cbjax.token_logprobs(model, ids, routed_experts=forced[:9])
    with pytest.raises(ValueError, match="has 6, of 6 experts"):
        cbjax.token_logprobs(model, ids, routed_experts=forced + 1)


def test_a_dense_model_refuses_to_report_them(engine):
    with pytest.raises(ValueError, match="the model has no experts"):
        engine.generate([5], return_routed_experts=True)


def test_an_update_within_the_prompt_leaves_no_older_experts(moe, tmp_path):
    newer = Tiny(tmp_path, "qwen3_moe", seed=1, **SETTINGS)
    with moe.engine() as engine:
        engine.add_request(random_prompts([50])[0], max_new_tokens=2, n=2, **ROUTED)
        engine.step()
        engine.update_weights(newer.folder)
        completions = completions_of(drain(engine))
    for done in completions:
        assert done.weight_versions == [1]
        np.testing.assert_array_equal(done.routed_experts, routes_of(newer, done))
