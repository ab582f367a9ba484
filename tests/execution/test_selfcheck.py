"""A kernel that is wrong never serves, and `cbjax check` says so."""

import json
import threading
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.bench.shapes import one_of_each_kind, shape
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import declared_shapes
from cbjax.execution import selfcheck
from cbjax.models.decoder import Decoder
from cbjax.parallel.meshes import choose_mesh
from cbjax.planning.backends import PackedWeights
from cbjax.planning.resolve import resolve
from cbjax.utils.allocator import FreeMemory
from cbjax_kernels import Packed, attention_backend
from cbjax_kernels.attention.xla import XlaAttention
from cbjax_kernels.cards import Card
from cbjax_kernels.matmuls.xla import XlaMatmul
from tests.helpers import card, command, decoder_config, exactly, random_prompts
from tests.kernels.cards import posing_as
from tests.programs import unshared

pytestmark = pytest.mark.newest_jax

PROMPTS = random_prompts([3, 9])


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
    ("kind", "cause"),
    [
        (ShortSighted, "mixed attention with heads of 12 failed its self-check with an error of"),
        (ReadsUnusedSlots, "prefill attention with heads of 12 failed its self-check with NaN"),
        (DoesNotCompile, "failed its self-check with NotImplementedError: no such layout;"),
    ],
    ids=["wrong", "nan", "raises"],
)
def test_a_faulty_kernel_gives_way_to_xla_with_a_warning(llama, as_mosaic, caplog, kind, cause):
    as_mosaic(kind)
    with llama.engine() as engine:
        assert engine.config.attention == "xla"
        llama.check_greedy(engine.generate(PROMPTS, exactly([4, 4])), [4, 4])
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert cause in warning.message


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
    has_begun, runs, load = threading.Event(), [], cbjax.engine.startup.load_weights

    def run(trial, device):
        runs.append(trial.name)
        has_begun.set()
        return selfcheck.Verdict(0, None)

    monkeypatch.setattr(selfcheck.Trial, "run", run)
    monkeypatch.setattr(
        cbjax.engine.startup, "load_weights", lambda *x: has_begun.wait(60) and load(*x)
    )
    llama.engine().close()
    assert runs == [f"{kind} attention with heads of 12" for kind in ("mixed", "prefill")]


def test_every_kernel_of_a_plan_has_a_trial(monkeypatch):
    monkeypatch.setattr("jax.__version_info__", (0, 11, 2))
    device, mesh = card("H100", "9.0"), choose_mesh(None, 1)
    monkeypatch.setattr("cbjax_kernels.cards.Card.of", mock.Mock(return_value=Card.of(device)))

    def trials(model, packed=None, **options):
        plan = resolve(
            cbjax.EngineConfig(**options), model, device, FreeMemory.unsplit(2**36), packed=packed
        )
        return list(selfcheck.trials(model, plan, mesh))

    found = [
        (x.part, x.case.spec.head_dim, x.case.spec.window) for x in trials(shape("Gemma 4 31B"))
    ]
    assert found == [(0, 256, 300)] * 2 + [(1, 512, None)] * 2
    hybrid = shape("Qwen3.5-9B", model_type="qwen3_5_moe_text")
    assert [x.part for x in trials(hybrid)] == [0, 0, "recurrence", *["experts"] * 4]
    assert [x.case.tokens for x in trials(hybrid, attention="xla", max_batch_tokens=8)] == [16]
    assert all(x.case.sinks for x in trials(shape("gpt-oss-20b"), experts="xla"))

    shapes = declared_shapes(Checkpoint(hybrid), "bfloat16", "fp8")
    packed = trials(hybrid, PackedWeights.of(shapes, mesh), kv_dtype="float8_e4m3fn")
    assert [x.part for x in packed] == [0, 0, "recurrence", *["experts"] * 4, *["matmul"] * 5]
    assert packed[0].case.fp8 and packed[0].backend.fp8
    assert all(packed[3].case.packing)


@pytest.mark.slow
@pytest.mark.interprets
def test_the_real_kernels_pass_it_and_a_planted_fault_does_not(caplog):
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "head_dim": 64}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "moe_intermediate_size": 64}
    config = decoder_config("qwen3_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    model, options = Decoder(config, "bfloat16", nnx.Rngs(0)), {"token_buckets": (8,)}
    with posing_as("sm_89"), cbjax.Engine(model, page_size=64, **options) as engine:
        assert (engine.config.attention, engine.config.experts) == ("mosaic", "mosaic")
    assert not caplog.records
    # V's unused rows are no longer zeroed.
    planted = mock.patch("cbjax_kernels.attention.mosaic.decode.zero_rows_outside")
    with planted, posing_as("sm_89"), cbjax.Engine(model, page_size=64, **options) as engine:
        assert (engine.config.attention, engine.config.experts) == ("xla", "mosaic")
    assert "self-check with NaN" in caplog.text


@pytest.mark.slow
@pytest.mark.interprets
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
    assert (report["ok"], report["kernels"], report["problems"]) == (True, {"attention": "xla"}, [])
    assert all(0 < error < 1e-5 for error in report["kernel_errors"].values())
    assert all(0 < x["error"] < 1e-4 for x in report["engine_errors"].values())
    assert len(report["kernel_errors"]) == len(report["engine_errors"]) == 2
    assert 0 < report["speed"]["roofline_share"] < 1


@pytest.mark.slow
def test_the_command_fails_for_a_wrong_kernel_and_for_a_wrong_engine(as_mosaic, monkeypatch):
    as_mosaic(ShortSighted)
    write = cbjax.execution.steps.write_kv
    monkeypatch.setattr(
        "cbjax.execution.steps.write_kv", lambda kv, k, v, *at: write(kv, k, jnp.flip(v, 1), *at)
    )
    with unshared():
        report = command("check", "tiny", "--no-speed", "--dtype=bfloat16", status=1).stdout
    assert "FAILED: mixed attention with heads of 32 failed its self-check" in report
    assert "FAILED: the engine: its outputs' logprobs are off" in report


@pytest.mark.slow
def test_the_command_passes_with_weights_and_kv_in_fp8():
    flags = "--quantization=fp8", "--kv-dtype=float8_e4m3fn", "--no-speed", "--json"
    report = json.loads(command("check", "tiny", *flags).stdout)
    assert (report["ok"], report["kernels"]) == (True, {"attention": "xla", "matmul": "xla"})
