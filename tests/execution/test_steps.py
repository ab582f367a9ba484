"""Whole steps with the Mosaic kernels in them, checked with no card and no PyTorch."""

import re
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.bench.shapes import shape
from cbjax.check.targets import absent_cards
from cbjax.execution.programs import working_bytes
from cbjax.models.config import FULL, SLIDING
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.models.families.qwen3_5 import RECURRENT
from cbjax.planning.program_keys import ProgramKey, StepKind, Task, Variant
from cbjax.utils.device import nbytes
from cbjax.utils.units import GIB
from tests.helpers import (
    collectives,
    decoder_config,
    exactly,
    random_prompts,
    recorded_logits,
    rms,
    stacked,
)
from tests.kernels.cards import UNPOLISHED, posing_as, programs_for

pytestmark = pytest.mark.slow
compiles, on_oldest = pytest.mark.compiles, pytest.mark.oldest_jax

FREE = 56 * GIB  # On an 80 GB card, beside the weights.
LAUNCH = re.compile(r" (?:fusion|custom-call|copy|sort|while)\(")
SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "sliding_window": 20,
}
# Heads of two sizes, and a last layer that reads another's pages.
GEMMA_4 = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, FULL],
    "num_kv_shared_layers": 1,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
}


@pytest.fixture
def h100():
    with absent_cards("sm_90") as mesh:
        yield mesh


@pytest.fixture
def eight_h100s():
    with absent_cards("sm_90", 8) as mesh:
        yield mesh


def programs_of(mesh, name="Llama-3.1-8B", layers=2, free=FREE, attention="auto", **changes):
    """A few layers prove what all of them would."""
    model = shape(name, num_hidden_layers=layers, **changes)
    return programs_for(mesh, model, free, attention=attention, compiler_options=UNPOLISHED)


def check_pool_stays_in_place(plan, program):
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes >= plan.config.kv_cache_bytes > 32 * GIB
    assert memory.temp_size_in_bytes < plan.overhead.layer_peak


@compiles
@on_oldest
@pytest.mark.parametrize(
    ("key", "kernels_a_layer"),
    [
        (ProgramKey(StepKind.DECODE, 64), 1),
        (ProgramKey(StepKind.MIXED, 512), 3),
        (ProgramKey(StepKind.PREFILL, 4096), 1),
    ],
)
def test_a_step_of_llama_8b_compiles_for_sm_90(h100, key, kernels_a_layer):
    plan, programs = programs_of(h100, layers=4)
    assert plan.config.attention == "mosaic"
    check_pool_stays_in_place(plan, programs[key])
    text = programs[key].as_text()
    assert len(re.findall(r'custom_call_target="mosaic_gpu', text)) == 4 * kernels_a_layer
    assert ".remat" not in text


@compiles
@pytest.mark.parametrize(
    ("key", "kernels_a_layer", "kv_heads"),
    [(ProgramKey(StepKind.DECODE, 64), 1, 8), (ProgramKey(StepKind.MIXED, 4096), 3, 2)],
)
def test_a_step_for_eight_cards_has_two_all_reduces_a_layer(
    eight_h100s, key, kernels_a_layer, kv_heads
):
    plan, programs = programs_of(eight_h100s, layers=3, num_key_value_heads=kv_heads)
    check_pool_stays_in_place(plan, programs[key])
    text = programs[key].as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 3 * kernels_a_layer
    assert collectives(text) == ["all-reduce"] * (2 * 3 + 1)  # One is the embedding's.


@compiles
@pytest.mark.parametrize(
    ("key", "kernels_a_layer"),
    [(ProgramKey(StepKind.DECODE, 64), 3), (ProgramKey(StepKind.MIXED, 4096), 5)],
    ids=["decode", "mixed"],
)
def test_qwen3_30b_compiles_for_sm_90_inside_its_plan_for_80_gb(h100, key, kernels_a_layer):
    model = shape("Qwen3-30B-A3B")
    weights = nbytes(abstract_decoder(model, "bfloat16"))
    assert weights == 2 * 30_532_122_624
    whole, _ = programs_for(h100, model, 76 * 10**9 - weights)
    assert whole.pool_bytes > 8 * GIB
    plan, programs = programs_of(h100, "Qwen3-30B-A3B", layers=3)
    assert working_bytes(programs[key]) < plan.overhead.layer_peak
    # Further layers add only the experts that their tokens chose.
    assert 0 < whole.overhead.layer_peak - plan.overhead.layer_peak < 45 * 4096 * 8 * 7
    assert programs[key].as_text().count('custom_call_target="mosaic_gpu') == 3 * kernels_a_layer


@compiles
def test_a_hybrid_with_experts_for_eight_cards_has_two_all_reduces_a_layer(eight_h100s):
    changes = {"model_type": "qwen3_5_moe_text", "layer_types": [RECURRENT, FULL]}
    plan, programs = programs_of(eight_h100s, "Qwen3.5-9B", **changes)
    check_pool_stays_in_place(plan, programs[ProgramKey(StepKind.DECODE, 64)])
    text = programs[ProgramKey(StepKind.DECODE, 64)].as_text()
    assert text.count('custom_call_target="mosaic_gpu') == (1 + 2) + (1 + 2)
    assert collectives(text) == ["all-reduce"] * (2 * 2 + 1)


