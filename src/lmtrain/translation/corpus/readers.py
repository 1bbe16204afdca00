"""From files or a dataset to rows of two sentences. Where line feeds end lines nothing else does, or pairs shift."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError, brief
from lmtrain.files import delimited
from lmtrain.files.delimited import LOOK_AHEAD, TITLE_ROWS
from lmtrain.files.paths import suffix_of, unpacked_name
from lmtrain.files.records import RECORD_FORMATS, Records, as_cells, read_records
from lmtrain.files.text import check_characters, read_lines
from lmtrain.translation.corpus.markup import SGML_SUFFIXES, sgml_segments, tmx_records
from lmtrain.translation.corpus.sides import REMEDY, Sides, index_of, language_or_role

log = logging.getLogger(__name__)

TABLES = (".tsv", ".csv", ".tab", ".tmx", *RECORD_FORMATS)
_ID = re.compile(r"(?=[!-~]*\d)[!-~]+|[\d\s.,:/'-]+")  # or a score, or a date
_KEY = re.compile(r"\w+://\S+|[!-~]*[-_/:.#@][!-~]*[A-Za-z]")  # as `doc-a` is
# It ends as one, or has four words, or six characters of a script without spaces. Tatoeba's credit is none.
_SENTENCE = re.compile(r"(?!CC-BY)(.*[.!?…。！？।؟]\W*$|(\S+\s+){3}\S|.*[\u0e00-\u0eff\u3040-\u9fff]{6})")  # noqa: RUF001

Reading = tuple[str, Iterator[tuple[str, str]]]  # the direction in words, and the rows
Rows = Iterator[tuple[str, list[str]]]  # each after the words that locate it


def read_aligned(files: Mapping[str, Path], where: str, sides: Sides, encoding: str) -> Reading:
    is_sgml = {side: suffix_of(file) in SGML_SUFFIXES and side != suffix_of(file)[1:] for side, file in files.items()}
    names = sorted(files, key=lambda side: (not (is_sgml[side] and re.search(r"[-_.]src\.", files[side].name)), side))
    chosen = [names[index] for index in sides.choose(names, where)]
    source, target = (files[name] for name in chosen)
    texts = [
        sgml_segments(files[side], encoding) if is_sgml[side] else _lines(files[side], encoding) for side in chosen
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


def read_table(path: Path, sides: Sides, encoding: str) -> Reading:
    if suffix_of(path) == ".tmx":
        return from_records(tmx_records(path), sides)
    if suffix_of(path) in RECORD_FORMATS:
        records = read_records(path, encoding, lambda names: _names_sides(names, sides))
        start = list(itertools.islice(records, 1))
        if not any(isinstance(row, list) for _, row in start):
            return from_records(itertools.chain(start, records), sides)
        return _from_rows(itertools.starmap(_cells, itertools.chain(start, records)), path, sides, "Fix or delete it.")
    head = [] if path.is_fifo() else [*itertools.islice(_csv_lines(path, encoding), LOOK_AHEAD)]  # a pipe reads once
    is_misnamed = any("\t" not in line and _names_two_sides(re.split("[,;|]", line)) for line in head[:1])
    if suffix_of(path) == ".csv" or is_misnamed:
        delimiter = delimited.guess_delimiter(head, "\t;,|")
        numbered_rows = delimited.read_rows(_csv_lines(path, encoding), path, delimiter)
        remedy = 'Put a text that holds the delimiter in "quotes".'
    else:
        remedy = "Give each line a source, a tab and a target, with no tab inside either."
        if head and delimited.has_csv_quoting(_csv_lines(path, encoding)):
            numbered_rows = delimited.read_rows(_csv_lines(path, encoding), path, "\t", skip_spaces=False)
        else:
            numbered_rows = enumerate((line.split("\t") for line in _lines(path, encoding)), 1)
    return _from_rows(((f"Line {line:,} of {path}", row) for line, row in numbered_rows), path, sides, remedy)


def languages_in_name(path: Path) -> tuple[str, ...]:
    """Return the two languages of a name such as `corpus.en-de` or `news.en-de.tsv`, or none."""
    found = re.search(r"\.([a-z]{2,3})-([a-z]{2,3})(\.(?:tsv|csv|tab|txt))?$", unpacked_name(path.name).lower())
    return found.groups()[:2] if found and found[1] != found[2] else ()


def _lines(path: Path, encoding: str) -> Iterator[str]:
    lines = read_lines(path, encoding)
    start = list(itertools.islice(lines, 2))
    if len(start) == 1 and start[0].strip().count("\r") > 1:  # as an old Mac, and Excel on any, saves it
        return iter(start[0].removesuffix("\r").split("\r"))
    return itertools.chain(start, lines)


def _csv_lines(path: Path, encoding: str) -> Iterator[str]:
    return (line.removesuffix("\r").replace("\r", " ") + "\n" for line in _lines(path, encoding))  # a CR ends no row


def _cells(where: str, row: Any) -> tuple[str, list[str]]:
    if not isinstance(row, list) or any(isinstance(cell, dict | list) for cell in row):
        raise UserError(f"{where} holds {brief(row)}, which is not a list of texts. Fix or delete it.")
    return where, [check_characters(cell, where) for cell in as_cells(row)]


def _from_rows(rows: Rows, path: Path, sides: Sides, remedy: str) -> Reading:
    rows = itertools.dropwhile(lambda row: not "".join(row[1]).strip() or delimited.is_delimiter_hint(row[1]), rows)
    if not (start := list(itertools.islice(rows, LOOK_AHEAD))):
        return "", iter(())
    start = start[_title_rows([_bare_names(row, sides) for _, row in start], sides) :]
    where, first = start[0]
    if all(re.fullmatch('".*"', cell.strip()) for _, row in start for cell in row):
        log.warning(f"The quotes around every cell of {path} are read as text. If they are not, save it as a .csv.")
    if (width := len(first)) < 2:
        raise UserError(
            f"{where} has 1 column, and a pair needs 2. {remedy} Delete any title above the rows, or add a header. "
            "If this is one side, name the files as in corpus.de and corpus.en, and give their stem."
        )
    below = [row for _, row in start[1:] if len(row) == width]
    has_header = _is_header(header := _bare_names(first, sides), below, sides)
    ids = _id_columns(below if has_header else [first, *below])
    names = header if has_header else _names_without_header(path, width, ids, sides)
    source, target = sides.choose(names, path if has_header else f"{path} (no header)", ids)
    if not (has_header or (sides.source and sides.target)):
        _check_lone_words([first, *below], source, target, path)

    def pairs() -> Iterator[tuple[str, str]]:
        for where, row in itertools.chain(start[has_header:], rows):
            if not "".join(row).strip():
                yield "", ""
            elif len(row) < width or "".join(row[width:]).strip():
                columns = f"{len(row)} column{'s' * (len(row) > 1)}"
                raise UserError(f"{where} has {columns}, not {width}. {remedy}")
            else:
                yield row[source], row[target]

    return f"{'column ' * names[source].isdecimal()}{names[source].strip()} -> {names[target].strip()}", pairs()


def _bare_names(row: list[str], sides: Sides) -> list[str]:
    """Take the quotes off a row of names, which may have them where the rows below do not. `"Yes"` keeps its own."""
    bare = [re.sub('^"([^"]*)"$', r"\1", cell.strip()) for cell in row]
    is_quoted = all(name != cell.strip() for name, cell in zip(bare, row, strict=True) if name)
    return bare if is_quoted and (_names_sides(bare, sides) or re.fullmatch("[a-z0-9_]+", "".join(bare))) else row


def _title_rows(rows: list[list[str]], sides: Sides) -> int:
    """Count the rows above the header. Without a header there is no telling a title from a broken pair."""
    for number, row in enumerate(rows[: TITLE_ROWS + 1]):
        filled = [sum(bool(cell.strip()) for cell in above) for above in rows[:number]]
        below = [other for other in rows[number + 1 :] if len(other) == len(row)]
        is_below_title = max(filled, default=0) < 2 <= len(row) and all(map(str.strip, row[1:]))
        if (is_below_title or (number < 5 and _names_two_sides(row))) and _is_header(row, below, sides):
            return number
    return 0


def _id_columns(rows: list[list[str]]) -> list[int]:
    """Return the columns of ids and scores, empty ones, and those that repeat a language's code or a few labels."""
    columns = _columns(rows)
    has_two_texts = sum(_mostly(_SENTENCE.match, cells) for cells in columns) > 1

    def is_ids(cells: list[str]) -> bool:
        if len(columns) > 2 and len(cells) > 1:
            is_few = len({*cells}) <= min(len(cells) / 2, max(3, len(cells) / 5))
            if _mostly(_KEY.fullmatch, cells) or (has_two_texts and is_few and not _mostly(_SENTENCE.match, cells)):
                return True
        commonest, repeats = Counter(cells).most_common(1)[0] if cells else ("", 0)
        is_code = repeats > max(2, 0.9 * len(cells)) and " " not in commonest
        return is_code or sum(bool(_ID.fullmatch(cell[:100])) for cell in cells) >= 0.7 * len(cells)

    return [index for index, cells in enumerate(columns) if is_ids(cells)]


