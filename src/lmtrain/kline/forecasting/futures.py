"""What a model must say of the future, and the statistics that summarise and score it.

A `Forecaster` takes chosen candles of a table, the origins, and gives `Futures` for each: equally likely closes, and
paths of candles. The rest of the package needs no more of a model than that.

Shapes: B origins, P paths, Q equally likely closes, T history, S steps, C the six channels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated, NamedTuple, Protocol, TypedDict

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from lmtrain.core.settings import Count, Natural, NonNegative, Positive
from lmtrain.kline import calendar
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecasting.times import next_times
from lmtrain.kline.inputs.extra import ExtraInputs
from lmtrain.kline.windows import CLOSE

MAX_PATHS = 2000

NextTimes = Callable[[pd.DatetimeIndex, int], pd.DatetimeIndex]  # from a history's times, those of so many steps

PINBALL_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
LEAST_DRIFT = 0.05  # the share that a calibration keeps; not 0, which would leave no direction to score


@dataclass(frozen=True)
class Sampling:
    """The options of a forecast. Cutting the tails, as upstream's top-p of 0.9 does, makes bands too narrow."""

    paths: Annotated[Count, Field(le=MAX_PATHS)] = 100
    seed: Natural = 0
    temperature: NonNegative = 1.0
    top_k: Annotated[Count | None, BeforeValidator(lambda k: k or None)] = None  # upstream writes 0 for no limit
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    lookback: Annotated[Count, Field(ge=2, le=8192)] | None = None  # None: the model's
    context: Annotated[Count, Field(ge=4)] | None = None  # None: the model's
    unrotated: bool = False  # sample fine tokens as upstream does, not as they were trained

    def noise(self, origin_times: np.ndarray, steps: int, draws: int) -> np.ndarray:
        """Return uniform numbers (B, P, S, draws), seeded by each origin's time, so no forecast depends on another."""
        seeds = origin_times.astype("datetime64[us]").view(np.uint64)
        noise = [np.random.default_rng([self.seed, int(seed)]).random((steps, self.paths, draws)) for seed in seeds]
        return np.stack(noise).swapaxes(1, 2)


class PathOptions(TypedDict, total=False):
    """The keywords of every method that samples paths. `Sampling` has their defaults and ranges."""

    paths: int
    seed: int


class SamplingOptions(PathOptions, total=False):
    """The keywords that make a `Sampling`."""

    temperature: float
    top_k: int | None
    top_p: float
    lookback: int | None
    context: int | None
    unrotated: bool


class Futures(Protocol):
    """What a model says of a batch of origins, in real prices."""

    def closes(self) -> np.ndarray:
        """Return equally likely closes (B, Q, S). Only each step's own distribution counts, and not their order."""

    def paths(self, shocks_BNS: np.ndarray | None = None) -> np.ndarray:
        """Return valid candles (B, P, S, C) that continue each history.

        With shocks, of which there are at least P, path `p` tends to rise at a step as far as shock `p` ranks high.
        """


FuturesAt = Callable[[np.ndarray, np.ndarray, np.ndarray], Futures]  # from rows, histories and times


class Batch(NamedTuple):
    """The futures of a batch of origins."""

    origins: np.ndarray  # rows of the table
    times: list[pd.DatetimeIndex]
    history_BTC: np.ndarray
    futures: Futures

    @property
    def steps(self) -> int:
        return len(self.times[0])

    @property
    def last_close_B1(self) -> np.ndarray:
        return self.history_BTC[:, -1:, CLOSE]

    def outcomes_BS(self, candles: pd.DataFrame) -> np.ndarray:
        """Return the real closes that followed each origin."""
        return candles["close"].to_numpy()[self.origins[:, None] + 1 + np.arange(self.steps)]


