"""Future times that the user gives: a list, a file, or the name of an exchange."""

import io
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import UserError, as_user_error, suggestion
from lmtrain.files.paths import StrPath, user_path
from lmtrain.files.text import read_lines
from lmtrain.kline.calendar import DAY
from lmtrain.kline.candles.names import role_of
from lmtrain.kline.forecasting.times import daily_clock, localise, market_clock, next_periods, usual_step, usual_times

Times = StrPath | Iterable[Any]

_ONE_DAY = pd.Timedelta(days=1)
_RECENT_CANDLES = 2000  # that show the hours of a session
_RECENT_DAYS = 40  # that show which session a daily candle's time stands for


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
    history = history.as_unit("us")
    step = usual_step(history)
    year = history[-1].year
    if step > 4 * DAY:
        sessions = pd.DatetimeIndex(_schedule(name, year, 2 * count * (step // DAY)).index)
        holidays = pd.date_range(sessions[0], sessions[-1]).difference(sessions)
        return next_periods(history, step, count, holidays.to_numpy("datetime64[D]"))
    if step > 0.9 * DAY:
        times = _on_sessions(history, _schedule(name, year, 2 * count))
    else:
        per_day = history[-_RECENT_CANDLES:].tz_localize(None).normalize().value_counts().max()
        times = _within_sessions(history, _schedule(name, year, 2 * (count // per_day)), 2 * count + 12 * per_day)
    if len(times) < count:
        raise UserError(f"The calendar {name} has only {len(times)} times after {history[-1]}. Give --times instead.")
    return times[:count].as_unit("us")


def _on_sessions(history: pd.DatetimeIndex, schedule: pd.DataFrame) -> pd.DatetimeIndex:
    """Give each session a daily candle at the history's time of day, which in UTC can be on the evening before."""
    local = market_clock(history, DAY, str(schedule["open"].dt.tz))
    clock = pd.DatetimeIndex(daily_clock(local[-_RECENT_DAYS:]).view("datetime64[us]"))
    sessions = pd.DatetimeIndex(schedule.index)
    dates = clock.normalize()
    shift = max((days * _ONE_DAY for days in (0, 1, -1)), key=lambda shift: (dates + shift).isin(sessions).sum())
    coming = sessions[sessions > dates[-1] + shift] + (clock[-1] - dates[-1] - shift)
    return localise(coming.as_unit("us").asi8, local, history)


def _within_sessions(history: pd.DatetimeIndex, schedule: pd.DataFrame, count: int) -> pd.DatetimeIndex:
    """Keep the hours that the history has, which may go beyond the regular ones, but for holidays and early closes."""
    opens, closes = (pd.DatetimeIndex(schedule[edge]) for edge in ("open", "close"))
    local = history.tz_convert(opens.tz) if history.tz else history  # summer time moves a session in any other zone
    times = usual_times(local, usual_step(local), count)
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
def _schedule(name: str, year: int, days: int) -> pd.DataFrame:
    """Return the `open` and `close` of each session in the exchange's zone, until so many days after the year."""
    import exchange_calendars  # slow to import

    known = exchange_calendars.get_calendar_names()
    code = next((one for one in known if one.upper() == name.upper()), None)
    if code is None:
        raise UserError(f"There is no calendar {name}.{suggestion(name.upper(), known)} Give a code such as XNYS.")
    january = pd.Timestamp(year, 1, 1)
    with as_user_error(f"The calendar {code} does not reach {year}", "Give --times instead.", ValueError):
        calendar = exchange_calendars.get_calendar(code, start=january, end=january + 31 * _ONE_DAY)
        start = max(january - 90 * _ONE_DAY, calendar.bound_min() or pd.Timestamp.min)
        end = min(january + min(days + 400, 36_500) * _ONE_DAY, calendar.bound_max() or pd.Timestamp.max)
        calendar = exchange_calendars.get_calendar(code, start=start, end=end)
    return calendar.schedule[["open", "close"]].apply(lambda edge: edge.dt.tz_convert(calendar.tz))
