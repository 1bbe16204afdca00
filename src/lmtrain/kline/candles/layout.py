"""Which of a sheet's columns is which, as far as the names and the first candles can say."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from lmtrain.errors import UserError
from lmtrain.files.tables import Row
from lmtrain.kline.candles.closes import are_closes
from lmtrain.kline.candles.header import Header, NoCandles, read_header
from lmtrain.kline.candles.hints import HEADER, SKIP, Hints, setting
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
    is_ticker,
    is_venue,
    name_of,
    role_of,
    words_of,
)
from lmtrain.kline.candles.sheets import Sheet
from lmtrain.kline.candles.table import looks_like_number
from lmtrain.kline.candles.times import counts_time, looks_like_clock, looks_like_time, looks_like_written_time

RoleColumns = dict[str, int]  # of each role's column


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
    is_one_series: bool = False  # its only column of numbers is taken for the close, though nothing names it so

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
    header = read_header(sheet, named)
    covariates = find_named(sheet.name, header.names, hints.covariates or ())
    # A covariate such as `vix_close` is no candidate for a price. One such as `volume` keeps its role too.
    skipped += [str(col + 1) for col in covariates.values() if not is_plain_role(header.names[col])]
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


class _Columns:
    """Gives a header's columns their roles: first those that the user named, and then the `free` ones."""

    def __init__(
        self, name: str, header: Header, named: dict[str, list[str]], skipped: list[str], adjusts: bool
    ) -> None:
        self.name = name
        self.header = header
        self.labels = header.labels()
        self.adjusts = adjusts
        self.is_wide = named.get("symbol") == [HEADER] or len(named.get("close", ())) > 1
        self.taken = {
            role: [self._find_column(one) for one in columns if one != SKIP]
            for role, columns in named.items()
            if (role, columns) != ("symbol", [HEADER])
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
        if self.is_wide:
            # Columns such as AAPL_close and MSFT_close may have their volumes beside them.
            named = [col for col in free if "close" in words_of(self.labels[col])]
            closes = named if len(named) > 1 else self._may_be_closes(free)
            layout.series = self._by_header(self.taken.get("close") or closes)
            return layout
        symbols = self._best_matches("symbol", free)
        if self.header.names_prices or names_prices:
            layout.undecided = self._kinds_of_volume(free)
            if layout.undecided and len(self._best_matches("volume", free)) > 1:
                free = [col for col in free if col not in layout.undecided]
            layout.series = {None: self._channels(free)}
        else:
            symbols = self._lay_out_by_values(layout, free, symbols)
        self._choose_symbols(layout, symbols, second_symbol)
        return layout

    def _lay_out_by_values(self, layout: Layout, free: list[int], named_symbols: list[int]) -> list[int]:
        """Give roles to columns of which none is named as a price, and return those that could be the symbol."""
        free = [col for col in free if not self.header.mostly(col, lambda cell: cell.endswith("%"))]
        symbols = named_symbols
        if not symbols and not layout.is_symbol_named:
            symbols = [col for col in free if self._is_symbol(col, layout.times[0])]
        free = [col for col in free if col not in symbols]
        known = {role: self.taken[role][0] for role in CHANNELS if self.taken.get(role)}
        numbers = [col for col in free if self._is_number(col)]
        closes = self._may_be_closes(free)
        if len(closes) == 1 and are_closes(self.header, closes):
            layout.series = {None: known | {"close": closes[0]}}
            layout.is_one_series = True
            # Beside a series stand weekdays and flags. One that is needed as the symbol shows by clashing times.
            return named_symbols if any(self.header.names) else symbols
        if not symbols and are_closes(self.header, closes):
            layout.series = self._by_header(closes)
        elif len(numbers) >= len(PRICES):
            layout.series = {None: known}
            layout.undecided = numbers
        else:
            raise NoCandles(
                f"{self.name} does not show which column is the close. Its columns are: {self.header.listing()}. "
                f"Give each its role, as in {setting('columns', 'time,close,volume')}, or symbol={HEADER} if each "
                "holds the closes of a symbol."
            )
        return symbols

    def _may_be_closes(self, cols: list[int]) -> list[int]:
        """Under a header, a column without a name numbers the rows, and one that starts empty is listed later."""
        names = self.header.names
        if not any(names):
            return [col for col in cols if self._is_number(col)]
        numbers = [col for col in cols if names[col] and self._is_number(col)]
        return sorted(numbers + [col for col in cols if is_ticker(names[col]) and not self.header.cells(col)])

    def _by_header(self, closes: list[int]) -> dict[str | None, RoleColumns]:
        symbols = [self.header.names[col] or f"column {col + 1}" for col in closes]
        if not closes or len(set(symbols)) < len(symbols):
            raise UserError(
                f"{self.name} needs another symbol above each column of closes. It has: {self.header.listing()}. "
                f"Rename them, or choose some, as in {setting('columns', 'close=2,close=3')}."
            )
        return {symbol: {"close": col} for symbol, col in zip(symbols, closes, strict=True)}

    def _choose_symbols(self, layout: Layout, candidates: list[int], second: str | None) -> None:
        if layout.is_symbol_named:
            layout.symbols = candidates
            return
        layout.symbols = sorted(candidates, key=lambda col: self._doubts_as_symbol(col, candidates))[:1]
        spare = {}
        for col in (col for col in self.free if col not in (*layout.texts, *layout.numbers)):
            name = self.header.names[col] or str(col + 1)
            is_named = is_part_of_symbol(name)
            is_code = layout.is_one_series and col < layout.times[0]
            may_tell_apart = col in candidates or self._is_words(col) or is_code
            if is_named or ((layout.symbols or layout.is_one_series) and may_tell_apart):
                spare[name] = col
                layout.spare_words[name] = is_named
        if second in spare:
            leads = is_exchange(second) or self.header.mostly(spare[second], is_venue)
            layout.symbols.insert(0 if leads else 1, spare[second])

    def _doubts_as_symbol(self, col: int, candidates: list[int]) -> tuple[bool, ...]:
        """Rank a column among those that could be the symbol. An exchange or a kind of market often comes first."""
        mostly = self.header.mostly
        is_no_symbol = mostly(col, lambda cell: is_setting(cell) or is_venue(cell))
        if self.labels[col]:
            return (is_no_symbol,)
        title = Path(self.name).stem
        is_in_title = mostly(col, lambda cell: re.search(rf"(?<![^\W_]){re.escape(cell)}(?![^\W_])", title))
        precedes_ticker = col + 1 in candidates and mostly(col + 1, is_ticker) and not mostly(col, is_ticker)
        return is_no_symbol or is_part_of_symbol(self.header.names[col]), not is_in_title, precedes_ticker

    def _find_column(self, column: str) -> int:
        found = [col for col, name in enumerate(self.header.names) if name == column]
        found = found or [col for col, name in enumerate(self.header.names) if name.lower() == column.lower()]
        if not found and column.isdecimal() and 1 <= int(column) <= len(self.labels):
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
        if self.header.names_prices:
            is_named = is_start(self.labels[col]) or (is_end(self.labels[time]) and is_bare_time(self.labels[col]))
            return is_named and mostly(col, looks_like_time)
        is_long = mostly(col, lambda cell: cell.isdecimal() and len(cell) > 9)
        return mostly(col, looks_like_written_time) or (is_long and counts_time(self.header.cells(col)))

    def _is_clock(self, col: int, date: int) -> bool:
        label = self.labels[col]
        mostly = self.header.mostly
        if abs(col - date) != 1 and role_of(label) != "timestamps":
            return False
        if label.lower() == "hour":
            return mostly(col, looks_like_clock)
        is_unnamed = not label or not self.header.names_prices
        if (
            is_unnamed
            and mostly(date, re.compile(r"\d{8}").fullmatch)
            and mostly(col, re.compile(r"\d{4}00").fullmatch)
        ):
            return True
        return mostly(col, lambda cell: ":" in cell and looks_like_clock(cell))

    def _is_number(self, col: int) -> bool:
        return self.header.mostly(col, looks_like_number)

    def _is_symbol(self, col: int, time: int) -> bool:
        """Whether the column holds words, or a repeating code such as 600519 that stands before the time."""
        sample = self.header.sample
        if self._is_number(col) and not self.header.mostly(col, is_setting):
            has_fractions = self.header.mostly(col, re.compile(r".*[.,]0*[1-9]").match)
            repeats = len({tuple(row[col : col + 1]) for row in sample}) <= len(sample) / 2
            return col < time and repeats and not has_fractions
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
        if not found["open"] and "close" not in self.taken:
            found["close"] = self._forecast_target(found["close"], cols) or found["close"]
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
                wide = f" If each is that of a symbol, give symbol={HEADER} there." if role == "close" else ""
                raise UserError(
                    f"{self.name} has several columns that could be {role}: {self.header.listing(candidates)}. "
                    f"Choose one by name or number: {setting('columns', f'{role}={candidates[0] + 1}')}.{wide}"
                )
        return {role: candidates[0] for role, candidates in found.items() if candidates}

    def _forecast_target(self, closes: list[int], cols: list[int]) -> list[int]:
        """Return the `y` beside a `ds`. In Nixtla's and Prophet's tables, a column such as `price` is a regressor."""
        if "ds" not in self.labels or any(is_plain_role(self.labels[col]) for col in closes):
            return []
        return [col for col in cols if self.labels[col] == "y"]

    def _has_closes_alone(self, found: dict[str, list[int]], cols: list[int]) -> bool:
        """Whether there is no other price. Three unknown columns of numbers may be the others in another language."""
        others = PRICES[:3]
        unknown = [col for col in cols if not role_of(self.labels[col]) and self._is_number(col)]
        is_evident = len(unknown) < len(others) or all(role in self.taken for role in others)
        return bool(found["close"]) and not any(found[role] for role in others) and is_evident

    def _missing_columns_error(self, roles: list[str]) -> UserError:
        alone = " For closes alone, write - for each NAME." if roles == PRICES[:3] else ""
        may_be_wide = all(map(is_ticker, self.header.names[1:]))
        wide = f" If each holds the closes of a symbol, give symbol={HEADER} there." if may_be_wide else ""
        return UserError(
            f"{self.name} has no column {', '.join(roles)}. Its columns are: {self.header.listing()}. "
            f"Give a name or a number: {setting('columns', ','.join(f'{role}=NAME' for role in roles))}."
            f"{alone}{wide}"
        )
