"""Events that are known ahead, and the factor by which each kind changes the size of a candle and of the next few.

Times are on the market's own clock, in microseconds. Shapes: `...` any leading axes, T time, N candles, K lags.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import DAY
from lmtrain.kline.inputs.sessions import Sessions
from lmtrain.kline.inputs.tables import EVERY_SYMBOL

LAGS = 4  # the candle that holds an event, and three after it
_ROUNDS = 4
_NEARBY = 129  # candles, which give the size that one would have had without its event
_SEASON_PRIOR = 20  # candles' worth of belief that a time of day is like any other
_LARGEST_RATIO = 20
_SHRINKAGE = 3  # squared standard errors. A smaller effect counts as none, so that chance ones do no harm.

Factors = Mapping[str, Sequence[float]]  # by name, for each lag


class Events:
    """The events of a table with `symbol`, `time` and `name`, as they fall on each symbol's sessions."""

    def __init__(self, table: pd.DataFrame, sessions: Mapping[str, Sessions]) -> None:
        self.sessions = sessions
        self._times = {key: rows.to_numpy() for key, rows in table.groupby(["name", "symbol"])["time"]}
        self._has_dates_alone = (table["time"] % DAY == 0).groupby(table["name"]).all()

    def times(self, name: str, symbol: str) -> np.ndarray:
        parts = [self._times[name, one] for one in {symbol, EVERY_SYMBOL} if (name, one) in self._times]
        return np.sort(np.concatenate(parts)) if parts else np.zeros(0, np.int64)

    def lags(self, name: str, symbol: str, times_T: np.ndarray) -> np.ndarray:
        """Whether each of a symbol's candles (..., T, K) comes that many after one that holds such an event."""
        events = self.times(name, symbol)
        sessions = self.sessions[symbol]
        lags_TK = np.zeros((*times_T.shape, LAGS), bool)
        if not len(events):
            return lags_TK
        closes_T = sessions.closes(times_T)
        # A candle holds what has happened since the one before it closed, so an event at night falls on the morning.
        edges = np.concatenate([closes_T[..., :1] - sessions.period, closes_T], axis=-1)
        holds_T = np.diff(events.searchsorted(edges)) > 0
        if sessions.is_intraday and self._has_dates_alone[name]:
            holds_T |= np.isin(times_T // DAY, events // DAY)
        lags_TK[..., 0] = holds_T
        for lag in range(1, LAGS):  # each candle counts for the latest event alone
            lags_TK[..., 1:, lag] = lags_TK[..., :-1, lag - 1] & ~holds_T[..., 1:]
        return lags_TK

    def factors(self, learnt: Factors, symbol: str, times_T: np.ndarray) -> np.ndarray:
        """Return the factor (..., T) by which the events change each candle's size."""
        logs_T = np.zeros(times_T.shape)
        for name, factors_K in learnt.items():
            if any(factor != 1 for factor in factors_K):
                logs_T += self.lags(name, symbol, times_T) @ np.log(factors_K)
        return np.exp(logs_T)


def fit_factors(
    sizes: pd.Series,
    symbols: pd.Series,
    times_N: np.ndarray,
    seasons_N6: np.ndarray,
    rows: Mapping[str, list[np.ndarray]],
) -> dict[str, list[float]]:
    """Return each event's factors. `rows` has, for each name and lag, the candles at that lag.

    A size is the product of a slowly changing level, the seasons and the events. Each is fitted in turn to what the
    others leave, so a report that always comes on a Friday afternoon is told from Friday afternoons.
    """
    logs = {name: np.zeros(LAGS) for name in rows}
    events_N = np.ones(len(sizes))
    seasonal_N = np.ones(len(sizes))
    seasons_6N = np.ones(seasons_N6.T.shape)
    for _ in range(_ROUNDS):
        by_symbol = (sizes / (events_N * seasonal_N)).groupby(symbols, sort=False)
        level = by_symbol.transform(lambda own: own.rolling(_NEARBY, min_periods=1, center=True).mean())
        ratios_N = (sizes / level).fillna(1).to_numpy()
        for slots_N, season_N in zip(seasons_N6.T, seasons_6N, strict=True):
            seasonal_N /= season_N
            left_N = (ratios_N / (events_N * seasonal_N)).clip(max=_LARGEST_RATIO)
            by_slot = (np.bincount(slots_N, left_N) + _SEASON_PRIOR) / (np.bincount(slots_N) + _SEASON_PRIOR)
            season_N[:] = by_slot[slots_N]
            seasonal_N *= season_N
        variance = (ratios_N / (events_N * seasonal_N)).clip(max=_LARGEST_RATIO).var()
        for name, of_lags in rows.items():
            for lag, own in enumerate(of_lags):
                events_N[own] /= np.exp(logs[name][lag])
                left = ratios_N[own] / (events_N[own] * seasonal_N[own])
                logs[name][lag] = _shrunk_log_mean(left, times_N[own], variance)
                events_N[own] *= np.exp(logs[name][lag])
    return {name: np.exp(of_lags).round(2).tolist() for name, of_lags in logs.items()}


def _shrunk_log_mean(ratios: np.ndarray, times: np.ndarray, usual_variance: float) -> float:
    """Symbols move together, so those that meet an event at the same time count as one observation."""
    if not len(ratios):
        return 0.0
    means = pd.Series(ratios.clip(1 / _LARGEST_RATIO, _LARGEST_RATIO)).groupby(times).mean()
    effect = np.log(means.mean())
    # A few events say little of their own variance, so the usual one counts as a few more.
    variance = (((means / means.mean() - 1) ** 2).sum() + 4 * usual_variance) / (len(means) + 3)
    return float(effect * max(0, 1 - _SHRINKAGE * variance / len(means) / max(effect**2, 1e-12)))
