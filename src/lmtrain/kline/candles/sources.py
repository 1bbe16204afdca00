"""From a file, folder, glob, archive or DataFrame to its sheets of cells. Each format that candles come in is here."""

from collections.abc import Iterator
from typing import IO, NamedTuple

import pandas as pd
import pyarrow as pa

from lmtrain.errors import as_user_error
from lmtrain.files.archives import check_size, open_files, without_suffix
from lmtrain.files.paths import StrPath
from lmtrain.files.text import read_errors
from lmtrain.kline.candles.delimited import TextSheet
from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.sheets import FrameSheet, GridSheet, Sheet, check_width

Source = StrPath | pd.DataFrame

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")


class FoundSheet(NamedTuple):
    sheet: Sheet
    title: str  # the file's name, with as much of its folder as tells it from the others
    tab: str | None = None  # its name in a workbook
    may_be_notes: bool = False  # it came with others, and need not hold candles


def open_sheets(source: Source, hints: Hints) -> Iterator[FoundSheet]:
    """Yield the sheets of a source. Each can be read until the next one is asked for."""
    if isinstance(source, pd.DataFrame):
        yield FoundSheet(FrameSheet("The DataFrame", "a DataFrame", source), "series")
        return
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
