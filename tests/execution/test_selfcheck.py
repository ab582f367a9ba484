"""A kernel that is wrong never serves, and `cbjax check` says so."""

import dataclasses
import json
import re
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.bench.shapes import Subject, one_of_each_kind, shape, with_vocabulary
from cbjax.check.dumps import Launches
from cbjax.check.targets import absent_cards, shapes_like
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import declared_shapes
from cbjax.engine import startup
from cbjax.execution import selfcheck
from cbjax.execution.graph_loops import LoopCase
from cbjax.models.decoder import Decoder
from cbjax.parallel.meshes import choose_mesh
from cbjax.planning.backends import PackedWeights
from cbjax.planning.defaults import COMMAND_BUFFERS, GPU, GRAPH_COMMANDS
from cbjax.planning.resolve import resolve
from cbjax.utils.allocator import FreeMemory
from cbjax_kernels import (
    AttentionSpec,
    ExpertSpec,
    MatmulSpec,
    Packed,
    Packing,
    attention_backend,
    expert_backend,
    matmul_backend,
)
from cbjax_kernels.attention.selfcheck import attention_cases
from cbjax_kernels.attention.xla import XlaAttention
from cbjax_kernels.cards import Card
from cbjax_kernels.comparison import on_few_multiprocessors
from cbjax_kernels.experts.selfcheck import expert_cases
from cbjax_kernels.matmuls.selfcheck import matmul_cases
from cbjax_kernels.matmuls.xla import XlaMatmul
from cbjax_kernels.packed import MXFP4
from tests.helpers import card, command, decoder_config, exactly, random_prompts, runner_of
from tests.kernels.cards import posing_as, simulated
from tests.pictures import TinyVision
from tests.verdicts import unshared

pytestmark = pytest.mark.newest_jax

PROMPTS = random_prompts([3, 9])
ON_A_CPU = {"attention": "llvm", "matmul": "llvm"}
IN_GRAPHS = {COMMAND_BUFFERS: GRAPH_COMMANDS}  # A GPU's default, which a CPU ignores.


class Healthy(XlaAttention):
    """Stands in for the Mosaic GPU kernels."""


class ShortSighted(XlaAttention):
    def plan_decode(self, spec, rows, width=1):
        return super().plan_decode(spec, rows._replace(kv_lens=rows.kv_lens - 1), width)


class ReadsUnusedSlots(XlaAttention):
    def plan_prefill(self, spec, rows, tokens):
        attend = super().plan_prefill(spec, rows, tokens)
        return lambda q, k, v, sinks=None: attend(q, k, v, sinks) + 0 * v[-1, :, None]


class DoesNotCompile(XlaAttention):
    def plan_ragged(self, spec, rows, tokens):
        raise NotImplementedError("no such layout\nand a long trace")


@pytest.fixture
def as_mosaic(monkeypatch):
    """Makes a subclass of the XLA back end the one that is called mosaic."""

    def install(kind):
        def backend(name, device, fp8):
            xla = attention_backend("xla", device)
            return kind(xla.decode, xla.ragged) if name == "mosaic" else xla

        monkeypatch.setattr("cbjax.planning.backends.attention_backend", backend)
        monkeypatch.setattr("cbjax.planning.backends.mosaic_obstacle", lambda device, dtype: None)

    return install


@pytest.mark.parametrize(
    ("kind", "cause", "serving"),
    [
        (ShortSighted, "decode attention .* self-check with an error of", ("xla", "mosaic")),
        (ReadsUnusedSlots, "prefill attention .* self-check with NaN", ("mosaic", "xla")),
        (DoesNotCompile, "ragged .* NotImplementedError: no such layout;", ("mosaic", "xla")),
    ],
    ids=["wrong", "nan", "raises"],
)
def test_a_faulty_kernel_alone_gives_way_to_xla(llama, as_mosaic, caplog, kind, cause, serving):
    as_mosaic(kind)
    with llama.engine() as engine:
        assert engine.config.attention == "auto"
        llama.check_greedy(engine.generate(PROMPTS, exactly([4, 4])), [4, 4])
        (backend,) = runner_of(engine).programs.builder.backends.attention
    names = {kind: "mosaic", XlaAttention: "xla"}
    assert (names[type(backend.decode)], names[type(backend.ragged)]) == serving
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert re.search(cause, warning.message)


