"""One sheet's candles, typed, and under their usual names."""

from dataclasses import dataclass

import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.candles import evidence
from lmtrain.kline.candles.findings import Findings
from lmtrain.kline.candles.hints import IF_PRESENT, Hints, setting
from lmtrain.kline.candles.layout import ADJUSTED, Layout, RoleColumns
from lmtrain.kline.candles.names import CHANNELS, PRICES, role_of
from lmtrain.kline.candles.numbers import read_numbers
from lmtrain.kline.candles.symbols import read_symbols
from lmtrain.kline.candles.table import Table
from lmtrain.kline.candles.time_columns import read_time_columns

_BLANK = "Dropped {} row(s) with a blank price"
_TOTAL, _TOTAL_ROWS = r"(?i)(grand )?(total|sum|average|avg|mean|合计|总计|平均)", 3


@dataclass
class Series:
    candles: pd.DataFrame  # by row number; without a symbol where the sheet names none
    origins: dict[str, str]  # in words, where each column came from
    unused: list[str]
    date_order: str | None  # where it took all the dates to tell


def read_series(table: Table, layout: Layout, hints: Hints, separator: str | None, findings: Findings) -> list[Series]:
    """Read a sheet as one series, or as one for each symbol that its header names."""
    findings.add("Kept {} row(s) with fewer cells than the header", table.name, table.short_rows)
    table = _without_notes(table, layout, findings)
    found = []
    for symbol, cols in layout.series.items():
        part = _with_prices(table, [cols[role] for role in PRICES if role in cols], findings)
        if not part.cells.empty:
            found.append(_series(part, layout, cols, symbol, hints, separator, findings))
    if not found:
        raise UserError(f"{table.name} holds no candles: no row has all of a time, open, high, low and close.")
    return found


def _without_notes(table: Table, layout: Layout, findings: Findings) -> Table:
    """Drop empty rows, and notes, totals and repeated headers, which have no digit in place of a time."""
    col = layout.times[0]
    timeless = ~table.text(col).str.contains(r"\d") if table.is_text(col) else table.cells[col].isna()
    last_rows = table.cells.index[-_TOTAL_ROWS:]
    if table.is_text(col):
        timeless[last_rows] |= table.text(col)[last_rows].str.match(_TOTAL)  # as "Total (22 days)"
    if not timeless.any():
        return table
    odd = table.filtered(timeless)
    numbers = sum(odd.text(col).str.match(r"\W*\d") for col in layout.numbers)
    is_last = timeless[::-1].cummin()[odd.cells.index] & (~odd.blank(col) | odd.cells.index.isin(last_rows))
    odd.refuse((numbers >= len(PRICES)) & ~is_last, col, "is not a time. Correct it or remove the row")
    for role, col in next(iter(layout.series.values())).items():
        other = odd.text(col).map(role_of).isin({*CHANNELS} - {role}) & (odd.text(col) != table.labels[col])
        odd.refuse(other, col, "starts a table with other columns. Give each table a file of its own")
    findings.add("Left out {} row(s) of text without a time", table.name, odd.cells.index[~odd.empty_rows()])
    return table.filtered(~timeless)


def _with_prices(table: Table, prices: list[int], findings: Findings) -> Table:
    if not prices:
        return table
    blank = pd.concat([table.blank(col) for col in prices], axis=1).any(axis=1)
    if all(map(table.is_text, prices)):  # as "closed", in each of them
        blank |= ~pd.concat([table.text(col).str.contains(r"\d") for col in prices], axis=1).any(axis=1)
    findings.add(_BLANK, table.name, table.cells.index[blank])
    return table.filtered(~blank)


def _series(
    table: Table,
    layout: Layout,
    cols: RoleColumns,
    symbol: str | None,
    hints: Hints,
    separator: str | None,
    findings: Findings,
) -> Series:
    times, time_cols, order = read_time_columns(table, layout, hints, findings)
    columns = {"timestamps": times}
    origins = {"timestamps": " + ".join(map(table.label, time_cols)) + (f" ({order})" if order else "")}
    if symbol is not None:
        columns["symbol"], origins["symbol"] = pd.Series(symbol, times.index), "the header"
    elif layout.symbols and (symbols := read_symbols(table, layout.symbols, layout.is_symbol_named)) is not None:
        columns["symbol"], origins["symbol"] = symbols, " + ".join(map(table.label, layout.symbols))

    numbers = read_numbers(table, sorted({*cols.values(), *layout.undecided}), hints.decimal, separator)
    if layout.undecided or "close" not in cols:
        keys = pd.DataFrame({"symbol": columns.get("symbol", ""), "timestamps": times})
        cols = evidence.infer_roles(table, numbers, keys, cols, layout.undecided)
    if "tick_volume" in cols and not ("volume" in cols and numbers[cols["volume"]].any()):
        cols = cols | {"volume": cols["tick_volume"]}  # currencies have no other
    cols = {role: cols[role] for role in (*CHANNELS, ADJUSTED) if role in cols and numbers[cols[role]].notna().any()}
    origins |= {role: table.label(col) for role, col in cols.items()}
    candles = pd.DataFrame(columns | {role: numbers[col] for role, col in cols.items()}, copy=False)
    if "open" not in cols:
        findings.add("Open, high and low are the close in {} file(s) with closes alone", table.name)
        origins |= dict.fromkeys(PRICES[:3], "none, so the close")
        candles = candles.assign(**dict.fromkeys(PRICES[:3], candles["close"]))
    blank = candles[candles.columns.intersection([*PRICES, ADJUSTED])].isna().any(axis=1)
    if blank.any():  # without a header, the prices were not known before
        findings.add(_BLANK, table.name, candles.index[blank])
        candles = candles[~blank]

    used = {*cols.values(), *time_cols, *layout.symbols * ("symbol" in columns)}
    others = {col for other in layout.series.values() for col in other.values()} if symbol is not None else set()
    unused = [table.label(col) for col in range(len(table.labels)) if col not in used | others]
    candles = _with_volumes(candles, origins, table.name, findings)
    if hints.adjust:
        candles = _adjusted(candles, origins, table.name, is_needed=hints.adjust != IF_PRESENT)
    return Series(candles, origins, [*dict.fromkeys(unused)], order)


def _adjusted(candles: pd.DataFrame, origins: dict[str, str], name: str, is_needed: bool) -> pd.DataFrame:
    """Scale each candle's prices so that its close is the adjusted one. Volume and amount stay as they were traded."""
    if ADJUSTED not in candles and is_needed:
        raise UserError(
            f"{name} has no column Adj Close to adjust the prices by. Leave out {setting('adjust', 'true')}."
        )
    if ADJUSTED not in candles:
        return candles
    origins |= {role: f"{origins[role]}, adjusted by {origins[ADJUSTED]}" for role in PRICES}
    prices = candles[PRICES].div(candles["close"], axis=0).mul(candles[ADJUSTED], axis=0)
    return candles.assign(**prices.where(candles["close"] != 0, candles[PRICES]))  # a halt stays one


def _with_volumes(candles: pd.DataFrame, origins: dict[str, str], name: str, findings: Findings) -> pd.DataFrame:
    """Fill in a missing volume or amount by Kronos's rules."""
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
