"""The times of future candles: inferred from a market's history, or given by the user."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.paths import StrPath, user_path
from lmtrain.files.text import read_lines
from lmtrain.kline.calendar import DAY, on_the_clock
from lmtrain.kline.candles.names import role_of

Times = StrPath | Iterable[Any]

_WEEKS = 8  # of history that show which days are open


def next_times(history: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex:
    """Continue the history's times, skipping the days and hours when it was closed. Holidays cannot be foreseen."""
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
        if abs(step - DAY) < 0.1 * DAY:  # summer time moves a daily candle's hour in UTC, and it is still one a day
            clock = np.unique(clock[-1] + (clock - clock[-1] + DAY // 2) // DAY * DAY)
        coming = _open_times(np.sort(clock), step) if step < 1.1 * DAY else (clock[-1] + step * n for n in ahead)
        spare = count + (3600 * 10**6 // step + 1 if history.tz else 0)  # summer time skips an hour
        times = pd.DatetimeIndex(np.fromiter(itertools.islice(coming, spare), np.int64).view("datetime64[us]"))
        times = times.tz_localize(history.tz, np.zeros(len(times), bool), "NaT").dropna()
        if len(times) >= count:
            return times[:count]
    return pd.date_range(history[-1], periods=count + 1, freq=pd.Timedelta(step, "us"), unit="us")[1:]


def _open_times(history: np.ndarray, step: int) -> Iterator[int]:
    """Yield future times that mostly had a candle on the same weekday of recent weeks, or else on recent days."""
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
    """Return the share of those earlier days that had a candle at each time, or NaN where the history spans none."""
    earlier = times - days_back[::-1, None] * DAY
    spanned = (earlier >= history[0]) & (earlier <= history[-1])
    spanned &= spanned.cumsum(0) <= most
    found = history[np.searchsorted(history, earlier).clip(max=len(history) - 1)] == earlier
    with np.errstate(invalid="ignore"):
        return (found & spanned).sum(0) / spanned.sum(0)


def read_times(given: Times, last: pd.Timestamp) -> pd.DatetimeIndex:
    """Parse the user's future times into the zone of the history, whose last time they must follow."""
    cells = pd.Series(list(_cells(given)), dtype=object).astype(str).str.strip()
    offsets = cells.str.contains(r"\d:\d\d[:.\d]* ?(?:Z|[+-]\d\d:?\d*)$")
    times = pd.DatetimeIndex(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)).as_unit("us")
    if times.hasnans or not len(times):
        wrong = next(iter(cells[times.isna()]), "")
        raise UserError(f"{wrong[:80]!r} is neither a file nor an ISO time. Write the times as 2024-01-31 09:30.")
    if offsets.any() and (not offsets.all() or last.tz is None):
        raise UserError(
            "Some times have a UTC offset, and the history or other times have none. Leave the offsets out."
        )
    times = times.tz_convert(last.tz) if offsets.any() else times.tz_localize(None).tz_localize(last.tz, "NaT", "NaT")
    if not (times > times.insert(0, last)[:-1]).all():
        raise UserError(f"The times must rise, and come after the history's last candle, at {last}.")
    return times


def _cells(given: Times) -> Iterable[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return given
    if isinstance(given, str) and ("," in given[:40] or given[:1].isdigit()) and not _is_file(given):
        return given.split(",")
    lines = [line for line in read_lines(user_path(given), "utf-8") if line.strip()]
    if not lines or lines[0].strip(" \"'")[:1].isdigit():
        return [line.strip(" \"'\r") for line in lines]
    with as_user_error(f"Cannot read {given}", "Give a time on each line.", ValueError):
        table = pd.read_csv(io.StringIO("\n".join(lines)), dtype=str, keep_default_na=False)
    columns = [name for name in table if role_of(str(name)) == "timestamps"]
    if len(columns) != 1:
        raise UserError(f"{given} needs one column of times. Name it timestamps, or give a time on each line.")
    return table[columns[0]].drop_duplicates()  # a table of several symbols has each time once for each


def _is_file(text: str) -> bool:
    return len(text) < 256 and user_path(text).exists()
