"""The forecaster's network and its inputs: from a symbol's recent moves, the size of each coming candle and the drift.

It learns sizes and not returns, because a candle's range shows its volatility with a fraction of a return's noise.
Everything that it reads is a ratio to the recent size, so one network serves any price and any symbol.

Shapes: N candles, B windows, T the context, L its last positions, S steps, U = T + S, C the six channels, D width.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.errors import UserError
from lmtrain.kline import calendar
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecaster_config import ForecasterConfig
from lmtrain.kline.forecasting.moves import clipped, symbol_rows, to_moves
from lmtrain.kline.inputs.extra import ExtraInputs
from lmtrain.kline.splits import Period
from lmtrain.kline.windows import VOLUME
from lmtrain.nn.block import Block, Stack
from lmtrain.nn.tuned import RMSNorm

# The rows of each seasonal table. A break is the pause before a candle: none, within a day, or longer.
SEASONS = {"hour": 24, "weekday": 7, "hour_of_week": 168, "minute": 60, "five_minutes_of_day": 288, "break": 3}
WARM_UP = 16  # candles, before which a window's averages say too little to forecast from
_MOST_BAD_CLOSES = 0.05  # the share of closes of 0 or less that can still be bad ticks

MAX_DRIFT_STEPS = 64
_HALF_LIVES = (0.01, 1, 3, 8, 24, 72, 1e4)  # of the moving averages, in candles
_RECENT = 5  # the index of the average that the others are measured against
_DECAYS = (torch.inf, 1, 4, 16)  # the log size ahead is a sum of curves that fade over so many steps
_FEATURES = 24
_SEASON_SPEED = 4  # times the other weights' rate, so that the seasons are learnt before a small file is overfitted
SIZE_FLOOR = 0.02  # the share of the usual size that is added to each, because a flat candle has no logarithm
_TINY = 1e-12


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


def read_inputs(candles_TC: np.ndarray, times_U: np.ndarray, spans: Spans, events_T: np.ndarray | float = 1) -> Inputs:
    """Describe one series of candles, or a batch of them. Each candle's inputs depend on it and earlier ones alone.

    The factors of known events are taken out, so that the network sees a market without them.
    """
    moves_T4 = clipped(to_moves(candles_TC) / np.expand_dims(events_T, -1))
    gap = moves_T4[..., 0]
    body = moves_T4[..., 1]
    # Parkinson's estimate from the range is far less noisy than the return, and closes alone have only the return.
    from_range = gap**2 + abs(moves_T4[..., 1:]).sum(-1) ** 2 / (4 * np.log(2))
    sizes_T = np.sqrt(0.7 * from_range + 0.3 * (gap + body) ** 2)
    totals_T = sizes_T.cumsum(-1)
    totals_T[..., spans.lookback :] -= totals_T[..., : -spans.lookback].copy()
    usual_T = totals_T / np.arange(1, sizes_T.shape[-1] + 1).clip(max=spans.lookback)
    numbers = (moves_T4, sizes_T, usual_T, candles_TC[..., VOLUME].clip(min=0) / events_T)
    seasons_U6 = torch.from_numpy(_seasons(times_U, spans.period))
    return Inputs(*(torch.tensor(part, dtype=torch.float32) for part in numbers), seasons_U6)  # type: ignore[call-arg]


def read_table(candles: pd.DataFrame, spans: Spans, extra: ExtraInputs) -> Inputs:
    """Describe all the candles of a table, without a batch axis."""
    values = candles[CHANNELS].to_numpy(np.float64)
    times = calendar.on_the_clock(candles["timestamps"])
    events_N = extra.event_factors(candles)
    parts = [read_inputs(values[rows], times[rows], spans, events_N[rows]) for rows in symbol_rows(candles).values()]
    return Inputs(*(torch.cat(of_symbols) for of_symbols in zip(*parts, strict=True)))


def _seasons(times_U: np.ndarray, period: int | None) -> np.ndarray:
    minute, hour, weekday = np.moveaxis(calendar.fields(times_U)[..., :3].astype(np.int16), -1, 0)
    pauses = np.diff(times_U, prepend=times_U[..., :1])
    is_break = pauses > np.timedelta64(int(1.5 * (period or 0)), "us")
    is_long = pauses > np.timedelta64(1, "D")
    kind = np.select([is_break & is_long, is_break], [2, 1], default=0)
    return np.stack([hour, weekday, 24 * weekday + hour, minute, 12 * hour + minute // 5, kind], -1).astype(np.int16)


def check_prices(candles: pd.DataFrame) -> None:
    """Refuse a series that has no log returns. A stray price of 0 in the middle of one is only a bad tick."""
    by_symbol = (candles["close"] <= 0).groupby(candles["symbol"], sort=False)
    wrong = (by_symbol.mean() > _MOST_BAD_CLOSES) | by_symbol.last()
    if wrong.any():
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
    def over(cls, period: Period, spans: Spans, extra: ExtraInputs, most: int | None = None) -> Self:
        """Take every window for training. With `most`, take about that many at most, and score their later halves."""
        candles = period.candles
        series = read_table(candles, spans, extra)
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


class Prediction(NamedTuple):
    log_sizes_BLS: Tensor  # of each coming candle
    drifts_BLS: Tensor  # the log return up to each step, over its scale
    hidden_BLD: Tensor
    excess_BLS: Tensor  # the log size without its season, over the usual size

    @property
    def scales_BLS(self) -> Tensor:
        """The spread of the log return up to each step, but for a factor that the calibration supplies."""
        return (2 * self.log_sizes_BLS).exp().cumsum(-1).sqrt()


class KlineForecaster(nn.Module):
    def __init__(self, config: ForecasterConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.seasons = nn.Parameter(torch.zeros(sum(SEASONS.values())))
        self.embed = nn.Linear(_FEATURES, width)
        dropouts = {"residual_dropout": config.dropout, "ff_dropout": config.dropout}
        self.transformer = Stack(Block(width, config.heads, 2 * width, **dropouts) for _ in range(config.layers))  # type: ignore[arg-type]
        self.norm = RMSNorm(width)
        self.size_head = nn.Linear(_FEATURES + width, len(_DECAYS))
        self.drift_head = nn.Linear(_FEATURES + width, MAX_DRIFT_STEPS)
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        """Start as a mean of the moving averages, in which the short ones count for the near steps alone."""
        for weight in (*self.size_head.parameters(), *self.drift_head.parameters()):
            weight.zero_()
        self.size_head.weight[0, :8] = torch.tensor([0, 0.05, 0.1, 0.2, 0.2, 0, 0.3, 0.1])
        self.size_head.weight[2, :8] = torch.tensor([0.05, 0.1, 0.1, 0.05, 0, 0, -0.3, 0])

    def forward(self, inputs: Inputs, steps: int, last: int | None = None) -> Prediction:
        """Look `steps` ahead from each of the `last` candles, or from all. The seasons reach that much further."""
        seasons_BU = self.seasonal_factors(inputs.seasons_BU6)
        length = seasons_BU.size(1) - steps
        device = seasons_BU.device
        kept = slice(-(last or length), None)
        with torch.autocast(device.type, enabled=False):
            x_BTF, recent_BT1 = _features(Inputs(*(part[:, :length] for part in inputs)), seasons_BU[:, :length].exp())
        h_BLD = self.norm(self.transformer(self.embed(x_BTF), self.config.width // self.config.heads))[:, kept]
        with torch.autocast(device.type, enabled=False):
            read = torch.cat([x_BTF[:, kept], h_BLD.float()], -1)
            # If the drift trained the Transformer, it would learn a small file's returns by heart and spoil the sizes.
            weights = self.size_head(read)
            drifts = self.drift_head(read.detach())
            curves = (-torch.arange(steps, device=device) / read.new_tensor(_DECAYS)[:, None]).exp()
            plain = recent_BT1[:, kept].log() + weights @ curves
            log_sizes = plain + seasons_BU[:, 1:].unfold(1, steps, 1)[:, kept]
            excess = plain - (inputs.usual_BT[:, :length][:, kept, None] + _TINY).log()
        return Prediction(log_sizes, F.pad(drifts, (0, steps - MAX_DRIFT_STEPS)), h_BLD, excess)

    @property
    def log_seasons(self) -> Tensor:
        return _SEASON_SPEED * self.seasons

    def seasonal_factors(self, seasons_BU6: Tensor) -> Tensor:
        """Return the log of the factor by which each candle's time changes its size."""
        starts = torch.tensor(np.cumsum([0, *SEASONS.values()])[:-1], device=seasons_BU6.device)
        # Unlike indexing, an embedding sums its gradient in one order on any number of threads.
        return F.embedding(seasons_BU6 + starts, self.log_seasons[:, None]).sum((-1, -2))

    def compare(self, windows: Inputs, context: int) -> tuple[Prediction, Tensor, Tensor]:
        """Return the prediction from each candle of the context, and the sizes and scaled returns that followed."""
        steps = windows.sizes_BT.size(1) - context
        prediction = self(windows, steps)
        sizes_BTS, returns_BTS = (
            series[:, 1:].unfold(1, steps, 1) for series in (windows.sizes_BT, windows.moves_BT4[..., :2].sum(-1))
        )
        return prediction, sizes_BTS, returns_BTS.cumsum(-1) / prediction.scales_BLS.detach()

    def losses(self, batch: tuple[Tensor, ...], drift_weight: float = 1.0) -> dict[str, Tensor]:
        """Return the mean losses over a batch of `MoveWindows`. Each is 0 for a perfect forecast.

        The baseline takes the context's mean size for every step, and no drift.
        """
        windows = Inputs(*batch[:-1])
        is_scored_BT = batch[-1]
        context = is_scored_BT.size(1)
        prediction, sizes_BTS, returns_BTS = self.compare(windows, context)
        means_BT = windows.sizes_BT[:, :context].cumsum(1) / torch.arange(1, context + 1, device=sizes_BTS.device)
        usual_BT1 = windows.usual_BT[:, :context, None]
        sizes_BTS = sizes_BTS + SIZE_FLOOR * usual_BT1 + _TINY
        terms = {
            "size_loss": _deviance(sizes_BTS.log() - prediction.log_sizes_BLS),
            "drift_loss": F.huber_loss(prediction.drifts_BLS, returns_BTS, reduction="none"),
            "baseline_size_loss": _deviance((sizes_BTS / (means_BT[..., None] + SIZE_FLOOR * usual_BT1 + _TINY)).log()),
            "baseline_drift_loss": F.huber_loss(torch.zeros_like(returns_BTS), returns_BTS, reduction="none"),
        }
        count = is_scored_BT.sum().clamp(min=1)
        size, drift, plain_size, no_drift = (term.mean(-1)[is_scored_BT].sum() / count for term in terms.values())
        # As a share of no drift's loss, which would otherwise fall as the scales grow, and so favour too wide a model.
        drift = drift / no_drift.detach().clamp(min=_TINY)
        return {
            "loss": size + drift_weight * drift,
            "size_loss": size,
            "drift_loss": drift,
            "baseline_loss": plain_size + drift_weight,
        }


