"""Which programs an engine builds, and when."""

import contextlib
import threading
from unittest import mock

import jax
import pytest

import cbjax
from cbjax.execution.programs import Programs
from cbjax.execution.runner import Runner
from cbjax.execution.steps import Step
from cbjax.planning.program_keys import ProgramKey, StepKind, Task
from cbjax_kernels import matmul
from tests.helpers import exactly, random_prompts, runner_of, tokens
from tests.tiny import ENGINE, GEMMA_4, VOCAB, Tiny

PROMPTS = random_prompts([40, 9])
# Two kinds of layer with their own KV, and two kinds that reuse it.
DEEP = GEMMA_4 | {
    "num_hidden_layers": 10,
    "layer_types": ["sliding_attention", "full_attention"] * 5,
    "num_kv_shared_layers": 4,
}


@pytest.mark.newest_jax
def test_a_deep_model_traces_each_kind_of_layer_once(tmp_path):
    deep = Tiny(tmp_path, "gemma4_text", **DEEP)
    traced = mock.patch.object(Step, "layer", autospec=True, side_effect=Step.layer)
    with traced as layer, deep.engine() as engine:
        completions = engine.generate(PROMPTS, exactly([3, 3]), logprobs=0)
    steps = {call.args[0] for call in layer.call_args_list}
    assert layer.call_count == 4 * len(steps) > 0
    deep.check_greedy(completions, [3, 3])
    deep.check_logprobs(completions)


def test_one_request_decodes_without_padding(llama, engine):
    before = engine.stats().padding_tokens
    llama.check_greedy(engine.generate(random_prompts([32], seed=7), exactly([5])), [5])
    assert engine.stats().padding_tokens == before


@pytest.mark.parametrize("plan_changes", [False, True])
def test_generate_compiles_its_first_steps_while_the_weights_load(llama, plan_changes):
    threads, lower = {}, Programs.lower

    def note(programs, key):
        threads[key] = threading.current_thread().name
        return lower(programs, key)

    with (
        mock.patch.object(Programs, "lower", note),
        mock.patch("cbjax.planning.plan.Plan.has_programs_of", return_value=False)
        if plan_changes
        else contextlib.nullcontext(),
    ):
        config = cbjax.EngineConfig(**ENGINE)
        completions = cbjax.generate(llama.folder, PROMPTS, exactly([3, 3]), config=config)
    llama.check_greedy(completions, [3, 3])
    ahead = {key for key, thread in threads.items() if thread.startswith("cbjax-start")}
    assert ahead == (set() if plan_changes else {("mixed", 32), ("decode", 8)})


def test_a_server_pads_to_a_ready_program_while_the_right_one_compiles(llama):
    may_compile, compile = threading.Event(), Programs.compile

    def held_back(programs, key):
        assert may_compile.wait(60)
        compile(programs, key)

    with llama.engine() as engine:
        engine.generate(PROMPTS, exactly([3, 3]))
        engine._client.pad_while_compiling()
        programs = runner_of(engine).programs
        with mock.patch.object(Programs, "compile", held_back):
            llama.check_greedy(engine.generate(PROMPTS[1], exactly([5])), [5])
            assert ProgramKey(StepKind.DECODE, 1) not in programs
            may_compile.set()
            programs._background.result()
        engine.generate(PROMPTS[1], exactly([5]))  # The sampler had the thread first.
        programs._background.result()
        before = engine.stats().padding_tokens
        engine.generate(random_prompts([32], seed=7), exactly([5]))
        assert engine.stats().padding_tokens == before


def test_only_constrained_rows_upload_masks(llama):
    choices = [[f"{n}{x}" for x in "ab"] for n in range(5)]
    sampling = [*exactly([4] * 3), *(cbjax.SamplingParams(choices=x) for x in choices)]
    with (
        mock.patch("cbjax.execution.features.masks.MASKS_AT_ONCE", 2),
        llama.engine() as engine,
    ):
        runner = runner_of(engine)
        with mock.patch.object(runner, "run", wraps=runner.run) as run:
            completions = engine.generate([[5]] * 8, sampling)
    assert all(x.text in own for x, own in zip(completions[3:], choices, strict=True))
    pieces = [
        call.args[2] for call in run.call_args_list if call.args[0] == ProgramKey(Task.LOAD_MASKS)
    ]
    assert [len(piece) for piece in pieces] == [2, 2, 2] * 3


def test_a_workload_with_no_penalty_has_no_tables_and_the_same_samples(llama, engine):
    filters = [{"top_k": 100}, {"top_k": 5}, {"top_p": 0.8}]  # Together, the fullest sampler's.
    options = {"temperature": 1.0, "seed": 0, "max_new_tokens": 6}
    config = cbjax.EngineConfig(**ENGINE)
    for last, columns in ({}, 0), ({"presence_penalty": 2.0}, VOCAB):
        sampling = [cbjax.SamplingParams(**x) for x in (*filters, last)]
        with mock.patch.object(Runner, "wait", autospec=True, side_effect=Runner.wait) as wait:
            found = cbjax.generate(llama.folder, [[5]] * 4, sampling, config=config, **options)
        assert wait.call_args.args[0].state.bias.shape == (8, columns)
        assert tokens(found) == tokens(engine.generate([[5]] * 4, sampling, **options))


@pytest.mark.newest_jax
def test_a_single_row_in_bfloat16_makes_no_copy_of_a_weight():
    x, weight = (jax.ShapeDtypeStruct((n, 512), "bfloat16") for n in (1, 2048))
    program = jax.jit(matmul, static_argnums=2).lower(x, weight, "float32").compile()
    assert program.memory_analysis().temp_size_in_bytes < weight.size / 8
