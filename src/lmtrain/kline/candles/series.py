"""One sheet's candles, typed, and under their usual names."""

from dataclasses import dataclass

import pandas as pd

from lmtrain.core.errors import UserError
from lmtrain.kline.candles import evidence
from lmtrain.kline.candles.findings import Findings
from lmtrain.kline.candles.hints import Hints, setting
from lmtrain.kline.candles.layout import Layout, Places
from lmtrain.kline.candles.names import CHANNELS, PRICES, role_of
from lmtrain.kline.candles.numbers import read_numbers
from lmtrain.kline.candles.table import Table
from lmtrain.kline.candles.times import UnsettledDates, read_times

_BLANK = "Dropped {} row(s) with a blank price"


@dataclass
class Series:
    candles: pd.DataFrame  # by row number; without a symbol where the sheet names none
    origins: dict[str, str]  # in words, where each column came from
    unused: list[str]
    date_order: str | None  # where it took all the dates to tell


def read_series(table: Table, layout: Layout, hints: Hints, separator: str | None, findings: Findings) -> list[Series]:
    """One, or one for each symbol that the header names."""
    findings.add("Kept {} row(s) with fewer cells than the header", table.name, table.short_rows)
    table = _without_notes(table, layout, findings)
    found = []
    for symbol, places in layout.series.items():
        part = _with_prices(table, [places[role] for role in PRICES if role in places], findings)
        if not part.cells.empty:
            found.append(_series(part, layout, places, symbol, hints, separator, findings))
    if not found:
        raise UserError(f"{table.name} holds no candles: no row has all of a time, open, high, low and close.")
    return found


def _without_notes(table: Table, layout: Layout, findings: Findings) -> Table:
    """Empty rows go unsaid. A note, a total or a second header has no digit in place of a time."""
    place = layout.times[0]
    timeless = ~table.text(place).str.contains(r"\d") if table.is_text(place) else table.cells[place].isna()
    if not timeless.any():
        return table
    odd = table.keeping(timeless)
    numbers = sum(odd.text(place).str.match(r"\W*\d") for place in layout.numbers)
    is_last = timeless[::-1].cummin()[odd.cells.index] & ~odd.blank(place)
    odd.refuse((numbers >= len(PRICES)) & ~is_last, place, "is not a time. Correct it or remove the row")
    for role, place in next(iter(layout.series.values())).items():
        other = odd.text(place).map(role_of).isin({*CHANNELS} - {role}) & (odd.text(place) != table.labels[place])
        odd.refuse(other, place, "starts a table with other columns. Give each table a file of its own")
    findings.add("Left out {} row(s) of text without a time", table.name, odd.cells.index[~odd.empty_rows()])
    return table.keeping(~timeless)


def _with_prices(table: Table, prices: list[int], findings: Findings) -> Table:
    if not prices:
        return table
    blank = pd.concat([table.blank(place) for place in prices], axis=1).any(axis=1)
    if all(map(table.is_text, prices)):  # as "closed", in each of them
        blank |= ~pd.concat([table.text(place).str.contains(r"\d") for place in prices], axis=1).any(axis=1)
    findings.add(_BLANK, table.name, table.cells.index[blank])
    return table.keeping(~blank)


