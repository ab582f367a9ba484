"""`pack`, and `token_logprobs` on its batch, against transformers on one completion at a time."""

import dataclasses
import functools
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import cbjax
from examples.custom_model import ParallelTransformer
from tests.engine.test_model_args import ARGS, DEFAULTS, steering_model, with_each
from tests.helpers import compilations, completion, exactly, random_prompts
from tests.models.test_models import FAMILIES
from tests.models.test_training import check_gradients, chosen, jitted
from tests.tiny import ENGINE, EXPERTS, VOCAB, Tiny

PROMPTS = random_prompts([23, 1, 9])
# Windows, sinks and experts, reused KV, learned positions, and recurrent layers.
CASES = "llama", "deepseek_v3", "gpt_oss", "gemma4_text", "gpt2", "qwen3_5_moe_text"


@pytest.fixture(autouse=True)
def small_pieces():
    with (
        mock.patch("cbjax_kernels.attention.blockwise.SMALLEST_BLOCK", 8),
        mock.patch("cbjax.models.dense_pass.LOGITS_AT_ONCE", 2 * 16 * VOCAB),
    ):
        yield


# The first prompt's samples do not fit one row of 64, and come between the others'.
OUTPUTS = random_prompts([17, 5, 1, 20, 0, 12, 14, 3], seed=1)
ROLLOUTS = [completion(PROMPTS[i % 3], output) for i, output in enumerate(OUTPUTS)]


def outputs_of(batch, values, number):
    return np.asarray(values)[batch.is_output & (batch.index == number)]


def check_sampled(batch, logprobs):
    found = np.where(batch.is_output, logprobs, 0)
    np.testing.assert_allclose(found, batch.logprobs, atol=1e-3)


@pytest.mark.parametrize(("share_prompts", "tokens"), [(False, 161), (True, 128)])
def test_every_output_token_is_there_once_with_what_belongs_to_it(share_prompts, tokens):
    rollouts = [dataclasses.replace(x, logprobs=[-i for i in x.token_ids]) for x in ROLLOUTS]
    rollouts[0] = dataclasses.replace(rollouts[0], weight_versions=[7, 4], version_starts=[0, 10])
    batch = cbjax.pack(iter(rollouts), length=64, rows=5, share_prompts=share_prompts)
    assert {x.shape for x in jax.tree.leaves(batch)} == {(5, 64)}
    assert np.count_nonzero(batch.token_ids) == tokens
    for number, rollout in enumerate(rollouts):
        assert outputs_of(batch, batch.token_ids, number).tolist() == rollout.token_ids
    np.testing.assert_array_equal(batch.logprobs, -batch.token_ids * batch.is_output)
    assert outputs_of(batch, batch.versions, 0).tolist() == [7] * 10 + [4] * 7
    assert not batch.index[~batch.is_output].any()


def test_rows_are_filled_to_the_last_token_and_no_output_gives_padding():
    group = [completion([5] * 6, [6 + i] * 2) for i in range(3)]
    assert cbjax.pack(group, length=12, share_prompts=True).token_ids.shape == (1, 12)
    assert cbjax.pack(group, length=8).token_ids.shape == (3, 8)
    empty = cbjax.pack([completion([5] * 9, [])], length=8, rows=2)
    assert empty.logprobs is None
    np.testing.assert_array_equal(empty.is_output, np.zeros((2, 8), bool))


def test_a_pickle_from_before_completions_had_their_options_is_packed():
    old = completion([5, 6], [7])
    for name in "sampling", "routed_experts":
        del vars(old)[name]
    batch = cbjax.pack([pickle.loads(pickle.dumps(old))], length=4)
    assert batch.token_ids.tolist() == [[5, 6, 7, 0]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"token_ids": [3] * 8}, r"completion 1 \(prompt 4, sample 2\).* 10 tokens .*length=9"),
        ({"finish_reason": "error", "error": "NaN logits"}, "completion 1 .* error.*NaN logits"),
        ({"prompt_ids": []}, "its prompt is empty"),
        ({"logprobs": [-1.0]}, "logprobs: completion 0 has none, and completion 1 has them"),
        ({"logprobs": [-1.0] * 2}, "its logprobs has 2 entries, where 1 are due"),
        ({"routed_experts": np.zeros((2, 1, 2))}, "agree in their routed_experts"),
        ({"routed_experts": np.zeros((3, 1, 2))}, "its routed_experts has 3 entries, where 2"),
        ({"sampling": cbjax.SamplingParams(model_args={"a": 1})}, "agree in their model_args"),
        ({"version_starts": [1]}, "must begin with 0"),
    ],
)
def test_a_completion_that_cannot_be_packed_is_refused_by_name(fields, message):
    good = completion([5, 6], [7])
    bad = dataclasses.replace(good, prompt_index=4, sample_index=2, **fields)
    with pytest.raises(ValueError, match=message):
        cbjax.pack([good, bad], length=9)


