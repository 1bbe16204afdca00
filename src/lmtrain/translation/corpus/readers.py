"""From files or a dataset to rows of two sentences. Only a line feed ends a line, so pairs never shift."""

import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.delimited import guess_delimiter, read_rows
from lmtrain.files.paths import suffix_of
from lmtrain.files.records import RECORD_FORMATS, Records, read_records
from lmtrain.files.text import check_characters, read_lines
from lmtrain.translation.corpus.sides import Sides, index_of, language_or_role

log = logging.getLogger(__name__)

TABLES = (".tsv", ".csv", ".tab", *RECORD_FORMATS)
_ID = re.compile(r"\S*\d\S*")  # or a score
_LOOK_AHEAD = 50  # rows, to tell the delimiter and the header
_TITLE_ROWS = 5

Reading = tuple[str, Iterator[tuple[str, str]]]  # the direction in words, and the rows
Rows = Iterator[tuple[int, list[str]]]  # each with the line that it starts on


def read_aligned(files: Mapping[str, Path], where: str, sides: Sides, encoding: str) -> Reading:
    names = sorted(files)
    chosen = [names[index] for index in sides.choose(names, where)]
    source, target = (files[name] for name in chosen)
    sources, targets = (list(_lines(file, encoding)) for file in (source, target))
    if sources and targets and all("\t" in line.strip() for line in sources[:_LOOK_AHEAD] + targets[:_LOOK_AHEAD]):
        raise UserError(f"{source} and {target} have tabs, like two tables of pairs. Name one of them in data.path.")
    if len(sources) != len(targets):
        raise UserError(
            f"{source} has {len(sources):,} lines and {target} has {len(targets):,}, so they are not aligned. "
            "Fix them, so that each line translates the same line of the other."
        )
    return " -> ".join(chosen), zip(sources, targets, strict=True)


def read_table(path: Path, sides: Sides, encoding: str) -> Reading:
    if suffix_of(path) in RECORD_FORMATS:
        return from_records(read_records(path, encoding), sides)
    lines = _lines(path, encoding)
    if suffix_of(path) == ".csv":
        return _from_rows(_csv_rows(lines, path), path, sides, 'Put a text that holds the delimiter in "quotes".')
    rows = enumerate((line.split("\t") for line in lines), 1)  # a quote is text
    return _from_rows(rows, path, sides, "Give each line a source, a tab and a target, with no tab inside either.")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    lines = read_lines(path, encoding)
    start = list(itertools.islice(lines, 2))
    if len(start) == 1 and start[0].strip().count("\r") > 1:
        raise UserError(f"The lines of {path} end in a carriage return alone. Save it with line feeds.")
    return itertools.chain(start, lines)


def _csv_rows(lines: Iterator[str], path: Path) -> Rows:
    lines = (line.removesuffix("\r").replace("\r", " ") + "\n" for line in lines)  # csv would end a row at a CR
    start = list(itertools.islice(lines, _LOOK_AHEAD))
    return read_rows(itertools.chain(start, lines), path, guess_delimiter(start, "\t;,"))


def _from_rows(rows: Rows, path: Path, sides: Sides, remedy: str) -> Reading:
    rows = itertools.dropwhile(lambda row: not "".join(row[1]).strip(), rows)
    if not (start := list(itertools.islice(rows, _LOOK_AHEAD))):
        return "", iter(())
    headers = (i for i, (_, row) in enumerate(start[:_TITLE_ROWS]) if _names_two_sides(row))
    start = start[next(headers, 0) :]  # what stands above a plain header is a title
    line, first = start[0]
    if all(re.fullmatch('".*"', cell.strip()) for _, row in start for cell in row):
        log.warning(f"The quotes around every cell of {path} are read as text. If they are not, save it as a .csv.")
    if (width := len(first)) < 2:
        raise UserError(
            f"Line {line:,} of {path} has 1 column, and a pair needs 2. {remedy} Delete any title above the rows. "
            "If this is one side, name the files as in corpus.de and corpus.en, and give their stem."
        )
    below = [row for _, row in start[1:] if len(row) == width]
    if has_header := _is_header(first, below, sides):
        names, ids = first, []
    else:
        names = [str(number) for number in range(1, width + 1)]
        ids = [index for index in range(width) if all(_ID.fullmatch(row[index].strip()) for row in [first, *below])]
    source, target = sides.choose(names, path if has_header else f"{path} (no header)", ids)

    def pairs() -> Iterator[tuple[str, str]]:
        for line, row in itertools.chain(start[has_header:], rows):
            if not "".join(row).strip():
                yield "", ""
            elif len(row) < width or "".join(row[width:]).strip():
                columns = f"{len(row)} column{'s' * (len(row) > 1)}"
                raise UserError(f"Line {line:,} of {path} has {columns}, not {width}. {remedy}")
            else:
                yield row[source], row[target]

    return f"{'' if has_header else 'column '}{names[source].strip()} -> {names[target].strip()}", pairs()


def _names_two_sides(row: list[str]) -> bool:
    return len({*map(language_or_role, row)} - {None}) >= 2


def _is_header(row: list[str], below: list[list[str]], sides: Sides) -> bool:
    named = [side for side in (sides.source, sides.target, *sides.known_names) if side and not side.isdecimal()]
    if any(index_of(side, row) is not None for side in named) or _names_two_sides(row):
        return True
    # Bare names, above a column of sentences with not one lone word.
    in_sentences = [all(" " in other[index].strip() for other in below) for index in range(len(row))]
    return len(below) > 1 and any(in_sentences) and all(re.fullmatch(r"\s*([A-Za-z][\w-]*)?\s*", cell) for cell in row)


def from_records(records: Records, sides: Sides) -> Reading:
    records = ((where, _languages(record)) for where, record in records)
    if (first := next(records, None)) is None:
        return "", iter(())
    names = list(first[1])
    source, target = (names[index] for index in sides.choose(names, first[0]))
    rows = itertools.chain([first], records)
    return f"{source} -> {target}", ((_text(*row, source), _text(*row, target)) for row in rows)


def _languages(record: Mapping[str, Any]) -> Mapping[str, Any]:
    return record["translation"] if isinstance(record.get("translation"), dict) else record


def _text(where: str, record: Mapping[str, Any], key: str) -> str:
    if key not in record:
        raise UserError(f"{where} has no {key!r}; it has {', '.join(map(repr, record)) or 'none'}. Fix or delete it.")
    if record[key] is None:
        return ""
    if type(record[key]) not in (str, int):
        raise UserError(f"{where} holds {str(record[key])[:40]} as {key!r}, which is not text. Fix or delete it.")
    return check_characters(str(record[key]), where)