def test_it_compiles_with_the_engines_options_and_no_autotuning(llama, as_mosaic):
    as_mosaic(Healthy)
    options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 4}
    compile_ = jax.stages.Lowered.compile
    with mock.patch.object(
        jax.stages.Lowered, "compile", autospec=True, side_effect=compile_
    ) as spy:
        llama.engine(compiler_options=options).close()
    # The first compile only tries the options out.
    given = [call.args[1] for call in spy.call_args_list[1:]]
    assert given == [options | {"xla_gpu_autotune_level": 0}] * 3


def with_side_effect(effect):
    """A back end whose ragged kernel calls `effect` while it runs."""

    class Kind(XlaAttention):
        def plan_ragged(self, spec, rows, tokens):
            def run(lengths):
                effect()
                return lengths

            q_lens = jax.pure_callback(run, rows.q_lens, rows.q_lens)
            return super().plan_ragged(spec, rows._replace(q_lens=q_lens), tokens)

    return Kind


def test_a_kernel_that_hangs_is_named_at_once_with_the_way_out(
    llama, as_mosaic, monkeypatch, caplog
):
    """The load is stuck behind the kernel, until the log has the news."""
    is_over, load = threading.Event(), cbjax.engine.incoming_weights.load_weights
    as_mosaic(with_side_effect(lambda: is_over.wait(60)))
    monkeypatch.setattr("cbjax.execution.trial.HANG_SECONDS", 2)
    monkeypatch.setattr(caplog.handler, "flush", is_over.set)
    monkeypatch.setattr(
        cbjax.engine.incoming_weights, "load_weights", lambda *x: is_over.wait(60) and load(*x)
    )
    news = "ragged attention with heads of 12 has hung .* new process with attention='xla'"
    with pytest.raises(RuntimeError, match=news):
        llama.engine()
    assert re.search(news, caplog.text)


@pytest.fixture
def crashing_kernel(as_mosaic, monkeypatch):
    """As on a card, all later work on the device fails too, including the load."""
    has_crashed = threading.Event()

    def crash():
        has_crashed.set()
        raise ValueError("CUDA_ERROR_ILLEGAL_ADDRESS")

    def use_the_device(*arguments):
        if has_crashed.is_set():
            raise jax.errors.JaxRuntimeError("INTERNAL: failed to copy to the device")

    as_mosaic(with_side_effect(crash))
    monkeypatch.setattr("cbjax.execution.trial._finish_queued_work", use_the_device)
    monkeypatch.setattr(
        cbjax.engine.incoming_weights,
        "load_weights",
        lambda *_: has_crashed.wait(60) and use_the_device(),
    )


CRASH = "ragged attention with heads of .* crashed the device .* new process with attention='xla'"


def test_a_kernel_that_crashes_is_named_in_place_of_the_loads_error(llama, crashing_kernel):
    with pytest.raises(RuntimeError, match=CRASH):
        llama.engine()


def test_the_command_reports_a_crash_and_stops(crashing_kernel):
    report = json.loads(command("check", "tiny", "--json", status=1).stdout)
    (problem,) = report["problems"]
    assert re.search(CRASH, problem)


def test_a_kernel_that_fails_and_leaves_the_device_usable_gives_way_to_xla(
    llama, as_mosaic, caplog
):
    as_mosaic(with_side_effect(lambda: 1 / 0))
    with llama.engine() as engine:
        llama.check_greedy(engine.generate(PROMPTS, exactly([4, 4])), [4, 4])
    assert "XLA replaces a kernel, since ragged attention" in caplog.text


@pytest.fixture
def loops_end_early_in_graphs(monkeypatch):
    compare = LoopCase.compare

    def one_pass_at_most(case, backend, rows, rotation, passes, expected):
        return compare(case, backend, rows, rotation, jnp.minimum(passes, 1), expected)

    monkeypatch.setattr(LoopCase, "compare", one_pass_at_most)


def test_loops_stay_in_graphs_if_they_pass_their_trial(llama, caplog):
    with caplog.at_level("INFO", "cbjax"), llama.engine(compiler_options=IN_GRAPHS) as engine:
        assert "WHILE" in engine.config.compiler_options[COMMAND_BUFFERS]
    assert "checking a loop inside a CUDA graph" in caplog.messages


