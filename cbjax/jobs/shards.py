"""Finds the files of one split of a data set, from a folder or a pattern."""

import bz2
import collections
import glob
import gzip
import itertools
import json
import lzma
import re
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cbjax.jobs.behaviours import Behaviours

PARQUET, ARROW = ".parquet", ".arrow"
TABLES = PARQUET, ARROW
JSON_LINES = ".jsonl", ".ndjson"
JSON = ".json"
SPREADSHEETS = ".csv", ".tsv"
TEXT = ".txt"
ROWS_IN_TEXT = *JSON_LINES, JSON, *SPREADSHEETS
OTHER_COMPRESSIONS = ".zst", ".zstd", ".lz4", ".zip"
JOB_FILE = ".job"  # Added to the name of a job's output.
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
METADATA = "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"
SHARD = re.compile(r"(?P<name>.+?)-\d+-of-(?P<count>\d+)")  # As in train-00000-of-00004.parquet.
SPLIT = re.compile(r"(?<![a-z])(train(ing)?|valid(ation)?|val|dev|test(ing)?|eval)(?![a-z])")
STATE = "state.json"  # `save_to_disk` lists its files here. Caches of `map` may lie beside them.
PARTITION = re.compile(r"([^=]+)=(.*)")  # A folder's name, as in lang=en.
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

Splits = dict[tuple[Path, str | None], list[Path]]  # Files, by their folder and their pattern.


def format_of_file(path: Path) -> str:
    """Returns the extension that tells a file's format, which stands ahead of any `.gz`."""
    is_compressed = path.suffix.lower() in DECOMPRESSORS
    return (Path(path.stem) if is_compressed else path).suffix.lower()


def files_in(folder: Path, output: Path | None, behaviours: Behaviours) -> list[Path]:
    """A folder with several splits is refused, since a job on all of them is seldom meant."""
    splits: Splits = collections.defaultdict(list)
    found = _data_files(folder)
    chosen = _with_rows(found, output)
    if behaviours.checks_input_files:
        chosen = _checked(chosen, found)
    for path in chosen:
        pattern = _split_pattern(path, in_any_case=behaviours.checks_input_files)
        splits[path.parent if pattern else _above_partitions(path, folder), pattern].append(path)
    if not splits:
        raise ValueError(
            f"{folder} is a folder with no Parquet, Arrow, JSON or CSV files; give a file"
        )
    if len(splits) > 1:
        choices = ", ".join(f"'{choice}'" for choice in _choices(splits))
        raise ValueError(
            f"{folder} has several splits or subsets; give --input one of {choices:.2000}"
        )
    (parent, pattern), files = splits.popitem()
    shard = SHARD.match(files[0].name)
    if shard and len(files) != int(shard["count"]):
        raise ValueError(
            f"{parent} has {len(files)} of the {int(shard['count'])} files of {shard['name']}; "
            f"to run on only these, give --input '{parent / str(pattern)}'"
        )
    return files


def files_matching(pattern: Path, output: Path | None, behaviours: Behaviours) -> list[Path]:
    """`*` matches within a name, and `**` any folders."""
    escaped = "*".join(map(glob.escape, str(pattern).split("*")))
    found = [path for path in map(Path, glob.glob(escaped, recursive=True)) if not path.is_dir()]
    if behaviours.checks_input_files:
        files = _checked(_all_with_rows(found, output), found)
    else:
        files = _with_rows(found, output)
    if not files:
        raise FileNotFoundError(
            f"no Parquet, Arrow, JSON or CSV file matches {pattern}; check the pattern"
        )
    return sorted(files, key=_in_numeric_order)


def partition_columns(source: Path, file: Path) -> dict[str, str | None]:
    """The columns that a partitioned table has in its folders' names, and not in its files.

    Only folders below `source`, or from its first `*` on, count. Others may be named after a run.
    """
    fixed = list(itertools.takewhile(lambda part: "*" not in part, source.parts))
    columns = {}
    for match in filter(None, map(PARTITION.fullmatch, file.parent.parts[len(fixed) :])):
        name, value = map(urllib.parse.unquote, match.groups())
        columns[name] = None if value == NULL_PARTITION else value
    return columns


