"""Turning a file's bytes into text, a piece at a time. Every reader decodes here, so all agree on a file's encoding.

An encoding that the user names always wins. Otherwise chardet tells it, and a warning names one that is only a guess.
"""

import codecs
import io
import itertools
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import chardet

from lmtrain.errors import UserError
from lmtrain.files.archives import is_pipe, open_unpacked, read_errors
from lmtrain.files.paths import listing

log = logging.getLogger(__name__)

CHUNK = 1 << 20
LONGEST_LINE = 50 * 10**6  # characters, which is ten long novels
_SAMPLE_BYTES = 16 * 10**6  # of a file, whose first letter beyond ASCII may come late
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # the last three come from a byte-order mark
# A table of digits gives few letters to judge by. With more to choose from, a price in £ would pass for Russian.
_ENCODINGS = (*_CERTAIN, "ascii", "cp1252", "gb18030", "cp932")
_ENCODING_REMEDY = "name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16 (--encoding to a command)"


def encoding_of(path: Path, named: str | None) -> str:
    """Return the encoding in which to read the file. A pipe is UTF-8, as it cannot be looked at first."""
    if named or is_pipe(path):
        return named or "utf-8"
    with open_unpacked(path) as file:
        sample = file.read(_SAMPLE_BYTES) + file.readline(CHUNK)  # which does not end in half a character
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return "utf-8" if found["encoding"] in (None, "ascii") else found["encoding"]


def warn_of_guessed_encodings(files: Iterable[Path], named: str | None) -> None:
    """Say which files are read in an encoding that nothing in them declares, as a wrong one would give no sign."""
    if named:
        return
    guessed: dict[str, list[Path]] = {}
    for file in files:
        encoding = encoding_of(file, None)
        if encoding not in _CERTAIN:
            guessed.setdefault(encoding, []).append(file)
    for encoding, alike in guessed.items():
        words = _words_to_check(alike[0], encoding)
        log.warning(
            f'Reading {listing(alike)} as {encoding}, which is a guess. That gives "{words}". '
            "If the letters are wrong, name the encoding in data.encoding= (--encoding to a command)."
        )


def _words_to_check(path: Path, encoding: str) -> str:
    """Return the text around the first letter that depends on the encoding, by which a person can judge a guess."""
    with open_unpacked(path) as file:
        start = file.read(_SAMPLE_BYTES).decode(encoding, "replace")
    letter = re.search(r"[^\x00-\x7f]", start)
    first = max(0, letter.start() - 20) if letter else 0
    return excerpt(" ".join(start[first : first + 60].split()))


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None, whole: bool = False) -> Iterator[IO[str]]:
    """Open a file as text, and refuse a byte that does not decode, with its line.

    `newline` is that of `open`: by default CRLF and CR become line feeds. `whole` is that of `open_unpacked`.
    """
    encoding = encoding_of(path, encoding)
    with _decoding_errors(path, encoding), open_unpacked(path, whole) as file:
        yield _decoded(file, encoding, newline)


def read_chunks(path: Path, encoding: str | None, newline: str | None = None, whole: bool = False) -> Iterator[str]:
    """Yield a file's text in chunks. The options are those of `open_text`."""
    with open_text(path, encoding, newline, whole) as file:
        chunk = file.read(CHUNK)
        start = chunk[:512]
        if start.count("\0") > max(8, len(start) / 4):  # as in a tar, or UTF-16 without a BOM
            raise UnicodeError("it is full of NULs")
        while chunk:
            yield chunk
            chunk = file.read(CHUNK)


def read_lines(path: Path | None, encoding: str | None) -> Iterator[str]:
    """Yield the lines of a file, or of standard input as they come. Only a line feed ends a line."""
    if path:
        warn_of_guessed_encodings([path], encoding)
        return split_at("\n", read_chunks(path, encoding, newline="\n"), path)
    return itertools.chain.from_iterable(read_waiting_lines(encoding))


def read_waiting_lines(encoding: str | None) -> Iterator[list[str]]:
    """Yield standard input as lists of the lines that have come, so that no line waits for a later one."""
    encoding = encoding or "utf-8"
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
    size = 0  # of what is held
    rest = ""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(separator)
        if size + len(whole[0] if whole else rest) > longest:
            part = "line" if separator == "\n" else "paragraph"
            raise UserError(f"{name} has a {part} of over {longest:,} characters, which is the limit. Divide it.")
        if whole:
            whole[0] = "".join([*held, whole[0]])
            held.clear()
            size = 0
            yield from whole
        settled = max(0, len(rest) - len(separator) + 1)  # what follows may be the start of a separator
        held.append(rest[:settled])
        size += settled
        rest = rest[settled:]
    last = "".join([*held, rest])
    if last:
        yield last


def peek(chunks: Iterable[str], size: int) -> tuple[str, Iterator[str]]:
    """Return the first `size` characters, and all the chunks."""
    chunks = iter(chunks)
    start = ""
    for chunk in chunks:
        start += chunk
        if len(start) >= size:
            break
    return start[:size], itertools.chain(filter(None, [start]), chunks)


def excerpt(text: str, length: int = 200) -> str:
    """Return the start of a text as one line, with nothing in it that a terminal would act on."""
    shown = "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text[:length])
    return f"{shown}..." if len(text) > length else shown


def check_characters(text: str, where: str) -> str:
    """Refuse a lone surrogate, which JSON and Python can hold and a tokenizer cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} holds half a character, {text[error.start]!a}. Fix or delete it.") from None
    return text


def binary_file_error(path: Path) -> UserError:
    return UserError(f"{path} is a binary file, and of no format that can be read. If it is text, {_ENCODING_REMEDY}.")


@contextmanager
def _decoding_errors(path: Path | None, encoding: str) -> Iterator[None]:
    try:
        with read_errors(path):
            yield
    except UnicodeError as error:
        where = ""
        if path and not is_pipe(path) and isinstance(error, UnicodeDecodeError):
            where = f" in line {_first_bad_line(path, encoding):,}"
        raise UserError(
            f"{path or 'The input'} is not {encoding} text ({getattr(error, 'reason', error)}{where}). "
            f"Mend it, or {_ENCODING_REMEDY}. If it is a binary file, unpack or convert it first."
        ) from None
    except LookupError as error:
        if isinstance(error, IndexError | KeyError):  # a fault in the code that reads the text
            raise
        raise UserError(f"There is no text encoding {encoding}. Name one such as utf-16, cp1252 or gbk.") from None


def _decoded(file: IO[bytes], encoding: str, newline: str | None, errors: str = "strict") -> IO[str]:
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"  # which drops a byte-order mark, if there is one
    return io.TextIOWrapper(file, encoding, errors, newline)


def _first_bad_line(path: Path, encoding: str) -> int:
    """Find the line of the first undecodable byte by reading again. A decoder counts only within its buffer."""
    codecs.register_error("lmtrain.mark", lambda error: ("\udfff", error.end))
    line = 1
    with open_unpacked(path) as file:
        text = _decoded(file, encoding, "\n", "lmtrain.mark")
        while chunk := text.read(CHUNK):
            before, found, _ = chunk.partition("\udfff")
            line += before.count("\n")
            if found:
                break
    return line
