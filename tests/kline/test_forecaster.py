from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from markets import cycle, stormy, train_forecaster
from samples import random_candles, save, weights

import lmtrain
from lmtrain import UserError
from lmtrain.kline.candles import CHANNELS, PRICES
from lmtrain.kline.forecaster_futures import Calibration, Errors
from lmtrain.kline.forecaster_network import Inputs, Spans, read_inputs
from lmtrain.kline.forecasting.module import ForecastModule

LEARN = ("data.batch_size=16", "trainer.max_steps=100", "eval_every=50", "checkpoint_every=50")
HISTORY = stormy(300, "NEW", 3, "2022-01-01")
BANDS = ["close_q05", "close_q95"]


@pytest.fixture(scope="module")
def model(forecaster_run):
    return lmtrain.load(forecaster_run)


def test_it_learns_the_volatility_that_garch_cannot_see_and_claims_no_direction(model):
    metrics = model.evaluate(stormy(3000, "NEW", 3, "2022-01-01"))
    assert metrics["rivals"]["garch"]["pinball_ratio_interval"][1] < 0.98
    assert metrics["rivals"]["har"]["pinball_ratio"] < 1.02
    assert 0.87 < metrics["coverage"] < 0.93
    assert metrics["direction_verdict"] == "no clear difference"


def test_a_planted_cycle_is_found_and_drawn(monkeypatch, draw=ForecastModule.pictures):
    monkeypatch.setattr(ForecastModule, "pictures", draw)
    metrics = train_forecaster(save(cycle(2000), "cycle.csv"), "run", *LEARN, "optim.lr=1e-2").results["forecasts"]
    assert (metrics["direction_verdict"], metrics["mae_ratio"] < 0.7) == ("better", True)
    assert {path.name for path in Path("run/pictures").iterdir()} == {"forecasts.png", "risk.png"}


def test_the_network_is_causal(model):
    inputs = read_inputs(HISTORY[CHANNELS].to_numpy()[None, :40], HISTORY["timestamps"].to_numpy()[None, :43], Spans())
    changed = Inputs(*(torch.cat([part[:, :20], 2 * part[:, 20:]], 1) for part in inputs[:-1]), inputs[-1])
    for one, other in zip(model.network(inputs, 3), model.network(changed, 3), strict=True):
        assert torch.equal(one[:, :20], other[:, :20])
        assert not torch.equal(one[:, 20], other[:, 20])


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_the_level_of_the_price_does_not_matter(model, factor):
    scaled = HISTORY.assign(**HISTORY[[*PRICES, "amount"]] * factor)
    expected, found = (model.predict(table, 6) for table in (HISTORY, scaled))
    for table, columns in (("table", [*PRICES, *BANDS]), ("paths", PRICES)):
        np.testing.assert_allclose(getattr(found, table)[columns] / factor, getattr(expected, table)[columns], 1e-7)


@pytest.mark.parametrize("horizon", [3, 40])
def test_paths_are_candles_like_the_markets_own(model, horizon):
    forecast = model.predict(HISTORY, horizon, paths=400)
    paths = forecast.paths
    assert paths["low"].equals(paths[PRICES].min(axis=1))
    assert paths["high"].equals(paths[PRICES].max(axis=1))
    before = paths.groupby("path")["close"].shift().fillna(HISTORY["close"].iloc[-1])
    np.testing.assert_allclose(paths["open"], before)  # this market has no gaps

    def body_share(candles):
        return ((candles["close"] - candles["open"]).abs() / (candles["high"] - candles["low"])).mean()

    assert body_share(paths) == pytest.approx(body_share(HISTORY), abs=0.05)
    low, high = (paths["timestamps"].map(forecast.table.set_index("timestamps")[edge]) for edge in BANDS)
    assert paths["close"].between(low, high).mean() == pytest.approx(0.9, abs=0.03)


def test_closes_alone_train_and_forecast_closes():
    run = train_forecaster(save(stormy(1500)[["timestamps", "close"]], "closes.csv"), "run")
    assert 0.8 < run.results["forecasts"]["coverage"] < 0.97
    paths = lmtrain.load(run).predict("closes.csv").paths
    assert (paths[PRICES].nunique(axis=1) == 1).all()
    assert (paths["volume"] == 0).all()


