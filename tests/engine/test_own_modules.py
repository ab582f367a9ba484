"""A user's NNX module, through the protocol that docs/rollouts.md gives."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.models.attributes import first_difference, static_attributes
from examples.custom_model import ParallelTransformer
from tests.helpers import exactly, random_prompts
from tests.tiny import ENGINE, VOCAB

PROMPTS, LENGTHS = random_prompts([3, 1, 30, 12]), [36, 36, 6, 9]


@nnx.jit
def plain_logprobs(model, ids):
    """With JAX's attention, and nothing of cbjax's."""

    def attend(layer, q, k, v):
        window = model.spec.layers[layer].window
        reach = window and (window - 1, 0)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=reach)

    return jax.nn.log_softmax(model.logits(model(ids, jnp.arange(len(ids)), attend)))


def check(completions, model, tolerance=1e-3):
    for c in completions:
        ids = c.prompt_ids + c.token_ids
        logprobs = np.asarray(plain_logprobs(model, np.pad(ids, (0, 40 - len(ids)))))
        expected = logprobs[np.arange(len(ids) - 1), ids[1:]][-len(c.token_ids) :]
        np.testing.assert_allclose(c.logprobs, expected, atol=tolerance)


def test_it_runs_in_chunks_under_preemption_and_takes_new_weights():
    model, trained = (ParallelTransformer(VOCAB, nnx.Rngs(seed)) for seed in range(2))
    with cbjax.Engine(model, **ENGINE, max_batch_tokens=7, kv_cache_bytes=16 * 1024) as engine:
        check(engine.generate(PROMPTS, exactly(LENGTHS), logprobs=0), model)
        assert engine.stats().preemptions
        engine.update_weights(nnx.state(trained, nnx.Param))
        check(engine.generate(PROMPTS, exactly(LENGTHS), logprobs=0), trained)
        with pytest.raises(ValueError, match=r"head\.bias has shape \(3,\)"):
            engine.update_weights({"head": {"bias": np.zeros(3)}})
    ids = np.array(random_prompts([40, 40]))
    dense = jax.nn.log_softmax(nnx.jit(cbjax.dense_logits)(model, ids))
    np.testing.assert_allclose(dense[1], plain_logprobs(model, ids[1]), atol=1e-4)


def test_it_is_cast_around_its_random_state_and_stops_at_its_eos():
    model = ParallelTransformer(VOCAB, nnx.Rngs(0))
    model.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    model.spec = cbjax.ModelSpec(**vars(model.spec) | {"eos_token_ids": range(VOCAB)})
    with cbjax.Engine(model, **ENGINE | {"dtype": "bfloat16"}) as engine:
        engine.update_weights(model)
        completions = engine.generate(PROMPTS[:1], logprobs=0)
    assert [(c.finish_reason, len(c.token_ids)) for c in completions] == [("stop", 1)]
    check(completions, model, tolerance=0.1)


def test_attributes_are_compared_by_value_as_they_were_when_the_engine_was_built():
    def build(scale):
        model = ParallelTransformer(VOCAB, nnx.Rngs(0))
        model.scaled, model.options = lambda x: x * scale, types.SimpleNamespace(windows=[4, 8])
        return model

    with cbjax.Engine(model := build(2), **ENGINE) as engine:
        engine.update_weights(build(2))
        with pytest.raises(ValueError, match=r"scaled\.scale is 3, where the engine's model has 2"):
            engine.update_weights(build(3))
        model.options.windows[1] = 9
        with pytest.raises(ValueError, match=r"options\.windows\.1 is 9"):
            engine.update_weights(model)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, x):
        return x * self.factor


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Scaler(n).apply,
        lambda n: jax.jit(lambda x: x * n),
        lambda n: functools.partial(jnp.multiply, np.full(3, n)),
        lambda n: [lambda x: x, lambda x: -x][n],
        lambda n: [jax.nn.relu, jax.nn.silu][n],
    ],
    ids=["method", "jit", "table", "one line", "jax"],
)
def test_functions_are_told_apart_by_all_that_they_hold(make):
    def attributes(n):
        module = nnx.Module()
        module.function, module.own = make(n), lambda: module
        return static_attributes(jax.tree.map(lambda x: x, module) if n else module)

    assert first_difference(attributes(1), attributes(1)) is None
    assert first_difference(attributes(0), attributes(1)).startswith("function")


Q, K = jnp.zeros((8, 4, 16)), jnp.zeros((8, 2, 16))


def attend_to_all(attend, q=Q):
    return attend(0, q, K, K) + attend(1, q, K, K)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda attend: attend(0, Q, K, K), "once for each of the 2 layers.*was not for 1"),
        (lambda attend: attend(1, Q, K, K), "in order, and was called for 1"),
        (lambda attend: attend(0, Q, Q, Q), r"layer 0 must attend with q of \(8, 4, 16\)"),
        (attend_to_all, r"must return an array of shape \(8, 64\), not \(8, 4, 16\)"),
        (
            lambda attend: jax.checkpoint(lambda q: attend_to_all(attend, q))(Q).reshape(8, 64),
            "must not call attend inside jit, remat or scan",
        ),
    ],
)
def test_one_that_breaks_the_protocol_is_refused_at_once(forward, message):
    class Broken(ParallelTransformer):
        def __call__(self, token_ids, positions, attend):
            return forward(attend)

    with pytest.raises(ValueError, match=f"Broken .*{message}"):
        cbjax.Engine(nnx.eval_shape(lambda: Broken(VOCAB, nnx.Rngs(0))))


def test_a_module_needs_a_sound_spec_and_real_weights():
    with pytest.raises(TypeError, match=r"blocks\.0\S+ must be a JAX or NumPy array, not Shape"):
        cbjax.Engine(nnx.eval_shape(lambda: ParallelTransformer(VOCAB, nnx.Rngs(0))))
    with pytest.raises(TypeError, match=r"Linear needs a cbjax\.ModelSpec as `spec`"):
        cbjax.Engine(nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0))))
    with pytest.raises(ValueError, match=r"each of layers must be a cbjax\.AttentionSpec"):
        cbjax.ModelSpec(vocab_size=9, hidden_size=8, max_positions=8, layers=2)
