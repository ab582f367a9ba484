"""A fork of cbjax's code: its edits take effect, and so does the state that its layers write."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.models.layers import MLP
from tests.tiny import ENGINE

pytestmark = [pytest.mark.newest_jax, pytest.mark.filterwarnings("ignore:Using .Module.sow")]

IDS = np.arange(3, 15)


def scores(engine):
    return engine.generate([IDS], max_new_tokens=0)[0].prompt_logprobs[1:]


def dense_scores(model):
    logprobs = jax.nn.log_softmax(nnx.jit(cbjax.dense_logits)(model, IDS))
    return logprobs[np.arange(len(IDS) - 1), IDS[1:]]


@pytest.fixture
def with_dropout(llama):
    """A loaded model whose MLPs drop their outputs, and sow them."""
    init, call = MLP.__init__, MLP.__call__
    cbjax.load_model(llama.folder)  # Whatever this leaves behind must not hide the edit.

    def new_init(self, config, inner, dtype, rngs):
        init(self, config, inner, dtype, rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def new_call(self, x):
        y = self.dropout(call(self, x))
        self.sow(nnx.Intermediate, "kept", y != 0, reduce_fn=lambda _, new: new)
        return y

    with mock.patch.multiple(MLP, __init__=new_init, __call__=new_call):
        yield cbjax.load_model(llama.folder)


def test_an_edit_in_a_running_process_reaches_the_next_engine(llama):
    without_mlps = llama.load("float32")
    for layer in without_mlps.model.layers:
        layer.mlp.down_proj.weight.data.zero_()
    with llama.engine() as engine:
        llama.check_logprobs(engine.generate([IDS], max_new_tokens=0))
    with (
        mock.patch.object(MLP, "__call__", lambda self, x: jnp.zeros_like(x)),
        mock.patch.object(llama, "model", without_mlps),
        llama.engine() as engine,
    ):
        llama.check_logprobs(engine.generate([IDS], max_new_tokens=0))


def test_a_loaded_models_config_is_the_one_that_counts(llama):
    model = cbjax.load_model(llama.folder)
    model.layers.pop()
    model.config = dataclasses.replace(
        model.config, layers=model.config.layers[:1], max_positions=20
    )
    with cbjax.Engine(model, **ENGINE) as engine:
        np.testing.assert_allclose(scores(engine), dense_scores(model), atol=1e-4)
        assert engine.config.max_model_len == 20


def gradient(function, model, ids):
    return nnx.grad(lambda model: function(model, ids).sum())(model)


@pytest.mark.parametrize("way", ["eager", "jit", "grad", "explicit mesh"])
@pytest.mark.parametrize("function", [cbjax.dense_logits, cbjax.token_logprobs])
def test_state_that_a_layer_writes_comes_out_of_the_training_pass(with_dropout, function, way):
    model, masks = with_dropout, []
    run = {"eager": function, "grad": nnx.jit(functools.partial(gradient, function))}.get(way)
    run = run or nnx.jit(function)
    if way == "explicit mesh":
        mesh = jax.make_mesh((1,), ("model",))
        nnx.update(model, jax.device_put(nnx.state(model), jax.NamedSharding(mesh, jax.P())))
    for _ in range(2):
        run(model, IDS)
        masks += [np.asarray(layer.mlp.kept[...]) for layer in model.layers]
    assert len({mask.tobytes() for mask in masks}) == 4
    assert 0.4 < np.mean(masks) < 0.6


def test_an_engine_samples_without_dropout_and_takes_its_trainers_weights(
    llama, trained, with_dropout
):
    with cbjax.Engine(with_dropout, **ENGINE) as engine:
        llama.check_logprobs(engine.generate([IDS], max_new_tokens=0))
        engine.update_weights(trained.folder)
        trained.check_logprobs(engine.generate([IDS], max_new_tokens=0))
        noisy = dense_scores(with_dropout)  # It sows too, which gives the module more variables.
        engine.update_weights(with_dropout)
        llama.check_logprobs(engine.generate([IDS], max_new_tokens=0))
        assert np.abs(noisy - np.array(scores(engine))).max() > 0.1
        with_dropout.eval()
        engine.update_weights(with_dropout)
        with_dropout.layers[0].mlp.dropout.rate = 0.9
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.dropout\.rate is 0\.9"):
            engine.update_weights(with_dropout)
