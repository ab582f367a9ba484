"""An engine runs each hook as it was at the engine's start, and as the training pass does."""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from tests.engine.test_model_args import ARGS, PROMPT, VECTORS, Shift, check_steered
from tests.helpers import exactly
from tests.tiny import ENGINE

VECTOR = VECTORS[0]
GLOBAL_SHIFT = Shift(VECTOR)


def hooked(llama, hook):
    model = cbjax.load_model(llama.folder)
    cbjax.add_hook(model, hook)
    return model


def add(hidden, context, vector):
    return hidden + jnp.where(context.layer == 0, vector, 0)


def add_global(hidden, context):
    return add(hidden, context, VECTOR)


@dataclasses.dataclass
class Add:
    vector: np.ndarray

    def __call__(self, hidden, context):
        return add(hidden, context, self.vector)


def test_later_changes_to_what_a_hook_reads_reach_no_bucket(llama, monkeypatch):
    edited = np.zeros(48, np.float32)
    in_jit = np.zeros(48, np.float32)
    scale = np.ones((), np.float32)
    donated = jnp.zeros(48)

    def hook(hidden, context):
        hidden = jax.lax.cond(context.layer == 0, jax.jit(lambda x: x + in_jit), jnp.copy, hidden)
        return (add_global(hidden, context) + edited + donated) * scale

    with cbjax.Engine(hooked(llama, hook), **ENGINE) as engine:
        monkeypatch.setattr(sys.modules[__name__], "VECTOR", VECTORS[1])
        edited[:] = VECTORS[2]
        in_jit[:] = VECTORS[3]
        scale[...] = -1
        donated.delete()
        done = engine.generate([PROMPT], exactly([3], logprobs=0))
    check_steered(llama, done, [ARGS[0]])


def test_an_update_is_refused_while_a_hook_reads_other_values(llama, monkeypatch):
    model = hooked(llama, add_global)
    with cbjax.Engine(model, **ENGINE) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(sys.modules[__name__], "VECTOR", VECTORS[1])
            for source in model, nnx.state(model):
                with pytest.raises(ValueError, match=r"add_global differs .* nnx\.Param"):
                    engine.update_weights(source)
        for other in (lambda hidden, context: -add_global(hidden, context)), Shift(VECTOR):
            with pytest.raises(ValueError, match="differs from the one"):
                engine.update_weights(hooked(llama, other))
        assert engine.update_weights(model) == 1


def test_an_update_finds_a_module_that_add_hook_could_not_see(llama):
    modules = {"shift": Shift(VECTOR)}
    model = hooked(llama, lambda hidden, context: modules["shift"](hidden, context))
    with cbjax.Engine(model, **ENGINE) as engine:
        modules["shift"].vector[...] *= 2
        with pytest.raises(ValueError, match="differs from the one"):
            engine.update_weights(model)


def test_updates_say_what_is_wrong_with_their_hooks(llama):
    model = hooked(llama, Shift(VECTOR))
    with cbjax.Engine(model, **ENGINE) as engine:
        with pytest.raises(ValueError, match="Shift has weights, which a checkpoint lacks"):
            engine.update_weights(llama.folder)
        cbjax.add_hook(model, add_global)
        with pytest.raises(ValueError, match=r"'add_global'\], and the engine's are \['Shift'\]"):
            engine.update_weights(model)


def test_a_module_behind_a_function_is_refused(llama):
    model = cbjax.load_model(llama.folder)
    shift = Shift(VECTOR)
    for hook in (
        lambda hidden, context: shift(hidden, context),
        lambda hidden, context: GLOBAL_SHIFT(hidden, context),
        lambda hidden, context, shift=shift: shift(hidden, context),
        shift.__call__,
        functools.partial(shift),
        functools.partial(add, vector=shift.vector),
        jax.jit(shift.__call__),
    ):
        with pytest.raises(TypeError, match="pass the module itself"):
            cbjax.add_hook(model, hook)


@pytest.mark.slow
@pytest.mark.parametrize("make", [Add, lambda vector: jax.tree_util.Partial(add, vector=vector)])
def test_a_callable_may_hold_arrays(llama, make):
    logprobs = jax.jit(cbjax.token_logprobs)
    for vector in VECTORS[0], VECTORS[2]:
        model = hooked(llama, make(jnp.asarray(vector)))
        done = cbjax.generate(model, [PROMPT], exactly([3], logprobs=0))
        check_steered(llama, done, [{"vector": vector, "layer": 0}])
        trained = logprobs(model, np.array(PROMPT + done[0].token_ids))
        np.testing.assert_allclose(trained[-3:], done[0].logprobs, atol=1e-4)


def test_the_layers_number_is_traced_in_a_hook(llama):
    def with_if(hidden, context):
        return hidden + 1 if context.layer == 0 else hidden

    model = hooked(llama, with_if)
    with pytest.raises(ValueError, match=r"the hook with_if cannot run .* boolean conversion"):
        cbjax.Engine(model, **ENGINE)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.eval_shape(cbjax.token_logprobs, model, np.array(PROMPT))


def test_a_hook_that_keeps_its_input_is_refused(llama):
    kept = []

    def keep(hidden, context):
        kept.append(hidden)
        return hidden

    with pytest.raises(ValueError, match=r"keep keeps a traced array.* dense_hidden"):
        cbjax.Engine(hooked(llama, keep), **ENGINE)


def test_a_hooks_weights_have_the_same_dtype_in_engines_and_in_training(llama):
    dtypes = set()

    class Spy(Shift):
        def __call__(self, hidden, context):
            dtypes.add(self.vector.dtype.name)
            return super().__call__(hidden, context)

    model = hooked(llama, Spy(VECTOR))
    cbjax.Engine(model, **ENGINE | {"dtype": "bfloat16"}).close()
    jax.eval_shape(lambda model: cbjax.token_logprobs(model, PROMPT, dtype="bfloat16"), model)
    assert dtypes == {"bfloat16"}


@pytest.mark.slow
def test_a_hooks_writes_last_in_training_and_its_weights_get_gradients(llama):
    class Counting(Shift):
        def __init__(self):
            super().__init__(VECTOR)
            self.calls = nnx.Variable(jnp.zeros((), jnp.int32))
            self.dropout = nnx.Dropout(0.0, rngs=nnx.Rngs(0))

        def __call__(self, hidden, context):
            self.calls[...] += 1
            self.seen = nnx.Intermediate(hidden)
            return self.dropout(super().__call__(hidden, context))

    hook = Counting()
    model = hooked(llama, hook)

    def loss(model):
        return cbjax.token_logprobs(model, PROMPT).sum()

    with cbjax.Engine(model, **ENGINE) as engine:
        check_steered(llama, engine.generate([PROMPT], exactly([3], logprobs=0)), [ARGS[0]])
        assert hook.calls[...] == 0
        gradient = nnx.grad(loss)(model).layer_hooks[0].function.vector[...]
        assert hook.calls[...] == 2
        assert hook.seen.shape == (len(PROMPT), 48)
        assert engine.update_weights(model) == 1

    plain = cbjax.load_model(llama.folder)

    def loss_of_constant(vector):
        model = nnx.clone(plain)
        cbjax.add_hook(model, Add(vector))
        return loss(model)

    np.testing.assert_allclose(gradient, jax.grad(loss_of_constant)(VECTOR), atol=1e-4)
