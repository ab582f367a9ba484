"""Batch jobs: their results, and how they resume."""

import contextlib
import dataclasses
import json
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from cbjax import Completion
from cbjax.engine.core import EngineCore
from cbjax.jobs.job import BACKLOG
from cbjax.jobs.results import Results
from tests.checkpoints.test_checkpoints import EMBEDDING, QUERY, edit_tensors
from tests.helpers import SMALL, command, file_size_limit, results_in

SAMPLING = {"temperature": 0.9, "seed": 5, "max_new_tokens": 6}
FLAGS = [*SMALL, "--temperature=0.9", "--seed=5", "--max-new-tokens=6"]
FLAGS += ["--sampling-columns=n, seed,max_new_tokens,logit_bias,ignore_eos"]
CARRIED = {
    "id": "007",
    "text": "ours",
    "error": None,
    "temperature": 37.5,
    "choices": ["a", "b"],
    "odd": ["\u2028é\ud83e", 2**70],
}
LINES = [
    {"prompt": "café", **CARRIED},
    {"prompt_ids": [4, 5, 6], "n": 3, "max_new_tokens": 9, "logit_bias": {"70": 3}},
    {"messages": [{"role": "system", "content": "Be brief."}], "seed": 11},
    *({"prompt": "again", "id": i, "n": 1 + i % 2} for i in range(60)),
]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def run(model, folder, *flags):
    files = "--input", folder / "in.jsonl", "--output", folder / "out.jsonl"
    return command("generate", model, *files, *FLAGS, *flags)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_lines(folder / "in.jsonl", LINES)
    run(llama.folder, folder)
    return folder


@pytest.fixture
def job(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "job")


def test_results_are_those_of_the_library_with_every_column_carried(finished, engine):
    def as_row(completion, **changes):
        row = dataclasses.asdict(completion) | changes
        row |= {"content": row["text"], "reasoning_content": None, "tool_calls": None}
        row["input"] = LINES[row["prompt_index"]]
        if "odd" in row["input"]:
            row["input"] = row["input"] | {"odd": ["\u2028é\\ud83e", str(2**70)]}
        left_out = "timing", "routed_experts", "draw_key", "answer", "cached_tokens", "sampling"
        del row["adapter_versions"], row["images"]
        return {name: value for name, value in row.items() if name not in left_out}

    def user(text):
        return [{"role": "user", "content": text}]

    prompts = [user("café"), [4, 5, 6], LINES[2]["messages"], *[user("again")] * 60]
    plain = engine.generate(prompts, **SAMPLING, n=2)
    own = SAMPLING | {"n": 3, "max_new_tokens": 9, "logit_bias": {70: 3}}
    (seeded,) = engine.generate(prompts[2], **SAMPLING | {"seed": 11})
    assert results_in(finished / "out.jsonl") == [
        as_row(plain[0]),
        *(as_row(c) for c in engine.generate(prompts[:2], **own)[3:]),
        as_row(seeded, prompt_index=2),
        *(as_row(c) for c in plain[6:] if c.sample_index < LINES[c.prompt_index]["n"]),
    ]
    first = json.loads((finished / "out.jsonl").read_text().splitlines()[0])
    names = [field.name for field in dataclasses.fields(Completion)]
    added = "content", "reasoning_content", "tool_calls", "input"
    assert list(first) == [*names[: names.index("timing") + 1], *added]


def test_raw_text_in_another_encoding(llama, tmp_path):
    (tmp_path / "IN.TXT").write_bytes("café\r\n\r\n007".encode("cp1252"))
    files = "--input", tmp_path / "IN.TXT", "--output", tmp_path / "new" / "out.jsonl"
    command("generate", llama.folder, *files, "--raw", "--encoding=cp1252", *FLAGS)
    found = [row["prompt_ids"] for row in results_in(tmp_path / "new" / "out.jsonl")]
    assert found == [llama.tokenizer.encode(text) for text in ("café", "007")]


