"""What the forecaster's network reads of candles, and the training windows of a table.

Shapes: `...` any leading axes, N candles, B windows, T the context, S steps, U = T + S, C the six channels.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lmtrain.errors import UserError
from lmtrain.kline import calendar
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecasting.moves import symbol_rows, to_moves
from lmtrain.kline.splits import Period

# The rows of each seasonal table. A break is the pause before a candle: none, within a day, or longer.
SEASONS = {"hour": 24, "weekday": 7, "hour_of_week": 168, "minute": 60, "five_minutes_of_day": 288, "break": 3}
WARM_UP = 16  # candles, before which a window's averages say too little to forecast from


@dataclass(frozen=True)
class Spans:
    lookback: int = 1024  # the candles that give a symbol's usual volatility
    context: int = 128  # the latest of them, which the network reads one by one
    horizon: int = 10
    period: int | None = None  # between candles, in microseconds


class Inputs(NamedTuple):
    moves_BT4: Tensor
    sizes_BT: Tensor
    usual_BT: Tensor  # the mean size over the lookback
    volumes_BT: Tensor
    seasons_BU6: Tensor  # of the steps too

    def to(self, device: torch.device) -> Self:
        return type(self)(*(part.to(device) for part in self))


def read_inputs(candles_TC: np.ndarray, times_U: np.ndarray, spans: Spans) -> Inputs:
    """Describe one series of candles, or a batch of them. Each candle's inputs depend on it and earlier ones alone."""
    moves_T4 = to_moves(candles_TC)
    gap, body = moves_T4[..., 0], moves_T4[..., 1]
    # Parkinson's estimate from the range is far less noisy than the return, and closes alone have only the return.
    from_range = gap**2 + abs(moves_T4[..., 1:]).sum(-1) ** 2 / (4 * np.log(2))
    sizes_T = np.sqrt(0.7 * from_range + 0.3 * (gap + body) ** 2)
    totals_T = sizes_T.cumsum(-1)
    totals_T[..., spans.lookback :] -= totals_T[..., : -spans.lookback].copy()
    usual_T = totals_T / np.arange(1, sizes_T.shape[-1] + 1).clip(max=spans.lookback)
    numbers = (moves_T4, sizes_T, usual_T, candles_TC[..., 4].clip(min=0))
    seasons_U6 = torch.from_numpy(_seasons(times_U, spans.period))
    return Inputs(*(torch.tensor(part, dtype=torch.float32) for part in numbers), seasons_U6)  # type: ignore[call-arg]


def _seasons(times_U: np.ndarray, period: int | None) -> np.ndarray:
    minute, hour, weekday = np.moveaxis(calendar.fields(times_U)[..., :3].astype(np.int16), -1, 0)
    pauses = np.diff(times_U, prepend=times_U[..., :1])
    is_break = pauses > np.timedelta64(int(1.5 * (period or 0)), "us")
    kind = is_break * (1 + (pauses > np.timedelta64(1, "D")))
    return np.stack([hour, weekday, 24 * weekday + hour, minute, 12 * hour + minute // 5, kind], -1).astype(np.int16)


def check_prices(candles: pd.DataFrame) -> None:
    """Refuse a series that has no log returns. A stray price of 0 in the middle of one is only a bad tick."""
    is_wrong = (candles["close"] <= 0).groupby(candles["symbol"], sort=False)
    if (wrong := (is_wrong.mean() > 0.05) | is_wrong.last()).any():
        raise UserError(
            f"The forecaster works on log returns, and {wrong.idxmax()} has closes of 0 or less. Remove those rows, "
            "or use experiment=kline_predictor for a series such as a spread."
        )


@dataclass(frozen=True)
class MoveWindows:
    """Windows of a context and a horizon. Each candle of the context is an origin, unless it is only history."""

    series: Inputs  # of the whole table, without a batch axis
    is_origin_N: Tensor
    ends: np.ndarray  # the row of each window's last outcome
    spans: Spans
    first_scored: int  # of a window's positions

    @classmethod
    def over(cls, period: Period, spans: Spans, most: int | None = None) -> Self:
        """Take every window for training. With `most`, take about that many at most, and score their later halves."""
        candles, symbols = period.candles, symbol_rows(period.candles).values()
        values, times = candles[CHANNELS].to_numpy(np.float64), calendar.on_the_clock(candles["timestamps"])
        series = Inputs(
            *map(torch.cat, zip(*(read_inputs(values[at], times[at], spans) for at in symbols), strict=True))
        )
        is_whole = candles.groupby("symbol", sort=False).cumcount().to_numpy() >= spans.context + spans.horizon - 1
        ends = np.flatnonzero(is_whole & ~np.roll(period.is_history, spans.horizon))
        first_scored = spans.context // 2 if most else min(WARM_UP, spans.context // 2)
        if most:
            stride = max(1, min(spans.context - first_scored, len(ends) // 16), len(ends) // most)
            ends = ends[::-stride][::-1]
        return cls(series, torch.from_numpy(~period.is_history) & (series.usual_BT > 0), ends, spans, first_scored)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, indices: np.ndarray) -> tuple[Tensor, ...]:
        """Return the `Inputs` of whole windows, and then which of their candles are scored as origins."""
        rows_BU = torch.from_numpy(self.rows(indices))
        is_scored_BT = self.is_origin_N[rows_BU[:, : self.spans.context]]
        is_scored_BT[:, : self.first_scored] = False
        return *(part[rows_BU] for part in self.series), is_scored_BT

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return self.ends[indices, None] + np.arange(1 - self.spans.context - self.spans.horizon, 1)
