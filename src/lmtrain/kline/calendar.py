"""The calendar that a predictor sees, and the times at which a market's next candles will come."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from lmtrain.kline.candles.cleaning import period

FIELDS = {"minute": 60, "hour": 24, "weekday": 7, "day": 32, "month": 13}  # with the rows of each one's table
DAY = 86_400 * 10**6  # times are counted in microseconds
_WEEKS = 8  # of history that show which days are open


def fields(times: np.ndarray) -> np.ndarray:
    """Of times on the market's own clock, along a new last axis."""
    index = pd.DatetimeIndex(times.ravel())
    columns = (index.minute, index.hour, index.day_of_week, index.day, index.month)
    return np.stack([column.to_numpy(np.uint8) for column in columns], -1).reshape(*times.shape, -1)


def on_the_clock(times: "pd.Series | pd.DatetimeIndex") -> np.ndarray:
    return pd.DatetimeIndex(times).tz_localize(None).as_unit("us").to_numpy()


def usual_period(candles: pd.DataFrame) -> int | None:
    same_symbol = np.diff(pd.factorize(candles["symbol"])[0]) == 0
    return period(on_the_clock(candles["timestamps"]).view(np.int64), same_symbol)


def next_times(history: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex:
    """Without the days and hours in which the history shows the market closed. Holidays cannot be foreseen."""
    history = history.as_unit("us")
    history = history[min(history.searchsorted(history[-1] - pd.Timedelta(weeks=_WEEKS)), max(0, len(history) - 16)) :]
    steps = np.diff(history.asi8)
    step, ahead = int(np.quantile(steps, 0.5, method="lower")), range(1, count + 1)
    if step >= 27 * DAY:
        months, last = round(step / DAY / 30.4), history[-1]
        to_end = pd.offsets.MonthEnd(0) if history.is_month_end.all() else pd.Timedelta(0)
        return pd.DatetimeIndex([last + pd.DateOffset(months=months * number) + to_end for number in ahead])
    if (steps != step).any():
        clock = on_the_clock(history).view(np.int64)
        coming = _open_times(np.sort(clock), step) if step < 1.1 * DAY else (clock[-1] + step * n for n in ahead)
        spare = count + (3600 * 10**6 // step + 1 if history.tz else 0)  # summer time skips an hour
        times = pd.DatetimeIndex(np.fromiter(itertools.islice(coming, spare), np.int64).view("datetime64[us]"))
        times = times.tz_localize(history.tz, np.zeros(len(times), bool), "NaT").dropna()
        if len(times) >= count:
            return times[:count]
    return pd.date_range(history[-1], periods=count + 1, freq=pd.Timedelta(step, "us"), unit="us")[1:]


def _open_times(history: np.ndarray, step: int) -> Iterator[int]:
    """Each time is put to the vote of the same time in the latest weeks, or else on the latest days."""
    days, clocks = np.unique(history // DAY), np.unique(history % DAY)
    has_sessions = len(history) < 0.6 * len(days) * DAY / step and np.diff(history).max() > DAY / 3
    day = last_open = days[-1]
    while day - last_open < 14:  # or the times follow no pattern
        if _is_open(day, days, has_sessions):
            times = day * DAY + clocks
            if len(days) < 3:  # the history may not have gone round the clock
                first = max(day * DAY + (history[-1] - day * DAY) % step, history[-1])
                times = np.union1d(times, np.arange(first, min((day + 1) * DAY, first + 10**5 * step), step))
            times = times[times > history[-1]]
            votes = _votes(times, day - days[(day - days) % 7 == 0][-4:], history, most=3)
            votes = np.where(np.isnan(votes), _votes(times, day - days[-6:], history, most=5), votes)
            if len(chosen := times[~(votes < 0.5)]):
                last_open = day
                yield from chosen
        day += 1


def _is_open(day: int, days: np.ndarray, has_sessions: bool) -> bool:
    same_weekdays = np.arange(days[0] + (day - days[0]) % 7, days[-1] + 1, 7)
    is_weekend = (day + 3) % 7 >= 5  # day 0 was a Thursday
    if len(same_weekdays) < (1 if is_weekend else 3):  # too few to tell a closed weekday from a holiday
        return not (is_weekend and has_sessions)
    return bool(np.isin(same_weekdays, days).mean() > 0.3)


def _votes(times: np.ndarray, days_back: np.ndarray, history: np.ndarray, most: int) -> np.ndarray:
    """The share of those earlier days that had a candle at each time; NaN where the history spans none."""
    earlier = times - days_back[::-1, None] * DAY
    spanned = (earlier >= history[0]) & (earlier <= history[-1])
    spanned &= spanned.cumsum(0) <= most
    found = history[np.searchsorted(history, earlier).clip(max=len(history) - 1)] == earlier
    with np.errstate(invalid="ignore"):
        return (found & spanned).sum(0) / spanned.sum(0)
