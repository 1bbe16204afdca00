"""Passing numbers, names and addresses through unchanged.

A network cannot spell what it never saw. So each such span is replaced by a placeholder, which the network learns to
put in its place, and the span is put back afterwards. Shapes: B sentences, K hypotheses, P placeholders, V vocabulary.
"""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from lmtrain.translation.search import Decoding
from lmtrain.translation.vocabulary import END, PLACEHOLDERS

_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts with no spaces, which are taken letter by letter
_LETTER = rf"(?:(?![{_UNSPACED}])[^\W_]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])"
_LABEL = rf"(?:{_LETTER}|[_-])"  # a character of a domain's name
_URL_REST = rf"(?:[!#-/:;=?@\[-`{{-~]|{_LETTER})*(?:{_LETTER}|[_/=#])"  # it ends at a quote or an angle bracket
_TOP_LEVEL = "com|org|net|edu|gov|mil|int|info|biz|dev|app|xyz|blog|shop|site|tech|cloud|online|[a-z]{2}"
_PIECES = re.compile(
    rf"(?P<address>(?:https?://|ftp://|www\.){_URL_REST}"
    rf"|(?<!{_LABEL}|[.+])(?:{_LABEL}|[.+]){{1,64}}@{_LABEL}+(?:\.{_LABEL}+)+"
    rf"|(?<!{_LABEL}|\.){_LABEL}{{2,63}}(?:\.[a-z]{_LABEL}{{0,62}}){{0,5}}\.(?:{_TOP_LEVEL})(?!{_LETTER}|_)"
    rf"(?:(?=/){_URL_REST})?)"
    rf"|(?P<number>\+?\d+(?:[.,:/'-]\d+)*(?!{_LETTER}))"
    rf"|(?P<word>(?:[A-Z]['\u2019](?=[A-Z]))?{_LETTER}+(?:_{_LETTER}+)*)|\S"
)
_MOST_WORDS = 100_000
_OFTEN = 10  # times in training, which are enough to learn a number's or a name's translation
_COVERED = 0.8
_PRACTICE = 0.25  # the share of words that are alike on both sides which training replaces too

Span = tuple[int, int]


