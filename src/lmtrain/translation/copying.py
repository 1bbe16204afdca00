"""Passing numbers, names, addresses and markup through.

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

from lmtrain.translation.decimals import decimal_mark_in, with_target_marks
from lmtrain.translation.pieces import LETTER, PIECES, sealed
from lmtrain.translation.tags import without_tags
from lmtrain.translation.tokens import PLACEHOLDERS

_MOST_WORDS = 100_000
_OFTEN = 10  # times in training, which are enough to learn a number's or a name's translation
_MOST_DIGITS = 4  # of a known word. A longer number may be someone's account, and its digest could be guessed.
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

    digests: str = ""  # of the words in lower case that the network has seen translated, with spaces between
    characters: str = ""  # of the sources
    target_characters: str = ""
    copies_numbers: bool = True  # false where the targets spell them out
    capitalises_nouns: bool = False  # as German does, where a capital letter does not show a name
    copies_markup: bool = True  # false where the targets lack it
    source_mark: str = ""  # The decimal marks. An empty one is not known.
    target_mark: str = ""
    capitalised: str | None = None  # the digests of those known words that mostly have a capital. None: not learnt.

    @classmethod
    def learn(cls, sources: Sequence[str], targets: Sequence[str], earlier: Self | None = None) -> Self:
        counts = Counter[str]()
        alike = Counter[str]()  # how often the target has the word too
        numbers = Counter[bool]()  # by whether the target has them too
        markup = Counter[bool]()  # likewise
        capitals = Counter[bool]()  # the words that start no sentence, by whether they are capitalised
        in_lower_case = Counter[str]()
        within_sentences = Counter[str]()
        pairs = list(dict.fromkeys(zip(sources, targets, strict=True)))
        for source, target in pairs[:: 1 + len(pairs) // _MOST_PAIRS]:
            in_target = {piece[0] for piece in PIECES.finditer(target)}
            pieces = [piece for piece in PIECES.finditer(source) if piece.lastgroup]
            for place, piece in enumerate(pieces):
                text = piece[0]
                counts[text.lower()] += 1
                if text in in_target:
                    alike[text.lower()] += 1
                if place > 0:
                    capitals[text.istitle()] += 1
                    within_sentences[text.lower()] += 1
                in_lower_case[text] += text.islower()
                if piece.lastgroup == "number" and len(text) > 2:  # Many languages spell the short ones out.
                    numbers[text in in_target] += 1
                if piece.lastgroup == "markup":
                    markup[text in in_target] += 1
        words = [word for word, count in counts.most_common(_MOST_WORDS) if _is_learnt(word, count, alike[word])]
        before = earlier or cls()
        digests = list(dict.fromkeys([*before.digests.split(), *map(sealed, words)]))
        capitalised = {
            sealed(word) for word in words if word.isalpha() and 2 * in_lower_case[word] <= within_sentences[word]
        }
        if earlier:  # A word keeps the case in which the network has learnt it.
            capitalised = (capitalised - earlier._digests) | earlier._capitalised
        return cls(
            digests=" ".join(sorted(digests[: 2 * _MOST_WORDS])),
            characters=_alphabet([*sources, before.characters]),
            target_characters=_alphabet([*targets, before.target_characters]),
            copies_numbers=numbers[False] <= max(_OFTEN, 2 * numbers[True]),
            capitalises_nouns=earlier.capitalises_nouns
            if earlier
            else capitals[True] > _CAPITALISED * capitals.total(),
            copies_markup=markup[False] <= max(_OFTEN, 2 * markup[True]),
            source_mark=decimal_mark_in(sources) or before.source_mark,
            target_mark=decimal_mark_in(targets) or before.target_mark,
            capitalised=None if earlier and earlier.capitalised is None else " ".join(sorted(capitalised)),
        )

    def knows(self, word: str) -> bool:
        """Whether the network has seen this word, in lower case, translated."""
        return sealed(word) in self._digests

    def has_capital(self, word: str) -> bool | None:
        """Whether training mostly gave this word a capital, or else the known word that it ends in. None: unknown."""
        if self.capitalised is None:
            return None
        starts = range(max(1, len(word[:60]) - 3) if self.capitalises_nouns else 1)  # A compound is as its last part.
        head = next((word[start:] for start in starts if self.knows(word[start:])), None)
        return None if head is None else sealed(head) in self._capitalised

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
            parts.append((hidden.strip(), [self._copy_of(sentence, span) for span in some]))
            start = stop
        return parts

    def hide_in_pair(self, source: str, target: str) -> tuple[str, str]:
        """Hide the spans that both sides have. Names are rare in many corpora, so shared words serve as practice."""
        if self.copies_markup and "<" in source:  # The network reads no tags: see tags.py.
            bare_source, source_tags = without_tags(source)
            bare_target, target_tags = without_tags(target)
            if source_tags and target_tags and bare_source and bare_target:
                source, target = bare_source, bare_target
        rng = random.Random(source)
        spans = self._spans(source)
        practice = []
        for piece in PIECES.finditer(source):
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

    def _copy_of(self, sentence: str, span: Span) -> str:
        def converted(piece: re.Match[str]) -> str:
            if piece.lastgroup != "number":
                return piece[0]
            return with_target_marks(piece[0], sentence[: span[0] + piece.start()], self.source_mark, self.target_mark)

        return PIECES.sub(converted, sentence[span[0] : span[1]])

    def _spans(self, sentence: str) -> list[Span]:
        """Return the places of what is to be copied."""
        pieces = list(PIECES.finditer(sentence))
        is_copied = [self._is_new(piece) for piece in pieces]
        # Beside a name, a new word with a capital is the rest of that name, whatever it is made of.
        places = range(len(pieces))
        for beside, at in chain(pairwise(places), pairwise(reversed(places))):
            is_beside_name = is_copied[beside] and pieces[beside].lastgroup == "word" and pieces[beside][0].istitle()
            if is_beside_name and pieces[at][0].istitle() and not self.knows(pieces[at][0].lower()):
                is_copied[at] = True

        spans: list[Span] = []
        for piece in compress(pieces, is_copied):
            start = piece.start()
            if spans and sentence[spans[-1][1] : start] in _JOINERS:
                start, _ = spans.pop()
            spans.append((start, piece.end()))
        return spans

    def _is_new(self, piece: re.Match[str]) -> bool:
        """Whether the piece is an address or markup, or a number, name or symbol that the network has not learnt."""
        text = unicodedata.normalize("NFC", piece[0])
        lower = text.lower()
        if piece.lastgroup == "markup":
            return self.copies_markup and not self.knows(lower)
        if piece.lastgroup == "address" or not self._characters.issuperset(lower):
            return piece.lastgroup != "number" or self.copies_numbers
        if not piece.lastgroup or self.knows(lower):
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
            known = (covered[start] + stop - start for start in range(stop - 3) if self.knows(word[start:stop]))
            covered.append(max([covered[-1], *known]))
        return covered[-1] >= _COVERED * len(word)

    @cached_property
    def _digests(self) -> set[str]:
        return set(self.digests.split())

    @cached_property
    def _capitalised(self) -> set[str]:
        return set((self.capitalised or "").split())

    @cached_property
    def _characters(self) -> set[str]:
        return set(self.characters)


def restore(translation: str, spans: list[str]) -> str:
    """Put the spans back. One that the search had no room for goes at the end, so that none is ever lost."""
    translation += "".join(f" {mark}" for mark in PLACEHOLDERS[: len(spans)] if mark not in translation)
    any_mark = f"[{PLACEHOLDERS}]"
    spaced = re.sub(rf"({LETTER})(?={any_mark})", r"\1 ", translation)  # A span must not stick to a word.
    spaced = re.sub(rf"(?<={any_mark})(?={LETTER}|{any_mark})", " ", spaced)
    return shown(spaced, spans).strip()


def shown(text: str, spans: list[str]) -> str:
    """Replace each placeholder by its span."""
    return text.translate(dict(zip(map(ord, PLACEHOLDERS), spans, strict=False)))


def _is_learnt(word: str, count: int, alike: int) -> bool:
    """Whether to leave a piece to the network, which has seen it so often, and so often unchanged in the target."""
    if word.isalpha():
        return count >= _OFTEN or not alike
    piece = PIECES.match(word)
    kind = piece.lastgroup if piece else None
    if kind == "address" or (kind == "markup" and alike) or sum(map(str.isdigit, word)) > _MOST_DIGITS:
        return False
    return count >= _OFTEN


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
    return (start, start + len(word)) if start >= 0 and not re.search(LETTER, around) else None


def _replaced(text: str, spans: Iterable[Span], marks: Iterable[str]) -> str:
    for (start, stop), mark in sorted(zip(spans, marks, strict=False), reverse=True):
        text = text[:start] + mark + text[stop:]
    return text
