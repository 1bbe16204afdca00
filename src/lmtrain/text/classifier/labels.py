"""From a table's records to each text's labels: which columns hold them, and what their cells mean."""

import ast
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from lmtrain.errors import UserError, brief
from lmtrain.files.text import check_characters
from lmtrain.text.classifier.sources import Table
from lmtrain.text.corpus.readers import alike_columns, texts_of

log = logging.getLogger(__name__)

REMEDY = "Name the one with the labels in data.label_column= (--label-column to a command)."
_LABEL_NAMES = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target")
_ID_NAMES = ("", "id", "idx", "index", "unnamed: 0")
_INDICATORS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False, "-1": False}
_SEPARATORS = ",;|"
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_WITHHELD = "-1"

Labels = tuple[str, ...]  # of one text
Cell = str | Labels  # A string may yet turn out to hold several labels. An empty one is blank.


@dataclass
class Labelled:
    texts: list[str] = field(default_factory=list)
    labels: list[Labels] = field(default_factory=list)
    origin: str = ""
    dropped: Counter[str] = field(default_factory=Counter)  # rows, by the words that give the cause

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        texts, labels = [self.texts[i] for i in indices], [self.labels[i] for i in indices]
        return replace(self, texts=texts, labels=labels, dropped=self.dropped.copy())

    def counts(self) -> Counter[str]:
        return Counter(chain.from_iterable(self.labels))

    @property
    def is_multi_label(self) -> bool:
        return any(len(own) != 1 for own in self.labels)


@dataclass
class Cells:
    """A table's texts, and its labels as they are written."""

    texts: list[str]
    cells: list[Cell]
    origin: str
    class_names: Sequence[str] = ()


