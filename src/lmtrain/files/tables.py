"""Reading a table as people save it: its format, its delimiter and quoting, and its header below any title.

A task says what it looks for in a `Roles`, and `read_table` gives it the rows as a stream. Candles are read whole and
by columns, for speed, with the same `guess_delimiter` and `find_header`.
"""

import csv
import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.archives import is_pipe
from lmtrain.files.formulas import unescaped
from lmtrain.files.paths import suffix_of
from lmtrain.files.records import (
    Records,
    columnar_records,
    format_of,
    json_tables,
    numbered,
    within_limit,
    workbook_sheets,
)
from lmtrain.files.text import LONGEST_LINE, encoding_of, read_chunks, split_at

Row = list[str]
Rows = Iterator[tuple[str, Row]]  # each after the words that locate it in a message

LOOK_AHEAD = 50  # rows, to tell the delimiter and the header
TITLE_ROWS = 20  # the most that may stand above a header
NO_HEADER, WEAK_HEADER, CLEAR_HEADER = 0, 1, 2  # how much a row looks like the header
_DELIMITER_HINT = re.compile(r"\s*sep=\W?\s*", re.IGNORECASE)  # the line that tells Excel the delimiter


class Roles(ABC):
    """What a task looks for in a table."""

    # A parallel corpus is usually lines that a script has joined with tabs. So only a line feed ends its rows, its
    # delimiter is a tab unless its name or its header shows another, and in doubt its quotes are text.
    is_joined_lines = False

    @abstractmethod
    def are_named(self, names: Row) -> bool:
        """Whether these are the names of the wanted columns. It picks among a file's sheets or JSON tables."""

    @abstractmethod
    def header_score(self, rows: list[Row], number: int) -> int:
        """Say how much that row looks like the header, for `find_header`."""

    def needed_columns(self, names: Row) -> Row:
        """Choose the columns to read, in a format that can leave the others alone."""
        return names

    def cells(self, row: Any, where: str) -> Row:
        """Return a JSON list, or a workbook's row, as a spreadsheet shows it."""
        return [_as_text(cell) for cell in (row if isinstance(row, list) else [row])]


class Grid:
    """A stream of rows of cells, whose first ones have been read to find the header."""

    def __init__(self, rows: Rows, roles: Roles, advice: str) -> None:
        self.advice = advice  # for a row of the wrong width
        first = [one for one in itertools.islice(rows, 1) if not _DELIMITER_HINT.fullmatch("".join(one[1]))]
        self._rest = itertools.chain(first, rows)
        self._start: list[tuple[str, Row]] = []
        self._filled: list[int] = []  # the places in it of the rows that are not blank
        for where, row in self._rest:
            if not is_blank(row):
                self._filled.append(len(self._start))
            self._start.append((where, row))
            if len(self._filled) == TITLE_ROWS + LOOK_AHEAD:
                break
        self.head = [self._start[place][1] for place in self._filled]  # the first rows that are not blank
        self.header = _header_among(self.head, roles)

    def where(self, number: int) -> str:
        """Locate a row of `head` for a message."""
        return self._start[self._filled[number]][0]

    def rows(self, skipped: int, width: int) -> Rows:
        """Yield the rows after so many of `head`. One that is neither blank nor of this width is refused."""
        first = self._filled[skipped - 1] + 1 if skipped else 0
        for where, row in itertools.chain(self._start[first:], self._rest):
            if len(row) != width and not is_blank(row) and (len(row) < width or not is_blank(row[width:])):
                columns = "1 column" if len(row) == 1 else f"{len(row)} columns"
                raise UserError(f"{where} has {columns}, not {width}. {self.advice}")
            yield where, row


