"""When a candle closes. A file gives it only one time, which is usually its opening and often just a date.

Times are on the market's own clock, in microseconds. Shapes: `...` any leading axes, T time.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import DAY, SHORTEST_MONTH, on_the_clock, usual_period, weekday
from lmtrain.kline.exchanges import match_exchange

HOUR = DAY // 24
_USUAL_CLOSE = 16 * HOUR
_OVERNIGHT_SHARE = 0.15  # of a day's move, from which gaps show that a market closes at night. A stock's is about 0.4.
_ROUND_MINUTES = np.array([5, 15, 30, 60]) * (HOUR // 60)


def microseconds(times: "pd.Series | pd.DatetimeIndex") -> np.ndarray:
    return on_the_clock(times).view(np.int64)


@dataclass(frozen=True)
class Sessions:
    period: int  # between candles
    close: int  # the time from a candle's stamp to its close, or for daily candles from its midnight
    zones: tuple[str, str] | None = None  # the exchange's, in which `close` is given, and the candles'
    closes_before_america: bool = False  # so a value with the same date may come later
    note: str = ""  # on what was assumed

    @classmethod
    def of(cls, own: pd.DataFrame, zone: str | None, needs_hours: bool) -> Self:
        """Work out the sessions of one symbol. Only inputs with a time of day need a day's closing hour."""
        period = usual_period(own) or DAY
        times_T = microseconds(own["timestamps"])
        if period < 0.9 * DAY:
            return cls(period, 0 if _is_stamped_by_close(times_T, period) else period)
        if period > 2 * DAY:
            return cls(period, DAY)
        weekdays = np.bincount(weekday(times_T // DAY), minlength=7)
        hour = int(np.median(times_T % DAY))
        if hour >= 10 * HOUR and weekdays[6] > 3 * weekdays[4]:  # Monday's session is stamped on Sunday evening
            return cls(period, hour + DAY)
        if not _closes_overnight(own):
            return cls(period, DAY)
        match = match_exchange(pd.DatetimeIndex(own["timestamps"]), period)
        is_early = match is not None and not match.zone.startswith("America")
        if not needs_hours:
            return cls(period, DAY, closes_before_america=is_early)
        close = match.close if match else _USUAL_CLOSE
        source = f"as {match.codes[0]} does" if match else "as their holidays match no exchange"
        note = f"are taken to close at {close // HOUR}:{close % HOUR * 60 // HOUR:02}, {source}"
        return cls(period, close, (match.zone, zone) if match and zone else None, is_early, note)

    @property
    def is_intraday(self) -> bool:
        return self.period < 0.9 * DAY

    def closes(self, times_T: np.ndarray) -> np.ndarray:
        """Return when the candles (..., T) with these stamps close."""
        if self.is_intraday:
            return np.maximum.accumulate(times_T + self.close, axis=-1)  # a clock may be put back an hour
        if self.period > 2 * DAY:
            return ends_of_periods(times_T, self.period)
        closes_T = times_T // DAY * DAY + self.close
        if self.zones is None:
            return closes_T
        local = pd.DatetimeIndex(closes_T.ravel().view("datetime64[us]")).tz_localize(self.zones[0])
        return microseconds(local.tz_convert(self.zones[1])).reshape(closes_T.shape)


def ends_of_periods(times_T: np.ndarray, period: int) -> np.ndarray:
    """Return the midnight after each day, week or longer period. A date that does not begin one is taken to end it."""
    days_T = times_T // DAY
    ends_T = days_T + 1
    if period >= SHORTEST_MONTH:
        months_T = days_T.astype("datetime64[D]").astype("datetime64[M]")
        firsts_T, nexts_T = (
            (months_T + ahead).astype("datetime64[D]").astype(np.int64) for ahead in (0, round(period / (30.4 * DAY)))
        )
        ends_T = np.where(days_T - firsts_T < 7, nexts_T, ends_T)
    elif period >= 6 * DAY:
        since_sunday_T = (weekday(days_T) + 1) % 7
        ends_T = np.where(since_sunday_T <= 2, days_T - since_sunday_T + 7, ends_T)
    return ends_T * DAY


def _closes_overnight(candles: pd.DataFrame) -> bool:
    if (weekday(microseconds(candles["timestamps"]) // DAY) >= 5).mean() > 0.25:
        return False
    previous = candles["close"].shift()
    gaps, moves = ((candles[name] - previous).abs().mean() for name in ("open", "close"))
    return bool(gaps > _OVERNIGHT_SHARE * moves)


def _is_stamped_by_close(times_T: np.ndarray, period: int) -> bool:
    """Whether sessions run as from 9:35 to 15:00, where those that are stamped by the open have 9:30 to 14:55."""
    breaks = np.flatnonzero(np.diff(times_T) > period + 4 * HOUR)
    if len(breaks) < 2:
        return False
    first, last = (int(pd.Series(times_T[rows] % DAY).mode()[0]) for rows in (breaks + 1, breaks))

    def roundness(time: int) -> int:
        return int((time % _ROUND_MINUTES == 0).sum())

    is_day_session = 0 < last - first < 12 * HOUR
    return is_day_session and roundness(last) > roundness(first) and roundness(first - period) >= roundness(first)
