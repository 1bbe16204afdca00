"""Reading a file of text, plain or in gzip, a piece at a time."""

import codecs
import gzip
import io
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

from lmtrain.errors import UserError, as_user_error

CHUNK = 1 << 20


def read_errors(name: object, *others: type[Exception]) -> AbstractContextManager[None]:
    """Explain the errors of reading or unpacking a damaged file."""
    kinds: tuple[type[Exception], ...] = (
        OSError,
        EOFError,
        zlib.error,
        zipfile.BadZipFile,
        NotImplementedError,
        *others,
    )
    return as_user_error(f"Cannot read {name}", "Check the file, or copy it again.", *kinds)


def read_chunks(path: Path, encoding: str, newline: str | None = None) -> Iterator[str]:
    """Yield a file's text in chunks. `newline` is that of `open`: by default CRLF and CR become line feeds."""
    with _decoding_errors(path, encoding), _open(path, encoding, newline) as file:
        chunk = file.read(CHUNK)
        if chunk.count("\0", 0, 512) > max(8, len(chunk[:512]) / 4):  # as in a tar, or UTF-16 without a BOM
            raise UnicodeError("it is full of NULs")
        while chunk:
            yield chunk
            chunk = file.read(CHUNK)


def read_lines(path: Path | None, encoding: str) -> Iterator[str]:
    """Yield the lines of a file, or of standard input as they come. Only a line feed ends a line."""
    if path:
        yield from split_at("\n", read_chunks(path, encoding, newline="\n"))
        return
    with _decoding_errors(None, encoding):
        yield from (line.removesuffix("\n") for line in io.TextIOWrapper(sys.stdin.buffer, encoding, newline="\n"))


def split_at(separator: str, chunks: Iterable[str]) -> Iterator[str]:
    """Split text that comes in chunks as `str.split` would, but with no empty part after a final separator."""
    rest = ""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(separator)
        yield from whole
    if rest:
        yield rest


def check_characters(text: str, where: str) -> str:
    """Refuse a lone surrogate, which JSON and Python can hold and a tokenizer cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} holds half a character, {text[error.start]!a}. Fix or delete it.") from None
    return text


@contextmanager
def _decoding_errors(path: Path | None, encoding: str) -> Iterator[None]:
    try:
        with read_errors(path):
            yield
    except UnicodeError as error:
        where = ""
        if path and path.is_file() and isinstance(error, UnicodeDecodeError):  # a pipe cannot be read again
            where = f" in line {_first_bad_line(path, encoding):,}"
        raise UserError(
            f"{path or 'The input'} is not {encoding} text ({getattr(error, 'reason', error)}{where}). "
            "If it is text, name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16 "
            "(--encoding to a verb). Unpack an archive first."
        ) from None
    except LookupError:
        raise UserError(f"There is no text encoding {encoding}. Name one such as utf-16, cp1252 or gbk.") from None


def _open(path: Path, encoding: str, newline: str | None, errors: str = "strict") -> IO[str]:
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding, newline=newline, errors=errors)


def _first_bad_line(path: Path, encoding: str) -> int:
    """Find the line of the first undecodable byte by reading again. A decoder counts only within its buffer."""
    codecs.register_error("lmtrain.mark", lambda error: ("\udfff", error.end))
    line = 1
    with _open(path, encoding, "\n", "lmtrain.mark") as file:
        while chunk := file.read(CHUNK):
            before, found, _ = chunk.partition("\udfff")
            line += before.count("\n")
            if found:
                break
    return line