def test_loops_that_fail_their_trial_leave_the_graphs_and_the_kernels_stay(
    llama, as_mosaic, loops_end_early_in_graphs, caplog
):
    as_mosaic(Healthy)
    run = selfcheck.Trial.run
    with (
        mock.patch.object(selfcheck.Trial, "run", autospec=True, side_effect=run) as spy,
        llama.engine(compiler_options=IN_GRAPHS) as engine,
    ):
        assert engine.config.attention == "mosaic"
        commands = engine.config.compiler_options[COMMAND_BUFFERS]
    assert "FUSION" in commands and "WHILE" not in commands
    assert spy.call_args.args[2][COMMAND_BUFFERS] == commands
    (warning,) = caplog.messages
    assert warning.startswith("loops run outside CUDA graphs, since a loop inside")


def test_loops_that_the_user_put_in_graphs_are_refused_if_they_fail(
    llama, loops_end_early_in_graphs
):
    with pytest.raises(ValueError, match=r"failed its self-check .* take WHILE out of"):
        llama.engine(compiler_options={COMMAND_BUFFERS: "FUSION,WHILE"})


@pytest.mark.slow
@pytest.mark.compiles
def test_the_loops_trial_is_a_cuda_graph_with_a_cublas_call_in_its_loop(tmp_path):
    case, options = LoopCase(), {"xla_gpu_autotune_level": 0, "xla_dump_to": str(tmp_path)}
    with absent_cards("sm_90") as mesh:
        lowered = case.program(None).lower(*shapes_like(case.inputs(), mesh))
        text = lowered.compile(GPU.compiler_options | options).as_text()
    assert Launches.read(tmp_path)[:3] == (1, 0, 0)
    assert all(name in text for name in (" while(", " conditional(", "__cublas"))


def test_each_start_checks_anew_and_a_kernel_that_was_asked_for_raises(llama, as_mosaic, caplog):
    as_mosaic(Healthy)
    with llama.engine(attention="mosaic") as engine:
        assert engine.config.attention == "mosaic"
    assert not caplog.records
    edit = mock.patch.object(Healthy, "plan_ragged", DoesNotCompile.plan_ragged)
    with edit, pytest.raises(ValueError, match=r"no such layout; use attention='xla'"):
        llama.engine(attention="mosaic")


def test_it_runs_once_and_while_the_weights_load(llama, as_mosaic, monkeypatch):
    as_mosaic(Healthy)
    has_begun, runs, load = threading.Event(), [], cbjax.engine.incoming_weights.load_weights

    def run(trial, device, options):
        runs.append(trial.name)
        has_begun.set()
        return selfcheck.Verdict(0, None)

    monkeypatch.setattr(selfcheck.Trial, "run", run)
    monkeypatch.setattr(
        cbjax.engine.incoming_weights, "load_weights", lambda *x: has_begun.wait(60) and load(*x)
    )
    llama.engine().close()
    kinds = "decode", "ragged", "prefill"
    assert runs == [f"{kind} attention with heads of 12" for kind in kinds]


def test_every_kernel_of_a_plan_has_a_trial(monkeypatch):
    monkeypatch.setattr("jax.__version_info__", (0, 11, 2))
    device, mesh = card("H100", "9.0"), choose_mesh(None, 1)
    monkeypatch.setattr("cbjax_kernels.cards.Card.of", mock.Mock(return_value=Card.of(device)))

    def trials(model, packed=None, **options):
        plan = resolve(
            cbjax.EngineConfig(**options), model, device, FreeMemory.unsplit(2**36), packed=packed
        )
        return [x for x in selfcheck.trials(model, plan, mesh) if x.backend_name == "mosaic"]

    found = [(x.part, x.case.spec.head_dim) for x in trials(shape("Gemma 4 31B"))]
    kernels = "decode", "ragged", "ragged"
    assert found == [((0, x), 256) for x in kernels] + [((1, x), 512) for x in kernels]
    mixers = [*((0, kernel) for kernel in kernels), "recurrence"]
    hybrid = shape("Qwen3.5-9B", model_type="qwen3_5_moe_text")
    assert [x.part for x in trials(hybrid)] == [*mixers, *["experts"] * 4]
    assert [x.case.tokens for x in trials(hybrid, attention="xla", max_batch_tokens=8)] == [16]
    assert all(x.case.sinks for x in trials(shape("gpt-oss-20b"), experts="xla"))

    shapes = declared_shapes(Checkpoint(hybrid), "bfloat16", "fp8")
    packed = trials(hybrid, PackedWeights.of(shapes, mesh), kv_dtype="float8_e4m3fn")
    assert [x.part for x in packed] == [*mixers, *["experts"] * 4, *["matmul"] * 5]
    assert packed[0].case.fp8 and packed[0].backend.fp8
    assert all(packed[4].case.packing)


