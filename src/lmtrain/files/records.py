"""Which format a file of tables has, and the formats that keep their cells apart: JSON, Parquet, Feather and workbooks.

Delimited text, whose cells have to be found, is in `tables.py`.
"""

import itertools
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.archives import (
    ZIP_START,
    check_gain,
    check_size,
    checked_zip,
    is_pipe,
    is_zipped_workbook,
    nested_archive_error,
    open_unpacked,
)
from lmtrain.files.paths import suffix_of
from lmtrain.files.text import LONGEST_LINE, peek, read_chunks, split_at

JSON_SUFFIXES = (".jsonl", ".jsonlines", ".ndjson", ".json")
COLUMNAR_SUFFIXES = (".parquet", ".pq", ".feather", ".arrow")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *COLUMNAR_SUFFIXES, *WORKBOOK_SUFFIXES)
SIDE_FILES = (*WORKBOOK_SUFFIXES, ".arrow")  # which beside a corpus are its notes or a library's cache
LONGEST_DOCUMENT = 10**9  # characters

_OLD_EXCEL, _PARQUET, _FIRST_FEATHER, _FEATHER = b"\xd0\xcf\x11\xe0", b"PAR1", b"FEA1", b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 256
_CELL_BYTES = 8
_DEEPEST_TABLE = 4
_SPACE = re.compile(r"[\s\ufeff]*")

Format = Literal["text", "JSON", "Parquet", "Feather", "workbook"]
IsHeader = Callable[[list[str]], bool]  # whether these names are those of the rows that a reader looks for
ChooseColumns = Callable[[list[str]], list[str]]  # from all the columns' names to those that are needed
# Each row after the words that locate it in a message. It is a dict, a list of cells or a bare value.
Records = Iterator[tuple[str, Any]]


def format_of(path: Path) -> Format:
    """Tell the format by the first bytes, and else by the suffix, which may mislead: some brokers' `.xls` is text."""
    suffix = suffix_of(path)
    start = b""
    if not is_pipe(path):
        with open_unpacked(path) as file:
            start = file.read(len(_FEATHER))
    if start.startswith((ZIP_START, _OLD_EXCEL)):
        return "workbook"
    if start.startswith(_PARQUET):
        return "Parquet"
    if start.startswith((_FEATHER, _FIRST_FEATHER, _ARROW_STREAM)) or suffix in COLUMNAR_SUFFIXES:
        return "Feather"
    is_text_as_xls = suffix == ".xls" and b"<" not in start  # HTML and XML have no rows of cells to read
    if suffix in WORKBOOK_SUFFIXES and not is_text_as_xls:
        return "workbook"
    return "JSON" if suffix in JSON_SUFFIXES else "text"


def encoded_files(files: Iterable[Path]) -> Iterator[Path]:
    """Yield the files that are text in some encoding. The other formats, and XML, state their own."""
    return (file for file in files if suffix_of(file) != ".tmx" and format_of(file) in ("text", "JSON"))


def numbered(rows: Iterable[Any], name: object) -> Records:
    return ((f"Row {number:,} of {name}", row) for number, row in enumerate(rows, 1))


def within_limit(records: Records) -> Records:
    """Refuse a row that has more text than a line may, in a format that has no lines to measure."""
    for where, record in records:
        size = 0
        parts = [record]
        while parts:
            part = parts.pop()
            if isinstance(part, str):
                size += len(part)
            elif isinstance(part, dict):
                parts += part.values()
            elif isinstance(part, list):
                parts += part
        if size > LONGEST_LINE:
            raise UserError(f"{where} has over {LONGEST_LINE:,} characters, which is the limit. Divide it.")
        yield where, record


def dataset_records(dataset: Any, name: str, columns: ChooseColumns = list) -> Records:
    """Yield the records of a `datasets.Dataset`."""
    batches = dataset.select_columns(columns(dataset.column_names)).with_format("arrow").iter(_ROWS_AT_ONCE)
    yield from within_limit(numbered((row for batch in batches for row in batch.to_pylist()), name))


def columnar_records(path: Path, columns: ChooseColumns) -> Records:
    """Yield the records of a Parquet or Feather file, of which only a few are in memory at a time."""
    batches = _read_batches(path, columns, _ROWS_AT_ONCE)
    return numbered((row for batch in batches for row in batch.to_pylist()), path)


