"""From files or a dataset to rows of two sentences: aligned files, tables, translation memories and WMT's SGML.

In a table it finds the header, and tells the columns of sentences from those of ids and scores.
"""

import html
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError, brief
from lmtrain.files.paths import suffix_of, unpacked_name
from lmtrain.files.records import RECORD_SUFFIXES, Records
from lmtrain.files.tables import (
    CLEAR_HEADER,
    LOOK_AHEAD,
    NO_HEADER,
    WEAK_HEADER,
    Grid,
    Roles,
    Row,
    aligned_lines,
    is_blank,
    read_table,
)
from lmtrain.files.text import check_characters
from lmtrain.translation.corpus.memories import MEMORY_SUFFIXES, memory_records
from lmtrain.translation.corpus.sides import REMEDY, Sides, index_of, language_or_role

log = logging.getLogger(__name__)


TABLES = (".tsv", ".csv", ".tab", *MEMORY_SUFFIXES, *RECORD_SUFFIXES)
_ID = re.compile(r"(?=[!-~]*\d)[!-~]+|[\d\s.,:/'-]+")  # or a score, or a date
_KEY = re.compile(r"\w+://\S+|[!-~]*[-_/:.#@][!-~]*[A-Za-z]")  # as `doc-a` is
# It ends as one, or has four words, or six characters of a script without spaces. Tatoeba's credit is none.
_SENTENCE = re.compile(r"(?!CC-BY)(.*[.!?…。！？।؟]\W*$|(\S+\s+){3}\S|.*[\u0e00-\u0eff\u3040-\u9fff]{6})")  # noqa: RUF001

Reading = tuple[str, Iterator[tuple[str, str]]]  # the direction in words, and the rows
_LONGEST_ANY_TITLE = 4  # rows of several cells, above a header that names two languages

SGML_SUFFIXES = (".sgm", ".sgml", ".xml")
# The starts of the words that headers have, as in `Original Text` or `Texte traduit`.
_HEADING = re.compile(
    r"(?i)\b(?:(?:origin|translat|tradu|übersetz|vertal|tłumacz|text|tekst|testo|senten|satz|sätze|phrase|frase|segment"
    r"|source|target|quell|ausgangs|ziel|cible|referen|language|sprache|langue|idioma|column|unnamed|перевод|оригинал"
    r"|текст)\w{0,9}|\w{1,12}text|原文|[译訳譯]文|翻[译訳譯]|원문|번역문?)\b"
)
_LONGEST_HEADING = 4  # words


@dataclass
class _TwoSides(Roles):
    sides: Sides
    is_joined_lines = True

    def are_named(self, names: Row) -> bool:
        return _names_sides(names, self.sides)

    def header_score(self, rows: list[Row], number: int) -> int:
        row = _bare_names(rows[number], self.sides)
        below = [other for other in rows[number + 1 : LOOK_AHEAD] if len(other) == len(row)]
        if len(row) < 2 or not _is_header(row, below, self.sides):
            return NO_HEADER
        if number <= _LONGEST_ANY_TITLE and _names_two_sides(row):
            return CLEAR_HEADER
        # Below other rows it must name every column, or a broken pair above it would pass for a title.
        return WEAK_HEADER if number == 0 or all(map(str.strip, row[1:])) else NO_HEADER

    def cells(self, row: Any, where: str) -> Row:
        if not isinstance(row, list) or any(isinstance(cell, dict | list) for cell in row):
            raise UserError(f"{where} holds {brief(row)}, which is not a list of texts. Fix or delete it.")
        return [check_characters(cell, where) for cell in super().cells(row, where)]


