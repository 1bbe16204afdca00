"""Rows that are no candles: a vendor's flat rows while the market is shut, and Yahoo's row for the running period.

A halt that is written as flat rows stays, because the market was open and the symbol could not be traded.
"""

import logging

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import DAY, SHORTEST_MONTH, on_the_clock, usual_period, weekday
from lmtrain.kline.candles import PRICES
from lmtrain.kline.exchanges import match_exchange

log = logging.getLogger(__name__)

_SHORTEST_CLOSURE = DAY // 48  # a quiet market can go some minutes without a trade
_LONGEST_CLOSURE = 5 * DAY
_NEARLY_ALWAYS = 0.9
_COMPARED_STEPS = 60


def has_no_trades(candles: pd.DataFrame) -> np.ndarray:
    """Whether each candle is flat and has no volume. Without volumes, it must also repeat the previous close.

    Each answer depends on that candle and earlier ones alone.
    """
    symbols = pd.factorize(candles["symbol"])[0]
    is_flat = candles[PRICES].eq(candles["close"], axis=0).all(axis=1)
    has_volume = candles["volume"] > 0
    is_repeat = candles["close"] == candles["close"].groupby(symbols).shift()
    shows_trades = has_volume.groupby(symbols).cummax() | (is_repeat & (~is_flat).groupby(symbols).cummax())
    return (is_flat & ~has_volume & shows_trades).to_numpy()


def drop_fillers(candles: pd.DataFrame) -> pd.DataFrame:
    """Return the candles without the rows of closed hours, and with a running period's row joined to its candle."""
    period = usual_period(candles)
    if not period:
        return candles
    stamps = pd.DatetimeIndex(candles["timestamps"]).as_unit("us")
    clock = on_the_clock(stamps).view(np.int64)
    is_repeat = candles[PRICES].eq(candles["close"].shift(), axis=0).all(axis=1) & (candles["volume"] == 0)
    is_idle = has_no_trades(candles) | is_repeat.to_numpy()  # the second kind is all that closes alone can show
    is_closed = np.zeros(len(candles), bool)
    running = []
    for rows in candles.groupby("symbol", sort=False).indices.values():
        if _ends_in_running_row(clock[rows[-_COMPARED_STEPS:]], period):
            running.append(rows[-1])
            rows = rows[:-1]
        if period < 1.1 * DAY and 0 < is_idle[rows].sum() < len(rows) - 1:
            is_closed[rows] = _in_closed_hours(clock[rows], is_idle[rows], period)
            is_closed[rows] |= _on_holidays(stamps[rows], is_idle[rows], is_closed[rows], period)
    if is_closed.any():
        log.info(f"Dropped {is_closed.sum():,} flat row(s) without trades, from times when the market is shut.")
    if running:
        log.info(
            f"The last row, at {stamps[running[0]]}, is a quote in the running period, and was joined to its candle."
        )
        candles = _with_latest_quotes(candles, np.array(running))
        is_closed[running] = True
    return candles[~is_closed].reset_index(drop=True)


def without_halts(candles: pd.DataFrame) -> pd.DataFrame:
    """Leave out a long halt's flat rows, which would pass for a calm market.

    If a symbol is still halted, its last real candle takes the time of its last row, so that the future starts there.
    """
    is_idle = has_no_trades(candles)
    times = candles["timestamps"].groupby((~is_idle).cumsum())  # each group is a candle and the idle rows after it
    is_long = times.transform("max") - times.transform("min") >= pd.Timedelta(_LONGEST_CLOSURE, "us")
    kept = candles[~(is_idle & is_long)].copy()
    lasts = kept.groupby("symbol", sort=False).tail(1)
    kept.loc[lasts.index, "timestamps"] = candles.groupby("symbol")["timestamps"].transform("max")[lasts.index]
    return kept.reset_index(drop=True)


def _ends_in_running_row(clock: np.ndarray, period: int) -> bool:
    """Whether the last row falls within the period of the one before it, as no earlier row does."""
    if len(clock) < 4:
        return False
    days = clock // DAY
    if period >= SHORTEST_MONTH:
        months = np.diff(days.astype("datetime64[D]").astype("datetime64[M]").astype(int))
        return bool(months[-1] < months[:-1].min() and (months[-1] == 0 or (months[:-1] == months[0]).all()))
    if period > 6 * DAY:
        first_day = int(np.bincount(weekday(days)).argmax())
        if first_day == 4:  # weeks that are named by their Friday end on it
            first_day = 5
        weeks = np.diff((days + 3 - first_day) // 7)
        return bool(weeks[-1] == 0 and weeks[:-1].all())
    steps = np.diff(days if period > 0.9 * DAY else clock)
    if period > 0.9 * DAY:
        return bool(steps[-1] == 0 and steps[:-1].all())
    return bool(0 < steps[-1] < period == steps[:-1].min())


def _with_latest_quotes(candles: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Bring the candle before each of these rows up to date with it."""
    high, low, close = (candles[name].to_numpy(copy=True) for name in ("high", "low", "close"))
    high[rows - 1] = np.maximum(high[rows - 1], high[rows])
    low[rows - 1] = np.minimum(low[rows - 1], low[rows])
    close[rows - 1] = close[rows]
    return candles.assign(high=high, low=low, close=close)


def _in_closed_hours(clock: np.ndarray, is_idle: np.ndarray, period: int) -> np.ndarray:
    """Find one symbol's idle rows at times of the day or of the week at which it hardly ever trades."""
    is_daily = period > 0.9 * DAY
    stretches = (~is_idle).cumsum()  # each is a candle and the idle rows after it
    lengths = (np.bincount(stretches, is_idle) * period)[stretches]
    is_halt = is_idle & (lengths >= _LONGEST_CLOSURE)
    evidence = pd.Series(np.where(is_halt, np.nan, is_idle))
    days = clock // DAY
    cycles = [(weekday(days), 3)] if is_daily else [(clock % (7 * DAY), 3), (clock % DAY, 4)]
    is_closed = np.zeros(len(clock), bool)
    for slots, least in cycles:
        by_slot = evidence.groupby(slots)
        # Two days without a trade need not recur to be a weekend.
        is_known = (by_slot.transform("count") >= least) | ((weekday(days) >= 4) & (lengths >= DAY))
        is_closed |= ((by_slot.transform("mean") >= _NEARLY_ALWAYS) & is_known).to_numpy()
    is_closed &= is_idle & (lengths >= _SHORTEST_CLOSURE)
    if is_daily:
        return is_closed
    # Summer time and early closes move the ends of a closure, so the whole of its stretch goes.
    return is_closed | (is_idle & ~is_halt & np.isin(stretches, stretches[is_closed]))


def _on_holidays(stamps: pd.DatetimeIndex, is_idle: np.ndarray, is_closed: np.ndarray, period: int) -> np.ndarray:
    """Find the idle rows on the holidays of the exchange that the other rows match."""
    match = match_exchange(stamps[~is_idle], period) if (is_idle & ~is_closed).any() else None
    if match is None:
        return np.zeros(len(stamps), bool)
    return is_idle & match.is_holiday(on_the_clock(stamps).view(np.int64) // DAY)
