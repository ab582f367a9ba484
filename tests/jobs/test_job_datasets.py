"""Data sets in the forms in which they are published."""

import datetime
import gzip
import json
import lzma

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cbjax.jobs.behaviours import Behaviours
from cbjax.jobs.entries import ChatText
from cbjax.jobs.inputs import input_files
from tests.jobs.reading import entries, rows_in

CHAT = [{"role": "system", "content": "It's {so}."}, {"role": "user", "content": "A\nbird?"}]


def prompts_in(path, **flags):
    return [entry.prompt for entry in entries(path, **flags)]


@pytest.mark.parametrize("stored", [CHAT, np.array(CHAT), json.dumps(CHAT)], ids=type)
def test_a_conversation_in_text_is_refused_until_a_flag_says_what_it_is(tmp_path, stored):
    path = tmp_path / "in.csv"
    pd.DataFrame({"prompt": [stored, "[{'a': 1}]"]}).to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"--chat-text parse .* --chat-text keep"):
        entries(path)
    assert prompts_in(path, chat_text=ChatText.PARSE) == [CHAT, "[{'a': 1}]"]
    assert prompts_in(path, chat_text=ChatText.KEEP)[0] == str(stored)


def test_sharegpts_calls_and_results_and_openais_parts(tmp_path):
    call = {"name": "weather", "arguments": {"place": "Oslo"}}
    turns = [("human", "Cold?"), ("function_call", json.dumps(call)), ("observation", "3 C")]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    rows = [
        {"messages": [{"from": speaker, "value": text} for speaker, text in turns]},
        {"messages": [{"role": "assistant", "refusal": "No."}, {"role": "user", "content": parts}]},
    ]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    (_, calling, result), others = prompts_in(tmp_path / "in.json")
    assert calling["tool_calls"] == [{"type": "function", "function": call}]
    assert result == {"role": "tool", "content": "3 C"}
    assert [message["content"] for message in others] == ["No.", "a\nb"]


def test_compressed_files_folders_and_patterns_of_json_lines(tmp_path):
    (tmp_path / "test-10.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "b"}\n'))
    (tmp_path / "test-9.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "a"}\n'))
    (tmp_path / "dataset_infos.json").write_text("{}")
    assert prompts_in(tmp_path) == prompts_in(tmp_path / "*") == ["a", "b"]
    (tmp_path / "out.jsonl").write_text("{}")
    assert len(input_files(tmp_path, "utf-8", output=tmp_path / "out.jsonl")) == 2
    (tmp_path / "train.csv.xz").write_bytes(lzma.compress(b"prompt\nc\n"))
    assert prompts_in(tmp_path / "train.csv.xz") == ["c"]
    with pytest.raises(ValueError, match=r"several splits.*test\*\.jsonl\.gz"):
        entries(tmp_path)
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "a"}\n')[:-4])
    with pytest.raises(OSError, match=r"cut\.jsonl\.gz could not be read"):
        entries(tmp_path / "cut.jsonl.gz")


def test_sparks_timestamps_keep_far_years_and_nanoseconds(tmp_path):
    table = {
        "prompt": ["a"],
        "until": [[datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]],
        "at": pa.array([123], pa.timestamp("ns")),
    }
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table(table), tmp_path / "in.parquet", **options)
    (row,) = rows_in(tmp_path / "in.parquet")
    assert [text[:10] for text in row["until"]] == ["9999-12-31", "0001-01-01"]
    assert row["at"].endswith(".000000123")


def test_a_pattern_reads_every_format_and_no_other_jobs_results(tmp_path):
    pd.DataFrame({"prompt": ["a"]}).to_parquet(tmp_path / "p1.parquet")
    for name in "p2.jsonl", "previous.jsonl", "previous.jsonl.job":
        (tmp_path / name).write_text('{"prompt": "b"}\n')
    assert prompts_in(tmp_path / "p*") == ["a", "b"]
    (tmp_path / "p1.parquet").unlink()
    (tmp_path / "p3.txt").write_text("c\n")
    assert prompts_in(tmp_path) == ["b"]
    assert prompts_in(tmp_path / "*.txt") == ["c"]
    with pytest.raises(ValueError, match=r"p3\.txt could have prompts"):
        entries(tmp_path / "p*")
    assert len(input_files(tmp_path, "utf-8", behaviours=Behaviours())) == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["p1.jsonl.gz", "p2.jsonl.zst"], "zst files are not supported"),
        (["p.jsonl.gz", "p.jsonl"], "lies beside p.jsonl"),
        (["Train.csv", "Test.csv"], "several splits"),
    ],
)
def test_a_folder_whose_rows_would_be_lost_or_doubled_is_refused(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=message):
        input_files(tmp_path, "utf-8")


def test_a_line_of_text_that_spells_a_conversation_needs_the_flag(tmp_path):
    (tmp_path / "in.txt").write_text(json.dumps(CHAT))
    with pytest.raises(ValueError, match="--chat-text parse"):
        entries(tmp_path / "in.txt")
    assert prompts_in(tmp_path / "in.txt", chat_text=ChatText.PARSE) == [CHAT]


def test_a_null_argument_stays_in_messages_that_arrow_did_not_pad(tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": None, "b": 1}}}
    answer = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]}
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": [*CHAT, answer]}))
    assert prompts_in(tmp_path / "in.jsonl")[0][-1]["tool_calls"] == [call]
