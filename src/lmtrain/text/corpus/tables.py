"""The records of a table of cells, whose header may stand below a title, or be missing."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from lmtrain.errors import UserError
from lmtrain.files import delimited
from lmtrain.files.delimited import LOOK_AHEAD, TITLE_ROWS, Row
from lmtrain.files.paths import suffix_of
from lmtrain.files.records import Records
from lmtrain.files.text import read_chunks, split_at
from lmtrain.text.corpus.fields import REMEDY, is_header, missing_column_error

Rows = Iterator[tuple[str, Row]]  # each after the words that locate it


def delimited_records(path: Path, column: str, encoding: str, keeps_blanks: bool = False) -> Records:
    def lines() -> Iterator[str]:
        return (f"{line}\n" for line in split_at("\n", read_chunks(path, encoding), path))

    start = list(itertools.islice(lines(), LOOK_AHEAD + TITLE_ROWS))
    candidates = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
    delimiter, top = _find_header_line(start, candidates, column)
    delimiter = delimiter or delimited.guess_delimiter(start, candidates)
    spaced = f"{delimiter} " in start[top or 0] if start else False  # as typed by hand
    if top is None:
        spaced = spaced and all(line.count(delimiter + " ") == line.count(delimiter) for line in start)
    body = itertools.islice(lines(), top, None)
    if delimiter == "\t" and delimited.has_csv_quoting(itertools.islice(lines(), top, None)) is False:
        rows: Iterator[tuple[int, Row]] = enumerate((line[:-1].split("\t") for line in body), (top or 0) + 1)
    else:
        rows = delimited.read_rows(body, path, delimiter, spaced, (top or 0) + 1)

    def located() -> Rows:
        for line, row in rows:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                cause = "a quote at the start of a text takes in the rows below"
                raise delimited.unreadable_row(path, line, delimiter, cause)
            yield f"Line {line:,} of {path}", row

    return table_records(located(), path, column, delimited.quoting_advice(delimiter), keeps_blanks)


def table_records(
    rows: Rows, path: Path, column: str, advice: str = "Give each row the same cells.", keeps_blanks: bool = False
) -> Records:
    """Yield each row as a record. The column of text has the name `column`, also where the file gives it none.

    An empty line is a blank row only in a table of one column.
    """
    rows, ahead = itertools.tee(row for row in rows if not delimited.is_delimiter_hint(row[1]))
    filled = ((number, row) for number, (_, row) in enumerate(ahead) if any(map(str.strip, row)))
    start = list(itertools.islice(filled, LOOK_AHEAD + TITLE_ROWS))
    del ahead, filled  # or the tee would keep every row
    if not (cells := [row for _, row in start]):
        return
    if (top := _header_row(cells, column)) is not None:
        names, first = cells[top], top + 1
    else:
        names, first = _name_columns(cells, path, column)
    places = {name: names.index(name) for name in names}
    for where, row in itertools.islice(rows, start[first - 1][0] + 1 if first else 0, None):
        if not any(map(str.strip, row)):
            if keeps_blanks and (len(row) > 1 or len(names) == 1):
                yield where, dict.fromkeys(names, "")
            continue
        if len(row) < len(names) or any(row[len(names) :]):
            raise UserError(f"{where} has {len(row)} fields, not {len(names)}. {advice}")
        yield where, {name: row[place] for name, place in places.items()}


def _find_header_line(lines: list[str], candidates: str, column: str) -> tuple[str | None, int | None]:
    """Return the delimiter under which a header names the column, and the header's line, counted from 0."""
    csv.field_size_limit(delimited.LONGEST_LINE)
    found = {}
    for mark in candidates:
        rows: list[Row] = [next(delimited.csv_reader([line], mark), []) for line in lines[: TITLE_ROWS + 1]]
        if (top := _header_row(rows, column)) is not None:
            found[mark] = top, -len(rows[top])
    if not found:
        return None, None
    best = min(found, key=found.__getitem__)
    return best if found[best][1] < -1 else ",", found[best][0]


def _header_row(rows: list[Row], column: str) -> int | None:
    """Find the header. A title has fewer cells, so that a row whose type is `text` is not taken for one."""
    if rows and _is_named_by_number(rows[0], column):
        return 0
    widest_title = 0
    for number, row in enumerate(rows[: TITLE_ROWS + 1]):
        filled = sum(bool(cell.strip(" ,;\t")) for cell in row)
        if is_header(row, column) and widest_title < max(filled, 2):
            return number
        is_sentence = all(cell.startswith(" ") for cell in row[1:]) and _is_prose("".join(row))  # split at its commas
        widest_title = max(widest_title, 1 if is_sentence else filled)
    return None


def _is_named_by_number(row: Row, column: str) -> bool:
    """Whether the column's number is its name: among pandas' `0` and `1`, or as `2024` is, which is no position."""
    if not column.isdecimal() or column not in row:
        return False
    return not 1 <= int(column) <= len(row) or all(cell.isdecimal() for cell in row[row[0] == "" :])


def _name_columns(rows: list[Row], path: Path, column: str) -> tuple[Row, int]:
    """Find the text by its number, or as the only column of sentences. Return the names, and the first row of data."""
    width = delimited.usual_width(rows)
    full = [number for number, row in enumerate(rows) if len(row) >= width]
    top = next((one for one in full if width == 1 or any(rows[one][1:]) or _is_prose(rows[one][0])), full[0])
    first, below = rows[top], [row for row in rows[top + 1 :] if len(row) >= width]
    columns = [[row[col] for row in below or [first]] for col in range(width)]
    prose = [col for col, cells in enumerate(columns) if sum(map(_is_prose, cells)) > len(cells) / 2]
    names_numbers = any(all(map(_has_digit, cells)) and not _has_digit(first[col]) for col, cells in enumerate(columns))
    are_names = all(re.fullmatch(r"(?!\d+$)[\w .:#()/-]{0,40}(?<!\.)", cell) for cell in first)
    is_like_the_rest = any(_is_prose(first[col]) or first[col] in cells for col, cells in enumerate(columns) if below)
    has_header = names_numbers or (are_names and not is_like_the_rest)
    if column.isdecimal() and 1 <= int(column) <= width:
        prose, has_header = [int(column) - 1], has_header and bool(prose or names_numbers)
    elif has_header or column != "text":
        raise missing_column_error(first, column, path)
    elif len(prose) != 1 and width > 1:
        start = ", ".join(f"{number} {cell[:30]!r}" for number, cell in enumerate(first[:12], 1))
        raise UserError(f"{path} has no header, and no one column of sentences; it starts with {start}. {REMEDY}")
    return [column if col == (prose or [0])[0] else f"column {col + 1}" for col in range(width)], top + has_header


def _is_prose(cell: str) -> bool:
    """Whether the cell has three words, or as much of a script that is written without spaces."""
    cell = cell[:200]
    words = sum(any(map(str.isalpha, word)) for word in cell.split())
    return words >= 3 or len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", cell)) >= 6


def _has_digit(cell: str) -> bool:
    return bool(re.fullmatch(r"\S*\d\S*", cell.strip()[:100]))
