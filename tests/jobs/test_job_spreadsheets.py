"""CSV and TSV files, as spreadsheets save them and as people type them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.jobs.reading import entries, rows_in

ROWS = [
    {"id": "007", "prompt": 'Say "hi", then; stop\t|', "score": "1,5"},
    {"id": "1e3", "prompt": "Café 🦩\n\nPrompt\n", "score": None},
    {"id": "NA", "prompt": "null", "score": "2024-01-02"},
]


def written(rows, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


CLEAN = written(ROWS)
SAVED = {
    "clean": CLEAN,
    **{f"separated by {x!r}": written(ROWS, delimiter=x) for x in ";\t|"},
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "Windows": "\ufeff" + written(ROWS, lineterminator="\r\n"),
    "old Mac": written(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "no last newline": CLEAN[:-1],
    "empty rows": "\n,,\n" + CLEAN.replace("NA,", " \n,,\nNA,") + ",,\n\n",
    "title": "Prompts for March;;\n" + written(ROWS, delimiter=";"),
    "export details": "By,me,today\nRows,3,\n,,\n" + CLEAN,
    "Excel's hint": "sep=;\n" + written(ROWS, delimiter=";"),
    "blanks in the header": CLEAN.replace("id,prompt,", "id ,prompt ,"),
    "blanks after separators": written(ROWS, delimiter="@", quoting=1).replace("@", ", "),
    "an empty last column": written([row | {"": None} for row in ROWS]),
    "two files joined": written(ROWS[:1]) + "\ufeff" + written(ROWS[1:]),
}


@pytest.mark.parametrize("way", SAVED)
def test_it_gives_the_clean_files_rows(tmp_path, way):
    for name in "in.csv", "IN.TSV":
        (tmp_path / name).write_bytes(SAVED[way].encode())
        assert rows_in(tmp_path / name) == ROWS


def test_a_header_in_another_case_keeps_its_spelling(tmp_path, caplog):
    (tmp_path / "in.csv").write_text("A title,\n,\nID,Question\n1,Why?\n")
    (entry,) = entries(tmp_path / "in.csv", prompt="question")
    assert (entry.prompt, entry.carried) == ("Why?", {"ID": "1", "Question": "Why?"})
    assert "the header is on line 3" in caplog.text


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("names", [["a\nb", "prompt"], ["id", "a\n\nb", "prompt", "c\nd"]])
def test_a_header_may_have_line_breaks_in_its_cells(tmp_path, names, separator):
    rows = [dict.fromkeys(names, "x")]
    (tmp_path / "in.csv").write_text(written(rows, delimiter=separator))
    assert rows_in(tmp_path / "in.csv") == rows


def test_with_one_column_every_separator_is_text(tmp_path):
    (tmp_path / "in.csv").write_text('Prompt\na, b; c\n"d, ""e"""\nPrompt\n')
    assert [x.prompt for x in entries(tmp_path / "in.csv")] == ["a, b; c", 'd, "e"', "Prompt"]


def test_what_pandas_writes_with_its_index_and_a_long_cell(tmp_path):
    import pandas as pd

    pd.DataFrame({"prompt": ["a", "b" * 2_000_000]}).to_csv(tmp_path / "in.csv")
    assert rows_in(tmp_path / "in.csv") == pd.read_csv(tmp_path / "in.csv", dtype=str).to_dict(
        "records"
    )


CELL = st.text(st.sampled_from('a ,;\t|"\n\\é'), min_size=1, max_size=6)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_text_comes_back(tmp_path_factory, cells, separator):
    rows = [{"id": "1", "prompt": a, "note": b} for a, b in cells]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(written(rows, delimiter=separator), "utf-8")
    assert rows_in(path) == rows


