"""Finds the Parquet or Arrow files of one split of a data set, from a folder or a pattern."""

import collections
import glob
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

PARQUET, ARROW = ".parquet", ".arrow"
SHARD = re.compile(r"(?P<name>.+?)-\d+-of-(?P<count>\d+)")  # As in train-00000-of-00004.parquet.
SPLIT = re.compile(r"(?<![a-z])(train(ing)?|valid(ation)?|val|dev|test(ing)?|eval)(?![a-z])")
STATE = "state.json"  # `save_to_disk` lists its files here. Caches of `map` may lie beside them.
PARTITION = re.compile(r"([^=]+)=(.*)")  # A folder's name, as in lang=en.
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

Splits = dict[tuple[Path, str | None], list[Path]]  # Files, by their folder and their pattern.


def files_in(folder: Path) -> list[Path]:
    """A folder with several splits is refused, since a job on all of them is seldom meant."""
    splits: Splits = collections.defaultdict(list)
    for path in _data_files(folder):
        pattern = _split_pattern(path)
        splits[path.parent if pattern else _above_partitions(path, folder), pattern].append(path)
    if not splits:
        raise ValueError(f"{folder} is a folder with no Parquet or Arrow files; give a file")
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


def files_matching(pattern: Path) -> list[Path]:
    """`*` matches within a name, and `**` any folders."""
    escaped = "*".join(map(glob.escape, str(pattern).split("*")))
    files = [path for path in map(Path, glob.glob(escaped, recursive=True)) if _is_table(path)]
    if not files:
        raise FileNotFoundError(f"no Parquet or Arrow file matches {pattern}; check the pattern")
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
        elif _is_table(path):
            files.append(path)
    return files


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (PARQUET, ARROW) and not path.is_dir()


def _split_pattern(path: Path) -> str | None:
    """A pattern for the files of this one's split in its folder, if its name tells the split."""
    if shard := SHARD.match(path.name):
        return f"{shard['name']}-*{path.suffix}"
    split = SPLIT.search(path.stem)
    return f"{path.stem[: split.end()]}*{path.suffix}" if split else None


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
