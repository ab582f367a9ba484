"""`cbjax bench`: its arithmetic, its reports and its refusals. Nothing here judges a time."""

import json
import os
import subprocess
import sys
from itertools import combinations, product

import numpy as np
import pytest
from typer.testing import CliRunner

import cbjax
from cbjax.bench import kernels
from cbjax.bench.results import SampleTiming, summarize
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import shape
from cbjax.bench.workloads import WORKLOADS, BenchRequest, LengthRange, Workload
from cbjax.cli import app
from cbjax_kernels import AttentionSpec
from tests.helpers import QUICK_COMPILES

H200 = Machine("gpu", "H200", "bfloat16", bandwidth=4.3e12, matmul_rate=790e12)
LIMITS = "--bandwidth=1e10", "--matmul-rate=1e11"
SMALL = "--page-size=4", "--token-buckets=32", "--max-batch-requests=8", "--requests=3"
SMALL += "--prompt-tokens=10", "--new-tokens=5"


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("name", "published"), [("few", 2783), ("many", 31225), ("ragged", 15461), ("longer", 6991)]
)
def test_the_roofline_is_that_of_the_targets(name, published):
    """Those were worked out for other draws of the same lengths."""
    workload = WORKLOADS[name]
    tokens = sum(new for _, new in workload.lengths())
    seconds = H200.least_seconds(shape("Llama-3.1-8B"), workload)
    assert tokens / seconds == pytest.approx(published, rel=0.03 if name == "ragged" else 0.005)


def test_the_roofline_reads_only_a_window_and_computes_shared_tokens_once():
    model = shape("tiny", model_type="mistral", sliding_window=100)
    weights, head = 2 * (128 * (256 + 128 + 3 * 384) + 2 * 128), 4096 * 128
    workload = Workload(3, LengthRange(50, 50), LengthRange(11, 11), shared_prefix=200, n=2)
    reading = 11 * (weights + head) + 3 * 2 * 10 * 100 * 2 * 2 * 2 * 32
    assert Machine("", "", "float32", 4, 1e30).least_seconds(model, workload) == reading
    operations = 2 * weights * (200 + 150 + 66) + 2 * head * 66
    assert Machine("", "", "float32", 1e30, 1).least_seconds(model, workload) == operations
    assert Machine("", "", "float32", 4, 1e30, 2).least_seconds(model, workload) == reading / 2


def test_the_roofline_reads_the_experts_that_rows_choose_and_computes_each_tokens_own():
    model = shape("tiny", model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    others, expert, head = 128 * (256 + 128 + 8 + 2), 3 * 128 * 384, 4096 * 128
    workload = Workload(3, LengthRange(1, 1), LengthRange(1, 1))
    touched = np.mean(
        [len({*a, *b, *c}) for a, b, c in product(combinations(range(8), 2), repeat=3)]
    )
    reading = Machine("", "", "float32", 4, 1e30).least_seconds(model, workload)
    assert reading == pytest.approx(2 * (others + touched * expert) + head)
    operations = Machine("", "", "float32", 1e30, 1).least_seconds(model, workload)
    assert operations == pytest.approx(2 * 2 * (others + 2 * expert) * 6 + 2 * head * 3)


def test_the_roofline_reads_and_writes_recurrent_states():
    def bytes_for(requests):
        workload = Workload(requests, LengthRange(9, 9), LengthRange(2, 2))
        return Machine("", "", "bfloat16", 1, 1e30).least_seconds(shape("Qwen3.5-9B"), workload)

    kv, state = 8 * 10 * 2 * 4 * 256 * 2, 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert bytes_for(2) - bytes_for(1) == kv + 2 * state


def test_runs_share_lengths_and_requests_share_only_their_prefix():
    workload = Workload(40, LengthRange(3, 5), LengthRange(1, 9), shared_prefix=6)
    first, second = workload.jobs(1000, run=0), workload.jobs(1000, run=1)
    assert [(len(p), new) for p, new in first] == [(len(p), new) for p, new in second]
    assert {len(job.prompt) for job in first} == {9, 10, 11}
    assert len({tuple(job.prompt[:6]) for job in first + second}) == 2
    assert len({tuple(job.prompt) for job in first}) == 40


def test_latencies_are_over_samples_and_a_short_run_does_not_count():
    outputs, jobs = (
        [SampleTiming(3, 1, 5), SampleTiming(5, 3, 19), SampleTiming(1, 2, 2)],
        [3, 5, 1],
    )
    summary = summarize(outputs, [BenchRequest([], new) for new in jobs], n=1)
    assert (summary["first_token"][0], summary["between_tokens"][0]) == (2, 3)
    with pytest.raises(ValueError, match="9 tokens where 18 were due"):
        summarize(outputs, [BenchRequest([], new) for new in jobs], n=2)


def test_a_report_as_a_table_as_json_and_as_a_trace(llama, tmp_path):
    path, traces = tmp_path / "report.json", tmp_path / "traces"
    table = bench(llama.folder, *SMALL, *LIMITS, "--json", path, "--profile", traces)
    report = json.loads(path.read_text())
    (row,) = report["rows"]
    assert row["output_tokens"] == 15
    assert row["tokens_per_second"] == 15 / row["seconds"]
    assert row["roofline_share"] == report["rooflines"]["few"] / row["seconds"]
    assert row["padding"] == pytest.approx(1 - (30 + 4 * 3) / (32 + 4 * 8))
    assert 0 < 5 * (row["host_per_step"] + row["dispatch_per_step"]) < row["seconds"]
    assert 0 < row["first_token"][0] < row["seconds"]
    assert "real weights, float32 on cpu (10 GB/s, 100 GFLOP/s)" in table
    assert table.splitlines()[-1].split()[:4] == [
        *("few", "cbjax", "(llvm)"),
        f"{row['tokens_per_second']:,.1f}",
    ]
    assert list(traces.glob("few/**/*.xplane.pb"))


def test_a_workload_that_fails_costs_no_other_its_row(llama, tmp_path):
    path, names = tmp_path / "report.json", ("--workload=few", "--workload=small-pool")
    with pytest.raises(ValueError, match=r"^few on cbjax: .*kv_cache_bytes is 1"):
        bench(llama.folder, *SMALL, *LIMITS, *names, "--kv-cache-bytes=1", "--json", path)
    failed, done = json.loads(path.read_text())["rows"]
    assert (failed.keys(), done["output_tokens"]) == ({"workload", "engine", "error"}, 15)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--workload=lots", "no workload 'lots'; use suite, few"),
        ("--new-tokens=9-3", "--new-tokens '9-3': give a length"),
        ("--prompt-tokens=0", "--prompt-tokens '0': give a length"),
        ("--new-tokens=131072", "up to 131200 tokens, but the limit is 131072"),
        ("--pool-tokens=100", "the limit is 100"),
        ("--top-p=0.9", "need a --temperature"),
        ("--temperature=-1", "temperature must be"),
        ("--compare=tgi", "transformers, generate, vllm, openvino, not 'tgi'"),
        ("--compare=vllm --vllm-python=/no/python", "/no/python, which is not a program"),
        ("--compare=vllm --vllm-python=false", "false has no vLLM"),
        ("--vllm-python=python", "need --compare vllm"),
        ("--compare=generate --tensor-parallel=2", "generate runs on one device"),
        ("--kernels --tensor-parallel=2", "--kernels times one device"),
        ("--tensor-parallel=64", "tensor_parallel is 64, but JAX has only"),
        ('--config-overrides={"depth": 2}', "depth"),
        ("--kernels --n=2", "--kernels has its own cases"),
        ("--json=/no/such/folder/report.json", "/no/such/folder"),
    ],
)
def test_bad_options_are_refused_before_any_weights_are_made(flag, message):
    flags = [flag] if "{" in flag else flag.split()
    with pytest.raises((ValueError, OSError), match=message):
        bench("Gemma 3 27B", *flags)


