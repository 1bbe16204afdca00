"""Files and datasets whose rows have named fields, read a few rows at a time.

To read another such format as text and as sentence pairs, add a function to `RECORD_FORMATS`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.paths import suffix_of
from lmtrain.files.text import CHUNK, read_chunks, split_at

Records = Iterator[tuple[str, Mapping[str, Any]]]  # each record, after the words that locate it in a message
ChooseColumns = Callable[[list[str]], list[str]]  # from all the columns' names to those that are needed

_ROWS_AT_ONCE = 256


def read_records(path: Path, encoding: str, columns: ChooseColumns = list) -> Records:
    """Yield the records of a file in one of the `RECORD_FORMATS`. A columnar format reads only `columns`."""
    return RECORD_FORMATS[suffix_of(path)](path, encoding, columns)


def dataset_records(dataset: Any, name: str, columns: ChooseColumns = list) -> Records:
    """Yield the records of a `datasets.Dataset`."""
    batches = dataset.select_columns(columns(dataset.column_names)).with_format("arrow").iter(_ROWS_AT_ONCE)
    yield from numbered((row for batch in batches for row in batch.to_pylist()), name)


def numbered(rows: Iterable[Any], name: object) -> Iterator[tuple[str, Any]]:
    return ((f"Row {number:,} of {name}", row) for number, row in enumerate(rows, 1))


def _json_lines(path: Path, encoding: str, columns: ChooseColumns) -> Records:
    remedy = "Fix or delete it: each line must be one whole JSON object."
    is_first = True
    for number, line in enumerate(split_at("\n", read_chunks(path, encoding)), 1):
        if not line.strip():
            continue
        where = f"Line {number:,} of {path}"
        if is_first and line.lstrip().startswith("["):
            yield from _json_array(path, encoding)
            return
        is_first = False
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise UserError(f"{where} is not JSON: {cause}. {remedy}") from None
        if not isinstance(row, dict):
            raise UserError(f"{where} is not an object. {remedy}")
        yield where, row


def _json_array(path: Path, encoding: str) -> Records:
    with as_user_error(f"{path} starts a JSON array, and is not one", "Save an object on each line.", ValueError):
        rows = json.loads("".join(read_chunks(path, encoding)))
    for where, row in numbered(rows, path):
        if not isinstance(row, dict):
            raise UserError(f"{where} is not an object. Give the array an object for each row.")
        yield where, row


def _parquet(path: Path, encoding: str, columns: ChooseColumns) -> Records:
    import pyarrow.parquet  # slow to import

    with (
        as_user_error(f"Cannot read {path} as Parquet", "Copy it again.", OSError, pyarrow.ArrowException),
        pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=CHUNK) as file,
    ):
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=columns(file.schema_arrow.names))
        yield from numbered((row for batch in batches for row in batch.to_pylist()), path)


RECORD_FORMATS = dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".json"), _json_lines) | {".parquet": _parquet}