@pytest.mark.slow
@pytest.mark.simulates
def test_a_fault_in_the_real_decode_kernel_leaves_the_other_kernels_serving(caplog):
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "head_dim": 64}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "moe_intermediate_size": 64}
    config = decoder_config("qwen3_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    model = Decoder(config, "bfloat16", nnx.Rngs(0))
    # V's unused rows are no longer zeroed.
    planted = mock.patch("cbjax_kernels.attention.mosaic.decode.zero_rows_outside")
    with (
        planted,
        posing_as("sm_89") as simulation,
        cbjax.Engine(model, token_buckets=(8,), max_model_len=64) as engine,
    ):
        simulation.launches.clear()
        completions = engine.generate(PROMPTS, exactly([2, 2]))
    assert [c.finish_reason for c in completions] == ["length"] * 2
    assert set(simulation.launches) == {"ragged_kernel", "grouped_kernel"}
    assert "decode attention with heads of 64 failed its self-check with NaN" in caplog.text


@pytest.mark.slow
@pytest.mark.simulates
@pytest.mark.whole_matrix
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen3-30B-A3B", {"quantization": "fp8", "kv_dtype": "float8_e4m3fn"}),
        ("Qwen3.5-9B", {"dtype": "float16", "quantization": "fp8", "speculation": "ngram"}),
        ("gpt-oss-20b", {}),
        ("Gemma 4 31B", {}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_kernels_of_published_shapes_pass_it(architecture, name, options):
    checkpoint = Subject(name, True, {}).open()
    layers = with_vocabulary(one_of_each_kind(checkpoint.config), 256)
    checkpoint = Checkpoint(layers, quantization=checkpoint.quantization)
    with posing_as(architecture):
        setup = startup.prepare(checkpoint, cbjax.EngineConfig(max_model_len=256, **options))
        plan = setup.forecast()
        assert set(plan.kernels.summary.values()) == {"mosaic"}
        assert selfcheck.SelfCheck(layers, setup.mesh).local_faults(plan) == {}


FP8_BLOCKS = Packing("fp8", 128)
RINGS = {
    "decode": attention_cases(AttentionSpec(8, 4, 64, 1), "bfloat16", False, 64, 64, True)[:1],
    "fp8-decode": attention_cases(
        AttentionSpec(1, 4, 128, 1), "bfloat16", False, 64, 128, True, fp8=True
    )[:1],
    "experts": expert_cases(ExpertSpec(128, 8, 768), 2048, "bfloat16", False, [16]),
    "fp8-experts": expert_cases(
        ExpertSpec(128, 8, 768), 2048, "bfloat16", False, [16], (FP8_BLOCKS, FP8_BLOCKS)
    ),
    "mxfp4-experts": expert_cases(
        ExpertSpec(32, 4, 2880), 2048, "bfloat16", False, [16], (MXFP4, MXFP4)
    ),
    "matmul": matmul_cases(MatmulSpec(4096, 4096, FP8_BLOCKS), "bfloat16"),
}


@pytest.mark.slow
@pytest.mark.simulates
@pytest.mark.parametrize("name", RINGS)
def test_it_sees_a_fault_in_the_refill_of_a_ring(name):
    from cbjax_kernels.mosaic.copies import Pipeline

    take = Pipeline.take

    def take_and_refill_with_the_first_pass(ring, index, part):
        stale = dataclasses.replace(ring, copies=lambda _, *where: ring.copies(ring.lo, *where))
        return take(stale, index, part)

    backend = {"decode": attention_backend, "experts": expert_backend, "matmul": matmul_backend}
    options = {"fp8": True} if name == "fp8-decode" else {}
    planted = mock.patch.object(Pipeline, "take", take_and_refill_with_the_first_pass)
    with planted, simulated("sm_90"):
        mosaic = backend[name.split("-")[-1]]("mosaic", card("H100", "9.0"), **options)
        assert all(case.error(on_few_multiprocessors(mosaic)) > 0.1 for case in RINGS[name])


@pytest.mark.slow
@pytest.mark.simulates
def test_a_packed_engine_with_fp8_kv_runs_on_hoppers_kernels_as_on_xla(monkeypatch):
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "head_dim": 64}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "moe_intermediate_size": 64}
    config = decoder_config("qwen3_moe", num_experts=2, num_experts_per_tok=2, **sizes)
    options = {"quantization": "fp8", "kv_dtype": "float8_e4m3fn", "token_buckets": (8,)}
    monkeypatch.setattr(selfcheck, "trials", lambda *_: [])  # The kernels have tests of their own.

    def logprobs(backend):
        options.update(attention=backend, experts=backend, matmul=backend, page_size=64)
        with cbjax.Engine(Decoder(config, "bfloat16", nnx.Rngs(0)), **options) as engine:
            return np.array(engine.score([[5]], PROMPTS[1:])[0].logprobs)

    expected = logprobs("xla")
    with posing_as("sm_90"):
        found = logprobs("mosaic")
    assert np.abs(found - expected).max() < 0.05 * expected.std()