def test_bad_arguments_are_refused(llama):
    model = cbjax.load_model(llama.folder)
    batch = cbjax.pack(ROLLOUTS, length=64)
    with pytest.raises(ValueError, match="at least one completion"):
        cbjax.pack([], length=8)
    with pytest.raises(TypeError, match=r"completions\[0\] must be a Completion"):
        cbjax.pack([ROLLOUTS], length=8)
    with pytest.raises(ValueError, match="rows must be"):
        cbjax.pack(ROLLOUTS, length=64, rows=0)
    with pytest.raises(ValueError, match="segment_ids cannot be given with a RolloutBatch"):
        cbjax.token_logprobs(model, batch, segment_ids=batch.index)
    with pytest.raises(ValueError, match=r"must be \[rows, length\]"):
        cbjax.token_logprobs(model, jax.tree.map(lambda x: x[0], batch))
    with pytest.raises(ValueError, match=r"candidates must be integers of shape \(3, 64, k\)"):
        cbjax.token_logprobs(model, batch, candidates=np.zeros((3, 63, 2), int))
    with pytest.raises(ValueError, match="257 tokens exceed the model's 256"):
        cbjax.token_logprobs(model, cbjax.pack([completion([5], [6] * 256)], length=300))


@pytest.mark.parametrize(
    "name", [x if x == "llama" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_shared_prompts_have_transformers_logprobs_and_gradients(name, tmp_path):
    tiny = Tiny(tmp_path, name, **FAMILIES[name])
    model = cbjax.load_model(tmp_path)
    batch = cbjax.pack(ROLLOUTS, length=64, rows=3, share_prompts=True)
    if model.config.recurrences:
        with pytest.raises(ValueError, match="recurrent layers cannot share prompts"):
            jitted(cbjax.token_logprobs)(model, batch)
        batch = cbjax.pack(ROLLOUTS, length=64, rows=3)
    advantages = np.random.default_rng(0).normal(size=len(ROLLOUTS)).astype(np.float32)
    candidates = np.broadcast_to([4, 200, 4, -1], (3, 64, 4))

    def loss(model, batch):
        results = cbjax.token_logprobs(model, batch, candidates=candidates, return_entropy=True)
        logprobs, entropies, others = results
        gains = jnp.asarray(advantages)[batch.index] * logprobs + others[..., :3].mean(axis=2)
        return jnp.sum(gains + entropies, where=batch.is_output), (logprobs, others)

    gradient, (logprobs, others) = jitted(jax.grad(loss, has_aux=True))(model, batch)
    assert not logprobs[batch.positions == 0].any()
    assert np.isnan(others[batch.is_output][:, 3]).all()
    tiny.model.get_input_embeddings().padding_idx = None  # It would drop that row's gradient.
    for number, rollout in enumerate(ROLLOUTS):
        ids = torch.tensor(rollout.prompt_ids + rollout.token_ids)
        table = tiny.model(ids[None]).logits[0, len(rollout.prompt_ids) - 1 : -1].log_softmax(1)
        expected = table[range(len(table)), rollout.token_ids], table[:, [4, 200, 4]]
        for ours, theirs in zip((logprobs, others[..., :3]), expected, strict=True):
            np.testing.assert_allclose(outputs_of(batch, ours, number), theirs.detach(), atol=1e-3)
        entropies = -(table.exp() * table).sum(1)
        (advantages[number] * expected[0] + expected[1].mean(1) + entropies).sum().backward()
    check_gradients(tiny, model, gradient)


def test_candidates_lie_in_line_with_the_logprobs_of_plain_ids(llama):
    ids = np.array(PROMPTS[0])
    candidates = np.random.default_rng(0).integers(256, size=(22, 3), dtype=np.uint8)
    score = jitted(cbjax.token_logprobs, temperature=0.5)
    logprobs, found = score(cbjax.load_model(llama.folder), ids, candidates=candidates)
    logits = llama.logits(ids[:-1]) / 0.5
    np.testing.assert_allclose(logprobs, chosen(logits, ids[1:]), atol=1e-3)
    np.testing.assert_allclose(found, chosen(logits[:, None], candidates), atol=1e-3)


@pytest.mark.slow
def test_a_users_own_module_shares_prompts():
    model = ParallelTransformer(VOCAB, nnx.Rngs(0))
    batch = cbjax.pack(ROLLOUTS, length=64, share_prompts=True)
    logprobs = jitted(cbjax.token_logprobs)(model, batch)
    ids = np.array(PROMPTS[0] + OUTPUTS[6])
    expected = chosen(jitted(cbjax.dense_logits)(model, ids[:-1]), ids[1:])
    np.testing.assert_allclose(outputs_of(batch, logprobs, 6), expected[22:], atol=1e-3)


@pytest.mark.slow
def test_model_args_are_carried_in_slices_and_only_equal_ones_share_a_prompt(llama):
    model = steering_model(llama.folder)
    sampling = with_each([ARGS[0], None, ARGS[1], ARGS[0]], 5, n=2, temperature=1.0, seed=0)
    with cbjax.Engine(model, model_args=DEFAULTS, **ENGINE) as engine:
        rollouts = engine.generate([PROMPTS[2]] * 4, sampling)
    batch = cbjax.pack(rollouts, length=48, rows=3, share_prompts=True)
    assert np.count_nonzero(batch.positions == 1) == 3
    score = jitted(cbjax.token_logprobs)
    for row in range(3):
        part = jax.tree.map(lambda x, row=row: x[row : row + 1], batch)
        check_sampled(part, score(model, part))


def test_the_shape_of_model_args_follows_from_the_length_alone():
    def rollout(value):
        return completion([5], [6], sampling=cbjax.SamplingParams(model_args={"a": [value] * 3}))

    few, many = (cbjax.pack(map(rollout, range(count)), length=512) for count in (1, 70))
    assert few.model_args["a"].shape == (1, 32, 3)
    assert many.model_args["a"].shape == (3, 32, 3)
    by_token = np.take_along_axis(many.model_args["a"][..., 0], many.segments, axis=1)
    np.testing.assert_array_equal(by_token[many.is_output], many.index[many.is_output])


@pytest.mark.slow
def test_routed_experts_are_replayed_and_only_equal_ones_share_a_prompt(tmp_path):
    moe = Tiny(tmp_path, "qwen3_moe", **EXPERTS, head_dim=16)
    model = cbjax.load_model(tmp_path)
    options = {"n": 3, "temperature": 1.0, "seed": 0, "return_routed_experts": True}
    with moe.engine() as engine:
        rollouts = engine.generate(PROMPTS[2], exactly([6], logprobs=0), **options)
    score = jitted(cbjax.token_logprobs)
    batch = cbjax.pack(rollouts, length=64, share_prompts=True)
    check_sampled(batch, score(model, batch))

    experts = (rollouts[1].routed_experts + 1) % 6
    rollouts[1] = dataclasses.replace(rollouts[1], routed_experts=experts)
    batch = cbjax.pack(rollouts, length=64, share_prompts=True)
    assert np.count_nonzero(batch.positions == 1) == 2
    found = outputs_of(batch, score(model, batch), 1)
    ids = np.array(PROMPTS[2] + rollouts[1].token_ids)
    np.testing.assert_allclose(found, score(model, ids, routed_experts=experts)[8:], atol=1e-3)
    assert np.abs(found - rollouts[1].logprobs).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_a_trainers_step_compiles_once(llama, quantization):
    optax = pytest.importorskip("optax", reason="needs cbjax[examples]")
    model = cbjax.load_model(llama.folder, quantization=quantization)
    cbjax.add_lora(model, "q_proj", rank=2, alpha=2)
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.LoRAParam)
    differentiated = functools.partial(nnx.grad, argnums=nnx.DiffState(0, nnx.LoRAParam))

    @nnx.jit
    def step(model, optimizer, batch):
        gradient = differentiated(lambda x: cbjax.token_logprobs(x, batch).sum())(model)
        optimizer.update(model, gradient)

    options = {"length": 64, "rows": 3, "share_prompts": True}
    step(model, optimizer, cbjax.pack(ROLLOUTS, **options))
    with compilations() as later:
        step(model, optimizer, cbjax.pack(ROLLOUTS[:2], **options))
    assert not later
