"""One sheet's candles, typed, and under their usual names.

What the header left open is settled here by the values: which of several times stamps a candle, and which of the
nameless numbers are the prices and the volume.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.candles.adjusting import read_ratios
from lmtrain.kline.candles.cleaning import Findings
from lmtrain.kline.candles.hints import HEADER, Hints, setting
from lmtrain.kline.candles.layout import Layout, RoleColumns
from lmtrain.kline.candles.names import (
    ADJUSTED,
    CHANNELS,
    PRICES,
    SPLIT,
    is_end,
    is_setting,
    is_start,
    is_total,
    is_venue,
    name_of,
    role_of,
    words_of,
)
from lmtrain.kline.candles.table import Table, read_numbers
from lmtrain.kline.candles.times import AmbiguousDates, read_times

_BLANK = "Dropped {} row(s) with a blank price"
_TOTAL_ROWS = 3  # at the end of a sheet, which may hold totals
_MINUTES = {"1", "5", "15", "30", "60", "240", "1440"}  # the usual intervals

_EVIDENCE_ROWS = 5000
_NEARLY_ALL = 0.95
_ONE_WAY_ROWS = 20  # real candles do not all rise, or all fall, for longer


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
    if layout.is_one_series:
        findings.add("Took the only column of numbers for the close in {} file(s)", table.name)
    found = []
    for symbol, cols in layout.series.items():
        part = _with_prices(table, [cols[role] for role in PRICES if role in cols], findings)
        if not part.cells.empty:
            found.append(_series(part, layout, cols, symbol, hints, separator, findings))
    if not found:
        raise UserError(f"{table.name} holds no candles: no row has both a time and its prices.")
    return found


def _without_notes(table: Table, layout: Layout, findings: Findings) -> Table:
    """Drop empty rows, and notes, totals and repeated headers, which have no digit in place of a time."""
    col = layout.times[0]
    timeless = ~table.text(col).str.contains(r"\d") if table.is_text(col) else table.cells[col].isna()
    last_rows = table.cells.index[-_TOTAL_ROWS:]
    if table.is_text(col):
        timeless[last_rows] |= table.text(col)[last_rows].map(is_total).astype(bool)
    if not timeless.any():
        return table
    odd = table.filtered(timeless)
    numbers = sum(odd.text(col).str.match(r"\W*\d") for col in layout.numbers)
    is_last = timeless[::-1].cummin()[odd.cells.index] & (~odd.blank(col) | odd.cells.index.isin(last_rows))
    odd.refuse((numbers >= len(PRICES)) & ~is_last, col, "is not a time. Correct it or remove the row")
    for role, col in next(iter(layout.series.values())).items():
        other = odd.text(col).map(role_of).isin(set(CHANNELS) - {role}) & (odd.text(col) != table.labels[col])
        odd.refuse(other, col, "starts a table with other columns. Give each table a file of its own")
    findings.add("Left out {} row(s) of text without a time", table.name, odd.cells.index[~odd.empty_rows()])
    return table.filtered(~timeless)


def _with_prices(table: Table, prices: list[int], findings: Findings) -> Table:
    if not prices:
        return table
    blank = pd.concat([table.blank(col) for col in prices], axis=1).any(axis=1)
    if all(map(table.is_text, prices)):  # as "closed", in each of them
        blank |= ~pd.concat([table.text(col).str.contains(r"\d") for col in prices], axis=1).any(axis=1)
    findings.add(_BLANK, table.name, table.cells.index[blank], dropped=True)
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
    times, time_cols, order = _read_time_columns(table, layout, hints, findings)
    columns = {"timestamps": times}
    origins = {"timestamps": " + ".join(map(table.label, time_cols)) + (f" ({order})" if order else "")}
    if symbol is not None:
        columns["symbol"] = pd.Series(symbol, times.index)
        origins["symbol"] = "the header"
    elif layout.symbols:
        symbols = _read_symbols(table, layout.symbols, layout.is_symbol_named)
        if symbols is not None:
            columns["symbol"] = symbols
            origins["symbol"] = " + ".join(map(table.label, layout.symbols))

    plain = {col for role, col in (cols | layout.covariates).items() if role != SPLIT}
    numbers = read_numbers(table, sorted({*plain, *layout.undecided}), hints.decimal, separator)
    if SPLIT in cols:
        numbers[cols[SPLIT]] = read_ratios(table, cols[SPLIT])
    if layout.undecided or "close" not in cols:
        keys = pd.DataFrame({"symbol": columns.get("symbol", ""), "timestamps": times})
        cols = _infer_roles(table, numbers, keys, cols, layout.undecided)
    if "tick_volume" in cols and not ("volume" in cols and numbers[cols["volume"]].any()):
        cols = cols | {"volume": cols["tick_volume"]}  # currencies have no other
    roles = (*CHANNELS, ADJUSTED, SPLIT)
    cols = {role: cols[role] for role in roles if role in cols and numbers[cols[role]].notna().any()}
    cols |= layout.covariates
    origins |= {role: table.label(col) for role, col in cols.items()}
    if symbol is not None and origins.get("close") == symbol:
        origins["close"] = "the column of each symbol"
    candles = pd.DataFrame(columns | {role: numbers[col] for role, col in cols.items()}, copy=False)
    if "open" not in cols:
        findings.add("Open, high and low are the close in {} file(s) with closes alone", table.name)
        origins |= dict.fromkeys(PRICES[:3], "none, so the close")
        candles = candles.assign(**dict.fromkeys(PRICES[:3], candles["close"]))
    needed = PRICES if hints.repair else [*PRICES, ADJUSTED]
    blank = candles[candles.columns.intersection(needed)].isna().any(axis=1)
    if blank.any():  # without a header, the prices were not known before
        findings.add(_BLANK, table.name, candles.index[blank], dropped=True)
        candles = candles[~blank]

    used = {*cols.values(), *time_cols}
    if "symbol" in columns:
        used.update(layout.symbols)
    others = {col for other in layout.series.values() for col in other.values()} if symbol is not None else set()
    unused = [table.label(col) for col in range(len(table.labels)) if col not in used | others]
    candles = _with_volumes(candles, origins, table.name, findings)
    adjusters = " and ".join(origins[role] for role in (ADJUSTED, SPLIT) if role in origins)
    if adjusters:
        origins |= {role: f"{origins[role]}, adjusted by {adjusters}" for role in PRICES}
    if ADJUSTED in candles and not hints.repair:
        candles = _at_adjusted_close(candles)
    return Series(candles, origins, list(dict.fromkeys(unused)), order)


def _read_symbols(table: Table, cols: list[int], is_named: bool) -> pd.Series | None:
    """Return each row's symbol, or None where one column repeats a value that is none."""
    if len(cols) > 1:
        first, *others = (table.symbols(col, may_be_blank=True) for col in cols)
        joined = first.str.cat(pd.concat(others, axis=1), sep=".").str.strip(".")
        table.refuse(joined == "", cols[0], "is blank. Fill it in")
        return joined
    symbols = table.symbols(cols[0])
    label = table.labels[cols[0]]
    value = symbols.iloc[0]
    name = name_of(label)
    is_vague = name is None or name.rank > 1 or bool(name.qualifier)  # as Name or Asset, where Ticker is believed
    is_id = value in _MINUTES if name is None else value.isdigit() and not {"name", "coin"}.isdisjoint(words_of(label))
    is_other = is_setting(value) or is_id or (name is None and is_venue(value))
    is_none = not is_named and is_vague and is_other and (symbols == value).all()
    return None if is_none else symbols


