"""Writing where a user says: to a file, through a link, into a pipe, or to standard output.

A table gets the format that the suffix of its name asks for.
"""

import csv
import errno
import io
import itertools
import json
import math
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.archives import compressed
from lmtrain.files.formulas import escaped
from lmtrain.files.paths import suffix_of
from lmtrain.files.writing import atomic_write

if TYPE_CHECKING:
    from pandas import DataFrame

_EXCEL_ROWS, _EXCEL_CHARACTERS = 2**20 - 1, 2**15 - 1
_ROWS_AT_ONCE = 10_000


def is_standard_output(path: Path | None) -> bool:
    if path is None or str(path) == "-":
        return True
    with suppress(OSError, ValueError):  # /dev/stdout may lead to a file that the shell appends to
        return path.is_symlink() and os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    return False


@contextmanager
def open_output(path: Path | None) -> Iterator[IO[bytes]]:
    """Open an output, compressed if its suffix says so. A file is replaced only once the new one is whole."""
    if path is None or is_standard_output(path):
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    check_writable(path)
    with ExitStack() as stack:
        if path.exists() and not path.is_file():
            stack.enter_context(as_user_error(f"Cannot write {path}", "Check the pipe or the device.", OSError))
            stack.enter_context(suppress(BrokenPipeError))  # its reader has all that it wants
            file: IO[bytes] = stack.enter_context(path.open("wb"))
        else:
            file = stack.enter_context(atomic_write(followed(path)))
            if path.exists():
                Path(file.name).chmod(stat.S_IMODE(path.stat().st_mode))
        yield stack.enter_context(compressed(file, path.suffix.lower()))


def followed(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def check_writable(path: Path) -> None:
    """Renaming would replace a read-only file without a word."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file.")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise UserError(f"{path} is read-only. Name another file, or make it writable.")


def check_outputs(outputs: Iterable[Path | None], inputs: Callable[[], Iterable[Path]]) -> None:
    """Refuse, before any work, outputs that would overwrite each other or an input.

    The inputs are listed only if an output exists. A device, such as /dev/null, may be named any number of times.
    """
    files = [path for path in outputs if path and not is_standard_output(path)]
    for path in files:
        check_writable(path)
    files = [path for path in files if path.is_file() or not path.exists()]
    for number, path in enumerate(files):
        if any(_is_same(path, other) for other in files[:number]):
            raise UserError(f"Two outputs would both be written to {path}. Give each its own name.")
    existing = [path for path in files if path.exists()]
    if not existing:
        return
    for source in inputs():
        for path in existing:
            if _is_same(path, source):
                raise UserError(f"Writing {path} would overwrite the input. Give the output another name.")


def _is_same(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else os.path.realpath(one) == os.path.realpath(other)


def check_picture_name(path: Path) -> Path:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot writes .png, .svg or .pdf. Give {path} one of those endings.")
    return path


def write_picture(path: Path, figure: Any) -> None:
    """Save a matplotlib figure in the format that the suffix names."""
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower())
    with open_output(path) as file:
        file.write(content.getvalue())


def prepare_standard_streams() -> None:
    """Print in UTF-8, and let no closed pipe (`| head`) fail the work that is under way.

    Text may hold any character, and a locale's own encoding would refuse most.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            stream.flush()
            buffer = io.BufferedWriter(_Pipe(stream.fileno()))
            by_line = stream.line_buffering or stream.write_through
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=by_line))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def has_no_reader(file: IO[bytes]) -> bool:
    return getattr(getattr(file, "raw", None), "is_broken", False)


