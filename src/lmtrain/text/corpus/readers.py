"""From one file, or one `datasets` table, to its documents. Only a workbook or one JSON value is held whole."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lmtrain.files.columnar import ChooseColumns
from lmtrain.files.json_rows import numbered
from lmtrain.files.paths import suffix_of
from lmtrain.files.records import RECORD_FORMATS, Records, as_cells, dataset_records, read_records
from lmtrain.files.text import peek, read_chunks, split_at
from lmtrain.text.chat.conversations import is_messages
from lmtrain.text.corpus.fields import is_header, needed_columns, texts_of
from lmtrain.text.corpus.subtitles import SUBTITLE_SUFFIXES, is_subtitles, spoken_lines
from lmtrain.text.corpus.tables import delimited_records, table_records

Document = Iterable[str]  # in chunks of any size

_TABLES = (".csv", ".tsv")
SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", *SUBTITLE_SUFFIXES, *_TABLES, *RECORD_FORMATS)


def format_of(path: Path) -> str:
    return suffix if (suffix := suffix_of(path)) in (*_TABLES, *RECORD_FORMATS) else ".txt"


def read_documents(path: Path, column: str, encoding: str, keeps_blanks: bool = False) -> Iterator[Document]:
    """Yield a file's documents. A text file is one document, and in the other formats each row is one."""
    if format_of(path) == ".txt":
        start, chunks = peek(read_chunks(path, encoding), 1000)
        yield spoken_lines(start, split_at("\n", chunks, path)) if is_subtitles(start) else chunks
    else:
        columns = partial(needed_columns, column=column)
        yield from _documents(read_rows_of(path, column, encoding, columns, keeps_blanks), column)


def read_rows_of(
    path: Path, column: str, encoding: str, columns: ChooseColumns = list, keeps_blanks: bool = False
) -> Records:
    """Yield each row of a file, with all its fields unless `columns` chooses. A text file has none."""
    if format_of(path) in _TABLES:
        yield from delimited_records(path, column, encoding, keeps_blanks)
    elif format_of(path) in RECORD_FORMATS:
        rows = read_records(path, encoding, partial(is_header, column=column), columns)
        start = list(itertools.islice(rows, 1))
        rows = itertools.chain(start, rows)
        if any(isinstance(row, list) and not is_messages(row) for _, row in start):
            cells = ((where, as_cells(row if isinstance(row, list) else [row])) for where, row in rows)
            rows = table_records(cells, path, column, keeps_blanks=keeps_blanks)
        yield from rows


def dataset_documents(dataset: Any, name: str, column: str) -> Iterator[Document]:
    return _documents(dataset_records(dataset, name, partial(needed_columns, column=column)), column)


def cell_documents(cells: Iterable[Any], name: str) -> Iterator[Document]:
    return _documents(numbered(cells, name), "text")


def _documents(records: Records, column: str) -> Iterator[Document]:
    return ([text] for text in texts_of(records, column))
