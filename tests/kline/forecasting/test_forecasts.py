import json

import numpy as np
import pandas as pd
import pytest
from markets import cycle, later, random_model, train_predictor
from matplotlib.image import imread
from samples import random_candles, random_tokenizer, save

import lmtrain
from lmtrain import UserError
from lmtrain.kline.candles import COLUMNS, PRICES

LEARN = ("model.width=32", "data.batch_size=16", "trainer.max_steps=200", "eval_every=100", "checkpoint_every=100")
QUANTILES = ["close_q05", "close_q25", "close_q75", "close_q95"]
ADDED = ["origin", "step", "last_close", "volatility", "p_up", "close_es05", "stale"]
CALIBRATED = {"lookback": 12, "horizon": 3, "calibration": {"drift": 0.5, "blend": 0.5, "widths": [3.0, 40.0]}}


def test_a_planted_cycle_is_found(trained):
    settings = f"tokenizer={trained}", "data.val_limit=128", "trainer.max_steps=400"
    run = train_predictor(save(cycle(2500), "cycle.csv"), "run", *LEARN, *settings)
    metrics = lmtrain.load(run).evaluate(output="origins.csv", paths=40)
    assert metrics["direction_verdict"] == run.results["forecasts"]["direction_verdict"] == "better"
    assert metrics["crps_ratio"] < 1
    assert "verdict" not in metrics
    assert metrics["mae_ratio"] < 0.5
    assert metrics["direction"] > 0.85
    assert pd.read_csv("origins.csv").eval("close_q95 - close_q05").mean() < 5


@pytest.mark.parametrize("seed", range(1, 4))
def test_a_random_walk_is_not_beaten_and_the_bands_hold(predictor_run, seed):
    metrics = lmtrain.load(predictor_run).evaluate(later(1000, seed=seed), stride=4, paths=40)
    assert metrics["direction_verdict"] != "better"
    assert 0.8 < metrics["coverage"] < 0.97
    assert metrics["crps_ratio"] < 1.1


def test_candles_after_an_origin_change_nothing_in_its_forecast(predictor_run):
    model, candles = lmtrain.load(predictor_run), later(60)
    changed = candles.copy()
    changed.loc[40:, [*PRICES, "volume"]] *= 1.3
    changed.loc[40:, "timestamps"] += pd.Timedelta("37min")
    tables = []
    for table in (candles, changed):
        model.evaluate(table, horizon=6, stride=1, output="origins.csv", paths=10)
        tables.append(pd.read_csv("origins.csv", parse_dates=["origin"]))
    early, columns = tables[0]["origin"] <= candles["timestamps"][39], ["close", *QUANTILES]
    assert tables[0][early][columns].equals(tables[1][early][columns])
    assert (tables[0]["close"] != tables[1]["close"])[~early].all()
    alone = model.forecast(candles[:40], 6, paths=10)
    np.testing.assert_allclose(tables[0][early][columns][-6:], alone[columns], rtol=1e-5)


@pytest.mark.parametrize("data", [{}, CALIBRATED], ids=["upstream's", "calibrated"])
@pytest.mark.parametrize("horizon", [1, 30])
def test_even_a_wild_model_gives_valid_candles_from_the_last_close(data, horizon):
    history = pd.concat([later(40, "B"), later(25, "A", seed=6).assign(volume=0.0, amount=0.0)])
    forecast = random_model(**data).predict(history, horizon, paths=7)
    table, paths = forecast.table, forecast.paths
    assert list(table) == [*COLUMNS, *QUANTILES, *ADDED]
    assert list(table["symbol"]) == ["B"] * horizon + ["A"] * horizon
    assert len(paths) == 7 * len(table)
    for candles in (table, paths):
        assert (candles["low"] == candles[PRICES].min(axis=1)).all()
        assert (candles["high"] == candles[PRICES].max(axis=1)).all()
        assert (candles["low"] > 0).all()
        assert (candles[["volume", "amount"]] >= 0).all(axis=None)
        assert (candles["volume"][candles["symbol"] == "A"] == 0).all()
        assert candles.groupby("symbol")["open"].first().equals(history.groupby("symbol")["close"].last())
    assert (np.diff(table[[*QUANTILES[:2], "close", *QUANTILES[2:]]]) >= 0).all()
    np.testing.assert_allclose(paths.groupby(["symbol", "timestamps"], sort=False)["close"].median(), table["close"])


def test_a_poor_reconstruction_causes_no_jump():
    model, history = random_model(), later(40)
    before = model.forecast(history, 3)
    model.tokenizer.network.head.bias.data[3] += 2
    np.testing.assert_allclose(model.forecast(history, 3)["close"], before["close"], rtol=1e-5)


