"""A person's candles as one clean table."""

import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lmtrain.errors import UserError, refuses_unknown_options
from lmtrain.files.compression import read_errors
from lmtrain.kline.candles.cleaning import Cleaner, TooManyClashes
from lmtrain.kline.candles.findings import Findings
from lmtrain.kline.candles.header import NoCandles
from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.joining import stem_of, symbols_for
from lmtrain.kline.candles.layout import Layout, find_layout
from lmtrain.kline.candles.names import COLUMNS, PRICES, role_of
from lmtrain.kline.candles.series import Series, read_series
from lmtrain.kline.candles.sources import FoundSheet, Source, is_path, open_sheets
from lmtrain.kline.candles.table import Table
from lmtrain.kline.candles.times import AmbiguousDates, in_timezone

log = logging.getLogger(__name__)

_MOST_TRIES = 4


@dataclass
class Reading:
    candles: pd.DataFrame  # symbol by symbol and oldest first, indexed by each candle's place in the source
    findings: Findings
    sheets: list[dict[str, Any]]  # each one's `name`, `form`, `origins` and `unused`
    clashes: int = 0  # candles that were dropped for another one at the same time

    def log_and_get_candles(self) -> pd.DataFrame:
        """Log the findings as warnings, and return the candles."""
        for line in self.findings.lines():
            log.warning(line)
        if unused := [*dict.fromkeys(name[:30] for sheet in self.sheets for name in sheet["unused"])]:
            more = f" and {len(unused) - 12:,} more" if len(unused) > 12 else ""
            log.warning(f"Columns that are not used: {', '.join(map(repr, unused[:12]))}{more}.")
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
    adjust: bool = False,
) -> pd.DataFrame:
    """Read candles as they were downloaded into one clean table.

    The keywords say how to read an ambiguous file. A refusal names the one that it needs.

    Args:
        path: A file, a folder, a glob or a list of them; a pandas, polars or Arrow table; ccxt's list of rows; or a
            dict from each symbol to one of those.
        columns: The columns by name or number, as `close=Last,volume=6`, or every column's role in order, with `-`
            to skip one.
        date_order: `dmy`, `mdy` or `ymd`.
        decimal: The decimal mark, `point` or `comma`.
        encoding: The text encoding, such as `big5`.
        symbol: The symbol of files that name none.
        timezone: The market's own zone, such as `America/New_York`, for epochs and for times with an offset.
        adjust: Whether to scale all prices as the column `Adj Close` scales the close.

    Returns:
        A table of `symbol`, `timestamps`, `open`, `high`, `low`, `close`, `volume` and `amount`, symbol by symbol and
        oldest first.

    Example:
        >>> read_candles("download.csv", date_order="dmy").tail()
    """
    return (
        read(path, Hints(columns, date_order, decimal, encoding, symbol, timezone, adjust))
        .log_and_get_candles()
        .reset_index(drop=True)
    )


def read(source: Source, hints: Hints) -> Reading:
    """Read a source's candles, with the findings and a description of each sheet.

    Where one symbol has several candles at a time, a second column may be part of it, as an exchange is. It is tried
    on all files at once, so that a symbol has one name throughout.
    """
    spare: dict[str, bool] = {}
    try:
        reading, refusal = _read(source, hints, spare), None
    except TooManyClashes as error:
        refusal = error
    for column in sorted(spare, key=lambda column: not spare[column])[:_MOST_TRIES]:
        if refusal or (reading.clashes and spare[column]):
            with suppress(UserError):
                other = _read(source, hints, {}, second_symbol=column)
                has_histories = other.candles["symbol"].nunique() <= len(other.candles) / 2
                if (spare[column] or has_histories) if refusal else other.clashes < reading.clashes / 2:
                    return other
    if refusal:
        raise refusal
    return reading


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
    names, starts = [part.name for part, _ in series], np.cumsum([0, *(len(one.candles) for _, one in series)])
    candles, is_one_sheet = pd.concat([one.candles[COLUMNS] for _, one in series]), len(parts) == 1
    del parts, series  # they hold a second copy of the candles
    cleaner = Cleaner(candles, names, starts, findings)
    candles = cleaner.cleaned()
    candles = candles.assign(timestamps=in_timezone(candles["timestamps"], hints.timezone))
    return Reading(candles if is_one_sheet else candles.reset_index(drop=True), findings, sheets, cleaner.clashes)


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
    parts, ambiguous, refusals = [], [], []
    for found in open_sheets(source, hints):
        sheet = found.sheet
        if found.is_own_output and found.has_siblings:
            findings.add("Skipped {} table(s) of forecasts, features or tokens that lmtrain wrote", sheet.name)
            refusals.append(UserError(f"{sheet.name} holds what lmtrain wrote, and no file beside it holds candles."))
            continue
        if found.is_own_output:
            findings.add("Read {} table(s) of forecasts that lmtrain wrote, which are not real candles", sheet.name)
        try:
            layout = find_layout(sheet, hints, second_symbol)
        except UserError as refusal:
            refusals.append(_skip(found, refusal, findings))
            continue
        spare |= layout.spare_words
        with read_errors(sheet.name, pa.ArrowException):
            table = sheet.table(layout.header.first_row, layout.header.labels, layout.texts, layout.numbers)
        parts.append(part := _Part(sheet.name, sheet.form, found.title, found.tab, found.symbol))
        try:
            part.read(table, layout, hints, sheet.separator, findings)
        except AmbiguousDates as ambiguity:
            ambiguous.append((part, table, layout, sheet.separator, ambiguity))
    if not parts:
        raise refusals[0]

    # A day's file may not show the order of its dates, where the next week's does.
    orders: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        orders[stem_of(part.title)] |= {one.date_order for one in part.series if one.date_order}
    for part, table, layout, separator, refusal_of_dates in ambiguous:
        if len(shown := orders[stem_of(part.title)]) != 1:
            raise refusal_of_dates
        part.read(table, layout, replace(hints, date_order=min(shown)), separator, findings)
        findings.add(f"Read the dates of {{}} file(s) as {min(shown)}, like those of the same name", part.name)
    return parts


def _skip(found: FoundSheet, refusal: UserError, findings: Findings) -> UserError:
    """Pass over a file of notes. Among JSON files, that is any without candles, such as a list of splits."""
    is_metadata = found.sheet.form == "JSON" and not {*PRICES} & {*map(role_of, found.sheet.head[0])}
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
            first.candles["symbol"], first.origins["symbol"] = part.symbol, "its key"
        elif "symbol" not in first.candles:
            by_tab = part.tab and len(tabs[part.title]) > 1
            titles.append(f"{part.title}/" * (len(tabs) > 1) + str(part.tab) if by_tab else part.title)
            nameless.append(first)
    whole = _name_of_whole(Path(source).absolute()) if is_path(source) else "series"
    for one, symbol in zip(nameless, symbols_for(titles, [one.candles for one in nameless], whole), strict=True):
        one.candles["symbol"] = pd.Series([hints.symbol or symbol]).repeat(len(one.candles)).array
        one.origins["symbol"] = "the setting" if hints.symbol else "the name of the file or sheet"


def _name_of_whole(path: Path) -> str:
    """Return the name of the folder or archive, for files whose own names are just dates."""
    return next(place for place in (path, *path.parents) if place.exists()).stem or "series"
