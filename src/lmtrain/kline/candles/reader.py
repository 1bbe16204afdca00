"""A person's candles as one clean table, and the report on it that `lmtrain inspect` prints.

It reads each sheet, names the symbols of the files that name none, and joins and cleans them all.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lmtrain.errors import UserError, first_few, refuses_unknown_options
from lmtrain.files.archives import read_errors
from lmtrain.files.paths import StrPath
from lmtrain.kline.candles.adjusting import FACTOR
from lmtrain.kline.candles.cleaning import Cleaner, Findings, TooManyClashes, period
from lmtrain.kline.candles.header import NoCandles
from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.layout import Layout, find_layout
from lmtrain.kline.candles.names import ADJUSTED, COLUMNS, COVARIATE, PRICES, SPLIT, role_of
from lmtrain.kline.candles.series import Series, read_series
from lmtrain.kline.candles.sources import FoundSheet, Source, is_path, open_sheets
from lmtrain.kline.candles.table import Table
from lmtrain.kline.candles.times import MONTHS, AmbiguousDates, in_timezone

log = logging.getLogger(__name__)


_MOST_TRIES = 4

_MONTH = rf"(?<![a-z])(?:{'|'.join(f'{month[:3]}(?:{month[3:]})?' for month in MONTHS)})(?![a-z])"
_YEAR = r"(?:19|20)\d\d"
_DATE = (
    rf"(?<!\d)(?:\d\d?[-_.]\d\d?[-_.]{_YEAR}|{_YEAR}(?:[-_./]?[01]?\d(?:[-_./]?[0-3]?\d(?:[-_T]?\d{{4,6}})?)?)?)(?!\d)"
)
_PART = r"\(\d+\)|(?<![a-z])(?:part|chunk|page|day|week|sheet|q)[-_ ]?\d+|(?<![^-_ ])\d{1,3}$|(?<![a-z])copy$"
_PIECE = re.compile(rf"(?:{_DATE}|{_MONTH}|{_PART})[-_. /]*", re.IGNORECASE)

_MOST_SYMBOLS = 20
_UNITS = {"year": 365 * 86_400, "month": 30 * 86_400, "week": 7 * 86_400, "day": 86_400, "hour": 3600, "minute": 60}


@dataclass
class Reading:
    candles: pd.DataFrame  # symbol by symbol and oldest first, indexed by each candle's place in the source
    findings: Findings
    sheets: list[dict[str, Any]]  # each one's `name`, `form`, `origins` and `unused`
    clashes: int = 0  # candles that were dropped for another one at the same time
    factors: np.ndarray | None = None  # each candle's prices over those at which it traded, if any were adjusted

    def with_factors(self) -> pd.DataFrame:
        """Return the candles numbered from 0, with the column `FACTOR` if any were adjusted."""
        candles = self.candles.reset_index(drop=True)
        return candles if self.factors is None else candles.assign(**{FACTOR: self.factors})

    def log_and_get_candles(self) -> pd.DataFrame:
        """Log the findings as warnings, and return the candles."""
        for line in self.findings.lines():
            log.warning(line)
        unused = list(dict.fromkeys(repr(name[:30]) for sheet in self.sheets for name in sheet["unused"]))
        if unused:
            log.warning(f"Columns that are not used: {first_few(unused, 12)}.")
        return self.candles


@refuses_unknown_options
def read_candles(
    path: Source,
    *,
    columns: str | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    symbol: str | None = None,
    timezone: str | None = None,
    adjust: bool = True,
    splits: StrPath | None = None,
) -> pd.DataFrame:
    """Read candles as they were downloaded into one clean table.

    The keywords say how to read an ambiguous file. A refusal names the one that it needs.

    Args:
        path: A file, a folder, a glob or a list of them; a pandas, polars or Arrow table; ccxt's list of rows; or a
            dict from each symbol to one of those.
        columns: The columns by name or number, as `close=Last,volume=6`, or every column's role in order, with `-`
            to skip one. `symbol=header` reads each column as the closes of a symbol.
        date_order: `dmy`, `mdy` or `ymd`.
        decimal: The decimal mark, `point` or `comma`.
        encoding: The text encoding, such as `big5`. By default it is detected.
        symbol: The symbol of files that name none.
        timezone: The market's own zone, such as `America/New_York`, for epochs and for times with an offset.
        adjust: Whether to take splits and dividends out of earlier prices. The last price stays as it was traded.
        splits: A file of `symbol,date,ratio`, for candles that have no adjusted close and no column of splits.

    Returns:
        A table of `symbol`, `timestamps`, `open`, `high`, `low`, `close`, `volume` and `amount`, symbol by symbol and
        oldest first.

    Example:
        >>> read_candles("download.csv", date_order="dmy").tail()
    """
    hints = Hints(columns, date_order, decimal, encoding, symbol, timezone, adjust, splits)
    return read(path, hints).log_and_get_candles().reset_index(drop=True)


def read(source: Source, hints: Hints) -> Reading:
    """Read a source's candles, with the findings and a description of each sheet.

    Where one symbol has several candles at a time, a second column may be part of it, as an exchange is. It is tried
    on all files at once, so that a symbol has one name throughout.
    """
    spare: dict[str, bool] = {}
    try:
        reading = _read(source, hints, spare)
    except TooManyClashes:
        for column, other in _with_second_symbols(source, hints, spare):
            has_histories = other.candles["symbol"].nunique() <= len(other.candles) / 2
            if spare[column] or has_histories:
                return other
        raise
    if reading.clashes:
        named: dict[str, bool] = {column: is_named for column, is_named in spare.items() if is_named}
        for _, other in _with_second_symbols(source, hints, named):
            if other.clashes < reading.clashes / 2:
                return other
    return reading


def _with_second_symbols(source: Source, hints: Hints, spare: dict[str, bool]) -> Iterator[tuple[str, Reading]]:
    """Read again with each spare column as part of the symbol, first those whose names say that they are."""
    for column in sorted(spare, key=lambda column: not spare[column])[:_MOST_TRIES]:
        try:
            yield column, _read(source, hints, {}, second_symbol=column)
        except UserError:
            continue


def _read(source: Source, hints: Hints, spare: dict[str, bool], second_symbol: str | None = None) -> Reading:
    """Read once. This fills `spare` with the `Layout.spare_words` of every sheet."""
    findings = Findings()
    parts = _read_parts(source, hints, findings, spare, second_symbol)
    series = [(part, one) for part in parts for one in part.series]
    if len({one.candles["timestamps"].dt.tz is None for _, one in series}) > 1:
        whole = f"files of {source}" if is_path(source) else "of the tables"
        raise UserError(f"Some {whole} have times with a UTC offset, and some without. Give all one, or none.")
    _name_symbols(parts, source, hints)
    sheets = [
        {"name": part.name, "form": part.form, "origins": one.origins, "unused": one.unused} for part, one in series
    ]
    names = [part.name for part, _ in series]
    starts = np.cumsum([0, *(len(one.candles) for _, one in series)])
    kept = [*COLUMNS, ADJUSTED, SPLIT, *(COVARIATE + name for name in hints.covariates or ())]
    candles = pd.concat([one.candles.filter(kept) for _, one in series])
    is_one_sheet = len(parts) == 1
    del parts, series  # they hold a second copy of the candles
    cleaner = Cleaner(candles, names, starts, findings)
    candles = cleaner.cleaned(hints)
    factors = candles.pop(FACTOR).to_numpy() if FACTOR in candles else None
    candles = candles.assign(timestamps=in_timezone(candles["timestamps"], hints.timezone))
    candles = candles if is_one_sheet else candles.reset_index(drop=True)
    return Reading(candles, findings, sheets, cleaner.clashes, factors)


@dataclass
class _Part:
    """A sheet that holds candles."""

    name: str
    form: str
    title: str
    tab: str | None
    symbol: str | None
    series: list[Series] = field(default_factory=list)

    def read(self, table: Table, layout: Layout, hints: Hints, separator: str | None, findings: Findings) -> None:
        own = Findings()  # kept apart until the sheet is read, as it may be read twice
        self.series = read_series(table, layout, hints, separator, own)
        findings.extend(own)


def _read_parts(
    source: Source, hints: Hints, findings: Findings, spare: dict[str, bool], second_symbol: str | None
) -> list[_Part]:
    parts, ambiguous = [], []
    for found, layout in _layouts(source, hints, findings, second_symbol):
        sheet = found.sheet
        spare |= layout.spare_words
        with read_errors(sheet.name, pa.ArrowException):
            table = sheet.table(layout.header.first_row, layout.header.names, layout.texts, layout.numbers)
        part = _Part(sheet.name, sheet.form, found.title, found.tab, found.symbol)
        parts.append(part)
        try:
            part.read(table, layout, hints, sheet.separator, findings)
        except AmbiguousDates as ambiguity:
            ambiguous.append((part, table, layout, sheet.separator, ambiguity))

    # A day's file may not show the order of its dates, where the next week's does.
    orders: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        orders[_stem_of(part.title)] |= {one.date_order for one in part.series if one.date_order}
    for part, table, layout, separator, refusal_of_dates in ambiguous:
        shown = orders[_stem_of(part.title)]
        if len(shown) != 1:
            raise refusal_of_dates
        part.read(table, layout, replace(hints, date_order=min(shown)), separator, findings)
        findings.add(f"Read the dates of {{}} file(s) as {min(shown)}, like those of the same name", part.name)
    return parts


def _layouts(
    source: Source, hints: Hints, findings: Findings, second_symbol: str | None
) -> Iterator[tuple[FoundSheet, Layout]]:
    """Yield the sheets that hold candles, and refuse a source that has none."""
    refusals, lone_series = [], []
    has_candles = False
    for found in open_sheets(source, hints):
        name = found.sheet.name
        if found.is_own_output and found.has_siblings:
            findings.add("Skipped {} table(s) of forecasts, features or tokens that lmtrain wrote", name)
            refusals.append(UserError(f"{name} holds what lmtrain wrote, and no file beside it holds candles."))
            continue
        if found.is_own_output:
            findings.add("Read {} table(s) of forecasts that lmtrain wrote, which are not real candles", name)
        try:
            layout = find_layout(found.sheet, hints, second_symbol)
        except UserError as refusal:
            refusals.append(_skip(found, refusal, findings))
            continue
        if layout.is_one_series and found.symbol is None:
            lone_series.append((found, layout))
        else:
            has_candles = True
            yield found, layout
    if not has_candles and not lone_series:
        raise refusals[0]
    for found, layout in lone_series:
        if has_candles:  # beside candles, it is as likely to be their earnings or their interest
            problem = "has one column of numbers, beside files of candles. If it is a price, name it close"
            _skip(found, NoCandles(f"{found.sheet.name} {problem}. If not, move the file."), findings)
        else:
            yield found, layout


def _skip(found: FoundSheet, refusal: UserError, findings: Findings) -> UserError:
    """Pass over a file of notes. Among JSON files, that is any without candles, such as a list of splits."""
    is_metadata = found.sheet.form == "JSON" and not set(PRICES) & set(map(role_of, found.sheet.head[0]))
    if not (found.may_be_notes and (isinstance(refusal, NoCandles) or (is_metadata and any(found.sheet.head[0])))):
        raise refusal
    if any(map(any, found.sheet.head)):
        findings.add("Skipped {} file(s) or sheet(s) without candles", found.sheet.name)
    return refusal


def _name_symbols(parts: list[_Part], source: Source, hints: Hints) -> None:
    tabs = defaultdict(set)
    for part in parts:
        tabs[part.title].add(part.tab)
    titles, nameless = [], []
    for part in parts:
        first = part.series[0]
        if part.symbol is not None:
            if len(part.series) > 1 or ("symbol" in first.candles and first.candles["symbol"].nunique() > 1):
                raise UserError(f"{part.name} holds several symbols. Give it by itself, and not under a symbol's key.")
            first.candles["symbol"] = part.symbol
            first.origins["symbol"] = "its key"
        elif "symbol" not in first.candles:
            if not part.tab or len(tabs[part.title]) == 1:
                titles.append(part.title)
            else:
                titles.append(f"{part.title}/{part.tab}" if len(tabs) > 1 else part.tab)
            nameless.append(first)
    whole = _name_of_whole(Path(source).absolute()) if is_path(source) else "series"
    for one, symbol in zip(nameless, _symbols_for(titles, [one.candles for one in nameless], whole), strict=True):
        one.candles["symbol"] = pd.Series([hints.symbol or symbol]).repeat(len(one.candles)).array
        one.origins["symbol"] = "the setting" if hints.symbol else "the name of the file or sheet"


def _name_of_whole(path: Path) -> str:
    """Return the name of the folder or archive, for files whose own names are just dates."""
    return next(place for place in (path, *path.parents) if place.exists()).stem or "series"


def _stem_of(title: str) -> str:
    """Strip dates and part numbers: `BTCUSDT-1m-2025-01-01` gives `BTCUSDT-1m`, and `AAPL (2)` gives `AAPL`."""
    return _PIECE.sub("", title).strip("-_. /")


def _symbols_for(titles: list[str], candles: list[pd.DataFrame], fallback: str) -> list[str]:
    """Name each file's symbol. Files share one if their names have one stem and their candles never clash."""
    symbols = list(titles)
    groups = defaultdict(list)
    for number, title in enumerate(titles):
        groups[_stem_of(title)].append(number)
    for stem, numbers in groups.items():
        in_order = sorted((candles[number] for number in numbers), key=lambda part: part["timestamps"].min())
        if len({titles[number] for number in numbers}) > 1 and all(map(_continues, pairwise(in_order))):
            for number in numbers:
                symbols[number] = stem or fallback
    return symbols


