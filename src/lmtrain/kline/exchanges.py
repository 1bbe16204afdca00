"""Which exchange a history comes from, judged by the days that it lacks, and that exchange's holidays.

The rules are those of `exchange_calendars`. Building one of its calendars works out two centuries of them, so only the
rules for the years in question are read here.

Days are counted from 1970, and times are in microseconds. Shapes: E exchanges, D days.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import DAY, on_the_clock, weekday

# Of those that fit a history equally well, the first gives its name.
EXCHANGES = (
    *("XNYS", "XSHG", "XTKS", "XHKG", "XBOM", "XLON", "XPAR", "XETR", "XTSE", "XSWX", "XASX", "XTAI", "XSTO", "XMIL"),
    *("XMAD", "XCSE", "XHEL", "XOSL", "XWAR", "XWBO", "XMOS", "XIST", "XTAE", "XSAU", "XJSE", "BVMF", "XMEX", "XSGO"),
    *("XSES", "XIDX", "XBKK", "XKLS", "XPHS", "XKAR", "XNZE", "CMES"),
)
# Korea's lunar rules take longer than all the others, so they are read only if no candle is on its fixed holidays.
_KOREA = "XKRX"
_KOREAN_HOLIDAYS = (301, 505, 606, 815, 1003)

_BLOCK = 4096  # days whose holidays are worked out at once
_COMPARED = 400  # days of history
_LONGEST_HOLIDAY = 11  # days between two candles. A longer pause is a halt, which would fit any calendar.
_SURE = 3  # holidays


@dataclass(frozen=True)
class Match:
    """The exchanges that fit a history equally well. A day is a holiday if it is one for them all."""

    codes: tuple[str, ...]
    shift: int  # from a candle's date to its session's. It is 1 where Tokyo's midnight is written as 15:00 UTC.

    @property
    def zone(self) -> str:
        return str(_rules(self.codes[0]).tz)

    @property
    def close(self) -> int:
        """The time of day at which its sessions close, in its own zone."""
        return pd.Timedelta(str(_rules(self.codes[0]).close_times[-1][1])) // pd.Timedelta(1, "us")

    def is_holiday(self, days: np.ndarray) -> np.ndarray:
        return np.asarray(are_holidays(self.codes, days + self.shift).all(0))

    def time_lost(self, day: int) -> int:
        """Return how much earlier than usual that day's session closes."""
        return _early_closes(self.codes[0], int(day // _BLOCK)).get(day, 0)


def traded_days(history: pd.DatetimeIndex, step: int, span: int) -> np.ndarray:
    """Return the days with a session among the last `span`. A few candles that spill over midnight make none."""
    if step > 0.9 * DAY:
        # Summer time moves Sydney's open across midnight in UTC, so all candles go to the side that the last is on.
        nudge = {0: DAY // 24, 23: -DAY // 24}.get(history[-1].hour, 0)
        days = np.unique((on_the_clock(history[-span:]).view(np.int64) + nudge) // DAY)
        return days[days > days[-1] - span]
    stamps = history.asi8
    offset = int(on_the_clock(history[-1:]).view(np.int64)[0] - stamps[-1])
    today = (stamps[-1] + offset) // DAY
    days = np.arange(today - span + 1, today + 1)
    counts = np.diff(np.searchsorted(stamps, np.append(days, today + 1) * DAY - offset))
    return days[(counts > np.median(counts[counts > 0]) / 3) | (days == today)]


def match_exchange(history: pd.DatetimeIndex, step: int) -> Match | None:
    """Find the exchange whose holidays are the days that a history of daily or shorter candles lacks."""
    days_D = traded_days(history, step, _COMPARED)
    weekdays = np.bincount(weekday(days_D), minlength=7)
    is_open = weekdays > 0.3 * weekdays.max()
    span = np.arange(days_D[0], days_D[-1])
    following = np.searchsorted(days_D, span)
    is_missing = (days_D[following] != span) & is_open[weekday(span)]
    missing = span[is_missing & (days_D[following] - days_D[following - 1] <= _LONGEST_HOLIDAY)]
    if not len(missing) or is_open.all():
        return None
    traded = days_D[:-1][is_open[weekday(days_D[:-1])]]  # the last day may have only just begun
    is_eve = step > 0.9 * DAY and history[-1].hour >= 10 and not is_open[4]
    shifts = (0, 1) if is_eve else (0,)
    for shift in shifts:
        codes = _best_fits(traded + shift, missing + shift)
        if codes:
            return Match(codes, shift)
    return None


def _best_fits(traded: np.ndarray, missing: np.ndarray) -> tuple[str, ...]:
    new_york = EXCHANGES[:1]
    is_new_york = are_holidays(new_york, missing).all() and not are_holidays(new_york, traded).any()
    if is_new_york and len(missing) >= _SURE:
        return new_york
    codes = EXCHANGES if np.isin(month_and_day(traded), _KOREAN_HOLIDAYS).any() else (*EXCHANGES, _KOREA)
    explained_E = are_holidays(codes, missing).sum(1)
    contradicted_E = are_holidays(codes, traded).sum(1)
    least = 1 if is_new_york else max(2, len(missing) / 3)  # some exchange or other is shut on any one day
    fits_E = (explained_E >= least) & (contradicted_E <= explained_E // 8)
    scores_E = np.where(fits_E, explained_E - contradicted_E, 0)
    return tuple(codes[best] for best in np.flatnonzero(fits_E & (scores_E == scores_E.max())))


def month_and_day(days: np.ndarray) -> np.ndarray:
    """Return 1225 for 25 December."""
    dates = days.astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    return (months.astype(int) % 12 + 1) * 100 + (dates - months).astype(int) + 1


def are_holidays(codes: tuple[str, ...], days_D: np.ndarray) -> np.ndarray:
    """Whether each exchange has a holiday on each day (E, D)."""
    holidays_ED = np.zeros((len(codes), len(days_D)), bool)
    blocks_D = days_D // _BLOCK
    for block in np.unique(blocks_D):
        holidays_ED[:, blocks_D == block] = _holiday_table(codes, int(block))[:, days_D[blocks_D == block] % _BLOCK]
    return holidays_ED


@cache
def _holiday_table(codes: tuple[str, ...], block: int) -> np.ndarray:
    if len(codes) > 1:
        return np.vstack([_holiday_table((code,), block) for code in codes])
    rules = _rules(codes[0])
    holidays = [*_days_of(rules.regular_holidays, block), *_days_of(rules.adhoc_holidays, block)]
    return np.isin(block * _BLOCK + np.arange(_BLOCK), holidays)[None]


@cache
def _early_closes(code: str, block: int) -> dict[int, int]:
    rules = _rules(code)
    usual = pd.Timedelta(str(rules.close_times[-1][1]))
    return {
        day: (usual - pd.Timedelta(str(close))) // pd.Timedelta(1, "us")
        for close, dates in (*rules.special_closes, *rules.special_closes_adhoc)
        if not isinstance(dates, int) and pd.Timedelta(str(close)) < usual  # a number is a weekday, which history shows
        for day in _days_of(dates, block)
    }


def _days_of(dates: Any, block: int) -> list[int]:
    """Return the days of a list of dates, or those that a calendar of rules has in the block."""
    if dates is None:
        return []
    if hasattr(dates, "rules"):
        first, last = (pd.Timestamp(edge * _BLOCK, unit="D") for edge in (block, block + 1))
        dates = [date for rule in dates.rules for date in rule.dates(first, last)]
    return list(on_the_clock(pd.DatetimeIndex(dates)).view(np.int64) // DAY)


@cache
def _rules(code: str) -> Any:
    """Return the exchange's calendar with its rules alone, and no sessions."""
    from exchange_calendars import ExchangeCalendar  # slow to import

    def descendants(parent: Any) -> Iterator[Any]:
        for child in parent.__subclasses__():
            yield child
            yield from descendants(child)

    return object.__new__(
        next(one for one in descendants(ExchangeCalendar) if one.__name__ == f"{code}ExchangeCalendar")
    )