def test_it_resumes_with_any_samples_missing_and_a_torn_line(llama, finished, job):
    lines = (job / "out.jsonl").read_bytes().splitlines(keepends=True)
    kept = b"".join(random.Random(0).sample(lines, 40))
    (job / "out.jsonl").write_bytes(kept + lines[0][:-9])
    # None of these is a change to the job.
    (job / "in.jsonl").write_text((job / "in.jsonl").read_text() + "\n", newline="\r\n")
    command("convert", llama.folder, job / "model")
    result = run(job / "model", job, "--no-prefix-cache", "--dtype=float32")
    assert f"{len(lines)} results, {len(lines) - 40} of them new" in result.stderr
    assert (job / "out.jsonl").read_bytes().startswith(kept)
    assert results_in(job / "out.jsonl") == results_in(finished / "out.jsonl")


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data[:-1],
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")[:-2],
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data + b'{"te' + b"\0" * 99,
    ],
    ids=["no last newline", "windows", "cr", "power cut"],
)
def test_an_output_that_was_saved_again_keeps_every_result(llama, finished, job, save):
    lines = (job / "out.jsonl").read_bytes().splitlines(keepends=True)
    (job / "out.jsonl").write_bytes(save(b"".join(lines[1:])))
    assert f"{len(lines)} results, 1 of them new" in run(llama.folder, job).stderr
    (job / "out.jsonl").write_text((job / "out.jsonl").read_text("utf-8-sig"))
    assert results_in(job / "out.jsonl") == results_in(finished / "out.jsonl")


def test_a_line_that_is_cut_off_anywhere_is_dropped(finished, tmp_path):
    lines = (finished / "out.jsonl").read_bytes().splitlines(keepends=True)
    line = next(x for x in lines if b"007" in x).replace(b"37.5", b"[-Infinity, 1e-07]")
    for end in range(len(line) - 1):
        (tmp_path / "out.jsonl").write_bytes(line[:end])
        with Results(tmp_path / "out.jsonl") as results:
            results.take_over([1])
            assert results.is_empty


def replace_without_a_line(path):
    path.with_suffix(".new").write_bytes(path.read_bytes().partition(b"\n")[2])
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize("edit", [replace_without_a_line, Path.unlink, lambda x: x.write_text("")])
@pytest.mark.parametrize("moment", [10, None], ids=["early", "after the last result"])
def test_an_output_that_is_edited_under_a_job_fails_it_and_it_resumes(
    llama, finished, job, edit, moment
):
    expected, append = results_in(finished / "out.jsonl"), Results.append
    (job / "out.jsonl").unlink()

    def append_and_edit(self, *row):
        append(self, *row)
        if self.count == (moment or len(expected)):
            edit(self.path)

    with (
        mock.patch.object(Results, "append", append_and_edit),
        pytest.raises(OSError, match="was changed, moved or deleted while the job ran"),
    ):
        run(llama.folder, job)
    run(llama.folder, job)
    assert results_in(job / "out.jsonl") == expected


def test_a_finished_job_is_left_as_it_is(llama, finished, job):
    with mock.patch("cbjax.engine.incoming_weights.load_weights", side_effect=AssertionError):
        assert "0 of them new" in run(llama.folder, job).stderr
    assert contents(job) == contents(finished)


def test_a_full_disk_is_named_and_the_job_resumes(llama, finished, job):
    (job / "out.jsonl").unlink()
    size = (finished / "out.jsonl").stat().st_size
    for limit in 100, size * 3 // 4:  # While checking the prompts, and while running them.
        with file_size_limit(limit), pytest.raises(OSError, match=r"out\.jsonl could not be writ"):
            run(llama.folder, job)
    assert (job / "out.jsonl").stat().st_size == limit
    run(llama.folder, job)
    assert results_in(job / "out.jsonl") == results_in(finished / "out.jsonl")