@compiles
@on_oldest
def test_the_head_for_eight_cards_gathers_its_logits_once(eight_h100s):
    model = shape("Llama-3.1-8B", num_hidden_layers=1)
    for key, rows in (ProgramKey(Variant.RANKED, 512), 512), (ProgramKey(Task.SCORE), 8):
        options = {"max_batch_requests": rows, "compiler_options": UNPOLISHED}
        plan, programs = programs_for(eight_h100s, model, FREE, **options)
        assert collectives(programs[key].as_text()) == ["all-gather"]
        assert "bf16[128256,4096]" not in programs[key].as_text(), "it gathers the weights"
        assert programs[key].memory_analysis().temp_size_in_bytes < plan.overhead.head_peak


@compiles
@on_oldest
def test_a_layer_of_a_decode_step_is_eight_launches(h100):
    """Four matmuls, two norms, the gate, and attention."""
    texts = (
        programs_of(h100, layers=n)[1][ProgramKey(StepKind.DECODE, 512)].as_text() for n in (2, 3)
    )
    two, three = (len(LAUNCH.findall(text.partition("\nENTRY")[2])) for text in texts)
    assert three - two == 8


@compiles
@pytest.mark.parametrize("attention", ["mosaic", "xla"])
def test_two_layer_groups_share_the_pool_in_place(h100, attention):
    layers = {"layers": 4, "layer_types": [FULL, SLIDING, SLIDING, SLIDING]}
    plan, programs = programs_of(h100, "Gemma 3 27B", attention=attention, **layers)
    assert [group.blocks_per_page for group in plan.layout.groups] == [1, 3]
    check_pool_stays_in_place(plan, programs[ProgramKey(StepKind.DECODE, 64)])


@compiles
@pytest.mark.parametrize("faulty", ["decode", "ragged"])
def test_a_step_with_one_attention_kernel_replaced_by_xla_stays_inside_its_plan(h100, faulty):
    model = shape("Llama-3.1-8B", num_hidden_layers=2)
    faults = {(0, faulty): "it is wrong"}
    plan, programs = programs_for(h100, model, FREE, faults, compiler_options=UNPOLISHED)
    program = programs[ProgramKey(StepKind.MIXED, 4096)]
    check_pool_stays_in_place(plan, program)
    assert program.as_text().count('custom_call_target="mosaic_gpu') == 2


@compiles
@pytest.mark.parametrize("rows", [8, 512])
def test_a_head_with_an_odd_vocabulary_gives_cublas_aligned_rows(h100, rows):
    _, programs = programs_of(h100, layers=1, vocab_size=128_257)
    text = programs[ProgramKey(Variant.TOP_P, rows)].as_text()
    assert f"(f32[128257,{rows}]{{1,0}}, s8[" in text  # The product, and cuBLAS's workspace.


@compiles
def test_gpt2_takes_the_kernels_too(h100):
    plan, programs = programs_for(h100, decoder_config("gpt2", n_layer=2), FREE)
    program = programs[ProgramKey(StepKind.DECODE, 64)]
    assert program.as_text().count('custom_call_target="mosaic_gpu') == 2
    assert program.memory_analysis().temp_size_in_bytes < plan.overhead.layer_peak


@compiles
@on_oldest  # Whose kernels' names hold a count of all that were lowered before.
def test_processes_lower_the_same_programs_whatever_memory_is_free(h100):
    """Otherwise the persistent cache would never hit."""
    script = (
        "import hashlib, sys\n"
        "from tests.execution.test_steps import *\n"
        "with absent_cards('sm_90') as mesh:\n"
        "    _, programs = programs_of(mesh, free=int(sys.argv[1]))\n"
        "    for key in ProgramKey(StepKind.MIXED, 8), ProgramKey(StepKind.DECODE, 8):\n"
        "        print(hashlib.sha256(programs.lower(key).as_text().encode()).hexdigest())\n"
    )
    # The pool is rounded to rungs, and one of them may lie between two nearby sizes.
    low, middle, high = (FREE + i * 50_000_000 for i in range(3))
    blocks = [programs_of(h100, free=x)[0].blocks for x in (low, middle)]
    first, second = (
        subprocess.check_output([sys.executable, "-c", script, str(free)], text=True)
        for free in (middle, low if blocks[0] == blocks[1] else high)
    )
    assert len(first.split()) == 2
    assert first == second


@pytest.mark.simulates
def test_a_simulated_engine_is_as_close_to_float32_as_the_xla_back_end():
    config = decoder_config("gemma4_text", **SMALL | GEMMA_4)
    model = Decoder(config, "bfloat16", nnx.Rngs(0))
    prompts = random_prompts([37, 21, 70])
    prompts[2][:16] = prompts[1][:16]  # A page that one row writes and another reads in one step.
    # The bias fixes the tokens, so that every engine computes the same sequences.
    sampling = [exactly([n], logit_bias={10 + n: 100})[0] for n in (4, 2, 2)]

    def logits(attention, dtype):
        options = {"token_buckets": (32,), "max_batch_requests": 8, "max_model_len": 128}
        with (
            cbjax.Engine(
                model, attention=attention, experts=attention, dtype=dtype, page_size=16, **options
            ) as engine,
            recorded_logits(jax.tree.map(lambda x: x.astype(dtype), model)) as recorded,
        ):
            engine.generate(prompts, sampling)
            assert all(engine.stats().steps.values())
            assert engine.stats().cached_prompt_tokens == 16
        return stacked(recorded)

    exact, xla = logits("xla", "float32"), logits("xla", "bfloat16")
    # test_selfcheck.py simulates the self-check, which takes longer than these requests.
    with posing_as("sm_120"), mock.patch("cbjax.execution.selfcheck.trials", return_value=[]):
        mosaic = logits("mosaic", "bfloat16")
    assert not np.array_equal(mosaic, xla)
    assert rms(mosaic - xla) < 0.02 * rms(xla)
    assert rms(mosaic - exact) < 1.5 * rms(xla - exact)
