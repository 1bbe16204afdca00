"""Which two of a corpus's files, columns or keys are the source and the target."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lmtrain.core.errors import UserError

log = logging.getLogger(__name__)

REMEDY = "Name the sides in data.source_lang= and data.target_lang= (--source-lang and --target-lang to a verb)"
_ROLES = ("source", "target")
# These tell a header from a first pair, and a side from an id or a score. Any other name works when it is given.
_SYNONYMS = """
    source src input, target tgt trg output, arabic ar ara, bengali bn ben, czech cs ces, danish da dan, german de deu,
    greek el ell, english en eng, spanish es spa, persian fa pes, finnish fi fin, french fr fra, hebrew he heb,
    hindi hi hin, hungarian hu hun, italian it ita, japanese ja jpn, korean ko kor, dutch nl nld, polish pl pol,
    portuguese pt por, romanian ro ron, russian ru rus, swedish sv swe, thai th tha, turkish tr tur, ukrainian uk ukr,
    vietnamese vi vie, chinese zh cmn
"""
_MEANINGS = {name: group.split()[0] for group in _SYNONYMS.split(",") for name in group.split()}
_ABOUT_A_SIDE = {"id", "lang", "language", "len", "length", "score", "url"}


def meaning(name: str) -> str | None:
    """The language or role that a name such as `de`, `pt-BR`, `source_text` or `English sentences` stands for."""
    first, *rest = re.split(r"[-_ ]", name.strip().casefold())
    is_sentence = len(first) <= 3 and not re.fullmatch(r"[\w-]+", name.strip())  # as "He runs" is
    return None if is_sentence or _ABOUT_A_SIDE.intersection(rest) else _MEANINGS.get(first)


def place_of(name: str, names: Sequence[str]) -> int | None:
    return next((i for i, other in enumerate(names) if other.strip().casefold() == name.casefold()), None)


@dataclass
class Sides:
    """A side is a name, or a number from 1. The first choice made guides the later ones, so all files agree."""

    source: str | None = None
    target: str | None = None
    settled: Sequence[str] = ()  # the names in the first file, and until then those that a model was trained on
    _is_first = True

    def choose(self, names: Sequence[str], where: object, ids: Sequence[int] = ()) -> tuple[int, int]:
        """The places of both sides. Columns that look like `ids` are not taken unasked."""
        source, target = self._places(names, where, ids)
        chosen = names[source].strip(), names[target].strip()
        languages = [(_language(new), _language(old)) for new, old in zip(chosen, self.settled, strict=False)]
        if any(new and old and new != old for new, old in languages):
            problem = f"{where} is read as {' -> '.join(chosen)}"
            if not self._is_first:
                raise UserError(f"{problem}, and the rest as {' -> '.join(self.settled)}. Keep to one pair.")
            log.warning(f"{problem}, and the model was trained on {' -> '.join(self.settled)}.")
        if self._is_first and not (self.settled and chosen[0].isdecimal()):  # numbers say less than names
            self.settled = chosen
        self._is_first = False
        return source, target

    def _places(self, names: Sequence[str], where: object, ids: Sequence[int]) -> tuple[int, int]:
        found = ", ".join(repr(name[:30]) for name in names[:12]) or "none"
        places: dict[int, int] = {}  # of side 0, the source, and of side 1
        known = {side: place for side, name in enumerate(self.settled) if (place := _alike(name, names)) is not None}
        for side, name in enumerate((self.source, self.target)):
            if name and name.isdecimal() and side in known and not self._is_first:
                # A number counted the first file's columns, and these may be in another order.
                places[side] = known[side]
            elif name and (place := _given(name, names)) is not None:
                places[side] = place
            elif name:
                raise UserError(f"{where} has no {name!r}; it has {found}. {REMEDY}, or number them from 1.")
        if len({*places.values()}) < len(places):
            raise UserError(f"The source and the target are the same side of {where}; it has {found}. {REMEDY}.")

        def free(candidates: Iterable[int]) -> list[int]:
            return [place for place in candidates if place not in places.values()]

        likely = _likely(names, ids)
        by_role = {side: place for place in likely for side, role in enumerate(_ROLES) if meaning(names[place]) == role}
        for side, place in [*known.items(), *by_role.items()]:
            if free([place]):
                places.setdefault(side, place)
        for candidates in (range(len(names)), likely):
            if len(rest := free(candidates)) == 2 - len(places):
                places |= zip(sorted({0, 1} - places.keys()), rest, strict=True)
        if len(places) < 2:
            raise UserError(f"Cannot tell the source and the target of {where}; it has {found}. {REMEDY}.")
        return places[0], places[1]


def _language(name: str) -> str | None:
    return None if (found := meaning(name)) in _ROLES else found


def _given(name: str, names: Sequence[str]) -> int | None:
    if name.isdecimal() and place_of(name, names) is None:
        return int(name) - 1 if 1 <= int(name) <= len(names) else None
    return _alike(name, names) if name.casefold() in _MEANINGS else place_of(name, names)


def _alike(name: str, names: Sequence[str]) -> int | None:
    """The place of the name itself, or else of the only one that means the same."""
    same = [place for place, other in enumerate(names) if meaning(name) and meaning(other) == meaning(name)]
    return same[0] if len(same) == 1 else place_of(name, names)


def _likely(names: Sequence[str], ids: Sequence[int]) -> list[int]:
    if all(map(str.isdecimal, names)):  # no header, as in Tatoeba's files, whose third column is a credit
        return [place for place in range(len(names))[:2] if place not in ids]
    languages = [place for place, name in enumerate(names) if _language(name)]
    # Beside two languages, a column called `source` says where the pair came from.
    return languages if len(languages) > 1 else [place for place, name in enumerate(names) if meaning(name)]
