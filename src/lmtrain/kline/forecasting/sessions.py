"""Future times from an exchange's own calendar, which knows its holidays and early closes."""

from functools import lru_cache

import numpy as np
import pandas as pd

from lmtrain.errors import UserError, as_user_error, suggestion
from lmtrain.kline.forecasting.times import next_times

_DAY = pd.Timedelta(days=1)


def next_sessions(name: str, history: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex:
    """Continue the history's times on the exchange's sessions. Times without a zone are taken as the exchange's own."""
    step = pd.Timedelta(history[-200:].to_series().diff().median())
    if step > 4 * _DAY:  # a week or a month has its candle whatever the holidays
        return next_times(history, count)
    today = history[-1].tz_localize(None).normalize()
    if step > 0.9 * _DAY:
        sessions = pd.DatetimeIndex(_schedule(name, today, 2 * count + 20).index)
        times = (sessions[sessions > today] + (history[-1].tz_localize(None) - today)).tz_localize(history.tz)
    else:
        per_day = history[-2000:].normalize().value_counts().max()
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
    today = pd.Series(closes, days).reindex(clock.normalize()).to_numpy()
    seen = local[-2000:].tz_localize(None)
    by_end = (seen - seen.normalize()).min() > (opens - days).min()  # a candle is named by its end
    is_over = (clock > today if by_end else clock >= today) & (today < clock.normalize() + usual_close)
    is_overnight = opens.searchsorted(clock, "right") > closes.searchsorted(clock, "right")
    kept = times[(~np.isnat(today) & ~is_over) | is_overnight]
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
        calendar = exchange_calendars.get_calendar(code, start=today - 14 * _DAY, end=today)
        end = min(today + days * _DAY, calendar.bound_max() or pd.Timestamp.max)
        calendar = exchange_calendars.get_calendar(code, start=today - 14 * _DAY, end=end)
    return calendar.schedule[["open", "close"]].apply(lambda edge: edge.dt.tz_convert(calendar.tz))
