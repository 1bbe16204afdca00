import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markets import panel
from samples import save

import lmtrain
from lmtrain import UserError
from lmtrain.kline.candles import PRICES
from lmtrain.kline.forecasting.portfolio import rank_correlations, read_weights, returns_by_date

PANEL = panel()


def test_paths_move_together_as_the_symbols_did_and_keep_their_own_bands(either_run):
    model = lmtrain.load(either_run)
    forecast = model.predict(PANEL, 3)
    real = PANEL.pivot(index="timestamps", columns="symbol", values="close").pct_change().tail(150).corr("spearman")
    assert real.loc["A", "B"] < -0.6
    for _, paths in forecast.paths.groupby("timestamps"):
        sampled = paths.pivot(index="path", columns="symbol", values="close").corr("spearman")
        assert abs(sampled - real).to_numpy()[np.triu_indices(4, 1)].mean() < 0.1
    alone = model.predict(PANEL[PANEL["symbol"] == "B"], 3)
    pd.testing.assert_frame_equal(forecast.table[3:6].reset_index(drop=True), alone.table, rtol=1e-5)
    together, apart = (one.paths.query("symbol == 'B'").groupby("timestamps")["close"] for one in (forecast, alone))
    np.testing.assert_allclose(together.quantile([0.1, 0.5, 0.9]), apart.quantile([0.1, 0.5, 0.9]), rtol=1e-3)


def test_a_portfolio_of_one_symbol_has_its_risk_and_a_hedge_has_less(either_run):
    model = lmtrain.load(either_run)
    own, risk = model.forecast(PANEL, paths=2000)[:3], model.forecast(PANEL, weights={"A": 0.5})
    for ours, theirs in (("value_at_risk_05", "close_q05"), ("expected_shortfall_05", "close_es05")):
        np.testing.assert_allclose(risk[ours], 0.5 * (1 - own[theirs] / own["last_close"]), rtol=0.03)
    hedged, doubled = (model.forecast(PANEL, weights={"A": 0.5, "B": share}) for share in (0.5, -0.5))
    assert (hedged["value_at_risk_05"] < 0.7 * doubled["value_at_risk_05"]).all()


def test_value_at_risk_hardly_depends_on_the_seed(either_run):
    model, weights = lmtrain.load(either_run), {"A": 0.5, "C": 0.5}
    risks = np.array([model.forecast(PANEL, 2, weights=weights, seed=seed)["value_at_risk_01"] for seed in range(4)])
    assert (risks.max(0) < 1.03 * risks.min(0)).all()


def test_a_portfolio_takes_paths_and_quantiles(forecaster_run):
    forecast = partial(lmtrain.load(forecaster_run).forecast, PANEL, 1, quantiles=[0.025, 0.9])
    own, risk = forecast()[:1], forecast(weights={"A": 1})
    for ours, theirs in ((-risk["value_at_risk_02.5"], "close_q02.5"), (risk["return_q90"], "close_q90")):
        np.testing.assert_allclose(ours, own[theirs] / own["last_close"] - 1, rtol=0.01)
    assert (risk["value_at_risk_10"] < risk["expected_shortfall_10"]).all()
    few, many = (
        np.std([forecast(weights={"A": 1, "B": 1}, paths=paths, seed=seed)["value_at_risk_01"] for seed in range(5)])
        for paths in (1, 200)
    )
    assert many < few / 3


def test_symbols_that_are_stamped_apart_still_move_together(forecaster_run):
    model, weights = lmtrain.load(forecaster_run), {"A": 0.5, "B": -0.5}
    apart = PANEL.assign(
        timestamps=PANEL["timestamps"].mask(PANEL["symbol"] == "B", lambda t: t + pd.Timedelta("30min"))
    )
    np.testing.assert_allclose(
        *(model.forecast(one, weights=weights)["value_at_risk_01"] for one in (PANEL, apart)), rtol=0.06
    )
    assert model.evaluate(apart, stride=100, weights=weights)["portfolio"]["origins"] >= 9


