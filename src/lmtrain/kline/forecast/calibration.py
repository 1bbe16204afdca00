"""Calibrating sampled paths, so that their drift and their spread are what the validation split supports.

Shapes: B origins, P paths, S steps, C the six channels. A move is a close less the last real close.
"""

from dataclasses import dataclass

import numpy as np

from lmtrain.kline.windows import make_valid

BAND = (0.05, 0.95)
_DRIFTS = np.linspace(0.05, 1, 20)  # not 0, which would leave a forecast without a direction to score
_BLENDS = np.linspace(0, 1, 5)


def quantiles(moves_BPS: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Return quantiles over the paths, by Weibull's rule, which is unbiased however few paths there are."""
    return np.quantile(moves_BPS, levels, axis=1, method="weibull")


def crps(moves_BPS: np.ndarray, outcomes_BS: np.ndarray) -> np.ndarray:
    """Return the paths' continuous ranked probability score, which is a mean absolute error for distributions."""
    paths = moves_BPS.shape[1]
    ranks_P1 = (2 * np.arange(paths)[:, None] + 1 - paths) / paths
    return (abs(moves_BPS - outcomes_BS[:, None]) - ranks_P1 * np.sort(moves_BPS, axis=1)).mean(1)


def walk_deviation(history_BTC: np.ndarray, steps: int) -> np.ndarray:
    """Return the standard deviation (B, S) of a random walk with the history's volatility."""
    return np.sqrt(np.square(np.diff(history_BTC[..., 3])).mean(1, keepdims=True) * np.arange(1, steps + 1))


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

        def with_widths(blend: float) -> "Calibration":
            low, high = quantiles(cls(0.0, blend, [1.0]).moves(moves_BPS, walk_BS), BAND)
            errors_BS = outcomes_BS - drift * medians_BS
            reach_BS = np.where(errors_BS > 0, high, -low)
            needed_BS = np.divide(abs(errors_BS), reach_BS, out=np.ones_like(reach_BS), where=reach_BS > 0)
            widths_S = np.quantile(needed_BS, BAND[1] - BAND[0], axis=0, method="weibull")
            return cls(round(float(drift), 2), float(blend), widths_S.round(4).tolist())

        def score(calibration: "Calibration") -> float:
            return (crps(calibration.moves(moves_BPS, walk_BS), outcomes_BS) * weights_B1).mean()

        return min(map(with_widths, _BLENDS), key=score)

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
        """Move each candle to its calibrated close. It keeps its wicks, and its gap from the previous close."""
        open_, high, low, close, volume, amount = np.moveaxis(paths_BPSC, -1, 0)
        last = history_BTC[:, -1:, 3:4]
        new_close = last + self.moves(close - last, walk_deviation(history_BTC, close.shape[2]))
        new_open = open_.copy()
        new_open[..., 1:] += (new_close - close)[..., :-1]
        high = np.maximum(new_open, new_close) + (high - np.maximum(open_, close))
        low = np.minimum(new_open, new_close) + (low - np.minimum(open_, close))
        return make_valid(np.stack([new_open, high, low, new_close, volume, amount], -1))
