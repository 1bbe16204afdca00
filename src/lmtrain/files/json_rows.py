"""The rows of a JSON file: one on each line, or a table in any of the shapes that APIs and pandas write."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.paths import suffix_of
from lmtrain.files.text import LONGEST_LINE, peek, split_at

JSON_SUFFIXES = (".jsonl", ".jsonlines", ".ndjson", ".json")
LONGEST_DOCUMENT = 10**9  # characters
_DEEPEST_TABLE = 4
_SPACE = re.compile(r"[\s\ufeff]*")

IsHeader = Callable[[list[str]], bool]  # whether these names are those of the rows that a reader looks for
Rows = Iterator[tuple[str, Any]]  # each row, after the words that locate it in a message


def json_tables(chunks: Iterable[str], name: object, is_header: IsHeader) -> dict[str, Rows]:
    """Return a file's tables, by the keys that lead to them. A row is a record, a list of cells, or a bare value."""
    start, chunks = peek(chunks, 1000)
    may_be_one_line = start.lstrip().startswith("[") or suffix_of(Path(str(name))) == ".json"
    lines = enumerate(split_at("\n", chunks, name, LONGEST_DOCUMENT if may_be_one_line else LONGEST_LINE), 1)
    filled = ((number, line.lstrip("\ufeff")) for number, line in lines if line.strip())  # joined files keep BOMs
    if not (head := list(itertools.islice(filled, 2))):
        return {"": iter(())}
    every = itertools.chain(head, filled)
    if (len(head) == 2 or not may_be_one_line) and _is_whole(head[0][1]):
        return {"": ((f"Line {number:,} of {name}", _parse_line(line, name, number)) for number, line in every)}
    values = _parse_document(every, name)
    tables = {"": values} if len(values) > 1 else _tables_in(values[0], is_header) or {"": values}
    return {key: numbered(rows, name) for key, rows in tables.items()}


def numbered(rows: Iterable[Any], name: object) -> Rows:
    return ((f"Row {number:,} of {name}", row) for number, row in enumerate(rows, 1))


def _is_whole(line: str) -> bool:
    """Whether the line does not just begin a value. One that is broken within is left to be refused by its number."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return error.pos < len(line.rstrip())
    except (ValueError, RecursionError):
        pass
    return True


def _parse_line(line: str, name: object, number: int) -> Any:
    with _json_errors(name, number, "Fix or delete it: each line must be one whole JSON value."):
        return json.loads(line)


def _parse_document(lines: Iterable[tuple[int, str]], name: object) -> list[Any]:
    """Parse the values of a text that is held whole. There is one, unless they follow each other as jq writes them."""
    held, size, last = [], 0, 1
    for number, line in lines:
        held.append("\n" * (number - last) + line)
        size, last = size + len(held[-1]), number
        if size > LONGEST_DOCUMENT:
            raise UserError(
                f"{name} is one JSON value of over {LONGEST_DOCUMENT:,} characters, which is the limit. "
                "Save it as JSON Lines, with a record on each line."
            )
    text, values, end, decoder = "".join(held), [], 0, json.JSONDecoder()
    del held
    with _json_errors(name, 1, "Fix it, or save the file again."):
        while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = decoder.raw_decode(text, start)
            values.append(value)
    return values or [[]]


@contextmanager
def _json_errors(name: object, first_line: int, remedy: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"Line {first_line + error.lineno - 1:,} of {name} is not JSON: {cause}. {remedy}") from None
    except (RecursionError, ValueError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "holds a number of too many digits"
        raise UserError(f"The JSON from line {first_line:,} of {name} {cause}. {remedy}") from None


def _tables_in(value: Any, is_header: IsHeader, depth: int = 0) -> dict[str, list[Any]]:
    if isinstance(value, list):
        return {"": value}
    if not isinstance(value, dict) or depth > _DEEPEST_TABLE:
        return {}
    if (rows := _rows_of(value, is_header)) is not None:
        return {"": rows}
    if is_header(list(value)):
        return {} if depth else {"": [value]}  # below the top, one record alone is a summary of the table
    tables = {
        f"{key}.{below}".removesuffix("."): rows
        for key, child in value.items()
        for below, rows in _tables_in(child, is_header, depth + 1).items()
        if rows
    }
    # An answer of an API has lists of other things too: errors, links, the names of fields.
    named = {key: rows for key, rows in tables.items() if isinstance(rows[0], dict) and is_header(list(rows[0]))}
    return named or {key: rows for key, rows in tables.items() if isinstance(rows[0], dict | list)}


def _rows_of(table: dict[str, Any], is_header: IsHeader) -> list[dict[str, Any]] | None:
    """Return the records of a table that is stored by columns, by keys, or as names beside lists of cells."""
    lists = {key: cells for key, cells in table.items() if isinstance(cells, list) and cells}
    columns = {key: cells for key, cells in lists.items() if not isinstance(cells[0], dict | list)}
    if is_header(list(columns)) and len({*map(len, columns.values())}) == 1:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for names, rows in itertools.product(columns.values(), lists.values()):
        if all(isinstance(row, list) and len(row) == len(names) for row in rows) and is_header([*map(str, names)]):
            records = [dict(zip(map(str, names), row, strict=True)) for row in rows]
            index = columns.get("index", [])
            return (
                [{"": key} | one for key, one in zip(index, records, strict=True)]
                if len(index) == len(rows)
                else records
            )
    if not table or not all(isinstance(child, dict) and child for child in table.values()):
        return None
    first = next(iter(table.values()))
    if is_header(list(first)) and not any(isinstance(cell, list) for cell in first.values()):
        return [{"": key} | record for key, record in table.items()] if len(table) > 1 else None
    if is_header(list(table)) and all(child.keys() == first.keys() for child in table.values()):
        return [{"": key} | {column: cells[key] for column, cells in table.items()} for key in first]
    return None
