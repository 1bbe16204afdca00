"""From a file, a folder, a glob, a zip or a table in memory to its sheets of cells."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeGuard

import pandas as pd
import pyarrow as pa

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.archives import ARCHIVE_SUFFIXES, is_pipe, is_zip, members_of, read_errors
from lmtrain.files.paths import StrPath, find_files, suffix_of, unpacked_name
from lmtrain.files.records import (
    RECORD_SUFFIXES,
    columnar_table,
    encoded_files,
    format_of,
    json_tables,
    workbook_sheets,
)
from lmtrain.files.text import warn_of_guessed_encodings
from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.names import PRICES, role_of
from lmtrain.kline.candles.sheets import FrameSheet, GridSheet, Sheet, TextSheet, check_width

_CCXT_COLUMNS = ["timestamp", "open", "high", "low", "close", "volume"]

_SUFFIXES = (".csv", ".tsv", ".txt", *RECORD_SUFFIXES)
# The columns that mark what our own commands write: forecasts, their paths, risks, positions and tokens.
_OWN_OUTPUTS = (
    {"close_q05"},
    {"symbol", "path", "amount"},
    {"symbol", "origin", "step"},
    {"origin", "forecast"},
    {"s1", "s2", "tokenizer"},
)
_OWN_FEATURES = {"symbol", "timestamps", "hidden_0"}  # joined to their prices, they are candles

SAMPLE_CREDIT = "daily candles of five US stocks (Quandl WIKI Prices, public domain, from bokeh-sampledata)"


class ArrowTable(Protocol):
    """A table of polars, pyarrow or any other library that speaks Arrow."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Source = StrPath | pd.DataFrame | ArrowTable | Sequence[Any] | Mapping[str, Any]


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
    """Yield the sheets of a source, one at a time."""
    if is_path(source) or (isinstance(source, list | tuple) and source and all(map(is_path, source))):
        files = list(_titled_files([source] if is_path(source) else source))  # type: ignore[arg-type]
        warn_of_guessed_encodings(encoded_files(path for path, _, _ in files), hints.encoding)
        for path, title, has_siblings in files:
            yield from _sheets_of_file(path, title, has_siblings, hints)
    elif isinstance(source, Mapping) and source and all(map(_holds_candles, source.values())):
        for symbol, one in source.items():
            for found in open_sheets(one, hints) if is_path(one) else [_in_memory(one, f"The table of {symbol}")]:
                yield found._replace(symbol=str(symbol))
    else:
        yield _in_memory(source, "The DataFrame" if isinstance(source, pd.DataFrame) else "The table")


def candle_files(pattern: StrPath) -> list[Path]:
    """Return the files and zips that a path, a folder or a glob stands for. Subfolders are left alone."""
    return find_files(pattern, (*_SUFFIXES, *ARCHIVE_SUFFIXES))


def with_source_index(rows: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Put rows back in their source's order, and under its labels if it is a DataFrame."""
    rows = rows.sort_index(kind="stable")
    return rows.set_axis(source.index[rows.index]) if isinstance(source, pd.DataFrame) else rows.reset_index(drop=True)


def sample_path() -> str:
    """Return the path of the sample candles: daily ones of five US stocks, in a gzipped CSV file."""
    return str(resources.files("bokeh_sampledata") / "_data/stocks.csv.gz")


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
    if isinstance(table, list | tuple) and list(frame.columns) == list(range(len(_CCXT_COLUMNS))):
        frame = frame.set_axis(_CCXT_COLUMNS, axis=1)
    if frame.columns.empty:
        raise UserError(f"{name} holds no candles. It is empty.")
    return FoundSheet(FrameSheet(name, "a DataFrame", frame), "series")


def _titled_files(patterns: Iterable[StrPath]) -> Iterator[tuple[Path, str, bool]]:
    """Yield each file, also of a zip, with its title and whether it has siblings. A title may become a symbol."""
    paths = [path for pattern in patterns for path in candle_files(pattern)]
    paths = [path for path in paths if not path.name.startswith("~$")] or paths  # Excel's lock files
    for path, title in zip(paths, _titles(paths), strict=True):
        if is_pipe(path):
            raise UserError(f"{path} is a pipe or a device, which can be read only once. Save it as a file first.")
        if not is_zip(path):
            yield path, title, len(paths) > 1
            continue
        members = [one for one in members_of(path) if one.name.lower().endswith((*_SUFFIXES, *ARCHIVE_SUFFIXES))]
        if not members:
            raise UserError(f"{path} holds no {' or '.join(_SUFFIXES)} file.")
        if len(members) == 1:
            yield members[0], title, False
            continue
        members.sort(key=Path.as_posix)
        for member, own_title in zip(members, _titles(members), strict=True):
            yield member, f"{title}/{own_title}" if len(paths) > 1 else own_title, True


def _titles(paths: list[Path]) -> Iterator[str]:
    """Name each file without its suffixes, and with enough of its folder to tell AAA/data.csv from BBB/data.csv."""
    root = os.path.commonpath([path.absolute().parent for path in paths])
    for path in paths:
        name = unpacked_name(path.absolute().relative_to(root).as_posix())
        yield name.rpartition(".")[0] if name.lower().endswith((*_SUFFIXES, *ARCHIVE_SUFFIXES)) else name


def _sheets_of_file(path: Path, title: str, has_siblings: bool, hints: Hints) -> Iterator[FoundSheet]:
    found = partial(FoundSheet, title=title, has_siblings=has_siblings)
    form = format_of(path)
    with read_errors(path, pa.ArrowException):
        if form == "text":
            sheet = TextSheet(path, hints.encoding, hints.decimal)
            yield found(sheet, may_be_notes=has_siblings and suffix_of(path) == ".txt")
        elif form == "JSON":
            for key, framed in _json_sheets(path, hints).items():
                yield found(framed, tab=key, may_be_notes=has_siblings or bool(key))
        elif form == "workbook":
            for tab, several, rows in workbook_sheets(path):
                grid = GridSheet(f"{path}, sheet {tab}" if several else str(path), rows)
                yield found(grid, tab=tab, may_be_notes=several)
        else:
            table = columnar_table(path)
            check_width(str(path), table.num_columns)
            yield found(FrameSheet(str(path), form, table.to_pandas()))


def _json_sheets(path: Path, hints: Hints) -> dict[str, Sheet]:
    """Return a sheet for each table of the file, by the last key that leads to it, which is often a symbol."""
    given = {column.lower() for columns in hints.named_columns().values() for column in columns}

    def is_header(names: list[str]) -> bool:
        roles = {role_of(one) or one for one in names if role_of(one) or one.lower() in given}
        return len(roles) > 1 and bool(roles & set(PRICES) or given)

    tables = json_tables(path, hints.encoding, is_header, whole=True)
    are_last_keys_distinct = len({keys.rpartition(".")[2] for keys in tables}) == len(tables)
    sheets = {}
    for keys, located in tables.items():
        name = f"{path}, {keys}" if len(tables) > 1 else str(path)
        key = keys.rpartition(".")[2] if are_last_keys_distinct else keys
        sheets[key] = _json_sheet(name, [row for _, row in located])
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
