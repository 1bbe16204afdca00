"""Parquet and Feather files."""

import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from lmtrain.errors import as_user_error
from lmtrain.files.compression import check_gain, check_size

COLUMNAR_SUFFIXES = (".parquet", ".pq", ".feather", ".arrow")
ChooseColumns = Callable[[list[str]], list[str]]  # from all the columns' names to those that are needed


def read_batches(
    file: IO[bytes], name: object, columns: ChooseColumns = list, rows: int | None = None
) -> Iterator[Any]:
    """Yield Arrow tables of so many rows, with the chosen columns. Without `rows`, yield the file as one table."""
    import pyarrow.feather  # slow to import
    import pyarrow.parquet

    packed_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    problem = f"Cannot read {name} as Parquet or Feather"
    with as_user_error(problem, "Copy it again.", OSError, pyarrow.ArrowException):
        if start == b"PAR1":
            stored = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            about = stored.metadata
            size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
            if not rows:  # a column of repeats takes no room until it is read
                check_size(name, size := max(size, 8 * about.num_rows * about.num_columns))
            check_gain(name, size, packed_size)
            yield from (
                stored.iter_batches(rows, columns=columns(stored.schema_arrow.names)) if rows else [stored.read()]
            )
            return
        if start == b"FEA1":  # which has no compression
            reader = pyarrow.feather.read_table(file).to_reader()
            batches = iter(reader)
        elif start == b"ARRO":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        held, size = [], 0
        for batch in batches:
            check_gain(name, size := size + batch.nbytes, packed_size)
            if rows:
                chosen = batch.select(columns(batch.schema.names))
                yield from (chosen.slice(first, rows) for first in range(0, len(batch), rows))
            else:
                check_size(name, size)
                held.append(batch)
        if not rows:
            yield pyarrow.Table.from_batches(held, reader.schema)