def test_a_forecast_follows_from_its_seed_and_its_own_symbol(either_run):
    model, one = lmtrain.load(either_run), later(40)
    alone = model.forecast(one)
    pd.testing.assert_frame_equal(model.forecast(pd.concat([one, later(40, "B", 6)]))[:3], alone, rtol=1e-5)
    assert not model.forecast(one, seed=1).equals(alone)


def test_the_checkpoint_and_the_export_hold_the_same_calibrated_model(either_run, caplog):
    forecasts = [lmtrain.load(either_run.path / form).forecast(later()) for form in ("", "best_model")]
    assert forecasts[0].equals(forecasts[1])
    assert not caplog.text
    lmtrain.load(either_run.path / "checkpoints/last.ckpt").forecast(later())
    assert "not calibrated" in caplog.text


def test_evaluate_gives_the_runs_own_verdict(either_run):
    reported = either_run.results["forecasts"]
    metrics = lmtrain.load(either_run).evaluate(stride=reported["stride"])
    assert {name: value for name, value in metrics.items() if name != "value_at_risk"} == reported


def test_no_origin_is_one_that_training_saw_under_any_name(predictor_run, caplog):
    model, copy = lmtrain.load(predictor_run), random_candles(1000, "RENAMED")
    model.evaluate(copy, output="origins.csv", paths=4)
    assert pd.read_csv("origins.csv")["origin"].min() == model.data["test_start"]
    for seen in (copy[:800], random_candles(800, price=50.0)):
        with pytest.raises(UserError, match="no origin is left"):
            model.evaluate(seen)
    assert model.evaluate(random_candles(100, "OTHER", seed=3), paths=4)["origins"] == 86
    assert "86 of the scored candles date from a period that the model trains on" in caplog.text


def test_what_the_tokenizer_trained_on_is_left_out_too(candle_file, trained):
    run = train_predictor(save(random_candles(1000)[:600], "early.csv"), "run", f"tokenizer={trained}")
    assert "There is no verdict" in run.results["remark"]
    lmtrain.load(run).evaluate(candle_file, output="origins.csv", paths=4)
    assert pd.read_csv("origins.csv")["origin"].min() == lmtrain.load(trained).data["val_start"]


def test_a_flat_market_gives_a_flat_forecast_and_valid_json(either_run):
    model, flat = lmtrain.load(either_run), later(120).assign(**dict.fromkeys(PRICES, 7.0))
    assert (model.forecast(flat)[[*PRICES, *QUANTILES]] == 7).all(axis=None)
    metrics = json.loads(json.dumps(model.evaluate(flat), allow_nan=False))
    assert "never moves" in model.describe(metrics)


def test_another_period_and_a_short_symbol_get_warnings(either_run, caplog):
    daily = later(40).assign(timestamps=pd.date_range("2022-01-01", periods=40))
    assert {*lmtrain.load(either_run).forecast(pd.concat([daily, later(5, "TINY")]))["symbol"]} == {"NEW"}
    assert "1 day apart, and the model's were 1 hour apart" in caplog.text
    assert "left out: TINY" in caplog.text


def test_the_command_writes_the_table_the_paths_and_the_picture(either_run, verb):
    save(later(symbol="=$A$1"), "new.csv")
    files = ("-o", "out.csv", "--paths-output", "paths.csv", "--plot", "out.png")
    assert verb("forecast", either_run, "new.csv", "--times", "2023-01-01,2023-02-01", "--paths", 5, *files)[0] == 0
    assert pd.read_csv("out.csv")[["symbol", "timestamps"]].to_numpy().tolist()[-1] == ["'=$A$1", "2023-02-01"]
    assert list(pd.read_csv("paths.csv")["path"]) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert imread("out.png").std() > 0
    status, out, err = verb("evaluate", either_run, "new.csv", "--horizon", 2, "--stride", 10, "-o", "origins.csv")
    origins = {"kline_predictor": 29, "kline_forecaster": 21}[either_run.results["experiment"]]
    assert (status, json.loads(out)["origins"], len(pd.read_csv("origins.csv"))) == (0, origins, 2 * origins)
    assert "the naive forecast" in err


