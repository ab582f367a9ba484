"""Requests' own arrays, and hooks, against transformers with a forward hook."""

import contextlib
import dataclasses
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import cbjax
from cbjax import SamplingParams
from cbjax.models.decoder import Decoder, DecoderLayer
from examples.custom_model import ParallelTransformer
from examples.steering import steer
from tests.helpers import exactly, random_prompts, tokens
from tests.speculation.scripted import eagerly
from tests.tiny import ENGINE

DEFAULTS = {"vector": np.zeros(48), "layer": 0}
VECTORS = np.random.default_rng(0).normal(size=(4, 48)).astype(np.float32)
ARGS = [{"vector": vector, "layer": row % 2} for row, vector in enumerate(VECTORS)]
(PROMPT,) = random_prompts([21])


@contextlib.contextmanager
def steered(reference, vector, layer):
    """Has transformers add a vector to a layer's output."""
    vector = torch.as_tensor(vector, dtype=torch.float32)
    layers = reference.model.model.layers
    with layers[int(layer)].register_forward_hook(lambda module, inputs, output: output + vector):
        yield


def check_steered(reference, completions, all_args):
    for completion, args in zip(completions, all_args, strict=True):
        with steered(reference, **args):
            reference.check_logprobs([completion])


def steering_model(folder, **options):
    model = cbjax.load_model(folder, **options)
    cbjax.add_hook(model, steer)
    return model


def with_each(all_args, length, **fields):
    (params,) = exactly([length], logprobs=0, **fields)
    return [dataclasses.replace(params, model_args=args) for args in all_args]


@pytest.fixture(scope="module")
def steering(llama):
    with cbjax.Engine(steering_model(llama.folder), model_args=DEFAULTS, **ENGINE) as engine:
        yield engine


def test_one_prompt_shares_pages_only_among_equal_values(llama, steering):
    all_args = [ARGS[0], None, ARGS[1], ARGS[0] | {"layer": 1}, dict(ARGS[0]), DEFAULTS]
    completions = steering.generate([PROMPT] * 6, with_each(all_args, 5))
    check_steered(llama, completions, [args or DEFAULTS for args in all_args])
    assert [c.cached_tokens for c in completions] == [0, 0, 0, 0, 20, 20]


@pytest.mark.parametrize("options", [{"host_cache_bytes": 2**20}, {"speculation": "ngram"}])
def test_values_follow_their_samples_through_preemption_and_drafts(llama, options):
    sizes = ENGINE | {"kv_cache_bytes": 56 * 2 * 2 * 2 * 12 * 4, "async_batching": True}
    model = steering_model(llama.folder)
    with eagerly(), cbjax.Engine(model, model_args=DEFAULTS, **sizes, **options) as engine:
        completions = engine.generate(random_prompts([5, 2, 9, 3]), with_each(ARGS, 34))
        stats = engine.stats()
    assert stats.preemptions
    assert stats.swaps or stats.drafted_tokens
    check_steered(llama, completions, ARGS)


def test_a_pickled_sample_resumes_with_its_values_and_scores_alike(llama, steering):
    vector = VECTORS[1].copy()
    params = with_each([{"vector": vector, "layer": 1}], 3)
    vector[:] = 0  # The options have a copy.
    (begun,) = steering.generate([PROMPT], params)
    assert pickle.loads(pickle.dumps(begun)).sampling == begun.sampling
    (whole,) = steering.resume(pickle.loads(pickle.dumps(begun)), max_new_tokens=8)
    check_steered(llama, [whole], [ARGS[1]])
    (score,) = steering.score([PROMPT], [whole.token_ids], model_args=ARGS[1])
    np.testing.assert_allclose(score.logprobs, whole.logprobs, atol=1e-4)


