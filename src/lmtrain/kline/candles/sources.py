"""From a file, folder, glob, archive or DataFrame to its sheets."""

import gzip
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import pandas as pd
import pyarrow as pa

from lmtrain.core.errors import UserError, first_line
from lmtrain.core.files import StrPath, find_files
from lmtrain.kline.candles.delimited import TextSheet
from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.sheets import FrameSheet, GridSheet, Sheet, check_width

Source = StrPath | pd.DataFrame

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods", ".gz", ".zip")
MOST_UNPACKED_BYTES = 2 * 10**9
_GZIP, _ZIP, _PARQUET, _OLD_EXCEL = b"\x1f\x8b", b"PK\3\4", b"PAR1", b"\xd0\xcf\x11\xe0"
_GZIP_GAIN = 1032  # the most that deflate can shrink anything


class Found(NamedTuple):
    sheet: Sheet
    title: str  # the file's name, with as much of its folder as tells it from the others
    tab: str | None = None  # its name in a workbook
    may_be_notes: bool = False  # it came with others, and need not hold candles


def open_sheets(source: Source, hints: Hints) -> Iterator[Found]:
    """Each sheet can be read until the next one is asked for."""
    if isinstance(source, pd.DataFrame):
        yield Found(FrameSheet("The DataFrame", "a DataFrame", source), "series")
        return
    paths = find_files(source, SUFFIXES)
    paths = [path for path in paths if not path.name.startswith("~$")] or paths  # Excel's lock files
    root = os.path.commonpath([path.absolute().parent for path in paths])  # AAA/data.csv is not BBB/data.csv
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a device, which can be read only once. Save it as a file first.")
        with plain_errors(str(path)), path.open("rb") as file:
            title = path.absolute().relative_to(root).as_posix()
            yield from _unpack(file, str(path), title, hints, in_company=len(paths) > 1)


@contextmanager
def plain_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowException, NotImplementedError) as error:
        raise UserError(f"Cannot read {name}: {first_line(error).rstrip('.')}. Check it, or copy it again.") from error


def _unpack(
    file: IO[bytes], name: str, title: str, hints: Hints, in_company: bool, packed: bool = False
) -> Iterator[Found]:
    """A file's first bytes say what it is. Its suffix may not: some brokers' `.xls` is text."""
    start, title = file.read(4), title.removesuffix(".gz")
    file.seek(0)
    stem = _without_suffix(title)
    archive = zipfile.ZipFile(file) if start == _ZIP else None
    if archive:
        _check_size(name, sum(member.file_size for member in archive.infolist()))
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise UserError(f"{name} needs a password. Unpack it first.")
    if start == _OLD_EXCEL or (archive and {"[Content_Types].xml", "mimetype"} & {*archive.namelist()}):
        yield from _workbook(file, name, stem)
    elif packed and (archive or start.startswith(_GZIP)):
        raise UserError(f"{name} is an archive inside an archive. Unpack it first.")
    elif archive:
        members = sorted(filter(_is_table, archive.namelist()))
        if not members:
            raise UserError(f"{name} holds no {' or '.join(SUFFIXES[:-2])} file.")
        root = os.path.commonpath([PurePosixPath("/", member).parent for member in members])
        for member in members:
            own = Path(os.path.relpath(f"/{member}", root)).as_posix()
            own = f"{stem}.zip" if len(members) == 1 else f"{stem}/{own}" if in_company else own
            with archive.open(member) as inner:
                yield from _unpack(inner, f"{name}/{member}", own, hints, len(members) > 1, packed=True)
    elif start.startswith(_GZIP):
        may_be_too_large = file.seek(0, os.SEEK_END) * _GZIP_GAIN > MOST_UNPACKED_BYTES
        file.seek(0)
        with gzip.open(file) as unpacked:
            if may_be_too_large:  # its own word on its size cannot be trusted
                _check_size(name, unpacked.seek(MOST_UNPACKED_BYTES + 1))
                unpacked.seek(0)
            yield from _unpack(unpacked, name, title, hints, in_company, packed=True)  # type: ignore[arg-type]
    elif start == _PARQUET:
        yield Found(_parquet(file, name), stem)
    else:
        sheet = TextSheet(name, file, hints.encoding, hints.decimal)
        yield Found(sheet, stem, may_be_notes=in_company and title.lower().endswith(".txt"))


def _without_suffix(title: str) -> str:
    return title.rpartition(".")[0] if title.lower().endswith(SUFFIXES) else title


def _is_table(member: str) -> bool:
    return member.lower().endswith(SUFFIXES) and not PurePosixPath(member).name.startswith(".")


def _check_size(name: str, size: int) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise UserError(f"{name} unpacks to over {MOST_UNPACKED_BYTES / 1e9:g} GB, which is the limit. Divide it.")


def _parquet(file: IO[bytes], name: str) -> Sheet:
    import pyarrow.parquet  # slow to import, as is calamine

    stored = pyarrow.parquet.ParquetFile(file)
    about = stored.metadata
    check_width(name, about.num_columns)
    declared = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    _check_size(name, max(declared, 8 * about.num_rows * about.num_columns))
    return FrameSheet(name, "Parquet", stored.read().to_pandas())


def _workbook(file: IO[bytes], name: str, stem: str) -> Iterator[Found]:
    from python_calamine import CalamineError, CalamineWorkbook

    file.seek(0)
    try:
        book = CalamineWorkbook.from_filelike(file)
        for tab in book.sheet_names:
            sheet, several = book.get_sheet_by_name(tab), len(book.sheet_names) > 1
            check_width(name, sheet.total_width)
            _check_size(name, 8 * sheet.total_width * sheet.total_height)
            grid = GridSheet(f"{name}, sheet {tab}" if several else name, sheet.to_python(skip_empty_area=False))
            yield Found(grid, stem, tab, may_be_notes=several)
    except CalamineError as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}. Save it again, without a password.") from error