def test_prompts_are_drawn_and_results_written_as_the_job_goes(llama, job):
    (job / "out.jsonl").unlink()
    held, add = [], EngineCore.add

    def watch(self, requests, queue):
        (job / "in.jsonl").write_text("An edit does not reach it.")
        add(self, requests, queue)
        held.append((queue.num_unread, len(results_in(job / "out.jsonl"))))

    with mock.patch.object(EngineCore, "add", watch):
        run(llama.folder, job)
    assert max(unfinished for unfinished, _ in held) <= BACKLOG * 8 + 1
    assert held[-1][1] > 40


def retrain(model, job):
    edit_tensors(model / "model.safetensors", lambda x: x[QUERY][5, 7:8].fill(0.5))


def repeat_a_result(model, job):
    (job / "out.jsonl").write_bytes(2 * (job / "out.jsonl").read_bytes().splitlines(True)[0])


def saved_as(form):
    """Two whole results, and no line break."""

    def change(model, job):
        row = {"text": "", "prompt_index": 0, "sample_index": 0, "finish_reason": "stop"}
        rows = (json.dumps(row | {"prompt_index": i, "version_starts": [0]}) for i in (0, 1))
        (job / "out.jsonl").write_text(form.format(*rows))

    return change


def add_a_strangers_result(model, job):
    row = {"prompt_index": 0, "sample_index": 65536, "finish_reason": "stop"}
    write_lines(job / "out.jsonl", [row])


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (None, ["--seed=6", "--top-k=3"], r"--seed \(it was 5\) and --top-k \(it was unset\)"),
        (None, ["--raw"], "--raw"),
        (None, ["--last-assistant=drop"], r"--last-assistant \(it was unset\)"),
        (None, ["--dtype=bfloat16"], r"--dtype \(it was float32\)"),
        (None, ["--sampling-columns=none"], "--sampling-columns or the input changed"),
        *((saved_as(form), [], "line 1: it is not a result") for form in ["[{}, {}]", "{} {}"]),
        (saved_as("{:.90}{}"), [], "line 1: it is not a result"),
        (saved_as("My notes."), [], "line 1: it is not a result"),
        (add_a_strangers_result, [], "line 1: this job has no sample 65536 of prompt 0"),
        (retrain, [], "the model changed"),
        (repeat_a_result, [], r"has sample \d of prompt \d+ twice"),
        (
            lambda model, _: (model / "chat_template.jinja").write_text("{{ messages }}"),
            [],
            "the model changed",
        ),
        (lambda _, job: write_lines(job / "in.jsonl", LINES[::-1]), [], "the input changed"),
        (lambda _, job: (job / "out.jsonl.job").unlink(), [], "exists, and without"),
        (lambda _, job: (job / "out.jsonl.job").write_text("[]"), [], r"\.job is damaged"),
        (lambda _, job: (job / "out.jsonl").write_text("\n{}\n{"), [], "line 2: it is not a res"),
    ],
)
def test_anything_but_the_same_job_is_refused_before_any_write(llama, job, change, flags, message):
    model = llama.copy(job)
    (job / "out.jsonl").write_bytes((job / "out.jsonl").read_bytes()[:1000])
    if change:
        change(model, job)
    before = contents(job)
    with pytest.raises((ValueError, OSError), match=message):
        run(model, job, *flags)
    assert contents(job) == before


def test_a_length_limit_that_came_from_memory_holds_for_the_whole_job(llama, tmp_path):
    output, line = tmp_path / "out.jsonl", {"prompt_ids": [4, 5], "max_new_tokens": 99}
    write_lines(tmp_path / "in.jsonl", [line | {"ignore_eos": True}] * 2)

    def resume(pool_tokens):
        run(llama.folder, tmp_path, f"--kv-cache-bytes={pool_tokens * 2 * 2 * 2 * 12 * 4}")
        return results_in(output)

    expected = resume(32)
    assert len(expected[1]["token_ids"]) < 32
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    with pytest.raises(ValueError, match=r"had room for 3\d tokens .* raise kv_cache_bytes"):
        resume(16)
    assert resume(64) == expected


