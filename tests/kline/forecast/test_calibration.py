import numpy as np
import pandas as pd
import pytest

from lmtrain.kline.forecast import verdict
from lmtrain.kline.forecast.calibration import BAND, Calibration, crps, quantiles

WALK = np.sqrt(np.arange(1, 6)) * np.ones((1000, 1))


def test_crps_is_its_definition():
    rng = np.random.default_rng(0)
    paths, outcomes = rng.normal(size=(4, 9, 3)), rng.normal(size=(4, 3))
    expected = abs(paths - outcomes[:, None]).mean(1) - abs(paths[:, None] - paths[:, :, None]).mean((1, 2)) / 2
    np.testing.assert_allclose(crps(paths, outcomes), expected)


def test_the_random_walks_crps_is_that_of_many_normal_paths():
    outcomes, paths = np.array([[0.0, -3.0, 1.0]]), np.random.default_rng(0).normal(size=(1, 200_000, 3)) * [2, 2, 0]
    np.testing.assert_allclose(
        verdict._normal_crps(outcomes, np.array([[2.0, 2.0, 0.0]])), crps(paths, outcomes), rtol=0.01
    )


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


def backtest(said, came, symbol="A", price=100.0):
    origin = pd.date_range("2024-01-01", periods=len(said), freq="h")
    table = pd.DataFrame({"symbol": symbol, "origin": origin, "step": 1, "last_close": price, "crps": 1.0})
    bands = {f"close_q{level:02}": price + said + (level - 50) / 45 for level in (5, 25, 75, 95)}
    return table.assign(close=price + said, outcome=price + came, baseline_crps=2.0, **bands)


def test_metrics_are_their_definitions():
    said, noise = np.random.default_rng(0).normal(size=(2, 400))
    metrics, pair = (
        verdict.score_forecasts(backtest(said, said + noise), 1),
        pd.DataFrame({"x": said, "y": said + noise}),
    )
    expected = {
        "mae": abs(noise).mean(),
        "baseline_mae": abs(said + noise).mean(),
        "direction": (said * (said + noise) > 0).mean(),
        "coverage": (abs(noise) <= 1).mean(),
        "crps_ratio": 0.5,
        "ic": pair.corr().iloc[0, 1],
        "rank_ic": pair.rank().corr().iloc[0, 1],
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["verdict"] == "better"
    assert metrics["ic_interval"][0] < expected["ic"] < metrics["ic_interval"][1] < expected["ic"] + 0.1


def test_luck_is_not_taken_for_skill():
    rng = np.random.default_rng(0)
    verdicts = [
        verdict.score_forecasts(backtest(0.05 * rng.normal(size=300), rng.normal(size=300)), 1) for _ in range(30)
    ]
    assert {one["verdict"] for one in verdicts} == {"no clear difference"}
    assert verdict.score_forecasts(backtest(*rng.normal(size=(2, 300))), 1)["verdict"] == "worse"


def test_a_few_origins_give_no_verdict():
    metrics = verdict.score_forecasts(backtest(np.arange(1.0, 9), np.arange(1.0, 9) + 0.1), 1) | {"split": "file"}
    assert (metrics["verdict"], metrics["mae_ratio_interval"]) == ("no clear difference", None)
    assert "too few origins" in verdict.describe_verdict(metrics)


def test_a_dear_symbol_does_not_drown_a_cheap_one():
    came = np.random.default_rng(0).normal(size=200)
    table = pd.concat([backtest(came, came), backtest(0 * came, 1000 * came, "B", 100_000.0)], ignore_index=True)
    assert verdict.score_forecasts(table, 1)["mae_ratio"] == pytest.approx(0.5)
