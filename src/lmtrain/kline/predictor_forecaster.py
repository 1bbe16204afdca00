"""The predictor as a forecaster: its sampled paths, calibrated.

Shapes: B origins, P paths, T history, S steps, C the six channels.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lmtrain.kline.forecasting.distributions import in_order_of, walk_deviation
from lmtrain.kline.forecasting.forecaster import Forecaster
from lmtrain.kline.predictor_calibration import Calibration, with_closes
from lmtrain.kline.predictor_sampler import KronosSampler

_BATCH_NUMBERS = 2**16  # origins times paths times the predictor's width


@dataclass(frozen=True)
class SampledPaths:
    """The `Futures` of a model that knows no more than the paths that it has drawn."""

    paths_BPSC: np.ndarray
    floor_B111: np.ndarray  # a price that has been positive stays so

    def closes(self) -> np.ndarray:
        return self.paths()[..., 3]

    def paths(self, shocks_BNS: np.ndarray | None = None) -> np.ndarray:
        paths_BPSC = self.paths_BPSC.copy()
        if shocks_BNS is not None:  # tokens have no order to follow a shock by, so each step's closes are dealt anew
            template_BPS = shocks_BNS[:, : paths_BPSC.shape[1]].cumsum(-1)
            paths_BPSC = with_closes(paths_BPSC, in_order_of(template_BPS, paths_BPSC[..., 3]))
        paths_BPSC[..., :4] = paths_BPSC[..., :4].clip(min=self.floor_B111)
        return paths_BPSC


class KronosForecaster(Forecaster):
    def __init__(self, sampler: KronosSampler, calibration: Calibration | None, lookback: int, least: int) -> None:
        super().__init__(sampler.sampling, lookback, least, scored_history=lookback)
        self.sampler = sampler
        self.calibration = calibration

    def origins_at_once(self, steps: int) -> int:
        return max(1, _BATCH_NUMBERS // (self.sampling.paths * max(64, self.sampler.predictor.config.width)))

    def futures(self, history_BTC: np.ndarray, times_BT: np.ndarray) -> SampledPaths:
        paths_BPSC = self.sampler.sample(history_BTC, times_BT)
        if self.calibration:
            paths_BPSC = self.calibration.apply(paths_BPSC, history_BTC)
        lowest = history_BTC[..., :4].min((1, 2))[:, None, None, None]
        return SampledPaths(paths_BPSC, np.where(lowest > 0, lowest / 100, -np.inf))

    def evidence(self, candles: pd.DataFrame, origins: np.ndarray, steps: int) -> list[np.ndarray]:
        """Return what a calibration is fitted to: the paths' moves, the real ones, and a random walk's deviations."""
        parts = [
            (
                batch.futures.closes() - batch.last_close_B1[:, None],
                batch.outcomes_BS(candles) - batch.last_close_B1,
                walk_deviation(batch.history_BTC, steps),
            )
            for batch in self.forecast(candles, origins, steps)
        ]
        return [*map(np.concatenate, zip(*parts, strict=True))]