def test_a_keyword_keeps_the_names_that_it_leaves_out(llama, steering):
    (begun,) = steering.generate([PROMPT], with_each([ARGS[0]], 2), model_args={"layer": 1})
    check_steered(llama, [begun], [ARGS[0] | {"layer": 1}])
    (whole,) = steering.resume(begun, max_new_tokens=4, model_args={"vector": VECTORS[0]})
    check_steered(llama, [whole], [ARGS[0] | {"layer": 1}])


def test_names_that_nothing_reads_are_refused(llama):
    for model in llama.folder, cbjax.load_model(llama.folder):
        with pytest.raises(ValueError, match="'layer', which no layer or hook reads"):
            cbjax.Engine(model, model_args=DEFAULTS, **ENGINE)
    with pytest.raises(ValueError, match="'strength', which no layer or hook reads"):
        cbjax.Engine(steering_model(llama.folder), model_args=DEFAULTS | {"strength": 1.0})


def test_an_infinite_value_fails_its_request_alone(llama, steering):
    all_args = [{"vector": np.full(48, np.inf)}, ARGS[0]]
    broken, sound = steering.generate(random_prompts([6, 7], seed=3), with_each(all_args, 4))
    assert broken.finish_reason == "error"
    assert "model_args" in broken.error
    check_steered(llama, [sound], [ARGS[0]])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"vectors": 1}, "has 'vectors', and the engine does not; declare it"),
        ({"vector": [1, 2]}, r"shape \(2,\), and the engine's default has \(48,\)"),
        ({"layer": 0.5}, "int32, cannot hold"),
        ({"layer": 2**40}, "int32, cannot hold"),
        ({"vector": np.full(48, 1e300)}, "float32, cannot hold"),
        ({"vector": np.full(48, np.nan)}, "has NaN"),
        ({"layer": "first"}, "real numbers"),
        ({"vector": [[1], [2, 3]]}, "array of numbers"),
        (1, "must be a dict"),
        (ARGS, "not a list; .* one SamplingParams per prompt"),
    ],
)
def test_bad_values_are_refused_by_name(steering, args, message):
    with pytest.raises(ValueError, match=message):
        steering.generate([PROMPT], model_args=args)


def test_a_hook_that_cannot_run_is_refused_and_none_is_saved(llama, tmp_path):
    model = steering_model(llama.folder)
    with pytest.raises(ValueError, match=r"hook steer .* reads 'layer', .* config=EngineConfig"):
        cbjax.Engine(model, **ENGINE)
    with pytest.raises(KeyError, match="reads 'layer'"):
        cbjax.token_logprobs(model, PROMPT)
    with pytest.raises(ValueError, match=r"must start with \(2,\)"):
        cbjax.token_logprobs(model, [PROMPT] * 2, model_args=ARGS[0])
    with pytest.raises(ValueError, match="has hooks"):
        cbjax.save_model(model, tmp_path / "saved")
    cbjax.add_hook(model, lambda hidden, context: hidden[:, :2])
    with pytest.raises(ValueError, match="a hook must return an array of shape"):
        cbjax.Engine(model, model_args=DEFAULTS, **ENGINE)


def test_an_update_needs_the_same_hooks(llama, steering):
    steering.update_weights(steering_model(llama.folder))
    with pytest.raises(ValueError, match=r"hooks are \[\], and the engine's are \['steer'\]"):
        steering.update_weights(cbjax.load_model(llama.folder))


