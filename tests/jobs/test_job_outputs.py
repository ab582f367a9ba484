"""From a data set to an output with parsed replies, which datasets and pandas read."""

import json
import math
import shutil
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cbjax.engine.output_processor import OutputProcessor
from cbjax.jobs import ordering
from cbjax.jobs.results import Results
from tests import vocabularies
from tests.helpers import SMALL, command, file_size_limit, results_in
from tests.jobs.test_job_rows import ANSWER, SYSTEM, USER, tool

TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.properties | list }}"
    "{% endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[bot]{% endif %}{# <think> #}"
)
REPLY = '<think>Hm.</think>Wait.<tool_call>{"name": "f", "arguments": {"a": "é"}}</tool_call>'
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
TOOLS = [tool("f", a={"type": "string"})], [tool("g", b={"type": "integer"})]
ROWS = [
    {"prompt": "Why?", "messages": [USER, ANSWER], "system": "Be brief.", "tools": None},
    {"prompt": "Why?", "messages": [USER], "system": "", "tools": TOOLS[0]},
    {"prompt": "Why?", "messages": None, "system": None, "tools": TOOLS[1]},
]


def saying(llama, text):
    """Makes the model write this, and then its EOS."""
    script = [*llama.tokenizer.encode(text, add_special_tokens=False), vocabularies.EOS]
    process = OutputProcessor.process

    def scripted(self, step, tokens, logprobs):
        process(self, step, [script[len(x.output_ids)] for x in step.sampling], logprobs)

    return mock.patch.object(OutputProcessor, "process", scripted)


@pytest.fixture
def load_dataset(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # It would go online.

    def load(path, **options):
        cache = tmp_path / "cache"
        shutil.rmtree(cache, ignore_errors=True)
        return datasets.load_dataset(
            "json", data_files=str(path), split="train", cache_dir=cache, **options
        )

    return load


@pytest.fixture(scope="module")
def job(llama, tmp_path_factory):
    """The command of a job on a Parquet file, which has run with a model that says `REPLY`."""
    folder = tmp_path_factory.mktemp("replies")
    model = llama.copy(folder)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "in.parquet")
    files = "--input", folder / "in.parquet", "--output", folder / "out.jsonl"
    arguments = "generate", model, *files, "--last-assistant=drop", "--ignore-eos", *SMALL
    arguments += (f"--max-new-tokens={len(REPLY.encode())}",)
    with saying(llama, REPLY):
        command(*arguments)
    return folder / "out.jsonl", arguments


def test_rows_are_the_chats_that_transformers_makes_and_replies_are_parsed(llama, job):
    rows = results_in(job[0])
    chats = [([SYSTEM, USER], None), ([USER], TOOLS[0]), ([USER], TOOLS[1])]
    options = {"chat_template": TEMPLATE, "add_generation_prompt": True, "return_dict": False}
    assert [row["prompt_ids"] for row in rows] == [
        llama.tokenizer.apply_chat_template(chat, tools=tools, **options) for chat, tools in chats
    ]
    assert [row["input"] for row in rows] == pa.Table.from_pylist(ROWS).to_pylist()
    assert {(row["text"], row["reasoning_content"]) for row in rows} == {(REPLY, "Hm.")}
    assert (rows[0]["content"], rows[0]["tool_calls"]) == (REPLY.partition("</think>")[2], None)
    assert (rows[1]["content"], rows[1]["tool_calls"]) == ("Wait.", [CALL])


def test_a_last_answer_is_continued_under_a_schema_from_a_file(llama, tmp_path):
    (tmp_path / "in.tsv").write_text(f"id\tMessages\n007\t{json.dumps([USER, ANSWER])}\n")
    (tmp_path / "schema.json").write_text('{"const": "é"}', "utf-8-sig")
    files = "--input", tmp_path / "in.tsv", "--output", tmp_path / "out.jsonl"
    flags = "--last-assistant=continue", f"--json-schema=@{tmp_path}/schema.json"
    command("generate", llama.folder, *files, *flags, "--max-new-tokens=30", *SMALL)
    (row,) = results_in(tmp_path / "out.jsonl")
    assert row["prompt_ids"] == llama.tokenizer.apply_chat_template(
        [USER, ANSWER], continue_final_message=True, return_dict=False
    )
    assert (json.loads(row["content"]), row["input"]["id"]) == ("é", "007")


def test_a_constraint_holds_for_the_answer_that_follows_reasoning(llama, job, tmp_path):
    (tmp_path / "in.txt").write_text("Why?")
    model, flags = job[0].with_name("copy"), ["--choices=yes", "--max-new-tokens=40", *SMALL]
    with saying(llama, "<think>Hm.</think>yes"):
        files = "--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl"
        command("generate", model, *files, *flags)
        assert command("generate", model, "--prompt=Why?", *flags).stdout == "yes\n"
    (row,) = results_in(tmp_path / "out.jsonl")
    assert (row["reasoning_content"], row["content"], row["finish_reason"]) == (
        "Hm.",
        "yes",
        "stop",
    )


