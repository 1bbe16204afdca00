"""A rectangle of cells, before anything is known of its meaning: from a DataFrame, a workbook or delimited text.

A sheet shows its first rows, from which the layout is found, and then reads only the columns that are needed.
"""

import csv
import datetime
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lmtrain.errors import UserError, brief
from lmtrain.files.archives import open_unpacked
from lmtrain.files.tables import csv_reader, guess_delimiter, usual_width
from lmtrain.files.text import binary_file_error, encoding_of, open_text
from lmtrain.kline.candles.names import is_total, role_of
from lmtrain.kline.candles.table import BLANKS, Table, looks_like_number, shows_decimal_point
from lmtrain.kline.candles.times import looks_like_clock, looks_like_written_time

HEAD_ROWS = 200  # they must hold any title, the header and a candle
MOST_COLUMNS = 20_000

LONGEST_LINE = 1_000_000  # characters
# Where two give as many numbers, as in `AAPL;0,5`, the earlier one wins.
_SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars", "\uff0c": "Chinese commas", " ": "spaces"}
_SPACED_NAME = r"(?i)(?:adj\S* )?\S+(?: (?:price|interest))?"
_SAMPLE_CHARACTERS = 2000  # of a line, to tell its separator
_CHUNK_ROWS = 50_000


class Sheet(ABC):
    separator: str | None = None

    def __init__(self, name: str, form: str, head: list[list[str]]) -> None:
        self.name = name
        self.form = form  # in words, for `inspect`
        self.head = [[cell.strip() for cell in row] for row in head]
        check_width(name, max(map(len, head), default=0))

    @abstractmethod
    def table(self, first_row: int, labels: list[str], texts: list[int], numbers: list[int]) -> Table:
        """Read the given columns, from that row of `head` on."""


class FrameSheet(Sheet):
    """A DataFrame, with its index as the first columns. Its rows are numbered by their place in it."""

    def __init__(self, name: str, form: str, frame: pd.DataFrame) -> None:
        check_width(name, frame.shape[1])
        has_index = any(frame.index.names) or frame.index.dtype.kind not in "iu"
        levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)] if has_index else []
        self._columns = [*map(pd.Series, levels), *(column.reset_index(drop=True) for _, column in frame.items())]
        header = []
        for row in range(frame.columns.nlevels):
            index_names = [_as_text(level.name) if row == 0 else "" for level in levels]
            header.append([*index_names, *map(_as_text, frame.columns.get_level_values(row))])
        self._header_rows = len(header)
        rows = zip(*(map(_as_text, column.iloc[:HEAD_ROWS]) for column in self._columns), strict=True)
        super().__init__(name, form, [*header, *map(list, rows)])

    def table(self, first_row: int, labels: list[str], texts: list[int], numbers: list[int]) -> Table:
        if first_row < self._header_rows:
            raise UserError(f"{self.name} has a candle for its column names. Read its file with header=None.")
        cells = {col: self._columns[col] for col in (*texts, *numbers)}
        cells |= {col: column.map(_as_text) for col, column in cells.items() if column.dtype == object}
        return Table(self.name, labels, pd.DataFrame(cells, copy=False).iloc[first_row - self._header_rows :])


class GridSheet(Sheet):
    """A workbook's sheet, where each cell has a type of its own."""

    def __init__(self, name: str, rows: list[list[Any]]) -> None:
        self._rows = rows
        super().__init__(name, "a workbook's sheet", [list(map(_as_text, row)) for row in rows[:HEAD_ROWS]])

    def table(self, first_row: int, labels: list[str], texts: list[int], numbers: list[int]) -> Table:
        cells = {col: [_as_text(row[col]) for row in self._rows[first_row:]] for col in (*texts, *numbers)}
        return Table(self.name, labels, pd.DataFrame(cells, range(first_row + 1, len(self._rows) + 1), dtype=str))