class _Pipe(io.FileIO):
    """A standard stream that discards what is written once its reader has gone."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.is_broken = False

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports the second
                raise
            self.is_broken = True
            return len(content)


def check_table_name(path: Path | None) -> None:
    if path and suffix_of(path) in (".xls", ".xlsm", ".ods", ".zip"):
        raise UserError(f"{path} cannot be written in that format. End its name in one of {', '.join(_WRITERS)}.")


def names_a_table(path: Path | None) -> bool:
    """Whether a command that gives plain text is asked for a table."""
    check_table_name(path)
    return path is not None and suffix_of(path) in _WRITERS


def write_table(table: "DataFrame", path: Path | None) -> None:
    """Write the table as its suffix says. Standard output, and a name that says nothing, get CSV."""
    check_table_name(path)
    with open_output(path) as file:
        _WRITERS.get(suffix_of(path) if path else "", _WRITERS[".csv"])(table, file)


def write_rows(rows: Iterable[Mapping[str, Any]], path: Path | None) -> None:
    """Write records as the suffix says. Standard output, and a name that says nothing, get JSON Lines."""
    check_table_name(path)
    suffix = suffix_of(path) if path else ""
    if suffix in _WRITERS and suffix not in (".json", ".jsonl", ".ndjson"):
        import pandas as pd  # slow to import

        flat = ({name: _dumps(cell) if isinstance(cell, list) else cell for name, cell in row.items()} for row in rows)
        write_table(pd.DataFrame(flat), path)
        return
    with open_output(path) as file:
        _write_json(rows, file, is_array=suffix == ".json")


def write_delimited(table: "DataFrame", file: IO[bytes], delimiter: str = ",") -> None:
    """Write CSV or TSV in which every text stays one cell, and none is a formula."""

    def as_text(cell: Any) -> Any:
        return escaped(cell) if isinstance(cell, str) else cell

    table = table.rename(columns=as_text)
    texts = set(map(str, table.columns))
    for col, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":  # strings, categories, or cells of several types
            cells = table.iloc[:, col].to_numpy(object, copy=True)
            for row, cell in enumerate(cells):
                if isinstance(cell, str):
                    cells[row] = escaped(cell)
                    texts.add(cell)
            table.isetitem(col, cells)
    # Before Python 3.13, the csv module quotes a carriage return only if it ends its own lines with one.
    # And where a cell holds a tab, a quoted header tells readers of TSV that the quotes are no part of the text.
    quotes_all = any("\r" in text or "\t" in text for text in texts)
    quoting: Any = csv.QUOTE_NONNUMERIC if quotes_all else csv.QUOTE_MINIMAL
    table.to_csv(file, sep=delimiter, index=False, mode="wb", quoting=quoting, lineterminator="\n")


def _write_json(rows: Iterable[Mapping[str, Any]], file: IO[bytes], is_array: bool) -> None:
    if not is_array:
        for row in rows:
            file.write(f"{_dumps(row)}\n".encode())
            file.flush()  # whoever reads a pipe may wait for this row before writing more
        return
    file.write(b"[\n")
    for number, row in enumerate(rows):
        separator = ",\n" if number else ""
        file.write(f"{separator}{_dumps(row)}".encode())
    file.write(b"\n]\n")


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda time: time.isoformat())


def _records(table: "DataFrame") -> Iterator[dict[Any, Any]]:
    """Yield rows of plain values, with None for what is missing or infinite. pandas' own JSON would round numbers."""
    for start in range(0, len(table), _ROWS_AT_ONCE):
        part = table.iloc[start : start + _ROWS_AT_ONCE]
        numbers = part.select_dtypes(["float32", "float64"])
        part = part.assign(**numbers.where(numbers.abs() < math.inf))
        yield from part.astype(object).mask(part.isna(), None).to_dict("records")


def _write_excel(table: "DataFrame", file: IO[bytes]) -> None:
    import xlsxwriter  # slow to import

    if len(table) > _EXCEL_ROWS:
        raise _too_large_for_excel()
    options = {"constant_memory": True, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    content = io.BytesIO()
    problem = "Cannot build the workbook in the folder for temporary files"
    remedy = "Make room there, name another folder in TMPDIR, or write .csv or .parquet."
    with (
        as_user_error(problem, remedy, OSError, xlsxwriter.exceptions.FileCreateError),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        book = xlsxwriter.Workbook(content, options | {"tmpdir": scratch})
        sheet = book.add_worksheet()
        sheet.set_column(0, len(table.columns), 19)  # a narrower one shows a time as ###
        rows = (list(row.values()) for row in _records(table))
        for number, row in enumerate(itertools.chain([list(table.columns)], rows)):
            for col, cell in enumerate(row):
                error_code = _write_excel_cell(sheet, number, col, cell)
                if error_code:
                    raise _too_large_for_excel()
        book.close()
    file.write(content.getvalue())


def _write_excel_cell(sheet: Any, row: int, col: int, cell: Any) -> int:
    if getattr(cell, "tzinfo", None) or getattr(cell, "year", 1901) <= 1900:  # Excel's dates have neither
        cell = cell.isoformat()
    if not isinstance(cell, str):
        return sheet.write(row, col, cell)
    if cell.startswith("<r>") and cell.endswith("</r>"):  # xlsxwriter would take it for markup of its own
        return sheet.write_rich_string(row, col, cell[0], cell[1], cell[2:])
    return sheet.write_string(row, col, cell)


def _too_large_for_excel() -> UserError:
    return UserError(
        f"Excel holds {_EXCEL_ROWS:,} rows, and {_EXCEL_CHARACTERS:,} characters in a cell. Write .csv or .parquet."
    )


def _write_feather(table: "DataFrame", file: IO[bytes]) -> None:
    content = io.BytesIO()
    table.reset_index(drop=True).to_feather(content)
    file.write(content.getvalue())


_WRITERS: dict[str, Callable[["DataFrame", IO[bytes]], Any]] = {
    ".csv": write_delimited,
    ".tsv": partial(write_delimited, delimiter="\t"),
    **dict.fromkeys((".parquet", ".pq"), lambda table, file: file.write(table.to_parquet(index=False))),
    ".json": lambda table, file: _write_json(_records(table), file, is_array=True),
    **dict.fromkeys((".jsonl", ".ndjson"), lambda table, file: _write_json(_records(table), file, is_array=False)),
    ".xlsx": _write_excel,
    **dict.fromkeys((".feather", ".arrow"), _write_feather),
}
