"""A job's input, as people really save it."""

import json
import os
import threading

import pytest

from cbjax.jobs import inputs
from cbjax.jobs.entries import SAMPLING_FIELDS, Columns, Entry
from tests.helpers import command
from tests.jobs.reading import entries

PROMPTS = ["café 🦩", " two\u2028lines\u2029\x85\x0b\x0c\x1c ", "007", '{"prompt": "x"}', "[1]"]
OBJECTS = [{"prompt": text} for text in PROMPTS]
LINES = "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in OBJECTS)
CLEAN = {
    "a.txt": "".join(text + "\n" for text in PROMPTS),
    "a.jsonl": LINES,
    "a.ndjson": "".join(json.dumps(text) + "\n" for text in PROMPTS),
    "a.json": json.dumps(OBJECTS, ensure_ascii=False, indent=2) + "\n",
    "lines.json": LINES,
}
SAVED = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\ufeff\n" + text.replace("\n", "\n \t\n\n"),
    "no last newline": lambda text: text[:-1],
}


def parse(record, sampling_columns):
    return Entry.parse(record, Columns(sampling=sampling_columns))


@pytest.mark.parametrize("name", CLEAN)
def test_every_format_reads_alike_however_it_is_saved(tmp_path, name):
    for way, save in SAVED.items():
        for path, encoding in (tmp_path / name, "utf-8"), (tmp_path / name.upper(), "utf-16-le"):
            path.write_bytes(save(CLEAN[name]).encode(encoding))
            assert [entry.prompt for entry in entries(path, encoding)] == PROMPTS, way


def test_a_row_of_a_table(tmp_path):
    row = {"prompt": "a", "messages": None, "n": 2.0, "top_p": None, "max_tokens": None, "id": 7.0}
    row["logit_bias"] = {"5": -1.5, "6": None}
    sampling = {"n": 2, "logit_bias": {5: -1.5}}
    assert repr(parse(row, ["n", "top_p", "logit_bias"])) == repr(Entry("a", sampling, row))
    assert parse(row | {"max_tokens": 9}, []).sampling == {}


@pytest.mark.parametrize("name", sorted(SAMPLING_FIELDS))
def test_a_column_with_a_sampling_fields_name_is_ambiguous(name):
    with pytest.raises(ValueError, match=f"--sampling-columns {name} to sample .* none if it is"):
        parse({"prompt": "a", name: 0}, None)
    assert parse({"prompt": "a", name: None}, None).sampling == {}


def test_a_misspelt_field_is_refused_unless_it_is_data():
    row = {"prompt": "a", "id": 1, "answer": "b", "topic": "c"}
    assert parse(row, None).carried == row
    with pytest.raises(ValueError, match="'temprature' looks like temperature; rename it, or"):
        parse(row | {"temprature": 0}, None)
    assert parse(row | {"temprature": 0}, []).sampling == {}
    with pytest.raises(ValueError, match="'temprature' looks like temperature"):
        parse(row | {"temprature": 0}, ["temperature"])


def test_a_name_in_another_case_is_the_same_column():
    row = {"Prompt ": "a", "Temperature": 0}
    assert parse(row, ["temperature"]) == Entry("a", {"temperature": 0}, row)
    assert parse(row | {"prompt": "b"}, []).prompt == "b"
    with pytest.raises(ValueError, match="pass --sampling-columns temperature to sample"):
        parse(row, None)
    with pytest.raises(ValueError, match="both 'Prompt ' and 'PROMPT' could be its prompt"):
        parse(row | {"PROMPT": "b"}, [])


def test_a_named_pipe_is_read_once(tmp_path):
    os.mkfifo(path := tmp_path / "pipe.json")
    threading.Thread(target=path.write_bytes, args=[CLEAN["a.json"].encode()], daemon=True).start()
    assert [entry.prompt for entry in entries(path)] == PROMPTS


