import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markets import later, stormy, train_forecaster, train_predictor
from samples import save

import lmtrain
from lmtrain import UserError
from lmtrain.core.weights import weights_fingerprint
from lmtrain.kline.candles import PRICES


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_update_learns_keeps_the_bands_and_leaves_the_old_model(either_run, verb):
    old, files, candles = lmtrain.load(either_run), contents(either_run), later(1600)
    status, out, err = verb("update", either_run, save(candles[:800], "newer.csv"), "-o", "new")
    report, new = json.loads(out), lmtrain.load("new")
    assert (status, report["new_candles"], report["calibrated"]) == (0, 800, True)
    assert f"from {report['before']['pinball']:.4g} to {report['after']['pinball']:.4g}" in err
    assert contents(either_run) == files
    assert weights_fingerprint(new.network) != weights_fingerprint(old.network)
    assert new.data["calibration"] != old.data["calibration"]

    metrics = new.evaluate(candles, stride=2, paths=40, output="origins.csv")
    assert pd.read_csv("origins.csv")["origin"].min() == str(candles["timestamps"][800])
    assert 0.85 <= metrics["coverage"] <= 0.95
    with pytest.raises(UserError, match="has trained on all of these"):
        new.update(candles[:800])


def test_an_update_adapts_to_a_changed_market(forecaster_run):
    old, moved = lmtrain.load(forecaster_run), stormy(3000, seed=7, start="2022-01-01")
    moved["timestamps"] += pd.Timedelta("6h")  # so other hours are wild
    before = weights_fingerprint(old.network)
    report = old.update(moved).outcome["update"]
    assert report["after"]["pinball"] < 0.99 * report["before"]["pinball"]
    assert weights_fingerprint(old.network) == before


def test_daily_updates_end_about_where_one_of_all_the_days_does(forecaster_run):
    candles = stormy(212, seed=7, start="2022-01-01")
    crash = np.exp(np.r_[np.zeros(200), np.full(12, -0.05).cumsum()])
    candles[PRICES] = candles[PRICES].mul(crash, axis=0)
    start = daily = lmtrain.load(forecaster_run).update(candles[:200])
    for end in range(203, 213, 3):
        daily = daily.update(candles[:end])
        assert daily.outcome["update"]["calibrated"]
    at_once = start.update(candles)
    old, one, other = (np.array(model.data["calibration"]["shapes"]) for model in (start, daily, at_once))
    assert abs(one - old).max() > 0.1
    np.testing.assert_allclose(one, other, atol=0.1 * abs(one - old).max())


def test_a_fine_tune_on_a_short_file_keeps_the_calibration_too(either_run):
    train = train_forecaster if either_run.results["experiment"] == "kline_forecaster" else train_predictor
    width = f"model.width={lmtrain.load(either_run).network.config.width}"
    run = train(save(later(400), "recent.csv"), "run", f"init_from={either_run}", width)
    assert run.results["calibration"] == either_run.results["calibration"]
    assert "too few to calibrate on" in (run.path / "train.log").read_text()


def test_an_update_refuses_to_overwrite_or_to_learn_from_nothing(forecaster_run, verb):
    assert "is a run folder" in verb("update", forecaster_run, save(later(), "a.csv"), "-o", forecaster_run)[0]
    assert "a window needs 35" in verb("update", forecaster_run, save(later(20), "a.csv"), "-o", "new")[0]
    assert not Path("new").exists()


def test_times_with_a_zone_update_as_plain_ones_do(forecaster_run):
    model, plain = lmtrain.load(forecaster_run), later(400)
    zoned = plain.assign(timestamps=plain["timestamps"].dt.tz_localize("UTC"))
    one, other = (model.update(table[:200]).evaluate(table) for table in (plain, zoned))
    assert (one["origins"], one["pinball"]) == (other["origins"], other["pinball"])


def test_an_update_of_one_symbol_leaves_the_others_unseen(forecaster_run):
    model = lmtrain.load(forecaster_run).update(later(120, "NEW")).update(later(120, "ACME", seed=6))
    assert model.outcome["update"]["new_candles"] == 120
    for symbol in ("NEW", "ACME"):
        with pytest.raises(UserError, match="has trained on all of these"):
            model.update(later(120, symbol))


@pytest.mark.parametrize("horizon", [2, 6])
def test_a_calibration_that_was_kept_from_another_horizon_is_updated(forecaster_run, horizon):
    settings = f"init_from={forecaster_run}", "model.width=16", f"data.horizon={horizon}"
    model = lmtrain.load(train_forecaster(save(later(400), "recent.csv"), "run", *settings))
    calibration = model.update(later(800)).data["calibration"]
    assert len(calibration["drifts"]) == len(calibration["shapes"]) == horizon