def columnar_table(path: Path) -> Any:
    """Return all of a Parquet or Feather file as an Arrow table."""
    (table,) = _read_batches(path, list, None)
    return table


def workbook_sheets(path: Path) -> Iterator[tuple[str, bool, list[list[Any]]]]:
    """Yield each sheet's name, whether there are others, and its rows of typed cells."""
    from python_calamine import CalamineError, CalamineWorkbook  # slow to import

    with open_unpacked(path, whole=True) as file:
        if zipfile.is_zipfile(file):
            archive = checked_zip(file, path)
            if not is_zipped_workbook(archive):
                raise nested_archive_error(path)
            check_size(path, sum(member.file_size for member in archive.infolist()))
        file.seek(0)
        with as_user_error(f"Cannot read {path}", "Save it again, without a password.", CalamineError):
            book = CalamineWorkbook.from_filelike(file)
            for tab in book.sheet_names:
                sheet = book.get_sheet_by_name(tab)
                check_size(path, _CELL_BYTES * sheet.total_width * sheet.total_height)
                yield tab, len(book.sheet_names) > 1, sheet.to_python(skip_empty_area=False)


def json_tables(path: Path, encoding: str | None, is_header: IsHeader, whole: bool = False) -> dict[str, Records]:
    """Return a file's tables, by the keys that lead to them. `whole` is that of `open_unpacked`.

    The file has a row on each line, or tables in any of the shapes that APIs and pandas write.
    """
    start, chunks = peek(read_chunks(path, encoding, whole=whole), 1000)
    may_be_one_line = start.lstrip().startswith("[") or suffix_of(path) == ".json"
    lines = enumerate(split_at("\n", chunks, path, LONGEST_DOCUMENT if may_be_one_line else LONGEST_LINE), 1)
    filled = ((number, line.lstrip("\ufeff")) for number, line in lines if line.strip())  # joined files keep BOMs
    head = list(itertools.islice(filled, 2))
    if not head:
        return {"": iter(())}
    every = itertools.chain(head, filled)
    if (len(head) == 2 or not may_be_one_line) and _is_whole(head[0][1]):
        return {"": ((f"Line {number:,} of {path}", _parse_line(line, path, number)) for number, line in every)}
    values = _parse_document(every, path)
    tables = _tables_in(values[0], is_header) if len(values) == 1 else {}
    return {key: numbered(rows, path) for key, rows in (tables or {"": values}).items()}


def _read_batches(path: Path, columns: ChooseColumns, rows: int | None) -> Iterator[Any]:
    """Yield Arrow tables of so many rows, with the chosen columns. Without `rows`, yield the file as one table."""
    import pyarrow  # slow to import

    problem = f"Cannot read {path} as Parquet or Feather"
    with (
        open_unpacked(path, whole=True) as file,
        as_user_error(problem, "Copy it again.", OSError, pyarrow.ArrowException),
    ):
        packed_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        start = file.read(len(_FEATHER))
        file.seek(0)
        if start.startswith(_PARQUET):
            yield from _parquet_batches(file, path, packed_size, columns, rows)
            return
        schema, batches = _open_feather(file, start)
        held = []
        size = 0
        for batch in batches:
            size += batch.nbytes
            check_gain(path, size, packed_size)
            if rows:
                chosen = batch.select(columns(schema.names))
                yield from (chosen.slice(first, rows) for first in range(0, len(batch), rows))
            else:
                check_size(path, size)
                held.append(batch)
        if not rows:
            yield pyarrow.Table.from_batches(held, schema)


def _parquet_batches(
    file: IO[bytes], path: Path, packed_size: int, columns: ChooseColumns, rows: int | None
) -> Iterable[Any]:
    import pyarrow.parquet  # slow to import

    stored = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    about = stored.metadata
    size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    if rows:
        check_gain(path, size, packed_size)
        return stored.iter_batches(rows, columns=columns(stored.schema_arrow.names))
    # A column of repeats takes no room until it is read.
    size = max(size, _CELL_BYTES * about.num_rows * about.num_columns)
    check_size(path, size)
    check_gain(path, size, packed_size)
    return [stored.read()]


