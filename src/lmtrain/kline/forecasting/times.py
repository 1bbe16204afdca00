"""The times of future candles, inferred from a market's history.

A model reads the hour and the weekday of each candle that it forecasts, so nights, weekends and holidays must be
skipped. The recent weeks show the usual hours, on the clock of the market's own zone. The days that the history lacks
show its exchange, and so its holidays and early closes.

Times are counted in microseconds from 1970, and days from then too.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from datetime import tzinfo
from functools import lru_cache
from typing import Literal

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import DAY, SHORTEST_MONTH, on_the_clock, weekday
from lmtrain.kline.exchanges import EXCHANGES, Match, are_holidays, match_exchange, month_and_day, traded_days

log = logging.getLogger(__name__)

Roll = Literal["forward", "backward"]

_WEEKS = 8  # of history that show which days are open
_LEAST_CANDLES = 16  # of history, however many weeks they span
_HOUR = DAY // 24
_DAYS_IN_A_MONTH = 30.4
_LONGEST_CLOSURE = 14  # days. After a longer one, the times are taken to follow no pattern.
_RECENT_PERIODS = 120  # weeks or months that show how they are dated

_NEW_YORK = "America/New_York"
# A zone for each way of changing the clocks that markets follow.
_ZONES = (_NEW_YORK, "Europe/Berlin", "Australia/Sydney", "Pacific/Auckland", "America/Santiago", "Africa/Cairo")
_BROKERS_ZONE = "Europe/Athens"  # MetaTrader's usual clock, which changes in other weeks than New York's
_NEW_YORK_OPENS = (9.5, 17, 18)  # the hours at which shares, currencies and futures open
_NEW_YORK_STAMPS = (0, 16)  # further hours that its daily candles bear


def next_times(history: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex:
    """Continue the history's times, skipping the hours, days and holidays on which its market is shut."""
    history = history if history.unit == "us" else history.as_unit("us")
    step = usual_step(history)
    if step > 1.1 * DAY:
        return next_periods(history, step, count)
    match = match_exchange(history, step)
    return usual_times(history, step, count, match, skips_holidays=True)


def name_exchanges(candles: pd.DataFrame) -> None:
    """Say whose holidays the future times of these symbols skip."""
    counts: Counter[str] = Counter()
    for _, stamps in candles.groupby("symbol", sort=False)["timestamps"]:
        history = pd.DatetimeIndex(stamps).as_unit("us")
        if len(history) > 1 and usual_step(history) <= 1.1 * DAY:
            match = match_exchange(history, usual_step(history))
            counts.update(match.codes[:1] if match else [])
    for code, count in counts.items():
        log.info(f"The missing days of {count} symbol(s) match the calendar {code}, so future times skip its holidays.")


