"""The forecaster's network: from a symbol's recent moves, the size of each coming candle and the drift of its price.

It learns sizes and not returns, because a candle's range shows its volatility with a fraction of a return's noise.
Everything that it reads is a ratio to the recent size, so one network serves any price and any symbol.

Shapes: B batch, T the context, L its last positions, S steps, U = T + S, D width.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.kline.forecaster_config import ForecasterConfig
from lmtrain.kline.forecaster_inputs import SEASONS, Inputs
from lmtrain.nn.block import Block, Stack
from lmtrain.nn.fast.norm import RMSNorm

MAX_DRIFT_STEPS = 64
_HALF_LIVES = (0.01, 1, 3, 8, 24, 72, 1e4)  # of the moving averages, in candles
_RECENT = 5  # the one of them that the others are measured against
_DECAYS = (torch.inf, 1, 4, 16)  # the log size ahead is a sum of curves that fade over so many steps
_FEATURES = 24
_SEASON_SPEED = 4  # times the other weights' rate, so that the seasons are learnt before a small file is overfitted
_TINY = 1e-12


class Outlook(NamedTuple):
    log_sizes_BLS: Tensor  # of each coming candle
    drifts_BLS: Tensor  # the log return up to each step, over its scale
    hidden_BLD: Tensor

    @property
    def scales_BLS(self) -> Tensor:
        """The spread of the log return up to each step, but for a factor that the calibration supplies."""
        return (2 * self.log_sizes_BLS).exp().cumsum(-1).sqrt()


class KlineForecaster(nn.Module):
    def __init__(self, config: ForecasterConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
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

    def forward(self, inputs: Inputs, steps: int, last: int | None = None) -> Outlook:
        """Look `steps` ahead from each of the `last` candles, or from all. The seasons reach that much further."""
        seasons_BU = self.seasonal_factors(inputs.seasons_BU6)
        length, device = seasons_BU.size(1) - steps, seasons_BU.device
        kept = slice(-(last or length), None)
        with torch.autocast(device.type, enabled=False):
            x_BTF, recent_BT1 = _features(Inputs(*(part[:, :length] for part in inputs)), seasons_BU[:, :length].exp())
        h_BLD = self.norm(self.transformer(self.embed(x_BTF), self.config.width // self.config.heads))[:, kept]
        with torch.autocast(device.type, enabled=False):
            read = torch.cat([x_BTF[:, kept], h_BLD.float()], -1)
            # If the drift trained the Transformer, it would learn a small file's returns by heart and spoil the sizes.
            weights, drifts = self.size_head(read), self.drift_head(read.detach())
            curves = (-torch.arange(steps, device=device) / read.new_tensor(_DECAYS)[:, None]).exp()
            log_sizes = recent_BT1[:, kept].log() + weights @ curves + seasons_BU[:, 1:].unfold(1, steps, 1)[:, kept]
        return Outlook(log_sizes, F.pad(drifts, (0, steps - MAX_DRIFT_STEPS)), h_BLD)

    @property
    def log_seasons(self) -> Tensor:
        return _SEASON_SPEED * self.seasons

    def seasonal_factors(self, seasons_BU6: Tensor) -> Tensor:
        """Return the log of the factor by which each candle's time changes its size."""
        starts = torch.tensor(np.cumsum([0, *SEASONS.values()])[:-1], device=seasons_BU6.device)
        # Unlike indexing, an embedding sums its gradient in one order on any number of threads.
        return F.embedding(seasons_BU6 + starts, self.log_seasons[:, None]).sum((-1, -2))

    def compare(self, windows: Inputs, context: int) -> tuple[Outlook, Tensor, Tensor]:
        """Return the outlook from each candle of the context, and the real sizes and scaled returns that followed."""
        steps = windows.sizes_BT.size(1) - context
        outlook = self(windows, steps)
        sizes_BTS, returns_BTS = (
            series[:, 1:].unfold(1, steps, 1) for series in (windows.sizes_BT, windows.moves_BT4[..., :2].sum(-1))
        )
        return outlook, sizes_BTS, returns_BTS.cumsum(-1) / outlook.scales_BLS.detach()

    def losses(self, batch: tuple[Tensor, ...], drift_weight: float = 1.0) -> dict[str, Tensor]:
        """Return the mean losses over a batch of `MoveWindows`. Each is 0 for a perfect forecast.

        The baseline takes the context's mean size for every step, and no drift.
        """
        windows, is_scored_BT = Inputs(*batch[:-1]), batch[-1]
        context = is_scored_BT.size(1)
        outlook, sizes_BTS, returns_BTS = self.compare(windows, context)
        means_BT = windows.sizes_BT[:, :context].cumsum(1) / torch.arange(1, context + 1, device=sizes_BTS.device)
        usual_BT1 = windows.usual_BT[:, :context, None]
        sizes_BTS = sizes_BTS + 0.02 * usual_BT1 + _TINY  # a flat candle has no logarithm
        terms = {
            "size_loss": _deviance(sizes_BTS.log() - outlook.log_sizes_BLS),
            "drift_loss": F.huber_loss(outlook.drifts_BLS, returns_BTS, reduction="none"),
            "baseline_size_loss": _deviance((sizes_BTS / (means_BT[..., None] + 0.02 * usual_BT1 + _TINY)).log()),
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
    recent_BT1 = sizes[..., _RECENT, None] + 0.02 * usual_BT1
    features = (
        (sizes / recent_BT1 + 0.02).log(),
        (usual_BT1 / recent_BT1).log().clamp(-2, 2),
        (absolute[..., [1, 3, 5, 6]] / recent_BT1 + 0.1).log(),
        signed[..., :5] / recent_BT1 * signed.new_tensor([0.3, 0.5, 0.9, 1.5, 2.4]),  # a longer average varies less
        ((volumes[..., [0, 2, 4]] + 1e-30) / (volumes[..., _RECENT, None] + 1e-30) + 0.05).log(),
        0.3 * (inputs.moves_BT4[..., [0, 2, 3]] / seasons_BT[..., None] / recent_BT1).asinh(),
        (positions_T + 1.0).rsqrt()[:, None].expand_as(recent_BT1),  # how far the averages can be trusted
    )
    return torch.cat(features, -1), recent_BT1
