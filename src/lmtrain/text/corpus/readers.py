"""From one file, or one `datasets` table, to its documents. Nothing here holds a whole file in memory."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.delimited import guess_delimiter, quoting_advice, read_rows, unreadable_row
from lmtrain.files.paths import suffix_of
from lmtrain.files.records import RECORD_FORMATS, ChooseColumns, Records, dataset_records, numbered, read_records
from lmtrain.files.text import check_characters, read_chunks, split_at

Document = Iterable[str]  # in chunks of any size

_TABLES = (".csv", ".tsv")
SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", *_TABLES, *RECORD_FORMATS)


def format_of(path: Path) -> str:
    return suffix if (suffix := suffix_of(path)) in (*_TABLES, *RECORD_FORMATS) else ".txt"


def read_documents(path: Path, column: str, encoding: str) -> Iterator[Document]:
    """Yield a file's documents. A text file is one document, and in the other formats each row is one."""
    suffix = format_of(path)
    if suffix == ".txt":
        yield read_chunks(path, encoding)
    elif suffix in RECORD_FORMATS:
        yield from _documents(read_records(path, encoding, lambda names: [find_column(names, column, path)]), column)
    else:
        yield from _documents(_table(path, encoding, column, lambda names: [find_column(names, column, path)]), column)


def read_rows_of(path: Path, column: str, encoding: str) -> Records:
    """Yield each row of a file with all its fields. A text file has none."""
    if format_of(path) in RECORD_FORMATS:
        yield from read_records(path, encoding)
    elif format_of(path) in _TABLES:
        yield from _table(path, encoding, column, list)


def dataset_documents(dataset: Any, name: str, column: str) -> Iterator[Document]:
    return _documents(dataset_records(dataset, name, lambda names: [find_column(names, column, name)]), column)


def cell_documents(cells: Iterable[Any], name: str) -> Iterator[Document]:
    return (_document(cell, where) for where, cell in numbered(cells, name))


def find_column(names: Iterable[str], column: str, where: str | Path) -> str:
    names = list(names)
    if not (alike := alike_columns(names, column)):
        found = ", ".join(repr(name[:30]) for name in names[:12]) or "none"
        raise UserError(
            f"{where} has no column {column!r}; it has {found}. "
            "Name the one with the text in data.text_column= (--text-column to evaluate)."
        )
    return column if column in alike else alike[0]


def alike_columns(names: Iterable[str], column: str) -> list[str]:
    return [name for name in names if name.strip().casefold() == column.casefold()]


def _table(path: Path, encoding: str, column: str, columns: ChooseColumns) -> Records:
    lines = split_at("\n", read_chunks(path, encoding))
    number, header = next(((number, line) for number, line in enumerate(lines, 1) if line.strip(" ,;\t")), (0, ""))
    if not header:
        return
    candidates = "\t,;" if format_of(path) == ".tsv" else ",;\t"
    delimiter = guess_delimiter([header], candidates, lambda rows: (bool(alike_columns(rows[0], column)), len(rows[0])))
    spaced = f"{delimiter} " in header  # as typed by hand
    names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=spaced))
    places = {name: names.index(name) for name in columns(names)}
    for line, row in read_rows((f"{line}\n" for line in lines), path, delimiter, spaced, number + 1):
        if not any(map(str.strip, row)):
            continue
        if len(row) < len(names) or any(row[len(names) :]):
            advice = quoting_advice(delimiter)
            raise UserError(f"Line {line:,} of {path} has {len(row)} fields, not {len(names)}. {advice}")
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
            raise unreadable_row(path, line, delimiter, "a quote at the start of a text takes in the rows below")
        yield f"Line {line:,} of {path}", {name: row[place] for name, place in places.items()}


def _documents(records: Records, column: str) -> Iterator[Document]:
    return (
        _document(row[column if column in row else find_column(row, column, where)], where) for where, row in records
    )


def _document(cell: Any, where: str) -> Document:
    if cell is None:
        return []
    if not isinstance(cell, str):
        raise UserError(
            f"{where} holds {str(cell)[:40]}, which is not text. Name a column of text in data.text_column=."
        )
    return [check_characters(cell, where)]
