"""From one file, or one `datasets` table, to its documents. Nothing here holds a whole file in memory."""

import codecs
import csv
import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from lmtrain.core.errors import UserError, first_line

Document = Iterable[str]  # in chunks of any size

_JSON_LINES, _TABLES = (".jsonl", ".jsonlines", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", *_JSON_LINES, *_TABLES, ".parquet")
CHUNK = 1 << 20


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path) -> str:
    return suffix if (suffix := suffix_of(path)) in (*_JSON_LINES, *_TABLES, ".parquet") else ".txt"


def read_documents(path: Path, column: str, encoding: str) -> Iterator[Document]:
    """A text file is one document. In the other formats each row is one."""
    suffix = format_of(path)
    if suffix == ".txt":
        yield _chunks(path, encoding)
    elif suffix == ".parquet":
        yield from _parquet(path, column)
    else:
        lines = split_at("\n", _chunks(path, encoding))
        yield from (_json_lines if suffix in _JSON_LINES else _table)(lines, path, column)


def dataset_documents(dataset: Any, name: str, column: str) -> Iterator[Document]:
    column = find_column(dataset.column_names, column, name)
    yield from cell_documents(
        (cell for rows in dataset.select_columns(column).iter(256) for cell in rows[column]), name
    )


def cell_documents(cells: Iterable[Any], name: str | Path) -> Iterator[Document]:
    return (_document(cell, f"Row {row:,} of {name}") for row, cell in enumerate(cells, 1))


def split_at(separator: str, chunks: Iterable[str]) -> Iterator[str]:
    """`str.split`, for text that comes in chunks, and with no empty part after a final separator."""
    rest = ""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(separator)
        yield from whole
    if rest:
        yield rest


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


def _chunks(path: Path, encoding: str) -> Iterator[str]:
    try:
        with _open(path, encoding) as file:
            chunk = file.read(CHUNK)
            if chunk.count("\0", 0, 512) > max(8, len(chunk[:512]) / 4):  # as in a tar, or UTF-16 without a BOM
                raise UnicodeError("it is full of NULs")
            while chunk:
                yield chunk
                chunk = file.read(CHUNK)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text ({getattr(error, 'reason', error)}). If it is text, name its encoding, "
            "as in data.encoding=cp1252 or data.encoding=utf-16 (--encoding to evaluate). Unpack an archive first."
        ) from None
    except LookupError:
        raise UserError(f"There is no text encoding {encoding}. Name one such as utf-16, cp1252 or gbk.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check the file, or copy it again.") from error


def _open(path: Path, encoding: str) -> IO[str]:
    """Windows's line ends become line feeds, so a file means the same wherever it was saved."""
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return gzip.open(path, "rt", encoding=encoding) if path.suffix.lower() == ".gz" else path.open(encoding=encoding)


def _json_lines(lines: Iterable[str], path: Path, column: str) -> Iterator[Document]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where, remedy = f"Line {number:,} of {path}", "Mend or delete it: each line must be one whole JSON object."
        if line.lstrip().startswith("["):
            raise UserError(f"{where} starts a JSON array. Save the file as JSON Lines, with one object on each line.")
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{where} is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}. {remedy}"
            ) from None
        if not isinstance(row, dict):
            raise UserError(f"{where} is not an object. {remedy}")
        yield _document(row[column if column in row else find_column(row, column, where)], where)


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
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} holds half a character, {cell[error.start]!a}. Mend or delete it.") from None
    return [cell]
