"""From one file, or one `datasets` table, to its documents. Nothing here holds a whole file in memory."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lmtrain.core.errors import UserError, first_line
from lmtrain.core.text_files import CHUNK, JSON_LINES, json_objects, read_chunks, split_at, suffix_of, whole_characters

Document = Iterable[str]  # in chunks of any size

_TABLES = (".csv", ".tsv")
SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", *JSON_LINES, *_TABLES, ".parquet")


def format_of(path: Path) -> str:
    return suffix if (suffix := suffix_of(path)) in (*JSON_LINES, *_TABLES, ".parquet") else ".txt"


def read_documents(path: Path, column: str, encoding: str) -> Iterator[Document]:
    """A text file is one document. In the other formats each row is one."""
    suffix = format_of(path)
    if suffix == ".txt":
        yield read_chunks(path, encoding)
    elif suffix == ".parquet":
        yield from _parquet(path, column)
    elif suffix in JSON_LINES:
        for where, row in json_objects(split_at("\n", read_chunks(path, encoding)), path):
            yield _document(row[column if column in row else find_column(row, column, where)], where)
    else:
        yield from _table(split_at("\n", read_chunks(path, encoding)), path, column)


def dataset_documents(dataset: Any, name: str, column: str) -> Iterator[Document]:
    column = find_column(dataset.column_names, column, name)
    yield from cell_documents(
        (cell for rows in dataset.select_columns(column).iter(256) for cell in rows[column]), name
    )


def cell_documents(cells: Iterable[Any], name: str | Path) -> Iterator[Document]:
    return (_document(cell, f"Row {row:,} of {name}") for row, cell in enumerate(cells, 1))


def find_column(names: Iterable[str], column: str, where: str | Path) -> str:
    names = list(names)
    if not (alike := _alike(names, column)):
        found = ", ".join(repr(name[:30]) for name in names[:12]) or "none"
        raise UserError(
            f"{where} has no column {column!r}; it has {found}. "
            "Name the one with the text in data.text_column= (--text-column to evaluate)."
        )
    return column if column in alike else alike[0]


def _alike(names: Iterable[str], column: str) -> list[str]:
    return [name for name in names if name.strip().casefold() == column.casefold()]


def _table(lines: Iterator[str], path: Path, column: str) -> Iterator[Document]:
    number, header = next(((number, line) for number, line in enumerate(lines, 1) if line.strip(" ,;\t")), (0, ""))
    if not header:
        return
    headers = {delimiter: next(csv.reader([header], delimiter=delimiter)) for delimiter in ",;\t"}
    usual = "\t" if format_of(path) == ".tsv" else ","
    delimiter = max(headers, key=lambda mark: (bool(_alike(headers[mark], column)), len(headers[mark]), mark == usual))
    names = headers[delimiter]
    place = names.index(find_column(names, column, path))
    csv.field_size_limit(2**31 - 1)  # a document can be far longer than its usual 128 KB
    spaced = f"{delimiter} " in header  # as typed by hand
    rows = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    remedy = f'Put a text that holds {delimiter!r}, a quote or a line break in "quotes", and double the quotes inside.'
    start = number + 1
    try:
        for row in rows:
            if any(map(str.strip, row)):
                if len(row) < len(names) or any(row[len(names) :]):
                    raise UserError(f"Line {start:,} of {path} has {len(row)} fields, not {len(names)}. {remedy}")
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                    raise csv.Error("a quote at the start of a text takes in the rows below")
                yield [row[place]]
            start = number + rows.line_num + 1
    except csv.Error as error:
        raise UserError(f"Cannot read the row from line {start:,} of {path}: {error}. {remedy}") from None


def _parquet(path: Path, column: str) -> Iterator[Document]:
    import pyarrow.parquet  # slow to import

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=CHUNK) as file:
            batches = file.iter_batches(256, columns=[find_column(file.schema_arrow.names, column, path)])
            yield from cell_documents((cell for batch in batches for cell in batch.column(0).to_pylist()), path)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)} Copy it again.") from error


def _document(cell: Any, where: str) -> Document:
    if cell is None:
        return []
    if not isinstance(cell, str):
        raise UserError(
            f"{where} holds {str(cell)[:40]}, which is not text. Name a column of text in data.text_column=."
        )
    return [whole_characters(cell, where)]