def read_aligned(files: Mapping[str, Path], where: str, sides: Sides, encoding: str | None) -> Reading:
    is_sgml = {side: suffix_of(file) in SGML_SUFFIXES and side != suffix_of(file)[1:] for side, file in files.items()}
    names = sorted(files, key=lambda side: (not (is_sgml[side] and re.search(r"[-_.]src\.", files[side].name)), side))
    chosen = [names[index] for index in sides.choose(names, where)]
    source, target = (files[name] for name in chosen)
    texts = [
        _sgml_segments(files[side], encoding) if is_sgml[side] else aligned_lines(files[side], encoding)
        for side in chosen
    ]
    if isinstance(texts[0], dict) and isinstance(texts[1], dict) and texts[0].keys() == texts[1].keys():
        texts[1] = {place: texts[1][place] for place in texts[0]}  # the documents may be in another order
    sources, targets = (list(text.values() if isinstance(text, dict) else text) for text in texts)
    if sources and targets and all("\t" in line.strip() for line in sources[:LOOK_AHEAD] + targets[:LOOK_AHEAD]):
        raise UserError(f"{source} and {target} have tabs, like two tables of pairs. Name one of them in data.path.")
    if len(sources) != len(targets):
        raise UserError(
            f"{source} has {len(sources):,} lines and {target} has {len(targets):,}, so they are not aligned. "
            "Fix them, so that each line translates the same line of the other."
        )
    return " -> ".join(chosen), zip(sources, targets, strict=True)


def read_pair_table(path: Path, sides: Sides, encoding: str | None) -> Reading:
    units = memory_records(path, encoding)
    if units is not None:
        return from_records(units, sides)
    table = read_table(path, encoding, _TwoSides(sides))
    return _from_grid(table, path, sides) if isinstance(table, Grid) else from_records(table, sides)


def languages_in_name(path: Path) -> tuple[str, ...]:
    """Return the two languages of a name such as `corpus.en-de` or `news.en-de.tsv`, or none."""
    found = re.search(r"\.([a-z]{2,3})-([a-z]{2,3})(\.(?:tsv|csv|tab|txt))?$", unpacked_name(path.name).lower())
    return found.groups()[:2] if found and found[1] != found[2] else ()


def _from_grid(grid: Grid, path: Path, sides: Sides) -> Reading:
    if not grid.head:
        return "", iter(())
    has_header = grid.header is not None
    top = grid.header or 0  # without a header there is no telling a title from a broken pair
    start = grid.head[top:LOOK_AHEAD]
    width = len(start[0])
    if all(re.fullmatch('".*"', cell.strip()) for row in start for cell in row):
        log.warning(f"The quotes around every cell of {path} are read as text. If they are not, save it as a .csv.")
    if width < 2:
        raise UserError(
            f"{grid.where(top)} has 1 column, and a pair needs 2. {grid.advice} Delete any title above the rows, or "
            "add a header. If this is one side, name the files as in corpus.de and corpus.en, and give their stem."
        )
    sample = [row for row in start if len(row) == width]
    if has_header:
        names = _bare_names(start[0], sides)
        if _counts_columns(names):  # which a user numbers from 1, as without a header
            names = [str(number) for number in range(1, width + 1)]
        source, target = sides.choose(names, path, _id_columns(sample[1:]))
        rows = grid.rows(top + 1, width)
    else:
        ids = _id_columns(sample)
        names = _names_without_header(path, width, ids, sides)
        source, target = sides.choose(names, f"{path} (no header)", ids)
        if not (sides.source and sides.target):
            _check_lone_words(sample, source, target, path)
        rows = itertools.dropwhile(lambda one: is_blank(one[1]), grid.rows(0, width))
    pairs = (("", "") if is_blank(row) else (row[source], row[target]) for _, row in rows)
    direction = f"{names[source].strip()} -> {names[target].strip()}"
    return f"column {direction}" if names[source].isdecimal() else direction, pairs


def _bare_names(row: Row, sides: Sides) -> list[str]:
    """Take the quotes off a row of names, which may have them where the rows below do not. `"Yes"` keeps its own."""
    bare = [re.sub('^"([^"]*)"$', r"\1", cell.strip()) for cell in row]
    is_quoted = all(name != cell.strip() for name, cell in zip(bare, row, strict=True) if name)
    return bare if is_quoted and (_names_sides(bare, sides) or re.fullmatch("[a-z0-9_]+", "".join(bare))) else row


