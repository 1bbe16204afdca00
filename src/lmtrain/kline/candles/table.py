"""A sheet's cells below its header, with refusals that name one of them.

Its numbers are read as people write them: `1.234,5`, `$1,234.50`, `154.23K`.
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lmtrain.errors import UserError
from lmtrain.files.formulas import unescaped
from lmtrain.kline.candles.hints import setting

_BLANKS = ("null", "nan", "na", "n/a", "#n/a", "none", "nat", "<na>", "\\n")
BLANKS = ["", ".", "-", "--", "\u2013", "\u2014", "NaN", "NaT", "None", *_BLANKS, *map(str.upper, _BLANKS)]

_EXPONENTS = {"k": 3, "m": 6, "b": 9, "bn": 9, "t": 12, "万": 4, "萬": 4, "亿": 8, "億": 8}
_CODES = "USDT USD EUR GBP JPY CNY RMB HKD CHF CAD AUD INR KRW BRL SEK NOK DKK PLN kr zł 元 円 手 股"
_CURRENCY = rf"(?:[A-Z]{{0,2}}[$€£¥₹₩₽₺¢₿]|{_CODES.replace(' ', '|')})"
_NUMBER = re.compile(rf"[-+(\u2212]?{_CURRENCY}?\s?-?[.,]?\d[\d.,'\u2019 \xa0\u202f]*(?:[eE][-+]?\d+)?\s?\D{{0,4}}")
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal mark, and the one for thousands
_SPACED_GROUPS = "(\\d)[ '\u2019](\\d{3})"  # thousands, as the French and the Swiss mark them
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}(?:e\d+)?"  # 1.234 is about one, or about a thousand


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
        if not may_be_blank:
            self.refuse(symbols == "", col, "is blank. Fill it in, or remove the column")
        distinct = symbols.drop_duplicates()
        plain = distinct.map(unescaped).astype(distinct.dtype)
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
        count = int(bad.sum())
        if count:
            more = f" {count - 1:,} more rows are like it." if count > 1 else ""
            raise UserError(f"{self.cell(bad, col)} {problem}.{more}")


def looks_like_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def shows_decimal_point(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d*\.\d+", cell)) and not re.fullmatch(_EITHER, cell)


def read_numbers(table: Table, cols: Iterable[int], decimal: str | None, separator: str | None) -> pd.DataFrame:
    """Parse columns as float64, with NaN for a blank. One that does not show its decimal mark follows the others."""
    cols = list(cols)
    texts = {col: _digits_only(table, col) for col in cols if table.is_text(col)}
    marks = {col: decimal or _shown_mark(text) for col, text in texts.items()}
    numbers = {}
    for col in cols:
        if col in texts:
            mark = marks[col] or _mark_by_others(table, col, texts, set(marks.values()) - {None}, separator)
            numbers[col] = _parse(table, col, texts[col], mark)
        else:
            numbers[col] = table.cells[col].astype("float64")
        table.refuse(np.isinf(numbers[col]), col, "is not a number. Correct it or remove the row")
    return pd.DataFrame(numbers, copy=False)


def _digits_only(table: Table, col: int) -> pd.Series:
    """Strip currencies and spaces, leaving digits, marks, a sign and an exponent. A blank becomes missing."""
    text = table.with_ascii_digits(col).mask(table.blank(col))
    if text.str.fullmatch(r"[\d.,]*", na=True).all():
        return text
    text = text.str.normalize("NFKC")
    for pattern, plain in (
        ("\u2212", "-"),
        (rf"^([-+(]?){_CURRENCY}\s*", r"\1"),
        (rf"\s*{_CURRENCY}(\)?)$", r"\1"),
        (r"^\((.*)\)$", r"-\1"),
        (r"^'", ""),
        (_SPACED_GROUPS, r"\1\2"),
        (_SPACED_GROUPS, r"\1\2"),  # again, for the groups that the first pass consumed
    ):
        text = text.str.replace(pattern, plain, regex=True)
    text = text.str.lower()
    for suffix, exponent in _EXPONENTS.items():
        if text.str.endswith(suffix).any():  # as an exponent, which rounds once, where a product would twice
            text = text.str.replace(rf"(\d) ?{suffix}$", rf"\1e{exponent}", regex=True)
    return text


def _fits(text: pd.Series, mark: str) -> pd.Series:
    decimal, thousands = map(re.escape, _MARKS[mark])
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{2,3}})*{thousands}\d{{3}}"  # India groups by two
    return text.str.fullmatch(rf"[-+]?(?:(?:{whole})(?:{decimal}\d*)?|{decimal}\d+)(?:e[-+]?\d+)?", na=False)


def _shown_mark(text: pd.Series) -> str | None:
    point, comma = (int(_fits(text, mark).sum()) for mark in _MARKS)
    if point == comma:
        return None
    return "point" if point > comma else "comma"


def _mark_by_others(table: Table, col: int, texts: dict[int, pd.Series], shown: set[Any], separator: str | None) -> str:
    ambiguous = texts[col].str.fullmatch(_EITHER, na=False)
    if len(shown) == 1:
        return shown.pop()
    if not ambiguous.any():
        return "point"
    if not shown and not texts[col].str.contains(",").any():
        # Three decimals throughout are a yen rate. 999 beside 1.001, or a semicolon, suggests a European's thousands.
        throughout = ambiguous.sum() == texts[col].count()
        if separator in (",", None) or (throughout and separator != ";"):
            return "point"
    raise UserError(
        f"{table.cell(ambiguous, col)} has a decimal mark or a thousands mark, and no other number shows which. "
        f"Name the decimal mark: {setting('decimal', 'point')}, or comma."
    )


def _parse(table: Table, col: int, text: pd.Series, mark: str) -> pd.Series:
    decimal, thousands = _MARKS[mark]
    problem = f"is not a number. Correct it or remove the row; this column's numbers look like 1234{decimal}5"
    table.refuse(text.notna() & ~_fits(text, mark), col, problem)
    plain = text.str.replace(thousands, "").str.replace(decimal, ".").str.removeprefix("+")
    return plain.astype("float64[pyarrow]").astype("float64")
