"""`quantization="fp8"`, and updates to an engine whose weights are packed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.execution.programs import working_bytes
from cbjax.planning.program_keys import ProgramKey, StepKind
from examples.custom_model import ParallelTransformer
from tests.helpers import compilations, dense_logits, exactly, random_prompts, runner_of
from tests.quantization.checkpoints import block_fp8, in_fp8, in_mxfp4, packings, rounded
from tests.tiny import ENGINE, GPT_OSS, QWEN_3_5_EXPERTS, Tiny, stored_tensors

PROMPTS = random_prompts([5, 40])


def check(engine, reference):
    reference.check_logprobs(engine.generate(PROMPTS, exactly([4, 2]), logprobs=0))


def test_every_form_of_update_is_quantized_as_on_loading(llama, trained):
    old, new, module = rounded(llama), rounded(trained), cbjax.load_model(trained.folder)
    pairs = [(name, jnp.asarray(x)) for name, x in stored_tensors(trained.folder).items()]
    with llama.engine(quantization="fp8") as engine:
        check(engine, old)
        with pytest.raises(AssertionError):  # The rounding is large enough to tell.
            check(engine, llama)
        packed = cbjax.load_model(trained.folder, quantization="fp8")
        for updates in [module], [nnx.state(module)], [packed], [[pair] for pair in pairs]:
            for update in updates:
                engine.update_weights(update)
            check(engine, new)
            engine.update_weights(llama.folder)
        with compilations() as compiled:
            engine.update_weights(module)
            check(engine, new)
        assert not compiled
    assert not packings(module)


def test_a_module_is_packed_or_expanded_for_its_engine_alone(llama, fp8_llama):
    floats = cbjax.load_model(llama.folder)
    with cbjax.Engine(floats, quantization="fp8", **ENGINE) as engine:
        check(engine, rounded(llama))
    packed = cbjax.load_model(fp8_llama[0], quantization="stored")
    with cbjax.Engine(packed, quantization="none", **ENGINE) as engine:
        assert not packings(runner_of(engine).programs.model)
        check(engine, fp8_llama[1])
        engine.update_weights(floats)
        engine.update_weights(packed)
        check(engine, fp8_llama[1])
    assert (len(packings(floats)), len(packings(packed))) == (0, 8)


@pytest.mark.slow
def test_an_engine_shares_a_packed_base_and_takes_its_adapters(fp8_llama):
    model = cbjax.load_model(fp8_llama[0], quantization="stored")
    cbjax.add_lora(model, "all-linear", rank=2, alpha=2)
    with cbjax.Engine(model, **ENGINE) as engine:
        nnx.update(model, jax.tree.map(lambda x: x + 0.05, nnx.state(model, nnx.LoRAParam)))
        engine.update_weights(model)
        (scored,) = engine.generate(PROMPTS[1:], max_new_tokens=0, prompt_logprobs=0)
        held = {x.unsafe_buffer_pointer() for x in runner_of(engine).weights.arrays}
    assert held == {x.unsafe_buffer_pointer() for x in jax.tree.leaves(model)}
    expected = cbjax.token_logprobs(model, np.array(PROMPTS[1]))
    np.testing.assert_allclose(scored.prompt_logprobs[1:], expected, atol=1e-4)


def test_an_engine_in_block_fp8_takes_fp8_exactly_and_floats_in_its_groups(
    fp8_llama, trained, tmp_path
):
    folder, reference = in_fp8(trained, tmp_path, **block_fp8((8, 16)))
    tensors = Checkpoint.open(fp8_llama[0]).tensors
    with cbjax.Engine(fp8_llama[0], **ENGINE) as engine:
        engine.update_weights(folder)
        check(engine, reference)
        engine.update_weights(trained.folder)
        check(engine, rounded(trained, group=16))
        engine.update_weights(zip(tensors.headers, tensors.read([*tensors.headers]), strict=True))
        check(engine, fp8_llama[1])
        name = "model.layers.0.mlp.up_proj.weight"
        with pytest.raises(ValueError, match=f"{name} is float8_e4m3fn"):
            engine.update_weights([(name, next(tensors.read([name])))])


def test_pairs_in_blocks_that_do_not_divide_a_weight_need_no_config(llama, trained, tmp_path):
    """Two blocks of 32 cover 48 inputs, as two of 24 would."""
    folder, reference = in_fp8(trained, tmp_path, **block_fp8((32, 32)))
    tensors = Checkpoint.open(folder).tensors
    with llama.engine() as engine:
        engine.update_weights(zip(tensors.headers, tensors.read([*tensors.headers]), strict=True))
        engine.update_weights([("model.layers.0.mlp.up_proj.input_scale", np.ones(1))])
        check(engine, reference)


@pytest.mark.slow
def test_updates_reach_experts_and_a_recurrent_layers_gates(tmp_path):
    old, new = (Tiny(tmp_path / str(n), "qwen3_5_moe_text", n, **QWEN_3_5_EXPERTS) for n in (0, 1))
    tensors = list(stored_tensors(new.folder).items())
    with old.engine(quantization="fp8") as engine:
        for half in tensors[::2], tensors[1::2]:
            engine.update_weights(half)
        check(engine, rounded(new))
        engine.update_weights(cbjax.load_model(old.folder))
        check(engine, rounded(old))


@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("gpt_oss", GPT_OSS)])
def test_weights_that_are_stored_transposed(tmp_path, family, settings):
    tiny, ids = Tiny(tmp_path, family, **settings), np.array(PROMPTS[1])
    found = dense_logits(cbjax.load_model(tiny.folder, quantization="fp8"), ids)
    np.testing.assert_allclose(found, rounded(tiny).logits(ids), atol=1e-4)


def test_mxfp4_takes_mxfp4_and_refuses_floats(gpt_oss, tmp_path):
    folder, reference = in_mxfp4(tmp_path / "other", seed=1)
    with cbjax.Engine(gpt_oss[0], **ENGINE) as engine:
        engine.update_weights(folder)
        for floats in reference.folder, cbjax.load_model(gpt_oss[0]):
            with pytest.raises(ValueError, match=r'not in MXFP4.*quantization="none"'):
                engine.update_weights(floats)
        check(engine, reference)
    with cbjax.Engine(gpt_oss[0], quantization="none", **ENGINE) as engine:
        engine.update_weights(folder)
        check(engine, reference)
        engine.update_weights(cbjax.load_model(gpt_oss[0]))
        check(engine, gpt_oss[1])


def test_mxfp4_becomes_fp8_if_that_is_asked_for(gpt_oss):
    both = cbjax.load_model(gpt_oss[0], quantization="fp8"), cbjax.load_model(gpt_oss[0])
    packed, floats = (x.layers[0].mlp.experts.down_proj.matrix for x in both)
    np.testing.assert_allclose(packed.values.astype(float) * packed.scales, floats, rtol=2**-4)


def test_a_step_expands_one_matrix_at_a_time(tmp_path):
    """Two layers are too few to run one by one, so all eight matrices are in one program."""
    tiny = Tiny(tmp_path, "llama", hidden_size=256, intermediate_size=1024)
    with tiny.engine(quantization="fp8", token_buckets=(8,)) as engine:
        needed = working_bytes(runner_of(engine).programs[ProgramKey(StepKind.DECODE, 8)])
    assert needed < 4 * 2 * 1024 * 256


def test_a_module_of_ones_own_is_not_quantized_in_silence():
    with pytest.raises(ValueError, match="does not know the projections"):
        cbjax.Engine(ParallelTransformer(64, nnx.Rngs(0)), quantization="fp8")