def check_refused(llama, path, message, *flags):
    """Before any work: the weights are not even there."""
    model = llama.copy(path.parent)
    (model / "model.safetensors").unlink()
    output = path.parent / "out" / "results.jsonl"
    with pytest.raises((ValueError, OSError), match=message):
        command("generate", model, "--input", path, "--output", output, *flags)
    assert not list(path.parent.glob("out/*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"', "not valid JSON"),
        ('{"text": "a"}', r"needs prompt or prompt_ids or messages, and has \['text'\]; name the"),
        ('{"prompt": "a", "prompt_ids": [4]}', "has prompt and prompt_ids"),
        ('{"prompt": null}', "its prompt has no value"),
        ('{"prompt_ids": [4, "5"]}', "prompt_ids must be a list of token ids"),
        ('{"messages": "hi"}', "messages is text that is not valid JSON"),
        ('{"messages": [4]}', "messages must be a list of chat messages"),
        ('{"prompt": "a", "tools": [{"name": "f"}]}', "template drops tools"),
        ('{"prompt_ids": [9999]}', "outside the vocabulary"),
        ('{"prompt": ""}', "empty"),
        ('{"prompt": 7}', "must be a string"),
        ('{"prompt": "a", "top_p": 7}', "top_p must be"),
        ('{"prompt": "a", "logit_bias": {"x": 1}}', "must be a token id"),
        ('{"prompt": "\\ud83e"}', "surrogates"),
        (json.dumps({"prompt": "long " * 60}), "no room for output"),
        ("[4, 5]", "must be an object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"prompt": "a", "temperature": 1' + "0" * 400 + "}", "temperature must be"),
        ("x" * 200_001, "over 200,000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_reported_with_its_number(llama, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(inputs, "MAX_LINE", 200_000)
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "fine"}}\n\n{line}\n')
    columns = "--sampling-columns=top_p,logit_bias,temperature"
    check_refused(llama, tmp_path / "in.jsonl", f"in.jsonl, line 3: .*{message}", columns)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("in.xlsx", b"PK", [], r"\.xlsx files are not supported; save it as .*\.csv"),
        ("in.parquet", b"PAR1", [], "in.parquet could not be read as Parquet"),
        ("in.arrow", b"", [], "in.arrow could not be read as Arrow"),
        ("in.csv", b"", [], "has no prompts"),
        ("in.csv", b"id,prompt\n", [], "has no prompts"),
        ("in.csv", "prompt\nhi".encode("utf-16"), [], "is not utf-8 text .* --encoding"),
        ("in.txt", b"b" * 300, ["--on-too-long=skip"], "every prompt in .* is too long"),
        ("in.txt", b"hi\n", ["--chat-columns=id"], "--chat-columns 'id': list some of system"),
        ("in.txt", b"hi\n", ["--json-schema=@none.json"], "'@none.json': the file could not be"),
        ("stdin", b"hi\n", [], "has no extension"),
        ("in.txt", "hi\ncafé\n".encode("cp1252"), [], "is not utf-8 text near .*caf.* --encoding"),
        ("in.jsonl", '"hi"'.encode("utf-16"), [], "is not utf-8 text .* --encoding"),
        ("in.txt", "hi\nho".encode("utf-16-le"), [], "NUL characters.* --encoding, .* utf-16-le"),
        ("in.json", '["hi"]'.encode("utf-32-be"), [], "NUL characters.* --encoding"),
        ("in.jsonl", b'{"prompt": "a", "seed": 1}', [], "line 1: .* --sampling-columns seed"),
        ("in.jsonl", b'{"prompt": "a", "max_tokens": 5}', [], "not a field here: use max_new_tok"),
        ("in.txt", b"hi\n", ["--sampling-columns=n,id"], "'id' is not a sampling field"),
        ("in.txt", b"hi\n", ["--encoding=hex"], "--encoding 'hex' is not a text encoding"),
        ("in.txt", b"\n \n", [], "has no prompts"),
        ("in.json", b'\n["a",\n "b",\n]', [], r"in.json, line [34]: it is not valid JSON"),
        ("in.json", b'["a", {"n": 2}]', [], "in.json, item 2: it needs prompt"),
        ("in.txt", b"a\n" + b"b" * 90, ["--kv-cache-bytes=20KiB"], "line 2: .* kv_cache_bytes"),
        ("in.txt", b"hi\n", ["--prompt=hi"], "give either --prompt"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(llama, tmp_path, name, content, flags, message):
    (tmp_path / name).write_bytes(content)
    check_refused(llama, tmp_path / name, message, *flags)
