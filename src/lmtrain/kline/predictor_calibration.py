"""Calibrating sampled paths, so that their drift and their spread are what the validation split supports.

Shapes: B origins, P paths, S steps, C the six channels. A move is a close less the last real close.
"""

from dataclasses import dataclass, replace

import numpy as np

from lmtrain.kline.forecasting.distributions import LEAST_DRIFT, crps, quantiles, walk_deviation
from lmtrain.kline.windows import make_valid

BAND = (0.05, 0.95)
_DRIFTS = np.linspace(LEAST_DRIFT, 1, 20)
_BLENDS = np.linspace(0, 1, 5)


@dataclass(frozen=True)
class Calibration:
    drift: float  # the share of the median move that is kept
    blend: float  # how far the width follows the paths' own (1) and not the recent volatility (0)
    widths: list[float]  # a factor for each step; the last serves for later ones

    @classmethod
    def fit(cls, moves_BPS: np.ndarray, outcomes_BS: np.ndarray, walk_BS: np.ndarray) -> "Calibration":
        """Fit the drift for the least MAE, the widths for the band's coverage, and the blend for the least CRPS."""
        weights_B1 = 1 / np.maximum(walk_BS[:, :1], np.median(walk_BS[:, 0]) / 100 or 1)  # symbols differ in price
        medians_BS = np.median(moves_BPS, axis=1)
        drift = min(_DRIFTS, key=lambda drift: (abs(drift * medians_BS - outcomes_BS) * weights_B1).mean())

        def score(calibration: "Calibration") -> float:
            return (crps(calibration.moves(moves_BPS, walk_BS), outcomes_BS) * weights_B1).mean()

        candidates = (cls(float(drift), float(blend), []).refit(moves_BPS, outcomes_BS, walk_BS) for blend in _BLENDS)
        return min(candidates, key=score)

    def refit(self, moves_BPS: np.ndarray, outcomes_BS: np.ndarray, walk_BS: np.ndarray) -> "Calibration":
        """Fit the widths alone."""
        low, high = quantiles(replace(self, drift=0.0, widths=[1.0]).moves(moves_BPS, walk_BS), BAND)
        errors_BS = outcomes_BS - self.drift * np.median(moves_BPS, axis=1)
        reach_BS = np.where(errors_BS > 0, high, -low)
        needed_BS = np.divide(abs(errors_BS), reach_BS, out=np.ones_like(reach_BS), where=reach_BS > 0)
        widths_S = np.quantile(needed_BS, BAND[1] - BAND[0], axis=0, method="weibull")
        return replace(self, drift=round(self.drift, 2), widths=widths_S.round(4).tolist())

    def moves(self, moves_BPS: np.ndarray, walk_BS: np.ndarray) -> np.ndarray:
        """Return the calibrated moves."""
        medians_B1S = np.median(moves_BPS, axis=1, keepdims=True)
        spread_BPS = moves_BPS - medians_B1S
        # Each side by itself: paths that stray do so to one side, and would widen the band on both.
        above_B1S, below_B1S = (2 * side.clip(min=0).mean(1, keepdims=True) for side in (spread_BPS, -spread_BPS))
        own_BPS = np.where(spread_BPS > 0, above_B1S, below_B1S)
        towards_walk_BPS = np.divide(walk_BS[:, None], own_BPS, out=np.ones_like(own_BPS), where=own_BPS > 0)
        widths_S = np.take(self.widths, np.arange(moves_BPS.shape[2]), mode="clip")
        return self.drift * medians_B1S + spread_BPS * widths_S * towards_walk_BPS ** (1 - self.blend)

    def apply(self, paths_BPSC: np.ndarray, history_BTC: np.ndarray) -> np.ndarray:
        """Move each candle to its calibrated close."""
        closes_BPS, last = paths_BPSC[..., 3], history_BTC[:, -1:, 3:4]
        walk_BS = walk_deviation(history_BTC, closes_BPS.shape[2])
        return with_closes(paths_BPSC, last + self.moves(closes_BPS - last, walk_BS))


def with_closes(paths_BPSC: np.ndarray, new_close: np.ndarray) -> np.ndarray:
    """Move each candle to a new close. It keeps its wicks, and its gap from the previous close."""
    open_, high, low, close, volume, amount = np.moveaxis(paths_BPSC, -1, 0)
    new_open = open_.copy()
    new_open[..., 1:] += (new_close - close)[..., :-1]
    high = np.maximum(new_open, new_close) + (high - np.maximum(open_, close))
    low = np.minimum(new_open, new_close) + (low - np.minimum(open_, close))
    return make_valid(np.stack([new_open, high, low, new_close, volume, amount], -1))
