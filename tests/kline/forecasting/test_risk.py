"""Risk on the bad days: after crashes, splits, flat stretches and long pauses, for both kinds of model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markets import later, train_forecaster
from pandas.testing import assert_frame_equal
from samples import save

import lmtrain
from lmtrain import UserError
from lmtrain.kline.candles import CHANNELS, PRICES
from lmtrain.kline.forecasting.moves import to_moves
from lmtrain.kline.forecasting.scores import with_verdicts

HISTORY = later(300).assign(volume=5000.0)


def value_at_risk(model, candles, **options):
    table = model.forecast(candles, 1, quantiles=[0.01], **options)
    return (1 - table["close_q01"] / table["last_close"]).to_numpy()


def after_loss(loss, is_gap, history=HISTORY):
    table = history.drop(columns="symbol")
    before = table["close"].iloc[-2]
    close = before * (1 - loss)
    open_ = close if is_gap else before
    table.loc[table.index[-1], PRICES] = [open_, open_, close, close]
    return table


@pytest.mark.parametrize("is_gap", [True, False])
@pytest.mark.parametrize("seed", [1, 2])
def test_risk_never_falls_as_the_last_loss_grows(either_run, is_gap, seed):
    history = later(300, seed=seed).assign(volume=5000.0)
    losses = sorted(
        [0, 0.25, 0.28, 0.29, 1 / 3, 0.5, 0.6, 0.75, 0.9, *np.random.default_rng(seed).uniform(0.06, 0.9, 8)]
    )
    risks = value_at_risk(lmtrain.load(either_run), {str(loss): after_loss(loss, is_gap, history) for loss in losses})
    assert (np.diff(risks) > 0).all()
    assert 0.15 < risks[losses.index(0.29)] < 0.35  # GARCH with a reaction of 0.1 gives 0.25


def test_a_crash_still_counts_a_few_candles_later(either_run):
    crashed = HISTORY.copy()
    crashed.loc[:296, PRICES] *= 1.7
    assert value_at_risk(lmtrain.load(either_run), crashed) > 0.15


def test_the_rivals_see_a_crash_too(forecaster_run):
    crashed = later(420).assign(volume=5000.0)
    crashed.loc[:399, PRICES] *= 1.7
    crashed.loc[400, ["open", "high"]] = crashed["close"][399]
    lmtrain.load(forecaster_run).evaluate(crashed, horizon=1, stride=1, output="origins.csv")
    table = pd.read_csv("origins.csv", parse_dates=["origin"]).set_index("origin")
    before, after = (table.loc[crashed["timestamps"][row]] for row in (399, 400))
    assert after["random_walk_volatility"] > 5 * before["random_walk_volatility"]
    assert to_moves(crashed[CHANNELS].to_numpy())[400, 1] == pytest.approx(-np.log(1.7), abs=0.03)  # of GARCH and HAR


def test_a_model_adjusts_new_files_and_starts_from_the_traded_price(either_run, verb):
    model = lmtrain.load(either_run)
    split = HISTORY[:290].copy()
    split.loc[:287, PRICES] *= 4 / 3
    split.loc[:287, "volume"] /= 4 / 3
    expected = model.forecast(HISTORY[:290])
    assert_frame_equal(model.forecast(split.assign(adj_close=HISTORY["close"] / 16)), expected)
    Path("splits.csv").write_text("date,ratio\n2022-01-13,4:3")
    assert not verb("forecast", either_run, save(split, "a.csv"), "--splits", "splits.csv", "-o", "on.csv")[0]
    assert not verb("forecast", either_run, "a.csv", "--no-adjust", "-o", "off.csv")[0]
    np.testing.assert_allclose(pd.read_csv("on.csv")["close_q05"], expected["close_q05"], rtol=1e-6)
    assert (pd.read_csv("off.csv")["volatility"] > 2 * expected["volatility"]).all()


def test_a_model_keeps_its_file_of_splits():
    clean = later(400).assign(volume=0.0, amount=0.0)
    split = clean.copy()
    split.loc[:383, PRICES] *= 2
    Path("splits.csv").write_text("symbol,date,ratio\nNEW,2022-01-17,2")
    run = train_forecaster(save(split, "a.csv"), "run", "data.splits=splits.csv")
    model = lmtrain.load(run)
    assert_frame_equal(model.forecast("a.csv"), model.forecast(clean))
    assert model.evaluate()["mae"] == pytest.approx(run.results["forecasts"]["mae"])
    assert model.evaluate()["mae"] < 2


def test_a_close_that_was_cut_in_mid_number_does_not_anchor_the_forecast(either_run):
    cut = HISTORY.copy()
    cut.loc[299, "close"] //= 10
    model = lmtrain.load(either_run)
    assert_frame_equal(model.forecast(cut), model.forecast(HISTORY[:299]))


@pytest.mark.parametrize("flat", [slice(0, 280), slice(100, 290), slice(200, 299)])
def test_a_flat_stretch_leaves_the_volume_as_it_always_was(either_run, flat):
    table = HISTORY.copy()
    table.loc[flat, PRICES] = table["close"][flat.stop]
    forecast = lmtrain.load(either_run).predict(table)
    np.testing.assert_allclose(forecast.paths["volume"], 5000)
    assert forecast.paths["close"].between(0.5 * table["close"][299], 2 * table["close"][299]).all()


def test_an_update_on_constant_prices_is_refused(either_run):
    with pytest.raises(UserError, match="never move"):
        lmtrain.load(either_run).update(later(600).assign(**dict.fromkeys(PRICES, 7.0)))


def test_risk_grows_with_the_pause_before_the_next_candle(either_run):
    model, next_hour = lmtrain.load(either_run), HISTORY["timestamps"].iloc[-1] + pd.Timedelta(hours=1)
    week, month = (value_at_risk(model, HISTORY, times=[next_hour + pd.Timedelta(days=days)]) for days in (7, 28))
    assert month / week == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize(("interval", "verdict"), [([0.008, 0.013], "better"), ([0.012, 0.016], "no clear difference")])
def test_the_verdict_is_never_better_while_a_breach_rate_is_off(interval, verdict):
    rival = {"pinball_ratio": 0.9, "pinball_ratio_interval": [0.88, 0.92]}
    metrics = {"mae_ratio": 1, "mae_ratio_interval": None, "rivals": {"har": rival}, "breach_01_interval": interval}
    assert with_verdicts(metrics)["risk_verdict"] == verdict
