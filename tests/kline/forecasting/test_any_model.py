"""Forecasting serves any model that can give futures, here one with no network at all."""

import numpy as np
import pytest
from samples import random_candles

from lmtrain.kline.forecasting.futures import Forecaster, Sampling
from lmtrain.kline.forecasting.trained import ForecastModel
from lmtrain.kline.predictor_futures import SampledPaths


class Walk(Forecaster):
    def __init__(self, sampling, deviation):
        super().__init__(sampling, lookback=30, least_history=30, scored_history=30)
        self.deviation = deviation

    def origins_at_once(self, steps):
        return 64

    def futures(self, history_BTC, times_BT):
        length = history_BTC.shape[1]
        noise_BPS = self.sampling.noise(times_BT[:, length - 1], times_BT.shape[1] - length, 12).sum(-1) - 6
        closes_BPS = history_BTC[:, None, -1:, 3] * np.exp(self.deviation * noise_BPS.cumsum(-1))
        return SampledPaths(np.repeat(closes_BPS[..., None], 6, -1), 0)


class WalkModel(ForecastModel):
    kind = "walk"
    from_record = fit_calibration = refit_calibration = update_windows = calibration_origins = features_of = None

    def forecaster(self, sampling=None):
        return Walk(sampling or Sampling(), self.data["deviation"])


def walk_model(deviation):
    return WalkModel(None, {"lookback": 30, "horizon": 4, "deviation": deviation})


def test_a_forecaster_gets_times_tables_and_pictures():
    forecast = walk_model(0.01).predict(random_candles(40), horizon=3, paths=7)
    assert forecast.table["timestamps"].tolist() == random_candles(43)["timestamps"][40:].tolist()
    assert (len(forecast.paths), len(forecast.figure().axes)) == (21, 1)


@pytest.mark.parametrize(
    ("deviation", "coverage", "risk"), [(0.01, 0.9, "no clear difference"), (0.05, 1, "worse"), (0.004, 0.5, "worse")]
)
def test_the_verdict_on_risk_tells_right_bands_from_wrong_ones(deviation, coverage, risk):
    model = walk_model(deviation)
    metrics = model.evaluate(random_candles(1500, seed=2), paths=400)
    assert (metrics["coverage"], metrics["risk_verdict"]) == (pytest.approx(coverage, abs=0.04), risk)
    assert ("is better than the model" in model.describe(metrics)) == (risk == "worse")
