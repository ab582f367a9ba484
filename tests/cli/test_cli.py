"""`cbjax generate`, in this process and as a program."""

import dataclasses
import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

import cbjax
from cbjax.bench.shapes import SHAPES
from cbjax.cli import flags
from tests.helpers import SMALL, command


def invoke(llama, *arguments):
    return command("generate", llama.folder, *SMALL, *arguments).stdout_bytes.decode()


def program(llama, tmp_path, *arguments, **popen_options):
    """The command as installed, with its default compilation cache under `tmp_path`."""
    start = [sys.executable, "-m", "cbjax", "generate", llama.folder]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "TERM": "xterm"}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | popen_options
    return subprocess.Popen([*start, *SMALL, *arguments], env=environment, text=True, **streams)


def test_a_prompt_is_a_users_message_unless_raw(llama, engine):
    fields = {
        "max_new_tokens": 12,
        "seed": 4,
        "top_k": 9,
        "logit_bias": {70: 2},
        "ignore_eos": True,
    }
    options = [
        "--max-new-tokens=12",
        "--seed=4",
        "--top-k=9",
        '--logit-bias={"70":2}',
        "--ignore-eos",
    ]
    (chat,) = engine.generate([{"role": "user", "content": "[b]hi"}], **fields)
    (raw,) = engine.generate("[b]hi", **fields)
    assert invoke(llama, "--prompt", "[b]hi", *options) == chat.text + "\n"
    assert invoke(llama, "--prompt", "[b]hi", "--raw", *options) == raw.text + "\n"


def test_every_field_has_a_flag():
    fields = dataclasses.fields(cbjax.SamplingParams) + dataclasses.fields(cbjax.EngineConfig)
    assert [*flags.flags_of(cbjax.SamplingParams), *flags.flags_of(cbjax.EngineConfig)] == [
        f.name
        for f in fields
        if f.name
        not in ("logits_processors", "processor_args", "model_args", "return_routed_experts")
        and f.name != "adapter"  # The commands have a flag of their own for it.
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "empty"),
        (["--prompt", "a", "--logit-bias", "[1]"], "--logit-bias.*object"),
    ],
)
def test_bad_input_is_refused(llama, arguments, message):
    with pytest.raises(ValueError, match=message):
        invoke(llama, *arguments)


def plan(folder, *arguments):
    (folder / "config.json").write_text(json.dumps(SHAPES["Llama-3.1-8B"]))
    return command("plan", folder, *arguments).stdout


def test_plan_needs_only_a_config(tmp_path):
    report = plan(tmp_path, "--memory=80GiB", "--length=8192", "--length=200000")
    sizes = {name: float(gib) for name, gib in re.findall(r"(\w+) +[.#]{50} +(\S+) GiB", report)}
    assert sizes["weights"] == round(8.03e9 * 2 / 2**30, 1)
    assert 0.85 < sizes["pool"] / (80 - sizes["weights"]) < 0.9
    assert "layer peak" in report
    assert "The head peak binds" in report
    assert f"8,192  {int(sizes['pool'])}\n" in report  # Such a request takes 1 GiB.
    assert "200,000  0 (the limit is 131,072" in report


def test_plan_takes_the_engines_options(tmp_path):
    options = "--kv-cache-bytes=2GiB", "--max-batch-requests=1", "--device=cpu", "--verbose"
    report = plan(tmp_path, "--memory=64GB", "--max-batch-tokens=4096", *options)
    for line in "1,024  8 (1 run at once)", "The layer peak binds", "dtype is float32":
        assert line in report
    with pytest.raises(ValueError, match="--memory 'lots': give a size"):
        plan(tmp_path, "--memory=lots")
    with pytest.raises(ValueError, match=r"is 80 bytes, but the weights alone take 15\.0 GiB"):
        plan(tmp_path, "--memory=80")


def test_an_error_is_one_line(llama, tmp_path):
    process = program(llama, tmp_path, "--prompt", "hi", "--top-p", "2")
    assert process.communicate() == ("", "cbjax: top_p must be from 0 to 1, not 2.0\n")
    assert process.returncode == 1


def test_the_progress_bar_counts_samples_and_tokens(engine, capsys):
    engine.generate([[4], [5]], n=2, max_new_tokens=3, ignore_eos=True)
    assert capsys.readouterr().err == ""
    engine.generate([[4], [5]], n=2, max_new_tokens=3, ignore_eos=True, progress=True)
    assert "4/4 12 tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_a_terminal_shows_the_bar_and_ctrl_c_ends_the_program(llama, tmp_path):
    ours, theirs = pty.openpty()
    process = program(llama, tmp_path, "--prompt=hi", "--ignore-eos", "--n=60000", stderr=theirs)
    os.close(theirs)
    shown = b""
    while b"Generating" not in shown:
        shown += os.read(ours, 4096)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=30) == 130
    os.close(ours)


@pytest.mark.slow
def test_a_second_run_finds_its_programs_in_the_cache(llama, tmp_path):
    runs = []
    for _ in range(2):
        output = program(llama, tmp_path, "--prompt=hi", "--max-new-tokens=4").communicate()
        runs.append((output, sorted((tmp_path / "cbjax" / "xla").glob("jit_step*-cache"))))
    assert runs[0] == runs[1]
    assert len(runs[0][1]) == 2


@pytest.mark.slow
def test_an_unwritable_cache_is_only_a_warning(llama, tmp_path):
    (tmp_path / "cbjax").write_text("A file is in the way, which stops even root.")
    process = program(llama, tmp_path, "--prompt=hi", "--max-new-tokens=4")
    _, errors = process.communicate()
    assert process.returncode == 0
    assert "Warning" in errors
    assert "Traceback" not in errors
