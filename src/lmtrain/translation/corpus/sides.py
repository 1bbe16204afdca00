"""Which two of a corpus's files, columns or keys are the source and the target."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lmtrain.errors import UserError

log = logging.getLogger(__name__)

REMEDY = "Name the sides in data.source_lang= and data.target_lang= (--source-lang and --target-lang to a command)"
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


def language_or_role(name: str) -> str | None:
    """Return the language or role of a name such as `de`, `pt-BR`, `source_text` or `English sentences`."""
    first, *rest = re.split(r"[-_ ]", name.strip().casefold())
    is_sentence = len(first) <= 3 and not re.fullmatch(r"[\w-]+", name.strip())  # as "He runs" is
    return None if is_sentence or _ABOUT_A_SIDE.intersection(rest) else _MEANINGS.get(first)


def index_of(name: str, names: Sequence[str]) -> int | None:
    return next((i for i, other in enumerate(names) if other.strip().casefold() == name.casefold()), None)


@dataclass
class Sides:
    """The choice of source and target, each a name or a number from 1.

    The first file's choice guides the later ones.
    """

    source: str | None = None
    target: str | None = None
    known_names: Sequence[str] = ()  # the names in the first file, and until then those that a model was trained on
    _is_first = True

    def choose(self, names: Sequence[str], where: object, ids: Sequence[int] = ()) -> tuple[int, int]:
        """Return the indices of the source and the target. Columns that look like `ids` are taken only if named."""
        source, target = self._find_indices(names, where, ids)
        chosen = names[source].strip(), names[target].strip()
        for index in {source, target}.intersection(ids):
            log.warning(f"Column {names[index].strip()} of {where} is read as sentences, and its first rows hold none.")
        languages = [(_language(new), _language(old)) for new, old in zip(chosen, self.known_names, strict=False)]
        if any(new and old and new != old for new, old in languages):
            problem = f"{where} is read as {' -> '.join(chosen)}"
            if not self._is_first:
                raise UserError(f"{problem}, and the rest as {' -> '.join(self.known_names)}. Keep to one pair.")
            log.warning(f"{problem}, and the model was trained on {' -> '.join(self.known_names)}.")
        if self._is_first and not (self.known_names and chosen[0].isdecimal()):  # numbers say less than names
            self.known_names = chosen
        self._is_first = False
        return source, target

    def _find_indices(self, names: Sequence[str], where: object, ids: Sequence[int]) -> tuple[int, int]:
        found = ", ".join(repr(name[:30]) for name in names[:12]) or "none"
        chosen_indices: dict[int, int] = {}  # of side 0, the source, and of side 1
        alike = [_alike(name, names) for name in self.known_names]
        known = {side: index for side, index in enumerate(alike) if index is not None}
        for side, name in enumerate((self.source, self.target)):
            if not name:
                continue
            given = _given(name, names)
            if name.isdecimal() and side in known and not self._is_first:
                # A number counted the first file's columns, and these may be in another order.
                chosen_indices[side] = known[side]
            elif given is not None:
                chosen_indices[side] = given
            else:
                raise UserError(f"{where} has no {name!r}; it has {found}. {REMEDY}, or number them from 1.")
        if len(set(chosen_indices.values())) < len(chosen_indices):
            raise UserError(f"The source and the target are the same side of {where}; it has {found}. {REMEDY}.")

        def free(candidates: Iterable[int]) -> list[int]:
            return [index for index in candidates if index not in chosen_indices.values()]

        likely = _likely(names, ids)
        by_role = {
            side: index
            for index in likely
            for side, role in enumerate(_ROLES)
            if language_or_role(names[index]) == role
        }
        for side, index in [*known.items(), *by_role.items()]:
            if free([index]):
                chosen_indices.setdefault(side, index)
        for candidates in (range(len(names)), likely, [index for index in range(len(names)) if index not in ids]):
            rest = free(candidates)
            if len(rest) == 2 - len(chosen_indices):
                chosen_indices |= zip(sorted({0, 1} - chosen_indices.keys()), rest, strict=True)
        if len(chosen_indices) < 2:
            raise UserError(f"Cannot tell the source and the target of {where}; it has {found}. {REMEDY}.")
        return chosen_indices[0], chosen_indices[1]


def _language(name: str) -> str | None:
    found = language_or_role(name)
    return None if found in _ROLES else found


def _given(name: str, names: Sequence[str]) -> int | None:
    if name.isdecimal() and index_of(name, names) is None:
        return int(name) - 1 if 1 <= int(name) <= len(names) else None
    return _alike(name, names) if name.casefold() in _MEANINGS else index_of(name, names)


def _alike(name: str, names: Sequence[str]) -> int | None:
    """Return the index of the name itself, or else of the only one that means the same."""
    same = [
        index
        for index, other in enumerate(names)
        if language_or_role(name) and language_or_role(other) == language_or_role(name)
    ]
    return same[0] if len(same) == 1 else index_of(name, names)


def _likely(names: Sequence[str], ids: Sequence[int]) -> list[int]:
    if all(map(str.isdecimal, names)):  # no header, as in Tatoeba's files, whose third column is a credit
        return [index for index in range(len(names))[:2] if index not in ids]
    languages = [index for index, name in enumerate(names) if _language(name)]
    # Beside two languages, a column called `source` says where the pair came from.
    return languages if len(languages) > 1 else [index for index, name in enumerate(names) if language_or_role(name)]
