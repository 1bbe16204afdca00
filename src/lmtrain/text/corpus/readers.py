"""From one file, or one `datasets` table, to its documents: which column holds the text, and what subtitles say.

Everything streams. Only a workbook or one JSON value is held whole.
"""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError, brief
from lmtrain.files.paths import suffix_of
from lmtrain.files.records import RECORD_SUFFIXES, Records, dataset_records, numbered
from lmtrain.files.tables import NO_HEADER, WEAK_HEADER, Grid, Roles, Row, is_blank, is_prose, read_table, usual_width
from lmtrain.files.text import check_characters, peek, read_chunks, split_at
from lmtrain.text.chat.conversations import as_plain_text, is_chat, is_marked_bad, read_conversation
from lmtrain.text.chat.messages import is_messages

Document = Iterable[str]  # in chunks of any size

_TABLES = (".csv", ".tsv", *RECORD_SUFFIXES)
_SUBTITLES = (".srt", ".vtt", ".sbv", ".ass", ".ssa")
SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", *_SUBTITLES, *_TABLES)
SOURCE_SUFFIXES = frozenset(
    f".{name}"
    for name in """asm bash c cc clj cpp cs css cu cuh cxx dart el erl ex exs f90 go h hh hpp hs java jl js jsx kt lean
    lisp lua m mjs ml php pl py pyi pyx r rb rs scala scm sh sol sql svelte swift tex ts tsx v vue zig""".split()  # noqa: SIM905
)

REMEDY = "Name or number the one with the text in data.text_column= (--text-column to a command)."
_DEEPEST = 6

_TIME = r"\d+:\d\d?(?::\d\d?)?(?:[.,:]\d+)?"
_TIMING = rf"[ \t]*(?:{_TIME} *--> *{_TIME}.*|\d+:\d\d:\d\d\.\d+,{_TIME}[ \t]*)"
_SUBTITLES_START = re.compile(rf"WEBVTT\b|\[Script Info\]|(?:\d+\s*\n)?{_TIMING}$", re.MULTILINE)
_WORD_TIME = re.compile(rf"<{_TIME}>")
_STYLE = re.compile(rf"(?i)</?(?:[ibusc]|v|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<{_TIME}>|\{{\\[^{{}}]*\}}")


@dataclass
class _TextColumn(Roles):
    column: str  # a name, or a number from 1
    reads_others: bool  # whether the other columns are wanted too, as a label is

    def are_named(self, names: Row) -> bool:
        return (bool(alike_columns(names, self.column)) and not self.column.isdecimal()) or is_chat(names)

    def header_score(self, rows: list[Row], number: int) -> int:
        is_header = self.are_named(rows[number]) or (number == 0 and _is_named_by_number(rows[0], self.column))
        return WEAK_HEADER if is_header else NO_HEADER

    def needed_columns(self, names: Row) -> Row:
        if self.reads_others:
            return names
        return alike_columns(names, self.column) or names


def is_table(path: Path) -> bool:
    return suffix_of(path) in _TABLES


def read_documents(path: Path, column: str, encoding: str | None, keeps_blanks: bool = False) -> Iterator[Document]:
    """Yield a file's documents. A text file is one document, and in a table each row is one."""
    if is_table(path):
        roles = _TextColumn(column, reads_others=False)
        yield from _documents(_table_records(path, encoding, roles, keeps_blanks), column)
        return
    start, chunks = peek(read_chunks(path, encoding), 1000)
    yield _spoken_lines(start, split_at("\n", chunks, path)) if _is_subtitles(start) else chunks


def read_records(path: Path, column: str, encoding: str | None) -> Records:
    """Yield each row of a table with all its fields. A text file has none."""
    if is_table(path):
        yield from table_records(path, column, encoding)


def table_records(path: Path, column: str, encoding: str | None, keeps_blanks: bool = False) -> Records:
    """Read a file as a table, whatever its suffix."""
    return _table_records(path, encoding, _TextColumn(column, reads_others=True), keeps_blanks)


def dataset_documents(dataset: Any, name: str, column: str) -> Iterator[Document]:
    return _documents(dataset_records(dataset, name, _TextColumn(column, reads_others=False).needed_columns), column)


