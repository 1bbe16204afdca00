import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markets import panel
from samples import save

import lmtrain
from lmtrain.kline.forecasting import pictures, tail_tests, value_at_risk


@pytest.mark.parametrize(("origins", "accepted"), [(510, range(2, 11)), (1000, range(5, 17))])
def test_kupiec_accepts_the_counts_of_his_published_table(origins, accepted):
    """Kupiec (1995) gives 1 < N < 11 and 4 < N < 17, for a level of 1% at 95% confidence."""
    p_values = [tail_tests.p_value(tail_tests.kupiec(count, origins, 0.01)) for count in range(30)]
    assert [count for count, p in enumerate(p_values) if p > 0.05] == list(accepted)


def test_kupiec_by_hand():
    """2 (10 ln(0.04 / 0.01) + 240 ln(0.96 / 0.99)) and, with no breach, -500 ln 0.99."""
    assert tail_tests.kupiec(10, 250, 0.01) == pytest.approx(12.955, abs=1e-3)
    assert tail_tests.kupiec(0, 250, 0.01) == pytest.approx(5.025, abs=1e-3)
    assert tail_tests.p_value(3.841) == pytest.approx(0.05, abs=1e-4)


def test_christoffersen_by_hand():
    """With n00 = 14, n01 = 2, n10 = 2 and n11 = 2, the log-likelihoods are -8.801 apart and -10.008 together."""
    breaches = np.array([*"000111000000100000000"]) == "1"
    assert tail_tests.christoffersen(breaches[:-1], breaches[1:]) == pytest.approx(2.414, abs=1e-3)
    none = np.zeros(20, bool)
    assert tail_tests.christoffersen(none, none) == 0


def test_the_traffic_light_has_basels_zones():
    assert [tail_tests.traffic_light(count, 250) for count in range(12)] == 5 * ["green"] + 5 * ["yellow"] + 2 * ["red"]


def test_the_shortfall_test_has_acerbi_and_szekelys_thresholds():
    """Over 250 days, they reject at 5% from a Z2 of -0.70, and at 0.01% from -1.8."""
    assert tail_tests.shortfall_p_value(1.70, 250, 0.025) == pytest.approx(0.05, abs=0.012)
    assert tail_tests.shortfall_p_value(2.8, 250, 0.025) == pytest.approx(1e-4, abs=2e-4)


def normal_market(seed, forecast_deviation, symbols=8, days=500):
    """Symbols with a deviation of 1 and a correlation of 0.7, and a normal forecast of them."""
    rng = np.random.default_rng(seed)
    returns = 0.7**0.5 * rng.normal(size=days) + 0.3**0.5 * rng.normal(size=(symbols, days))
    times = pd.date_range("2020-01-01", periods=days)
    tail = np.tile(forecast_deviation * np.array([-2.326, -1.960, -2.338]), (days, 1))
    table = pd.concat(
        pd.DataFrame(tail, columns=value_at_risk.TAIL).assign(symbol=str(number), timestamps=times, **{"return": own})
        for number, own in enumerate(returns)
    )
    return table.assign(gjr_garch_q01=np.nan, filtered_simulation_q01=np.nan).reset_index(drop=True)


def test_symbols_that_fall_together_do_not_reject_a_right_model_and_do_reject_a_narrow_one():
    right = [value_at_risk.report(normal_market(seed, 1), None, None) for seed in range(20)]
    for name in ("kupiec_p", "christoffersen_p", "shortfall_p"):
        assert sum(report[name] < 0.05 for report in right) <= 3
    narrow = value_at_risk.report(normal_market(0, 0.65), None, None)
    assert (narrow["traffic_light"], narrow["kupiec_p"] < 0.01, narrow["shortfall_p"] < 0.01) == ("red", True, True)


def test_the_rivals_find_the_tail_of_normal_returns_and_never_see_the_outcome():
    returns, places = np.random.default_rng(0).normal(size=1200), np.arange(1000, 1200)
    table, changed = (
        value_at_risk.with_rivals("A", places, np.zeros((200, 3)), one, places)
        for one in (returns, np.r_[returns[:1100], -9 * np.ones(100)])
    )
    for name in value_at_risk.RIVAL_TITLES:
        columns = [f"{name}_{column}" for column in value_at_risk.TAIL]
        assert table[columns].mean().tolist() == pytest.approx([-2.33, -1.96, -2.34], rel=0.15)
        np.testing.assert_allclose(changed[columns][:101], table[columns][:101], 1e-3)


def test_the_report_covers_every_origin_each_symbol_and_a_portfolio(forecaster_run, verb):
    candles = panel(330).query("symbol < 'C'")
    Path("weights.csv").write_text("A,0.5\nB,0.5\n")
    flags = "--weights", "weights.csv", "--quantiles", "0.025,0.975", "--stride", "20", "-o", "rows.csv"
    status, out, err = verb("evaluate", forecaster_run, save(candles, "panel.csv"), *flags)
    report, rows = json.loads(out)["value_at_risk"], pd.read_csv("rows.csv")
    assert (status, report["origins"], report["portfolio"]["origins"]) == (0, 480, 240)
    assert report["breaches"] == sum(one["breaches"] for one in report["by_symbol"].values())
    for tested in (report, report["by_symbol"]["A"], report["portfolio"]):
        assert set(tested["rivals"]) == {"gjr_garch", "filtered_simulation"}
    assert "GJR-GARCH-t" in err
    held, own = (rows[rows["symbol"] == symbol] for symbol in ("portfolio", "A"))
    assert len(held) == len(own) and (held["expected_shortfall_02.5"] > held["value_at_risk_02.5"]).all()
    assert (own["close_es02.5"] < own["close_q02.5"]).all() and "close_es97.5" not in rows


def test_the_pictures_show_the_breaches_and_the_portfolio(forecaster_run):
    model, candles = lmtrain.load(forecaster_run), panel(100).query("symbol < 'C'")
    model.evaluate(candles, horizon=1, output="rows.csv")
    tail = normal_market(0, 1, symbols=1)
    axes = pictures.risk(pd.read_csv("rows.csv", parse_dates=["origin"]), tail).axes
    assert len(axes[0].collections[1].get_offsets()) == (tail["return"] < tail["q01"]).sum()
    assert axes[2].get_title() == "Volatility of the next candle"
    figure = model.predict(candles, 2, weights={"A": 1}).figure()
    assert [axes.get_title() for axes in figure.axes] == ["The portfolio, as 100 at the last close", "A"]
