"""Streams through gzip, bzip2, xz and Zstandard, within limits that keep a small file from filling the machine."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from tempfile import TemporaryFile
from typing import IO, Any

from lmtrain.errors import UserError, as_user_error

MOST_UNPACKED_BYTES = 2 * 10**9  # of a file that is held whole
MOST_GAIN = 200  # prose and candles shrink 3 to 30 times
_ANY_GAIN_BYTES = 50 * 10**6
_BLOCK = 1 << 20
_DAMAGE: list[type[Exception]] = [
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    NotImplementedError,
]


def _open_zstandard(file: IO[bytes]) -> Any:
    import pyarrow  # slow to import

    return pyarrow.input_stream(file, compression="zstd")


# Each format by its first bytes, because a suffix may mislead: browsers unpack a download and keep its name.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": _open_zstandard,
}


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


def is_compressed(file: Any) -> bool:
    return _decompressor(file) is not None


def decompressed(file: Any, name: object) -> IO[bytes]:
    """Return a stream of what a buffered file holds. It is the file itself if that is not compressed."""
    decompress = _decompressor(file)
    if decompress is None:
        return file
    packed = _Counted(file)
    return io.BufferedReader(_Counted(decompress(packed), lambda size: check_gain(name, size, packed.count)), _BLOCK)


def compressed(file: IO[bytes], suffix: str) -> AbstractContextManager[Any]:
    """Return a stream that writes to the file in the compression that the suffix names, if it names one."""
    if suffix in (".zst", ".zstd"):
        import pyarrow  # slow to import

        return pyarrow.output_stream(os.fdopen(os.dup(file.fileno()), "wb"), compression="zstd")  # it closes its file
    if suffix == ".gz":
        return gzip.GzipFile("", "wb", fileobj=file)  # without the name of our temporary file
    return {".bz2": bz2, ".xz": lzma}[suffix].open(file, "wb") if suffix in (".bz2", ".xz") else nullcontext(file)


@contextmanager
def seekable_copy(file: IO[bytes], name: object) -> Iterator[IO[bytes]]:
    """Copy a stream into a temporary file, for a reader that jumps about in it."""
    with TemporaryFile() as copy:
        shutil.copyfileobj(_Counted(file, lambda size: check_size(name, size)), copy, _BLOCK)
        copy.seek(0)
        yield copy


def _decompressor(file: Any) -> Callable[[Any], Any] | None:
    start = file.peek(10)
    return next((decompress for magic, decompress in _DECOMPRESSORS.items() if re.match(magic, start)), None)


class _Counted(io.RawIOBase):
    """A stream that counts the bytes that are read from it, and has `check` approve of the count."""

    def __init__(self, file: IO[bytes], check: Callable[[int], None] = lambda count: None) -> None:
        self._file, self._check, self.count = file, check, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(len(buffer))
        self.count += len(block)
        self._check(self.count)
        buffer[: len(block)] = block
        return len(block)