def label_key(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


def read_cells(table: Table, text_column: str, label_column: str | Sequence[str] | None) -> Cells:
    records = list(table.records())
    for where, record in records:
        if not isinstance(record, Mapping):
            raise UserError(f"{where} has no label. Give a table with a column of texts and one of labels.")
    texts = list(texts_of(iter(records), text_column))
    if not records:
        return Cells([], [], table.name)
    if label_column is None:
        columns = _guess_columns(records, text_column)
    else:
        columns = _named_columns(*records[0], label_column)
    cells = [_cell_of(record, columns, where) for where, record in records]
    return Cells(texts, cells, table.name, table.class_names.get(columns[0], ()) if len(columns) == 1 else ())


def _named_columns(where: str, record: Mapping[str, Any], named: str | Sequence[str]) -> list[str]:
    if isinstance(named, str):
        named = [named] if alike_columns(record, named) else named.split(",")
    columns = []
    for name in named:
        found = alike_columns(record, name.strip()) or alike_columns(record, f"column {name}")
        if not found and name.isdecimal() and 1 <= int(name) <= len(record):
            found = [list(record)[int(name) - 1]]
        if not found:
            raise UserError(f"{where} has no column {name!r}; it has {_listed(record)}. {REMEDY}")
        columns.append(name if name in found else found[0])
    return columns


def _guess_columns(records: list[tuple[str, Any]], text_column: str) -> list[str]:
    """Return the column of labels, or a column of 0 and 1 for each class. A table of texts and ids has none."""
    where, first = records[0]
    others = [name for name in first if name.strip().casefold() not in (text_column.casefold(), *_ID_NAMES)]
    found = [name for usual in _LABEL_NAMES for name in alike_columns(others, usual)]
    if not found and len(others) > 1:
        values = {name: {_plain(record.get(name)).casefold() for _, record in records} for name in others}
        indicators = [name for name in others if values[name] <= _INDICATORS.keys()]
        repeating = [name for name in others if len(values[name]) < len(records) or name in indicators]
        if len(repeating) == 1 or (repeating and repeating == indicators):
            return repeating
    found = found or others
    if len(found) > 1:
        raise UserError(
            f"{where} does not show which column holds the labels; it has {_listed(first)}. {REMEDY} "
            "If each class has a column of 0 and 1, list them, as in [toxic,threat]."
        )
    return found


def _listed(record: Mapping[str, Any]) -> str:
    return ", ".join(map(brief, list(record)[:12]))


def _cell_of(record: Mapping[str, Any], columns: list[str], where: str) -> Cell:
    values = [record[name if name in record else _named_columns(where, record, [name])[0]] for name in columns]
    if len(values) == 1:
        (value,) = values
        if isinstance(value, list | tuple | set | np.ndarray):
            return tuple(filter(None, (_label(one, where) for one in value)))
        return _label(value, where)
    marks = [_label(value, where).casefold() for value in values]
    for column, mark in zip(columns, marks, strict=True):
        if mark not in _INDICATORS:
            raise UserError(f"{where} has {brief(mark)} in {column!r}. Give each column of a class only 0 and 1.")
    if _WITHHELD in marks or not any(marks):
        return ""
    return tuple(column.strip() for column, mark in zip(columns, marks, strict=True) if _INDICATORS[mark])


def _label(cell: Any, where: str) -> str:
    if isinstance(cell, list | dict):
        raise UserError(f"{where} has the label {brief(cell)}. Give labels as words or numbers, or a list of those.")
    return check_characters(_plain(cell), where)


def _plain(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and np.isnan(cell)):
        return ""
    label = " ".join(str(cell).split())
    return label.removesuffix(".0") if label.removesuffix(".0").lstrip("-").isdecimal() else label  # as pandas saves 1


@dataclass
class Reading:
    """What the cells mean. `of` settles each `auto` from all the splits together."""

    separator: str | None  # None: a cell is one label, as it stands
    no_label: str | None
    class_names: Sequence[str] = ()
    known: Collection[str] = ()  # a trained model's labels, which are taken as they stand

    def of(self, parts: Iterable[Cells]) -> list[Labelled]:
        parts = [replace(part, cells=_with_lists(part.cells)) if self.separator else part for part in parts]
        cells = Counter(cell for part in parts for cell in part.cells if cell != "")
        separator = _find_separator(cells, self.known) if self.separator == "auto" else self.separator
        no_label = _find_no_label(cells, self.known) if self.no_label == "auto" else self.no_label
        if self.no_label == "auto" and self.class_names:
            no_label = _WITHHELD
        are_vectors = _are_vectors(cells)
        names = {str(number): name for number, name in enumerate(self.class_names)}

        def labels_of(cell: Cell) -> Labels:
            if are_vectors:
                cell = tuple(str(place) for place, mark in enumerate(cell) if mark == "1")
            elif isinstance(cell, str):
                cell = tuple(map(_plain, cell.split(separator))) if separator and cell not in self.known else (cell,)
            return tuple(dict.fromkeys(one if one in self.known else names.get(one, one) for one in cell if one))

        meanings = {cell: labels_of(cell) for cell in cells}
        found = []
        for part in parts:
            is_withheld = self.no_label == "auto" and len(parts) > 1 and {*part.cells} <= {_WITHHELD, ""}
            labelled = Labelled(origin=part.origin)
            for text, cell in zip(part.texts, part.cells, strict=True):
                if cell == "" or not text.strip():
                    labelled.dropped["for a blank text or label"] += 1
                elif is_withheld or meanings[cell] == (no_label,):
                    labelled.dropped[f"because {meanings[cell][0]} is no label"] += 1
                else:
                    labelled.texts.append(text)
                    labelled.labels.append(meanings[cell])
            found.append(labelled)
        _spell_alike(found)
        return found


def _with_lists(cells: list[Cell]) -> list[Cell]:
    """Read a column that holds lists as JSON, Python or NumPy print them, which is how they end up in a CSV."""
    written = {cell for cell in cells if isinstance(cell, str) and cell}
    if not all(cell[0] == "[" and cell[-1] == "]" for cell in written):
        return cells
    lists: dict[Cell, Cell] = {cell: tuple(filter(None, map(_plain, _items(cell)))) for cell in written}
    return [lists.get(cell, cell) for cell in cells]


def _items(cell: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return [check_characters(_plain(item), "A label") for item in json.loads(cell)]
    with suppress(ValueError, SyntaxError):
        if cell[1:].lstrip().startswith(("'", '"')):
            return [check_characters(ast.literal_eval(item), "A label") for item in _QUOTED.findall(cell)]
    inside = cell[1:-1]
    return [number.rstrip(".") for number in inside.split()] if re.fullmatch(r"[\d. ]*", inside) else inside.split(",")


def _are_vectors(cells: Collection[Cell]) -> bool:
    """Whether each cell is a list with a 0 or a 1 for every class."""
    are_marks = all(isinstance(cell, tuple) and {*cell} <= {"0", "1"} for cell in cells)
    lengths = set(map(len, cells))
    return are_marks and len(lengths) == 1 and min(lengths) > 1


def _find_separator(cells: Counter[Cell], known: Collection[str]) -> str | None:
    """Find the mark that divides labels. A name such as `Food, Drink` has one too, but its parts are no labels."""
    written = [cell for cell in cells if isinstance(cell, str)]
    for mark in _SEPARATORS:
        divided = {cell: [label_key(_plain(part)) for part in cell.split(mark)] for cell in written if mark in cell}
        divided = {cell: parts for cell, parts in divided.items() if cell not in known}
        firsts = {parts[0] for parts in divided.values()}
        laters = {part for parts in divided.values() for part in parts[1:]}
        labels = {label_key(cell) for cell in (*written, *known)} | (firsts & laters)
        with_label = sum(cells[cell] for cell, parts in divided.items() if labels.intersection(parts))
        if 2 * with_label > sum(cells[cell] for cell in divided):
            return mark
        if divided and len(divided) >= len(firsts) + len(laters):  # they combine freely, as a topic and an urgency do
            return mark
    return None


def _find_no_label(cells: Collection[Cell], known: Collection[str]) -> str | None:
    """A -1 is a class on a scale around zero, as of sentiments. Beside words, or classes from 0 up, it is no label."""
    if known:
        return None if _WITHHELD in known else _WITHHELD
    labels = set(chain.from_iterable([cell] if isinstance(cell, str) else cell for cell in cells)) - {_WITHHELD}
    is_scale = labels <= {"0", "1", "+1"} or any(re.fullmatch(r"-\d[\d.]*", label) for label in labels)
    return None if is_scale else _WITHHELD


def _spell_alike(parts: Collection[Labelled]) -> None:
    spellings: dict[str, str] = {}
    usual = {}
    for label, _ in sum((part.counts() for part in parts), Counter()).most_common():
        usual[label] = spellings.setdefault(label_key(label), label)
        if usual[label] != label:
            log.warning(f"The label {label!r} is read as {usual[label]!r}.")
    for part in parts:
        part.labels = [tuple(dict.fromkeys(usual[label] for label in own)) for own in part.labels]
