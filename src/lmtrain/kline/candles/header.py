"""Where a sheet's title ends, which rows are its header, and where its candles start."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from lmtrain.errors import UserError
from lmtrain.kline.candles.epochs import is_serial
from lmtrain.kline.candles.names import CHANNELS, PRICES, role_of, words_of
from lmtrain.kline.candles.numbers import looks_like_number
from lmtrain.kline.candles.sheets import HEAD_ROWS, Sheet
from lmtrain.kline.candles.table import BLANKS
from lmtrain.kline.candles.times import looks_like_time, looks_like_written_time

Row = list[str]


class NoCandles(UserError):
    """Nothing in the sheet resembles a candle or its header."""


@dataclass
class Header:
    first_row: int  # of the candles
    labels: Row  # all empty where there is no header
    sample: list[Row]  # the first candles
    by_symbol: dict[str, list[int]] = field(default_factory=dict)  # the columns, where a second row names symbols

    def cells(self, col: int) -> list[str]:
        return [row[col] for row in self.sample if col < len(row) and row[col] not in BLANKS]

    def mostly(self, col: int, test: Callable[[str], object]) -> bool:
        cells = self.cells(col)
        return sum(bool(test(cell)) for cell in cells) > len(cells) / 2

    def listing(self, cols: list[int] | None = None) -> str:
        if not any(self.labels):
            return f"{len(self.labels)} without names"
        shown = (cols or range(len(self.labels)))[:20]
        return ", ".join(f"{col + 1} {self.labels[col][:30]!r}" for col in shown)


def find_header(sheet: Sheet, named: dict[str, list[str]]) -> Header:
    """Find the header and the first candle. `named` holds the column names that the user gave to some roles."""
    rows = sheet.head
    given = {tuple(words_of(name)): role for role, names in named.items() for name in names if not name.isdigit()}

    def count_roles(row: Row) -> int:
        roles = {given.get(tuple(words_of(cell))) or role_of(cell) for cell in row} - {None}
        is_closes = roles == {"close"} and len(row) == 2  # beside a column of times with any name
        return len(roles) if is_closes or (len(roles) > 1 and roles & {*PRICES}) else 0

    candles = (number for number, row in enumerate(rows) if _is_candle(row))
    first, second = next(candles, len(rows)), next(candles, len(rows))  # the first may be a title that has figures
    counts = [count_roles(row) for row in rows[:second]]
    if has_header := any(counts):
        top = counts.index(max(counts))
        first = next((number for number in range(top + 1, len(rows)) if _has_data(rows[number])), len(rows))
    if first == len(rows):
        raise _no_candles_error(sheet, has_header)
    sample = [row for row in rows[first:] if any(map(looks_like_number, row))][:50]
    if not has_header:
        while first and len(rows[first - 1]) == len(rows[first]) and _has_data(rows[first - 1]):
            first -= 1
        return Header(first, [""] * len(rows[first]), sample)

    names = rows[top]
    pairs = [(_unmerged(names), below) for below in rows[top + 1 : first]]
    above = rows[top - 1] if top else []
    if above and (not above[0] or role_of(above[0]) == "symbol" or all(above)) and len(above) == len(names):  # no title
        pairs.append((names, _unmerged(above)))
    for labels, symbols in pairs:
        if "symbol" not in map(role_of, names) and (by_symbol := _by_symbol(labels, symbols)):
            return Header(first, labels, sample, by_symbol)
    return Header(first, names, sample)


def _is_candle(row: Row) -> bool:
    numbers = sum(map(looks_like_number, row))
    return numbers >= len(PRICES) and (any(map(looks_like_time, row)) or (numbers > len(PRICES) and is_serial(row[0])))


def _has_data(row: Row) -> bool:
    numbers = Counter(filter(looks_like_number, row))
    is_tickers = min(numbers.values(), default=0) >= len(PRICES)  # as 7203, once for each price
    return any(map(looks_like_written_time, row)) or (numbers.total() > 1 and not is_tickers) or _is_candle(row)


def _unmerged(row: Row) -> Row:
    """Repeat the text of each merged cell across the columns that it spans."""
    last = ""
    return [last := cell or last for cell in row]


def _by_symbol(labels: Row, symbols: Row) -> dict[str, list[int]]:
    """Group the columns by the symbol above or below them. Return nothing unless each symbol has all four prices."""
    groups: dict[str, list[int]] = {}
    for col, (label, symbol) in enumerate(zip(labels, itertools.chain(symbols, itertools.repeat("")), strict=False)):
        is_trailing = not symbol and label in labels[:col]  # an empty column, taken for part of a merged cell
        if role_of(label) in CHANNELS and not is_trailing:
            groups.setdefault(symbol, []).append(col)
    # One column may hold the rows' titles: Price, Ticker.
    groups = {one: cols for one, cols in groups.items() if cols != [0] and role_of(one) != "symbol"}
    if not all(any(map(str.isalnum, symbol)) for symbol in groups):  # a row of units, with dashes or blanks
        return {}
    whole = ({role_of(labels[col]) for col in cols} >= {*PRICES} for cols in groups.values())
    return groups if all(whole) else {}


def _no_candles_error(sheet: Sheet, has_header: bool) -> UserError:
    start = next((" ".join(row)[:80] for row in sheet.head if any(row)), None)
    where = f" in its first {HEAD_ROWS} rows" if len(sheet.head) >= HEAD_ROWS else ""
    error = UserError if has_header or sum(map(_has_data, sheet.head)) > 5 else NoCandles
    return error(
        f"{sheet.name} holds no candles{where}. It {'is empty' if start is None else f'starts with {start!r}'}. "
        "Each row needs a time, and the open, high, low and close, in cells of their own. "
        "To inspect another kind of file, give --as text or --as pairs."
    )
