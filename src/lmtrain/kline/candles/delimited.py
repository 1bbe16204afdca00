"""A sheet of delimited text."""

import csv
import io
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lmtrain.errors import UserError
from lmtrain.files.delimited import csv_reader, guess_delimiter, usual_width
from lmtrain.kline.candles.hints import setting
from lmtrain.kline.candles.names import role_of
from lmtrain.kline.candles.numbers import looks_like_number, shows_decimal_point
from lmtrain.kline.candles.sheets import HEAD_ROWS, Sheet, check_width
from lmtrain.kline.candles.table import BLANKS, Table

LONGEST_LINE = 1_000_000  # characters
# Where two give as many numbers, as in `AAPL;0,5`, the earlier one wins.
_SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars", "\uff0c": "Chinese commas", " ": "spaces"}
# A file of digits gives few letters to judge by, so the choice is kept to the encodings of English and Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "cp1252"]
_SAMPLE_BYTES = 1 << 20
_CHUNK_ROWS = 50_000


class TextSheet(Sheet):
    separator: str

    def __init__(self, name: str, file: IO[bytes], encoding: str | None, decimal: str | None) -> None:
        self.name, self._file, self._decimal = name, file, decimal
        self._encoding = encoding or self._detect_encoding()
        head = list(islice(self._lines(), HEAD_ROWS))
        self.separator = _find_separator([line[:2000].strip() for line in head[-20:]])
        form = f"{self._encoding.replace('_', '-')} text, with {_SEPARATORS[self.separator]}"
        rows = [row for _, row in self._rows(head)]
        width = usual_width([_without_trailing_blanks(row) for row in rows])
        super().__init__(name, form, [_as_header(row, self.separator, width) or row for row in rows])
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
        self._file.seek(0)
        read = pyarrow.csv.read_csv(
            _Unclosed(self._file),
            pyarrow.csv.ReadOptions(
                skip_rows=first_row,
                column_names=list(map(str, range(width))),
                encoding=self._encoding.replace("_", "-"),
                use_threads=False,
            ),
            # Were quotes honoured, a stray one would swallow the rows after it.
            pyarrow.csv.ParseOptions(delimiter=self.separator, quote_char=False, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=BLANKS),
        )
        cells = {}
        for col in (*texts, *numbers):
            column, read = read[str(col)], read.drop_columns(str(col))  # each is freed as it is converted
            if col in texts:
                column = pc.utf8_trim(column, '"\ufeff')
                if pc.any(pc.match_substring(column, '"')).as_py():
                    raise ValueError("a quote inside a cell")
            cells[col] = column.to_pandas()
        frame = pd.DataFrame(cells, copy=False)
        return frame.set_axis(frame.index + first_row + 1)

    def _read_any(self, first_row: int, labels: list[str], cols: list[int]) -> Table:
        chunks, short, width = [], [], len(labels)
        rows = islice(self._rows(self._lines()), first_row, None)
        while chunk := dict(islice(rows, _CHUNK_ROWS)):
            for number, row in chunk.items():
                if len(row) != width:
                    short += [number] * self._lacks_cells(number, row, width, max(cols))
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
        reader, number, line = csv_reader(lines, self.separator), 0, 0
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

    def _lines(self) -> Iterator[str]:
        self._file.seek(0)
        text = io.TextIOWrapper(_Unclosed(self._file), self._encoding, newline="")  # type: ignore[type-var]
        try:
            while line := text.readline(LONGEST_LINE + 1):
                if "\0" in line:
                    raise self._not_text_error()
                if len(line) > LONGEST_LINE:
                    raise UserError(f"{self.name} has a line of over {LONGEST_LINE:,} characters, which is the limit.")
                if len(line) > 2 * HEAD_ROWS:
                    check_width(self.name, max(map(line.count, _SEPARATORS.keys() - {" "})) + 1)
                yield line.lstrip("\ufeff")
        except UnicodeError:
            raise UserError(
                f"{self.name} is not {self._encoding} text throughout. Name another: {setting('encoding', 'NAME')}."
            ) from None

    def _detect_encoding(self) -> str:
        sample = self._file.read(_SAMPLE_BYTES)
        if len(sample) == _SAMPLE_BYTES:  # end it between two characters
            sample = sample[: next((end for end in range(len(sample) - 4, 0, -4) if sample[end] < ord("0")), None)]
        # Quotes and currency signs count as noise, so any amount of it must pass. What is valid as UTF-8 is UTF-8.
        matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
        if not matches:
            raise self._not_text_error()
        return "utf_8" if any("utf_8" in match.could_be_from_charset for match in matches) else matches[0].encoding

    def _not_text_error(self) -> UserError:
        return UserError(
            f"{self.name} is a binary file, or text in an unusual encoding. Give CSV, JSON, Parquet, Feather or "
            f"Excel, plain or compressed, or name the encoding: {setting('encoding', 'NAME')}."
        )


class _Unclosed(io.RawIOBase):
    """A file wrapper that ignores `close`, because a sheet reads its file more than once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._file.read(size)


def _find_separator(lines: list[str]) -> str:
    """Spaces must give a whole candle to beat another separator, as `4 Dec 2012,1.31` has more numbers by spaces."""
    others = [separator for separator in _SEPARATORS if separator != " "]
    has_candle = any(_numbers_in_lines([line], " ") >= 4 for line in lines)
    candidates = _SEPARATORS if has_candle or not any(_numbers_in_lines(lines, one) for one in others) else others
    return guess_delimiter(lines, candidates, _count_numbers, line_by_line=True)


def _as_header(row: list[str], separator: str, width: int) -> list[str] | None:
    """Return the names of a header that has another separator than the rows, which have `width` cells."""
    for other in _SEPARATORS if len(row) < width else ():
        names: list[str] = next(csv_reader([" ".join(separator.join(row).splitlines())[:2000]], other), [])
        if len(_without_trailing_blanks(names)) == width and sum(map(bool, map(role_of, names))) > width / 2:
            return names
    return None


def _without_trailing_blanks(row: list[str]) -> list[str]:
    return row[: max((col + 1 for col, cell in enumerate(row) if cell.strip()), default=0)]


def _count_numbers(rows: Iterable[list[str]]) -> int:
    """Count the cells that look like numbers. The wrong separator leaves numbers stuck together."""
    return sum(looks_like_number(cell) for row in rows if len(row) > 1 for cell in row)


def _numbers_in_lines(lines: list[str], separator: str) -> int:
    return _count_numbers(row for line in lines for row in csv_reader([line[:2000].strip()], separator))