def _at_adjusted_close(candles: pd.DataFrame) -> pd.DataFrame:
    """Scale each candle's prices so that its close is the adjusted one. Volume and amount stay as they were traded."""
    prices = candles[PRICES].div(candles["close"], axis=0).mul(candles[ADJUSTED], axis=0)
    return candles.assign(**prices.where(candles["close"] != 0, candles[PRICES]))  # a halt stays one


def _with_volumes(candles: pd.DataFrame, origins: dict[str, str], name: str, findings: Findings) -> pd.DataFrame:
    """Fill in a missing volume or amount by Kronos's rules."""
    if "volume" not in candles:
        findings.add("Volume and amount are 0 in {} file(s) with no column of volume", name)
        origins |= dict.fromkeys(("volume", "amount"), "none, so 0")
        return candles.assign(volume=0.0, amount=0.0)
    blank = candles["volume"].isna()
    if blank.any():
        findings.add("Kept {} row(s) with a blank volume, as 0", name, candles.index[blank])
        candles = candles.fillna({"volume": 0.0})
    if "amount" in candles and candles["amount"].notna().all():
        return candles
    estimate = candles["volume"] * (sum(candles[price] for price in PRICES) / len(PRICES))
    if "amount" not in candles:
        origins["amount"] = "volume times the mean price"
        return candles.assign(amount=estimate)
    blank = candles["amount"].isna()
    findings.add("Kept {} row(s) with a blank amount, as volume times the mean price", name, candles.index[blank])
    return candles.fillna({"amount": estimate})


