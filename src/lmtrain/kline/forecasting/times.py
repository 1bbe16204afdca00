"""The times of future candles: inferred from a market's history, given by the user, or from an exchange's calendar.

A model reads the hour and the weekday of each candle that it forecasts, so nights and weekends must be skipped. Only
an exchange's calendar also knows its holidays and early closes.
"""

import io
import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import UserError, as_user_error, suggestion
from lmtrain.files.paths import StrPath, user_path
from lmtrain.files.text import read_lines
from lmtrain.kline.calendar import DAY, SHORTEST_MONTH, on_the_clock
from lmtrain.kline.candles.names import role_of

Times = StrPath | Iterable[Any]

_WEEKS = 8  # of history that show which days are open
_LEAST_CANDLES = 16  # of history, however many weeks they span
_HOUR = DAY // 24
_DAYS_IN_A_MONTH = 30.4
_LONGEST_CLOSURE = 14  # days. After a longer one, the times are taken to follow no pattern.

_ONE_DAY = pd.Timedelta(days=1)
_RECENT_CANDLES = 2000  # that show the hours of a session


def next_times(history: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex:
    """Continue the history's times, skipping the days and hours when it was closed. Holidays cannot be foreseen."""
    history = history.as_unit("us")
    first_recent = history.searchsorted(history[-1] - pd.Timedelta(weeks=_WEEKS))
    history = history[min(first_recent, max(0, len(history) - _LEAST_CANDLES)) :]
    steps = np.diff(history.asi8)
    step = int(np.quantile(steps, 0.5, method="lower"))
    if step >= SHORTEST_MONTH:
        return _next_months(history, round(step / DAY / _DAYS_IN_A_MONTH), count)
    if (steps != step).any():
        times = _next_with_closures(history, step, count)
        if len(times) >= count:
            return times[:count]
    return pd.date_range(history[-1], periods=count + 1, freq=pd.Timedelta(step, "us"), unit="us")[1:]


def _next_months(history: pd.DatetimeIndex, months: int, count: int) -> pd.DatetimeIndex:
    to_end = pd.offsets.MonthEnd(0) if history.is_month_end.all() else pd.Timedelta(0)
    offsets = [pd.DateOffset(months=months * number) for number in range(1, count + 1)]
    return pd.DatetimeIndex([history[-1] + offset + to_end for offset in offsets])


def _next_with_closures(history: pd.DatetimeIndex, step: int, count: int) -> pd.DatetimeIndex:
    """Continue uneven times on the market's own clock. There may be fewer than `count`, if they have no pattern."""
    clock = on_the_clock(history).view(np.int64)
    if abs(step - DAY) < 0.1 * DAY:  # summer time moves a daily candle's hour in UTC, and it is still one a day
        clock = np.unique(clock[-1] + (clock - clock[-1] + DAY // 2) // DAY * DAY)
    if step < 1.1 * DAY:
        coming = _open_times(np.sort(clock), step)
    else:
        coming = (clock[-1] + step * number for number in range(1, count + 1))
    if history.tz:
        count += _HOUR // step + 1  # summer time skips an hour
    times = pd.DatetimeIndex(np.fromiter(itertools.islice(coming, count), np.int64).view("datetime64[us]"))
    return times.tz_localize(history.tz, ambiguous=np.zeros(len(times), bool), nonexistent="NaT").dropna()


def _open_times(history: np.ndarray, step: int) -> Iterator[int]:
    """Yield future times that mostly had a candle on the same weekday of recent weeks, or else on recent days."""
    days = np.unique(history // DAY)
    clocks = np.unique(history % DAY)
    has_sessions = len(history) < 0.6 * len(days) * DAY / step and np.diff(history).max() > DAY / 3
    day = last_open = days[-1]
    while day - last_open < _LONGEST_CLOSURE:
        if _is_open(day, days, has_sessions):
            times = day * DAY + clocks
            if len(days) < 3:  # the history may not have gone round the clock
                first = max(day * DAY + (history[-1] - day * DAY) % step, history[-1])
                times = np.union1d(times, np.arange(first, min((day + 1) * DAY, first + 10**5 * step), step))
            times = times[times > history[-1]]
            days_back = day - days
            votes = _votes(times, days_back[days_back % 7 == 0][-4:], history, most=3)  # of the same weekdays
            votes = np.where(np.isnan(votes), _votes(times, days_back[-6:], history, most=5), votes)
            chosen = times[np.isnan(votes) | (votes >= 0.5)]
            if len(chosen):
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
    if offsets.any():
        times = times.tz_convert(last.tz)
    else:
        times = times.tz_localize(None).tz_localize(last.tz, ambiguous="NaT", nonexistent="NaT")
    if not (times > times.insert(0, last)[:-1]).all():
        raise UserError(f"The times must rise, and come after the history's last candle, at {last}.")
    return times


def given_times(times: pd.DatetimeIndex, history: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex:
    """Continue any history with the user's own times."""
    return times[:count]


def _cells(given: Times) -> Iterable[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return given
    if isinstance(given, str) and ("," in given[:40] or given[:1].isdigit()) and not _is_file(given):
        return given.split(",")
    lines = [line for line in read_lines(user_path(given), None) if line.strip()]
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


def next_sessions(name: str, history: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex:
    """Continue the history's times on the exchange's sessions. Times without a zone are taken as the exchange's own."""
    step = pd.Timedelta(history[-200:].to_series().diff().median())
    if step > 4 * _ONE_DAY:  # a week or a month has its candle whatever the holidays
        return next_times(history, count)
    today = history[-1].tz_localize(None).normalize()
    if step > 0.9 * _ONE_DAY:
        sessions = pd.DatetimeIndex(_schedule(name, today, 2 * count + 20).index)
        times = (sessions[sessions > today] + (history[-1].tz_localize(None) - today)).tz_localize(history.tz)
    else:
        per_day = history[-_RECENT_CANDLES:].normalize().value_counts().max()
        schedule = _schedule(name, today, 2 * (count // per_day) + 20)
        times = _within_sessions(history, schedule, 2 * count + 12 * per_day)
    if len(times) < count:
        raise UserError(f"The calendar {name} has only {len(times)} times after {history[-1]}. Give --times instead.")
    return times[:count].as_unit("us")


def _within_sessions(history: pd.DatetimeIndex, schedule: pd.DataFrame, count: int) -> pd.DatetimeIndex:
    """Keep the hours that the history has, which may go beyond the regular ones, but for holidays and early closes."""
    opens, closes = (pd.DatetimeIndex(schedule[edge]) for edge in ("open", "close"))
    local = history.tz_convert(opens.tz) if history.tz else history  # summer time moves a session in any other zone
    times = next_times(local, count)
    clock, opens, closes = (one.tz_localize(None) for one in (times, opens, closes))
    days = pd.DatetimeIndex(schedule.index)
    usual_close = (closes - days).max()
    close_that_day = pd.Series(closes, days).reindex(clock.normalize()).to_numpy()  # NaT on a holiday
    seen = local[-_RECENT_CANDLES:].tz_localize(None)
    is_named_by_end = (seen - seen.normalize()).min() > (opens - days).min()
    is_after_close = clock > close_that_day if is_named_by_end else clock >= close_that_day
    closes_early = close_that_day < clock.normalize() + usual_close
    is_overnight = opens.searchsorted(clock, "right") > closes.searchsorted(clock, "right")
    kept = times[(~np.isnat(close_that_day) & ~(is_after_close & closes_early)) | is_overnight]
    return kept.tz_convert(history.tz) if history.tz else kept


@lru_cache(maxsize=16)
def _schedule(name: str, today: pd.Timestamp, days: int) -> pd.DataFrame:
    """Return the `open` and `close` of each session, in the exchange's zone."""
    import exchange_calendars  # slow to import

    known = exchange_calendars.get_calendar_names()
    code = next((one for one in known if one.upper() == name.upper()), None)
    if code is None:
        raise UserError(f"There is no calendar {name}.{suggestion(name.upper(), known)} Give a code such as XNYS.")
    with as_user_error(f"The calendar {code} does not reach {today:%Y-%m-%d}", "Give --times instead.", ValueError):
        calendar = exchange_calendars.get_calendar(code, start=today - 14 * _ONE_DAY, end=today)
        end = min(today + days * _ONE_DAY, calendar.bound_max() or pd.Timestamp.max)
        calendar = exchange_calendars.get_calendar(code, start=today - 14 * _ONE_DAY, end=end)
    return calendar.schedule[["open", "close"]].apply(lambda edge: edge.dt.tz_convert(calendar.tz))