def read_table(path: Path, encoding: str | None, roles: Roles) -> Grid | Records:
    """Open a table in any format. It gives records where the format names each cell, and otherwise a grid."""
    form = format_of(path)
    if form == "text":
        return _delimited_grid(path, encoding_of(path, encoding), roles)
    if form == "JSON":
        records = _only_table(json_tables(path, encoding, roles.are_named), path)
    elif form == "workbook":
        records = _only_table(_workbook_tables(path, roles), path)
    else:
        records = columnar_records(path, roles.needed_columns)
    records = within_limit(records)
    start = list(itertools.islice(records, 1))
    records = itertools.chain(start, records)
    if start and _is_list_of_cells(start[0][1]):
        rows = ((where, roles.cells(row, where)) for where, row in records)
        return Grid(rows, roles, "Give each row the same cells.")
    return records


def find_header(rows: list[Row], score: Callable[[int], int]) -> int | None:
    """Return the number of the header among the rows, given how much the row of each number looks like it.

    From `CLEAR_HEADER` up, the best one wins wherever it stands. A `WEAK_HEADER` counts only below nothing but titles,
    which have fewer cells. So a row of data whose type is `text` is not taken for the header of a column of text.
    """
    best = None
    best_score = WEAK_HEADER
    widest_title = 0
    for number, row in enumerate(rows):
        filled = sum(bool(cell.strip(" ,;\t")) for cell in row)
        own_score = score(number)
        if own_score == WEAK_HEADER and best is None and widest_title < max(filled, 2):
            return number
        if own_score > best_score:
            best, best_score = number, own_score
        is_sentence = all(cell.startswith(" ") for cell in row[1:]) and is_prose("".join(row))  # split at its commas
        widest_title = max(widest_title, 1 if is_sentence else filled)
    return best


def is_blank(row: Row) -> bool:
    return not any(map(str.strip, row))


def is_prose(cell: str) -> bool:
    """Whether the cell has three words, or as much of a script that is written without spaces."""
    cell = cell[:200]
    words = sum(any(map(str.isalpha, word)) for word in cell.split())
    return words >= 3 or len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", cell)) >= 6


def usual_width(rows: list[Row]) -> int:
    return _commonest(Counter(len(row) for row in rows if any(row)))


def count_even_rows(rows: list[Row]) -> int:
    """Count the rows that have the usual number of cells, if that is several."""
    width = usual_width(rows)
    return sum(len(row) == width for row in rows if any(row)) if width > 1 else 0


def guess_delimiter(
    lines: list[str],
    candidates: Iterable[str],
    evidence: Callable[[list[Row]], Any] = count_even_rows,
    line_by_line: bool = False,
) -> str:
    """Return the first candidate under which the sample lines give the most evidence, or a comma if none gives any.

    `evidence` scores the rows that a delimiter gives. A reader that knows what its cells hold can pass a sharper
    one. With `line_by_line`, a quote that is left open cannot take in the lines after it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    parts = [[line] for line in lines] if line_by_line else [lines]
    scores = {mark: evidence([row for part in parts for row in csv_reader(part, mark)]) for mark in candidates}
    best = max(scores, key=lambda mark: scores[mark])
    return best if scores[best] else ","


def csv_reader(lines: Iterable[str], delimiter: str) -> Any:
    """Return a lenient `csv.reader`, which ignores the spaces that people type after a delimiter."""
    return csv.reader(map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True)


def read_rows(
    lines: Iterable[str], path: Path, delimiter: str, skip_spaces: bool = True, first_line: int = 1
) -> Iterator[tuple[int, Row]]:
    """Yield each row with the number of the line that it starts on. Broken quoting is refused."""
    csv.field_size_limit(LONGEST_LINE)  # a document can be far longer than the usual limit of 128 KB
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    line = first_line
    try:
        for row in rows:
            yield line, row
            line = first_line + rows.line_num
    except csv.Error as error:
        raise _unreadable_row(path, line, delimiter, str(error)) from None


def aligned_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a file's lines, ended by line feeds alone, as a stray CR would shift one side of a parallel corpus."""
    lines = split_at("\n", read_chunks(path, encoding, newline="\n"), path)
    start = list(itertools.islice(lines, 2))
    if len(start) == 1 and start[0].strip().count("\r") > 1:  # as an old Mac, and Excel on any, saves it
        return iter(start[0].removesuffix("\r").split("\r"))
    return itertools.chain(start, lines)