class TextSheet(Sheet):
    """A file of delimited text, which is read again for the columns that are needed."""

    separator: str

    def __init__(self, path: Path, encoding: str | None, decimal: str | None) -> None:
        self.name = str(path)
        self._path = path
        self._decimal = decimal
        self._encoding = encoding_of(path, encoding)
        head = list(islice(self._lines(whole=False), HEAD_ROWS))
        self.separator = _find_separator([line[:_SAMPLE_CHARACTERS].strip() for line in head[-20:]])
        form = f"{self._encoding} text, with {_SEPARATORS[self.separator]}"
        rows = [row for _, row in self._rows(head)]
        width = usual_width([without_trailing_blanks(row) for row in rows])
        rows = [_as_header(row, self.separator, width) or row for row in rows]
        if self.separator == " ":
            last = next((row for row in reversed(rows) if len(row) == width), [])
            rows = [_spaced_header(row, last) or row for row in rows]
        super().__init__(self.name, form, rows)
        self._is_a_row_a_line = len(self.head) == len(head)

    def table(self, first_row: int, labels: list[str], texts: list[int], numbers: list[int]) -> Table:
        sample = (cell for row in self.head[first_row:] for col, cell in enumerate(row) if col in numbers[:50])
        if self._is_a_row_a_line and self._decimal != "comma" and any(map(shows_decimal_point, sample)):
            with suppress(ValueError):
                return Table(self.name, labels, self._read_plain(first_row, len(labels), texts, numbers))
        return self._read_any(first_row, labels, [*texts, *numbers])

    def _read_plain(self, first_row: int, width: int, texts: list[int], numbers: list[int]) -> pd.DataFrame:
        """Read even rows of plain numbers with pyarrow, which is many times faster. Raise ValueError for others."""
        types = {str(col): pa.large_string() for col in texts} | {str(col): pa.float64() for col in numbers}
        with open_unpacked(self._path, whole=True) as file:
            read = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(
                    skip_rows=first_row,
                    column_names=list(map(str, range(width))),
                    encoding=self._encoding,
                    use_threads=False,
                ),
                # Were quotes honoured, a stray one would swallow the rows after it.
                pyarrow.csv.ParseOptions(delimiter=self.separator, quote_char=False, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=BLANKS),
            )
        cells = {}
        for col in (*texts, *numbers):
            column = read[str(col)]
            read = read.drop_columns(str(col))  # each is freed as it is converted
            if col in texts:
                column = pc.utf8_trim(column, '"\ufeff')
                if pc.any(pc.match_substring(column, '"')).as_py():
                    raise ValueError("a quote inside a cell")
            cells[col] = column.to_pandas()
        frame = pd.DataFrame(cells, copy=False)
        return frame.set_axis(frame.index + first_row + 1)

    def _read_any(self, first_row: int, labels: list[str], cols: list[int]) -> Table:
        width = len(labels)
        chunks = []
        short = []
        rows = islice(self._rows(self._lines(whole=True)), first_row, None)
        while chunk := dict(islice(rows, _CHUNK_ROWS)):
            for number, row in chunk.items():
                if len(row) != width:
                    if _is_row_of_totals(row):
                        row[:] = ["Total"] * width  # its cells cannot be told apart, and it is left out as a note
                    elif self._lacks_cells(number, row, width, max(cols)):
                        short.append(number)
                    row += [""] * (width - len(row))
            cells = {col: [row[col] for row in chunk.values()] for col in cols}
            chunks.append(pd.DataFrame(cells, list(chunk), dtype=str))
        return Table(self.name, labels, pd.concat(chunks), tuple(short))

    def _lacks_cells(self, number: int, row: list[str], width: int, last_used: int) -> bool:
        """Whether the row is a candle that can be read although it is short. Refuses one that cannot."""
        line = self.separator.join(row)
        by_any_separator = max(_numbers_in_lines([line], separator) for separator in _SEPARATORS.keys() - {" "})
        if max(sum(map(looks_like_number, row)), by_any_separator - 2) < 2:
            return False  # a note, or an empty row
        if len(row) <= last_used or any(cell.strip() for cell in row[width:]):
            raise UserError(
                f"{self.name}, row {number} has {len(row)} cells, where {width} are expected: {line[:80]!r}. Give "
                f"each column a cell, between {_SEPARATORS[self.separator]}, and quote a cell that holds one."
            )
        return len(row) < width

    def _rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        reader = csv_reader(lines, self.separator)
        number = line = 0
        try:
            for number, row in enumerate(reader, 1):
                later_lines = "".join(row).splitlines()[1:3] if reader.line_num > line + 1 else None
                if later_lines and _numbers_in_lines(later_lines, self.separator) > 2:
                    raise UserError(f"{self.name}, row {number} opens a quote that runs on into other rows. Close it.")
                line = reader.line_num
                yield number, row
        except csv.Error as error:
            raise UserError(
                f"Cannot read {self.name}, row {number + 1}: {error}. Look there for an open quote."
            ) from None

    def _lines(self, whole: bool) -> Iterator[str]:
        with open_text(self._path, self._encoding, newline="", whole=whole) as text:
            while line := text.readline(LONGEST_LINE + 1):
                if "\0" in line:
                    raise binary_file_error(self._path)
                if len(line) > LONGEST_LINE:
                    raise UserError(f"{self.name} has a line of over {LONGEST_LINE:,} characters, which is the limit.")
                if len(line) >= MOST_COLUMNS:  # a shorter one has no room for too many
                    check_width(self.name, max(map(line.count, _SEPARATORS.keys() - {" "})) + 1)
                yield line.lstrip("\ufeff")