def _read_time_columns(
    table: Table, layout: Layout, hints: Hints, findings: Findings
) -> tuple[pd.Series, list[int], str | None]:
    """Read the times. Of several columns that give them, take the opening time, and then the most detailed."""
    read, errors = {}, {}
    for col in dict.fromkeys([*layout.times, *layout.starts]):
        try:
            read[col] = read_times(table, col, layout.clock, hints.date_order, keeps_dates=not hints.timezone)
        except UserError as error:
            errors[col] = error
    errors = {col: error for col, error in errors.items() if col in layout.times}
    if read.keys().isdisjoint(layout.times):
        raise errors[layout.times[0]]
    if len(read) > 1:
        read = {col: read[col] for col in _opening_columns({col: one for col, (one, _) in read.items()}, layout)}

    def detail(col: int) -> tuple[int, bool, bool]:
        times = read[col][0]
        return times.nunique(), bool((times != times.dt.normalize()).any()), times.dt.tz is not None

    details = {col: detail(col) if len(read) > 1 else () for col in read}
    best = max(read, key=details.__getitem__)
    times, order = read[best]
    for col in read.keys() - {best}:
        apart = (read[col][0].dt.tz_localize(None) - times.dt.tz_localize(None)).abs()
        differs = apart > pd.Timedelta(days=0 if details[col] == details[best] else 2)
        remedy = setting("columns", f"time={best + 1}")
        table.refuse(differs, col, f"differs from {table.label(best)}, and either could be the time. Choose: {remedy}")
    failed = [error for error in errors.values() if not isinstance(error, AmbiguousDates)]
    if failed:
        if not (times.is_unique or layout.symbols):
            raise failed[0]
        findings.add("Skipped a column of times that cannot be read, in {} file(s)", str(failed[0]).rstrip("."))
    return times, [best] if layout.clock is None else [best, layout.clock], order


def _opening_columns(times: dict[int, pd.Series], layout: Layout) -> list[int]:
    """Leave out each column that trails another one, as the time of the close or of the first trade does."""
    labels = layout.header.names

    def trails(col: int, leader: int) -> bool:
        if col == leader or times[leader].nunique() < 0.9 * times[col].nunique():  # a date, beside the time of day
            return False
        delay = times[col].dt.tz_localize(None) - times[leader].dt.tz_localize(None)
        is_one_zone = (times[col].dt.tz is None) == (times[leader].dt.tz is None)
        is_later = (delay >= pd.Timedelta(0)).all() and (delay > pd.Timedelta(0)).any()
        is_named = is_start(labels[leader])
        offset = pd.Timedelta(hours=0 if is_one_zone else 14)
        is_far = delay.abs().median() > _steps(times[col]).max() + offset  # further than a candle lasts
        if leader not in layout.times and (is_far or not (is_named or is_later)):
            return False
        if _share_on_the_clock(times[leader]) > _share_on_the_clock(times[col]) + 0.5:  # 00:00 beside 23:59:59
            return bool((delay.abs() < pd.Timedelta(days=32)).all())
        # Without names, a time that is at most one candle earlier is the opening, in this zone or in another.
        is_one_candle = not any(labels) and delay.median() <= 1.1 * _steps(times[col]).median()
        is_as_round = _share_on_the_clock(times[leader]) >= _share_on_the_clock(times[col])
        is_evident = is_named or is_end(labels[col]) or (is_one_candle and is_as_round)
        return bool(is_evident and is_later and (is_one_zone or (delay.dt.seconds % 900 > 0).any()))

    leaders = {col: [leader for leader in times if trails(col, leader)] for col in times}
    wanted = {*layout.times, *(leader for col in layout.times for leader in leaders.get(col, []))}
    return [col for col in times if col in wanted and not leaders[col]] or [col for col in times if col in layout.times]


def _steps(times: pd.Series) -> pd.Series:
    return times.drop_duplicates().sort_values().diff()


def _share_on_the_clock(times: pd.Series) -> float:
    """Add the shares of the times that are whole minutes and whole seconds."""
    return float(sum((times == times.dt.floor(unit)).mean() for unit in ("min", "s")))