def _delimited_grid(path: Path, encoding: str, roles: Roles) -> Grid:
    def read_lines() -> Iterator[str]:
        if roles.is_joined_lines:
            return (line.removesuffix("\r").replace("\r", " ") + "\n" for line in aligned_lines(path, encoding))
        return (f"{line}\n" for line in split_at("\n", read_chunks(path, encoding), path))

    lines = read_lines()
    head = list(itertools.islice(lines, TITLE_ROWS + LOOK_AHEAD))
    if roles.is_joined_lines:  # where a stray quote would make a line look like a title
        delimiter, header_line = _delimiter_of_joined_lines(head, path, roles), None
    else:  # a title need not keep the rules of quoting, so the parser starts below it
        delimiter, header_line = _delimiter_and_header_line(head, path, roles)
    top = header_line or 0
    body = itertools.chain(head[top:], lines)

    if delimiter == "\t" and not (roles.is_joined_lines and suffix_of(path) == ".csv"):
        is_quoted = None if is_pipe(path) else _has_csv_quoting(itertools.islice(read_lines(), top, None))
        if is_quoted is False or (is_quoted is None and roles.is_joined_lines):
            cells = (line[:-1].split("\t") for line in body)
            return Grid(
                _located(enumerate(cells, top + 1), path),
                roles,
                "Put one tab between two cells, and none inside a cell.",
            )

    skip_spaces = delimiter != "\t" if roles.is_joined_lines else _is_typed_with_spaces(head, delimiter, header_line)

    has_quoted_header = header_line is not None and head[header_line].startswith('"')
    may_have_stray_quotes = delimiter == "\t" and not roles.is_joined_lines and not has_quoted_header

    def checked_rows() -> Iterator[tuple[int, Row]]:
        for number, row in read_rows(body, path, delimiter, skip_spaces, top + 1):
            if may_have_stray_quotes and any("\t" in cell and "\n" in cell for cell in row):
                raise _unreadable_row(path, number, delimiter, "a quote at the start of a text takes in the rows below")
            yield number, row

    return Grid(_located(checked_rows(), path), roles, _quoting_advice(delimiter))


def _located(rows: Iterable[tuple[int, Row]], path: Path) -> Rows:
    return ((f"Line {number:,} of {path}", list(map(unescaped, row))) for number, row in rows)


def _delimiter_and_header_line(lines: list[str], path: Path, roles: Roles) -> tuple[str, int | None]:
    """Take the delimiter that gives the earliest and widest header, or without one the most even rows."""
    candidates = ",;\t|" if suffix_of(path) == ".csv" else "\t,;|"
    headers = _headers_by_delimiter(lines, candidates, roles)
    if not headers:
        return guess_delimiter(lines, candidates), None
    line, width, delimiter = min(headers, key=lambda header: (header[0], -header[1]))
    return delimiter if width > 1 else candidates[0], line


def _delimiter_of_joined_lines(lines: list[str], path: Path, roles: Roles) -> str:
    """Take a tab, unless the file is named as CSV or has a header without one. Sentences are full of commas."""
    before_tabs = list(itertools.takewhile(lambda line: "\t" not in line, lines))
    if suffix_of(path) == ".csv" or _headers_by_delimiter(before_tabs, ";,|", roles):
        return guess_delimiter(lines, "\t;,|")
    return "\t"


def _headers_by_delimiter(lines: list[str], candidates: str, roles: Roles) -> list[tuple[int, int, str]]:
    """List the line and the width of the header under each delimiter that gives one, with that delimiter."""
    csv.field_size_limit(LONGEST_LINE)
    headers = []
    for delimiter in candidates:
        rows: list[Row] = [next(csv_reader([line], delimiter), []) for line in lines]
        line = _header_among(rows, roles)
        if line is not None:
            headers.append((line, len(rows[line]), delimiter))
    return headers


def _header_among(rows: list[Row], roles: Roles) -> int | None:
    return find_header(rows[: TITLE_ROWS + 1], lambda number: roles.header_score(rows, number))


