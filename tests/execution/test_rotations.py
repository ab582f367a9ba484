"""Steps whose kernels rotate Q and K themselves, run as a card's PTX."""

from unittest import mock

import jax
import numpy as np
import pytest

import cbjax
from cbjax.execution.rotations import RecordingPhases
from cbjax.models.attention import Attention
from cbjax.models.rotary import Rotary
from tests.helpers import exactly, random_prompts
from tests.kernels.cards import posing_as
from tests.tiny import Tiny, check_simulated_generate

WIDE_HEADS = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def test_only_a_rotations_own_results_are_undone():
    phases = RecordingPhases(*Rotary((1.0, 0.1), 1.0).phases(np.arange(3)))
    q = jax.numpy.ones((3, 1, 2, 4))
    k = jax.numpy.ones((3, 1, 4))
    found_q, found_k, rotation = phases.undone(phases.rotate(q), phases.rotate(k))
    assert found_q is q and found_k is k and rotation is not None
    assert phases.undone(phases.rotate(q) * 2, phases.rotate(k))[2] is None
    half_rotated = [phases.rotate(np.tile(x, 2)) for x in (q, k)]
    assert phases.undone(*half_rotated)[2] is None


@pytest.mark.slow
@pytest.mark.simulates
@pytest.mark.parametrize(
    ("family", "card"),
    [("llama", "sm_90"), pytest.param("qwen3", "sm_80", marks=pytest.mark.oldest_jax)],
)
def test_the_kernels_rotation_gives_transformers_logprobs(tmp_path, caplog, family, card):
    tiny = Tiny(tmp_path, family, **WIDE_HEADS)
    launches = check_simulated_generate(tiny, random_prompts([9, 100, 61]), caplog, card)
    assert launches == {"new_tokens_kernel", "decode_kernel", "ragged_kernel"}


@pytest.mark.slow
@pytest.mark.simulates
def test_an_edit_after_the_rotation_is_not_skipped(tmp_path):
    tiny = Tiny(tmp_path, "llama", **WIDE_HEADS)
    for layer in tiny.model.model.layers:
        layer.self_attn.q_proj.weight.data *= -1
    project = Attention._project

    def edited(*inputs):
        q, kv, gate = project(*inputs)
        return -q, kv, gate

    with mock.patch.object(Attention, "_project", edited), posing_as("sm_90"):
        (done,) = cbjax.generate(tmp_path, random_prompts([20]), exactly([4], logprobs=0))
    expected = tiny.logprobs(done.prompt_ids + done.token_ids)[range(19, 23), done.token_ids]
    np.testing.assert_allclose(done.logprobs, expected, atol=0.1)


def test_a_new_sample_never_joins_a_decode_step(llama, engine):
    """It may read a page that the step's own decodes complete, and no kernel orders those."""
    (prompt,) = random_prompts([5], seed=11)
    engine.generate([prompt], max_new_tokens=1)
    before = engine.stats().steps
    (done,) = engine.generate([prompt], max_new_tokens=1)
    assert done.cached_tokens == 4
    assert engine.stats().steps == before | {"mixed": before["mixed"] + 1}