@dataclass(frozen=True)
class Copier:
    """What the training pairs tell about which spans to copy."""

    words: str = ""  # those that the network has seen translated, in lower case, with spaces between
    characters: str = ""  # of the sources
    target_characters: str = ""
    copies_numbers: bool = True  # false where the targets spell them out
    capitalises_nouns: bool = False  # as German does, where a capital letter does not show a name

    @classmethod
    def learn(cls, sources: Sequence[str], targets: Sequence[str], earlier: Self | None = None) -> Self:
        counts, alike, numbers, capitals = Counter[str](), Counter[str](), Counter[bool](), Counter[bool]()
        pairs = [*dict.fromkeys(zip(sources, targets, strict=True))]
        for source, target in pairs[:: 1 + len(pairs) // 300_000]:
            theirs = {piece[0] for piece in _PIECES.finditer(target)}
            for place, piece in enumerate(piece for piece in _PIECES.finditer(source) if piece.lastgroup):
                counts[piece[0].lower()] += 1
                alike[piece[0].lower()] += piece[0] in theirs
                capitals[piece[0].istitle()] += place > 0
                numbers[piece[0] in theirs] += piece.lastgroup == "number" and len(piece[0]) > 2
        words = [
            word
            for word, count in counts.most_common(_MOST_WORDS)
            if count >= _OFTEN or (word.isalpha() and not alike[word])
        ]
        before = earlier or cls()
        return cls(
            " ".join([*dict.fromkeys([*before.words.split(), *words])][: 2 * _MOST_WORDS]),
            _alphabet([*sources, before.characters]),
            _alphabet([*targets, before.target_characters]),
            copies_numbers=numbers[False] <= max(_OFTEN, 2 * numbers[True]),
            capitalises_nouns=earlier.capitalises_nouns if earlier else capitals[True] > 0.2 * capitals.total(),
        )

    def hide(self, sentence: str) -> list[tuple[str, list[str]]]:
        """Return the sentence with placeholders, and the spans that they stand for. Too many spans divide it."""
        spans, parts, start = self._spans(sentence), [], 0
        for first in range(0, max(len(spans), 1), len(PLACEHOLDERS)):
            some, later = spans[first : first + len(PLACEHOLDERS)], spans[first + len(PLACEHOLDERS) :][:1]
            stop = later[0][0] if later else len(sentence)
            hidden = _replaced(sentence[start:stop], [(a - start, b - start) for a, b in some], PLACEHOLDERS)
            parts.append((hidden.strip(), [sentence[a:b] for a, b in some]))
            start = stop
        return parts

    def hide_in_pair(self, source: str, target: str) -> tuple[str, str]:
        """Hide the spans that both sides have. Names are rare in many corpora, so shared words serve as practice."""
        rng, own = random.Random(source), self._spans(source)
        practice = [
            piece.span()
            for piece in _PIECES.finditer(source)
            if piece.lastgroup and (len(piece[0]) > 3 or piece.lastgroup == "number") and rng.random() < _PRACTICE
            if not any(start <= piece.start() < stop for start, stop in own)
        ]
        shared: dict[Span, Span] = {}
        for start, stop in sorted([*own, *practice]) if len(target.lower()) == len(target) else ():
            found = _find_word(source[start:stop].lower(), target.lower())
            if (
                found
                and len(shared) < len(PLACEHOLDERS)
                and not any(a < found[1] and found[0] < b for a, b in shared.values())
            ):
                shared[start, stop] = found
        marks = rng.sample(PLACEHOLDERS, len(PLACEHOLDERS))
        if not shared and rng.random() < 0.01:  # so that languages with no word in common learn placeholders too
            return (
                (f"{marks[0]} {source}", f"{marks[0]} {target}")
                if rng.random() < 0.5
                else (f"{source} {marks[0]}", f"{target} {marks[0]}")
            )
        return _replaced(source, shared, marks), _replaced(target, shared.values(), marks)

    def _spans(self, sentence: str) -> list[Span]:
        pieces = [*_PIECES.finditer(sentence)]
        is_copied = [
            self._is_new(piece, is_first=not sentence[: piece.start()][-3:].strip("\"'(\u201e\u201c "))
            for piece in pieces
        ]
        for order in (range(1, len(pieces)), range(len(pieces) - 2, -1, -1)):
            for at in order:  # beside a name, a new word with a capital is the rest of it, whatever it is made of
                beside = pieces[at - order.step]
                if is_copied[at - order.step] and beside[0].istitle() and beside.lastgroup == "word":
                    is_copied[at] |= pieces[at][0].istitle() and pieces[at][0].lower() not in self._words
        spans: list[Span] = []
        for piece in (piece for piece, copied in zip(pieces, is_copied, strict=True) if copied):
            joins = spans and sentence[spans[-1][1] : piece.start()] in ("", " ", "-", ".", "/")
            spans.append((spans.pop()[0] if joins else piece.start(), piece.end()))
        return spans

    def _is_new(self, piece: re.Match[str], is_first: bool) -> bool:
        text = unicodedata.normalize("NFC", piece[0])
        if piece.lastgroup == "address" or not self._characters.issuperset(text.lower()):
            return piece.lastgroup != "number" or self.copies_numbers
        if not piece.lastgroup or text.lower() in self._words:
            return False
        if any(map(str.isdigit, text)):
            return self.copies_numbers
        if text == text.lower() or sum(letter in self.target_characters for letter in text.lower()) < len(text) / 2:
            return False  # a name in another script is to be transliterated
        return not text.istitle() or not (is_first or self.capitalises_nouns) or not self._is_compound(text.lower())

    def _is_compound(self, word: str) -> bool:
        """Whether known words make up nearly all of it, so that the network can translate it by its parts."""
        covered = [0]
        for stop in range(1, len(word[:60]) + 1):
            known = (covered[start] + stop - start for start in range(stop - 3) if word[start:stop] in self._words)
            covered.append(max([covered[-1], *known]))
        return covered[-1] >= _COVERED * len(word)

    @cached_property
    def _words(self) -> set[str]:
        return {*self.words.split()}

    @cached_property
    def _characters(self) -> set[str]:
        return {*self.characters}


def restore(translation: str, spans: list[str]) -> str:
    """Put the spans back. One that the search had no room for goes at the end, so that none is ever lost."""
    translation += "".join(f" {mark}" for mark in PLACEHOLDERS[: len(spans)] if mark not in translation)
    marks, letter = f"[{PLACEHOLDERS}]", rf"(?:{_LETTER}|[{PLACEHOLDERS}])"
    spaced = re.sub(rf"(?<={marks})(?={letter})", " ", re.sub(rf"({_LETTER})(?={marks})", r"\1 ", translation))
    return shown(spaced, spans).strip()


def shown(text: str, spans: list[str]) -> str:
    return text.translate(dict(zip(map(ord, PLACEHOLDERS), spans, strict=False)))


@dataclass
class EachPlaceholderOnce:
    """A decoding in which a hypothesis cannot end before it has placed each of its sentence's placeholders once."""

    decoding: Decoding
    tokens_P: Tensor
    owed_BKP: Tensor

    def next_log_probs(self, tokens_BK: Tensor) -> Tensor:
        self.owed_BKP = self.owed_BKP & (tokens_BK[..., None] != self.tokens_P)
        log_probs_BKV = self.decoding.next_log_probs(tokens_BK)
        log_probs_BKV[..., self.tokens_P] = log_probs_BKV[..., self.tokens_P].masked_fill(~self.owed_BKP, -torch.inf)
        log_probs_BKV[..., END].masked_fill_(self.owed_BKP.any(-1), -torch.inf)
        return log_probs_BKV

    def keep(self, sentences: Tensor, parents_BK: Tensor) -> None:
        self.decoding.keep(sentences, parents_BK)
        self.owed_BKP = self.owed_BKP[sentences[:, None], parents_BK]


def _alphabet(texts: Iterable[str]) -> str:
    found = {letter for text in texts for letter in {*unicodedata.normalize("NFC", text).lower()}}
    return "".join(sorted(found - {*PLACEHOLDERS}))


def _find_word(word: str, text: str) -> Span | None:
    start = text.find(word)
    around = text[max(start - 1, 0) : start] + text[start + len(word) :][:1]
    return (start, start + len(word)) if start >= 0 and not re.search(_LETTER, around) else None


def _replaced(text: str, spans: Iterable[Span], marks: Iterable[str]) -> str:
    for (start, stop), mark in sorted(zip(spans, marks, strict=False), reverse=True):
        text = text[:start] + mark + text[stop:]
    return text
