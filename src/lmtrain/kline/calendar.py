"""Times on a market's own clock, and the calendar fields that a model sees."""

import numpy as np
import pandas as pd

from lmtrain.kline.candles.cleaning import period

FIELDS = {"minute": 60, "hour": 24, "weekday": 7, "day": 32, "month": 13}  # with the rows of each one's table
DAY = 86_400 * 10**6  # times are counted in microseconds
SHORTEST_MONTH = 27 * DAY  # candles that are at least this far apart count as monthly


def fields(times: np.ndarray) -> np.ndarray:
    """Return the minute, hour, weekday, day and month of each time, along a new last axis."""
    index = pd.DatetimeIndex(times.ravel())
    columns = (index.minute, index.hour, index.day_of_week, index.day, index.month)
    return np.stack([column.to_numpy(np.uint8) for column in columns], -1).reshape(*times.shape, -1)


def on_the_clock(times: "pd.Series | pd.DatetimeIndex") -> np.ndarray:
    """Drop the time zone and keep the local time, in microseconds."""
    index = times if isinstance(times, pd.DatetimeIndex) else pd.DatetimeIndex(times)
    return (index.tz_localize(None) if index.tz else index).to_numpy().astype("datetime64[us]")


def zone_of(candles: pd.DataFrame) -> str | None:
    zone = candles["timestamps"].dt.tz
    return None if zone is None else str(zone)


def to_dates(times: pd.Series, period: int | None) -> pd.Series:
    """Return the times at which symbols meet. Daily, weekly and monthly candles do so whenever their markets open."""
    if not period or period < DAY:
        return times
    if period >= SHORTEST_MONTH:
        span = "M"
    elif period >= 7 * DAY:
        span = "W-SAT"
    else:
        span = "D"
    midnights = times.dt.tz_localize(None).dt.to_period(span).dt.start_time
    return midnights.dt.tz_localize(times.dt.tz, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")


def usual_period(candles: pd.DataFrame) -> int | None:
    """Return the usual time between a symbol's candles, in microseconds."""
    same_symbol = np.diff(pd.factorize(candles["symbol"])[0]) == 0
    return period(on_the_clock(candles["timestamps"]).view(np.int64), same_symbol)


def weekday(days: np.ndarray) -> np.ndarray:
    """Return 0 for Monday, from days that are counted from 1970."""
    return (days + 3) % 7