def test_a_faulty_matmul_kernel_gives_way_to_xla(llama, as_mosaic, monkeypatch, caplog):
    class IgnoresScales(XlaMatmul):
        def run(self, x, weight, dtype):
            return super().run(x, Packed(weight.values, jnp.ones_like(weight.scales)), dtype)

    as_mosaic(Healthy)
    backends = {"xla": XlaMatmul(), "mosaic": IgnoresScales()}
    monkeypatch.setattr("cbjax.planning.backends.matmul_backend", lambda name, *_: backends[name])
    with llama.engine(quantization="fp8", attention="xla") as engine:
        assert engine.config.matmul == "xla"
    assert "the matmul in FP8" in caplog.text


def test_one_layer_of_each_kind_keeps_the_owners_of_reused_kv():
    layers = one_of_each_kind(shape("Gemma 4 E2B")).layers
    found = [(layer.attention.window, layer.kv_from) for layer in layers]
    assert found == [(512, None), (None, None), (512, 0), (None, 1)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target=sm_75"], "--target takes one of sm_80, "),
        (["--tensor-parallel=2"], "add --no-speed"),
        (["--attention=mosaic"], "need an NVIDIA GPU"),
    ],
)
def test_the_command_refuses_what_it_cannot_check(flags, message):
    with pytest.raises(ValueError, match=message):
        command("check", "tiny", *flags)


@pytest.mark.slow
def test_the_command_passes_on_this_device_and_measures_a_speed():
    report = json.loads(command("check", "tiny", "--json", "--token-buckets=512").stdout)
    assert (report["ok"], report["kernels"], report["problems"]) == (True, ON_A_CPU, [])
    assert all(0 < error < 1e-5 for error in report["kernel_errors"].values())
    assert all(0 < x["error"] < 1e-4 for x in report["engine_errors"].values())
    assert (len(report["kernel_errors"]), len(report["engine_errors"])) == (4, 2)
    assert 0 < report["speed"]["roofline_share"] < 1


@pytest.mark.slow
def test_the_command_fails_for_a_wrong_kernel_and_for_a_wrong_engine(as_mosaic, monkeypatch):
    as_mosaic(ShortSighted)
    write = cbjax.execution.layer_ops.write_kv
    monkeypatch.setattr(
        "cbjax.execution.layer_ops.write_kv",
        lambda kv, k, v, *at: write(kv, k, jnp.flip(v, 1), *at),
    )
    with unshared():
        report = command("check", "tiny", "--no-speed", "--dtype=bfloat16", status=1).stdout
    assert "FAILED: decode attention with heads of 32 failed its self-check" in report
    assert "FAILED: the engine: its outputs' logprobs are off" in report


@pytest.mark.slow
def test_the_command_takes_a_classifier_and_a_vision_tower(tmp_path):
    classifier = '--config-overrides={"architectures": ["LlamaForSequenceClassification"]}'
    for arguments in ("tiny", classifier), (TinyVision(tmp_path, "qwen3_vl").folder, "--vision"):
        assert json.loads(command("check", *arguments, "--json").stdout)["ok"]


@pytest.mark.slow
def test_the_command_passes_with_weights_and_kv_in_fp8():
    flags = "--quantization=fp8", "--kv-dtype=float8_e4m3fn", "--no-speed", "--json"
    report = json.loads(command("check", "tiny", *flags).stdout)
    assert (report["ok"], report["kernels"]) == (True, ON_A_CPU)
