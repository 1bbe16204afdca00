"""Dividing a paragraph into sentences, by rules that the training sources sharpen."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

from lmtrain.translation.pieces import sealed

# A mark that may end a sentence, with the word before it and the quotes after it.
_END = re.compile(r"(?<!\S)(\S*?)([.!?\u2026\u061f]{1,9})[\"'\u201c\u201d\u2019\xbb\xab)\]]{0,3} (?=(\S{1,40}))")
_UNMARKED = re.compile(r"(?<=\w) (?=(\w{2,40}) (\S{1,40}))")
_WIDE_END = re.compile(r"[\u3002\uff01\uff1f\u0964]+[\u300d\u300f\u201d\uff09]*")
_OPENING = "\"'([\u201e\u201c\u2018\xab\xbb\xbf\xa1"
_TITLES = "mr mrs ms dr prof st sr sra jr mme mlle hr fr nr no vs ca bzw vgl ggf inkl evtl sog str mio mrd mt"
_EXCLAIMED_NAMES = ("Yahoo", "Jeopardy", "Joomla", "Wham", "Yum")
_OFTEN = 0.2  # of the sources
_FEWEST_WORDS = 3  # in a sentence that ends without a mark
_INITIALS_OR_ORDINAL = re.compile(r"\w(\.\w)*|\d\d(\d|\.\d\d?)?|1000|[IVX]+")  # as in "J. R." and "am 3. Mai"
_WIDE_MARKS = "\u3002\uff01\uff1f"  # of the scripts that put no space after a sentence


@dataclass(frozen=True)
class SentenceRules:
    """Where sentences end. With no arguments, the rules know no language in particular. Each word is `sealed`."""

    are_single: bool = True  # whether the training sources were single sentences
    abbreviations: list[str] = field(default_factory=list)  # in lower case, without the full stop
    starters: list[str] = field(default_factory=list)  # words that are capitalised only to begin a sentence
    openers: list[str] = field(default_factory=list)  # starters so sure that they need no full stop before them
    # A rarer opener before a capital begins a title, as in "The New York Times", but for these usual second words.
    followers: dict[str, list[str]] = field(default_factory=dict)
    capitalises_nouns: bool = True  # as German does, where a capital letter does not show a name
    are_often_lower: bool = False  # whether so many sources are in lower case that the network has learnt it
    are_often_upper: bool = False

    @classmethod
    def learn(cls, sources: Sequence[str]) -> Self:
        sources = sources[:: 1 + len(sources) // 50_000]
        firsts = Counter(source.partition(" ")[0] for source in sources)
        words = Counter(word for source in sources for word in source.split())
        starters = [
            word for word, count in firsts.most_common(200) if word.istitle() and count > max(2, words[word] / 2)
        ]
        # An abbreviation is a short word that always has a full stop, and never ends a source.
        stopped = {
            word[:-1].lower() for word, count in words.items() if word[-1] == "." and count > 1 and len(word) < 6
        }
        complete = {word.lower() for word in words} | {source.rpartition(" ")[2][:-1].lower() for source in sources}
        abbreviations = sorted(sealed(word) for word in stopped - complete if word.isalpha())[:500]

        first_rules = cls(abbreviations=abbreviations, starters=sorted(map(sealed, starters)))
        with_several = sum(len(first_rules.split(source)) > 1 for source in sources)

        openers = []
        without_stop = sum(source[-1:].isalnum() for source in sources)
        if without_stop > len(sources) / 200:  # as with captions
            openers = [word for word in starters if len(word) > 1 and firsts[word] > max(50, 0.98 * words[word])]
        followers = {word: list[str]() for word in openers if firsts[word] < len(sources) / 10}
        for (first, *second), count in Counter(tuple(source.split(" ")[:2]) for source in sources).items():
            if first in followers and count > 1:
                followers[first] += filter(str.istitle, second)
        capitals = sum(count - firsts[word] for word, count in words.items() if word.istitle())
        return cls(
            are_single=with_several < 0.15 * len(sources),
            abbreviations=abbreviations,
            starters=first_rules.starters,
            openers=sorted(map(sealed, openers)),
            followers={sealed(word): sorted(map(sealed, seconds)) for word, seconds in followers.items()},
            capitalises_nouns=capitals > words.total() / 6,
            are_often_lower=sum(map(str.islower, sources)) > _OFTEN * len(sources),
            are_often_upper=sum(map(str.isupper, sources)) > _OFTEN * len(sources),
        )

    def joined_with(self, other: Self) -> Self:
        abbreviations = sorted({*self.abbreviations, *other.abbreviations})
        starters = sorted({*self.starters, *other.starters})
        return replace(self, abbreviations=abbreviations, starters=starters)

    def split(self, line: str) -> list[str]:
        ends = [found.end() for found in _WIDE_END.finditer(line)]
        is_lower = line.islower()
        ends += [found.end() for found in _END.finditer(line) if self._ends_sentence(found, is_lower)]
        ends += [found.end() for found in _UNMARKED.finditer(line) if self._opens_sentence(found)]
        bounds = [0, *sorted(ends), len(line)]
        sentences = [line[start:stop].strip() for start, stop in pairwise(bounds)]
        return [sentence for sentence in sentences if sentence]

    def _opens_sentence(self, found: re.Match[str]) -> bool:
        word, second = sealed(found[1]), found[2]
        begins_title = second.istitle() and word in self.followers and sealed(second) not in self.followers[word]
        if word not in self.openers or begins_title:
            return False
        before = found.string[max(0, found.start() - 200) : found.start()].split()[-_FEWEST_WORDS:]
        is_too_soon = len(before) < _FEWEST_WORDS or any(word[-1] in ".!?" for word in before)
        return not is_too_soon and (self.capitalises_nouns or not before[-1].istitle())

    def _ends_sentence(self, found: re.Match[str], is_lower: bool) -> bool:
        word = found[1].lstrip(_OPENING)
        mark = found[2]
        following = found[3].lstrip(_OPENING)
        if not following[:1].isalnum() or (following[0].islower() and not is_lower):
            return False
        if sealed(following) in self.starters:
            return True
        if mark != ".":
            return not (mark == "!" and word in _EXCLAIMED_NAMES)
        is_abbreviation = word.lower() in _TITLES.split() or sealed(word.lower()) in self.abbreviations
        return not (is_abbreviation or _INITIALS_OR_ORDINAL.fullmatch(word))


def joined(start: str, rest: str) -> str:
    """Put a space between two sentences, unless the first ends in a mark of a script that has no spaces."""
    if not start or not rest or start[-1] in _WIDE_MARKS:
        return start + rest
    return f"{start} {rest}"
