"""Which field of a record holds its text."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lmtrain.errors import UserError, brief
from lmtrain.files.records import Records
from lmtrain.files.text import check_characters
from lmtrain.text.chat.conversations import as_plain_text, is_chat, is_messages, read_conversation

REMEDY = "Name or number the one with the text in data.text_column= (--text-column to a verb)."
_DEEPEST = 6


def texts_of(records: Records, column: str) -> Iterator[str]:
    """Yield each record's text: that of its column, its conversation as plain lines, or that of a nested field."""
    path = None  # the first record's, so that a later one without it does not give some other field of that name
    for where, record in records:
        if not isinstance(record, Mapping):
            yield _text(record, where)
        elif alike := alike_columns(record, column):
            path = path or column
            yield _text(record[column if column in alike else alike[0]], where)
        elif column.isdecimal() and (path or 1 <= int(column) <= len(record)):
            path = path or [*record][int(column) - 1]
            yield _text(record[find_column(record, path, where)], where)
        elif column.casefold() == "text" and is_chat(record):
            yield as_plain_text(read_conversation(record, where))
        else:
            fields = _nested_fields(record)
            path = path or _find_path(fields, column, where)
            parents = [path.rsplit(".", depth)[0] for depth in range(path.count(".") + 1)]
            if not (found := alike_columns(fields, path)) and not any(fields.get(one) == [None] for one in parents):
                raise missing_column_error(fields, path, where)
            yield "\n\n".join(_text(cell, where) for name in found[:1] for cell in fields[name])


def is_header(names: Iterable[str], column: str) -> bool:
    names = list(names)
    return (bool(alike_columns(names, column)) and not column.isdecimal()) or is_chat(names)


def needed_columns(names: list[str], column: str) -> list[str]:
    return alike_columns(names, column) or names


def find_column(names: Iterable[str], column: str, where: object) -> str:
    names = list(names)
    if not (alike := alike_columns(names, column)):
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
    if len(found := named or nested or chats) != 1:
        raise missing_column_error((path.replace("[]", "") for path in found or fields), column, where)
    return found[0]


def _text(cell: Any, where: str) -> str:
    if is_messages(cell):
        return as_plain_text(read_conversation(cell, where))
    if not isinstance(cell, str | None):
        raise UserError(f"{where} holds {brief(cell)}, which is not text. Name a column of text in data.text_column=.")
    return check_characters(cell or "", where)
