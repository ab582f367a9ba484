"""`kv_dtype="float8_e4m3fn"`, against transformers with K and V rounded by PyTorch."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

import cbjax
from cbjax.models.protocol import named_weights
from tests.helpers import exactly, random_prompts, runner_of
from tests.quantization.checkpoints import edit_tensors
from tests.tiny import ENGINE, GEMMA_4, Reference, Tiny

FP8 = ENGINE | {"kv_dtype": "float8_e4m3fn"}
PROMPTS = random_prompts([5, 9, 40])


def with_rounded_kv(folder, scales=lambda layer, side: 1.0):
    def attention(module, q, k, v, *arguments, **options):
        def rounded(x, side):
            scale = torch.as_tensor(scales(module.layer_idx, side)).reshape(-1, 1, 1)
            return (x / scale).clip(-448, 448).to(torch.float8_e4m3fn).float() * scale

        k, v = rounded(k, "k"), rounded(v, "v")
        return sdpa_attention_forward(module, q, k, v, *arguments, **options)

    reference, name = Reference(folder), f"rounded-{id(attention)}"
    transformers.AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, sdpa_mask)
    reference.model.set_attn_implementation(name)
    return reference


def check(engine, reference):
    reference.check_logprobs(engine.generate(PROMPTS, exactly([8, 2, 4]), logprobs=2))


def with_scales(tiny, target, spelling, scales, layers=2):
    folder = tiny.copy(target)
    names = {
        (i, x): f"model.layers.{i}.self_attn.{spelling.format(x)}"
        for i in range(layers)
        for x in "kv"
    }
    edit_tensors(folder, **{name: torch.tensor(scales(*key)) for key, name in names.items()})
    return folder


def small(layer, side):
    """Small enough that many values saturate."""
    return [0.003, 0.3] if side == "k" else [0.7, 0.002 * (1 + layer)]


def test_every_kind_of_step_sees_the_same_rounded_kv(llama):
    with cbjax.Engine(llama.folder, **FP8) as engine:
        check(engine, with_rounded_kv(llama.folder))
        assert all(engine.stats().steps.values())
        with pytest.raises(AssertionError):  # The rounding is large enough to tell.
            check(engine, llama)


def test_it_survives_swapping_and_drafts(llama):
    options = {"kv_cache_bytes": 48 * 96, "host_cache_bytes": 2**20, "speculation": "ngram"}
    with cbjax.Engine(llama.folder, **FP8 | options) as engine:
        prompts = [prompt * 3 for prompt in random_prompts([2, 3, 4])]
        completions = engine.generate(prompts, exactly([30] * 3), logprobs=0)
        assert engine.stats().swaps
        assert engine.stats().drafted_tokens
    with_rounded_kv(llama.folder).check_logprobs(completions)


def test_a_checkpoints_scales_apply_and_follow_updates(llama, trained, tmp_path, caplog):
    def other(layer, side):
        return 0.004 if side == "k" else 0.9

    first = with_scales(llama, tmp_path / "a", "{}_scale", small)
    second = with_scales(trained, tmp_path / "b", "{0}_proj.{0}_scale", other)
    with cbjax.Engine(cbjax.load_model(first), **FP8) as engine:
        check(engine, with_rounded_kv(llama.folder, small))
        with pytest.raises(
            ValueError, match=r"changes layers.0.self_attn.k_scale.*without keep_kv"
        ):
            engine.update_weights(second, keep_kv=True)
        assert engine.update_weights(first, keep_kv=True) == 1
        engine.update_weights(second)
        check(engine, with_rounded_kv(trained.folder, other))
        engine.update_weights(cbjax.load_model(llama.folder))
        check(engine, with_rounded_kv(llama.folder))
    assert "unused" not in caplog.text
    with cbjax.Engine(llama.folder, **FP8) as engine, pytest.raises(ValueError, match="new engine"):
        engine.update_weights(second)
    with cbjax.Engine(first, **ENGINE) as engine:
        engine.update_weights(second)
        check(engine, trained)


def test_scales_outlive_their_folder_and_are_saved(llama, tmp_path):
    folder = with_scales(llama, tmp_path, "{}_scale", small)
    model = cbjax.load_model(folder)
    shutil.rmtree(folder)
    cbjax.save_model(model, tmp_path / "saved")
    model.config = dataclasses.replace(model.config, max_positions=200)
    for source in model, tmp_path / "saved":
        with cbjax.Engine(source, **FP8) as engine:
            held = named_weights(runner_of(engine).programs.model)
            scales = dict(zip(held, runner_of(engine).weights.arrays, strict=True))
            np.testing.assert_allclose(scales["layers.1.self_attn.v_scale"], small(1, "v"))


def test_another_engines_config_serves_with_another_dtype(llama, engine):
    with cbjax.Engine(llama.folder, engine.config, dtype="bfloat16") as other:
        assert other.config.kv_dtype == "bfloat16"


@pytest.mark.slow
def test_a_layer_that_reuses_kv_reads_it_with_its_owners_scales(tmp_path):
    def scales(layer, side):
        owner = {3: 2, 4: 1}.get(layer, layer)
        return (0.003 if side == "k" else 0.7) * (1 + owner)

    tiny = Tiny(tmp_path / "saved", "gemma4_text", **GEMMA_4)
    with cbjax.Engine(with_scales(tiny, tmp_path, "{}_scale", scales, layers=3), **FP8) as engine:
        check(engine, with_rounded_kv(tiny.folder, scales))


def test_the_same_pool_holds_twice_the_tokens_and_it_is_never_the_default(llama):
    options = ENGINE | {"dtype": "bfloat16", "kv_cache_bytes": 96 * 100}
    with (
        cbjax.Engine(llama.folder, **options) as wide,
        cbjax.Engine(llama.folder, **options, kv_dtype=np.dtype("float8_e4m3fn")) as narrow,
    ):
        assert (wide.config.kv_dtype, wide.config.max_model_len) == ("bfloat16", 48)
        assert narrow.config.max_model_len == 100
        assert runner_of(narrow).state.pool.nbytes == 96 * 100


def test_bad_values_are_refused(llama, tmp_path):
    with pytest.raises(ValueError, match="kv_dtype must be one of float8_e4m3fn"):
        llama.engine(kv_dtype="fp8")
    with pytest.raises(ValueError, match="or the engine's dtype, float32"):
        llama.engine(kv_dtype="bfloat16")
    model = cbjax.load_model(with_scales(llama, tmp_path, "{}_scale", lambda *_: 0.0))
    with pytest.raises(ValueError, match="k_scale must be a positive float"):
        cbjax.Engine(model, **FP8)
