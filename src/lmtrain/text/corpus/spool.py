"""Documents laid end to end in a scratch file, so that text of any size or format can be measured, cut and sampled."""

import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Self

import numpy as np

from lmtrain.text.corpus.readers import Document

PIECE = 1 << 14  # bytes to tokenize in one call
_WORD_START = re.compile(rb"(?s:.*)\S(?=[ \n]\S)")  # a cut here changes no token


@dataclass(frozen=True)
class Spool:
    file: IO[bytes]  # UTF-8
    bounds: np.ndarray  # document i is the bytes from bounds[i] to bounds[i + 1]

    @classmethod
    def write(cls, file: IO[bytes], documents: Iterable[Document]) -> Self:
        """Write the documents to the file, leaving out empty ones."""
        bounds = array("q", [0])
        for document in documents:
            if size := sum(file.write(chunk.encode()) for chunk in document):
                bounds.append(bounds[-1] + size)
        return cls(file, np.frombuffer(bounds, np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def size(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    def cut_off(self, size: float, whole_documents: bool) -> tuple[Self, Self]:
        """Split off about the last `size` bytes. A document stays whole if one ends near the cut."""
        bounds, wanted = self.bounds, int(self.bounds[-1] - size)
        after = int(bounds.searchsorted(wanted))
        around = bounds[max(1, after - 1) : min(len(self), after + 1)]
        nearest = min(around, key=lambda bound: abs(bound - wanted), default=bounds[-1])
        cut = nearest if whole_documents or abs(nearest - wanted) < size / 2 else self._character_start(wanted)
        head, tail = np.append(bounds[: bounds.searchsorted(cut)], cut), np.append(cut, bounds[bounds > cut])
        return replace(self, bounds=head), replace(self, bounds=tail)

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """Yield the text in small pieces, each with whether it ends its document."""
        for document in range(len(self)):
            start, end = self.bounds[document : document + 2].tolist()
            while start < end:
                piece = self._piece(start, end)
                start += len(piece)
                yield piece.decode(), start == end

    def repeated(self, times: float) -> Iterator[Document]:
        """Yield the documents so many times. A fraction takes that share of the bytes, from the start."""
        whole, fraction = divmod(times, 1)
        rest = [self.cut_off(self.size * (1 - fraction), whole_documents=len(self) > 1)[0]] if fraction > 0.01 else []
        for copy in [self] * int(whole) + rest:
            for document in range(len(copy)):
                yield (text for text, _ in replace(copy, bounds=copy.bounds[document : document + 2]).pieces())

    def sample(self, size: float, min_chars: int) -> Iterator[str]:
        """Yield about `size` bytes, spread over the documents of more than `min_chars` characters."""
        share, credit, starts_document = min(1, size / self.size), 0.0, True
        for text, ends_document in self.pieces():
            if len(text) > min_chars or not (starts_document and ends_document):
                if credit >= 0:
                    credit -= len(text)
                    yield text
                credit += share * len(text)
            starts_document = ends_document

    def _piece(self, start: int, end: int) -> bytes:
        piece = self._read(start, min(PIECE, end - start))
        if start + len(piece) == end:
            return piece
        word = _WORD_START.match(piece, PIECE // 2)
        return piece[: word.end() if word else self._character_start(start + PIECE) - start]

    def _character_start(self, place: int) -> int:
        while b"\x80" <= self._read(place, 1) < b"\xc0":  # within a character
            place -= 1
        return place

    def _read(self, start: int, size: int) -> bytes:
        self.file.seek(start)
        return self.file.read(size)