def _above_partitions(file: Path, top: Path) -> Path:
    """The folder of the table that this file is a part of. A partition by split is a table."""
    folder = file.parent
    while folder != top and PARTITION.fullmatch(folder.name) and not SPLIT.search(folder.name):
        folder = folder.parent
    return folder


def _data_files(folder: Path) -> list[Path]:
    if (folder / STATE).exists():
        try:
            listed = json.loads((folder / STATE).read_bytes())["_data_files"]
            return [folder / item["filename"] for item in listed]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{folder / STATE} does not list a data set's files") from error
    files = []
    for path in sorted(folder.iterdir(), key=_in_numeric_order):
        if path.name.startswith((".", "_")):  # Caches, and the files of a write under way.
            continue
        if path.is_dir():
            files += _data_files(path)
        else:
            files.append(path)
    return files


def _with_rows(files: list[Path], output: Path | None) -> list[Path]:
    """Picks the tables, or if there are none, the rows in text. A job's output is never input."""
    if tables := [path for path in files if path.suffix.lower() in TABLES]:
        return tables
    texts = (path for path in files if format_of_file(path) in ROWS_IN_TEXT)
    results = output and output.resolve()
    return [path for path in texts if path.name not in METADATA and path.resolve() != results]


def _all_with_rows(files: list[Path], output: Path | None) -> list[Path]:
    """Picks the files of every format, since the user's pattern has named them."""
    others = [path for path in files if path.suffix.lower() not in TABLES]
    chosen = [path for path in files if path.suffix.lower() in TABLES] + _with_rows(others, output)
    prompt_lists = [path for path in files if format_of_file(path) == TEXT]
    if chosen and prompt_lists:
        raise ValueError(
            f"{prompt_lists[0]} could have prompts, or be a note beside {chosen[0].name}; "
            "narrow the pattern to one of those formats"
        )
    return chosen + prompt_lists


def _checked(chosen: list[Path], found: list[Path]) -> list[Path]:
    """Leaves out other jobs' results, and refuses files whose rows would be lost or read twice."""
    files = [path for path in chosen if not path.with_name(path.name + JOB_FILE).exists()]
    formats = set(map(format_of_file, files))
    for path in found:
        is_unreadable = path.suffix.lower() in OTHER_COMPRESSIONS
        if is_unreadable and format_of_file(Path(path.stem)) in formats:
            raise ValueError(f"{path}: {path.suffix} files are not supported; decompress it")
    listed = set(files)
    for path in files:
        if path.suffix.lower() in DECOMPRESSORS and path.with_suffix("") in listed:
            raise ValueError(f"{path} lies beside {path.stem}; remove one, or give a pattern")
    return files


def _split_pattern(path: Path, in_any_case: bool) -> str | None:
    """A pattern for the files of this one's split in its folder, if its name tells the split."""
    extension = path.name[path.name.lower().rindex(format_of_file(path)) :]
    if shard := SHARD.match(path.name):
        return f"{shard['name']}-*{extension}"
    stem = path.name.removesuffix(extension)
    split = SPLIT.search(stem) or (SPLIT.search(stem.lower()) if in_any_case else None)
    return f"{path.name[: split.end()]}*{extension}" if split else None


def _choices(splits: Splits) -> Iterator[Path]:
    """For each split, the folder that it has to itself, or else its pattern or its files."""
    per_folder = collections.Counter(parent for parent, _ in splits)
    for (parent, pattern), files in splits.items():
        if per_folder[parent] == 1 and not any(parent in x.parents for x in per_folder):
            yield parent
        elif pattern and len(files) > 1:
            yield parent / pattern
        else:
            yield from files


def _in_numeric_order(path: Path) -> list[str | int]:
    """So that part-10 comes after part-9."""
    pieces = re.split(r"(\d+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
