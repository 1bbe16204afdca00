import json

import numpy as np
import pandas as pd
import pytest
from markets import panel
from matplotlib.image import imread
from samples import random_candles, save

import lmtrain
from lmtrain import UserError
from lmtrain.kline.calendar import to_dates
from lmtrain.kline.candles import PRICES
from lmtrain.kline.forecasting.backtest import Strategy, forecast_returns, run_backtest

DAYS = pd.date_range("2024-01-01", periods=4)
# A is the best on the first day and B on the second. No close but the last may count.
BY_HAND = (
    pd.DataFrame(
        {
            "symbol": [*"AAAABBBB"],
            "timestamps": [*DAYS, *DAYS],
            "open": [7, 100, 110, 90, 7, 50, 40, 30.0],
            "close": [1, 1, 1, 99, 1, 1, 1, 36.0],
            "volume": 1.0,
        }
    )
    .eval("high = open + close")
    .assign(low=1.0)
)
SIGNALS = pd.DataFrame({"symbol": [*"AABB"], "origin": [*DAYS[:2], *DAYS[:2]], "forecast": [0.2, 0.0, 0.1, 0.3]})
SIGNALS["drift"] = SIGNALS["forecast"]


def test_a_case_worked_out_by_hand():
    result = run_backtest(BY_HAND, SIGNALS, Strategy(top=1, cost_bps=100), 1)
    # Day 2: buy 1 of A for a cost of 0.01. Day 3: A is worth 1.1, so the account 1.09. Sell it, and buy 1.09 of B.
    cash = -0.01 * (1.1 + 1.09)
    equity = np.array([1, 1.09, cash + 1.09 * 30 / 40, cash + 1.09 * 36 / 40])
    np.testing.assert_allclose(result.equity["equity"], equity)
    fills = result.positions[["symbol", "timestamps", "weight", "price"]].to_numpy().tolist()
    assert fills == [["A", DAYS[1], 1, 100], ["B", DAYS[2], 1, 40], ["A", DAYS[2], 0, 110]]
    assert "a cost of 100 basis points" in result.summary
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
    signals = candles.assign(origin=candles["timestamps"], forecast=coming, drift=coming).dropna()[[*SIGNALS]]
    strategy, rng = Strategy(top=2, short=True), np.random.default_rng(0)
    assert run_backtest(candles, signals, strategy, 1).metrics["sharpe_interval"][0] > 100

    shuffles = (signals.assign(drift=rng.permutation(signals["forecast"])) for _ in range(20))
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
    pd.testing.assert_frame_equal(one[one["timestamps"] <= cut], other[other["timestamps"] <= cut])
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
    assert positions.groupby(positions["origin"].dt.date).size().tolist() == [4] * 6
    waits = positions["timestamps"] - positions["origin"].dt.normalize()
    assert (waits == pd.to_timedelta(positions["symbol"].map({"A": 48, "B": 48, "C": 29, "D": 29}), "h")).all()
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
    signals = candles.groupby("symbol").head(10).assign(origin=lambda rows: rows["timestamps"], forecast=0.0, drift=0.0)
    positions = run_backtest(candles, signals[[*SIGNALS]], Strategy(top=2), 1).positions
    dates = to_dates(positions["origin"], period // pd.Timedelta("1us"))
    assert (positions["timestamps"] >= positions["origin"].groupby(dates).transform("max") + period).all()
    assert set(positions["symbol"]) == {"A", "B"}


def halted(candles, rows, as_flat_rows):
    if not as_flat_rows:
        return candles.drop(candles.index[rows])
    is_halted = candles.index.isin(candles.index[rows])
    close = candles["close"].mask(is_halted).ffill()
    flat = {name: candles[name].mask(is_halted, close) for name in PRICES}
    return candles.assign(**flat, volume=candles["volume"].mask(is_halted, 0))


def steady(symbol, prices):
    table = pd.DataFrame({"symbol": symbol, "timestamps": pd.date_range("2024-01-01", periods=len(prices))})
    return table.assign(**dict.fromkeys(PRICES, np.array(prices, float)), volume=1.0)


def preferring(candles, favourites):
    """Signals on every candle, which put first the symbol that is named for its day."""
    is_best = candles["symbol"] == candles["timestamps"].dt.day.map(dict(enumerate(favourites, 1)))
    return candles.assign(origin=candles["timestamps"], forecast=0.0, drift=is_best.astype(float))[[*SIGNALS]]


@pytest.mark.parametrize("as_flat_rows", [False, True])
def test_a_halted_position_is_frozen_and_keeps_its_capital_until_it_is_sold(as_flat_rows):
    parts = [halted(steady("A", [10, 10, 11, 1, 1, 1, 22, 23]), [3, 4, 5], as_flat_rows), steady("B", range(1, 9))]
    candles = pd.concat(parts, ignore_index=True)
    result = run_backtest(candles, preferring(candles, "AABBBBBB"), Strategy(), 1)
    np.testing.assert_allclose(result.equity["equity"], [1, 1.1, 1.1, 1.1, 1.1, 2.2, 2.2 * 8 / 7, 2.2 * 8 / 7])
    on_the_seventh = result.positions[result.positions["timestamps"].dt.day.between(4, 7)]
    assert on_the_seventh[["symbol", "weight", "price"]].to_numpy().tolist() == [["B", 1, 7], ["A", 0, 22]]
    assert [result.metrics[key] for key in ("halts", "halts_held", "delistings")] == [1, 1, 0]


def test_a_symbol_that_is_halted_from_the_start_is_counted_and_not_bought():
    candles = pd.concat(
        [halted(steady("A", range(1, 9)), [1, 2, 3, 4], True), steady("B", range(1, 9))], ignore_index=True
    )
    result = run_backtest(candles, preferring(candles, "A" * 8).query("origin >= '2024-01-03'"), Strategy(top=2), 1)
    assert result.positions.query("symbol == 'A'")["timestamps"].min() == pd.Timestamp("2024-01-07")
    assert (result.metrics["halts"], result.metrics["halts_held"]) == (1, 0)


def test_a_delisted_symbol_stays_at_its_last_close_and_is_counted():
    candles = pd.concat([steady("A", [10, 10, 2]), steady("B", range(1, 9))], ignore_index=True)
    result = run_backtest(candles, preferring(candles, "AAABBBBB"), Strategy(), 1)
    np.testing.assert_allclose(result.equity["equity"], [1] + [0.2] * 7)
    assert [result.metrics[key] for key in ("halts", "delistings", "delistings_held")] == [0, 1, 1]
    assert "1 delisting(s)" in result.summary


@pytest.mark.parametrize("seed", range(6))
def test_no_later_candle_changes_earlier_equity(either_run, seed):
    model, rng = lmtrain.load(either_run), np.random.default_rng(seed)
    parts = []
    for _, one in panel(140).groupby("symbol"):
        start = rng.integers(95, 130)
        parts.append(halted(one, slice(start, start + rng.integers(20)), as_flat_rows=rng.random() < 0.5))
    candles = pd.concat(parts, ignore_index=True)
    cut = candles["timestamps"].min() + pd.Timedelta(hours=int(rng.integers(105, 130)))
    is_later = candles["timestamps"] > cut
    changed = candles.copy()
    changed.loc[is_later, PRICES] *= rng.uniform(0.9, 1.1, (is_later.sum(), 1))
    changed = changed[~is_later | (rng.random(len(candles)) < 0.7)]
    changed = changed[(changed["timestamps"] <= cut) | (changed["symbol"] != rng.choice([*"ABCD"]))]
    options = {"top": 1 + seed % 2, "short": seed % 3 == 0, "cost_bps": 5, "horizon": 3, "paths": 8}
    first, *others = (model.backtest(table, **options) for table in (candles, changed, candles[~is_later]))
    for other in others:
        pd.testing.assert_frame_equal(*(one.equity[one.equity["timestamps"] <= cut] for one in (first, other)))
    fills = first.positions.merge(candles, "left")
    assert ((fills["price"] == fills["open"]) & (fills["volume"] > 0)).all()


def test_a_symbols_volatility_does_not_change_its_rank(forecaster_run):
    forecaster = lmtrain.load(forecaster_run).forecaster()
    calm = panel(200)[:200]
    wild = calm.assign(symbol="B", **{name: calm[name] ** 3 / 1e4 for name in PRICES})
    signals = forecast_returns(forecaster, pd.concat([calm, wild], ignore_index=True), np.array([199, 399]), 3)
    assert signals["drift"].iloc[1] == pytest.approx(signals["drift"].iloc[0], rel=0.01)
    assert signals["forecast"].iloc[1] == pytest.approx(3 * signals["forecast"].iloc[0], rel=0.02)


def test_the_summary_says_when_there_is_no_signal_and_no_cost(forecaster_run):
    model = lmtrain.load(forecaster_run)
    for share in (0.05, 0.8):
        model.data["calibration"]["drifts"] = [share] * model.spec.horizon
        summary = model.backtest(panel(120)).summary
        assert ("found no signal" in summary, "no trading costs" in summary) == (share == 0.05, True)
