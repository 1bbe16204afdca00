"""Windows of candles, each scaled by its own lookback.

Shapes: N candles, B windows, T time, C the six channels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lmtrain.kline import calendar
from lmtrain.kline.candles import CHANNELS

OPEN, HIGH, LOW, CLOSE, VOLUME, AMOUNT = range(len(CHANNELS))  # places along the axis C; the prices come first
EPSILON = 1e-5  # Kronos adds it to each standard deviation
_TINY = 10 * EPSILON  # a deviation that it would flatten
_ROUNDING = 1e-10  # a deviation under this share of its mean comes from float64, and not from the market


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
        scaled_BTC = (raw_BTC - mean) / scale_of(mean, std)
        return torch.from_numpy(scaled_BTC.clip(-self.clip, self.clip).astype(np.float32))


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


def scale_of(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return what a channel is divided by. That is Kronos's deviation plus `EPSILON`, but for a tiny deviation.

    A coin near 1e-5 gets its deviation alone, as it would if its prices were first multiplied by a large number.
    """
    is_tiny = (std < _TINY) & (std > _ROUNDING * abs(mean))
    return np.where(is_tiny, std, std + EPSILON)


def unscale(scaled: np.ndarray, mean: np.ndarray, std: np.ndarray, scale: np.ndarray | None = None) -> np.ndarray:
    """Turn scaled values back into prices. A channel that was flat, such as an absent volume, comes back flat."""
    return mean + scaled * np.where(std > 0, scale_of(mean, std) if scale is None else scale, 0.0)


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
    longest_lookback: int = 0  # every third window is scaled by up to so many candles, though it shows only its own

    @classmethod
    def over(cls, candles: pd.DataFrame, spec: WindowSpec) -> Self:
        """Take every window that lies within one symbol. The candles are in time order, symbol by symbol."""
        left_in_symbol = candles.groupby("symbol", sort=False).cumcount(ascending=False).to_numpy()
        values = np.ascontiguousarray(candles[CHANNELS].to_numpy(np.float64))
        return cls(values, np.flatnonzero(left_in_symbol >= spec.length - 1), spec)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, indices: np.ndarray) -> Tensor:
        x_BTC = self.spec.scale(self.raw(indices))
        if self.longest_lookback > self.spec.lookback:
            for place in np.flatnonzero(indices % 3 == 0):
                x_BTC[place] = self._scaled_with_history(indices[place])
        return x_BTC

    def _scaled_with_history(self, index: int) -> Tensor:
        """Return the end of a window with a longer lookback, or with as much of one as its symbol has."""
        start = self.starts[index]
        earlier = self.starts[max(0, index - (self.longest_lookback - self.spec.lookback)) : index]
        more = np.count_nonzero(start - earlier == np.arange(len(earlier), 0, -1))  # another symbol's lie further off
        spec = replace(self.spec, lookback=self.spec.lookback + int(more))
        return spec.scale(self.values_NC[None, start - more : start + self.spec.length])[0, more:]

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