def test_values_that_datasets_or_pandas_refuse_are_null_or_text(llama, tmp_path, load_dataset):
    import pandas as pd

    given = {"gap": math.nan, "far": -math.inf, "id": [-(2**63) - 1, 2**64], "\udc3d": "\\\ud83e"}
    written = {"gap": None, "far": "-Infinity", "id": [str(-(2**63) - 1), str(2**64)]}
    written |= {"\\udc3d": "\\\\ud83e"}
    kept = {"prompt": "NaN", "edge": -(2**63), "half": 0.5}
    (tmp_path / "in.jsonl").write_text(json.dumps(given | kept))
    output = tmp_path / "out.jsonl"
    files = "--input", tmp_path / "in.jsonl", "--output", output
    command("generate", llama.folder, *files, "--max-new-tokens=1", *SMALL)
    assert load_dataset(output)[0]["input"] == written | kept
    assert pd.read_json(output, lines=True)["input"][0] == written | kept


USUAL = {
    "text": "2024-01-02",
    "token_ids": [],
    "stop_reason": 2,
    "error": None,
    "top_logprobs": None,
    "prompt_logprobs": None,
    "tool_calls": None,
    "input": {"id": 1, "score": 1, "note": None, "meta": {"a": 1}},
}
# Each comes only after the part from which datasets takes the types.
LATE = [
    {"text": "Words."},
    {"token_ids": [4]},
    {"stop_reason": "\n"},
    {"error": "It failed."},
    {"top_logprobs": [{"4": -0.5}]},
    {"top_logprobs": [{"5": -0.25}]},
    {"prompt_logprobs": [None, -0.5]},
    {"tool_calls": [CALL]},
    *(
        {"input": USUAL["input"] | change}
        for change in [{"id": "a"}, {"score": 0.5}, {"note": ["a"]}, {"meta": {"b": 2}}]
    ),
]


def reorder(path):
    with Results(path) as results, mock.patch.object(results, "check_untouched"):
        ordering.put_types_first(results)


@pytest.mark.parametrize(
    ("usual_lines", "head_bytes"),
    [(400, 2**14), pytest.param(80_000, None, marks=pytest.mark.slow)],
)
def test_datasets_and_pandas_read_an_output_whose_rows_differ_late(
    tmp_path, monkeypatch, load_dataset, usual_lines, head_bytes
):
    import datasets
    import pandas as pd

    options = {}
    if head_bytes:
        monkeypatch.setattr(ordering, "HEAD_BYTES", head_bytes)
        options = {"chunksize": head_bytes}
    changes = [{}] * usual_lines + LATE + [{}] * usual_lines + LATE
    rows = [USUAL | change | {"prompt_index": i} for i, change in enumerate(changes)]
    path = tmp_path / "out.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(datasets.exceptions.DatasetGenerationError):
        load_dataset(path, **options)

    reorder(path)
    found = load_dataset(path, **options).sort("prompt_index")
    late = [i for i, change in enumerate(changes) if change]
    assert (len(found), list(found.select(late))) == (len(rows), [rows[i] for i in late])
    frame = pd.read_json(path, lines=True).sort_values("prompt_index")
    assert frame["input"].tolist() == [row["input"] for row in rows]
    assert frame["tool_calls"].tolist() == [row["tool_calls"] for row in rows]


def test_a_finished_job_orders_its_output_once_and_loses_nothing(
    job, tmp_path, monkeypatch, load_dataset
):
    finished, arguments = job
    monkeypatch.setattr(ordering, "HEAD_BYTES", 1)
    plain, calling, _ = results_in(finished)
    rows = plain, plain | {"prompt_index": 2}, calling
    first, alike, other = (json.dumps(row) + "\n" for row in rows)
    output = tmp_path / "job" / "out.jsonl"
    shutil.copytree(finished.parent, output.parent)
    arguments += "--output", output
    output.write_text(before := first + alike + other)
    output.chmod(0o600)
    files = set(output.parent.iterdir())

    with file_size_limit(len(before) - 1), pytest.raises(OSError, match="could not be written"):
        command(*arguments)
    assert (output.read_text(), set(output.parent.iterdir())) == (before, files)
    command(*arguments)
    assert output.read_text() == first + other + alike
    after = output.stat()
    assert (after.st_mode & 0o777, set(output.parent.iterdir())) == (0o600, files)
    command(*arguments)
    assert output.stat().st_ino == after.st_ino
    assert list(load_dataset(output)["tool_calls"]) == [None, [CALL], None]
