"""Tags such as <b> and </b>, which belong around the translation of the words that they were around.

The network reads the sentence without them, and its attention tells which words those became. A place in a text is the
number of characters before it, without the spaces, so that spacing cannot move it.

Shapes: S source tokens, T target tokens.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from lmtrain.translation.pieces import LETTER, TAG

# These are tags also without a partner in the line. Any other that has none, such as <file>, stands for a word.
_LAYOUT = {"a", "b", "br", "div", "em", "hr", "i", "li", "p", "span", "strong", "td", "u"}
_BLOCKS = {"br", "div", "hr", "li", "p", "td"}  # which divide words, as a space does
_ENOUGH_ATTENTION = 0.3  # of a token on the tagged words, for it to count as their translation


class Tag(NamedTuple):
    text: str
    start: int  # the place of the words that it and its partner enclose
    stop: int
    opens: bool  # whether it stands at the start, and not at the stop


def size(text: str) -> int:
    return len(text) - text.count(" ")


def without_tags(line: str) -> tuple[str, list[Tag]]:
    found = list(re.finditer(TAG, line))
    partners = _partners([tag[0] for tag in found])
    plain = ""
    places = {}  # of the tags that are taken out, by their numbers
    read = 0
    for number, tag in enumerate(found):
        if number in partners or _name(tag[0]) in _LAYOUT or tag[0].startswith("</"):
            plain += line[read : tag.start()] + (" " if _name(tag[0]) in _BLOCKS else "")
            places[number] = size(plain)
            read = tag.end()
    plain = " ".join((plain + line[read:]).split())
    tags = []
    for number, place in places.items():
        text = found[number][0]
        opens = not text.startswith("</")
        other = places[partners[number]] if number in partners else (size(plain) if opens else 0)
        tags.append(Tag(text, min(place, other), max(place, other), opens))
    return plain, tags


def deal_out(tags: list[Tag], sizes: list[int]) -> list[list[Tag]]:
    """Give each of a line's parts its own tags, with places that count from its start."""
    dealt: list[list[Tag]] = [[] for _ in sizes]
    stops = np.cumsum(sizes)
    part = 0
    for tag in tags:
        place, side = (tag.start, "right") if tag.opens else (tag.stop, "left")
        part = max(part, min(int(stops.searchsorted(place, side)), len(sizes) - 1))  # type: ignore[call-overload]
        first = stops[part] - sizes[part]
        dealt[part].append(tag._replace(start=int(tag.start - first), stop=int(tag.stop - first)))
    return dealt


def with_tags(
    translation: str, tags: list[Tag], stops_S: np.ndarray, stops_T: np.ndarray, weights_TS: np.ndarray
) -> str:
    """Put the tags into the translation, given the place at which each token stops, and the attention."""
    letters = [index for index, letter in enumerate(translation) if letter != " "]
    within_words = {size(translation[: gap.start()]) for gap in re.finditer(f"(?<={LETTER})(?={LETTER})", translation)}
    edges = np.array([0, *stops_T[:-1], len(letters)]).clip(max=len(letters))  # the places between tokens
    is_allowed = np.array([edge not in within_words for edge in edges])
    middles_S = stops_S - np.diff(stops_S, prepend=0) / 2
    weights_TS = weights_TS / weights_TS.sum(1, keepdims=True).clip(1e-9)

    places = []
    for tag in tags:
        is_inside_S = (tag.start <= middles_S) & (middles_S <= tag.stop)
        if not is_inside_S.any():  # the tags enclose a part of a token
            is_inside_S[np.abs(middles_S - tag.start).argmin()] = True
        gains = np.cumsum([0, *(weights_TS[:, is_inside_S].sum(1) - _ENOUGH_ATTENTION)])
        is_span = np.triu(np.outer(is_allowed, is_allowed), 1)
        spans = np.where(is_span, gains[None] - gains[:, None], -np.inf)  # by their first and their last edge
        start, stop = divmod(int(spans.argmax()), len(spans))
        if tag.start >= stops_S[-1] or tag.stop <= 0:  # it encloses nothing of this part
            start = stop = 0 if tag.stop <= 0 else -1
        elif is_inside_S.all():
            start, stop = 0, -1
        places.append(int(edges[start if tag.opens else stop]))

    order = sorted(range(len(tags)), key=lambda number: (places[number], tags[number].opens))
    if not _keeps_partners([tag.text for tag in tags], order):
        order = list(range(len(tags)))
    inserted: dict[int, str] = defaultdict(str)
    earliest = 0
    for number, place in zip(order, sorted(places), strict=True):
        if tags[number].opens:  # so after the space
            index = letters[place] if place < len(letters) else len(translation)
        else:
            index = letters[place - 1] + 1 if place else 0
        earliest = max(earliest, index)
        inserted[earliest] += tags[number].text
    return "".join(inserted[index] + letter for index, letter in enumerate([*translation, ""]))


def _name(tag: str) -> str:
    return re.split(r"[ />]", tag.lstrip("</"))[0].lower()


def _partners(tags: list[str]) -> dict[int, int]:
    """Match the tags that open and close in proper nesting, by their numbers and in both directions."""
    partners: dict[int, int] = {}
    still_open: list[int] = []
    for number, tag in enumerate(tags):
        if not tag.startswith("</"):
            if not tag.endswith("/>"):
                still_open.append(number)
            continue
        alike = [depth for depth, other in enumerate(still_open) if _name(tags[other]) == _name(tag)]
        if alike:
            opening = still_open[alike[-1]]
            partners |= {opening: number, number: opening}
            del still_open[alike[-1] :]
    return partners


def _keeps_partners(tags: list[str], order: list[int]) -> bool:
    """Whether the tags are as well nested in that order. Only whole pairs may change places."""
    before, after = _partners(tags), _partners([tags[number] for number in order])
    singles_stay = all(number in before or number == place for place, number in enumerate(order))
    return singles_stay and before == {order[one]: order[other] for one, other in after.items()}
