import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markets import panel
from samples import save

import lmtrain
from lmtrain import UserError
from lmtrain.kline.forecasting.portfolio import read_weights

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
    own, risk = model.forecast(PANEL, paths=400)[:3], model.forecast(PANEL, weights={"A": 0.5}, paths=400)
    for ours, theirs in (("value_at_risk_05", "close_q05"), ("expected_shortfall_05", "close_es05")):
        np.testing.assert_allclose(risk[ours], 0.5 * (1 - own[theirs] / own["last_close"]), rtol=0.03)
    hedged, doubled = (model.forecast(PANEL, weights={"A": 0.5, "B": share}) for share in (0.5, -0.5))
    assert (hedged["value_at_risk_05"] < 0.7 * doubled["value_at_risk_05"]).all()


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
        ("EURUSD,60\nGBPUSD,40", "come to 100 times the capital"),
        ("symbol,weight", "Give a row for each symbol"),
        ("a,b,c\n1,2,3", "no columns named symbol and weight"),
    ],
)
def test_bad_weights_are_refused(text, message):
    Path("w.csv").write_text(text + "\n")
    with pytest.raises(UserError, match=message):
        read_weights("w.csv", ["EURUSD", "GBPUSD"])