def test_a_kernels_work_is_its_bytes_or_its_causal_operations():
    spec = AttentionSpec(8, 4, 128, 1.0)
    work = {(case.kind, case.name): case.work(spec, 2) for case in kernels.cases(1)}
    assert work["decode", "1 x 32768 + 63 x 512"] == (32768 + 63 * 512) * 4096
    assert work["prefill", "4 x 4096"] == 4 * (4096**2 // 2) * 4 * 4096
    assert work["chunk", "1 x 16384"] == (2048 * 14336 + 2048**2 // 2) * 4 * 4096


@pytest.mark.slow
def test_the_kernel_benchmark_runs(monkeypatch):
    few = [case for case in kernels.cases(128) if case.name in ("1 x 256 + 63 x 4", "1 x 128")]
    monkeypatch.setattr(kernels, "cases", lambda shrink: few)
    monkeypatch.setattr(kernels, "LAYERS", 2)
    report = json.loads(bench("tiny", "--kernels", "--json=-"))
    assert [(row["kind"], row["kernel"]) for row in report["rows"]] == [
        *[("decode", "llvm"), ("prefill", "llvm"), ("prefill", "dense xla"), ("chunk", "llvm")]
    ]
    assert all(row["share"] > 0 for row in report["rows"])


@pytest.mark.slow
def test_the_peers_do_the_same_work(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("XLA_FLAGS", QUICK_COMPILES)
    peers = "--compare=transformers", "--compare=generate"
    work = "--new-tokens=2-9", "--n=2", "--temperature=1", "--pool-tokens=2048"
    report = json.loads(bench("tiny", *SMALL, *LIMITS, *peers, *work, "--json=-"))
    due = 2 * sum(new for _, new in Workload(3, LengthRange(10, 10), LengthRange(2, 9)).lengths())
    made = {row["engine"]: row["output_tokens"] for row in report["rows"]}
    assert made == {"cbjax": due, "transformers": due, "generate": due}


@pytest.mark.slow
@pytest.mark.parametrize("weights", [(), ("--random-weights",)], ids=["real", "random"])
def test_a_model_is_timed_on_several_devices(llama, quick_processes, weights):
    line = [sys.executable, "-m", "cbjax", "bench", llama.folder, *SMALL, *LIMITS, *weights]
    line += ["--tensor-parallel=2", "--pool-tokens=64", "--json=-"]
    two_devices = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    report = json.loads(subprocess.check_output(line, env=two_devices))
    assert (report["machine"]["devices"], report["rows"][0]["output_tokens"]) == (2, 15)


def test_a_workload_of_real_text_reports_tokens_a_step(llama, tmp_path):
    model = cbjax.load_model(llama.folder)
    model.lm_head.weight[...] *= 0  # So that it repeats itself.
    cbjax.save_model(model, tmp_path)
    flags = "--workload=rollouts", "--requests=1", "--n=1", "--new-tokens=100", "--temperature=0"
    report = json.loads(
        bench(tmp_path, *flags, *LIMITS, *SMALL[:3], "--speculation=ngram", "--json=-")
    )
    (prompt,) = report["workloads"]["rollouts"]["prompts"]
    assert "Write a story about the tides." in llama.tokenizer.decode(prompt)
    assert report["rows"][0]["tokens_per_step"] > 1.5
    with pytest.raises(ValueError, match="needs real weights"):
        bench("tiny", *flags)
