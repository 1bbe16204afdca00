import numpy as np
import pandas as pd
import pytest

from lmtrain.kline.forecasting import futures, scores, walk


def test_crps_and_pinball_are_their_definitions():
    rng = np.random.default_rng(0)
    paths, outcomes = rng.normal(size=(4, 9, 3)), rng.normal(size=(4, 3))
    expected = abs(paths - outcomes[:, None]).mean(1) - abs(paths[:, None] - paths[:, :, None]).mean((1, 2)) / 2
    np.testing.assert_allclose(futures.crps(paths, outcomes), expected)
    loss = futures.pinball(np.array([-2.0, -1, 0, 1, 2])[:, None, None], np.array([[0.5]]))
    assert loss.item() == pytest.approx((0.05 * 2.5 + 0.25 * 1.5 + 0.5 * 0.5 + 0.25 * 0.5 + 0.05 * 1.5) / 5)


def test_the_random_walks_crps_is_that_of_many_normal_paths():
    outcomes, paths = np.array([[0.0, -3.0, 1.0]]), np.random.default_rng(0).normal(size=(1, 200_000, 3)) * [2, 2, 0]
    exact = walk._normal_crps(outcomes, np.array([[2.0, 2.0, 0.0]]))
    np.testing.assert_allclose(exact, futures.crps(paths, outcomes), rtol=0.01)


def walked(said, came, symbol="A", price=100.0):
    origin = pd.date_range("2024-01-01", periods=len(said), freq="h")
    table = pd.DataFrame({"symbol": symbol, "origin": origin, "step": 1, "last_close": price})
    bands = {f"close_q{level:02}": price + said + (level - 50) / 45 for level in (1, 5, 25, 75, 95)}
    own = bands | {"crps": 1.0, "pinball": 1.0, "volatility": 0.01}
    rival = {f"random_walk_{name}": column for name, column in own.items()}
    outcomes = {"outcome": price + came, "realised_volatility": abs(came) / price}
    return table.assign(close=price + said, baseline_crps=2.0, **own, **rival, **outcomes)


def score(*tables):
    return scores.with_verdicts(scores.score_forecasts(pd.concat(tables, ignore_index=True), 1)) | {"split": "file"}


def test_metrics_are_their_definitions():
    said, noise = np.random.default_rng(0).normal(size=(2, 400))
    metrics, pair = score(walked(said, said + noise)), pd.DataFrame({"x": said, "y": said + noise})
    expected = {
        "mae": abs(noise).mean(),
        "baseline_mae": abs(said + noise).mean(),
        "direction": (said * (said + noise) > 0).mean(),
        "coverage": (abs(noise) <= 1).mean(),
        "breach_01": (noise < -49 / 45).mean(),
        "breach_05": (noise < -1).mean(),
        "qlike": (pair["y"] ** 2 - np.log(pair["y"] ** 2) - 1).mean(),
        "crps_ratio": 0.5,
        "ic": pair.corr().iloc[0, 1],
        "rank_ic": pair.rank().corr().iloc[0, 1],
    }
    for found in (metrics, metrics["by_symbol"]["A"], metrics["by_step"]["1"]):
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert metrics["direction_verdict"] == "better"
    assert metrics["ic_interval"][0] < expected["ic"] < metrics["ic_interval"][1] < expected["ic"] + 0.1


def test_the_cross_section_is_scored_date_by_date():
    said, noise = np.random.default_rng(0).normal(size=(2, 5, 60))
    metrics = score(*(walked(said[one], said[one] + noise[one], f"S{one}") for one in range(5)))
    for name, prepare in (("ic", lambda table: table), ("rank_ic", pd.DataFrame.rank)):
        by_date = prepare(pd.DataFrame(said)).corrwith(prepare(pd.DataFrame(said + noise)))
        assert [date[name] for date in metrics["by_date"].values()] == pytest.approx(by_date.tolist())
        assert metrics[f"cross_sectional_{name}"] == pytest.approx(by_date.mean())
        assert metrics[f"cross_sectional_{name}_ir"] == pytest.approx(by_date.mean() / by_date.std())


def test_luck_is_not_taken_for_skill():
    rng = np.random.default_rng(0)
    verdicts = {
        score(walked(0.05 * rng.normal(size=300), rng.normal(size=300)))["direction_verdict"] for _ in range(20)
    }
    assert verdicts == {"no clear difference"}
    assert score(walked(*rng.normal(size=(2, 300))))["direction_verdict"] == "worse"


def test_a_few_origins_give_no_praise():
    metrics = score(walked(np.arange(1.0, 9), np.arange(1.0, 9) + 0.1))
    assert (metrics["direction_verdict"], metrics["mae_ratio_interval"]) == ("no clear difference", None)
    assert "too few origins" in scores.describe_verdict(metrics)


def test_three_times_the_error_is_worse_though_one_disaster_makes_it():
    came, said = np.random.default_rng(0).normal(size=300), np.zeros(300)
    said[7] = 2.2 * abs(came).sum()
    metrics = score(walked(said, came))
    assert metrics["mae_ratio"] == pytest.approx(3.2, abs=0.01)
    assert metrics["mae_ratio_interval"][0] <= 1
    assert metrics["direction_verdict"] == "worse"


def test_a_dear_symbol_does_not_drown_a_cheap_one():
    came = np.random.default_rng(0).normal(size=200)
    assert score(walked(came, came), walked(0 * came, 1000 * came, "B", 100_000.0))["mae_ratio"] == pytest.approx(0.5)
