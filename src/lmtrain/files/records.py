"""Files and datasets whose rows need no splitting into cells, read a few rows at a time.

To read another such format as text and as sentence pairs, add a function to `RECORD_FORMATS`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.archives import open_unpacked
from lmtrain.files.columnar import COLUMNAR_SUFFIXES, ChooseColumns, read_batches
from lmtrain.files.json_rows import JSON_SUFFIXES, IsHeader, Rows, json_tables, numbered
from lmtrain.files.paths import suffix_of
from lmtrain.files.text import read_chunks
from lmtrain.files.workbooks import WORKBOOK_SUFFIXES, read_sheets

Records = Rows  # each is a dict, or where the format has no names a list of cells or a bare value
SIDE_FILES = (*WORKBOOK_SUFFIXES, ".arrow")  # which beside a corpus are its notes or a library's cache

_ROWS_AT_ONCE = 256


def read_records(path: Path, encoding: str, is_header: IsHeader, columns: ChooseColumns = list) -> Records:
    """Yield the rows of a file in one of the `RECORD_FORMATS`. A columnar format reads only `columns`."""
    return RECORD_FORMATS[suffix_of(path)](path, encoding, is_header, columns)


def dataset_records(dataset: Any, name: str, columns: ChooseColumns = list) -> Records:
    """Yield the records of a `datasets.Dataset`."""
    batches = dataset.select_columns(columns(dataset.column_names)).with_format("arrow").iter(_ROWS_AT_ONCE)
    yield from numbered((row for batch in batches for row in batch.to_pylist()), name)


def as_cells(row: list[Any]) -> list[str]:
    """Return a row of typed cells as a spreadsheet shows it."""
    whole = (int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row)
    return ["" if cell is None else str(cell) for cell in whole]


def _json(path: Path, encoding: str, is_header: IsHeader, columns: ChooseColumns) -> Records:
    yield from _only_table(json_tables(read_chunks(path, encoding), path, is_header), path)


def _columnar(path: Path, encoding: str, is_header: IsHeader, columns: ChooseColumns) -> Records:
    with open_unpacked(path, seekable=True) as file:
        batches = read_batches(file, path, columns, _ROWS_AT_ONCE)
        yield from numbered((row for batch in batches for row in batch.to_pylist()), path)


def _workbook(path: Path, encoding: str, is_header: IsHeader, columns: ChooseColumns) -> Records:
    with open_unpacked(path, seekable=True) as file:
        sheets = {tab: [*map(as_cells, rows)] for tab, _, rows in read_sheets(file, path) if any(map(any, rows))}
    named = {tab: rows for tab, rows in sheets.items() if any(map(is_header, rows[:20]))}
    yield from _only_table({tab: numbered(rows, path) for tab, rows in (named or sheets).items()}, path)


def _only_table(tables: dict[str, Records], path: Path) -> Records:
    """Several tables may be the splits of one corpus, which must not be read as one."""
    if len(tables) > 1:
        names = ", ".join(repr(name[:30]) for name in list(tables)[:12])
        raise UserError(f"{path} holds several tables: {names}. Save each one that you need as a file of its own.")
    return next(iter(tables.values()), iter(()))


RECORD_FORMATS: dict[str, Callable[[Path, str, IsHeader, ChooseColumns], Records]] = {
    **dict.fromkeys(JSON_SUFFIXES, _json),
    **dict.fromkeys(COLUMNAR_SUFFIXES, _columnar),
    **dict.fromkeys(WORKBOOK_SUFFIXES, _workbook),
}