def test_cells_that_sample_or_hold_a_list_are_read_for_what_they_are(tmp_path):
    cells = {
        "n": ("2.0", 2),
        "seed": ("9007199254740993", 2**53 + 1),
        "top_p": (" .5", 0.5),
        "ignore_eos": ("TRUE", True),
        "regex": ("[1]", "[1]"),
        "stop": ('["a", "b"]', ["a", "b"]),
        "logit_bias": ('{"5": -1.5}', {5: -1.5}),
        "json_schema": ('{"const": null}', {"const": None}),
    }
    first = {"prompt_ids": "[4, 5]"} | {name: text for name, (text, _) in cells.items()}
    (tmp_path / "in.csv").write_text(written([first, {"prompt_ids": "[6]", "stop": "7"}]))
    one, other = entries(tmp_path / "in.csv", sampling=list(cells))
    assert (one.prompt, one.carried) == ([4, 5], first)
    assert repr(one.sampling) == repr({name: value for name, (_, value) in cells.items()})
    assert other.sampling == {"stop": "7"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,question\n1,a\n", "needs a header with prompt .* 'id,question'; .* --prompt-column"),
        ("question,kind\na,\nb,prompt\nc,d\n", "needs a header"),
        ('id,question\n1,"a\n\nPrompt\nb"\n', "needs a header"),
        ('id,prompt\n1,"Hello" she said\n', "line 2: a cell starts with a quote"),
        ('id,prompt\n1,"a\nb"\n2,"never closed\n3,c\n', "line 4: a cell starts with a quote"),
        ("id,prompt\n1,a, b\n", "line 2: it has 3 cells, and the header names 2"),
        ("prompt,id\na\nb,1\n", "line 2: it has 1 cells"),
        ("id,,prompt\n1,x,a\n", "line 2: its cell 2 has no name"),
        ("prompt,id,id\na,1,2\n", "line 1: the header has 'id' twice"),
        ("id,prompt,score\n1,a,2\nTotal,,2\n", "its prompt has no value"),
        ("prompt;top_p\na;0,7\n", "its top_p '0,7' is not .* a number such as 0.7"),
        ("prompt;n\na;1.000\n", "its n '1.000' could mark thousands"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "in.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        entries(tmp_path / "in.csv", sampling=["top_p", "n"])


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Hamlet', "Name a bird", 'It is 5"'],
        ['"OPEN" on a sign', "a door"],
        ['"Quoted"', "plain"],
        ['"One, two"', 'say "hi"'],
        ['"never closed', "a door"],
    ],
)
def test_a_plain_tsv_keeps_its_quotes(tmp_path, prompts):
    lines = (f"{number}\t{prompt}\n" for number, prompt in enumerate(prompts))
    (tmp_path / "in.tsv").write_text("id\tprompt\n" + "".join(lines))
    assert [entry.prompt for entry in entries(tmp_path / "in.tsv")] == prompts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "prompt", ["def f():\n\treturn 1", "Sum:\na\t1\nb\t2", '"OPEN" sign', "a\r\nb", "a\rb"]
)
def test_a_tsv_with_quoted_cells_reads_as_it_was_written(tmp_path, prompt, quoting):
    text = written(
        [{"id": 1, "prompt": prompt}], dialect="excel-tab", quoting=quoting, lineterminator="\r\n"
    )
    (tmp_path / "in.tsv").write_bytes(text.encode())
    assert rows_in(tmp_path / "in.tsv") == [{"id": "1", "prompt": prompt}]


@pytest.mark.parametrize("text", ["sep=,\r\nprompt\r\na\r\n", "sep=:\nid:prompt\n1:a\n"])
def test_excels_line_that_names_the_separator(tmp_path, text, caplog):
    (tmp_path / "in.csv").write_bytes(text.encode())
    assert [entry.prompt for entry in entries(tmp_path / "in.csv")] == ["a"]
    assert not caplog.text


@pytest.mark.parametrize(
    "columns", [("id", "prompt", "answer"), ("prompt", "answer"), ("id", "prompt")]
)
def test_a_plain_tsv_whose_columns_mix_numbers_and_text(tmp_path, columns):
    rows = [
        {"id": "1", "prompt": '"Who said so', "answer": "Hamlet"},
        {"id": "2", "prompt": "42", "answer": "4"},
        {"id": "3", "prompt": 'A pipe of 5"', "answer": "steel"},
    ]
    rows = [{name: row[name] for name in columns} for row in rows]
    lines = ["\t".join(cells) + "\n" for cells in (columns, *(row.values() for row in rows))]
    (tmp_path / "in.tsv").write_text("".join(lines))
    assert rows_in(tmp_path / "in.tsv") == rows


def test_a_tab_calls_for_quotes_in_a_tsv_of_one_column(tmp_path):
    rows = [{"prompt": "a\tb"}, {"prompt": 'say "hi"'}]
    (tmp_path / "in.tsv").write_text(written(rows, dialect="excel-tab"))
    assert rows_in(tmp_path / "in.tsv") == rows