def cell_documents(cells: Iterable[Any], name: str) -> Iterator[Document]:
    return _documents(numbered(cells, name), "text")


def _documents(records: Records, column: str) -> Iterator[Document]:
    return ([text] for text in texts_of(records, column))


def _table_records(path: Path, encoding: str | None, roles: _TextColumn, keeps_blanks: bool) -> Records:
    """Yield each row as a record. The column of text has the name that was asked for, also where the file has none.

    An empty line is a blank row only in a table of one column.
    """
    table = read_table(path, encoding, roles)
    if not isinstance(table, Grid):
        yield from table
        return
    if not table.head:
        return
    if table.header is None:
        names, first = _name_columns(table.head, path, roles.column)
    else:
        names, first = table.head[table.header], table.header + 1
    places = {name: names.index(name) for name in names}
    for where, row in table.rows(first, len(names)):
        if not is_blank(row):
            yield where, {name: row[place] for name, place in places.items()}
        elif keeps_blanks and (len(row) > 1 or len(names) == 1):
            yield where, dict.fromkeys(names, "")


def _is_named_by_number(row: Row, column: str) -> bool:
    """Whether the column's number is its name: among pandas' `0` and `1`, or as `2024` is, which is no position."""
    if not column.isdecimal() or column not in row:
        return False
    names = row if row[0] else row[1:]  # pandas leaves the index without a name
    return not 1 <= int(column) <= len(row) or all(name.isdecimal() for name in names)


def _name_columns(rows: list[Row], path: Path, column: str) -> tuple[Row, int]:
    """Find the text by its number, or as the only column of sentences. Return the names, and the first row of data."""
    width = usual_width(rows)
    full = [number for number, row in enumerate(rows) if len(row) >= width]
    top = next((one for one in full if width == 1 or any(rows[one][1:]) or is_prose(rows[one][0])), full[0])
    first = rows[top]
    below = [row for row in rows[top + 1 :] if len(row) >= width]
    columns = [[row[col] for row in below or [first]] for col in range(width)]
    prose = [col for col, cells in enumerate(columns) if sum(map(is_prose, cells)) > len(cells) / 2]
    names_numbers = any(all(map(_has_digit, cells)) and not _has_digit(first[col]) for col, cells in enumerate(columns))
    are_names = all(re.fullmatch(r"(?!\d+$)[\w .:#()/-]{0,40}(?<!\.)", cell) for cell in first)
    is_like_the_rest = any(is_prose(first[col]) or first[col] in cells for col, cells in enumerate(columns) if below)
    has_header = names_numbers or (are_names and not is_like_the_rest)
    if column.isdecimal() and 1 <= int(column) <= width:
        has_header = has_header and bool(prose or names_numbers)
        prose = [int(column) - 1]
    elif has_header or column != "text":
        raise missing_column_error(first, column, path)
    elif len(prose) != 1 and width > 1:
        start = ", ".join(f"{number} {cell[:30]!r}" for number, cell in enumerate(first[:12], 1))
        raise UserError(f"{path} has no header, and no one column of sentences; it starts with {start}. {REMEDY}")
    names = [f"column {col + 1}" for col in range(width)]
    names[prose[0] if prose else 0] = column
    return names, top + 1 if has_header else top


def _has_digit(cell: str) -> bool:
    return bool(re.fullmatch(r"\S*\d\S*", cell.strip()[:100]))


def texts_of(records: Records, column: str) -> Iterator[str]:
    """Yield each record's text: that of its column, its conversation as plain lines, or that of a nested field."""
    path = None  # the first record's, so that a later one without it does not give some other field of that name
    for where, record in records:
        if not isinstance(record, Mapping):
            yield _text(record, where)
            continue
        alike = alike_columns(record, column)
        if alike:
            path = path or column
            yield _text(record[column if column in alike else alike[0]], where)
        elif column.isdecimal() and (path or 1 <= int(column) <= len(record)):
            path = path or list(record)[int(column) - 1]
            yield _text(record[find_column(record, path, where)], where)
        elif column.casefold() == "text" and is_chat(record):
            yield "" if is_marked_bad(record) else as_plain_text(read_conversation(record, where))
        else:
            fields = _nested_fields(record)
            path = path or _find_path(fields, column, where)
            parents = [path.rsplit(".", depth)[0] for depth in range(path.count(".") + 1)]
            found = alike_columns(fields, path)
            if not found and not any(fields.get(one) == [None] for one in parents):
                raise missing_column_error(fields, path, where)
            yield "\n\n".join(_text(cell, where) for name in found[:1] for cell in fields[name])


