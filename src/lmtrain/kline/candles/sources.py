"""From a file, folder, glob, archive or table in memory to its sheets of cells. Each format of candles is here."""

import codecs
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, TypeGuard

import pandas as pd
import pyarrow as pa

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.archives import open_files, without_suffix
from lmtrain.files.columnar import COLUMNAR_SUFFIXES, read_batches
from lmtrain.files.compression import read_errors
from lmtrain.files.json_rows import JSON_SUFFIXES, json_tables
from lmtrain.files.paths import StrPath, suffix_of
from lmtrain.files.text import CHUNK
from lmtrain.files.workbooks import WORKBOOK_SUFFIXES, read_sheets
from lmtrain.kline.candles.delimited import TextSheet
from lmtrain.kline.candles.hints import Hints, setting
from lmtrain.kline.candles.names import PRICES, role_of
from lmtrain.kline.candles.sheets import FrameSheet, GridSheet, Sheet, check_width


class ArrowTable(Protocol):
    """A table of polars, pyarrow or any other library that speaks Arrow."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Source = StrPath | pd.DataFrame | ArrowTable | Sequence[Any] | Mapping[str, Any]
_CCXT_COLUMNS = ["timestamp", "open", "high", "low", "close", "volume"]

SUFFIXES = (".csv", ".tsv", ".txt", *COLUMNAR_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES)
# The columns that mark what our own verbs write: forecasts, their paths, risks, positions and tokens.
_OWN_OUTPUTS = (
    {"close_q05"},
    {"symbol", "path", "amount"},
    {"symbol", "origin", "step"},
    {"origin", "forecast"},
    {"s1", "s2", "tokenizer"},
)
_OWN_FEATURES = {"symbol", "timestamps", "hidden_0"}  # joined to their prices, they are candles


class FoundSheet(NamedTuple):
    sheet: Sheet
    title: str  # the file's name, with as much of its folder as tells it from the others
    tab: str | None = None  # its name in a workbook
    may_be_notes: bool = False  # it came with others, and need not hold candles
    symbol: str | None = None  # its key in a dict, which wins over any column
    has_siblings: bool = False

    @property
    def is_own_output(self) -> bool:
        names = {name for row in self.sheet.head[:1] for name in row}
        is_features = names >= _OWN_FEATURES and "close" not in map(role_of, names)
        return is_features or any({"timestamps", *marks} <= names for marks in _OWN_OUTPUTS)


def open_sheets(source: Source, hints: Hints) -> Iterator[FoundSheet]:
    """Yield the sheets of a source. Each can be read until the next one is asked for."""
    if is_path(source) or (isinstance(source, list | tuple) and source and all(map(is_path, source))):
        yield from _open_files(source, hints)
    elif isinstance(source, Mapping) and source and all(map(_holds_candles, source.values())):
        for symbol, one in source.items():
            for found in open_sheets(one, hints) if is_path(one) else [_in_memory(one, f"The table of {symbol}")]:
                yield found._replace(symbol=str(symbol))
    else:
        yield _in_memory(source, "The DataFrame" if isinstance(source, pd.DataFrame) else "The table")


def is_path(source: object) -> TypeGuard[StrPath]:
    return isinstance(source, str | PathLike)


def _holds_candles(value: Any) -> bool:
    """Whether a dict's value is a symbol's own source, and not a column."""
    is_rows = isinstance(value, list | tuple) and all(isinstance(row, list | tuple | dict) for row in value[:1])
    return is_rows or is_path(value) or (hasattr(value, "columns") and hasattr(value, "shape"))


def _in_memory(table: Any, name: str) -> FoundSheet:
    forms = "Give a path, a list of paths, a pandas, polars or Arrow table, ccxt's rows, or a dict of those by symbol."
    if not isinstance(table, Iterable) and not hasattr(table, "__arrow_c_stream__"):
        raise UserError(f"Candles cannot be read from a {type(table).__name__}. {forms}")
    with as_user_error(f"{name} cannot be read as candles", forms, TypeError, ValueError, pa.ArrowException):
        is_arrow = hasattr(table, "__arrow_c_stream__") and not isinstance(table, pd.DataFrame | pd.Series)
        frame = pa.table(table).to_pandas() if is_arrow else pd.DataFrame(table)
    if isinstance(table, list | tuple) and [*frame.columns] == [*range(len(_CCXT_COLUMNS))]:
        frame = frame.set_axis(_CCXT_COLUMNS, axis=1)
    if frame.columns.empty:
        raise UserError(f"{name} holds no candles. It is empty.")
    return FoundSheet(FrameSheet(name, "a DataFrame", frame), "series")


def _open_files(source: Any, hints: Hints) -> Iterator[FoundSheet]:
    for file, name, title, has_siblings, file_format in open_files(source, SUFFIXES):
        found = partial(FoundSheet, title=without_suffix(title, SUFFIXES), has_siblings=has_siblings)
        with read_errors(name, pa.ArrowException):
            if file_format == "workbook":
                for tab, several, rows in read_sheets(file, name):
                    sheet = GridSheet(f"{name}, sheet {tab}" if several else name, rows)
                    yield found(sheet, tab=tab, may_be_notes=several)
            elif file_format == "columnar":
                form = "Parquet" if file.read(4) == b"PAR1" else "Feather"
                (table,) = read_batches(file, name)
                check_width(name, table.num_columns)
                yield found(FrameSheet(name, form, table.to_pandas()))
            elif suffix_of(Path(name)) in JSON_SUFFIXES:
                for key, framed in _json_sheets(file, name, hints).items():
                    yield found(framed, tab=key, may_be_notes=has_siblings or bool(key))
            else:
                text = TextSheet(name, file, hints.encoding, hints.decimal)
                yield found(text, may_be_notes=has_siblings and title.lower().endswith(".txt"))


def _json_sheets(file: IO[bytes], name: str, hints: Hints) -> dict[str, Sheet]:
    """Return a sheet for each table of the file, by the last key that leads to it, which is often a symbol."""
    given = {column.lower() for columns in hints.named_columns().values() for column in columns}

    def is_header(names: list[str]) -> bool:
        roles = {role_of(one) or one for one in names if role_of(one) or one.lower() in given}
        return len(roles) > 1 and bool(roles & {*PRICES} or given)

    encoding = hints.encoding or json.detect_encoding(file.read(4))
    file.seek(0)
    sheets: dict[str, Sheet] = {}
    with as_user_error(f"Cannot read {name}", f"Name its encoding: {setting('encoding', 'NAME')}.", UnicodeError):
        chunks = codecs.iterdecode(iter(partial(file.read, CHUNK), b""), encoding)
        tables = json_tables(chunks, name, is_header)
        for path, located in tables.items():
            own_name, rows = f"{name}, {path}" if len(tables) > 1 else name, [row for _, row in located]
            key = path.rpartition(".")[2] if len({one.rpartition(".")[2] for one in tables}) == len(tables) else path
            sheets[key] = _json_sheet(own_name, rows)
    return sheets


def _json_sheet(name: str, rows: list[Any]) -> Sheet:
    if all(isinstance(row, dict) for row in rows):
        check_width(name, len({key for row in rows for key in row}))
    elif all(isinstance(row, list) for row in rows):
        check_width(name, max(map(len, rows)))
    else:
        rows = []
    frame = pd.DataFrame(rows)
    return FrameSheet(name, "JSON", frame.rename(columns=lambda label: label if isinstance(label, str) else ""))