def _is_typed_with_spaces(lines: list[str], delimiter: str, header_line: int | None) -> bool:
    """Whether a space after the delimiter is only for the eye. The header shows it, or else every line must."""
    spaced = f"{delimiter} "
    if header_line is not None:
        return spaced in lines[header_line]
    return bool(lines) and spaced in lines[0] and all(line.count(spaced) == line.count(delimiter) for line in lines)


def _has_csv_quoting(lines: Iterable[str]) -> bool | None:
    """Tell whether the quotes of a TSV are CSV's or part of the text. None means that it reads either way.

    Both kinds are common: pandas, R and Excel quote, and a corpus that a script has joined with tabs does not.
    """
    taken: list[str] = []  # the lines of the current row

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    seen: Counter[str] = Counter()  # how the cells are written
    widths: Counter[int] = Counter()
    spanning = set()  # of each row whose quotes take in a tab or a line end: its width, and those of its bare lines
    csv.field_size_limit(LONGEST_LINE)
    try:
        for row in csv.reader(remembered(), delimiter="\t", strict=True):
            written = taken[0].rstrip("\r\n").split("\t")
            widths[len(row)] += any(row)
            if len(taken) > 1 or len(written) != len(row or [""]):
                spanning.add((len(row), frozenset(line.count("\t") + 1 for line in taken)))
            elif len(row) > 1:
                seen.update(map(_quoting_of, written, row))
            taken.clear()
    except csv.Error:
        return False
    width = _commonest(widths)
    if any(cells != width for cells, _ in spanning):
        return False
    if any(in_lines != {width} for _, in_lines in spanning):  # only the quotes keep its rows even
        return True
    quoted, bare = seen["quoted"] + seen["quoted comma"], seen["bare"] + seen["bare comma"]
    quotes_all = widths.total() > 1 and quoted and not bare
    quotes_commas = seen["quoted comma"] > 2 and not seen["quoted"] and not seen["bare comma"]  # as Excel does
    return True if (seen["doubled"] or quotes_all or quotes_commas) and not seen["stray"] else None


def _quoting_of(written: str, cell: str) -> str:
    if '"' in cell:
        return "stray" if written == cell else "doubled"
    if written != cell:
        return "quoted comma" if "," in cell else "quoted"
    if not any(map(str.isalpha, cell)):
        return "number"  # which R leaves bare
    return "bare comma" if "," in cell else "bare"


def _commonest(widths: Counter[int]) -> int:
    return widths.most_common(1)[0][0] if widths else 0


def _unreadable_row(path: Path, line: int, delimiter: str, cause: str) -> UserError:
    return UserError(f"Cannot read the row from line {line:,} of {path}: {cause}. {_quoting_advice(delimiter)}")


def _quoting_advice(delimiter: str) -> str:
    return f'Put a text that holds {delimiter!r}, a quote or a line break in "quotes", and double the quotes inside.'


def _workbook_tables(path: Path, roles: Roles) -> dict[str, Records]:
    """Return the sheets that name the wanted columns, or else all that hold anything."""
    sheets = {}
    for tab, _, rows in workbook_sheets(path):
        if any(map(any, rows)):
            sheets[tab] = [list(map(_as_text, row)) for row in rows]
    named = {tab: rows for tab, rows in sheets.items() if any(map(roles.are_named, rows[: TITLE_ROWS + 1]))}
    return {tab: numbered(rows, path) for tab, rows in (named or sheets).items()}


def _only_table(tables: dict[str, Records], path: Path) -> Records:
    """Refuse several tables, because they may be the splits of one corpus, which must not be read as one."""
    if len(tables) > 1:
        names = ", ".join(repr(name[:30]) for name in list(tables)[:12])
        raise UserError(f"{path} holds several tables: {names}. Save each one that you need as a file of its own.")
    return next(iter(tables.values()), iter(()))


def _is_list_of_cells(row: Any) -> bool:
    """A list of records, such as the messages of a conversation, is one value and no row of cells."""
    return isinstance(row, list) and not (row and isinstance(row[0], dict))


def _as_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)