def test_a_short_file_is_scored_with_the_history_before_its_test_split():
    run = train_forecaster(save(random_candles(200), "short.csv"), "run", "data.context=128")
    assert (run.results["forecasts"]["origins"], lmtrain.load(run).data["context"]) == (27, 68)


def test_a_longer_run_continues_exactly(candle_file):
    whole = train_forecaster(candle_file, "whole", "schedule=constant", "model.dropout=0.1")
    for steps in (5, 10):
        parts = train_forecaster(
            candle_file, "parts", "schedule=constant", "model.dropout=0.1", f"trainer.max_steps={steps}"
        )
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)
    assert parts.results["forecasts"] == whole.results["forecasts"]


@pytest.mark.slow
def test_two_ranks_learn_what_one_does(candle_file):
    """The drift loss is a ratio within each micro-batch, so both runs take the same two."""
    plain = ("optim=adamw", "optim.eps=1e-3", "trainer.max_steps=3")
    one = train_forecaster(candle_file, "one", *plain, "trainer.accumulate_grad_batches=2")
    two = train_forecaster(candle_file, "two", *plain, "trainer.devices=2")
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=1e-5)
    assert two.results["forecasts"]["pinball"] == pytest.approx(one.results["forecasts"]["pinball"], rel=1e-3)


def errors_of(returns, drifts=0, closed=0):
    ones = np.ones_like(returns)
    return Errors(drifts * ones, returns, ones, closed * ones.astype(int), ones[:, :0], 0 * ones, ones)


@pytest.mark.parametrize("skill", [0, 0.5])
def test_calibration_keeps_only_the_drift_that_is_real(skill):
    drifts, noise = np.random.default_rng(0).normal(size=(2, 5000, 3))
    errors = errors_of(skill * drifts + 2 * noise, drifts)
    calibration = Calibration.fit(errors, errors)
    assert calibration.drifts == pytest.approx([skill] * 3, abs=0.08)
    np.testing.assert_allclose(calibration.quantiles(np.array([0.05, 0.95])), [[-3.29] * 3, [3.29] * 3], rtol=0.05)


def test_a_short_calm_rise_still_gets_fat_tails_on_both_sides():
    returns = np.random.default_rng(0).uniform(-0.7, 1.3, (120, 1)).repeat(10, 1)
    errors = errors_of(returns)
    q01, q25, median = Calibration.fit(errors, errors).quantiles(np.array([0.01, 0.25, 0.5]))
    assert (q01 < -1.9).all() and (q01 / q25 > 3.4).all() and (abs(median) < 0.03).all()


def test_calibration_learns_how_much_wider_a_long_weekend_is():
    closed = np.tile([0, 0, 0, 2, 0, 0, 0, 3], 1000)[:, None]
    returns = np.random.default_rng(0).normal(size=closed.shape) * np.where(closed == 3, 1.5, 1)
    errors = errors_of(returns, closed=closed)
    calibration = Calibration.fit(errors, errors)
    assert calibration.pause_factors == pytest.approx([1, 1, 1, 1.5], abs=0.07)
    assert calibration.step_deviation == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.assign(**table[PRICES] - 100), "works on log returns"),
        (lambda table: table.assign(**dict.fromkeys(PRICES, 7.0)), "never move"),
        (lambda table: table[:15], "too few candles"),
    ],
)
def test_what_cannot_be_forecast_is_refused_before_a_run_begins(change, message):
    with pytest.raises(UserError, match=message):
        train_forecaster(save(change(random_candles(400)), "bad.csv"), "run")
    assert not Path("run").exists()


def test_a_table_in_memory_trains_as_its_file_does():
    candles, settings = random_candles(400), ("kline_forecaster", "debug=smoke")
    run = lmtrain.train(*settings, data={"ACME": candles.drop(columns="symbol")})
    from_file = lmtrain.train(*settings, f"data.path={save(candles, 'acme.csv')}", "run_dir=file")
    assert lmtrain.load(run).evaluate()["pinball"] == pytest.approx(from_file.results["forecasts"]["pinball"])
    assert lmtrain.train(*settings, data=candles).path == run.path
    with pytest.raises(UserError, match="reads files alone"):
        lmtrain.train("transformer_lm", data=pd.DataFrame({"text": ["a"]}))