def find_column(names: Iterable[str], column: str, where: object) -> str:
    names = list(names)
    alike = alike_columns(names, column)
    if not alike:
        raise missing_column_error(names, column, where)
    return column if column in alike else alike[0]


def alike_columns(names: Iterable[str], column: str) -> list[str]:
    return [name for name in names if name.strip().casefold() == column.casefold()]


def missing_column_error(names: Iterable[str], column: str, where: object) -> UserError:
    found = ", ".join(repr(name[:30]) for name in list(names)[:12]) or "none"
    return UserError(f"{where} has no column {column!r}; it has {found}. {REMEDY}")


def _nested_fields(value: Any, path: str = "", depth: int = 0) -> dict[str, list[Any]]:
    """Return the values below a record by their paths, such as `data.text`, or `pages[].text` through a list."""
    if depth < _DEEPEST and isinstance(value, Mapping):
        children = [(f"{path}.{key}" if path else str(key), child) for key, child in value.items()]
    elif depth < _DEEPEST and isinstance(value, list) and value and not is_messages(value):
        children = [(f"{path}[]", child) for child in value]
    else:
        return {path: [value]}
    fields: dict[str, list[Any]] = {}
    for name, child in children:
        for below, values in _nested_fields(child, name, depth + 1).items():
            fields.setdefault(below, []).extend(values)
    return fields


def _find_path(fields: dict[str, list[Any]], column: str, where: str) -> str:
    """A field in a list is taken only if it is named in full, because a tweet's hashtags have a `text` too."""
    named = [path for path in fields if path.replace("[]", "").casefold() == column.replace("[]", "").casefold()]
    nested = [path for path in fields if "[]" not in path and alike_columns([path.rpartition(".")[2]], column)]
    chats = [path for path, values in fields.items() if is_messages(values[0])]
    found = named or nested or chats
    if len(found) != 1:
        raise missing_column_error((path.replace("[]", "") for path in found or fields), column, where)
    return found[0]


def _text(cell: Any, where: str) -> str:
    if is_messages(cell):
        return as_plain_text(read_conversation(cell, where))
    if not isinstance(cell, str | None):
        raise UserError(f"{where} holds {brief(cell)}, which is not text. Name a column of text in data.text_column=.")
    return check_characters(cell or "", where)


def _is_subtitles(start: str) -> bool:
    """Whether a text that starts so is SubRip, WebVTT, SBV or SubStation Alpha. They are often saved as .txt."""
    return bool(_SUBTITLES_START.match(start.lstrip()))


def _spoken_lines(start: str, lines: Iterable[str]) -> Iterator[str]:
    """Yield the text of each cue, without numbers, time codes, styles or notes."""
    cues: Iterator[str]
    if start.lstrip().startswith("["):
        events = (line.split(",", 9)[-1] for line in lines if line.startswith("Dialogue:"))
        cues = (line for event in events for line in re.split(r"\\[Nn]", event.replace(r"\h", " ")))
    else:
        cues = _cue_lines(lines, has_notes=start.lstrip().startswith("WEBVTT"))
    rolls = False
    last = None
    for line in cues:
        rolls = rolls or bool(_WORD_TIME.search(line))  # automatic captions show each line again as they scroll
        text = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), _STYLE.sub("", line)).strip()
        if text and not (rolls and text == last):
            yield f"{text}\n"
            last = text


def _cue_lines(lines: Iterable[str], has_notes: bool) -> Iterator[str]:
    is_timing = re.compile(_TIMING).fullmatch
    in_cue = False
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        if is_timing(line):
            in_cue = True
        elif not line and has_notes:  # WebVTT ends a cue at an empty line, where SubRip's may hold one
            in_cue = False
        elif in_cue and not (line.strip("\ufeff \t").isdecimal() and is_timing(following)):
            yield line
