"""From a file, folder, glob, archive or table in memory to its sheets of cells. Each format of candles is here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import IO, Any, NamedTuple, Protocol, TypeGuard

import pandas as pd
import pyarrow as pa

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.archives import check_size, open_files, without_suffix
from lmtrain.files.paths import StrPath
from lmtrain.files.text import read_errors
from lmtrain.kline.candles.delimited import TextSheet
from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.sheets import FrameSheet, GridSheet, Sheet, check_width


class ArrowTable(Protocol):
    """A table of polars, pyarrow or any other library that speaks Arrow."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Source = StrPath | pd.DataFrame | ArrowTable | Sequence[Any] | Mapping[str, Any]
_CCXT_COLUMNS = ["timestamp", "open", "high", "low", "close", "volume"]

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")


class FoundSheet(NamedTuple):
    sheet: Sheet
    title: str  # the file's name, with as much of its folder as tells it from the others
    tab: str | None = None  # its name in a workbook
    may_be_notes: bool = False  # it came with others, and need not hold candles
    symbol: str | None = None  # its key in a dict, which wins over any column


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
        stem = without_suffix(title, SUFFIXES)
        with read_errors(name, pa.ArrowException):
            if file_format == "workbook":
                yield from _workbook(file, name, stem)
            elif file_format == "parquet":
                yield FoundSheet(_parquet(file, name), stem)
            else:
                sheet = TextSheet(name, file, hints.encoding, hints.decimal)
                yield FoundSheet(sheet, stem, may_be_notes=has_siblings and title.lower().endswith(".txt"))


def _parquet(file: IO[bytes], name: str) -> Sheet:
    import pyarrow.parquet  # slow to import, as is calamine

    stored = pyarrow.parquet.ParquetFile(file)
    about = stored.metadata
    check_width(name, about.num_columns)
    declared = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    check_size(name, max(declared, 8 * about.num_rows * about.num_columns))
    return FrameSheet(name, "Parquet", stored.read().to_pandas())


def _workbook(file: IO[bytes], name: str, stem: str) -> Iterator[FoundSheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    with as_user_error(f"Cannot read {name}", "Save it again, without a password.", CalamineError):
        book = CalamineWorkbook.from_filelike(file)
        for tab in book.sheet_names:
            sheet, several = book.get_sheet_by_name(tab), len(book.sheet_names) > 1
            check_width(name, sheet.total_width)
            check_size(name, 8 * sheet.total_width * sheet.total_height)
            grid = GridSheet(f"{name}, sheet {tab}" if several else name, sheet.to_python(skip_empty_area=False))
            yield FoundSheet(grid, stem, tab, may_be_notes=several)
