"""Finds a job's input files, and reads their records in whichever format they have."""

import itertools
import json
import lzma
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from cbjax.jobs.behaviours import NEWEST, Behaviours
from cbjax.jobs.records import Record
from cbjax.jobs.shards import (
    DECOMPRESSORS,
    JSON,
    JSON_LINES,
    SPREADSHEETS,
    TABLES,
    TEXT,
    files_in,
    files_matching,
    format_of_file,
    partition_columns,
)
from cbjax.jobs.spreadsheets import read_spreadsheet

MAX_LINE = 2**26  # Characters. A context of ten million tokens is within it.
BYTE_ORDER_MARK = "\ufeff"


def input_files(
    path: Path, encoding: str, output: Path | None = None, behaviours: Behaviours = NEWEST
) -> list[Path]:
    """The files that `--input` stands for, in the order in which they are read."""
    try:
        "".encode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding!r} is not a text encoding") from error
    if path.is_dir():
        return files_in(path, output, behaviours)
    if not path.exists() and "*" in str(path):
        return files_matching(path, output, behaviours)
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}; check the path")
    formats = ".jsonl, .json, .parquet, .arrow, .csv, .tsv, or .txt with a prompt a line"
    if not format_of_file(path):
        raise ValueError(f"{path} has no extension to tell its format; give {formats}")
    is_text = format_of_file(path) in (*JSON_LINES, JSON, TEXT, *SPREADSHEETS)
    if not is_text and path.suffix.lower() not in TABLES:
        raise ValueError(f"{path}: {path.suffix} files are not supported; save it as {formats}")
    return [path]


def read_input(
    source: Path,
    files: list[Path],
    encoding: str,
    prompt_names: Collection[str],
    behaviours: Behaviours = NEWEST,
) -> Iterator[Record]:
    """The records of all the files that `source` stands for."""
    for path in files:
        partition = partition_columns(source, path) if path != source else {}
        for place, record in read_records(path, encoding, prompt_names, behaviours):
            if partition and isinstance(record, dict):
                record = type(record)(partition | record)
            yield place, record


def read_records(
    path: Path, encoding: str, prompt_names: Collection[str], behaviours: Behaviours = NEWEST
) -> Iterator[Record]:
    """Goes through the file once. Only a JSON array is held whole.

    Args:
        prompt_names: The columns that may have the prompt, by which a header is recognized.
    """
    suffix = format_of_file(path)
    if suffix in TABLES:
        from cbjax.jobs.arrow import read_table  # pyarrow is slow to import, and seldom needed.

        yield from read_table(path, behaviours)
        return
    open_file = DECOMPRESSORS.get(path.suffix.lower(), open)
    newline = "" if suffix in SPREADSHEETS and behaviours.keeps_line_ends else None
    try:
        with open_file(path, "rt", encoding=encoding, newline=newline) as file:
            if suffix == JSON:
                yield from _json(path, file)
            elif suffix == TEXT:
                yield from _lines(path, _bounded(file))
            elif suffix in SPREADSHEETS:
                lines = _checked(path, _bounded(file))
                yield from read_spreadsheet(path, lines, prompt_names, MAX_LINE, behaviours)
            else:
                yield from _json_lines(path, _bounded(file))
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text{_near(error)}; name its encoding with --encoding, "
            "such as utf-16, utf-16-le or cp1252"
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise OSError(f"{path} could not be read: {error}") from error


def _near(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return f" ({error})"
    return f" near {error.object[max(error.start - 20, 0) : error.end + 10]!r}"


def _bounded(file: TextIO) -> Iterator[str]:
    for line in iter(lambda: file.readline(MAX_LINE + 2), ""):
        if "\0" in line:  # UTF-16 and UTF-32 without a byte-order mark are often valid UTF-8.
            raise UnicodeError("it has NUL characters")
        yield line


def _checked(path: Path, lines: Iterable[str]) -> Iterator[str]:
    """Files that were joined have a byte-order mark at the start of a later line too."""
    for number, line in enumerate(lines, 1):
        if len(line.rstrip("\r\n")) > MAX_LINE:
            raise ValueError(f"{path}, line {number}: it has over {MAX_LINE:,} characters")
        yield line.removeprefix(BYTE_ORDER_MARK)


def _lines(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(_checked(path, lines), 1):
        if line.strip():
            yield f"{path}, line {number}", line.removesuffix("\n")


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    return ((place, _parse(place, line)) for place, line in _lines(path, lines))


def _json(path: Path, file: TextIO) -> Iterator[Record]:
    """Hugging Face's datasets and pandas write JSON Lines under this extension too."""
    head = []
    for line in _bounded(file):
        head.append(line.removeprefix(BYTE_ORDER_MARK))
        if head[-1].strip():
            break
    if not "".join(head).lstrip().startswith("["):
        return _json_lines(path, itertools.chain(head, _bounded(file)))
    items = _parse(str(path), "".join([*head, file.read()]), whole_file=True)
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))


def _parse(place: str, text: str, whole_file: bool = False) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place += f", line {error.lineno}" * whole_file
        advice = "" if whole_file else "; give a whole object on each line, or an array as .json"
        raise ValueError(
            f"{place}: it is not valid JSON ({error.msg}, column {error.colno}){advice}"
        ) from error
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{place}: it is nested too deeply, or has too long a number") from error
