"""Reading a file of text, plain or compressed, a piece at a time."""

import codecs
import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lmtrain.errors import UserError
from lmtrain.files.archives import open_unpacked
from lmtrain.files.compression import read_errors

CHUNK = 1 << 20
LONGEST_LINE = 50 * 10**6  # characters, which is ten long novels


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
        return split_at("\n", read_chunks(path, encoding, newline="\n"), path)
    return itertools.chain.from_iterable(read_waiting_lines(encoding))


def read_waiting_lines(encoding: str) -> Iterator[list[str]]:
    """Yield standard input as lists of the lines that have come, so that no line waits for a later one."""
    line_ends = 0

    def chunks() -> Iterator[str]:
        nonlocal line_ends
        for chunk in codecs.iterdecode(iter(lambda: sys.stdin.buffer.read1(CHUNK), b""), encoding):  # type: ignore[union-attr]
            line_ends = chunk.count("\n")
            yield chunk

    with _decoding_errors(None, encoding):
        lines = split_at("\n", chunks(), "The input")
        for first in lines:
            yield [first, *itertools.islice(lines, max(line_ends - 1, 0))]


def split_at(
    separator: str, chunks: Iterable[str], name: object = "The text", longest: int = LONGEST_LINE
) -> Iterator[str]:
    """Split text that comes in chunks as `str.split` would, but with no empty part after a final separator."""
    held: list[str] = []  # the start of the current part, which is joined once, so that a long part takes linear time
    size, rest = 0, ""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(separator)
        if size + len(whole[0] if whole else rest) > longest:
            part = "line" if separator == "\n" else "paragraph"
            raise UserError(f"{name} has a {part} of over {longest:,} characters, which is the limit. Divide it.")
        if whole:
            whole[0], held, size = "".join([*held, whole[0]]), [], 0
            yield from whole
        settled = max(0, len(rest) - len(separator) + 1)  # what follows may be the start of a separator
        held.append(rest[:settled])
        size, rest = size + settled, rest[settled:]
    if last := "".join([*held, rest]):
        yield last


def peek(chunks: Iterable[str], size: int) -> tuple[str, Iterator[str]]:
    """Return the first `size` characters, and all the chunks."""
    chunks, start = iter(chunks), ""
    while len(start) < size and (chunk := next(chunks, "")):
        start += chunk
    return start[:size], itertools.chain(filter(None, [start]), chunks)


def excerpt(text: str, length: int = 200) -> str:
    """Return the start of a text as one line, with nothing in it that a terminal would act on."""
    shown = "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text[:length])
    return shown + "..." * (len(text) > length)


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
        if path and not path.is_fifo() and isinstance(error, UnicodeDecodeError):  # a pipe cannot be read again
            where = f" in line {_first_bad_line(path, encoding):,}"
        raise UserError(
            f"{path or 'The input'} is not {encoding} text ({getattr(error, 'reason', error)}{where}). "
            "If it is text, name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16 "
            "(--encoding to a verb). Unpack an archive first."
        ) from None
    except LookupError:
        raise UserError(f"There is no text encoding {encoding}. Name one such as utf-16, cp1252 or gbk.") from None


@contextmanager
def _open(path: Path, encoding: str, newline: str | None, errors: str = "strict") -> Iterator[IO[str]]:
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with open_unpacked(path) as file:
        yield io.TextIOWrapper(file, encoding, errors, newline)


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
