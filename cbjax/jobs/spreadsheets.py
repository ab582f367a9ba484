"""Reads the rows of a CSV or TSV file. Every cell stays text.

It uses Python's reader, since pyarrow's has no strict mode: there a stray quote is dropped, or
takes the following rows into its cell, without an error.
"""

import contextlib
import csv
import itertools
import logging
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cbjax.jobs.behaviours import Behaviours
from cbjax.jobs.records import Record, TextRow, folded
from cbjax.jobs.shards import format_of_file
from cbjax.jobs.tsv import has_plain_quotes

logger = logging.getLogger("cbjax")

SEPARATORS = ",", ";", "\t", "|"
NO_SEPARATOR = "\x1f"  # With one column, a spreadsheet may leave any of the usual ones unquoted.
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\1*\s*', re.IGNORECASE)  # Excel's, above the header.
HEAD_LINES = 100  # The header is among these.
INDEX = "Unnamed: 0"  # pandas writes its index first with no name, and reads it under this one.


class TableFormat(NamedTuple):
    """Where a file's header is, and how its rows are written."""

    lines_above: int
    separator: str
    has_blank_after_separator: bool
    has_plain_quotes: bool = False


def read_spreadsheet(
    path: Path,
    lines: Iterator[str],
    prompt_names: Collection[str],
    longest_cell: int,
    behaviours: Behaviours,
) -> Iterator[Record]:
    """The header is the first row that names the prompt's column."""
    csv.field_size_limit(longest_cell)
    head = list(itertools.islice(lines, HEAD_LINES))
    if not "".join(head).strip():
        return
    header = _find_header(path, head, prompt_names)
    lines = itertools.chain(head[header.lines_above :], lines)
    has_one_column = header.separator == NO_SEPARATOR
    is_tsv = header.separator == "\t" or (has_one_column and format_of_file(path) == ".tsv")
    with contextlib.ExitStack() as stack:
        if is_tsv and behaviours.reads_plain_tsv:
            # The whole file decides what a quote means, and a pipe can be read only once.
            copy = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline=""))
            copy.writelines(lines)
            header = header._replace(has_plain_quotes=has_plain_quotes(copy, header.separator))
            copy.seek(0)
            lines = copy
        yield from _records(_rows(path, lines, header))


def _records(rows: Iterator[tuple[str, list[str]]]) -> Iterator[Record]:
    place, titles = next(rows)
    names = _column_names(place, titles)
    for place, cells in rows:
        # Files that were joined repeat their header.
        if _filled(cells) and (cells != titles or len(titles) == 1):
            yield place, _text_row(place, names, cells)


def _find_header(path: Path, head: list[str], prompt_names: Collection[str]) -> TableFormat:
    wanted = set(map(folded, prompt_names))
    declared = SEPARATOR_LINE.fullmatch(head[0])
    separators = (declared[1],) if declared else SEPARATORS
    first_line = 1 if declared else 0
    for last in range(first_line, len(head)):
        index = _start_of_row(head, last)
        line = _as_one_line(head[index : last + 1])
        splits = {separator: _cells(line, separator) for separator in separators}
        fitting = [x for x in separators if wanted.intersection(map(folded, splits[x]))]
        if not fitting:
            continue
        separator = max(fitting, key=lambda x: len(splits[x]))
        above = [_filled(_cells(earlier, separator)) for earlier in head[first_line:index]]
        if not _could_be_titles(above, splits[separator]):
            break  # It is a row of data that has such a word in it.
        if any(above):
            logger.warning(f"{path}: the header is on line {index + 1}; what is above is left out")
        if len(splits[separator]) == 1:
            return TableFormat(index, NO_SEPARATOR, False)
        return TableFormat(index, separator, line.count(separator) == line.count(separator + " "))
    first = next(line.strip() for line in head if line.strip())
    raise ValueError(
        f"{path} needs a header with {' or '.join(prompt_names)}, and starts with {first!r:.200}; "
        "name the prompt's column with --prompt-column, or put the header first"
    )


def _as_one_line(lines: list[str]) -> str:
    return re.sub(r"\r\n|\r|\n", " ", "".join(lines))


def _start_of_row(head: list[str], index: int) -> int:
    """The line on which this one's row starts, since a quoted cell may have line breaks."""
    odd = [i for i in range(index) if head[i].count('"') % 2]
    return odd[-1] if len(odd) % 2 and '"' in head[index] else index


def _could_be_titles(widths: list[int], header: list[str]) -> bool:
    """Titles are narrower than the header, or else are set off from it by an empty row."""
    adjoining = itertools.takewhile(bool, reversed(widths))
    return max(widths, default=0) <= len(header) and max(adjoining, default=0) < _filled(header)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _rows(path: Path, lines: Iterable[str], header: TableFormat) -> Iterator[tuple[str, list[str]]]:
    """Each row's cells, with the place where it starts."""
    reader = csv.reader(
        lines,
        delimiter=header.separator,
        skipinitialspace=header.has_blank_after_separator,
        quoting=csv.QUOTE_NONE if header.has_plain_quotes else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        place = f"{path}, line {header.lines_above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{place}: a cell starts with a quote and does not end with one, or is too long "
                f"({error}); put the whole cell in quotes, and double those inside it"
            ) from error
        if cells is None:
            return
        yield place, cells


def _column_names(place: str, titles: list[str]) -> list[str]:
    """A column that has no title has an empty name."""
    names = [title.strip() for title in titles]
    names[0] = names[0] or INDEX
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ValueError(f"{place}: the header has {name!r:.60} twice; rename one")
        seen.add(name)
    while not names[-1]:
        names.pop()
    return names


def _text_row(place: str, names: list[str], cells: list[str]) -> TextRow:
    if len(cells) < len(names) or _filled(cells[len(names) :]):
        raise ValueError(
            f"{place}: it has {len(cells)} cells, and the header names {len(names)}; "
            "name every column, and put quotes around a cell that has a separator or a line break"
        )
    row = TextRow()
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name:
            row[name] = cell or None
        elif cell.strip():
            raise ValueError(f"{place}: its cell {number} has no name in the header; give it one")
    return row
