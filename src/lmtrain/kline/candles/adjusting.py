"""Taking share splits and dividends out of prices, so that the moves which remain are those that a holder had.

A move is real unless there is evidence against it: an adjusted close, a column or a file of splits, or a gap at a round
ratio with volume to match. Only earlier prices are scaled, so each symbol ends at its last traded price.

A `step` is the log of the number of shares that one share becomes, between the candle before and this one.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.names import ADJUSTED, PRICES, SPLIT, is_split_ratio, role_of, words_of
from lmtrain.kline.candles.sources import open_sheets
from lmtrain.kline.candles.table import Table
from lmtrain.kline.candles.times import in_timezone, read_times

FACTOR = "factor"  # a column that holds each candle's prices over those at which it traded

_LARGEST_DIVIDEND = 0.03  # that is believed though the price does not show it
_LEAST_SPLIT = np.log(1.2)  # a smaller step in an adjusted close is a dividend, which leaves the volume as it is
_LEAST_JUMP = np.log(1.3)  # a little under the smallest usual split, of 4 for 3
_ROUND_STEPS = np.log([4 / 3, 3 / 2, 2, 3, 4, 5, 6, 7, 8, 10, 15, 20, 25, 30, 40, 50, 100])
_NEARBY = 20  # candles on each side of a gap, which give the usual range and volume
_RATIO = r"^(\d*\.?\d+(?:e-?\d+)?)(?:\s*(?::|/|-?\s*for\s*-?)\s*(\d*\.?\d+))?$"


class Steps(NamedTuple):
    price: np.ndarray  # of splits and dividends
    shares: np.ndarray  # of splits alone
    is_guessed: np.ndarray  # from the prices and volumes
    is_jump: np.ndarray  # as large as a split, and counted as real for want of evidence
    is_skipped: np.ndarray  # the file of splits lists one that the prices do not show
    is_reversed: np.ndarray  # or one that they show the other way round


def find_steps(candles: pd.DataFrame, listed: pd.DataFrame | None, timezone: str | None) -> Steps:
    """Return the steps at each candle of one symbol. `listed` has its rows of the user's file of splits.

    Rows that only repeat the last close, as in a halt, show no split. One among them shows at the next trade.
    """
    is_repeat = candles[PRICES].eq(candles["close"].shift(), axis=0).all(axis=1) & (candles["volume"] == 0)
    traded = np.flatnonzero(~is_repeat)
    next_trades = np.searchsorted(traded, np.arange(len(candles)))
    in_column = candles[SPLIT].to_numpy() if SPLIT in candles else np.full(len(candles), np.nan)
    in_file = _listed_ratios(candles, listed, timezone)
    ratios = pd.DataFrame({"any": np.where(np.isnan(in_file), in_column, in_file), "listed": in_file})
    ratios = ratios.groupby(next_trades).prod(min_count=1)[: len(traded)]
    is_listed = (ratios["listed"].fillna(1) != 1).to_numpy()
    parts = []
    for of_traded in _steps_of_trades(candles.iloc[traded], ratios["any"].to_numpy(), is_listed):
        parts.append(np.zeros(len(candles), of_traded.dtype))
        parts[-1][traded] = of_traded
    return Steps(*parts)


def _listed_ratios(candles: pd.DataFrame, listed: pd.DataFrame | None, timezone: str | None) -> np.ndarray:
    """Return the ratio that the file of splits gives for each candle, or NaN. The first candle follows no split."""
    if listed is None:
        return np.full(len(candles), np.nan)
    listed = listed.drop_duplicates()
    rows = in_timezone(candles["timestamps"], timezone).dt.tz_localize(None).searchsorted(listed["date"])
    return listed["ratio"][rows > 0].groupby(rows[rows > 0]).prod().reindex(range(len(candles))).to_numpy()


def _steps_of_trades(candles: pd.DataFrame, ratios: np.ndarray, is_listed: np.ndarray) -> Steps:
    close = candles["close"].to_numpy()
    gaps = gaps_of(candles)
    price = np.zeros(len(candles))
    is_stated = np.zeros(len(candles), bool)
    if ADJUSTED in candles:
        steps = _steps_of_adjusted(close, candles[ADJUSTED].to_numpy())
        # A step that the price does not show is a fault of the column, as where two downloads were joined.
        price = np.where(abs(gaps + steps) <= abs(gaps) + _LARGEST_DIVIDEND, steps, 0)
        is_stated |= candles[ADJUSTED].notna().to_numpy()
    shares = np.where(abs(price) > _LEAST_SPLIT, price, 0)

    if SPLIT in candles:
        is_stated |= candles[SPLIT].notna().to_numpy()
    # Some vendors list splits beside prices that are already adjusted, and some write 2 for 1 as 1:2. The gap tells.
    left = gaps + price
    stated = _log_ratios(ratios, np.ones(len(candles)))
    steps = np.where(abs(stated) > _LEAST_SPLIT, -np.sign(left) * abs(stated), stated)  # a small gap may be chance
    steps = np.where((abs(left + steps) < abs(left)) & (shares == 0), steps, 0)
    is_stated |= steps != 0
    is_skipped = is_listed & (steps == 0) & (abs(price - stated) > abs(stated) / 2)
    is_reversed = is_listed & (steps * stated < 0)
    is_partly_explained = is_listed & (steps != 0) & is_jump(left + steps)

    guessed = np.zeros(len(candles))
    for row in np.flatnonzero(~is_stated & (abs(gaps) > _LEAST_SPLIT)).tolist():
        guessed[row] = _guess_step(candles, row, gaps[row])
    is_doubtful = ~is_stated & (guessed == 0) & is_jump(gaps)
    steps += guessed
    return Steps(
        price + steps, shares + steps, guessed != 0, is_doubtful | is_partly_explained, is_skipped, is_reversed
    )


def gaps_of(candles: pd.DataFrame) -> np.ndarray:
    """Return the log of each open over the close before it."""
    return _log_ratios(candles["open"].to_numpy(), np.r_[np.nan, candles["close"].to_numpy()[:-1]])


def is_jump(gaps: np.ndarray) -> np.ndarray:
    return abs(gaps) > _LEAST_JUMP


def factors_of(steps: np.ndarray) -> np.ndarray:
    """Return what each candle is scaled by, for all the steps after it. The last one's factor is 1.

    The last bits of `log` and `exp` differ between processors. They are rounded away, or a run that is moved to
    another machine would take its own candles for changed ones.
    """
    return np.exp(-np.r_[steps[:0:-1].cumsum()[::-1], 0]).astype(np.float32).astype(float)


def as_traded(candles: pd.DataFrame) -> pd.DataFrame:
    """Return the prices before they were adjusted."""
    return candles[PRICES].div(candles[FACTOR].fillna(1), axis=0) if FACTOR in candles else candles[PRICES]


def _log_ratios(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """A ratio with a value that is missing or not positive counts as 1."""
    return np.log(np.divide(above, below, out=np.ones(len(above)), where=(above > 0) & (below > 0)))


def _steps_of_adjusted(close: np.ndarray, adjusted: np.ndarray) -> np.ndarray:
    """Return the changes in the ratio of the adjusted close to the close, but for those that rounding explains."""
    rows = np.flatnonzero((close > 0) & (adjusted > 0))
    steps = np.zeros(len(close))
    close, adjusted = close[rows], adjusted[rows]
    changes = np.diff(np.log(adjusted / close))
    rounding = _last_digit(adjusted) / adjusted / 2 + 1e-5
    steps[rows[1:]] = np.where(abs(changes) > rounding[1:] + rounding[:-1], changes, 0)
    # Dividends all have one sign. A column that often moves the other way does not follow these closes.
    return steps if (steps < 0).sum() <= max(2, len(rows) / 10) else np.zeros_like(steps)


def _last_digit(values: np.ndarray) -> float:
    units = 10.0 ** -np.arange(2, 7)
    return next((unit for unit in units if np.allclose(values / unit, (values / unit).round(), 0, 1e-3)), 0.0)


def _guess_step(candles: pd.DataFrame, row: int, gap: float) -> float:
    """Return the step of the split that explains a gap, or 0 if the gap may be real.

    News of that size brings a wild candle and many times the usual turnover. A split brings an ordinary candle, and
    from then on a volume that is counted in the new shares.
    """
    first = max(0, row - _NEARBY)
    high, low, close, volume = (candles[name].to_numpy() for name in ("high", "low", "close", "volume"))
    usual_volume = np.median(volume[first:row])
    later = volume[row : row + _NEARBY]
    if row < 3 or not (usual_volume > 0 and np.median(later) > 0):
        return 0.0
    ranges = _log_ratios(high[first : row + 1], low[first : row + 1])
    returns = _log_ratios(close[first + 1 : row], close[first : row - 1])
    usual_range = max(np.median(ranges[:-1]), 2 * np.median(abs(returns)))  # closes alone have no range
    volume_change = np.log(np.median(later) / usual_volume)
    if gap > np.log(4) and volume_change < np.log(0.5):  # no real price quadruples overnight while its trade dries up
        return -np.log(np.exp(gap).round())

    size = _ROUND_STEPS[abs(_ROUND_STEPS - abs(gap)).argmin()]
    step = -np.sign(gap) * size
    is_round = abs(gap + step) < np.clip(usual_range, 0.02, 0.05) and size > 5 * usual_range
    is_calm = ranges[-1] <= 4 * usual_range and volume[row] < 2.5 * usual_volume * max(1, np.exp(step))
    # The change in volume must stand out from its noise, and the fewer candles show it, the more of the step it needs.
    noise = np.median(abs(_log_ratios(volume[first:row], np.full(row - first, usual_volume))))
    needed = max(max(size, np.log(2)) * (0.15 + 0.6 / len(later) ** 0.5), 4 * noise / len(later) ** 0.5)
    has_volume = needed < np.sign(step) * volume_change < size + np.log(2)
    return step if is_round and is_calm and has_volume else 0.0


def read_ratios(table: Table, col: int) -> pd.Series:
    """Parse new shares for an old one, as `2`, `0.1`, `3:2` or `3-for-2`. A blank or a 0 is no split."""
    if not table.is_text(col):
        return table.cells[col].astype(float).replace(0, 1).fillna(1)
    parts = table.text(col).str.lower().str.replace(",", ".").str.extract(_RATIO).astype(float)
    ratios = parts[0] / parts[1].fillna(1)
    table.refuse(~np.isfinite(ratios) & ~table.blank(col), col, "is not a split's ratio. Write 2 for 1 as 2 or 2:1")
    return ratios.replace(0, 1).fillna(1)


def read_listed_splits(hints: Hints, symbols: list[str]) -> dict[str, pd.DataFrame]:
    """Return each symbol's `date` and `ratio` from the user's file of splits."""
    if not hints.splits:
        return {}
    parts = []
    for found in open_sheets(hints.splits, Hints()):
        sheet = found.sheet
        labels = sheet.head[0] if sheet.head else []
        roles = [_role_among_splits(label) for label in labels]
        if not {"timestamps", SPLIT} <= set(roles) or ("symbol" not in roles and len(symbols) > 1):
            raise UserError(f"{sheet.name} needs the header symbol,date,ratio, above rows such as AAPL,2020-08-31,4:1.")
        cols = {role: roles.index(role) for role in ("symbol", "timestamps", SPLIT) if role in roles}
        if not any(map(any, sheet.head[1:])):
            continue
        table = sheet.table(1, labels, list(cols.values()), [])
        table = table.filtered(~table.empty_rows())
        dates, _ = read_times(table, cols["timestamps"], None, hints.date_order, keeps_dates=True)
        names = table.symbols(cols["symbol"]) if "symbol" in cols else symbols[0]
        days = dates.dt.tz_localize(None).dt.normalize()
        parts.append(pd.DataFrame({"symbol": names, "date": days, "ratio": read_ratios(table, cols[SPLIT])}))
    return {str(symbol): rows for symbol, rows in pd.concat(parts).groupby("symbol")} if parts else {}


def _role_among_splits(label: str) -> str | None:
    if is_split_ratio(label) or words_of(label) in (["ratio"], ["factor"]):
        return SPLIT
    return "timestamps" if "".join(words_of(label)).endswith("date") else role_of(label)
