"""Opening files wherever they lie: on disk, compressed, or in a zip, whose members have paths such as `a.zip/b.txt`."""

import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Literal, NamedTuple

from lmtrain.errors import UserError
from lmtrain.files.compression import check_gain, check_size, decompressed, is_compressed, read_errors, seekable_copy
from lmtrain.files.paths import COMPRESSIONS, StrPath, files_below, find_files, suffix_of, unpacked_name

ARCHIVE_SUFFIXES = (*COMPRESSIONS, ".zip")
_NOTE = re.compile(r"(?i)readme([._-].*)?|(licen[cs]e|copying)([.-].*)?")
_ZIP, _OLD_EXCEL = b"PK\3\4", b"\xd0\xcf\x11\xe0"
_COLUMNAR = (b"PAR1", b"ARROW1", b"FEA1", b"\xff\xff\xff\xff")  # Parquet, Feather, its first version, Arrow's stream


class OpenFile(NamedTuple):
    """A file on disk or in an archive. It can be read until the next one is asked for."""

    file: IO[bytes]
    name: str  # for messages
    title: str  # its own name, with as much of its folder as tells it from the others
    has_siblings: bool
    format: Literal["text", "columnar", "workbook"] = "text"


@contextmanager
def open_stored(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, or a member of a zip, as it is stored."""
    archive = None if path.exists() else next(filter(is_zip, path.parents), None)
    with read_errors(path, *[KeyError] * bool(archive)):
        file = _open_zip(archive).open(path.relative_to(archive).as_posix()) if archive else path.open("rb")
    with read_errors(path), file:
        if archive and is_compressed(file):
            raise _nested_error(path)
        yield file


@contextmanager
def open_unpacked(path: Path, seekable: bool = False) -> Iterator[IO[bytes]]:
    with open_stored(path) as stored, ExitStack() as copies:
        file = decompressed(stored, path)
        needs_copy = seekable and (file is not stored or not path.is_file())
        yield copies.enter_context(seekable_copy(file, path)) if needs_copy else file


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def is_compressed_copy(file: Path, files: Collection[Path]) -> bool:
    return unpacked_name(file.name) != file.name and file.with_name(unpacked_name(file.name)) in files


def choose_files(
    folder: Path, choose: Callable[[list[Path]], list[Path]], last_resort: Collection[str]
) -> tuple[list[Path], list[Path]]:
    """Return the files that `choose` takes from a folder or a zip, and those that are left out.

    People keep a download beside what they unpacked or converted from it, and reading both would repeat every row.
    So a compressed copy of another file is left out, and zips and the suffixes of `last_resort` count only in a folder
    that has nothing else but a readme or a licence.
    """
    found = _members(folder) if is_zip(folder) else files_below(folder)
    if is_zip(folder) and len(found) == 1:
        return found, []
    every = {*found}
    distinct = [file for file in found if not is_compressed_copy(file, every)]
    chosen = choose([file for file in distinct if suffix_of(file) not in (".zip", *last_resort)])
    if (notes := {file for file in chosen if _NOTE.fullmatch(file.name)}) == {*chosen}:
        distinct = [member for file in distinct for member in (_members(file) if is_zip(file) else [file])]
        if (others := choose([file for file in distinct if file not in notes])) or not chosen:
            found, chosen = distinct, others
    return chosen, sorted({*found} - {*chosen})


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


def without_suffix(title: str, suffixes: tuple[str, ...]) -> str:
    return title.rpartition(".")[0] if title.lower().endswith((*suffixes, *ARCHIVE_SUFFIXES)) else title


def checked_zip(file: IO[bytes], name: object) -> zipfile.ZipFile:
    """Open a zip or a workbook. No member yields more than it declares, so the declared sizes can be trusted."""
    archive = zipfile.ZipFile(file)
    check_gain(name, sum(member.file_size for member in archive.infolist()), file.seek(0, os.SEEK_END))
    file.seek(0)
    if any(member.flag_bits & 1 for member in archive.infolist()):
        raise UserError(f"{name} needs a password. Unpack it first.")
    return archive


def _open_zip(path: Path) -> zipfile.ZipFile:
    return _open_version_of_zip(path.absolute(), path.stat().st_mtime_ns, path.stat().st_size)


@lru_cache(maxsize=2)  # reading the index again for each of many members would take quadratic time
def _open_version_of_zip(path: Path, time: int, size: int) -> zipfile.ZipFile:
    with path.open("rb") as file:
        checked_zip(file, path)
    return zipfile.ZipFile(path)


def _members(path: Path) -> list[Path]:
    with read_errors(path):
        names = [PurePosixPath(member.filename) for member in _open_zip(path).infolist() if not member.is_dir()]
    # This leaves out hidden files, and names that would lead out of the archive.
    return sorted(path / name for name in names if not any(part[0] in "./" for part in name.parts))


def _unpack(outer: OpenFile, suffixes: tuple[str, ...], is_packed: bool = False) -> Iterator[OpenFile]:
    """Go by the first bytes, because a suffix may mislead: some brokers' `.xls` is text."""
    outer = outer._replace(title=unpacked_name(outer.title))
    file, name, start = outer.file, outer.name, outer.file.read(6)
    archive = checked_zip(file, name) if start.startswith(_ZIP) else None
    file.seek(0)
    if archive:
        check_size(name, sum(member.file_size for member in archive.infolist()))
    if start.startswith(_OLD_EXCEL) or (archive and {"[Content_Types].xml", "mimetype"} & {*archive.namelist()}):
        yield outer._replace(format="workbook")
    elif is_packed and (archive or is_compressed(file)):
        raise _nested_error(name)
    elif archive:
        yield from _unzip(archive, outer, suffixes)
    elif is_compressed(file):
        with seekable_copy(decompressed(file, name), name) as unpacked:
            yield from _unpack(outer._replace(file=unpacked), suffixes, is_packed=True)
    else:
        yield outer._replace(format="columnar" if start.startswith(_COLUMNAR) else "text")


def _nested_error(name: object) -> UserError:
    return UserError(f"{name} is an archive inside an archive. Unpack it first.")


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
