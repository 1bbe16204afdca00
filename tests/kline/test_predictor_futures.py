import numpy as np
import pytest

from lmtrain.kline.forecasting.futures import quantiles
from lmtrain.kline.predictor_futures import BAND, Calibration

WALK = np.sqrt(np.arange(1, 6)) * np.ones((1000, 1))


@pytest.mark.parametrize(("skill", "width"), [(0, 0.2), (1, 0.2), (0.5, 4)])
def test_calibration_keeps_the_drift_that_is_real_and_mends_the_coverage(skill, width):
    rng = np.random.default_rng(0)

    def sample():
        said = rng.normal(size=WALK.shape) * WALK
        paths = said[:, None] + width * rng.normal(size=(1000, 40, 5)) * WALK[:, None]
        return paths, skill * said + rng.normal(size=WALK.shape) * WALK

    calibration, (paths, outcomes) = Calibration.fit(*sample(), WALK), sample()
    low, high = quantiles(calibration.moves(paths, WALK), BAND)
    assert ((low <= outcomes) & (outcomes <= high)).mean() == pytest.approx(0.9, abs=0.02)
    assert calibration.drift == pytest.approx(skill, abs=0.25)


def test_paths_that_stray_to_one_side_do_not_widen_the_band():
    rng = np.random.default_rng(0)
    paths, outcomes = rng.normal(size=(1000, 60, 5)) * WALK[:, None], rng.normal(size=WALK.shape) * WALK
    paths *= np.where(paths * rng.choice([-1, 1], (1000, 1, 1)) > 0, 6, 1)
    low, high = quantiles(Calibration.fit(paths, outcomes, WALK).moves(paths, WALK), BAND)
    assert ((high - low) / WALK).mean() == pytest.approx(2 * 1.645, rel=0.1)