def _find_separator(lines: list[str]) -> str:
    """Spaces must give a whole candle to beat another separator, as `4 Dec 2012,1.31` has more numbers by spaces."""
    others = [separator for separator in _SEPARATORS if separator != " "]
    has_candle = any(_numbers_in_lines([line], " ") >= 4 for line in lines)
    has_numbers = any(_numbers_in_lines(lines, one) for one in others)
    if not has_candle and not has_numbers and any(one in lines[-1] for one in others if lines):
        return guess_delimiter(lines, others, line_by_line=True)  # a table of words, as one of events is
    candidates = _SEPARATORS if has_candle or not has_numbers else others
    return guess_delimiter(lines, candidates, _count_numbers, line_by_line=True)


def _as_header(row: list[str], separator: str, width: int) -> list[str] | None:
    """Return the names of a header that has another separator than the rows, which have `width` cells."""
    if len(row) >= width:
        return None
    for other in _SEPARATORS:
        names: list[str] = next(
            csv_reader([" ".join(separator.join(row).splitlines())[:_SAMPLE_CHARACTERS]], other), []
        )
        if len(without_trailing_blanks(names)) == width and sum(map(bool, map(role_of, names))) > width / 2:
            return names
    return None


def _spaced_header(row: list[str], candle: list[str]) -> list[str] | None:
    """Return a name for each cell of a candle, from a header that spaces have cut into more or fewer.

    A name or a time may hold a space, and pandas and R write no name above the row numbers.
    """
    if not row or not candle or any(map(looks_like_written_time, row)) or _count_numbers([row]) > 1:
        return None
    names = list(row) if any(" " in name for name in row) else re.findall(_SPACED_NAME, " ".join(row))
    has_clock = any(looks_like_written_time(date) and _is_clock(clock) for date, clock in pairwise(candle))
    times = [col for col, name in enumerate(names) if role_of(name) == "timestamps"]
    if has_clock and len(times) == 1 and len(names) < len(candle):
        names.insert(times[0] + 1, "")
    unnamed = len(candle) - len(names)
    is_index = unnamed == 1 and (not times or (candle[0].isdecimal() and len(candle[0]) < 5))
    is_index |= unnamed == 2 and has_clock and not times
    return [""] * unnamed + names if unnamed == 0 or is_index else None


def _is_clock(cell: str) -> bool:
    return ":" in cell and looks_like_clock(cell)


def _is_row_of_totals(row: list[str]) -> bool:
    return is_total(next(filter(str.strip, row), "")) and not any(map(looks_like_written_time, row))


def without_trailing_blanks(row: list[str]) -> list[str]:
    return row[: max((col + 1 for col, cell in enumerate(row) if cell.strip()), default=0)]


def _count_numbers(rows: Iterable[list[str]]) -> int:
    """Count the cells that look like numbers. The wrong separator leaves numbers stuck together."""
    return sum(looks_like_number(cell) for row in rows if len(row) > 1 for cell in row)


def _numbers_in_lines(lines: list[str], separator: str) -> int:
    starts = (re.sub(r"[\r\n]", " ", line[:_SAMPLE_CHARACTERS]).strip() for line in lines)  # a cell may hold a line end
    return _count_numbers(row for start in starts for row in csv_reader([start], separator))


def check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise UserError(f"{name} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Keep the candles' own.")


def _as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | dict):
        return brief(cell)
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float):  # a fourth decimal shows that the point marks no thousands
        return str(int(cell)) if cell.is_integer() else np.format_float_positional(cell, min_digits=4)
    if isinstance(cell, datetime.datetime | datetime.time):
        return cell.isoformat()
    return str(cell)