class Forecaster(ABC):
    """A model under one set of options. Nothing after an origin reaches that origin's futures.

    Attributes:
        lookback: The most candles of history that it uses.
        least_history: The fewest that it forecasts from.
        scored_history: Those that a scored origin needs, which also give the random walk its volatility.
        extra: The events and covariates that it is told of, which its rivals get too.
        after_batch: Called where a long job can be stopped.
    """

    samples_closes = True  # and does not compute their quantiles, so that more paths give better tails

    def __init__(self, sampling: Sampling, lookback: int, least_history: int, scored_history: int) -> None:
        self.sampling = sampling
        self.lookback = lookback
        self.least_history = least_history
        self.scored_history = scored_history
        self.extra = ExtraInputs()
        self.after_batch: Callable[[], None] = lambda: None

    @abstractmethod
    def origins_at_once(self, steps: int) -> int:
        """Return how many histories fit in one call of `futures`."""

    @abstractmethod
    def futures(self, history_BTC: np.ndarray, times_BT: np.ndarray) -> Futures:
        """`times_BT` has the times of the history and then those of the S steps, on the market's own clock."""

    def futures_in(self, candles: pd.DataFrame) -> FuturesAt:
        """Return a function like `futures` that takes the origins' rows first, for a model that reads more of them."""
        return lambda rows, history_BTC, times_BT: self.futures(history_BTC, times_BT)

    def has_signal(self, steps: int) -> bool:
        """Whether validation bore out the drift over so many steps."""
        return False

    def history_lengths(self, known: np.ndarray) -> np.ndarray:
        """Return how many of so many known candles to use. Only histories of one length share a batch."""
        return known.clip(max=self.lookback)

    def forecast(
        self, candles: pd.DataFrame, origins: np.ndarray, steps: int, times_after: NextTimes | None = next_times
    ) -> Iterator[Batch]:
        """Yield batches of futures. The candles are symbol by symbol and oldest first, and `origins` are rows.

        Without `times_after`, the steps have the times of the table's next rows, as a trader knows the holidays.
        """
        values = candles[CHANNELS].to_numpy(np.float64)
        stamps = pd.DatetimeIndex(candles["timestamps"])
        clock = calendar.on_the_clock(stamps)
        size = self.origins_at_once(steps)
        futures_at = self.futures_in(candles)
        known = candles.groupby("symbol", sort=False).cumcount().to_numpy() + 1
        lengths = self.history_lengths(known[origins])
        for length in np.unique(lengths):
            same_length = origins[lengths == length]
            for rows in np.split(same_length, range(size, len(same_length), size)):
                if times_after:
                    coming = [times_after(stamps[row + 1 - known[row] : row + 1], steps) for row in rows]
                else:
                    coming = [stamps[row + 1 : row + 1 + steps] for row in rows]
                past_BT = rows[:, None] + np.arange(1 - length, 1)
                times_BT = np.hstack([clock[past_BT], [calendar.on_the_clock(times) for times in coming]])
                history_BTC = values[past_BT]
                yield Batch(rows, coming, history_BTC, futures_at(rows, history_BTC, times_BT))
                self.after_batch()


def even_levels(count: int) -> np.ndarray:
    """Return the levels at which `quantiles` places that many sorted values."""
    return np.arange(1, count + 1) / (count + 1)


def normal_quantiles(levels: np.ndarray) -> np.ndarray:
    return np.array([NormalDist().inv_cdf(level) for level in levels])


def quantiles(values_BQS: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Return quantiles (levels, B, S) by Weibull's rule, which is unbiased however few values there are."""
    return np.quantile(values_BQS, levels, axis=1, method="weibull")


def shortfall(values_BQS: np.ndarray, level: float) -> np.ndarray:
    """Return the mean of the lowest `level` of the values."""
    return np.sort(values_BQS, axis=1)[:, : max(1, int(level * values_BQS.shape[1]))].mean(1)


def quantile_columns(closes_BQS: np.ndarray, levels: Mapping[str, float]) -> dict[str, np.ndarray]:
    """Return the quantiles by their columns' names, and beside each lower one the expected shortfall."""
    columns = {}
    for name, level in levels.items():
        (columns[name],) = quantiles(closes_BQS, [level])
        if level < 0.5:
            columns[name.replace("_q", "_es")] = shortfall(closes_BQS, level)
    return columns


def volatility(closes_BQS: np.ndarray, last_close_B1: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the log return up to each step, which is NaN if a price may not be positive."""
    with np.errstate(all="ignore"):
        return np.log(closes_BQS / last_close_B1[:, None]).std(1)


def crps(values_BQS: np.ndarray, outcomes_BS: np.ndarray) -> np.ndarray:
    """Return the continuous ranked probability score, which is a mean absolute error for distributions."""
    count = values_BQS.shape[1]
    ranks_Q1 = (2 * np.arange(count)[:, None] + 1 - count) / count
    return (abs(values_BQS - outcomes_BS[:, None]) - ranks_Q1 * np.sort(values_BQS, axis=1)).mean(1)


def pinball(quantiles_LBS: np.ndarray, outcomes_BS: np.ndarray) -> np.ndarray:
    """Return the mean pinball loss of the quantiles at `PINBALL_LEVELS`."""
    errors_LBS = outcomes_BS - quantiles_LBS
    levels_L11 = np.array(PINBALL_LEVELS)[:, None, None]
    return np.maximum(levels_L11 * errors_LBS, (levels_L11 - 1) * errors_LBS).mean(0)


def walk_deviation(history_BTC: np.ndarray, steps: int) -> np.ndarray:
    """Return the standard deviation (B, S) of a random walk with the history's volatility."""
    changes_BT = np.diff(history_BTC[..., CLOSE])
    return np.sqrt(np.square(changes_BT).mean(1, keepdims=True) * np.arange(1, steps + 1))


def ranks(values_BQS: np.ndarray) -> np.ndarray:
    """Return each value's place, from 0, among those of its origin and step."""
    return values_BQS.argsort(axis=1, kind="stable").argsort(axis=1)


def in_order_of(template_BQS: np.ndarray, values_BQS: np.ndarray) -> np.ndarray:
    """Deal out each step's values so that they rank as the template's do (the Schaake shuffle)."""
    return np.take_along_axis(np.sort(values_BQS, axis=1), ranks(template_BQS), axis=1)
