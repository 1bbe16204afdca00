"""Tokens on disk: each split is one flat file, with an end token before, between and after its documents.

Their places are kept beside it, because a pretrained model's end token can also stand inside a document.
"""

import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmtrain.text.corpus.spool import Spool
from lmtrain.text.tokenizer import TextTokenizer

_BATCH_CHARACTERS, _BATCH_PIECES = 1 << 20, 4096  # enough to keep every core busy
_CHUNK_TOKENS = 1 << 22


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
        length, ends = 0, array("q", [0])
        file.write(np.array([tokenizer.end], token_file.dtype).data)
        for tokens, ends_document in _encoded(spool, tokenizer):
            tokens += [tokenizer.end] * ends_document
            length += len(tokens)
            if not ends_document or keep(length):
                file.write(np.array(tokens, token_file.dtype).data)
                ends.extend([ends[-1] + length] * ends_document)
            elif length > len(tokens):  # its earlier pieces are written already
                file.seek((len(tokens) - length) * token_file.dtype.itemsize, os.SEEK_CUR)
            length *= not ends_document
        file.truncate()
        os.fsync(file.fileno())
    token_file.write_ends(ends)
    return token_file


def _encoded(spool: Spool, tokenizer: TextTokenizer) -> Iterator[tuple[list[int], bool]]:
    pieces = spool.pieces()
    while True:
        texts, endings, characters = [], [], 0
        for text, ends_document in pieces:
            texts.append(text)
            endings.append(ends_document)
            characters += len(text)
            if characters >= _BATCH_CHARACTERS or len(texts) == _BATCH_PIECES:
                break
        if not texts:
            return
        yield from zip(tokenizer.encode_batch(texts), endings, strict=True)
