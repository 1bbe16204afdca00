"""Forecasting serves any model that can sample paths, here one with no network at all."""

from dataclasses import dataclass

import numpy as np
import pytest
from samples import random_candles

from lmtrain.kline.forecast.forecaster import Sampling
from lmtrain.kline.forecast.trained import ForecastModel


@dataclass
class TooWideWalk:
    sampling: Sampling
    lookback = 30
    origins_at_once = 64

    def sample(self, history_BTC, times_BT):
        length = history_BTC.shape[1]
        noise_BPS = self.sampling.noise(times_BT[:, length - 1], times_BT.shape[1] - length, 12).sum(-1) - 6
        closes_BPS = history_BTC[:, None, -1:, 3] * np.exp(0.05 * noise_BPS.cumsum(-1))
        return np.repeat(closes_BPS[..., None], 6, -1)


class WalkModel(ForecastModel):
    kind = "walk"
    from_record = None

    def path_sampler(self, sampling):
        return TooWideWalk(sampling)


def test_a_sampler_gets_times_tables_calibration_a_verdict_and_pictures():
    model = WalkModel(None, {"lookback": 30, "horizon": 4})
    held_out = {"val": random_candles(1500, seed=1), "test": random_candles(1500, seed=2)}
    assert model.evaluate(held_out["test"])["coverage"] > 0.99

    notes = model.calibrate_and_test(held_out, 400, lambda: None)
    assert notes["forecasts"]["coverage"] == pytest.approx(0.9, abs=0.04)
    assert notes["forecasts"]["verdict"] == "no clear difference"

    model.data["calibration"] = notes["calibration"]
    forecast = model.predict(random_candles(40), horizon=3, paths=7)
    assert forecast.table["timestamps"].tolist() == random_candles(43)["timestamps"][40:].tolist()
    assert len(forecast.paths) == 21
    assert (len(forecast.figure().axes), len(model.past_forecasts_figure(held_out["val"]).axes)) == (1, 4)
