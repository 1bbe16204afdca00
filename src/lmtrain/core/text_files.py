"""Reading a file of text, or of JSON lines, a piece at a time."""

import codecs
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lmtrain.core.errors import UserError, first_line

JSON_LINES = (".jsonl", ".jsonlines", ".ndjson", ".json")
CHUNK = 1 << 20


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_chunks(path: Path, encoding: str, newline: str | None = None) -> Iterator[str]:
    """`newline` is that of `open`: by default CRLF and CR become line feeds."""
    with _plain_errors(path, encoding), _open(path, encoding, newline) as file:
        chunk = file.read(CHUNK)
        if chunk.count("\0", 0, 512) > max(8, len(chunk[:512]) / 4):  # as in a tar, or UTF-16 without a BOM
            raise UnicodeError("it is full of NULs")
        while chunk:
            yield chunk
            chunk = file.read(CHUNK)


def read_lines(path: Path | None, encoding: str) -> Iterator[str]:
    """Only a line feed ends a line. With no path they are standard input's, each as soon as it comes."""
    if path:
        yield from split_at("\n", read_chunks(path, encoding, newline="\n"))
        return
    with _plain_errors(None, encoding):
        yield from (line.removesuffix("\n") for line in io.TextIOWrapper(sys.stdin.buffer, encoding, newline="\n"))


def split_at(separator: str, chunks: Iterable[str]) -> Iterator[str]:
    """`str.split`, for text that comes in chunks, and with no empty part after a final separator."""
    rest = ""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(separator)
        yield from whole
    if rest:
        yield rest


def json_objects(lines: Iterable[str], path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, after the words that place it in a message."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where, remedy = f"Line {number:,} of {path}", "Mend or delete it: each line must be one whole JSON object."
        if line.lstrip().startswith("["):
            raise UserError(f"{where} starts a JSON array. Save the file as JSON Lines, with one object on each line.")
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{where} is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}. {remedy}"
            ) from None
        if not isinstance(row, dict):
            raise UserError(f"{where} is not an object. {remedy}")
        yield where, row


def whole_characters(text: str, where: str) -> str:
    """Refuse a lone surrogate, which JSON and Python can hold and a tokenizer cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} holds half a character, {text[error.start]!a}. Mend or delete it.") from None
    return text


@contextmanager
def _plain_errors(path: Path | None, encoding: str) -> Iterator[None]:
    try:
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
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check the file, or copy it again.") from error


def _open(path: Path, encoding: str, newline: str | None, errors: str = "strict") -> IO[str]:
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding, newline=newline, errors=errors)


def _first_bad_line(path: Path, encoding: str) -> int:
    """A decoder's error counts from the start of its buffer, so the file is read again with bad bytes marked."""
    codecs.register_error("lmtrain.mark", lambda error: ("\udfff", error.end))
    line = 1
    with _open(path, encoding, "\n", "lmtrain.mark") as file:
        while chunk := file.read(CHUNK):
            before, found, _ = chunk.partition("\udfff")
            line += before.count("\n")
            if found:
                break
    return line