def _open_feather(file: IO[bytes], start: bytes) -> tuple[Any, Iterable[Any]]:
    """Return the schema and the batches of either version of Feather, or of Arrow's stream."""
    import pyarrow.feather  # slow to import

    if start.startswith(_FEATHER):
        reader = pyarrow.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    if start.startswith(_FIRST_FEATHER):  # which has no compression
        reader = pyarrow.feather.read_table(file).to_reader()
    else:
        reader = pyarrow.ipc.open_stream(file)
    return reader.schema, reader


def _is_whole(line: str) -> bool:
    """Whether the line does not just begin a value. One that is broken within is left to be refused by its number."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return error.pos < len(line.rstrip())
    except (ValueError, RecursionError):
        pass
    return True


def _parse_line(line: str, name: object, number: int) -> Any:
    with _json_errors(name, number, "Fix or delete it: each line must be one whole JSON value."):
        return json.loads(line)


def _parse_document(lines: Iterable[tuple[int, str]], name: object) -> list[Any]:
    """Parse the values of a text that is held whole. There is one, unless they follow each other as jq writes them."""
    held = []
    size = 0
    last = 1
    for number, line in lines:
        held.append("\n" * (number - last) + line)
        size += len(held[-1])
        last = number
        if size > LONGEST_DOCUMENT:
            raise UserError(
                f"{name} is one JSON value of over {LONGEST_DOCUMENT:,} characters, which is the limit. "
                "Save it as JSON Lines, with a record on each line."
            )
    text = "".join(held)
    del held
    values = []
    decoder = json.JSONDecoder()
    start = _after_space(text, 0)
    with _json_errors(name, 1, "Fix it, or save the file again."):
        while start < len(text):
            value, end = decoder.raw_decode(text, start)
            values.append(value)
            start = _after_space(text, end)
    return values or [[]]


def _after_space(text: str, place: int) -> int:
    space = _SPACE.match(text, place)
    return space.end() if space else place


@contextmanager
def _json_errors(name: object, first_line: int, remedy: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"Line {first_line + error.lineno - 1:,} of {name} is not JSON: {cause}. {remedy}") from None
    except (RecursionError, ValueError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "holds a number of too many digits"
        raise UserError(f"The JSON from line {first_line:,} of {name} {cause}. {remedy}") from None


def _tables_in(value: Any, is_header: IsHeader, depth: int = 0) -> dict[str, list[Any]]:
    if isinstance(value, list):
        return {"": value}
    if not isinstance(value, dict) or depth > _DEEPEST_TABLE:
        return {}
    records = _rows_of(value, is_header)
    if records is not None:
        return {"": records}
    if is_header(list(value)):
        return {} if depth else {"": [value]}  # below the top, one record alone is a summary of the table
    tables = {
        f"{key}.{below}".removesuffix("."): rows
        for key, child in value.items()
        for below, rows in _tables_in(child, is_header, depth + 1).items()
        if rows
    }
    # An answer of an API has lists of other things too: errors, links, the names of fields.
    named = {key: rows for key, rows in tables.items() if isinstance(rows[0], dict) and is_header(list(rows[0]))}
    return named or {key: rows for key, rows in tables.items() if isinstance(rows[0], dict | list)}


def _rows_of(table: dict[str, Any], is_header: IsHeader) -> list[dict[str, Any]] | None:
    """Return the records of a table that is stored by columns, by keys, or as names beside lists of cells."""
    lists = {key: cells for key, cells in table.items() if isinstance(cells, list) and cells}
    columns = {key: cells for key, cells in lists.items() if not isinstance(cells[0], dict | list)}
    if is_header(list(columns)) and len(set(map(len, columns.values()))) == 1:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for names, rows in itertools.product(columns.values(), lists.values()):
        if all(isinstance(row, list) and len(row) == len(names) for row in rows) and is_header(list(map(str, names))):
            records = [dict(zip(map(str, names), row, strict=True)) for row in rows]
            index = columns.get("index", [])
            if len(index) != len(rows):
                return records
            return [{"": key} | one for key, one in zip(index, records, strict=True)]
    if not table or not all(isinstance(child, dict) and child for child in table.values()):
        return None
    first = next(iter(table.values()))
    if is_header(list(first)) and not any(isinstance(cell, list) for cell in first.values()):
        return [{"": key} | record for key, record in table.items()] if len(table) > 1 else None
    if is_header(list(table)) and all(child.keys() == first.keys() for child in table.values()):
        return [{"": key} | {column: cells[key] for column, cells in table.items()} for key in first]
    return None
