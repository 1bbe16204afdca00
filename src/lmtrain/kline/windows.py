"""Windows of candles, each scaled by its own lookback.

Shapes: N candles, B windows, T time, C the six channels.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lmtrain.kline import calendar
from lmtrain.kline.candles import CHANNELS

log = logging.getLogger(__name__)

OPEN, HIGH, LOW, CLOSE, VOLUME, AMOUNT = range(len(CHANNELS))  # places along the axis C; the prices come first
EPSILON = 1e-5  # Kronos adds it to each standard deviation


@dataclass(frozen=True)
class WindowSpec:
    lookback: int = 90
    horizon: int = 10
    clip: float = 5.0

    @property
    def length(self) -> int:
        return self.lookback + self.horizon + 1

    @property
    def inference_batch_size(self) -> int:
        """Windows to take at once outside training: a few thousand candles, which fit a CPU's cache."""
        return max(1, 4096 // self.length)

    def __str__(self) -> str:
        return f"{self.length} candles (data.lookback {self.lookback} + data.horizon {self.horizon} + 1)"

    def statistics(self, raw_BTC: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and deviation of the lookback alone, which is all that a forecast could know."""
        lookback = raw_BTC[:, : self.lookback]
        # Measured from the first candle, a flat channel has a deviation of exactly 0 however large it is.
        moves = lookback - lookback[:, :1]
        return lookback[:, :1] + moves.mean(axis=1, keepdims=True), moves.std(axis=1, keepdims=True)

    def scale(self, raw_BTC: np.ndarray) -> Tensor:
        """Scale and clip windows. They must be float64: a large turnover with a small spread is lost in float32."""
        mean, std = self.statistics(raw_BTC)
        return torch.from_numpy(np.clip((raw_BTC - mean) / (std + EPSILON), -self.clip, self.clip).astype(np.float32))


def trailing_windows(candles: pd.DataFrame, spec: WindowSpec) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of the scaled lookbacks that end at each candle of one symbol, with their calendars.

    The first candle fills in for those before it, and the last one fills the last batch, so that all have one shape
    and round alike however many candles follow.
    """
    values = candles[CHANNELS].to_numpy(np.float64)
    size = spec.inference_batch_size
    calendar_N5 = calendar.fields(calendar.on_the_clock(candles["timestamps"]))
    for first in range(0, len(values), size):
        rows_BT = (np.arange(first, first + size)[:, None] + np.arange(1 - spec.lookback, 1)).clip(0, len(values) - 1)
        yield spec.scale(values[rows_BT]), torch.from_numpy(calendar_N5[rows_BT])


def unscale(scaled: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Turn scaled values back into prices. A channel that was flat, such as an absent volume, comes back flat."""
    return mean + scaled * np.where(std > 0, std + EPSILON, 0.0)


def warn_of_tiny_prices(candles: pd.DataFrame) -> None:
    moves = candles.groupby("symbol", sort=False)["close"].diff().abs()
    typical = moves[moves > 0].groupby(candles["symbol"]).median()
    tiny = list(typical.index[typical < EPSILON / 2])
    if tiny:
        log.warning(
            f"Prices of {', '.join(tiny[:8])} move by less than the {EPSILON:g} that Kronos's scaling adds. "
            "It flattens them, so scores look good and candles come back wrong. Multiply those prices by a power of 10."
        )


def make_valid(candles: np.ndarray) -> np.ndarray:
    """Stretch high and low to hold the other prices, and lift a negative volume or amount to 0."""
    valid = candles.copy()
    valid[..., HIGH] = candles[..., :VOLUME].max(axis=-1)
    valid[..., LOW] = candles[..., :VOLUME].min(axis=-1)
    valid[..., VOLUME:] = candles[..., VOLUME:].clip(min=0)
    return valid


@dataclass(frozen=True)
class Windows:
    """Windows held as one array of candles and the row where each starts."""

    values_NC: np.ndarray
    starts: np.ndarray
    spec: WindowSpec

    @classmethod
    def over(cls, candles: pd.DataFrame, spec: WindowSpec) -> Self:
        """Take every window that lies within one symbol. The candles are in time order, symbol by symbol."""
        left_in_symbol = candles.groupby("symbol", sort=False).cumcount(ascending=False).to_numpy()
        values = np.ascontiguousarray(candles[CHANNELS].to_numpy(np.float64))
        return cls(values, np.flatnonzero(left_in_symbol >= spec.length - 1), spec)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, indices: np.ndarray) -> Tensor:
        return self.spec.scale(self.raw(indices))

    def raw(self, indices: np.ndarray) -> np.ndarray:
        return self.values_NC[self.rows(indices)]

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return self.starts[indices, None] + np.arange(self.spec.length)

    def thinned(self, limit: int) -> "Windows":
        """Keep about `limit` windows at a regular stride, or as many more as it takes to cover every candle."""
        stride = min(math.ceil(len(self) / limit), self.spec.length)
        if stride <= 1:
            return self
        symbols = np.split(self.starts, np.flatnonzero(np.diff(self.starts) > 1) + 1)
        starts = np.concatenate([np.union1d(starts[::stride], starts[-1:]) for starts in symbols])
        return Windows(self.values_NC, starts, self.spec)


@dataclass(frozen=True)
class DatedWindows:
    windows: Windows
    calendar_N5: np.ndarray

    @classmethod
    def of(cls, windows: Windows, times: pd.Series) -> Self:
        return cls(windows, calendar.fields(calendar.on_the_clock(times)))

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.windows[indices], torch.from_numpy(self.calendar_N5[self.windows.rows(indices)])
