"""Where a sheet's candles start, and which rows above them name the columns and the symbols."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from lmtrain.errors import UserError
from lmtrain.files.tables import CLEAR_HEADER, NO_HEADER, Row, find_header, is_prose, usual_width
from lmtrain.kline.candles.hints import SKIP, setting
from lmtrain.kline.candles.names import CHANNELS, PRICES, is_split_ratio, is_ticker, lists_tickers, role_of, words_of
from lmtrain.kline.candles.sheets import HEAD_ROWS, Sheet, without_trailing_blanks
from lmtrain.kline.candles.table import BLANKS, looks_like_number
from lmtrain.kline.candles.times import counts_time, is_serial, looks_like_time, looks_like_written_time

_SAMPLE_ROWS = 50
_LONGEST_WORDLIKE_TICKER = 4  # as TS and COIN, which are also names of a time and of a symbol


class NoCandles(UserError):
    """Nothing in the sheet resembles a candle or its header."""


@dataclass
class Header:
    first_row: int  # of the candles
    names: Row  # as they are written, and all empty where there is no header
    sample: list[Row]  # the first candles
    names_prices: bool = True  # or else the values must show which columns those are
    by_symbol: dict[str, list[int]] = field(default_factory=dict)  # the columns, where a second row names symbols

    def labels(self) -> Row:
        """Return the names that are taken at their word. Without names of prices, those are of times and symbols."""
        if self.names_prices:
            return self.names
        return [name if self._names_time_or_symbol(col) else "" for col, name in enumerate(self.names)]

    def _names_time_or_symbol(self, col: int) -> bool:
        name = self.names[col]
        if role_of(name) not in ("timestamps", "symbol"):
            return False
        may_be_ticker = is_ticker(name) and len(name) <= _LONGEST_WORDLIKE_TICKER and not counts_time(self.cells(col))
        return not may_be_ticker or not all(map(_is_plain_number, self.cells(col)))

    def cells(self, col: int) -> list[str]:
        return [row[col] for row in self.sample if col < len(row) and row[col] not in BLANKS]

    def mostly(self, col: int, test: Callable[[str], object]) -> bool:
        cells = self.cells(col)
        return sum(bool(test(cell)) for cell in cells) > len(cells) / 2

    def listing(self, cols: list[int] | None = None) -> str:
        if not any(self.names):
            return f"{len(self.names)} without names"
        shown = (cols or range(len(self.names)))[:20]
        return ", ".join(f"{col + 1} {self.names[col][:30]!r}" for col in shown)


def read_header(sheet: Sheet, named: dict[str, list[str]]) -> Header:
    """Find the header and the first candle. `named` holds the columns that the user gave to some roles."""
    rows = sheet.head
    given = {
        tuple(words_of(name)): role
        for role, names in named.items()
        for name in names
        if name != SKIP and not name.isdigit()
    }

    def score(number: int) -> int:
        """The row that names the most roles is the header."""
        row = rows[number]
        own = {given.get(tuple(words_of(cell))) for cell in row} - {None}
        roles = {given.get(tuple(words_of(cell))) or role_of(cell) for cell in row} - {None}
        is_closes = roles == {"close"} and len(row) == 2  # beside a column of times with any name
        names_prices = len(roles) > 1 and not roles.isdisjoint(PRICES) and not lists_tickers(row)
        return CLEAR_HEADER + len(roles) if is_closes or names_prices or not own.isdisjoint(PRICES) else NO_HEADER

    candles = (number for number, row in enumerate(rows) if _is_candle(row))
    first, second = next(candles, len(rows)), next(candles, len(rows))  # the first may be a title that has figures
    top = find_header(rows[:second], score)
    if top is None:
        return _header_without_prices(sheet, first, is_told=bool(named))
    first = next((number for number in range(top + 1, len(rows)) if _has_data(rows[number])), len(rows))
    if first == len(rows):
        raise _no_candles_error(sheet, has_header=True)
    sample = _sample(rows[first:])

    names = rows[top]
    width = usual_width(list(map(without_trailing_blanks, sample)))
    if width > len(names) and not given and named.keys() >= {"timestamps", "close"}:  # the user has counted the cells
        return Header(first, [""] * width, sample, names_prices=False)
    pairs = [(_unmerged(names), below) for below in rows[top + 1 : first]]
    above = rows[top - 1] if top else []
    may_name_symbols = len(above) == len(names) and (not above[0] or role_of(above[0]) == "symbol" or all(above))
    if may_name_symbols:  # a title would fill its first cell and leave others empty
        pairs.append((names, _unmerged(above)))
    for labels, symbols in pairs:
        by_symbol = _by_symbol(labels, symbols)
        if by_symbol and "symbol" not in map(role_of, names):
            return Header(first, labels, sample, by_symbol=by_symbol)
    return Header(first, names, sample)


def _header_without_prices(sheet: Sheet, first: int, is_told: bool) -> Header:
    """Find the first candle by its cells. Where no row has four prices, a time beside one number is a close."""
    rows = sheet.head
    if first == len(rows):
        closes = [number for number, row in enumerate(rows) if _is_close(row) or (is_told and _are_numbers(row))]
        has_prose = any(is_prose(cell) for number in closes[-1:] for cell in rows[number])
        if not closes or (not is_told and (len(closes) == 1 or has_prose)):
            raise _no_candles_error(sheet, has_header=False)
        usual = usual_width([rows[number] for number in closes])
        first = next(number for number in closes if len(rows[number]) == usual)
    width = len(rows[first])
    while first and len(rows[first - 1]) == width and _has_data(rows[first - 1]):
        first -= 1
    if _has_numbered_tickers(rows[first]) and any(map(_has_data, rows[first + 1 :])):
        first += 1
    sample = _sample(rows[first:])

    cols = {col for row in sample for col, cell in enumerate(row[:width]) if _is_plain_number(cell)}
    above = ((row + [""] * width)[:width] for row in reversed(rows[:first]))
    filled = [row for row in above if sum(bool(row[col]) for col in cols) >= len(cols) / 2]
    names = max(filled, key=lambda row: len({row[col] for col in cols}), default=[""] * width)  # units repeat
    return Header(first, names, sample, names_prices=False)


def _sample(rows: list[Row]) -> list[Row]:
    return [row for row in rows if any(map(looks_like_number, row))][:_SAMPLE_ROWS]


def _is_plain_number(cell: str) -> bool:
    return looks_like_number(cell) and not looks_like_written_time(cell)


def _is_candle(row: Row) -> bool:
    numbers = sum(map(looks_like_number, row))
    return numbers >= len(PRICES) and (any(map(looks_like_time, row)) or (numbers > len(PRICES) and is_serial(row[0])))


def _is_close(row: Row) -> bool:
    time = next((col for col, cell in enumerate(row) if looks_like_time(cell) or (col == 0 and is_serial(cell))), None)
    return time is not None and any(_is_plain_number(cell) for col, cell in enumerate(row) if col != time)


def _are_numbers(row: Row) -> bool:
    return sum(map(looks_like_number, row)) > 1


def _has_data(row: Row) -> bool:
    numbers = Counter(filter(looks_like_number, row))
    is_tickers = min(numbers.values(), default=0) >= len(PRICES)  # as 7203, once for each price
    return any(map(looks_like_written_time, row)) or (numbers.total() > 1 and not is_tickers) or _is_candle(row)


def _has_numbered_tickers(row: Row) -> bool:
    """Whether a row that passes for numbers is a header such as `Date,7203,6758`."""
    others = [cell for cell in row if cell and role_of(cell) not in ("timestamps", "symbol")]
    return row[0] not in others and all(map(is_ticker, others)) and not any(map(looks_like_time, others))


def _unmerged(row: Row) -> Row:
    """Repeat the text of each merged cell across the columns that it spans."""
    unmerged = []
    last = ""
    for cell in row:
        last = cell or last
        unmerged.append(last)
    return unmerged


def _by_symbol(labels: Row, symbols: Row) -> dict[str, list[int]]:
    """Group the columns by the symbol above or below them. Each needs all four prices, or each of several a close."""
    groups: dict[str, list[int]] = {}
    for col, (label, symbol) in enumerate(zip(labels, itertools.chain(symbols, itertools.repeat("")), strict=False)):
        is_trailing = not symbol and label in labels[:col]  # an empty column, taken for part of a merged cell
        if (role_of(label) in CHANNELS or is_split_ratio(label)) and not is_trailing:
            groups.setdefault(symbol, []).append(col)
    # One column may hold the rows' titles: Price, Ticker.
    groups = {one: cols for one, cols in groups.items() if cols != [0] and role_of(one) != "symbol"}
    if not all(any(map(str.isalnum, symbol)) for symbol in groups):  # a row of units, with dashes or blanks
        return {}
    prices = {frozenset(PRICES).intersection(role_of(labels[col]) for col in cols) for cols in groups.values()}
    is_closes = prices == {frozenset(["close"])} and len(groups) > 1
    return groups if is_closes or prices == {frozenset(PRICES)} else {}


def _no_candles_error(sheet: Sheet, has_header: bool) -> UserError:
    start = next((" ".join(row)[:80] for row in sheet.head if any(row)), None)
    if start is None:
        return NoCandles(f"{sheet.name} holds no candles. It is empty.")
    where = f" in its first {HEAD_ROWS} rows" if len(sheet.head) >= HEAD_ROWS else ""
    error = UserError if has_header or sum(map(_has_data, sheet.head)) > 5 else NoCandles
    return error(
        f"{sheet.name} holds no candles{where}. It starts with {start!r}. Each row needs a time and a price, in cells "
        f"of their own. If it has them, say which they are, as in {setting('columns', 'time=1,close=2')}. "
        "To inspect another kind of file, give --as text or --as pairs."
    )