def test_a_pair_of_upstreams_folders_forecasts(test_data, verb):
    folder = test_data / "kronos"
    line = ("forecast", folder / "predictor", folder / "history.csv", "--horizon", 4)
    assert "--tokenizer FOLDER" in verb(*line)[0]
    status, out, err = verb(*line, "--tokenizer", folder / "tokenizer")
    assert (status, out.splitlines()[-1].split(",")[1]) == (0, "2024-08-15 14:10:00")
    assert "not calibrated" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["short.csv"], "too short: 11 candles, and this model needs 12"),
        (["new.csv", "--horizon", 0], "horizon=0 is not allowed"),
        (["new.csv", "--horizon", 1001], "less than or equal to 1000"),
        (["new.csv", "--paths", 0], "paths=0 is not allowed"),
        (["new.csv", "--horizon", 2, "--times", "2023-01-01"], "1 times are given"),
        (["new.csv", "--tokenizer", "narrow"], "has 4 + 10 bits, and the predictor takes 10 + 10"),
        (["new.csv", "--paths-output", "new.csv"], "would overwrite the input"),
        (["new.csv", "--plot", "out.txt"], "writes .png"),
        (["new.csv", "--quantiles", "1,99"], "Give levels from 0.001 to 0.999"),
        (["new.csv", "--calendar", "XNSY"], "There is no calendar XNSY"),
        (["new.csv", "--calendar", "XNYS", "--times", "2023-01-01"], "Give one of them"),
    ],
)
def test_bad_input_gets_a_remedy(predictor_run, verb, arguments, message):
    save(later(), "new.csv"), save(later(11), "short.csv"), random_tokenizer(s1_bits=4).save_pretrained("narrow")
    assert message in verb("forecast", predictor_run, *arguments)[0]


def test_a_tokenizer_cannot_forecast(trained, candle_file, verb):
    assert "experiment=kline_predictor" in verb("forecast", trained, candle_file)[0]


def test_the_command_evaluates_with_the_sampling_options_of_the_method(predictor_run, verb):
    flags = ("--temperature", 0.5, "--top-k", 9, "--top-p", 0.9, "--context", 12, "--unrotated", "--stride", 20)
    status, out, _ = verb("evaluate", predictor_run, *flags)
    model = lmtrain.load(predictor_run)
    expected = model.evaluate(stride=20, temperature=0.5, top_k=9, top_p=0.9, context=12, unrotated=True)
    assert (status, json.loads(out)) == (0, expected)
    assert expected["crps"] != model.evaluate(stride=20)["crps"]


def test_the_risk_columns_describe_the_paths(either_run):
    forecast = lmtrain.load(either_run).predict(later(), 3, quantiles="0.01,0.975", paths=1000)
    table, closes = forecast.table, forecast.paths.groupby("timestamps")["close"]
    last = later()["close"].iloc[-1]
    assert table[["origin", "step", "last_close"]].iloc[-1].tolist() == [later()["timestamps"].max(), 3, last]
    np.testing.assert_allclose(table["volatility"], closes.agg(lambda close: np.log(close).std()), rtol=0.02)
    np.testing.assert_allclose(table["p_up"], closes.agg(lambda close: (close > last).mean()), atol=0.01)
    np.testing.assert_allclose(table["close_es05"], closes.agg(lambda close: close.nsmallest(50).mean()), rtol=1e-3)
    np.testing.assert_allclose(table["close_q01"], closes.quantile(0.01), rtol=3e-3)
    np.testing.assert_allclose(table["close_q97.5"], closes.quantile(0.975), rtol=2e-3)


def test_a_stale_symbol_is_flagged_even_with_given_times(either_run, caplog):
    history = pd.concat([later(60), later(50, "OLD")])
    table = lmtrain.load(either_run).forecast(history, times=["2023-01-01"])
    assert table[["symbol", "stale"]].to_numpy().tolist() == [["NEW", False], ["OLD", True]]
    assert "The last candle of OLD (2022-01-03 01:00:00) is older" in caplog.text


def test_upstreams_keywords_work_and_a_mistyped_one_names_the_nearest(either_run):
    model = lmtrain.load(either_run)
    ours = model.forecast(later(), temperature=0.5, paths=9)
    assert model.forecast(later(), T=0.5, sample_count=9, top_k=0).equals(ours)
    assert not model.forecast(later(), paths=9).equals(ours)
    for method in (model.forecast, model.evaluate, model.backtest):
        with pytest.raises(UserError, match=r"no option horizn\. Did you mean horizon"):
            method(later(), horizn=3)


def test_a_halt_written_as_flat_rows_is_no_calm_market(forecaster_run):
    model, candles = lmtrain.load(forecaster_run), random_candles(400 + 7 * 24)  # to the same hour
    halted = candles.copy()
    halted.loc[400:, ["open", "high", "low", "close"]] = candles["close"][399]
    halted.loc[400:, ["volume", "amount"]] = 0.0
    before, after = (model.forecast(table, 1, quantiles=[0.01]).iloc[0] for table in (candles[:400], halted))
    assert after["last_close"] - after["close_q01"] > 0.7 * (before["last_close"] - before["close_q01"])
    assert after["timestamps"] > halted["timestamps"].max()
