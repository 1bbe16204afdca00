"""Passing numbers, names and addresses through unchanged.

A network cannot spell what it never saw. So each such span is replaced by a placeholder, which the network learns to
put in its place, and the span is put back afterwards.
"""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, pairwise
from typing import Self

from lmtrain.translation.tokens import PLACEHOLDERS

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
_MOST_PAIRS = 300_000  # to learn from, which bounds the time
_COVERED = 0.8  # the share of a compound that known words must make up
_CAPITALISED = 0.2  # A language with a larger share of capitalised words capitalises its nouns.
_JOINERS = ("", " ", "-", ".", "/")  # Copied pieces with only this between them are one span.
_PRACTICE = 0.25  # the share of words that are alike on both sides which training replaces too
_INVENTED = 0.01  # the share of pairs with nothing in common which get a placeholder all the same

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
        counts = Counter[str]()
        alike = Counter[str]()  # how often the target has the word too
        numbers = Counter[bool]()  # by whether the target has them too
        capitals = Counter[bool]()  # the words that start no sentence, by whether they are capitalised
        pairs = list(dict.fromkeys(zip(sources, targets, strict=True)))
        for source, target in pairs[:: 1 + len(pairs) // _MOST_PAIRS]:
            in_target = {piece[0] for piece in _PIECES.finditer(target)}
            pieces = [piece for piece in _PIECES.finditer(source) if piece.lastgroup]
            for place, piece in enumerate(pieces):
                text = piece[0]
                counts[text.lower()] += 1
                if text in in_target:
                    alike[text.lower()] += 1
                if place > 0:
                    capitals[text.istitle()] += 1
                if piece.lastgroup == "number" and len(text) > 2:  # Many languages spell the short ones out.
                    numbers[text in in_target] += 1
        words = [
            word
            for word, count in counts.most_common(_MOST_WORDS)
            if count >= _OFTEN or (word.isalpha() and not alike[word])
        ]
        before = earlier or cls()
        known_words = list(dict.fromkeys(before.words.split() + words))
        return cls(
            words=" ".join(known_words[: 2 * _MOST_WORDS]),
            characters=_alphabet([*sources, before.characters]),
            target_characters=_alphabet([*targets, before.target_characters]),
            copies_numbers=numbers[False] <= max(_OFTEN, 2 * numbers[True]),
            capitalises_nouns=earlier.capitalises_nouns
            if earlier
            else capitals[True] > _CAPITALISED * capitals.total(),
        )

    def hide(self, sentence: str) -> list[tuple[str, list[str]]]:
        """Return the sentence with placeholders, and the spans that they stand for. Too many spans divide it."""
        spans = self._spans(sentence)
        parts = []
        start = 0
        for first in range(0, max(len(spans), 1), len(PLACEHOLDERS)):
            following = first + len(PLACEHOLDERS)
            some = spans[first:following]
            stop = spans[following][0] if following < len(spans) else len(sentence)
            hidden = _replaced(sentence[start:stop], [(a - start, b - start) for a, b in some], PLACEHOLDERS)
            parts.append((hidden.strip(), [sentence[a:b] for a, b in some]))
            start = stop
        return parts

    def hide_in_pair(self, source: str, target: str) -> tuple[str, str]:
        """Hide the spans that both sides have. Names are rare in many corpora, so shared words serve as practice."""
        rng = random.Random(source)
        spans = self._spans(source)
        practice = []
        for piece in _PIECES.finditer(source):
            is_worth_hiding = piece.lastgroup == "number" or (piece.lastgroup and len(piece[0]) > 3)
            is_drawn = is_worth_hiding and rng.random() < _PRACTICE
            if is_drawn and not any(start <= piece.start() < stop for start, stop in spans):
                practice.append(piece.span())
        shared = _shared_spans(sorted(spans + practice), source, target)
        marks = rng.sample(PLACEHOLDERS, len(PLACEHOLDERS))
        if not shared and rng.random() < _INVENTED:  # so that languages with no word in common learn placeholders too
            if rng.random() < 0.5:
                return f"{marks[0]} {source}", f"{marks[0]} {target}"
            return f"{source} {marks[0]}", f"{target} {marks[0]}"
        return _replaced(source, shared, marks), _replaced(target, shared.values(), marks)

    def _spans(self, sentence: str) -> list[Span]:
        """Return the places of what is to be copied."""
        pieces = list(_PIECES.finditer(sentence))
        is_copied = [self._is_new(piece) for piece in pieces]
        # Beside a name, a new word with a capital is the rest of that name, whatever it is made of.
        places = range(len(pieces))
        for beside, at in chain(pairwise(places), pairwise(reversed(places))):
            is_beside_name = is_copied[beside] and pieces[beside].lastgroup == "word" and pieces[beside][0].istitle()
            if is_beside_name and pieces[at][0].istitle() and pieces[at][0].lower() not in self._words:
                is_copied[at] = True

        spans: list[Span] = []
        for piece in compress(pieces, is_copied):
            start = piece.start()
            if spans and sentence[spans[-1][1] : start] in _JOINERS:
                start, _ = spans.pop()
            spans.append((start, piece.end()))
        return spans

    def _is_new(self, piece: re.Match[str]) -> bool:
        """Whether the piece is an address, or a number, name or symbol that the network has not learnt."""
        text = unicodedata.normalize("NFC", piece[0])
        lower = text.lower()
        if piece.lastgroup == "address" or not self._characters.issuperset(lower):
            return piece.lastgroup != "number" or self.copies_numbers
        if not piece.lastgroup or lower in self._words:
            return False
        if any(letter.isdigit() for letter in text):
            return self.copies_numbers
        is_in_other_script = sum(letter in self.target_characters for letter in lower) < len(text) / 2
        if text == lower or is_in_other_script:  # A name in another script is to be transliterated.
            return False
        starts_sentence = not piece.string[: piece.start()][-3:].strip("\"'(\u201e\u201c ")
        may_be_ordinary = text.istitle() and (starts_sentence or self.capitalises_nouns)
        return not (may_be_ordinary and self._is_compound(lower))

    def _is_compound(self, word: str) -> bool:
        """Whether known words make up nearly all of it, so that the network can translate it by its parts."""
        covered = [0]  # for each prefix, the most letters that known words of four or more can cover
        for stop in range(1, len(word[:60]) + 1):
            known = (covered[start] + stop - start for start in range(stop - 3) if word[start:stop] in self._words)
            covered.append(max([covered[-1], *known]))
        return covered[-1] >= _COVERED * len(word)

    @cached_property
    def _words(self) -> set[str]:
        return set(self.words.split())

    @cached_property
    def _characters(self) -> set[str]:
        return set(self.characters)


def restore(translation: str, spans: list[str]) -> str:
    """Put the spans back. One that the search had no room for goes at the end, so that none is ever lost."""
    translation += "".join(f" {mark}" for mark in PLACEHOLDERS[: len(spans)] if mark not in translation)
    any_mark = f"[{PLACEHOLDERS}]"
    spaced = re.sub(rf"({_LETTER})(?={any_mark})", r"\1 ", translation)  # A span must not stick to a word.
    spaced = re.sub(rf"(?<={any_mark})(?={_LETTER}|{any_mark})", " ", spaced)
    return shown(spaced, spans).strip()


def shown(text: str, spans: list[str]) -> str:
    """Replace each placeholder by its span."""
    return text.translate(dict(zip(map(ord, PLACEHOLDERS), spans, strict=False)))


def _alphabet(texts: Iterable[str]) -> str:
    found = {letter for text in texts for letter in set(unicodedata.normalize("NFC", text).lower())}
    return "".join(sorted(found - set(PLACEHOLDERS)))


def _shared_spans(spans: list[Span], source: str, target: str) -> dict[Span, Span]:
    """Find spans of the source in the target, in any case, until the placeholders run out."""
    lower_target = target.lower()
    if len(lower_target) != len(target):  # Places in the one would be wrong in the other.
        return {}
    shared: dict[Span, Span] = {}
    for start, stop in spans:
        found = _find_word(source[start:stop].lower(), lower_target)
        if found is None or len(shared) == len(PLACEHOLDERS):
            continue
        overlaps = any(taken[0] < found[1] and found[0] < taken[1] for taken in shared.values())
        if not overlaps:
            shared[start, stop] = found
    return shared


def _find_word(word: str, text: str) -> Span | None:
    start = text.find(word)
    around = text[max(start - 1, 0) : start] + text[start + len(word) :][:1]
    return (start, start + len(word)) if start >= 0 and not re.search(_LETTER, around) else None


def _replaced(text: str, spans: Iterable[Span], marks: Iterable[str]) -> str:
    for (start, stop), mark in sorted(zip(spans, marks, strict=False), reverse=True):
        text = text[:start] + mark + text[stop:]
    return text
