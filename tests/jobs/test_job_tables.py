"""Parquet and Arrow files, and the folders in which data sets come."""

import datetime
import decimal
import json
import subprocess
import sys
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cbjax.jobs.records import as_text
from tests.jobs.reading import entries, rows_in

ROWS = [{"prompt": f"p{i}", "id": i, "tags": [{"a": [i] * (i % 3)}] * (i % 2)} for i in range(600)]


def write(folder, files):
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), folder / name)


def test_every_kind_of_column_reaches_json(tmp_path):
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5)
    columns = {
        "prompt": (pa.array(["a"]).dictionary_encode(), "a"),
        "large": (pa.array([2**63 + 1], pa.uint64()), 2**63 + 1),
        "half": (pa.array([0.5]).cast(pa.float16()), 0.5),
        "price": (pa.array([decimal.Decimal("0.10")]), "0.10"),
        "day": (pa.array([moment.date()]), "2024-01-02"),
        "nested": (
            pa.array([[{"at": moment}, None]]),
            [{"at": "2024-01-02 03:04:05.000000"}, None],
        ),
        "fine": (pa.array([1], pa.timestamp("ns", "UTC")), "1970-01-01 00:00:00.000000001Z"),
        "took": (pa.array([datetime.timedelta(seconds=90)], pa.duration("ms")), "90000 ms"),
        "image": (pa.array([{"bytes": b"\xff\0"}]), {"bytes": "/wA="}),
        "map": (pa.array([[(5, 1.5)]], pa.map_(pa.int32(), pa.float64())), {"5": 1.5}),
        "json": (pa.array(['{"a": null}'], pa.json_()), {"a": None}),
        "uuid": (pa.array([bytes(16)], pa.uuid()), str(uuid.UUID(int=0))),
        "vector": (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), [1, 2]),
    }
    table = pa.table({name: array for name, (array, _) in columns.items()})
    gaps = pa.table({"prompt": table["prompt"]})
    table = pa.concat_tables([gaps, table], promote_options="default")
    pq.write_table(table, tmp_path / "in.parquet")
    empty, full = json.loads(json.dumps(rows_in(tmp_path / "in.parquet"), default=as_text))
    assert full == {name: value for name, (_, value) in columns.items()}
    assert empty == dict.fromkeys(columns) | {"prompt": "a"}


def test_what_datasets_saves(tmp_path):
    import datasets

    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "in.parquet", batch_size=500)
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "one", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"id": 0})  # It leaves a cache.
    assert list(tmp_path.glob("one/train/cache-*.arrow"))
    with pa.ipc.new_file(tmp_path / "in.arrow", data.data.schema) as file:
        file.write(data.data.table)
    for name in "in.parquet", "in.arrow", "one", "one/train":
        assert rows_in(tmp_path / name) == ROWS

    datasets.DatasetDict(train=data, other=data.take(1)).save_to_disk(tmp_path / "two")
    with pytest.raises(ValueError, match=r"give --input one of '.*/two/other', '.*/two/train'$"):
        entries(tmp_path / "two")


def test_shards_are_read_in_order_and_hidden_files_are_not(tmp_path):
    write(tmp_path, {f"part-{i}.parquet": [row] for i, row in enumerate(ROWS[:12])})
    write(tmp_path, dict.fromkeys([".cache/a.parquet", "_temporary/a.parquet"], ROWS[:1]))
    (tmp_path / "README.md").write_text("A data set.")
    assert rows_in(tmp_path) == rows_in(tmp_path / "part-*") == ROWS[:12]


@pytest.mark.parametrize(
    "names",
    [
        ["data/test-00000-of-00001-ab12.parquet", "data/test_gen-00000-of-00001-cd34.parquet"],
        ["main/train-00000-of-00001.parquet", "socratic/train-00000-of-00001.parquet"],
        ["test.parquet", "train.parquet"],
        ["test/0000.parquet", "train/0000.parquet"],
        ["extra.parquet", "my-train.parquet"],
    ],
    ids=lambda names: names[0],
)
def test_of_several_splits_each_is_offered_and_none_is_guessed(tmp_path, names):
    folder = tmp_path / "set [1]"
    write(folder, {name: [row] for name, row in zip(names, ROWS, strict=False)})
    with pytest.raises(ValueError, match="several splits or subsets") as refusal:
        entries(folder)
    choices = str(refusal.value).split("'")[1::2]
    assert [rows_in(folder / choice) for choice in choices] == [ROWS[:1], ROWS[1:2]]


def test_a_partitioned_table_has_the_columns_in_its_folders_names(tmp_path):
    folder = tmp_path / "seed=1"
    rows = [
        {"prompt": lang or "none", "lang": lang, "year": "2024", "split": split}
        for split in ("test", "train")
        for lang in (None, "a/b =é", "en")
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_to_dataset(table, folder / "all", ["lang", "year"])
    pq.write_to_dataset(table, folder / "splits", ["split", "lang"])
    for source in "all", "all/**/*.parquet", "splits/*/*/*":
        assert sorted(rows_in(folder / source), key=rows.index) == rows
    with pytest.raises(ValueError, match=r"one of '[^']*/split=test', '[^']*/split=train'$"):
        entries(folder / "splits")


def test_a_folder_that_lacks_files_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no Parquet, Arrow, JSON or CSV files"):
        entries(tmp_path)
    with pytest.raises(FileNotFoundError, match="no Parquet, Arrow, JSON or CSV file matches"):
        entries(tmp_path / "train-*")
    write(tmp_path, {f"data/train-0000{i}-of-00003.parquet": ROWS[:1] for i in (0, 2)})
    with pytest.raises(ValueError, match=r"has 2 of the 3 files of train; .*/train-\*.parquet'"):
        entries(tmp_path)
    assert rows_in(tmp_path / "**" / "train-*") == ROWS[:1] * 2


def test_a_large_row_group_is_not_held_in_memory(tmp_path):
    from cbjax.jobs.arrow import read_table
    from cbjax.jobs.behaviours import NEWEST

    table = pa.table({"prompt": [f"{i:2000}" for i in range(20_000)]})
    pq.write_table(table, tmp_path / "in.parquet", compression=None)
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in read_table(tmp_path / "in.parquet", NEWEST))
    assert 0 < peak - before < table.nbytes / 4


@pytest.mark.slow
def test_the_command_imports_no_pyarrow():
    program = "import sys, cbjax.cli; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
