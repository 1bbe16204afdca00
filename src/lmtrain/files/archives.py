"""Opening a file wherever it lies: on disk, compressed, or in a zip. Every reader opens its files here.

A zip is a folder, whose members have paths such as `a.zip/b.txt`. A format is told by its first bytes, because a suffix
may mislead: browsers unpack a download and keep its name. Limits keep a small file from filling the machine.
"""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.paths import COMPRESSIONS, files_below, is_note, suffix_of, unpacked_name

ARCHIVE_SUFFIXES = (*COMPRESSIONS, ".zip")
ZIP_START = b"PK\3\4"
MOST_UNPACKED_BYTES = 2 * 10**9  # of a file that is held whole
MOST_GAIN = 200  # prose and candles shrink 3 to 30 times
_ANY_GAIN_BYTES = 50 * 10**6
_BLOCK = 1 << 20
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError)
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}  # Excel's and OpenDocument's files are zips with one of these
_ENCRYPTED = 1  # among a member's flags


def _open_zstandard(file: IO[bytes]) -> Any:
    import pyarrow  # slow to import

    return pyarrow.input_stream(file, compression="zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": _open_zstandard,
}


@contextmanager
def open_stored(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, or a member of a zip, as it is stored."""
    archive_path = zip_around(path)
    if archive_path is None:
        with read_errors(path), path.open("rb") as file:
            yield file
        return
    with read_errors(path, KeyError):
        archive, members = _open_zip(archive_path)
        member = archive.open(members[path.relative_to(archive_path).as_posix()])
    with read_errors(path), member:
        _refuse_nested_archive(member, path)
        yield member


@contextmanager
def open_unpacked(path: Path, whole: bool = False) -> Iterator[IO[bytes]]:
    """Open a file as a stream of what it holds.

    A reader that will hold it `whole` gets a file in which it can seek, and a limit on the unpacked size.
    """
    with open_stored(path) as stored:
        file = _decompressed(stored, path)
        if not whole or (file is stored and path.is_file()):
            yield file
            return
        with TemporaryFile() as copy:
            shutil.copyfileobj(_Counted(file, lambda size: check_size(path, size)), copy, _BLOCK)
            copy.seek(0)
            yield copy


def compressed(file: IO[bytes], suffix: str) -> AbstractContextManager[Any]:
    """Return a stream that writes to the file in the compression that the suffix names, if it names one."""
    if suffix in (".zst", ".zstd"):
        import pyarrow  # slow to import

        return pyarrow.output_stream(os.fdopen(os.dup(file.fileno()), "wb"), compression="zstd")  # it closes its file
    if suffix == ".gz":
        return gzip.GzipFile("", "wb", fileobj=file)  # without the name of our temporary file
    if suffix == ".bz2":
        return bz2.open(file, "wb")
    if suffix == ".xz":
        return lzma.open(file, "wb")
    return nullcontext(file)


def choose_files(
    folder: Path, choose: Callable[[list[Path]], list[Path]], last_resort: Collection[str]
) -> tuple[list[Path], list[Path]]:
    """Return the files that `choose` takes from a folder or a zip, and those that are left out.

    People keep a download beside what they unpacked or converted from it, and reading both would repeat every row.
    So a compressed copy of another file is left out, and zips and the suffixes of `last_resort` count only in a folder
    that has nothing else but a readme or a licence.
    """
    found = members_of(folder) if is_zip(folder) else files_below(folder)
    if is_zip(folder) and len(found) == 1:
        return found, []
    every = set(found)
    distinct = [file for file in found if not is_compressed_copy(file, every)]
    chosen = choose([file for file in distinct if suffix_of(file) not in (".zip", *last_resort)])
    if all(map(is_note, chosen)):
        unzipped = []
        for file in distinct:
            unzipped += members_of(file) if file.suffix.lower() == ".zip" and file.is_file() else [file]
        others = choose([file for file in unzipped if file not in chosen])
        if others or not chosen:
            found, chosen = unzipped, others
    return chosen, sorted(set(found) - set(chosen))


def is_compressed_copy(file: Path, files: Collection[Path]) -> bool:
    return unpacked_name(file.name) != file.name and file.with_name(unpacked_name(file.name)) in files


def is_zip(path: Path) -> bool:
    """Whether the path is a zip on disk, under any name. A workbook is none."""
    if not path.is_file():
        return False
    if path.suffix.lower() == ".zip":
        return True
    with suppress(*_DAMAGE), path.open("rb") as file:  # a damaged file is refused when it is read
        return file.read(len(ZIP_START)) == ZIP_START and not is_zipped_workbook(zipfile.ZipFile(file))
    return False


def is_zipped_workbook(archive: zipfile.ZipFile) -> bool:
    return not _WORKBOOK_MEMBERS.isdisjoint(archive.namelist())


def zip_around(path: Path) -> Path | None:
    """Return the zip that the path leads into, if it does."""
    if path.exists():
        return None
    return next(filter(is_zip, path.parents), None)


def is_pipe(path: Path) -> bool:
    """Whether the path is a pipe or a device, which can be read only once."""
    return path.exists() and not path.is_file() and not path.is_dir()


def members_of(path: Path) -> list[Path]:
    """List the files in a zip, without hidden ones and names that would lead out of it."""
    with read_errors(path):
        _, members = _open_zip(path)
    return sorted(path / name for name in members if not any(part.startswith(".") for part in name.split("/")))


def checked_zip(file: IO[bytes], name: object) -> zipfile.ZipFile:
    """Open a zip or a workbook. No member yields more than it declares, so the declared sizes can be trusted."""
    archive = zipfile.ZipFile(file)
    check_gain(name, sum(member.file_size for member in archive.infolist()), file.seek(0, os.SEEK_END))
    file.seek(0)
    if any(member.flag_bits & _ENCRYPTED for member in archive.infolist()):
        raise UserError(f"{name} needs a password. Unpack it first.")
    return archive


def read_errors(name: object, *others: type[Exception]) -> AbstractContextManager[None]:
    """Explain the errors of reading or unpacking a damaged file."""
    return as_user_error(f"Cannot read {name}", "Check the file, or copy it again.", *_DAMAGE, *others)


def check_gain(name: object, size: int, packed_size: int) -> None:
    if size > max(_ANY_GAIN_BYTES, MOST_GAIN * packed_size):
        raise UserError(
            f"{name} unpacks to over {MOST_GAIN} times its size, which is the limit past {_ANY_GAIN_BYTES / 1e6:g} MB. "
            "Real data is far less repetitive. If it is what you mean, save it without compression."
        )


def check_size(name: object, size: int) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise UserError(f"{name} unpacks to over {MOST_UNPACKED_BYTES / 1e9:g} GB, which is the limit. Divide it.")


def nested_archive_error(path: Path) -> UserError:
    return UserError(f"{path} is an archive inside an archive. Unpack it first.")


def _open_zip(path: Path) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """Return the open zip, and its files by their names, without the `/` or `./` that some programs put first."""
    return _open_version_of_zip(path.absolute(), path.stat().st_mtime_ns, path.stat().st_size)


@lru_cache(maxsize=2)  # reading the index again for each of many members would take quadratic time
def _open_version_of_zip(path: Path, time: int, size: int) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    with path.open("rb") as file:
        checked_zip(file, path)
    archive = zipfile.ZipFile(path)
    files = [member for member in archive.infolist() if not member.is_dir()]
    return archive, {str(PurePosixPath(member.filename.lstrip("/"))): member for member in files}


def _decompressed(file: IO[bytes], path: Path) -> IO[bytes]:
    """Return a stream of what a buffered file holds. It is the file itself if that is not compressed."""
    decompress = _decompressor(file)
    if decompress is None:
        return file
    packed = _Counted(file)
    counted = _Counted(decompress(packed), lambda size: check_gain(path, size, packed.count))
    unpacked = io.BufferedReader(counted, _BLOCK)
    _refuse_nested_archive(unpacked, path)
    return unpacked


def _refuse_nested_archive(file: IO[bytes], path: Path) -> None:
    if _decompressor(file):
        raise nested_archive_error(path)


def _decompressor(file: Any) -> Callable[[Any], Any] | None:
    start = file.peek(10)
    return next((decompress for magic, decompress in _DECOMPRESSORS.items() if re.match(magic, start)), None)


class _Counted(io.RawIOBase):
    """A stream that counts the bytes that are read from it, and has `check` approve of the count."""

    def __init__(self, file: IO[bytes], check: Callable[[int], None] = lambda count: None) -> None:
        self._file = file
        self._check = check
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(len(buffer))
        self.count += len(block)
        self._check(self.count)
        buffer[: len(block)] = block
        return len(block)
