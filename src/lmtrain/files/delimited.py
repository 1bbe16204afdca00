"""Delimited text, as CSV and TSV: which delimiter a file uses, and its rows."""

import csv
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError

Row = list[str]


def csv_reader(lines: Iterable[str], delimiter: str) -> Any:
    """Return a lenient `csv.reader`, which ignores the spaces that people type after a delimiter."""
    return csv.reader(map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True)


def count_even_rows(rows: list[Row]) -> int:
    """Count the rows that have as many cells as the first, if that has several."""
    widths = [len(row) for row in rows if any(row)]
    return widths.count(widths[0]) if widths and widths[0] > 1 else 0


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
    csv.field_size_limit(2**31 - 1)  # a document can be far longer than the usual limit of 128 KB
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
