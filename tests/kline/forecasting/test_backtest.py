import json

import numpy as np
import pandas as pd
import pytest
from markets import panel
from matplotlib.image import imread
from samples import random_candles, save

import lmtrain
from lmtrain import UserError
from lmtrain.kline.candles import PRICES
from lmtrain.kline.forecasting.backtest import Strategy, run_backtest

DAYS = pd.date_range("2024-01-01", periods=4)
# A is the best on the first day and B on the second. No close but the last may count.
BY_HAND = pd.DataFrame(
    {
        "symbol": [*"AAAABBBB"],
        "timestamps": [*DAYS, *DAYS],
        "open": [7, 100, 110, 90, 7, 50, 40, 30.0],
        "close": [1, 1, 1, 99, 1, 1, 1, 36.0],
    }
)
SIGNALS = pd.DataFrame({"symbol": [*"AABB"], "origin": [*DAYS[:2], *DAYS[:2]], "forecast": [0.2, 0.0, 0.1, 0.3]})


def test_a_case_worked_out_by_hand():
    result = run_backtest(BY_HAND, SIGNALS, Strategy(top=1, cost_bps=100), 1)
    # Day 2: buy 1 of A for a cost of 0.01. Day 3: A is worth 1.1, so the account 1.09. Sell it, and buy 1.09 of B.
    cash = -0.01 * (1.1 + 1.09)
    equity = np.array([1, 1.09, cash + 1.09 * 30 / 40, cash + 1.09 * 36 / 40])
    np.testing.assert_allclose(result.equity["equity"], equity)
    assert result.positions[["symbol", "timestamps"]].to_numpy().tolist() == [["A", DAYS[1]], ["B", DAYS[2]]]
    returns, years = equity[1:] / equity[:-1] - 1, 3 / 365.25
    expected = {
        "annual_return": equity[-1] ** (1 / years) - 1,
        "sharpe": returns.mean() / returns.std(ddof=1) * 365.25**0.5,
        "max_drawdown": 1 - equity[2] / 1.09,
        "turnover": (1 + (1.1 + 1.09) / 1.09) / years,
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    assert result.equity["equal_weight"][1] == pytest.approx(0.5 * 1.1 + 0.5 * 0.8 - 0.01)


def test_a_short_gains_what_its_symbol_loses():
    result = run_backtest(BY_HAND, SIGNALS, Strategy(top=1, short=True), 1)
    np.testing.assert_allclose(result.equity["equity"][:3], [1, 1.3, 1.3 * (1 - 0.25 + 20 / 110)])
    with pytest.raises(UserError, match="holds 4 symbols, and no date has more than 2"):
        run_backtest(BY_HAND, SIGNALS, Strategy(top=2, short=True), 1)


def test_true_forecasts_earn_and_the_same_ones_shuffled_earn_nothing():
    candles = pd.concat([random_candles(300, f"S{seed}", seed) for seed in range(6)], ignore_index=True)
    coming = candles.groupby("symbol")["close"].shift(-1) / candles["close"] - 1
    signals = candles.assign(origin=candles["timestamps"], forecast=coming).dropna()[["symbol", "origin", "forecast"]]
    strategy, rng = Strategy(top=2, short=True), np.random.default_rng(0)
    assert run_backtest(candles, signals, strategy, 1).metrics["sharpe_interval"][0] > 100

    shuffles = (signals.assign(forecast=rng.permutation(signals["forecast"])) for _ in range(20))
    results = pd.DataFrame(run_backtest(candles, shuffled, strategy, 1).metrics for shuffled in shuffles)
    assert abs(results["sharpe"].mean()) < 2.5 * results["sharpe"].sem()
    assert sum(low < 0 < high for low, high in results["sharpe_interval"]) >= 17


@pytest.mark.parametrize("refit_every", [None, 30])
def test_later_candles_change_no_position(either_run, refit_every):
    model, candles = lmtrain.load(either_run), panel(170)
    changed, cut = candles.copy(), candles["timestamps"][150]
    changed.loc[changed["timestamps"] > cut, [*PRICES, "volume"]] *= 1.02
    one, other = (
        model.backtest(table, top=2, horizon=10, refit_every=refit_every, paths=10).positions
        for table in (candles, changed)
    )
    pd.testing.assert_frame_equal(one[one["origin"] <= cut], other[other["origin"] <= cut])
    assert not one.equals(other)
    assert (one["timestamps"] - one["origin"] == pd.Timedelta("1h")).all()


def test_refitting_changes_the_forecasts_from_its_first_date_on(forecaster_run):
    model = lmtrain.load(forecaster_run)
    fixed, refitted = (model.backtest(panel(170), top=4, refit_every=every).positions for every in (None, 30))
    is_same = (fixed["forecast"] == refitted["forecast"]).tolist()
    assert is_same == [True] * 40 + [False] * (len(fixed) - 40)


def test_the_command_trades_only_candles_that_training_never_saw(forecaster_run, verb):
    data = lmtrain.load(forecaster_run).data
    for file in ([], [data["path"]]):
        status, out, err = verb("backtest", forecaster_run, *file, "--cost-bps", 1, "-o", "held.csv", "--plot", "a.png")
        assert (status, pd.read_csv("held.csv")["origin"].min()) == (0, data["test_start"])
    metrics = json.loads(out)
    assert metrics["equal_weight"]["sharpe"] == metrics["sharpe"]  # there is one symbol
    assert "promises no profit" in err
    assert imread("a.png").std() > 0
    assert "no origin is left" in verb("backtest", forecaster_run, save(pd.read_csv(data["path"])[:3000], "a.csv"))[0]


def test_no_position_is_held_through_candles_that_an_update_learnt(forecaster_run):
    candles = panel(400)
    times = candles["timestamps"]
    model = lmtrain.load(forecaster_run).update(candles[times.between(times[200], times[299])])
    assert model.backtest(candles).positions["origin"].min() == times[300]
    with pytest.raises(UserError, match="Give later ones"):
        model.backtest(candles[times < times[299]])


def test_daily_markets_meet_by_date_and_trade_once_the_last_has_closed(forecaster_run):
    model, candles = lmtrain.load(forecaster_run), panel(150)
    days = np.tile(pd.date_range("2022-01-01", periods=150), 4)
    opens = candles["symbol"].map({"A": 0, "B": 0, "C": 5, "D": 5}) * pd.Timedelta("1h")
    candles = candles.assign(timestamps=days + opens)
    positions = model.backtest(candles, top=4, horizon=10).positions
    assert positions.groupby("timestamps").size().tolist() == [4] * 6
    assert ((positions["timestamps"] - positions["origin"].dt.normalize()) == pd.Timedelta("29h")).all()
    metrics = model.evaluate(candles, stride=10, weights=dict.fromkeys("ABCD", 0.25))
    assert [one["origins"] for one in metrics["by_symbol"].values()] == [6] * 4
    assert len(metrics["by_date"]) == metrics["portfolio"]["origins"] == 6


def test_a_refit_waits_until_there_is_a_window_to_learn_from(predictor_run):
    model = lmtrain.load(predictor_run)
    result = model.backtest(panel(model.spec.length + 3), horizon=1, refit_every=1, paths=5)
    assert result.metrics["rebalances"] == model.spec.horizon + 4


def test_a_way_of_reading_without_a_file_is_not_ignored_in_silence(forecaster_run, caplog):
    lmtrain.load(forecaster_run).backtest(horizon=100, adjust=True)
    assert "read as in training, whatever adjust may say" in caplog.text


@pytest.mark.parametrize(("period", "offset"), [("1D", "2h"), ("7D", "14h"), ("7D", "1D")])
def test_no_trade_comes_before_the_close_of_a_candle_that_chose_it(period, offset):
    period, times = pd.Timedelta(period), pd.date_range("2024-01-07", periods=12, freq=period)
    parts = [random_candles(12, "A").assign(timestamps=times), random_candles(12, "B")]
    candles = pd.concat([parts[0], parts[1].assign(timestamps=times + pd.Timedelta(offset))], ignore_index=True)
    signals = candles.groupby("symbol").head(10).assign(origin=lambda rows: rows["timestamps"], forecast=0.0)
    positions = run_backtest(candles, signals[["symbol", "origin", "forecast"]], Strategy(top=2), 1).positions
    origins = positions.groupby("timestamps")["origin"]
    assert origins.size().tolist() == [2] * 10
    assert (origins.max().index - origins.max() == period).all()