def _columns(rows: list[list[str]]) -> list[list[str]]:
    return [[*filter(None, map(str.strip, column))] for column in zip(*rows, strict=True)]


def _mostly(test: Callable[[str], object], cells: list[str]) -> bool:
    return sum(bool(test(cell[:100])) for cell in cells) >= 0.7 * len(cells) > 0


def _check_lone_words(rows: list[list[str]], source: int, target: int, path: Path) -> None:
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


def _names_two_sides(row: list[str]) -> bool:
    return len({*map(language_or_role, row)} - {None}) >= 2


def _is_header(row: list[str], below: list[list[str]], sides: Sides) -> bool:
    below = [other for other in below if any(other)]
    if len(below) > 1 and any(
        language_or_role(cell) and {cell} == {other[index] for other in below} for index, cell in enumerate(row)
    ):
        return False  # each row names its languages
    named = [side for side in (sides.source, sides.target, *sides.known_names) if side and not side.isdecimal()]
    if any(index_of(side, row) is not None for side in named) or _names_two_sides(row):
        return True
    # Bare names, above a column of sentences with not one lone word.
    in_sentences = [all(" " in other[index].strip() for other in below) for index in range(len(row))]
    return len(below) > 1 and any(in_sentences) and all(re.fullmatch(r"\s*([A-Za-z][\w-]*)?\s*", cell) for cell in row)


def from_records(records: Records, sides: Sides) -> Reading:
    records = ((where, _languages(where, record)) for where, record in records)
    if not (start := list(itertools.islice(records, LOOK_AHEAD))):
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