def _deviance(log_ratios: Tensor) -> Tensor:
    """The gamma deviance, which the mean size minimises. Past a surprise of twenty times it grows only as the log."""
    capped = log_ratios.clamp(max=3.0)
    return capped.exp() * (1 + log_ratios - capped) - log_ratios - 1


def _features(inputs: Inputs, seasons_BT: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features (B, T, F) of each candle and its past, and the recent size that they are measured against."""
    positions_T = torch.arange(seasons_BT.size(1), device=seasons_BT.device)
    lags_TT = positions_T[:, None] - positions_T
    halvings_KTT = lags_TT / seasons_BT.new_tensor(_HALF_LIVES)[:, None, None]
    weights_KTT = torch.where((lags_TT >= 0) & (halvings_KTT < 30), halvings_KTT.clamp(0, 30).neg().exp2(), 0)
    weights_KTT = weights_KTT / weights_KTT.sum(-1, keepdim=True)

    returns_BT = inputs.moves_BT4[..., :2].sum(-1)
    series = torch.stack([inputs.sizes_BT, returns_BT.abs(), returns_BT, inputs.volumes_BT]) / seasons_BT
    sizes, absolute, signed, volumes = torch.einsum("kts,nbs->nbtk", weights_KTT, series)
    usual_BT1 = inputs.usual_BT[..., None] + _TINY
    recent_BT1 = sizes[..., _RECENT, None] + SIZE_FLOOR * usual_BT1
    features = (
        (sizes / recent_BT1 + SIZE_FLOOR).log(),
        (usual_BT1 / recent_BT1).log().clamp(-2, 2),
        (absolute[..., [1, 3, 5, 6]] / recent_BT1 + 0.1).log(),
        signed[..., :5] / recent_BT1 * signed.new_tensor([0.3, 0.5, 0.9, 1.5, 2.4]),  # a longer average varies less
        ((volumes[..., [0, 2, 4]] + 1e-30) / (volumes[..., _RECENT, None] + 1e-30) + 0.05).log(),
        0.3 * (inputs.moves_BT4[..., [0, 2, 3]] / seasons_BT[..., None] / recent_BT1).asinh(),
        (positions_T + 1.0).rsqrt()[:, None].expand_as(recent_BT1),  # how far the averages can be trusted
    )
    return torch.cat(features, -1), recent_BT1