def test_correlations_survive_other_times_and_a_short_history():
    prices = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, 400).cumsum())
    walk = pd.DataFrame({"timestamps": pd.date_range("2024-01-01", periods=400, freq="30min"), "volume": 1.0})
    walk = walk.assign(**dict.fromkeys(PRICES, prices))
    parts = {"hour": walk[::2], "half past": walk[1::2], "new": walk[320::2]}
    candles = pd.concat([one.assign(symbol=name) for name, one in parts.items()], ignore_index=True)
    assert rank_correlations(returns_by_date(candles)).min() > 0.75  # it is 1, but for the noise of 39 returns


def test_a_delisted_symbol_is_refused_and_one_on_holiday_is_not(forecaster_run):
    model, weights = lmtrain.load(forecaster_run), {"A": 0.5, "D": 0.5}
    with pytest.raises(UserError, match=r"D last traded at .* delisted"):
        model.forecast(PANEL[:-100], weights=weights)
    assert len(model.forecast(PANEL[:-2], 3, weights=weights)) == 3


def test_the_commands_give_the_risk_and_how_often_it_was_breached(forecaster_run, verb):
    save(PANEL, "panel.csv"), Path("weights.csv").write_text("symbol,weight\nA,0.5\nB,0.5\n")
    assert verb("forecast", forecaster_run, "panel.csv", "--weights", "weights.csv", "-o", "risk.csv")[0] == 0
    assert pd.read_csv("risk.csv").eval("0 < value_at_risk_05 < expected_shortfall_05 < expected_shortfall_01").all()
    status, out, err = verb("evaluate", forecaster_run, "panel.csv", "--weights", "weights.csv", "--stride", 2)
    assert (status, json.loads(out)["portfolio"]["breach_05"]) == (0, pytest.approx(0.05, abs=0.035))
    assert "The portfolio lost more than" in err
    line = ("forecast", forecaster_run, "panel.csv", "--weights", "weights.csv", "-o", "weights.csv")
    assert "would overwrite the input" in verb(*line)[0]


@pytest.mark.parametrize("seed", range(30))
def test_weights_come_back_however_they_are_saved(seed):
    rng = random.Random(seed)
    weights = {name: rng.randint(1, 999) / rng.choice([1000, -1000]) for name in rng.sample(["A", "NA", "0700"], 2)}
    separator, is_percent = rng.choice(",;\t"), rng.random() < 0.5
    rows = [[name, f"{100 * share:.1f}%" if is_percent else str(share)] for name, share in weights.items()]
    if separator != "," and rng.random() < 0.5:
        rows = [[name, share.replace(".", ",")] for name, share in rows]
    header = rng.choice([[], [["symbol", "weight"]], [["My book"], [], ["Ticker", "Weight"]]])
    text = "".join(separator.join(row) + rng.choice(["\n", "\n\n"]) for row in header + rows)
    Path("w.csv").write_text(text, rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline=rng.choice(["\n", "\r\n"]))
    assert read_weights("w.csv", weights).to_dict() == pytest.approx(weights)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("EURUSD,0.5\nEURUSF,0.5", "no candles of EURUSF to forecast. Did you mean EURUSD"),
        ("EURUSD,0.5\nEURUSD,0.5", "row 2.*comes twice"),
        ("symbol,weight\nEURUSD,half", "row 2.*is not a weight"),
        ("EURUSD,half\nGBPUSD,0.5", "row 1.*is not a weight"),
        ("EURUSD,0.5x\nGBPUSD,0.5", "row 1.*is not a weight"),
        ("EURUSD,\nGBPUSD,0.5", "row 1.*needs one weight"),
        ("EURUSD,60\nGBPUSD,40", "come to 100 times the capital"),
        ("symbol,weight", "Give a row for each symbol"),
        ("a,b,c\n1,2,3", "no columns named symbol and weight"),
    ],
)
def test_bad_weights_are_refused(text, message):
    Path("w.csv").write_text(text + "\n")
    with pytest.raises(UserError, match=message):
        read_weights("w.csv", ["EURUSD", "GBPUSD"])
