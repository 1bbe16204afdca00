"""Which two of a corpus's files, columns or keys are the source and the target."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lmtrain.core.errors import UserError

_SOURCES, _TARGETS = ("source", "src", "input"), ("target", "tgt", "trg", "output")
# They only tell a header from a first pair, and a language from an id or a score. Any other name works when given.
_LANGUAGES = """
    ar ara arabic  bn ben bengali  cs ces czech  da dan danish  de deu german  el ell greek  en eng english
    es spa spanish  fa pes persian  fi fin finnish  fr fra french  he heb hebrew  hi hin hindi  hu hun hungarian
    it ita italian  ja jpn japanese  ko kor korean  nl nld dutch  pl pol polish  pt por portuguese  ro ron romanian
    ru rus russian  sv swe swedish  th tha thai  tr tur turkish  uk ukr ukrainian  vi vie vietnamese  zh cmn chinese
"""
_LABELS = {*_SOURCES, *_TARGETS, *_LANGUAGES.split()}


def is_label(name: str) -> bool:
    """Whether the name stands for a side, as `de`, `pt-BR` and `source_text` do."""
    return _first_word(name) in _LABELS and bool(re.fullmatch(r"[\w-]+", name.strip()))


def _first_word(name: str) -> str:
    return re.split("[-_]", name.strip().casefold())[0]


def place_of(name: str, names: Sequence[str]) -> int | None:
    return next((i for i, other in enumerate(names) if other.strip().casefold() == name.casefold()), None)


@dataclass
class Sides:
    """A side is a name, or a number from 1. The first choice made guides the later ones, so all files agree."""

    source: str | None = None
    target: str | None = None
    settled: Sequence[str] = ()  # the names in the first file, and until then those that a model was trained on
    _is_first = True

    def choose(self, names: Sequence[str], where: object, numeric: Sequence[int] = ()) -> tuple[int, int]:
        """The places of both sides. Columns that are `numeric` are not taken unasked."""
        found = ", ".join(repr(name[:30]) for name in names[:12]) or "none"
        remedy = "Name the sides in data.source_lang= and data.target_lang= (--source-lang and --target-lang to a verb)"
        places = {side: _find(name, names) for side, name in enumerate((self.source, self.target)) if name}
        for side, place in places.items():
            if place is None:
                name = (self.source, self.target)[side]
                raise UserError(f"{where} has no {name!r}; it has {found}. {remedy}, or number them from 1.")
        if len({*places.values()}) < len(places):
            raise UserError(f"The source and the target are the same side of {where}, which has {found}. {remedy}.")

        def free(candidates: Iterable[int | None]) -> list[int]:
            return [place for place in candidates if place is not None and place not in places.values()]

        for side, roles in enumerate((_SOURCES, _TARGETS)):
            by_role = (place for place, name in enumerate(names) if _first_word(name) in roles)
            known = free([place_of(self.settled[side], names)] if self.settled else []) or free(by_role)
            if len(known) == 1:
                places.setdefault(side, known[0])
        for candidates in (range(len(names)), _likely(names, numeric)):
            if len(rest := free(candidates)) == 2 - len(places):
                places |= zip(sorted({0, 1} - places.keys()), rest, strict=True)
        source, target = places.get(0), places.get(1)
        if source is None or target is None:
            raise UserError(f"Cannot tell the source and the target of {where}, which has {found}. {remedy}.")
        if self._is_first and not (self.settled and names[source].isdecimal()):  # numbers say less than names
            self.settled = names[source].strip(), names[target].strip()
        self._is_first = False
        return source, target


def _find(side: str, names: Sequence[str]) -> int | None:
    if (place := place_of(side, names)) is None and side.isdecimal() and 1 <= int(side) <= len(names):
        return int(side) - 1
    return place


def _likely(names: Sequence[str], numeric: Sequence[int]) -> list[int]:
    if all(map(str.isdecimal, names)):  # no header, as in Tatoeba's files, whose third column is a credit
        return [place for place in range(len(names))[:2] if place not in numeric]
    return [place for place, name in enumerate(names) if is_label(name)]