def usual_step(history: pd.DatetimeIndex) -> int:
    steps = np.sort(np.diff(_recent(history).asi8))
    step = int(steps[(len(steps) - 1) // 2])
    return DAY if abs(step - DAY) < 0.1 * DAY else step


def _recent(history: pd.DatetimeIndex, weeks: int = _WEEKS) -> pd.DatetimeIndex:
    first = int(np.searchsorted(history.asi8, history.asi8[-1] - weeks * 7 * DAY))
    return history[min(first, max(0, len(history) - _LEAST_CANDLES)) :]


def usual_times(
    history: pd.DatetimeIndex, step: int, count: int, match: Match | None = None, skips_holidays: bool = False
) -> pd.DatetimeIndex:
    """Continue candles of a day or less in the hours that they lately had."""
    is_even = (np.diff(_recent(history).asi8) == step).all()
    if step == DAY or not is_even:
        local = market_clock(history, step, match.zone if match else None)
        clock = daily_clock(_recent(local)) if step == DAY else np.sort(on_the_clock(_recent(local)).view(np.int64))
        if match and step < DAY:  # an early close says nothing of the usual hours
            short = [day for day in np.unique(clock // DAY)[:-1] if match.time_lost(day)]
            clock = clock[~np.isin(clock // DAY, short)]
        coming = _open_days(clock) if step == DAY else _open_times(clock, step)
        if skips_holidays:
            coming = _without_holidays(coming, history, local, step, match)
        spare = _HOUR // step + 1 if local.tz else 0  # summer time skips an hour
        times = localise(np.fromiter(itertools.islice(coming, count + spare), np.int64), local, history, step)
        if len(times) >= count:
            return times[:count]
    return pd.date_range(history[-1], periods=count + 1, freq=pd.Timedelta(step, "us"), unit="us")[1:]


def market_clock(history: pd.DatetimeIndex, step: int, likely: str | None = None) -> pd.DatetimeIndex:
    """Return the last year's times in the zone in which the market always opens at the same hour.

    Before any change of clocks, that is the `likely` zone, or New York's if it opens when New York does.
    """
    history = _recent(history, 54 if step >= _HOUR // 4 else 26)
    opens = history
    if step < DAY:  # a weekend is the surest pause, as a quiet hour can lack its candle
        pauses = np.diff(history.asi8)
        opens = history[1:][pauses > (DAY if pauses.max() > DAY else step + _HOUR // 2)]
    hours = on_the_clock(opens).view(np.int64) % DAY
    is_steady = (hours == hours[:1]).all()
    is_plain_dates = step >= DAY and not hours.any()
    if not len(opens) or is_plain_dates or (is_steady and str(history.tz) != "UTC"):
        return history
    found = _steadiest_zone(opens.asi8.tobytes(), history.tz, step >= DAY, likely)
    if found is None:
        return history
    source, zone = found
    # The name keeps the zone that times without one were written in, for `localise` to go back to.
    return (_attach(history, source) if source else history).tz_convert(zone).rename(source)


@lru_cache(maxsize=64)  # the origins of a walk forward share their weeks
def _steadiest_zone(
    stamps: bytes, tz: tzinfo | None, is_daily: bool, likely: str | None
) -> tuple[str | None, str] | None:
    """Return the zone that the opening times are written in, if they name none, and the market's own."""
    opens = pd.DatetimeIndex(np.frombuffer(stamps, "datetime64[us]"))
    zones = (likely, *_ZONES) if likely else _ZONES
    if tz:
        opens = opens.tz_localize("UTC").tz_convert(tz)
        candidates: list[tuple[str | None, str]] = [(None, zone) for zone in zones]
    else:
        candidates = [*(("UTC", zone) for zone in zones), (_BROKERS_ZONE, _NEW_YORK)]
    best = None
    fewest = np.count_nonzero(np.diff(on_the_clock(opens).view(np.int64) % DAY))
    for source, zone in candidates:
        aware = _attach(opens, source) if source else opens
        hours = on_the_clock(aware.tz_convert(zone)).view(np.int64) % DAY / _HOUR
        changes = np.count_nonzero(np.diff(hours))
        is_known_hour = hours[-1] in _NEW_YORK_OPENS or (is_daily and hours[-1] in _NEW_YORK_STAMPS)
        is_likely = zone == likely or (zone == _NEW_YORK and is_known_hour)
        if changes < fewest or (changes == fewest and is_likely and best is None and str(tz) == "UTC"):
            best, fewest = (source, zone), changes
    return best


def _attach(clock: pd.DatetimeIndex, zone: tzinfo | str) -> pd.DatetimeIndex:
    return clock.tz_localize(zone, ambiguous=np.zeros(len(clock), bool), nonexistent="shift_forward")


def localise(
    clock: np.ndarray, local: pd.DatetimeIndex, history: pd.DatetimeIndex, step: int = DAY
) -> pd.DatetimeIndex:
    """Write times on the clock of `local`, which `market_clock` gave, as the history's are written."""
    times = pd.DatetimeIndex(clock.view("datetime64[us]"))
    if local.tz is None:
        return times
    if step >= DAY:  # a day whose midnight is skipped, as in Cairo, still has its candle
        times = _attach(times, local.tz)
    else:
        times = times.tz_localize(local.tz, ambiguous=np.zeros(len(times), bool), nonexistent="NaT").dropna()
    return times.tz_convert(history.tz) if history.tz else times.tz_convert(str(local.name)).tz_localize(None)


def daily_clock(history: pd.DatetimeIndex) -> np.ndarray:
    """Put every candle at the latest usual time of day. A change of clocks moves it, and it is still one a day."""
    clock = on_the_clock(history).view(np.int64)
    hour = Counter(clock[:-4:-1] % DAY).most_common(1)[0][0]
    days = (clock - hour + DAY // 2) // DAY
    if abs(days[-1] * DAY + hour - clock[-1]) > _HOUR:  # today's candle can bear the time of its latest trade
        days[-1] = clock[-1] // DAY
    return np.unique(days * DAY + hour)


def _without_holidays(
    coming: Iterator[int], history: pd.DatetimeIndex, local: pd.DatetimeIndex, step: int, match: Match | None
) -> Iterator[int]:
    """Leave out the exchange's holidays and early closes, and the dates that the history lacks year after year."""
    yearly = set() if match else _yearly_closures(traded_days(history, step, 4 * 365))
    if not match and not yearly:
        yield from coming
        return
    # Holidays are dates on the history's own clock, as they were matched there.
    ahead = int(on_the_clock(history[-1:]).view(np.int64)[0] - on_the_clock(local[-1:]).view(np.int64)[0])
    if match and str(local.tz) == match.zone and step < DAY and abs(ahead) < DAY // 4:
        ahead = 0
    for day, group in itertools.groupby(coming, lambda time: (time + ahead) // DAY):
        date = np.array([day])
        if match.is_holiday(date)[0] if match else month_and_day(date)[0] in yearly:
            continue
        lost = match.time_lost(day) if match and step < DAY else 0
        if lost:
            times = list(group)
            yield from (time for time in times if time <= times[-1] - lost)
        else:
            yield from group


def _yearly_closures(days: np.ndarray) -> set[int]:
    """Return the dates, as 1225, without a session the last two times that they were on an open weekday.

    Once is enough for Christmas and New Year.
    """
    weekdays = np.bincount(weekday(days), minlength=7)
    span = np.arange(days[0], days[-1])
    span = span[weekdays[weekday(span)] > 0.3 * weekdays.max()]
    dates = month_and_day(span)
    is_missing = ~np.isin(span, days)
    if not is_missing.any() or is_missing.sum() > 0.1 * len(span):  # with so many, any may recur by chance
        return set()
    closed = set()
    for date in set(dates[is_missing]):
        latest = is_missing[dates == date][-2:]
        if latest.all() and (len(latest) == 2 or date in (1225, 101)):
            closed.add(date)
    return closed


def _open_days(history: np.ndarray) -> Iterator[int]:
    """Yield a time on each future day whose weekday mostly had a candle."""
    days = history // DAY
    has_weekends = days[-1] - days[0] >= len(days)
    week = [day for day in range(days[-1] + 1, days[-1] + 8) if _is_open(day, days, has_weekends)] or [days[-1] + 1]
    for weeks in itertools.count():
        yield from ((day + 7 * weeks) * DAY + history[-1] % DAY for day in week)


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
    return bool(np.count_nonzero((day - days) % 7 == 0) > 0.3 * len(same_weekdays))


def _votes(times: np.ndarray, days_back: np.ndarray, history: np.ndarray, most: int) -> np.ndarray:
    """Return the share of those earlier days that had a candle at each time, or NaN where the history spans none."""
    earlier = times - days_back[::-1, None] * DAY
    spanned = (earlier >= history[0]) & (earlier <= history[-1])
    spanned &= spanned.cumsum(0) <= most
    found = history[np.searchsorted(history, earlier).clip(max=len(history) - 1)] == earlier
    with np.errstate(invalid="ignore"):
        return (found & spanned).sum(0) / spanned.sum(0)


def next_periods(
    history: pd.DatetimeIndex, step: int, count: int, holidays: np.ndarray | None = None
) -> pd.DatetimeIndex:
    """Continue weeks or months by the rule that best gives the history's dates.

    A rule is a day of the week or month, and the way that it moves when that is no trading day. Without `holidays`,
    those of each exchange are tried.
    """
    local = market_clock(history, step)
    if step < SHORTEST_MONTH and abs(step - 7 * DAY) > DAY // 2:
        return localise(on_the_clock(local).view(np.int64)[-1] + step * np.arange(1, count + 1), local, history)
    whole = _attach(history, str(local.name)) if local.tz and not history.tz else history
    clock = daily_clock((whole.tz_convert(local.tz) if local.tz else whole)[-_RECENT_PERIODS:])
    known = (clock // DAY).astype("datetime64[D]")
    anchors = _anchors(known, step, count)
    best, fewest = anchors[0][0], len(known) + 1
    for calendar in _calendars(anchors[0][0], holidays):
        for dates, roll in anchors:
            dates = np.busday_offset(dates, 0, roll, busdaycal=calendar)
            # A period that is still running ends on its latest day, so the last date is no evidence.
            misses = int((dates[: len(known) - 1] != known[:-1]).sum())
            if misses < fewest:
                best, fewest = dates, misses
        if fewest == 0:
            break
    return localise(best[len(known) :].astype(np.int64) * DAY + clock[-1] % DAY, local, history)


def _anchors(known: np.ndarray, step: int, count: int) -> list[tuple[np.ndarray, Roll]]:
    """Return each rule's dates, the known ones and then the coming, and the way to move from one that is closed."""
    ahead = np.arange(1, count + 1)
    if step < SHORTEST_MONTH:
        days = known.astype(np.int64)
        usual = np.bincount(weekday(days[-2 * _WEEKS :])).argmax()
        first = 5 if usual == 4 else usual  # a week that is named by its end began on Saturday
        starts = days - (weekday(days) - first) % 7
        dates = (np.append(starts, starts[-1] + 7 * ahead) + (usual - first) % 7).astype("datetime64[D]")
        return [(dates, "backward" if first != usual else "forward")]
    months = known.astype("datetime64[M]")
    day = np.bincount((known - months).astype(int)).argmax()
    months = np.append(months, months[-1] + round(step / DAY / _DAYS_IN_A_MONTH) * ahead)
    firsts = months.astype("datetime64[D]")
    lasts = (months + 1).astype("datetime64[D]") - 1
    return [(firsts, "forward"), (lasts, "backward"), (np.minimum(firsts + day, lasts), "forward")]


def _calendars(dates: np.ndarray, holidays: np.ndarray | None) -> Iterator[np.busdaycalendar]:
    """Yield the trading days that may date the periods, the plainest first."""
    yield np.busdaycalendar("1111111")
    if holidays is not None:
        yield np.busdaycalendar(holidays=holidays)
        return
    yield np.busdaycalendar()
    days = np.arange(dates[0] - 7, dates[-1] + 38)
    for code in EXCHANGES:
        yield np.busdaycalendar(holidays=days[are_holidays((code,), days.astype(np.int64))[0]])
