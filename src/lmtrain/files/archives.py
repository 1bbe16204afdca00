"""What a file really is, by its first bytes, and the files inside gzip and zip archives."""

import gzip
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Literal, NamedTuple

from lmtrain.errors import UserError
from lmtrain.files.paths import StrPath, find_files
from lmtrain.files.text import read_errors

ARCHIVE_SUFFIXES = (".gz", ".zip")
MOST_UNPACKED_BYTES = 2 * 10**9
_GZIP, _ZIP, _PARQUET, _OLD_EXCEL = b"\x1f\x8b", b"PK\3\4", b"PAR1", b"\xd0\xcf\x11\xe0"
_GZIP_GAIN = 1032  # the most that deflate can shrink anything


class OpenFile(NamedTuple):
    """A file on disk or in an archive. It can be read until the next one is asked for."""

    file: IO[bytes]
    name: str  # for messages
    title: str  # its own name, with as much of its folder as tells it from the others
    has_siblings: bool
    format: Literal["text", "parquet", "workbook"] = "text"


def open_files(
    patterns: StrPath | list[StrPath] | tuple[StrPath, ...], suffixes: tuple[str, ...]
) -> Iterator[OpenFile]:
    """Open each file of paths, folders or globs, unpacked. Of folders and zips, only those with one of the suffixes."""
    patterns = patterns if isinstance(patterns, list | tuple) else [patterns]
    paths = [path for pattern in patterns for path in find_files(pattern, (*suffixes, *ARCHIVE_SUFFIXES))]
    paths = [path for path in paths if not path.name.startswith("~$")] or paths  # Excel's lock files
    root = os.path.commonpath([path.absolute().parent for path in paths])  # AAA/data.csv is not BBB/data.csv
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a device, which can be read only once. Save it as a file first.")
        with read_errors(path), path.open("rb") as file:
            title = path.absolute().relative_to(root).as_posix()
            yield from _unpack(OpenFile(file, str(path), title, len(paths) > 1), suffixes)


def check_size(name: str, size: int) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise UserError(f"{name} unpacks to over {MOST_UNPACKED_BYTES / 1e9:g} GB, which is the limit. Divide it.")


def without_suffix(title: str, suffixes: tuple[str, ...]) -> str:
    return title.rpartition(".")[0] if title.lower().endswith((*suffixes, *ARCHIVE_SUFFIXES)) else title


def _unpack(outer: OpenFile, suffixes: tuple[str, ...], is_packed: bool = False) -> Iterator[OpenFile]:
    """Go by the first bytes, because a suffix may mislead: some brokers' `.xls` is text."""
    outer = outer._replace(title=outer.title.removesuffix(".gz"))
    file, name, start = outer.file, outer.name, outer.file.read(4)
    archive = zipfile.ZipFile(file) if start == _ZIP else None
    file.seek(0)
    if archive:
        check_size(name, sum(member.file_size for member in archive.infolist()))
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise UserError(f"{name} needs a password. Unpack it first.")
    if start == _OLD_EXCEL or (archive and {"[Content_Types].xml", "mimetype"} & {*archive.namelist()}):
        yield outer._replace(format="workbook")
    elif is_packed and (archive or start.startswith(_GZIP)):
        raise UserError(f"{name} is an archive inside an archive. Unpack it first.")
    elif archive:
        yield from _unzip(archive, outer, suffixes)
    elif start.startswith(_GZIP):
        may_be_too_large = file.seek(0, os.SEEK_END) * _GZIP_GAIN > MOST_UNPACKED_BYTES
        file.seek(0)
        with gzip.open(file) as unpacked:
            if may_be_too_large:  # the size that a gzip file declares cannot be trusted
                check_size(name, unpacked.seek(MOST_UNPACKED_BYTES + 1))
                unpacked.seek(0)
            yield from _unpack(outer._replace(file=unpacked), suffixes, is_packed=True)  # type: ignore[arg-type]
    else:
        yield outer._replace(format="parquet" if start == _PARQUET else "text")


def _unzip(archive: zipfile.ZipFile, outer: OpenFile, suffixes: tuple[str, ...]) -> Iterator[OpenFile]:
    names = (name for name in archive.namelist() if not PurePosixPath(name).name.startswith("."))
    members = sorted(name for name in names if name.lower().endswith((*suffixes, *ARCHIVE_SUFFIXES)))
    if not members:
        raise UserError(f"{outer.name} holds no {' or '.join(suffixes)} file.")
    root = os.path.commonpath([PurePosixPath("/", member).parent for member in members])
    stem = without_suffix(outer.title, suffixes)
    for member in members:
        own = Path(os.path.relpath(f"/{member}", root)).as_posix()
        title = f"{stem}.zip" if len(members) == 1 else f"{stem}/{own}" if outer.has_siblings else own
        with archive.open(member) as file:
            inner = OpenFile(file, f"{outer.name}/{member}", title, len(members) > 1)
            yield from _unpack(inner, suffixes, is_packed=True)