def _series(
    table: Table,
    layout: Layout,
    places: Places,
    symbol: str | None,
    hints: Hints,
    separator: str | None,
    findings: Findings,
) -> Series:
    times, time_places, order = _times(table, layout, hints, findings)
    columns = {"timestamps": times}
    origins = {"timestamps": " + ".join(map(table.label, time_places)) + (f" ({order})" if order else "")}
    if symbol is not None:
        columns["symbol"], origins["symbol"] = pd.Series(symbol, times.index), "the header"
    elif layout.symbol is not None:
        columns["symbol"], origins["symbol"] = table.symbols(layout.symbol), table.label(layout.symbol)

    numbers = read_numbers(table, sorted({*places.values(), *layout.undecided}), hints.decimal, separator)
    if layout.undecided or "close" not in places:
        keys = pd.DataFrame({"symbol": columns.get("symbol", ""), "timestamps": times})
        places = evidence.settle(table, numbers, keys, places, layout.undecided)
    if "tick_volume" in places and not ("volume" in places and numbers[places["volume"]].any()):
        places = places | {"volume": places["tick_volume"]}  # currencies have no other
    places = {role: places[role] for role in CHANNELS if role in places and numbers[places[role]].notna().any()}
    origins |= {role: table.label(place) for role, place in places.items()}
    candles = pd.DataFrame(columns | {role: numbers[place] for role, place in places.items()}, copy=False)
    if (blank := candles[PRICES].isna().any(axis=1)).any():  # without a header, the prices were not known before
        findings.add(_BLANK, table.name, candles.index[blank])
        candles = candles[~blank]

    used = {*places.values(), *time_places, layout.symbol}
    others = {place for other in layout.series.values() for place in other.values()} if symbol is not None else set()
    unused = [table.label(place) for place in range(len(table.labels)) if place not in used | others]
    return Series(_with_volumes(candles, origins, table.name, findings), origins, [*dict.fromkeys(unused)], order)


def _with_volumes(candles: pd.DataFrame, origins: dict[str, str], name: str, findings: Findings) -> pd.DataFrame:
    """By Kronos's rules for the channels that are missing."""
    if "volume" not in candles:
        findings.add("Volume and amount are 0 in {} file(s) with no column of volume", name)
        origins |= dict.fromkeys(("volume", "amount"), "none, so 0")
        return candles.assign(volume=0.0, amount=0.0)
    if (blank := candles["volume"].isna()).any():
        findings.add("Kept {} row(s) with a blank volume, as 0", name, candles.index[blank])
        candles = candles.fillna({"volume": 0.0})
    if "amount" in candles and not (blank := candles["amount"].isna()).any():
        return candles
    estimate = candles["volume"] * (sum(candles[price] for price in PRICES) / len(PRICES))
    if "amount" not in candles:
        origins["amount"] = "volume times the mean price"
        return candles.assign(amount=estimate)
    findings.add("Kept {} row(s) with a blank amount, as volume times the mean price", name, candles.index[blank])
    return candles.fillna({"amount": estimate})


def _times(table: Table, layout: Layout, hints: Hints, findings: Findings) -> tuple[pd.Series, list[int], str | None]:
    """Of several columns that give the time, the one that says most."""
    read, errors = {}, {}
    for place in layout.times:
        try:
            read[place] = read_times(table, place, layout.clock, hints.date_order)
        except UserError as error:
            errors[place] = error
    if not read:
        raise errors[layout.times[0]]

    def detail(place: int) -> tuple[int, bool, bool]:
        times = read[place][0]
        return times.nunique(), bool((times != times.dt.normalize()).any()), times.dt.tz is not None

    details = {place: detail(place) if len(read) > 1 else () for place in read}
    best = max(read, key=details.__getitem__)
    times, order = read[best]
    for place in read.keys() - {best}:
        apart = (read[place][0].dt.tz_localize(None) - times.dt.tz_localize(None)).abs()
        differs = apart > pd.Timedelta(days=0 if details[place] == details[best] else 2)
        remedy = setting("columns", f"time={best + 1}")
        table.refuse(
            differs, place, f"differs from {table.label(best)}, and either could be the time. Choose: {remedy}"
        )
    if failed := [error for error in errors.values() if not isinstance(error, UnsettledDates)]:
        if times.is_unique or layout.symbol is not None:
            findings.add("Passed over a column of times that cannot be read, in {} file(s)", str(failed[0]).rstrip("."))
        else:
            raise failed[0]
    return times, [best] if layout.clock is None else [best, layout.clock], order