def test_the_training_pass_has_each_rows_values_and_their_gradients(llama):
    model = steering_model(llama.folder)
    ids = np.array(random_prompts([12, 12]))
    layers = np.array([0, 1])

    def total(vectors):
        args = {"vector": vectors, "layer": layers}
        return cbjax.token_logprobs(model, ids, model_args=args).sum()

    gradients = jax.jit(jax.grad(total))(VECTORS[:2])
    args = {"vector": VECTORS[:2], "layer": layers}
    logits = jax.jit(cbjax.dense_logits)(model, ids, model_args=args)
    for row in 0, 1:
        vector = torch.tensor(VECTORS[row], requires_grad=True)
        with steered(llama, vector, layers[row]):
            expected = llama.model(torch.tensor(ids[row, None])).logits[0]
        loss = expected.log_softmax(1)[range(11), ids[row, 1:]].sum()
        np.testing.assert_allclose(logits[row], expected.detach(), atol=1e-3)
        np.testing.assert_allclose(gradients[row], torch.autograd.grad(loss, vector)[0], atol=1e-3)

    (hooked,) = cbjax.dense_hidden(model, ids[0], layers=[0], model_args=ARGS[0])
    (plain,) = cbjax.dense_hidden(cbjax.load_model(llama.folder), ids[0], layers=[0])
    np.testing.assert_allclose(hooked, plain + VECTORS[0], atol=1e-5)


class Shift(nnx.Module):
    """A hook with a weight."""

    def __init__(self, vector):
        self.vector = nnx.Param(jnp.asarray(vector))

    def __call__(self, hidden, context):
        return hidden + jnp.where(context.layer == 0, self.vector[...], 0)


def test_a_hooks_weights_are_trained_and_updated_with_the_models(llama):
    model = cbjax.load_model(llama.folder)
    hook = Shift(np.zeros(48, np.float32))
    cbjax.add_hook(model, hook)
    with cbjax.Engine(model, **ENGINE) as engine:
        hook.vector[...] = jnp.asarray(VECTORS[0])
        engine.update_weights(model)
        check_steered(llama, engine.generate([PROMPT], exactly([3], logprobs=0)), [ARGS[0]])


def test_an_edited_layer_gets_its_real_number(llama):
    call = DecoderLayer.__call__

    def edited(layer, x, inputs, attend, mix):
        x, kv = call(layer, x, inputs, attend, mix)
        return steer(x, inputs.context), kv

    config = cbjax.EngineConfig(model_args=DEFAULTS, **ENGINE)
    with mock.patch.object(DecoderLayer, "__call__", edited):
        done = cbjax.generate(llama.folder, [PROMPT] * 2, with_each(ARGS[:2], 3), config=config)
    check_steered(llama, done, ARGS[:2])


@pytest.mark.parametrize("takes_run_layer", [True, False])
def test_an_edit_to_the_decoders_call_reaches_engines_and_training(llama, takes_run_layer):
    call = Decoder.__call__

    def whole(model, token_ids, positions, attend, recur, mix, *, context, run_layer):
        ops = attend, recur, mix
        return call(model, token_ids, positions, *ops, context=context, run_layer=run_layer) + 1

    def wrapped(model, *inputs, **keywords):
        return call(model, *inputs, **keywords) + 1

    model = cbjax.load_model(llama.folder)
    with mock.patch.object(Decoder, "__call__", whole if takes_run_layer else wrapped):
        with cbjax.Engine(model, **ENGINE) as engine:
            (done,) = engine.generate([PROMPT], exactly([3], logprobs=0))
        trained = cbjax.token_logprobs(model, PROMPT + done.token_ids)
    check_steered(llama, [done], [{"vector": np.ones(48), "layer": 1}])
    np.testing.assert_allclose(trained[-3:], done.logprobs, atol=1e-4)


class Biased(ParallelTransformer):
    def __call__(self, token_ids, positions, attend, context):
        return super().__call__(token_ids + context.args["shift"], context.positions, attend)


def test_a_module_of_your_own_gets_the_context():
    with cbjax.Engine(Biased(100, nnx.Rngs(0)), model_args={"shift": 0}, **ENGINE) as engine:
        sampling = [SamplingParams(model_args={"shift": shift}) for shift in (0, 2)]
        done = engine.generate([[5, 6], [3, 4]], sampling, max_new_tokens=1, logprobs=0)
    assert tokens(done[:1]) == tokens(done[1:])
    assert done[0].logprobs == pytest.approx(done[1].logprobs, abs=1e-5)
