"""From chosen candles of a table, the origins, to calibrated paths that continue from each.

Shapes: B origins, P paths, T history, S steps, C the six channels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Protocol

import numpy as np
import pandas as pd
from pydantic import Field

from lmtrain.core.settings import Count, Natural, NonNegative, Positive
from lmtrain.kline import calendar
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecast.calibration import Calibration, walk_deviation
from lmtrain.kline.forecast.times import next_times

MAX_PATHS = 2000


@dataclass(frozen=True)
class Sampling:
    """The options of a forecast. Cutting the tails, as upstream's top-p of 0.9 does, makes bands too narrow."""

    paths: Annotated[Count, Field(le=MAX_PATHS)] = 100
    seed: Natural = 0
    temperature: NonNegative = 1.0
    top_k: Count | None = None
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    lookback: Annotated[Count, Field(ge=2, le=8192)] | None = None  # None: the model's
    context: Annotated[Count, Field(ge=4)] | None = None  # likewise
    unrotated: bool = False  # sample fine tokens as upstream does, not as they were trained

    def noise(self, origin_times: np.ndarray, steps: int, draws: int) -> np.ndarray:
        """Return uniform numbers (B, P, S, draws), seeded by each origin's time, so no forecast depends on another."""
        seeds = origin_times.astype("datetime64[us]").view(np.uint64)
        noise = [np.random.default_rng([self.seed, int(seed)]).random((steps, self.paths, draws)) for seed in seeds]
        return np.stack(noise).swapaxes(1, 2)


class PathSampler(Protocol):
    """All that forecasting needs from a model of candles."""

    @property
    def lookback(self) -> int:
        """The most candles of history that it uses."""

    @property
    def origins_at_once(self) -> int:
        """How many histories fit in one call."""

    def sample(self, history_BTC: np.ndarray, times_BT: np.ndarray) -> np.ndarray:
        """Return valid candles (B, P, S, C) in real prices, which continue each history from its last close.

        `times_BT` has the times of the history and then those of the S steps, on the market's own clock.
        """


class PathBatch(NamedTuple):
    """The paths from a batch of origins."""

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
    """A sampler with its calibration. Nothing after an origin reaches that origin's paths."""

    sampler: PathSampler
    calibration: Calibration | None
    after_batch: Callable[[], None] = lambda: None  # where a long job can be stopped

    def sample_paths(
        self, candles: pd.DataFrame, origins: np.ndarray, steps: int, times: pd.DatetimeIndex | None = None
    ) -> Iterator[PathBatch]:
        """Yield batches of paths. The candles are symbol by symbol and oldest first, and `origins` are rows."""
        values, stamps = candles[CHANNELS].to_numpy(np.float64), pd.DatetimeIndex(candles["timestamps"])
        clock, size = calendar.on_the_clock(stamps), self.sampler.origins_at_once
        known = candles.groupby("symbol", sort=False).cumcount().to_numpy() + 1
        lengths = known[origins].clip(max=self.sampler.lookback)
        for length in np.unique(lengths):
            alike = origins[lengths == length]
            for rows in np.split(alike, range(size, len(alike), size)):
                coming = [
                    next_times(stamps[row + 1 - known[row] : row + 1], steps) if times is None else times
                    for row in rows
                ]
                past_BT = rows[:, None] + np.arange(1 - length, 1)
                times_BT = np.hstack([clock[past_BT], [*map(calendar.on_the_clock, coming)]])
                paths_BPSC = self.sampler.sample(values[past_BT], times_BT)
                yield PathBatch(rows, coming, values[past_BT], self._calibrated(paths_BPSC, values[past_BT]))
                self.after_batch()

    def fit_calibration(self, candles: pd.DataFrame, origins: np.ndarray, steps: int) -> Calibration:
        parts = [
            (
                batch.paths_BPSC[..., 3] - batch.last_close_B1[:, None],
                batch.outcomes_BS(candles) - batch.last_close_B1,
                walk_deviation(batch.history_BTC, steps),
            )
            for batch in replace(self, calibration=None).sample_paths(candles, origins, steps)
        ]
        return Calibration.fit(*map(np.concatenate, zip(*parts, strict=True)))

    def _calibrated(self, paths_BPSC: np.ndarray, history_BTC: np.ndarray) -> np.ndarray:
        if self.calibration:
            paths_BPSC = self.calibration.apply(paths_BPSC, history_BTC)
        lowest = history_BTC[..., :4].min((1, 2))[:, None, None, None]  # a price that has been positive stays so
        paths_BPSC[..., :4] = paths_BPSC[..., :4].clip(min=np.where(lowest > 0, lowest / 100, -np.inf))
        return paths_BPSC


def possible_origins(
    candles: pd.DataFrame, lookback: int, steps: int, excluded: np.ndarray | None = None
) -> np.ndarray:
    """Return the rows that have a whole lookback before them and all outcomes after, with none excluded."""
    by_symbol = candles.groupby("symbol", sort=False)
    rows = np.flatnonzero((by_symbol.cumcount() >= lookback - 1) & (by_symbol.cumcount(ascending=False) >= steps))
    if excluded is None:
        return rows
    excluded_before = np.concatenate([[0], excluded.cumsum()])
    return rows[excluded_before[rows + steps + 1] == excluded_before[rows]]
