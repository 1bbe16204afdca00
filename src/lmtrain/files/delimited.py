"""Delimited text, as CSV and TSV: which delimiter a file uses, and its rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.text import LONGEST_LINE

Row = list[str]
LOOK_AHEAD = 50  # rows, to tell the delimiter and the header
TITLE_ROWS = 20  # the most that may stand above a header


def csv_reader(lines: Iterable[str], delimiter: str) -> Any:
    """Return a lenient `csv.reader`, which ignores the spaces that people type after a delimiter."""
    return csv.reader(map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True)


def count_even_rows(rows: list[Row]) -> int:
    """Count the rows that have the usual number of cells, if that is several."""
    width = usual_width(rows)
    return sum(len(row) == width for row in rows if any(row)) if width > 1 else 0


def usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=widths.__getitem__, default=0)


def is_delimiter_hint(row: Row) -> bool:
    """Whether the row is the `sep=;` that tells Excel the delimiter."""
    return bool(re.fullmatch(r"sep=\W?", "".join(row).strip(), re.IGNORECASE))


def has_csv_quoting(lines: Iterable[str]) -> bool | None:
    """Tell whether the quotes of a TSV are CSV's or part of the text. None means that it reads either way.

    Both kinds are common: pandas, R and Excel quote, and a corpus that a script has joined with tabs does not.
    """
    taken: list[str] = []  # the lines of the current row
    seen, widths, spanning = Counter[str](), Counter[int](), set[tuple[int, frozenset[int]]]()
    csv.field_size_limit(LONGEST_LINE)
    try:
        for row in csv.reader((taken.append(line) or line for line in lines), delimiter="\t", strict=True):  # type: ignore[func-returns-value]
            written = taken[0].rstrip("\r\n").split("\t")
            widths[len(row)] += any(row)
            if len(taken) > 1 or len(written) != len(row or [""]):
                spanning.add((len(row), frozenset(line.count("\t") + 1 for line in taken)))
            elif len(row) > 1:
                seen.update(map(_quoting_of, written, row))
            taken.clear()
    except csv.Error:
        return False
    width = max(widths, key=widths.__getitem__, default=0)
    if any(cells != width for cells, _ in spanning):
        return False
    if any(in_lines != {width} for _, in_lines in spanning):  # only the quotes keep its rows even
        return True
    quotes_all = widths.total() > 1 and seen["quoted"] + seen["quoted comma"] and not seen["bare"] + seen["bare comma"]
    quotes_commas = seen["quoted comma"] > 2 and not seen["quoted"] + seen["bare comma"]  # as Excel does
    return True if (seen["doubled"] or quotes_all or quotes_commas) and not seen["stray"] else None


def _quoting_of(written: str, cell: str) -> str:
    if '"' in cell:
        return "stray" if written == cell else "doubled"
    if written == cell and not any(map(str.isalpha, cell)):
        return "number"  # which R leaves bare
    return ("bare" if written == cell else "quoted") + " comma" * ("," in cell)


def guess_delimiter(
    lines: list[str],
    candidates: Iterable[str],
    evidence: Callable[[list[Row]], Any] = count_even_rows,
    line_by_line: bool = False,
) -> str:
    """Return the first candidate under which the sample lines give the most evidence, or a comma if none gives any.

    `evidence` scores the rows that a delimiter gives. A reader that knows what its cells hold can pass a sharper
    one. With `line_by_line`, a quote that is left open cannot take in the lines after it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    parts = [[line] for line in lines] if line_by_line else [lines]
    scores = {mark: evidence([row for part in parts for row in csv_reader(part, mark)]) for mark in candidates}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else ","


def read_rows(
    lines: Iterable[str], path: Path, delimiter: str, skip_spaces: bool = True, first_line: int = 1
) -> Iterator[tuple[int, Row]]:
    """Yield each row with the number of the line that it starts on. Broken quoting is refused."""
    csv.field_size_limit(LONGEST_LINE)  # a document can be far longer than the usual limit of 128 KB
    rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True), first_line
    try:
        for row in rows:
            yield line, row
            line = first_line + rows.line_num
    except csv.Error as error:
        raise unreadable_row(path, line, delimiter, str(error)) from None


def unreadable_row(path: Path, line: int, delimiter: str, cause: str) -> UserError:
    return UserError(f"Cannot read the row from line {line:,} of {path}: {cause}. {quoting_advice(delimiter)}")


def quoting_advice(delimiter: str) -> str:
    return f'Put a text that holds {delimiter!r}, a quote or a line break in "quotes", and double the quotes inside.'