def _id_columns(rows: list[Row]) -> list[int]:
    """Return the columns of ids and scores, empty ones, and those that repeat a language's code or a few labels."""
    columns = _columns(rows)
    has_two_texts = sum(_mostly(_SENTENCE.match, cells) for cells in columns) > 1

    def is_ids(cells: list[str]) -> bool:
        if len(columns) > 2 and len(cells) > 1:
            is_few = len(set(cells)) <= min(len(cells) / 2, max(3, len(cells) / 5))
            if _mostly(_KEY.fullmatch, cells) or (has_two_texts and is_few and not _mostly(_SENTENCE.match, cells)):
                return True
        commonest, repeats = Counter(cells).most_common(1)[0] if cells else ("", 0)
        is_code = repeats > max(2, 0.9 * len(cells)) and " " not in commonest
        return is_code or sum(bool(_ID.fullmatch(cell[:100])) for cell in cells) >= 0.7 * len(cells)

    return [index for index, cells in enumerate(columns) if is_ids(cells)]


def _columns(rows: list[Row]) -> list[Row]:
    return [list(filter(None, map(str.strip, column))) for column in zip(*rows, strict=True)]


def _mostly(test: Callable[[str], object], cells: list[str]) -> bool:
    return sum(bool(test(cell[:100])) for cell in cells) >= 0.7 * len(cells) > 0


def _check_lone_words(rows: list[Row], source: int, target: int, path: Path) -> None:
    """Refuse to pair lone words with sentences beside further sentences: they may be ids, or a dictionary's words."""
    columns = _columns(rows)
    texts = {index for index, cells in enumerate(columns) if _mostly(_SENTENCE.match, cells)}
    for words, other in ((source, target), (target, source)):
        if len(texts) > 1 and other in texts and _mostly(re.compile("[A-Za-z]+").fullmatch, columns[words]):
            raise UserError(
                f"Column {words + 1} of {path} holds lone words beside sentences, so it may be ids or a side. "
                f"{REMEDY}, by numbers from 1."
            )


def _names_without_header(path: Path, width: int, ids: list[int], sides: Sides) -> list[str]:
    """Number the columns, but name the first two of text for the languages in the file's name."""
    names, languages = [str(number) for number in range(1, width + 1)], languages_in_name(path)
    texts = [index for index in range(width) if index not in ids or width == 2]
    if all(language_or_role(one) or one in (sides.source, sides.target) for one in languages):
        for index, language in zip(texts, languages, strict=False):
            names[index] = language
    return names


def _names_sides(names: list[str], sides: Sides) -> bool:
    given = [side for side in (sides.source, sides.target) if side and not side.isdecimal()]
    return "translation" in names or _names_two_sides(names) or any(index_of(side, names) is not None for side in given)


def _names_two_sides(row: Row) -> bool:
    return len(set(map(language_or_role, row)) - {None}) >= 2


def _is_header(row: Row, below: list[Row], sides: Sides) -> bool:
    below = [other for other in below if any(other)]
    if len(below) > 1 and any(
        language_or_role(cell) and {cell} == {other[index] for other in below} for index, cell in enumerate(row)
    ):
        return False  # each row names its languages
    named = [side for side in (sides.source, sides.target, *sides.known_names) if side and not side.isdecimal()]
    if any(index_of(side, row) is not None for side in named) or _names_two_sides(row):
        return True
    if _counts_columns(row):
        return not all(cell.strip().isdecimal() for other in below for cell in other[-2:])
    if _are_headings(row, below):
        return True
    # Bare names, above a column of sentences with not one lone word.
    in_sentences = [all(" " in other[index].strip() for other in below) for index in range(len(row))]
    return len(below) > 1 and any(in_sentences) and all(re.fullmatch(r"\s*([A-Za-z][\w-]*)?\s*", cell) for cell in row)


def _counts_columns(row: Row) -> bool:
    """Whether the row is `0,1` or `1,2`, as pandas names columns that have no names. Its index has none either."""
    names = [cell.strip() for cell in (row if row[0] else row[1:])]
    return len(names) > 1 and any(names == [str(first + step) for step in range(len(names))] for first in (0, 1))


