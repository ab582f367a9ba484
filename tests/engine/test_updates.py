"""New weights in a live engine, and its sleep between rollouts."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.checkpoints.hf_format import Safetensors
from tests.helpers import (
    command,
    compilations,
    completions_of,
    drain,
    exactly,
    random_prompts,
    runner_of,
    tokens,
)
from tests.tiny import ENGINE, Tiny, edit_json, stored_tensors

PROMPTS, LENGTHS = random_prompts([21, 3, 9]), [6, 9, 7]
K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def own_engine(llama):
    with llama.engine(async_batching=True, host_cache_bytes=2**20) as engine:
        yield engine


@pytest.fixture
def engine(llama, own_engine):
    own_engine.update_weights(llama.folder)
    check(own_engine, llama)  # It leaves a warm prefix too.
    return own_engine


def check(engine, reference):
    completions = engine.generate(PROMPTS, exactly(LENGTHS), logprobs=0)
    reference.check_greedy(completions, LENGTHS)
    reference.check_logprobs(completions)
    return completions


def converted(folder):
    command("convert", folder, folder.with_name(folder.name + "-orbax"))
    return folder.with_name(folder.name + "-orbax")


SOURCES = {
    "model": cbjax.load_model,
    "state": lambda folder: nnx.state(cbjax.load_model(folder), nnx.Param),
    "dict": lambda folder: nnx.to_pure_dict(nnx.state(cbjax.load_model(folder))),
    "folder": str,
    "converted": converted,
    "numpy": stored_tensors,
    "wrapped": lambda folder: {
        f"module._orig_mod.{n}": x for n, x in stored_tensors(folder).items()
    },
    "pairs": lambda folder: ((n, jnp.asarray(x)) for n, x in stored_tensors(folder).items()),
}


@pytest.mark.parametrize("form", SOURCES)
def test_every_form_of_source_gives_the_new_weights_outputs(engine, trained, form):
    before = engine.stats()
    version = engine.update_weights(SOURCES[form](trained.folder))
    assert [c.weight_versions for c in check(engine, trained)] == [[version]] * 3
    after = engine.stats()
    assert after.compiles == before.compiles
    assert after.cached_prompt_tokens == before.cached_prompt_tokens


def test_outputs_equal_a_fresh_engines(engine, trained):
    engine.update_weights(trained.folder)
    with trained.engine(async_batching=True) as fresh:
        options = {"temperature": 1.0, "seed": 0, "logprobs": 0, "max_new_tokens": 9}
        ours, theirs = (x.generate(PROMPTS, **options) for x in (engine, fresh))
    assert [(c.token_ids, c.logprobs) for c in ours] == [(c.token_ids, c.logprobs) for c in theirs]


def test_some_tensors_replace_only_their_parts_of_fused_weights(llama, trained, engine):
    new, mixed = trained.model.state_dict(), llama.load("float32")
    names = K_PROJ, "model.layers.0.mlp.up_proj.weight", "model.norm.weight"
    halves = {name: jnp.asarray(new[name].numpy(), "bfloat16") for name in names}
    with mock.patch.object(type(halves[K_PROJ]), "_value", property(pytest.fail)):  # To the host.
        engine.update_weights(halves.items())
    mixed.load_state_dict({name: new[name].bfloat16() for name in names}, strict=False)
    with mock.patch.object(llama, "model", mixed):
        check(engine, llama)


def test_gpt2s_stacked_transposed_and_tied_tensors(tmp_path):
    shape = {"n_embd": 48, "n_layer": 1, "n_head": 4, "bos_token_id": 0}
    old, new = (Tiny(tmp_path / str(seed), "gpt2", seed=seed, **shape) for seed in range(2))
    tensors = {name: x.numpy().copy() for name, x in new.model.state_dict().items()}
    with old.engine() as engine:
        with pytest.raises(ValueError, match=r"lm_head\.weight differs .* but they are tied"):
            engine.update_weights(tensors | {"lm_head.weight": -tensors["lm_head.weight"]})
        head = tensors.pop("lm_head.weight")
        engine.update_weights(tensors)
        with pytest.raises(ValueError, match=r"lm_head\.weight differs .* but they are tied"):
            engine.update_weights({"lm_head.weight": -head})
        engine.update_weights({"lm_head.weight": head})
        for tensor in tensors.values():  # The engine has its own copy.
            tensor[...] = 0
        check(engine, new)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([(K_PROJ, np.zeros((48, 24), "f"))], rf"{K_PROJ} has shape \(48, 24\), .* \(24, 48\)"),
        ([(K_PROJ, np.zeros((24, 48), "i1"))], f"{K_PROJ} is int8"),
        ([(K_PROJ, np.zeros((24, 48), "f"))] * 2, f"{K_PROJ} is given twice"),
        ([("model.layers.2.mlp.up_proj.weight", np.zeros(1))], r"no weight for model\.layers\.2"),
        ([("policy.model.norm.weight", np.zeros(48))], r"no weight for policy\.model\.norm"),
        ([(K_PROJ, "zeros")], f"{K_PROJ} must be a JAX or NumPy array"),
        ([np.zeros(3)], "takes a model, its parameter pytree"),
    ],
)
def test_a_bad_tensor_is_refused_by_name_and_the_old_weights_stay(llama, engine, bad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        engine.update_weights([("model.embed_tokens.weight", np.zeros((272, 48), "f")), *bad])
    check(engine, llama)


def test_a_whole_model_has_to_be_whole(llama, engine, tmp_path):
    shallow = Tiny(tmp_path, "llama", num_hidden_layers=1)
    for source in shallow.folder, cbjax.load_model(shallow.folder):
        with pytest.raises(ValueError, match=r"lack (model\.)?layers\.1\."):
            engine.update_weights(source)
    with pytest.raises(ValueError, match="no weights in the update"):
        engine.update_weights(iter(()))
    check(engine, llama)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_theta": 50.0}}, r"config\.layers\.0\.rotary\..* is "),
        ({"rms_norm_eps": 0.1}, r"eps is 0\.1, where the engine's model has 1e-06"),
        ({"hidden_act": "relu"}, "activation is 'relu'"),
    ],
)
def test_weights_of_a_model_with_another_config_are_refused(
    llama, trained, engine, tmp_path, change, message
):
    edit_json((folder := trained.copy(tmp_path)) / "config.json", **change)
    for source in folder, cbjax.load_model(folder):
        with pytest.raises(ValueError, match=message):
            engine.update_weights(source)
    check(engine, llama)


def test_a_changed_attribute_is_refused_and_another_length_or_dtype_is_not(trained, engine):
    overrides = {"max_position_embeddings": 999}
    model = cbjax.load_model(trained.folder, dtype="bfloat16", config_overrides=overrides)
    engine.update_weights(model)
    model.layers[1].input_layernorm.eps = 0.5
    with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm\.eps is 0\.5"):
        engine.update_weights(model)


def test_an_update_that_fails_part_way_never_runs_a_mixture(trained, engine):
    read = Safetensors.read

    def read_some(self, names):
        yield from read(self, names[:5])
        raise OSError("the disk went away")

    with (
        mock.patch.object(Safetensors, "read", read_some),
        pytest.raises(RuntimeError, match="the disk went away"),
    ):
        engine.update_weights(trained.folder)
    with pytest.raises(RuntimeError, match="update_weights"):
        engine.generate(PROMPTS)
    engine.update_weights(trained.folder)
    check(engine, trained)


def test_the_engine_shares_a_trainers_arrays_and_outlives_their_donation(llama, trained, engine):
    model = cbjax.load_model(trained.folder)
    engine.update_weights(model)
    ours, theirs = runner_of(engine).weights.arrays, jax.tree.leaves(model)
    assert all(
        a.unsafe_buffer_pointer() == b.unsafe_buffer_pointer()
        for a, b in zip(ours, theirs, strict=True)
    )
    request = engine.add_request(PROMPTS[0], exactly([6])[0])
    model = jax.jit(lambda x: jax.tree.map(jnp.negative, x), donate_argnums=0)(donated := model)
    for call in engine.step, lambda: engine.generate(PROMPTS):
        with pytest.raises(RuntimeError, match=r"donated.*update_weights"):
            call()
    with pytest.raises(ValueError, match="has been donated"):
        engine.update_weights(donated)
    engine.update_weights(llama.folder)
    deltas = drain(engine)
    assert {delta.request_id for delta in deltas} == {request}
    llama.check_greedy(completions_of(deltas), [6])


@pytest.mark.parametrize("asleep", [False, True])
def test_live_requests_go_on_with_the_new_weights(llama, trained, engine, asleep):
    old, fields = engine.update_weights(llama.folder), {"logprobs": 0, "prompt_logprobs": 0}
    prompts = random_prompts([30, 200], seed=1)  # The second is only partly scored at the update.
    for prompt in prompts:
        engine.add_request(prompt, exactly([12])[0], n=2, **fields)
    deltas, swaps = [d for _ in range(4) for d in engine.step()], engine.stats().swaps
    if asleep:
        engine.sleep()
        assert engine.stats().swaps > swaps, "there is stale KV in host memory to drop"
    new = engine.update_weights(trained.folder)
    engine.wake()
    *begun, third, fourth = completions_of(deltas + drain(engine))

    assert third.weight_versions == fourth.weight_versions == [new]
    trained.check_logprobs([third, fourth])
    for c in begun:
        (_, switch), ids = c.version_starts, c.prompt_ids + c.token_ids
        assert c.weight_versions == [old, new]
        before, after = (x.logprobs(ids)[np.arange(41), ids[1:]] for x in (llama, trained))
        expected = [*before[: 29 + switch], *after[29 + switch :]]
        np.testing.assert_allclose(c.prompt_logprobs[1:] + c.logprobs, expected, atol=1e-3)


def test_sleep_frees_the_pool_and_changes_no_sample(engine):
    sampling = exactly([20], temperature=1.0, frequency_penalty=0.5, seed=3) * 3
    expected = engine.generate(PROMPTS, sampling)
    for prompt, params in zip(PROMPTS, sampling, strict=True):
        engine.add_request(prompt, params)
    deltas = []
    while engine.has_unfinished():
        deltas += engine.step() + engine.step() + engine.step()
        pool = runner_of(engine).state.pool
        engine.sleep()
        engine.sleep()
        assert pool.is_deleted()
        with pytest.raises(RuntimeError, match=r"asleep; call wake\(\)"):
            engine.generate(PROMPTS)
        engine.wake()
    assert tokens(completions_of(deltas)) == tokens(expected)


def test_another_threads_call_waits_for_the_wake(trained, engine):
    with ThreadPoolExecutor(1) as thread:
        engine.sleep()
        waiting = thread.submit(check, engine, trained)
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        engine.update_weights(trained.folder)
        engine.wake()
        waiting.result(60)
    (sleeper := threading.Thread(target=engine.sleep)).start()
    sleeper.join()
    with pytest.raises(RuntimeError, match="asleep"):  # Nobody is left to wake it.
        engine.step()
    engine.wake()


def test_a_wake_with_no_room_can_be_tried_again(llama, engine):
    engine.sleep()
    full = mock.Mock(side_effect=jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED"))
    with (
        mock.patch.object(runner_of(engine).programs, "empty_state", full),
        pytest.raises(RuntimeError, match=r"needs .*iB to wake; free other arrays"),
    ):
        engine.wake()
    engine.wake()
    check(engine, llama)


def test_fifty_rounds_leak_nothing_and_compile_nothing_after_the_first(llama):
    tensors = {name: jnp.asarray(x) for name, x in stored_tensors(llama.folder).items()}

    def held():
        gc.collect()
        tree = engine._client.call(lambda core: core.scheduler.kv_cache.pool.tree)
        return sum(x.nbytes for x in jax.live_arrays()), len(tree), len(gc.get_objects())

    def one_round(number):
        engine.generate(PROMPTS, n=2, temperature=1.0, seed=number, logprobs=0, max_new_tokens=3)
        engine.sleep()
        engine.update_weights({name: x * (1 + number / 100) for name, x in tensors.items()})
        engine.wake()

    with cbjax.Engine(llama.folder, **ENGINE) as engine:
        with compilations() as first:
            one_round(0)
        *before, objects = held()
        with compilations() as later:
            for number in range(1, 50):
                one_round(number)
        *after, more_objects = held()
    assert first
    assert not later
    assert after == before
    assert more_objects - objects < 49
