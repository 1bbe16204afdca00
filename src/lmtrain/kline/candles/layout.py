"""Where a sheet's header is and which column is which, as far as the names and the first candles can say."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lmtrain.errors import UserError
from lmtrain.files.tables import CLEAR_HEADER, NO_HEADER, Row, find_header
from lmtrain.kline.candles.hints import SKIP, Hints, setting
from lmtrain.kline.candles.names import (
    ADJUSTED,
    CHANNELS,
    COVARIATE,
    PRICES,
    SPLIT,
    is_adjusted_close,
    is_bare_time,
    is_end,
    is_exchange,
    is_part_of_symbol,
    is_plain_role,
    is_setting,
    is_split_ratio,
    is_start,
    name_of,
    role_of,
    words_of,
)
from lmtrain.kline.candles.sheets import HEAD_ROWS, Sheet
from lmtrain.kline.candles.table import BLANKS, looks_like_number
from lmtrain.kline.candles.times import (
    counts_time,
    is_serial,
    looks_like_clock,
    looks_like_time,
    looks_like_written_time,
)

RoleColumns = dict[str, int]  # of each role's column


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


@dataclass
class Layout:
    header: Header
    times: list[int]  # each may give the date, or the whole time
    clock: int | None
    starts: list[int] = field(default_factory=list)  # further times, at which the candle may open
    symbols: list[int] = field(default_factory=list)  # joined, if there are several
    is_symbol_named: bool = False  # by the user
    series: dict[str | None, RoleColumns] = field(default_factory=dict)  # by the symbol that the header gives, if any
    undecided: list[int] = field(default_factory=list)  # numbers whose role their values must show
    # The unused columns that could be part of the symbol, by name or number, and whether their name says so.
    spare_words: dict[str, bool] = field(default_factory=dict)
    covariates: dict[str, int] = field(default_factory=dict)  # by their names in the clean table

    @property
    def texts(self) -> list[int]:
        cols = (*self.times, *self.starts, self.clock, *self.symbols)
        return list(dict.fromkeys(col for col in cols if col is not None))

    @property
    def numbers(self) -> list[int]:
        named = {col for cols in (*self.series.values(), self.covariates) for col in cols.values()}
        return sorted(named | set(self.undecided))


def find_layout(sheet: Sheet, hints: Hints, second_symbol: str | None = None) -> Layout:
    named = hints.named_columns()
    skipped = named.pop(SKIP, [])
    header = _read_header(sheet, named)
    covariates = find_named(sheet.name, header.labels, hints.covariates or ())
    # A covariate such as `vix_close` is no candidate for a price. One such as `volume` keeps its role too.
    skipped += [str(col + 1) for col in covariates.values() if not is_plain_role(header.labels[col])]
    layout = _Columns(sheet.name, header, named, skipped, hints.adjust).layout(second_symbol)
    layout.covariates = {COVARIATE + name: col for name, col in covariates.items()}
    return layout


def find_named(sheet_name: str, labels: Row, names: Iterable[str]) -> dict[str, int]:
    """Return the column of each name that the header has, whatever its case and its spaces."""
    found = {}
    for name in names:
        cols = [col for col, label in enumerate(labels) if label == name]
        cols = cols or [col for col, label in enumerate(labels) if _bare(label) == _bare(name)]
        if len(cols) > 1:
            raise UserError(f"{sheet_name} has {len(cols)} columns named {name}. Rename all but one.")
        if cols:
            found[name] = cols[0]
    return found


def _bare(label: str) -> str:
    return re.sub(r"[\s_]", "", label).casefold()


def _read_header(sheet: Sheet, named: dict[str, list[str]]) -> Header:
    """Find the header and the first candle. `named` holds the column names that the user gave to some roles."""
    rows = sheet.head
    given = {tuple(words_of(name)): role for role, names in named.items() for name in names if not name.isdigit()}

    def score(number: int) -> int:
        """The row that names the most roles is the header."""
        row = rows[number]
        roles = {given.get(tuple(words_of(cell))) or role_of(cell) for cell in row} - {None}
        is_closes = roles == {"close"} and len(row) == 2  # beside a column of times with any name
        names_prices = len(roles) > 1 and not roles.isdisjoint(PRICES)
        return CLEAR_HEADER + len(roles) if is_closes or names_prices else NO_HEADER

    candles = (number for number, row in enumerate(rows) if _is_candle(row))
    first, second = next(candles, len(rows)), next(candles, len(rows))  # the first may be a title that has figures
    top = find_header(rows[:second], score)
    if top is not None:
        first = next((number for number in range(top + 1, len(rows)) if _has_data(rows[number])), len(rows))
    if first == len(rows):
        raise _no_candles_error(sheet, has_header=top is not None)
    sample = [row for row in rows[first:] if any(map(looks_like_number, row))][:50]
    if top is None:
        while first and len(rows[first - 1]) == len(rows[first]) and _has_data(rows[first - 1]):
            first -= 1
        return Header(first, [""] * len(rows[first]), sample)

    names = rows[top]
    pairs = [(_unmerged(names), below) for below in rows[top + 1 : first]]
    above = rows[top - 1] if top else []
    may_name_symbols = len(above) == len(names) and (not above[0] or role_of(above[0]) == "symbol" or all(above))
    if may_name_symbols:  # a title would fill its first cell and leave others empty
        pairs.append((names, _unmerged(above)))
    for labels, symbols in pairs:
        by_symbol = _by_symbol(labels, symbols)
        if by_symbol and "symbol" not in map(role_of, names):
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
    unmerged = []
    last = ""
    for cell in row:
        last = cell or last
        unmerged.append(last)
    return unmerged


def _by_symbol(labels: Row, symbols: Row) -> dict[str, list[int]]:
    """Group the columns by the symbol above or below them. Return nothing unless each symbol has all four prices."""
    groups: dict[str, list[int]] = {}
    for col, (label, symbol) in enumerate(zip(labels, itertools.chain(symbols, itertools.repeat("")), strict=False)):
        is_trailing = not symbol and label in labels[:col]  # an empty column, taken for part of a merged cell
        if (role_of(label) in CHANNELS or is_split_ratio(label)) and not is_trailing:
            groups.setdefault(symbol, []).append(col)
    # One column may hold the rows' titles: Price, Ticker.
    groups = {one: cols for one, cols in groups.items() if cols != [0] and role_of(one) != "symbol"}
    if not all(any(map(str.isalnum, symbol)) for symbol in groups):  # a row of units, with dashes or blanks
        return {}
    whole = ({role_of(labels[col]) for col in cols} >= set(PRICES) for cols in groups.values())
    return groups if all(whole) else {}


def _no_candles_error(sheet: Sheet, has_header: bool) -> UserError:
    start = next((" ".join(row)[:80] for row in sheet.head if any(row)), None)
    where = f" in its first {HEAD_ROWS} rows" if len(sheet.head) >= HEAD_ROWS else ""
    beginning = "is empty" if start is None else f"starts with {start!r}"
    error = UserError if has_header or sum(map(_has_data, sheet.head)) > 5 else NoCandles
    return error(
        f"{sheet.name} holds no candles{where}. It {beginning}. "
        "Each row needs a time, and the open, high, low and close, in cells of their own. "
        "To inspect another kind of file, give --as text or --as pairs."
    )


class _Columns:
    """Gives a header's columns their roles: first those that the user named, and then the `free` ones."""

    def __init__(
        self, name: str, header: Header, named: dict[str, list[str]], skipped: list[str], adjusts: bool
    ) -> None:
        self.name = name
        self.header = header
        self.labels = header.labels
        self.adjusts = adjusts
        self.taken = {
            role: [self._find_column(one) for one in columns if one != SKIP] for role, columns in named.items()
        }
        taken = {col for cols in self.taken.values() for col in cols}
        taken |= {int(one) - 1 if one.isdecimal() else self._find_column(one) for one in skipped}
        self.free = [col for col in range(len(self.labels)) if col not in taken]

    def layout(self, second_symbol: str | None) -> Layout:
        layout = Layout(self.header, *self._times(), is_symbol_named="symbol" in self.taken)
        if "timestamps" not in self.taken:
            layout.starts = [col for col in self.free if self._may_be_start(col, layout.times[0])]
        free = [col for col in self.free if col not in layout.texts]
        names_prices = bool(self.taken.keys() & set(PRICES))
        if self.header.by_symbol and not names_prices:
            layout.series = {symbol: self._channels(cols) for symbol, cols in self.header.by_symbol.items()}
            return layout
        if any(self.labels) or names_prices:
            symbols = self._best_matches("symbol", free)
            layout.undecided = self._kinds_of_volume(free)
            if layout.undecided and len(self._best_matches("volume", free)) > 1:
                free = [col for col in free if col not in layout.undecided]
            layout.series = {None: self._channels(free)}
        else:
            free = [col for col in free if not self.header.mostly(col, lambda cell: cell.endswith("%"))]
            symbols = self.taken.get("symbol", [col for col in free if self._is_symbol(col, layout.times[0])])
            layout.series = {None: {role: self.taken[role][0] for role in CHANNELS if self.taken.get(role)}}
            layout.undecided = [col for col in free if col not in symbols and self._is_number(col)]
        self._choose_symbols(layout, symbols, second_symbol)
        return layout

    def _choose_symbols(self, layout: Layout, candidates: list[int], second: str | None) -> None:
        if layout.is_symbol_named:
            layout.symbols = candidates
            return
        layout.symbols = sorted(candidates, key=lambda col: self.header.mostly(col, is_setting))[:1]
        spare = {}
        for col in (col for col in self.free if col not in (*layout.texts, *layout.numbers)):
            is_named = is_part_of_symbol(self.labels[col])
            if is_named or (layout.symbols and (col in candidates or self._is_words(col))):
                name = self.labels[col] or str(col + 1)
                spare[name] = col
                layout.spare_words[name] = is_named
        if second in spare:
            layout.symbols.insert(0 if is_exchange(second) else 1, spare[second])

    def _find_column(self, column: str) -> int:
        found = [col for col, label in enumerate(self.labels) if label == column]
        found = found or [col for col, label in enumerate(self.labels) if label.lower() == column.lower()]
        if not found and column.isdigit() and 1 <= int(column) <= len(self.labels):
            return int(column) - 1
        if len(found) != 1:
            listing = self.header.listing()
            raise UserError(f"{self.name} has {len(found) or 'no'} columns {column!r}. Its columns are: {listing}.")
        return found[0]

    def _best_matches(self, role: str, cols: list[int]) -> list[int]:
        """Return the columns whose names match the role best, or those that the user named for it."""
        if role in self.taken:
            return self.taken[role]
        known = {col: name_of(self.labels[col]) for col in cols}
        names = {col: name for col, name in known.items() if name and name.role == role}
        ranks = {col: (name.is_adjusted, name.rank, bool(name.qualifier)) for col, name in names.items()}
        return [col for col in names if ranks[col] == min(ranks.values())]

    def _times(self) -> tuple[list[int], int | None]:
        mostly = self.header.mostly
        found = self._best_matches("timestamps", self.free)
        others = [] if "timestamps" in self.taken else [col for col in self.free if col not in found]
        clocks = [col for col in found if mostly(col, looks_like_clock)]
        times = [col for col in found if col not in clocks]
        if not times:  # an index without a name, or no header at all
            written = [col for col in others if mostly(col, looks_like_written_time)]
            digits = [col for col in others if not self.labels[col] and mostly(col, looks_like_time)]
            unknown = [col for col in (*others, *clocks) if col in clocks or not role_of(self.labels[col])]
            counting = [col for col in sorted(unknown) if counts_time(self.header.cells(col))]
            counting = [col for col in counting if col in digits] or counting
            times = (written or counting or digits or clocks)[:1]  # six digits can be a date
        if not times:
            raise self._missing_columns_error(["time"])
        clocks += [col for col in others if self._is_clock(col, times[0])]
        return times, next((col for col in clocks if col not in times), None)

    def _may_be_start(self, col: int, time: int) -> bool:
        """Whether the column holds times and is named for the opening. Without a header, any may be."""
        mostly = self.header.mostly
        if any(self.labels):
            is_named = is_start(self.labels[col]) or (is_end(self.labels[time]) and is_bare_time(self.labels[col]))
            return is_named and mostly(col, looks_like_time)
        own, other = (next(iter(self.header.cells(one)), "") for one in (col, time))
        is_earlier_epoch = own.isdecimal() and len(own) == len(other) > 9 and own[:3] == other[:3] and own < other
        return mostly(col, looks_like_written_time) or (is_earlier_epoch and counts_time(self.header.cells(col)))

    def _is_clock(self, col: int, date: int) -> bool:
        label = self.labels[col]
        mostly = self.header.mostly
        if abs(col - date) != 1 and role_of(label) != "timestamps":
            return False
        if label.lower() == "hour":
            return mostly(col, looks_like_clock)
        if not label and mostly(date, re.compile(r"\d{8}").fullmatch) and mostly(col, re.compile(r"\d{4}00").fullmatch):
            return True
        return mostly(col, lambda cell: ":" in cell and looks_like_clock(cell))

    def _is_number(self, col: int) -> bool:
        return self.header.mostly(col, looks_like_number)

    def _is_symbol(self, col: int, time: int) -> bool:
        """Whether the column holds words, or a repeating code such as 600519 that stands before the time."""
        sample = self.header.sample
        if self._is_number(col) and not self.header.mostly(col, is_setting):
            return col < time and len({tuple(row[col : col + 1]) for row in sample}) <= len(sample) / 2
        return self._is_words(col)

    def _is_words(self, col: int) -> bool:
        tests = looks_like_time, looks_like_clock, looks_like_number
        return self.header.mostly(col, lambda cell: is_setting(cell) or not any(test(cell) for test in tests))

    def _kinds_of_volume(self, cols: list[int]) -> list[int]:
        """Return columns such as "Volume BTC" and "Volume USDT", of which one may be the amount."""
        if self._best_matches("amount", cols) or self.taken.keys() & {"volume", "amount"}:
            return []
        volumes = [col for col in cols if role_of(self.labels[col]) == "volume" and self._is_number(col)]
        return volumes if len(volumes) > 1 else []

    def _channels(self, cols: list[int]) -> RoleColumns:
        found = {role: self._best_matches(role, cols) for role in (*CHANNELS, "tick_volume")}
        names = {role: name_of(self.labels[found[role][0]]) for role in PRICES if found[role]}
        adjusted = {role for role, name in names.items() if name and name.is_adjusted and role not in self.taken}
        unfit = adjusted if len(adjusted) < len(PRICES) else set()  # it would lie outside the others' range
        missing = [role for role in PRICES if not found[role] or role in unfit]
        if missing and not self._has_closes_alone(found, cols):
            raise self._missing_columns_error(missing)
        if self.adjusts:
            found[ADJUSTED] = [col for col in cols if is_adjusted_close(self.labels[col])][:1]
            found[SPLIT] = [col for col in cols if is_split_ratio(self.labels[col])][:1]
        for role, candidates in found.items():
            if len(candidates) > 1:
                raise UserError(
                    f"{self.name} has several columns that could be {role}: {self.header.listing(candidates)}. "
                    f"Choose one by name or number: {setting('columns', f'{role}={candidates[0] + 1}')}."
                )
        return {role: candidates[0] for role, candidates in found.items() if candidates}

    def _has_closes_alone(self, found: dict[str, list[int]], cols: list[int]) -> bool:
        """Whether there is no other price. Three unknown columns of numbers may be the others in another language."""
        others = PRICES[:3]
        unknown = [col for col in cols if not role_of(self.labels[col]) and self._is_number(col)]
        is_evident = len(unknown) < len(others) or all(role in self.taken for role in others)
        return bool(found["close"]) and not any(found[role] for role in others) and is_evident

    def _missing_columns_error(self, roles: list[str]) -> UserError:
        alone = " For closes alone, write - for each NAME." if roles == PRICES[:3] else ""
        return UserError(
            f"{self.name} has no column {', '.join(roles)}. Its columns are: {self.header.listing()}. "
            f"Give a name or a number: {setting('columns', ','.join(f'{role}=NAME' for role in roles))}.{alone}"
        )
