import json

import numpy as np
import pandas as pd
import pytest
from markets import cycle, random_model, train_predictor
from matplotlib.image import imread
from samples import random_candles, random_tokenizer, save

import lmtrain
from lmtrain import UserError
from lmtrain.kline.candles import COLUMNS, PRICES

LEARN = ("model.width=32", "data.batch_size=16", "trainer.max_steps=200", "eval_every=100", "checkpoint_every=100")
QUANTILES = ["close_q05", "close_q25", "close_q75", "close_q95"]
CALIBRATED = {"lookback": 12, "horizon": 3, "calibration": {"drift": 0.5, "blend": 0.5, "widths": [3.0, 40.0]}}


@pytest.fixture(scope="module")
def on_walk(candle_file, trained, tmp_path_factory):
    return train_predictor(
        candle_file, tmp_path_factory.mktemp("walk"), *LEARN, f"tokenizer={trained}", "data.val_limit=128"
    )


def later(rows=300, symbol="NEW", seed=5):
    return random_candles(rows, symbol, seed, start="2022-01-01")


def test_a_planted_cycle_is_found(trained):
    settings = f"tokenizer={trained}", "data.val_limit=128", "trainer.max_steps=400"
    run = train_predictor(save(cycle(2500), "cycle.csv"), "run", *LEARN, *settings)
    metrics = lmtrain.load(run).evaluate(output="origins.csv", paths=40)
    assert (metrics["verdict"], run.results["forecasts"]["verdict"]) == ("better", "better")
    assert metrics["mae_ratio"] < 0.5
    assert metrics["direction"] > 0.85
    assert pd.read_csv("origins.csv").eval("close_q95 - close_q05").mean() < 5


@pytest.mark.parametrize("seed", range(1, 4))
def test_a_random_walk_is_not_beaten_and_the_bands_hold(on_walk, seed):
    metrics = lmtrain.load(on_walk).evaluate(later(1000, seed=seed), stride=4, paths=40)
    assert metrics["verdict"] != "better"
    assert 0.8 < metrics["coverage"] < 0.97
    assert metrics["crps_ratio"] < 1.1


def test_candles_after_an_origin_change_nothing_in_its_forecast(on_walk):
    model, candles = lmtrain.load(on_walk), later(60)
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
    assert list(table) == [*COLUMNS, *QUANTILES]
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


def test_a_forecast_follows_from_its_seed_and_its_own_symbol(on_walk):
    model, one = lmtrain.load(on_walk), later(30)
    alone = model.forecast(one)
    pd.testing.assert_frame_equal(model.forecast(pd.concat([one, later(50, "B")]))[:3], alone, rtol=1e-5)
    assert not model.forecast(one, seed=1).equals(alone)


def test_the_checkpoint_and_the_export_hold_the_same_calibrated_model(on_walk, caplog):
    forecasts = [lmtrain.load(on_walk.path / form).forecast(later()) for form in ("", "best_model")]
    assert forecasts[0].equals(forecasts[1])
    assert not caplog.text
    lmtrain.load(on_walk.path / "checkpoints/last.ckpt").forecast(later())
    assert "not calibrated" in caplog.text


def test_evaluate_gives_the_runs_own_verdict(on_walk):
    reported = on_walk.results["forecasts"]
    assert lmtrain.load(on_walk).evaluate(stride=reported["stride"]) == reported


def test_no_origin_is_one_that_training_saw_under_any_name(on_walk, caplog):
    model, copy = lmtrain.load(on_walk), random_candles(1000, "RENAMED")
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


def test_a_flat_market_gives_a_flat_forecast_and_valid_json(on_walk):
    model, flat = lmtrain.load(on_walk), later(40).assign(**dict.fromkeys(PRICES, 7.0))
    assert (model.forecast(flat)[[*PRICES, *QUANTILES]] == 7).all(axis=None)
    metrics = json.loads(json.dumps(model.evaluate(flat), allow_nan=False))
    assert "never moves" in model.describe(metrics)


def test_another_period_and_a_short_symbol_get_warnings(on_walk, caplog):
    daily = later(40).assign(timestamps=pd.date_range("2022-01-01", periods=40))
    assert {*lmtrain.load(on_walk).forecast(pd.concat([daily, later(5, "TINY")]))["symbol"]} == {"NEW"}
    assert "1 day apart, and the model's were 1 hour apart" in caplog.text
    assert "left out: TINY" in caplog.text


def test_the_command_writes_the_table_the_paths_and_the_picture(on_walk, verb):
    save(later(symbol="=$A$1"), "new.csv")
    files = ("-o", "out.csv", "--paths-output", "paths.csv", "--plot", "out.png")
    assert verb("forecast", on_walk, "new.csv", "--times", "2023-01-01,2023-02-01", "--paths", 5, *files)[0] == 0
    assert pd.read_csv("out.csv")[["symbol", "timestamps"]].to_numpy().tolist()[-1] == ["'=$A$1", "2023-02-01"]
    assert list(pd.read_csv("paths.csv")["path"]) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert imread("out.png").std() > 0
    status, out, err = verb("evaluate", on_walk, "new.csv", "--horizon", 2, "--stride", 10, "-o", "origins.csv")
    assert (status, json.loads(out)["origins"], len(pd.read_csv("origins.csv"))) == (0, 29, 58)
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
    ],
)
def test_bad_input_gets_a_remedy(on_walk, verb, arguments, message):
    save(later(), "new.csv"), save(later(11), "short.csv"), random_tokenizer(s1_bits=4).save_pretrained("narrow")
    assert message in verb("forecast", on_walk, *arguments)[0]


def test_a_tokenizer_cannot_forecast(trained, candle_file, verb):
    assert "experiment=kline_predictor" in verb("forecast", trained, candle_file)[0]


def test_the_command_evaluates_with_the_sampling_options_of_the_method(on_walk, verb):
    flags = ("--temperature", 0.5, "--top-k", 9, "--top-p", 0.9, "--context", 12, "--unrotated", "--stride", 20)
    status, out, _ = verb("evaluate", on_walk, *flags)
    model = lmtrain.load(on_walk)
    expected = model.evaluate(stride=20, temperature=0.5, top_k=9, top_p=0.9, context=12, unrotated=True)
    assert (status, json.loads(out)) == (0, expected)
    assert expected["crps"] != model.evaluate(stride=20)["crps"]
