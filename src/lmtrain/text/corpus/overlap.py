"""Finding the training text that a held-out split has too, which would make the model look better than it is."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lmtrain.text.corpus.readers import Document
from lmtrain.text.corpus.token_files import Spool

_SHORTEST_DOCUMENT = 16  # bytes. A shorter one, such as "Thank you.", comes again by chance, and has to be learnt.
_SHORTEST_PASSAGE = 200  # bytes of whole lines
# Passages are looked for only in documents as long as this. In short ones they are a template or a licence.
_LONG_DOCUMENT = 1 << 14
_BLOCK = 1 << 20  # bytes that are read at once

Span = tuple[int, int]  # the start and the end of some bytes of a spool


@dataclass(frozen=True)
class Overlap:
    """The spans of the training text that a held-out split has, in order and apart from each other."""

    train: Spool
    spans: list[Span]

    @classmethod
    def between(cls, train: Spool, held_out: Iterable[Spool]) -> "Overlap":
        known = {key for spool in held_out for key, _ in _units(spool, passages_from=_SHORTEST_PASSAGE)}
        spans: list[Span] = []
        for start, end in sorted(span for key, span in _units(train, passages_from=_LONG_DOCUMENT) if key in known):
            if spans and start <= spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return cls(train, spans)

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)

    def rest(self) -> Iterator[Document]:
        """Yield each training document without those spans."""
        starts, ends = np.array(self.spans).reshape(-1, 2).T
        for start, end in self.train.spans():
            inside = slice(ends.searchsorted(start, "right"), starts.searchsorted(end))
            kept = zip([start, *ends[inside]], [*starts[inside], end], strict=True)
            yield (text for first, last in kept for text in self.train.text_between(first, last))


def _units(spool: Spool, passages_from: int) -> Iterator[tuple[int, Span]]:
    """Yield the hash and the span of each document and each passage."""
    for start, end in spool.spans():
        if end - start < _SHORTEST_DOCUMENT:
            continue
        blocks = range(start, end, _BLOCK)
        if len(blocks) == 1:
            yield hash(spool.read(start, end - start).strip()), (start, end)
        else:
            yield hash(tuple(hash(spool.read(place, min(_BLOCK, end - place))) for place in blocks)), (start, end)
        if end - start >= passages_from:
            yield from _passages(spool, start, end)


def _passages(spool: Spool, start: int, end: int) -> Iterator[tuple[int, Span]]:
    """Yield the shortest passage that starts with each line of a document, and the shortest that ends with it."""
    starts_a_line = True
    while start < end:
        block = spool.read(start, min(_BLOCK, end - start))
        lines = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
        if starts_a_line:
            lines = np.append(0, lines)
        is_last = start + len(block) == end
        if is_last:
            lines = np.append(lines, len(block))
        following = lines.searchsorted(lines + _SHORTEST_PASSAGE)
        whole = following < len(lines)
        preceding = lines.searchsorted(lines - _SHORTEST_PASSAGE, "right") - 1
        firsts = np.append(lines[whole], lines[preceding[preceding >= 0]])
        lasts = np.append(lines[following[whole]], lines[preceding >= 0])
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            yield hash(block[first:last].strip()), (start + first, start + last)
        # The next block begins with the last whole passage of this one, so that none falls between them.
        again = lines[whole].max(initial=0) or lines.max(initial=0)
        starts_a_line = again > 0 and not is_last
        start += int(again) if starts_a_line else len(block)