def _continues(pair: tuple[pd.DataFrame, pd.DataFrame]) -> bool:
    start = pair[1]["timestamps"].min()
    end = min(part["timestamps"].max() for part in pair)
    if start > end:
        return True
    shared = pd.concat([part.loc[part["timestamps"].between(start, end), ["timestamps", "open"]] for part in pair])
    return len(shared.drop_duplicates(keep=False)) <= 0.05 * len(shared)  # by the open, which a later download keeps


def describe(reading: Reading) -> str:
    """Say which column became which, what each symbol spans, and what was dropped or doubted."""
    candles, findings = reading.candles, reading.findings
    lines = _describe_sheets(reading.sheets)
    by_symbol = candles.groupby("symbol", sort=False)["timestamps"]
    rows = [
        {
            "symbol": symbol,
            "candles": f"{len(times):,}",
            "period": _period(times),
            "from": times.iloc[0],
            "to": times.iloc[-1],
        }
        for _, (symbol, times) in zip(range(_MOST_SYMBOLS), by_symbol, strict=False)
    ]
    lines += [pd.DataFrame(rows).astype(str).to_string(index=False)]
    if by_symbol.ngroups > _MOST_SYMBOLS:
        lines += [f"and {by_symbol.ngroups - _MOST_SYMBOLS:,} more symbols"]
    zone = candles["timestamps"].dt.tz
    times = f"in {zone}" if zone else "as written"
    lines += ["", f"Candles: {len(candles):,}. Rows dropped: {findings.dropped:,}. Times are {times}."]
    lines += [f"Warning: {line}" for line in findings.lines()]
    return "\n".join("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in line) for line in lines)


def _describe_sheets(sheets: list[dict]) -> list[str]:
    """Describe how each sheet was read. Those that were read alike share a description."""
    alike: dict[tuple, dict[str, None]] = {}
    for sheet in sheets:
        columns = [f"  {role:11}<- {sheet['origins'][role]}" for role in COLUMNS]
        if sheet["unused"]:
            columns.append(f"  not used: {', '.join(sheet['unused'])[:300]}")
        alike.setdefault((sheet["form"], *columns), {})[sheet["name"]] = None
    lines = []
    for (form, *columns), (first, *others) in alike.items():
        more = f" and {len(others):,} more" if others else ""
        lines += [f"{first}{more}: {form}", *columns, ""]
    return lines


def _period(times: pd.Series) -> str:
    step = period(times.array.asi8, np.ones(len(times) - 1, bool))
    return "" if step is None else period_in_words(step)


def period_in_words(microseconds: int) -> str:
    seconds = microseconds / 1e6
    unit, length = next((item for item in _UNITS.items() if seconds >= 0.92 * item[1]), ("second", 1))
    count = round(seconds / length) if length >= _UNITS["month"] else round(seconds / length, 3)
    return f"1 {unit}" if count == 1 else f"{count:g} {unit}s"
