"""From chosen candles of a table, the origins, to the paths that go on from each.

Shapes: B origins, P paths, T history, S steps, C the six channels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from lmtrain.kline import calendar
from lmtrain.kline.calibration import Calibration, walk_deviation
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.paths import Sampler

_BATCH_NUMBERS = 2**16  # origins times paths times the predictor's width


class Futures(NamedTuple):
    origins: np.ndarray  # rows of the table
    times: list[pd.DatetimeIndex]
    history_BTC: np.ndarray
    paths_BPSC: np.ndarray

    @property
    def last_close_B1(self) -> np.ndarray:
        return self.history_BTC[:, -1:, 3]

    def outcomes_BS(self, candles: pd.DataFrame) -> np.ndarray:
        return candles["close"].to_numpy()[self.origins[:, None] + 1 + np.arange(self.paths_BPSC.shape[2])]


@dataclass(frozen=True)
class Forecaster:
    """The candles that it takes are symbol by symbol and oldest first. Nothing after an origin reaches its paths."""

    sampler: Sampler
    lookback: int  # the most history that it uses
    calibration: Calibration | None
    after_batch: Callable[[], None] = lambda: None  # where a long job can be stopped

    def futures(
        self, candles: pd.DataFrame, origins: np.ndarray, steps: int, times: pd.DatetimeIndex | None = None
    ) -> Iterator[Futures]:
        """In batches of origins with as much history."""
        values, stamps = candles[CHANNELS].to_numpy(np.float64), pd.DatetimeIndex(candles["timestamps"])
        clock, sampling = calendar.on_the_clock(stamps), self.sampler.sampling
        known = candles.groupby("symbol", sort=False).cumcount().to_numpy() + 1
        lengths = known[origins].clip(max=self.lookback)
        size = max(1, _BATCH_NUMBERS // (sampling.paths * max(64, self.sampler.predictor.config.width)))
        for length in np.unique(lengths):
            alike = origins[lengths == length]
            for rows in np.split(alike, range(size, len(alike), size)):
                coming = [
                    calendar.next_times(stamps[row + 1 - known[row] : row + 1], steps) if times is None else times
                    for row in rows
                ]
                past_BT = rows[:, None] + np.arange(1 - length, 1)
                fields = calendar.fields(np.hstack([clock[past_BT], [*map(calendar.on_the_clock, coming)]]))
                paths_BPSC = self.sampler.paths(values[past_BT], fields, sampling.luck(clock[rows], steps))
                yield Futures(rows, coming, values[past_BT], self._finished(paths_BPSC, values[past_BT]))
                self.after_batch()

    def fit_calibration(self, candles: pd.DataFrame, origins: np.ndarray, steps: int) -> Calibration:
        parts = [
            (
                futures.paths_BPSC[..., 3] - futures.last_close_B1[:, None],
                futures.outcomes_BS(candles) - futures.last_close_B1,
                walk_deviation(futures.history_BTC, steps),
            )
            for futures in replace(self, calibration=None).futures(candles, origins, steps)
        ]
        return Calibration.fit(*map(np.concatenate, zip(*parts, strict=True)))

    def _finished(self, paths_BPSC: np.ndarray, history_BTC: np.ndarray) -> np.ndarray:
        if self.calibration:
            paths_BPSC = self.calibration.apply(paths_BPSC, history_BTC)
        lowest = history_BTC[..., :4].min((1, 2))[:, None, None, None]  # a price that has been positive stays so
        paths_BPSC[..., :4] = paths_BPSC[..., :4].clip(min=np.where(lowest > 0, lowest / 100, -np.inf))
        return paths_BPSC


def possible_origins(candles: pd.DataFrame, lookback: int, steps: int, barred: np.ndarray | None = None) -> np.ndarray:
    """The rows with a whole lookback, and with outcomes for all steps, of which none is barred."""
    by_symbol = candles.groupby("symbol", sort=False)
    rows = np.flatnonzero((by_symbol.cumcount() >= lookback - 1) & (by_symbol.cumcount(ascending=False) >= steps))
    if barred is None:
        return rows
    barred_before = np.concatenate([[0], barred.cumsum()])
    return rows[barred_before[rows + steps + 1] == barred_before[rows]]
