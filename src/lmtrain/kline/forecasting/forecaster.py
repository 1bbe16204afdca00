"""From chosen candles of a table, the origins, to the futures that a model sees for each.

Shapes: B origins, P paths, Q equally likely closes, T history, S steps, C the six channels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Protocol

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from lmtrain.core.settings import Count, Natural, NonNegative, Positive
from lmtrain.kline import calendar
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecasting.times import next_times

MAX_PATHS = 2000

NextTimes = Callable[[pd.DatetimeIndex, int], pd.DatetimeIndex]  # from a history's times, those of so many steps


@dataclass(frozen=True)
class Sampling:
    """The options of a forecast. Cutting the tails, as upstream's top-p of 0.9 does, makes bands too narrow."""

    paths: Annotated[Count, Field(le=MAX_PATHS)] = 100
    seed: Natural = 0
    temperature: NonNegative = 1.0
    top_k: Annotated[Count | None, BeforeValidator(lambda k: k or None)] = None  # upstream writes 0 for no limit
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    lookback: Annotated[Count, Field(ge=2, le=8192)] | None = None  # None: the model's
    context: Annotated[Count, Field(ge=4)] | None = None  # likewise
    unrotated: bool = False  # sample fine tokens as upstream does, not as they were trained

    def noise(self, origin_times: np.ndarray, steps: int, draws: int) -> np.ndarray:
        """Return uniform numbers (B, P, S, draws), seeded by each origin's time, so no forecast depends on another."""
        seeds = origin_times.astype("datetime64[us]").view(np.uint64)
        noise = [np.random.default_rng([self.seed, int(seed)]).random((steps, self.paths, draws)) for seed in seeds]
        return np.stack(noise).swapaxes(1, 2)


class Futures(Protocol):
    """What a model says of a batch of origins, in real prices."""

    def closes(self) -> np.ndarray:
        """Return equally likely closes (B, Q, S). Only each step's own distribution counts, and not their order."""

    def paths(self, shocks_BNS: np.ndarray | None = None) -> np.ndarray:
        """Return valid candles (B, P, S, C) that continue each history.

        With shocks, of which there are at least P, path `p` tends to rise at a step as far as shock `p` ranks high.
        """


class Batch(NamedTuple):
    """The futures of a batch of origins."""

    origins: np.ndarray  # rows of the table
    times: list[pd.DatetimeIndex]
    history_BTC: np.ndarray
    futures: Futures

    @property
    def last_close_B1(self) -> np.ndarray:
        return self.history_BTC[:, -1:, 3]

    def outcomes_BS(self, candles: pd.DataFrame) -> np.ndarray:
        return candles["close"].to_numpy()[self.origins[:, None] + 1 + np.arange(len(self.times[0]))]


class Forecaster(ABC):
    """A model under one set of options. Nothing after an origin reaches that origin's futures.

    Attributes:
        lookback: The most candles of history that it uses.
        least_history: The fewest that it forecasts from.
        scored_history: Those that a scored origin needs, which also give the random walk its volatility.
        after_batch: Called where a long job can be stopped.
    """

    ignores_jumps = False  # whether it takes a split or a bad close for no move. The random walk then does too.

    def __init__(self, sampling: Sampling, lookback: int, least_history: int, scored_history: int) -> None:
        self.sampling = sampling
        self.lookback = lookback
        self.least_history = least_history
        self.scored_history = scored_history
        self.after_batch: Callable[[], None] = lambda: None

    @abstractmethod
    def origins_at_once(self, steps: int) -> int:
        """Return how many histories fit in one call of `futures`."""

    @abstractmethod
    def futures(self, history_BTC: np.ndarray, times_BT: np.ndarray) -> Futures:
        """`times_BT` has the times of the history and then those of the S steps, on the market's own clock."""

    def history_lengths(self, known: np.ndarray) -> np.ndarray:
        """Return how many of so many known candles to use. Only histories of one length share a batch."""
        return known.clip(max=self.lookback)

    def forecast(
        self, candles: pd.DataFrame, origins: np.ndarray, steps: int, times_after: NextTimes = next_times
    ) -> Iterator[Batch]:
        """Yield batches of futures. The candles are symbol by symbol and oldest first, and `origins` are rows."""
        values, stamps = candles[CHANNELS].to_numpy(np.float64), pd.DatetimeIndex(candles["timestamps"])
        clock, size = calendar.on_the_clock(stamps), self.origins_at_once(steps)
        known = candles.groupby("symbol", sort=False).cumcount().to_numpy() + 1
        lengths = self.history_lengths(known[origins])
        for length in np.unique(lengths):
            alike = origins[lengths == length]
            for rows in np.split(alike, range(size, len(alike), size)):
                coming = [times_after(stamps[row + 1 - known[row] : row + 1], steps) for row in rows]
                past_BT = rows[:, None] + np.arange(1 - length, 1)
                times_BT = np.hstack([clock[past_BT], [*map(calendar.on_the_clock, coming)]])
                history_BTC = values[past_BT]
                yield Batch(rows, coming, history_BTC, self.futures(history_BTC, times_BT))
                self.after_batch()
