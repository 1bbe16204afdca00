"""Text and tokens on disk: the spool that text is first copied into, the files of tokens, and their cache.

A spool lets text of any size or format be measured, cut and sampled. Each split then becomes one flat file of tokens,
with an end token before, between and after its documents. Their places are kept beside it, because a pretrained model's
end token can also stand inside a document. The cache keeps those files between runs.
"""

import itertools
import logging
import math
import os
import re
import shutil
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import Progress

from lmtrain.core.upgrade import FORMAT_VERSION
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.digests import digest, file_digest
from lmtrain.files.paths import cache_folder, user_path
from lmtrain.files.writing import read_json, write_json
from lmtrain.text.corpus.readers import Document
from lmtrain.text.tokenizer import TextTokenizer

log = logging.getLogger(__name__)


PIECE = 1 << 14  # bytes to tokenize in one call
_WORD_START = re.compile(rb"(?s:.*)\S(?=[ \n]\S)")  # a cut here changes no token

_BATCH_CHARACTERS, _BATCH_PIECES = 1 << 20, 4096  # enough to keep every core busy
_CHUNK_TOKENS = 1 << 22
_SAMPLED_RUN = 1 << 16  # tokens

_INDEX = "index.json"


@dataclass(frozen=True)
class Spool:
    """Documents laid end to end in a scratch file."""

    file: IO[bytes]  # UTF-8
    bounds: np.ndarray  # document i is the bytes from bounds[i] to bounds[i + 1]

    @classmethod
    def write(cls, file: IO[bytes], documents: Iterable[Document]) -> Self:
        """Write the documents to the file, leaving out empty ones."""
        bounds = array("q", [0])
        for document in documents:
            size = sum(file.write(chunk.encode()) for chunk in document)
            if size:
                bounds.append(bounds[-1] + size)
        return cls(file, np.frombuffer(bounds, np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def size(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    def cut_off(self, size: float, whole_documents: bool) -> tuple[Self, Self]:
        """Split off about the last `size` bytes. A document stays whole if one ends near the cut."""
        bounds = self.bounds
        wanted = int(bounds[-1] - size)
        after = int(bounds.searchsorted(wanted))
        around = bounds[max(1, after - 1) : min(len(self), after + 1)]
        nearest = min(around, key=lambda bound: abs(bound - wanted), default=bounds[-1])
        cut = nearest if whole_documents or abs(nearest - wanted) < size / 2 else self._character_start(wanted)
        head, tail = np.append(bounds[: bounds.searchsorted(cut)], cut), np.append(cut, bounds[bounds > cut])
        return replace(self, bounds=head), replace(self, bounds=tail)

    def read(self, start: int, size: int) -> bytes:
        self.file.seek(start)
        return self.file.read(size)

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each document."""
        return itertools.pairwise(map(int, self.bounds))

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """Yield the text in small pieces, each with whether it ends its document."""
        for start, end in self.spans():
            while start < end:
                piece = self._piece(start, end)
                start += len(piece)
                yield piece.decode(), start == end

    def text_between(self, start: int, end: int) -> Document:
        return (text for text, _ in replace(self, bounds=np.array([start, end])).pieces())

    def repeated(self, times: float) -> Iterator[Document]:
        """Yield the documents so many times. A fraction takes that share of the bytes, from the start."""
        whole, fraction = divmod(times, 1)
        rest = [self.cut_off(self.size * (1 - fraction), whole_documents=len(self) > 1)[0]] if fraction > 0.01 else []
        for copy in [self] * int(whole) + rest:
            yield from itertools.starmap(copy.text_between, copy.spans())

    def sample(self, size: float, min_chars: int) -> Iterator[str]:
        """Yield about `size` bytes, spread over the documents of more than `min_chars` characters."""
        share = min(1, size / self.size)
        credit = 0.0  # the characters that the share allows, less those that were taken
        starts_document = True
        for text, ends_document in self.pieces():
            if len(text) > min_chars or not (starts_document and ends_document):
                if credit >= 0:
                    credit -= len(text)
                    yield text
                credit += share * len(text)
            starts_document = ends_document

    def _piece(self, start: int, end: int) -> bytes:
        piece = self.read(start, min(PIECE, end - start))
        if start + len(piece) == end:
            return piece
        word = _WORD_START.match(piece, PIECE // 2)
        return piece[: word.end() if word else self._character_start(start + PIECE) - start]

    def _character_start(self, place: int) -> int:
        while b"\x80" <= self.read(place, 1) < b"\xc0":  # within a character
            place -= 1
        return place


@dataclass(frozen=True)
class TokenFile:
    path: Path
    vocab_size: int
    end: int
    has_mask: bool = False  # whether a file beside it has a byte for each token, which is 1 if the token is scored

    @property
    def mask_path(self) -> Path:
        return self.path.with_suffix(".mask")

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")

    def __len__(self) -> int:
        """Count the tokens to predict, which are all but the first."""
        return self.path.stat().st_size // self.dtype.itemsize - 1

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        # Mapped anew each time, so that the pages read do not pile up in memory, and a worker is sent only the path.
        return np.asarray(np.memmap(self.path, self.dtype, "r")[places], np.int64)

    def runs(self, most: int) -> Iterator[np.ndarray]:
        """Yield the tokens in runs. If there are over `most`, yield about that many, from all over the file."""
        size = min(_SAMPLED_RUN, max(1, most))
        for start in range(0, len(self), max(size, math.ceil(len(self) * size / max(1, most)))):
            yield self[np.arange(start, min(start + size, len(self) + 1))]

    def ends(self) -> np.ndarray:
        return np.fromfile(self.path.with_suffix(".ends"), "<i8")

    def write_ends(self, ends: Sequence[int]) -> None:
        np.asarray(ends, "<i8").tofile(self.path.with_suffix(".ends"))

    def is_scored(self, places: np.ndarray) -> np.ndarray:
        return np.asarray(np.memmap(self.mask_path, bool, "r")[places]) if self.has_mask else np.ones_like(places, bool)

    def counts(self) -> np.ndarray:
        """Count how often each token is the one to predict."""
        counts = np.zeros(self.vocab_size, np.int64)
        for start in range(1, len(self) + 1, _CHUNK_TOKENS):
            chunk = np.fromfile(self.path, self.dtype, _CHUNK_TOKENS, offset=start * self.dtype.itemsize)
            counts += np.bincount(chunk[self.is_scored(start + np.arange(len(chunk)))], minlength=self.vocab_size)
        return counts


def write_tokens(
    path: Path, spool: Spool, tokenizer: TextTokenizer, keep: Callable[[int], bool] = lambda tokens: True
) -> TokenFile:
    """Tokenize the spool into a file. `keep` judges each document by its tokens, the end token included."""
    token_file = TokenFile(path, tokenizer.size, tokenizer.end)
    with path.open("wb") as file:
        length = 0  # of the current document, so far
        ends = array("q", [0])
        file.write(np.array([tokenizer.end], token_file.dtype).data)
        for tokens, ends_document in _encoded(spool, tokenizer):
            if not ends_document:
                file.write(np.array(tokens, token_file.dtype).data)
                length += len(tokens)
                continue
            tokens.append(tokenizer.end)
            if keep(length + len(tokens)):
                file.write(np.array(tokens, token_file.dtype).data)
                ends.append(ends[-1] + length + len(tokens))
            elif length:  # its earlier pieces are written already
                file.seek(-length * token_file.dtype.itemsize, os.SEEK_CUR)
            length = 0
        file.truncate()
        os.fsync(file.fileno())
    token_file.write_ends(ends)
    return token_file


def _encoded(spool: Spool, tokenizer: TextTokenizer) -> Iterator[tuple[list[int], bool]]:
    is_shown = spool.size > _BATCH_CHARACTERS and sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, disable=not is_shown) as bar:
        task = bar.add_task("Tokenizing", total=spool.size)
        for texts, endings in _batches(spool.pieces()):
            yield from zip(tokenizer.encode_batch(texts), endings, strict=True)
            bar.advance(task, len("".join(texts).encode()))


def _batches(pieces: Iterator[tuple[str, bool]]) -> Iterator[tuple[list[str], list[bool]]]:
    while True:
        texts, endings = [], []
        characters = 0
        for text, ends_document in pieces:
            texts.append(text)
            endings.append(ends_document)
            characters += len(text)
            if characters >= _BATCH_CHARACTERS or len(texts) == _BATCH_PIECES:
                break
        if not texts:
            return
        yield texts, endings


def cached(root: str | None, inputs: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """Return the folder that `build` fills for these inputs, and the notes that it gave. Only one process builds."""
    key = digest([FORMAT_VERSION, inputs], 20)
    folder = user_path(root or cache_folder()).absolute() / key
    if not _is_whole(folder):
        with as_user_error(f"Cannot write the token cache in {folder.parent}", "Set another data.cache_dir.", OSError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _lock(folder):
                if not _is_whole(folder):
                    if folder.exists():
                        log.warning(f"The tokens in {folder} do not match their checksums, so they are made again.")
                    _build(folder, build)
    return folder, read_json(folder / _INDEX)["notes"]


def _lock(folder: Path) -> FileLock:
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        with lock.acquire(blocking=False):
            pass
    except Timeout:
        log.info(f"Waiting for another process to prepare {folder}")
    return lock


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    partial = folder.with_suffix(".partial")
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        notes = build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        index = {"format_version": FORMAT_VERSION, "sizes": sizes, "notes": notes}
        write_json(partial / _INDEX, index | {"digests": _digests(partial, sizes, notes)})
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    """Whether every file, and the notes, are as they were written. Hashing is far faster than tokenizing."""
    try:
        index = read_json(folder / _INDEX)
        return index["digests"] == _digests(folder, index["sizes"], index["notes"])
    except (UserError, KeyError, TypeError):
        return False


def _digests(folder: Path, names: Iterable[str], notes: dict[str, Any]) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in names} | {_INDEX: digest(notes, 64)}
