"""The package as users install it, and the scripts beside it."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_processes")]

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def test_it_generates_text_when_installed_elsewhere_without_pytorch(llama, engine, tmp_path):
    uv = pytest.importorskip("uv", reason="needs uv, which installs in seconds").find_uv_bin()
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, command = (tmp_path / "venv" / "bin" / name for name in ("python", "cbjax"))
    run(python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    installed = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in installed if "dist-info" not in name} == {"cbjax", "cbjax_kernels"}

    (expected,) = engine.generate([{"role": "user", "content": "hi"}], max_new_tokens=12)
    assert expected.text
    outside = {"cwd": tmp_path, "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}}
    for source in wheel, f"git+{ROOT.resolve().as_uri()}":
        run(uv, "pip", "install", "-q", "--python", python, source)
        assert "torch" not in run(python, "-m", "pip", "list", "--format=freeze")
        arguments = [command, "generate", llama.folder, "--prompt=hi", "--max-new-tokens=12"]
        result = subprocess.run(arguments, capture_output=True, check=True, **outside)
        assert (result.stdout.decode(), result.stderr) == (expected.text + "\n", b"")
        run(python, "-m", "pip", "uninstall", "-qy", "cbjax")


def script(name, *arguments):
    return run(sys.executable, "-m", f"benchmarks.{name}", *arguments, cwd=ROOT)


def test_the_script_that_fills_the_pool_runs():
    report = script("fill_pool", "--tiny")
    assert re.fullmatch(r"8 requests filled the pool, with [1-9]\d* preemptions\n", report)


def test_the_script_that_times_the_host_runs(llama):
    report = script("time_host", "--tokens=20", "--queue=20", f"--tokenizer={llama.folder}")
    assert [line.split()[0] for line in report.splitlines()] == [
        *["generate,"] * 2,
        *["step,"] * 2,
        "queue:",
    ]


def test_the_script_that_times_experts_runs():
    assert script("time_experts", "layer", "--tiny").count(" ms, ") == 3
    touched = re.search(r"with ([\d.]+) of 128", script("time_experts", "step", "--tiny"))
    assert 8 < float(touched[1]) <= 8 * 8


def test_the_script_that_times_speculation_runs():
    report = script("time_speculation", "--tiny")
    assert re.search(r"ngram: \d+ of \d+ drafts were accepted", report)


def test_the_timing_script_runs():
    report = script("time_steps", "--tiny")
    timed = [line.split()[0] for line in report.splitlines() if " ms" in line]
    assert timed == ["decode", "prefill", "mixed,", *["growth,"] * 3, "idle"]
    tuning = script("time_steps", "--tiny", "--only=tuning")
    assert re.findall(r"level (\d), decode .* ms", tuning) == ["0", "4"]


def check_gpu(tmp_path, stand_in, *parts, **variables):
    """Runs the GPU script with a stand-in for Python, which is the cases of a shell's `case`."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncase "$*" in\n-c*) ;;\n{stand_in}\nesac')
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python), "OUT": str(tmp_path), **variables}
    line = [ROOT / "scripts" / "check_gpu.sh", *parts]
    return subprocess.run(line, env=environment, text=True, capture_output=True, timeout=100)


def test_the_gpu_script_runs_each_test_apart_and_reports_a_failure(tmp_path):
    stand_in = """
        *--collect-only*"tests/test_gpu.py tests/kernels")
            printf 'a.py::x[p q]\\na.py::bad\\na.py::z\\n3 tests' ;;
        *::bad) echo 'its traceback'; exit 1 ;;
        "-m pytest"*) echo 1 passed ;;
        *) echo "ran $* with fraction '$XLA_PYTHON_CLIENT_MEM_FRACTION'" ;;
    """
    result = check_gpu(tmp_path, stand_in)
    assert result.returncode == 1
    for line in "passed: a.py::x[p q]", "status 1: a.py::bad", "its traceback", "passed: a.py::z":
        assert line in result.stdout
    assert "--only decodes with fraction ''" in result.stdout
    assert "--warmup --workload=few" in result.stdout
    assert (tmp_path / "log.txt").read_text() == result.stdout


def test_the_gpu_script_leaves_no_test_running_into_the_timings(tmp_path):
    """The test ignores SIGTERM, as does the child that it starts. Both hold a lock."""
    stand_in = """
        *--collect-only*) echo a.py::hangs ;;
        *::hangs) trap '' TERM; touch "$OUT/began"; flock "$OUT/card" sleep 60 ;;
        *time_steps*) flock -n "$OUT/card" echo the card is free ;;
    """
    result = check_gpu(tmp_path, stand_in, "engine", "decodes", PART_SECONDS="2")
    assert (tmp_path / "began").exists()
    assert "engine FAILED with status 124" in result.stdout
    assert "the card is free" in result.stdout
