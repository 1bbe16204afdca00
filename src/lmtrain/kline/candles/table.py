"""A sheet's cells below its header, and refusals that name one of them."""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lmtrain.errors import UserError
from lmtrain.files.writing import FORMULA_START

_BLANKS = ("null", "nan", "na", "n/a", "#n/a", "none", "nat", "<na>", "\\n")
BLANKS = ["", "-", "--", "\u2013", "\u2014", "NaN", "NaT", "None", *_BLANKS, *map(str.upper, _BLANKS)]


@dataclass(frozen=True)
class Table:
    """The cells below a header. Columns are numbered from 0, and the index holds the row numbers that a user sees."""

    name: str
    labels: list[str]
    cells: pd.DataFrame  # text, unless the source has typed them
    short_rows: tuple[int, ...] = ()  # with fewer cells than the header, but all that are used

    def filtered(self, rows: pd.Series) -> Self:
        return self if rows.all() else replace(self, cells=self.cells[rows])

    def is_text(self, col: int) -> bool:
        return self.cells[col].dtype.kind not in "iufM"

    def text(self, col: int) -> pd.Series:
        cells = self.cells[col]
        if cells.dtype.kind == "f" and (cells.dropna() % 1 == 0).all() and not cells.abs().max() >= 2**63:
            cells = cells.astype("Int64")  # a blank has turned whole numbers into floats
        return cells.astype(str).mask(cells.isna(), "").str.strip()

    def with_ascii_digits(self, col: int) -> pd.Series:
        """Return the text of numbers or times, with the digits of any script as 0 to 9."""
        text = self.text(col)
        if not pc.any(pc.match_substring_regex(pa.array(text), r"[^\P{Nd}0-9]")).as_py():
            return text
        return text.map(
            lambda cell: re.sub(r"\d", lambda digit: str(int(digit[0])), unicodedata.normalize("NFKC", cell))
        )

    def blank(self, col: int) -> pd.Series:
        return self.text(col).isin(BLANKS) if self.is_text(col) else self.cells[col].isna()

    def empty_rows(self) -> pd.Series:
        return pd.concat([self.blank(col) for col in map(int, self.cells.columns)], axis=1).all(axis=1)

    def symbols(self, col: int, may_be_blank: bool = False) -> pd.Series:
        """Return a column of symbols as written, without the quoting that protects a cell from a spreadsheet."""
        symbols = self.text(col)
        self.refuse((symbols == "") & (not may_be_blank), col, "is blank. Fill it in, or remove the column")
        distinct = symbols.drop_duplicates()
        plain = distinct.str.replace(rf"^'({FORMULA_START})", r"\1", regex=True)
        plain = plain.str.replace(r'^="(.*)"$', r"\1", regex=True).where(distinct.str.startswith('="'), plain)
        return symbols if plain.equals(distinct) else symbols.map(dict(zip(distinct, plain, strict=True)))

    def label(self, col: int) -> str:
        return self.labels[col] or f"column {col + 1}"

    def cell(self, rows: pd.Series | np.ndarray, col: int) -> str:
        """Describe the first of the rows' cells, for a message."""
        first = int(np.argmax(rows))
        value = self.cells[col].iloc[first]
        text = "" if pd.isna(value) else str(value)
        return f"{self.name}, row {self.cells.index[first]}: {self.label(col)} {text[:40]!r}"

    def refuse(self, bad: pd.Series | np.ndarray, col: int, problem: str) -> None:
        """Raise a UserError that names the first bad row, if there is one."""
        if count := int(bad.sum()):
            more = f" {count - 1:,} more rows are like it." if count > 1 else ""
            raise UserError(f"{self.cell(bad, col)} {problem}.{more}")