def _infer_roles(
    table: Table, numbers: pd.DataFrame, keys: pd.DataFrame, known: RoleColumns, undecided: list[int]
) -> RoleColumns:
    """Infer the roles of the undecided columns from their values. `keys` holds each row's symbol and time."""
    rows = keys.iloc[:_EVIDENCE_ROWS].sort_values(list(keys.columns)).index
    numbers = numbers.loc[rows]
    named = "close" in known
    if not named:
        known = known | _infer_prices(table, numbers[undecided], keys.loc[rows, "symbol"])
    others = [col for col in undecided if col not in known.values()]
    volumes = [known["volume"]] if "volume" in known else others
    low, high = (numbers[known.get(role, known["close"])] for role in ("low", "high"))
    for volume, amount in ((volume, amount) for volume in volumes for amount in others if amount != volume):
        price = (numbers[amount] / numbers[volume]).dropna()
        if len(price) and price.between(0.99 * low[price.index], 1.01 * high[price.index]).mean() >= _NEARLY_ALL:
            return {"volume": volume, "amount": amount} | known
    others = [col for col in others if numbers[col].any() and not _counts_up(numbers[col])]
    others = [col for col in others if (numbers[col] < 0).mean() < 0.1]  # a change in price is often negative
    if "volume" in known or not others:
        return known
    if len(others) > 1:  # an average price is no volume
        others = [col for col in others if numbers[col].between(low, high).mean() < _NEARLY_ALL] or others
    # As crypto exchanges write it: an epoch, the prices, a volume in fractions of a coin, and a count of trades.
    is_whole = [bool((numbers[col].dropna() % 1 == 0).all()) for col in others]
    if is_whole == [False, True] and not named and keys["timestamps"].dt.tz is not None:
        others = others[1:] if _moves_with(numbers[others[0]], low) else others[:1]
    if len(others) == 1 and not _moves_with(numbers[others[0]], low):
        return known | {"volume": others[0]}
    remedy = setting("columns", f"volume={others[0] + 1}")
    candidates = " or ".join(map(table.label, others))
    raise UserError(f"{table.name} does not show whether {candidates} is the volume. Say which is: {remedy}.")


def _infer_prices(table: Table, numbers: pd.DataFrame, symbols: pd.Series) -> RoleColumns:
    """Find four adjacent columns in which high and low bound the others, and the open is near the previous close."""
    cols = list(numbers.columns[:50])
    fitting, gaps = [], []
    follows = (symbols == symbols.shift()).to_numpy()[1:]
    for start in range(len(cols) - 3):
        four = numbers[cols[start : start + 4]]
        four = four.where((four != 0).sum(axis=1) > 1)  # a halt shows nothing
        whole = four.notna().all(axis=1)
        top, bottom = four.max(axis=1), four.min(axis=1)
        if not (top / bottom).abs().median() < 2:
            continue
        for open_, high, low, close in permutations(map(int, four.columns)):
            if ((four[high] == top) & (four[low] == bottom))[whole].mean() >= _NEARLY_ALL:
                opens, closes = four[open_].to_numpy(), four[close].to_numpy()
                gap, other_way = np.abs(opens[1:] - closes[:-1])[follows], np.abs(closes[1:] - opens[:-1])[follows]
                wins, losses = (gap < other_way).sum(), (gap > other_way).sum()
                # Four series that keep their order, such as yields, pass the next test in a trend, but never cross.
                is_one_way = len(opens) > _ONE_WAY_ROWS and ((opens > closes).all() or (opens < closes).all())
                if wins - losses > 2 * np.sqrt(wins + losses) and not is_one_way:  # beyond what a coin would do
                    fitting.append({"open": open_, "high": high, "low": low, "close": close})
                    gaps.append(np.nanmean(gap))
    # An average price after the four fits in place of one of them, but less closely.
    if not fitting or min(gaps[1:], default=np.inf) <= gaps[0]:
        raise UserError(
            f"{table.name} has no header that names the prices, and their values show no evident order. "
            f"Add a header, or list the columns, as in {setting('columns', 'time,open,high,low,close,-,volume')}. "
            f"If each column holds the closes of a symbol, give symbol={HEADER} there."
        )
    return fitting[0]


def _counts_up(column: pd.Series) -> bool:
    """Whether the column keeps rising, as a row number or a candle's closing time does."""
    return len(column) > 9 and bool((column.diff() > 0).mean() >= _NEARLY_ALL or (column.diff() == -1).mean() > 0.5)


def _moves_with(column: pd.Series, price: pd.Series) -> bool:
    """Whether the column follows the price, as an adjusted close or an average price does."""
    return min(column.nunique(), price.nunique()) > 9 and column.corr(price) > 0.9