def test_prompts_too_long_for_the_model_or_the_pool_are_skipped_if_asked(llama, tmp_path, caplog):
    lengths = 3, 300, 40, 5
    write_lines(tmp_path / "in.jsonl", [*({"prompt_ids": [4] * n} for n in lengths), "x" * 9999])
    flags = "--on-too-long=skip", f"--kv-cache-bytes={32 * 2 * 2 * 2 * 12 * 4}"
    summary = "2 results, {} of them new; prompts skipped as too long: 3"
    assert summary.format(2) in run(llama.folder, tmp_path, *flags).stderr
    assert re.findall(r"line (\d) is skipped", caplog.text) == ["2", "5", "3"]
    rows = results_in(tmp_path / "out.jsonl")
    assert [(row["prompt_index"], len(row["prompt_ids"])) for row in rows] == [(0, 3), (3, 5)]

    with mock.patch("cbjax.engine.incoming_weights.load_weights", side_effect=AssertionError):
        assert summary.format(0) in run(llama.folder, tmp_path, flags[0]).stderr
    with pytest.raises(ValueError, match=r"line 2: its 300 tokens .* pass --on-too-long skip"):
        run(llama.folder, tmp_path)


def test_an_output_that_is_taken_or_unfit_is_refused_before_any_write(llama, finished, job):
    with Results(job / "out.jsonl"), pytest.raises(OSError, match="another cbjax command"):
        run(llama.folder, job)
    (job / "link.jsonl").symlink_to(job / "in.jsonl")
    for name, message in ("link.jsonl", "is the input"), ("out.csv", r"file named \.jsonl"):
        with pytest.raises(ValueError, match=message):
            run(llama.folder, job, "--output", job / name)
    (job / "link.jsonl").unlink()
    with contextlib.chdir(job), pytest.raises(ValueError, match="local file, and gs:// is not"):
        run(llama.folder, job, "--output=gs://bucket/out.jsonl")
    assert contents(job) == contents(finished)


def test_a_sample_that_fails_is_written_and_fails_the_command(llama, tmp_path):
    model = llama.copy(tmp_path)
    edit_tensors(model / "model.safetensors", lambda x: x[EMBEDDING][9].fill(np.nan))
    write_lines(tmp_path / "in.jsonl", [{"prompt_ids": [i], "max_new_tokens": 1} for i in (8, 9)])
    for _ in range(2):
        with pytest.raises(ValueError, match="1 of them failed"):
            run(model, tmp_path)
    rows = results_in(tmp_path / "out.jsonl")
    assert [row["finish_reason"] for row in rows] == ["length", "error"]


@pytest.mark.slow
def test_a_job_that_is_killed_again_and_again_ends_like_one_that_ran_through(llama, tmp_path):
    rng = random.Random(0)
    lines = [
        {"prompt": f"n{i}", "id": i, "n": rng.randint(1, 3), "max_new_tokens": rng.randint(1, 30)}
        for i in range(600)
    ]
    write_lines(tmp_path / "in.jsonl", lines)
    run(llama.folder, tmp_path)
    expected, size = results_in(tmp_path / "out.jsonl"), (tmp_path / "out.jsonl").stat().st_size

    output = tmp_path / "killed.jsonl"
    files = "--input", tmp_path / "in.jsonl", "--output", output
    program = [sys.executable, "-m", "cbjax", "generate", llama.folder, *files, *FLAGS]
    cache = {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir}
    for mid_line, moment in zip(
        [False, True, False], sorted(rng.sample(range(size // 2), 3)), strict=True
    ):
        with mock.patch.dict("os.environ", cache), subprocess.Popen(program) as process:
            while not output.exists() or output.stat().st_size <= moment:
                assert process.poll() is None
                time.sleep(0.001)
            process.kill()
        written = output.read_bytes()
        assert len(written) < size * 0.9
        if mid_line:  # A kill seldom lands inside a write, so leave what it would.
            output.write_bytes(written[: -rng.randint(1, 100)])
    run(llama.folder, tmp_path, "--output", output)
    assert results_in(output) == expected
