"""Reads the records of a job's input: JSON Lines, a JSON array, or text with a prompt a line."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

JSON_LINES, JSON, TEXT = (".jsonl", ".ndjson"), ".json", ".txt"
MAX_LINE = 2**26  # Characters. A context of ten million tokens is within it.
BYTE_ORDER_MARK = "\ufeff"

Record = tuple[str, Any]  # Its place, such as "prompts.jsonl, line 3", and its value.


def check_input(path: Path, encoding: str) -> None:
    formats = "JSON Lines (.jsonl), a JSON array (.json) or a prompt a line (.txt)"
    if not path.suffix and not path.is_dir():
        raise ValueError(f"{path} has no extension to tell its format; give a file of {formats}")
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}; check the path")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file of {formats}")
    if path.suffix.lower() not in (*JSON_LINES, JSON, TEXT):
        raise ValueError(f"{path}: {path.suffix} files are not supported; give {formats}")
    try:
        "".encode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding!r} is not a text encoding") from error


def read_records(path: Path, encoding: str) -> Iterator[Record]:
    """Goes through the file once. Only a JSON array is held whole."""
    try:
        with path.open(encoding=encoding) as file:
            if path.suffix.lower() == JSON:
                yield from _json(path, file)
            elif path.suffix.lower() == TEXT:
                yield from _lines(path, _bounded(file))
            else:
                yield from _json_lines(path, _bounded(file))
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text{_near(error)}; name its encoding with --encoding, "
            "such as utf-16, utf-16-le or cp1252"
        ) from error


def _near(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return f" ({error})"
    return f" near {error.object[max(error.start - 20, 0) : error.end + 10]!r}"


def _bounded(file: TextIO) -> Iterator[str]:
    for line in iter(lambda: file.readline(MAX_LINE + 1), ""):
        if "\0" in line:  # UTF-16 and UTF-32 without a byte-order mark are often valid UTF-8.
            raise UnicodeError("it has NUL characters")
        yield line


def _lines(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        place, line = f"{path}, line {number}", line.removesuffix("\n")
        if len(line) > MAX_LINE:
            raise ValueError(f"{place}: it has over {MAX_LINE:,} characters")
        if (line := line.removeprefix(BYTE_ORDER_MARK)).strip():
            yield place, line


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
