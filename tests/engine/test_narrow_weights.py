"""A 16-bit checkpoint stays in 16 bits on a CPU, and computes exactly what float32 would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import cbjax
from cbjax.utils.device import nbytes
from tests.helpers import compilations, exactly, random_prompts, runner_of
from tests.tiny import ENGINE, GPT_OSS, Tiny, stored_tensors

PROMPTS = random_prompts([3, 20])
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def in_16_bits(folder, family, dtype, **settings):
    tiny = Tiny(folder, family, **settings)
    tiny.load(dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return in_16_bits(tmp_path_factory.mktemp("narrow"), "llama", torch.bfloat16)


def logprobs(engine):
    return [c.logprobs for c in engine.generate(PROMPTS, exactly([4, 4]), logprobs=0)]


def in_float32(source, **options):
    with cbjax.Engine(cbjax.load_model(source, dtype="float32"), **ENGINE | options) as engine:
        return logprobs(engine)


def matrix_dtypes(engine):
    return {x.dtype.name for x in runner_of(engine).weights.arrays if x.size > 2000}


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama", torch.float16, {"tie_word_embeddings": True}),
        pytest.param("gpt_oss", torch.bfloat16, GPT_OSS, marks=pytest.mark.slow),
        pytest.param("gpt2", torch.bfloat16, {}, marks=pytest.mark.slow),
    ],
)
def test_it_gives_the_bits_of_float32(tmp_path, family, dtype, settings):
    source = in_16_bits(tmp_path, family, dtype, **settings)
    with cbjax.Engine(source, **ENGINE) as engine:
        assert matrix_dtypes(engine) == {str(dtype).removeprefix("torch.")}
        assert logprobs(engine) == in_float32(source)


def test_a_module_stays_shared_and_xla_gets_float32(folder):
    model = cbjax.load_model(folder, dtype="float32")
    with cbjax.Engine(model, **ENGINE) as engine:
        pairs = zip(runner_of(engine).weights.arrays, jax.tree.leaves(model), strict=True)
        assert all(x.unsafe_buffer_pointer() == y.unsafe_buffer_pointer() for x, y in pairs)
    with cbjax.Engine(folder, matmul="xla", **ENGINE) as engine:
        assert matrix_dtypes(engine) == {"float32"}


def test_the_plan_keeps_room_to_widen_them(folder, monkeypatch):
    """A device with a fixed amount of free memory shows what is reserved after the load."""
    free = cbjax.utils.allocator.FreeMemory.unsplit(2**30)
    monkeypatch.setattr("cbjax.engine.device_memory.free_memory", lambda device: free)
    with cbjax.Engine(folder, max_memory_percent=1.0, **ENGINE) as engine:
        runner = runner_of(engine)
        saved = nbytes(cbjax.load_model(folder, dtype="float32")) - nbytes(runner.weights.arrays)
        assert 0 < saved == free.total - runner._plan.budget


def test_an_update_that_16_bits_hold_compiles_nothing(folder):
    model = jax.tree.map(lambda x: 2 * x, cbjax.load_model(folder, dtype="float32"))
    with cbjax.Engine(model, **ENGINE) as engine:
        expected = logprobs(engine)
    with cbjax.Engine(folder, **ENGINE) as engine:
        before = logprobs(engine)
        with compilations() as compiled:
            engine.update_weights(model)
            assert logprobs(engine) == expected
        assert not compiled
        engine.update_weights(folder)
        assert (logprobs(engine), matrix_dtypes(engine)) == (before, {"bfloat16"})


def test_the_first_update_that_they_cannot_hold_widens_all_and_compiles_once(folder):
    """It is one tensor of a fused weight, whose other rows have to stay."""
    stored = stored_tensors(folder)[QUERIES].astype(np.float32)
    first, second = ({QUERIES: stored * factor} for factor in (1.001, 1.002))
    assert np.array_equal(first[QUERIES].astype(jnp.bfloat16), stored), "rounding would lose it all"
    expected = []
    with cbjax.Engine(cbjax.load_model(folder, dtype="float32"), **ENGINE) as engine:
        for update in first, second:
            engine.update_weights(update)
            expected.append(logprobs(engine))
    with cbjax.Engine(folder, **ENGINE) as engine:
        assert logprobs(engine) != expected[0]
        programs = engine.stats().compiles
        for update, after in zip((first, second), expected, strict=True):
            engine.update_weights(update)
            assert (logprobs(engine), matrix_dtypes(engine)) == (after, {"float32"})
            assert engine.stats().compiles == 2 * programs
