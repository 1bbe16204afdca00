"""Decimal marks. German's 1.500 is English's 1,500, so a copied number has to change its marks to keep its value."""

import re
from collections.abc import Sequence

from lmtrain.translation.corpus.sides import language_or_role

_WITH_POINT = {"english", "chinese", "japanese", "korean", "thai", "hindi", "bengali", "hebrew"}
_UNSURE = {None, "source", "target", "arabic", "persian"}  # Every other language that `sides` knows has a comma.
# Words that are common in a language with that mark, and in none with the other.
_COMMON_WORDS = {
    ".": {"the", "and", "with", "you", "this", "that"},
    ",": {"der", "und", "ein", "eine", "ist", "le", "les", "et", "un", "une", "el", "una", "il", "um", "het", "een"},
}
# A number that is rightly written with that decimal mark, and has a mark.
_NUMBERS = {
    ".": re.compile(r"(?<![\d.,])(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d+\.\d+)(?![.,]?\d)"),
    ",": re.compile(r"(?<![\d.,])(?:[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?|\d+,\d+)(?![.,]?\d)"),
}
_IP_ADDRESS = re.compile(r"[12]\d\d(\.[12]\d\d){3}")
# What stands before the number of a version or a section: such a word, or a name within the sentence.
_NAMES_A_NUMBER = re.compile(r"(?:(?i:\b(?:version|release|section|chapter|figure|table))|\w [A-Z]\w*|§) ?$")
_ENOUGH_NUMBERS = 20


def decimal_mark_in(sentences: Sequence[str]) -> str:
    """Return the mark that a side's numbers show, or else its commonest words. It is empty if neither does."""
    text = " ".join(sentences[:: 1 + len(sentences) // 50_000])
    found = {mark: set(pattern.findall(text)) for mark, pattern in _NUMBERS.items()}
    both = found["."] & found[","]  # as 1.500 is
    numbers = {mark: len(own - both) for mark, own in found.items()}
    mark = max(numbers, key=lambda mark: numbers[mark])
    if numbers[mark] >= max(_ENOUGH_NUMBERS, 0.8 * sum(numbers.values())):
        return mark
    words = text.lower().split()
    common = [mark for mark, own in _COMMON_WORDS.items() if sum(word in own for word in words) > len(words) / 50]
    return common[0] if len(common) == 1 else ""


def decimal_mark_of(side: str) -> str:
    """Return the mark of the language that a side is named for. It is empty if the name does not tell."""
    language = language_or_role(side)
    if language in _UNSURE:
        return ""
    return "." if language in _WITH_POINT else ","


def with_target_marks(number: str, before: str, source_mark: str, target_mark: str) -> str:
    """Write a number of the source as the target's language does. `before` is the text that leads up to it."""
    if {source_mark, target_mark} != {".", ","} or _IP_ADDRESS.fullmatch(number):
        return number
    if source_mark == "." and re.fullmatch(r"\d+\.\d\d?", number) and _NAMES_A_NUMBER.search(before[-40:]):
        return number
    return _NUMBERS[source_mark].sub(lambda found: found[0].translate(str.maketrans(".,", ",.")), number)