def _are_headings(row: Row, below: list[Row]) -> bool:
    """Whether two cells speak of texts or languages in a few words. `Select text` does too, so the rest must differ."""
    if any(len(cell.split()) > _LONGEST_HEADING or re.search(r"[.!?…。]\W*$", cell) for cell in row):
        return False
    cells = [re.findall(r"[^\W\d_]+", cell) for cell in row]
    found = [[bool(_HEADING.fullmatch(word) or language_or_role(word)) for word in words] for words in cells]
    if sum(all(words) for words in found if words) > 1:
        return True
    is_above_sentences = len(below) > 1 and sum(_mostly(_SENTENCE.match, column) for column in _columns(below)) > 1
    long_words = [[word for word in words if len(word) > 3] for words in cells]  # `de` and `it` are words as well
    named = sum(any(_HEADING.fullmatch(word) or language_or_role(word) for word in words) for words in long_words)
    return is_above_sentences and named > 1


def from_records(records: Records, sides: Sides) -> Reading:
    records = ((where, _languages(where, record)) for where, record in records)
    start = list(itertools.islice(records, LOOK_AHEAD))
    if not start:
        return "", iter(())
    names = list(start[0][1])
    ids = _id_columns([[brief(record.get(name)) for name in names] for _, record in start])
    source, target = (names[index] for index in sides.choose(names, start[0][0], ids))
    rows = itertools.chain(start, records)
    return f"{source} -> {target}", ((_text(*row, source), _text(*row, target)) for row in rows)


def _languages(where: str, record: Any) -> Mapping[str, Any]:
    """Return the part of a record that holds the sentences, which may be nested under any name."""
    if not isinstance(record, Mapping):
        raise UserError(f"{where} is not an object with a source and a target. Fix or delete it.")
    if isinstance(record.get("translation"), dict):
        return record["translation"]
    nested = [value for value in record.values() if isinstance(value, dict) and _names_two_sides(list(value))]
    has_texts = sum(isinstance(value, str) and " " in value for value in record.values()) > 1
    if len(nested) == 1 and not has_texts and not _names_two_sides(list(record)):
        return nested[0]
    return {name: value for name, value in record.items() if name}  # the key of a table's row has no name


def _text(where: str, record: Mapping[str, Any], key: str) -> str:
    if key not in record:
        raise UserError(f"{where} has no {key!r}; it has {', '.join(map(repr, record)) or 'none'}. Fix or delete it.")
    if record[key] is None:
        return ""
    if type(record[key]) not in (str, int):
        raise UserError(f"{where} holds {brief(record[key])} as {key!r}, which is not text. Fix or delete it.")
    return check_characters(str(record[key]), where)


def _sgml_segments(path: Path, encoding: str | None) -> dict[tuple[str, str, int], str]:
    """Return the sentences by their document and number. Of several reference translations, the first is taken.

    These files are not well-formed XML: they leave `&` and `<` bare.
    """
    parts = re.split(r"(?i)<(/?(?:doc|seg))\b([^<>]*)>", "\n".join(aligned_lines(path, encoding)))
    segments = {}
    seen: Counter[tuple[str, str]] = Counter()  # of each document's ids, which may repeat
    first_systems: dict[str, str] = {}  # whose translation of each document came first
    document = system = ""
    for tag, attributes, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        if tag.lower() == "doc":
            document, system = _attribute("docid", attributes), _attribute("sysid", attributes)
        elif tag.lower() == "seg" and first_systems.setdefault(document, system) == system:
            place = (document, _attribute("id", attributes))
            seen[place] += 1
            segments[*place, seen[place]] = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), text)
    if not segments:
        raise UserError(f"{path} has no <seg> of a sentence. Give SGML as WMT writes it, or a sentence on each line.")
    return segments


def _attribute(name: str, attributes: str) -> str:
    found = re.search(rf"""(?i)\b{name} ?= ?("[^"]*"|'[^']*'|\S+)""", attributes[:1000])
    return found[1].strip("\"'") if found else ""
