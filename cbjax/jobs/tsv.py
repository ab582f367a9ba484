"""Tells the two kinds of TSV file apart.

In a plain one, a line is a row and a quote is an ordinary character. pandas and spreadsheets quote
cells as in CSV, so that a cell may hold tabs and line breaks.
"""

import csv
import re
from collections.abc import Iterator
from typing import IO

QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
# Spreadsheets quote a cell that has any of these, and other writers do so for fewer.
CALLS_FOR_QUOTES = re.compile(r'[",;\t]|^\s|\s$|^$')


def has_plain_quotes(file: IO[str], separator: str) -> bool:
    """Whether the quotes in a file, which starts with its header, are ordinary characters."""
    titles = next(_plain_rows(file, separator))
    if any(title.lstrip().startswith('"') for title in titles):
        return False
    if any(len(cells) != len(titles) for cells in _plain_rows(file, separator)):
        return False

    # Every line is a whole row. Look for anything that a writer who quotes would not have done.
    is_plain = False
    try:
        for lines in _lines_of_quoted_rows(file, separator):
            rows = [_plain_cells(line, separator) for line in lines if line.strip()]
            cells = [cell for row in rows for cell in row]
            if len(lines) == 1:
                is_plain |= any(map(_is_not_as_a_writer_quotes, cells))
            elif _are_alike(rows) and not any('""' in cell for cell in cells):
                is_plain = True
    except csv.Error:
        return True
    return is_plain


def _plain_cells(line: str, separator: str) -> list[str]:
    return line.rstrip("\r\n").split(separator)


def _plain_rows(file: IO[str], separator: str) -> Iterator[list[str]]:
    file.seek(0)
    return (_plain_cells(line, separator) for line in file if line.strip())


def _lines_of_quoted_rows(file: IO[str], separator: str) -> Iterator[list[str]]:
    """Yields the lines of each row as CSV's rules find it. Raises if a row breaks those rules."""
    lines: list[str] = []

    def noting_lines() -> Iterator[str]:
        for line in file:
            lines.append(line)
            yield line

    file.seek(0)
    width = 0
    for cells in csv.reader(noting_lines(), delimiter=separator, strict=True):
        width = width or len(cells)
        if "".join(cells).strip() and len(cells) != width:
            raise csv.Error("the row has another width than the header")
        yield lines.copy()
        lines.clear()


def _is_not_as_a_writer_quotes(cell: str) -> bool:
    """Whether a cell has quotes that are not around it, or are around it to no purpose."""
    quoted = QUOTED.fullmatch(cell)
    return not CALLS_FOR_QUOTES.search(quoted[1]) if quoted else '"' in cell


def _are_alike(rows: list[list[str]]) -> bool:
    """Whether lines look like rows of one table, and not like code or a table inside a cell."""
    width = len(rows[0])
    has_blank_start = any(not row[0].strip() for row in rows[1:])
    if width == 1 or has_blank_start:
        return False
    # Each line has just the header's tabs. In a quoted cell, that is a likely chance only with one.
    if width > 2 or rows[0][0].startswith('"'):
        return True
    is_numbered = all(row[0].strip().isdigit() for row in rows)
    kinds = {tuple(cell.strip().isdigit() for cell in row) for row in rows}
    return is_numbered or len(kinds) == 1
