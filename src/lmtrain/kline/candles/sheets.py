"""A rectangle of cells, before anything is known of its meaning."""

import datetime
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import UserError, brief
from lmtrain.kline.candles.table import Table

HEAD_ROWS = 200  # they must hold any title, the header and a candle
MOST_COLUMNS = 20_000


class Sheet(ABC):
    separator: str | None = None

    def __init__(self, name: str, form: str, head: list[list[str]]) -> None:
        self.name = name
        self.form = form  # in words, for `inspect`
        self.head = [[cell.strip() for cell in row] for row in head]
        check_width(name, max(map(len, head), default=0))

    @abstractmethod
    def table(self, first_row: int, labels: list[str], texts: list[int], numbers: list[int]) -> Table:
        """Read the given columns, from that row of `head` on."""


class FrameSheet(Sheet):
    """A DataFrame, with its index as the first columns. Its rows are numbered by their place in it."""

    def __init__(self, name: str, form: str, frame: pd.DataFrame) -> None:
        check_width(name, frame.shape[1])
        has_index = any(frame.index.names) or frame.index.dtype.kind not in "iu"
        levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels * has_index)]
        self._columns = [*map(pd.Series, levels), *(column.reset_index(drop=True) for _, column in frame.items())]
        header = [
            [
                *(_as_text(level.name) * (row == 0) for level in levels),
                *map(_as_text, frame.columns.get_level_values(row)),
            ]
            for row in range(frame.columns.nlevels)
        ]
        self._header_rows = len(header)
        rows = zip(*(map(_as_text, column.iloc[:HEAD_ROWS]) for column in self._columns), strict=True)
        super().__init__(name, form, [*header, *map(list, rows)])

    def table(self, first_row: int, labels: list[str], texts: list[int], numbers: list[int]) -> Table:
        if first_row < self._header_rows:
            raise UserError(f"{self.name} has a candle for its column names. Read its file with header=None.")
        cells = {col: self._columns[col] for col in (*texts, *numbers)}
        cells |= {col: column.map(_as_text) for col, column in cells.items() if column.dtype == object}
        return Table(self.name, labels, pd.DataFrame(cells, copy=False).iloc[first_row - self._header_rows :])


class GridSheet(Sheet):
    """A workbook's sheet, where each cell has a type of its own."""

    def __init__(self, name: str, rows: list[list[Any]]) -> None:
        self._rows = rows
        super().__init__(name, "a workbook's sheet", [list(map(_as_text, row)) for row in rows[:HEAD_ROWS]])

    def table(self, first_row: int, labels: list[str], texts: list[int], numbers: list[int]) -> Table:
        cells = {col: [_as_text(row[col]) for row in self._rows[first_row:]] for col in (*texts, *numbers)}
        return Table(self.name, labels, pd.DataFrame(cells, range(first_row + 1, len(self._rows) + 1), dtype=str))


def check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise UserError(f"{name} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Keep the candles' own.")


def _as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | dict):
        return brief(cell)
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float):  # a fourth decimal shows that the point marks no thousands
        return str(int(cell)) if cell.is_integer() else np.format_float_positional(cell, min_digits=4)
    if isinstance(cell, datetime.datetime | datetime.time):
        return cell.isoformat()
    return str(cell)
