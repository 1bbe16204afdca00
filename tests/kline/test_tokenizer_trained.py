import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from samples import random_candles, random_tokenizer, save, train

import lmtrain
from lmtrain import UserError
from lmtrain.files.output import write_table
from lmtrain.kline.candles import CHANNELS, COLUMNS, PRICES
from lmtrain.kline.tokenizer_scoring import TokenizerScores


@pytest.fixture(scope="module")
def model(trained):
    return lmtrain.load(trained)


@pytest.mark.parametrize("rows", [1, 2, 11, 16, 17, 45, 5000])
def test_any_length_comes_back_in_its_own_prices_and_times(model, rows):
    errors = []
    for seed in range(9, 10 + 40 // rows):  # the model differs between CPUs, and a row or two are a noisy measure
        candles = random_candles(rows, seed=seed, price=25_000)
        rebuilt = model.decode(model.encode(candles))
        assert list(rebuilt) == COLUMNS
        assert_frame_equal(rebuilt[["symbol", "timestamps"]], candles[["symbol", "timestamps"]])
        errors.append((rebuilt["close"] / candles["close"] - 1).abs().mean())
    assert sum(errors) / len(errors) < 0.005  # half of one candle's move
    assert rebuilt["high"].equals(rebuilt[PRICES].max(axis=1))
    assert rebuilt["low"].equals(rebuilt[PRICES].min(axis=1))
    assert (rebuilt[["volume", "amount"]] >= 0).all(axis=None)


def test_rows_keep_their_order_and_symbols_do_not_mix(model):
    first, second = random_candles(40, "B"), random_candles(21, "A", seed=1, price=3)
    candles = pd.concat([first, second], ignore_index=True)
    shuffled = candles.sample(frac=1, random_state=0)
    tokens = model.encode(shuffled)
    apart = pd.concat([model.encode(first), model.encode(second)], ignore_index=True)
    assert_frame_equal(tokens, apart.loc[shuffled.index])
    assert_frame_equal(model.decode(tokens), model.decode(apart).loc[shuffled.index])


def test_a_dataframes_index_and_instants_survive(model, tmp_path):
    candles = random_candles(40).set_index("timestamps").tz_localize("Asia/Shanghai")
    candles.iloc[3, 1:] = np.nan
    rebuilt = model.decode(model.encode(candles))
    assert rebuilt.index.equals(candles.dropna().index)
    assert (rebuilt["timestamps"] == rebuilt.index).all()
    write_table(model.encode(candles), tmp_path / "tokens.csv")
    assert_frame_equal(model.decode(tmp_path / "tokens.csv"), rebuilt.reset_index(drop=True))


def test_tokens_are_those_of_the_scaled_training_window(model):
    candles = random_candles(32)
    raw = candles[CHANNELS].to_numpy()[16:]
    scaled = ((raw - raw[:12].mean(0)) / (raw[:12].std(0) + 1e-5)).clip(-5, 5)
    s1, s2 = model.network.encode(torch.tensor(scaled[None], dtype=torch.float32))
    assert model.encode(candles)[["s1", "s2"]][16:].to_numpy().T.tolist() == [s1[0].tolist(), s2[0].tolist()]


def test_flat_and_absent_channels_come_back_exactly(model):
    candles = random_candles(20).assign(**dict.fromkeys(PRICES, 0.1)).drop(columns=["volume", "amount"])
    assert (model.decode(model.encode(candles))[CHANNELS] == [0.1] * 4 + [0, 0]).all(axis=None)


def test_clipped_candles_are_counted(model, caplog):
    candles = random_candles(13)
    candles.loc[12, "volume"] = 1e9
    model.encode(candles)
    assert "1 of 13 candles" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tokens: tokens.drop(columns="close_std"), "no column close_std"),
        (lambda tokens: tokens.assign(s1=1024), "s1 '1024' is no token"),
        (lambda tokens: tokens.assign(s2=1.5), "s2 '1.5' is no token"),
        (lambda tokens: tokens.assign(close_mean=np.nan), "close_mean '' is blank"),
        (lambda tokens: tokens.drop(index=3), "follows a missing or repeated row"),
        (lambda tokens: pd.concat([tokens, tokens]), "follows a missing or repeated row"),
        (lambda tokens: tokens.assign(tokenizer="t0"), "is not this model"),
        (lambda tokens: tokens.assign(format_version=99), "Upgrade"),
        (lambda tokens: tokens[:0], "holds no tokens"),
    ],
)
def test_damaged_tokens_are_refused(model, damage, message):
    with pytest.raises(UserError, match=message):
        model.decode(damage(model.encode(random_candles(20))))


def test_scores_are_what_their_names_say():
    network, x = random_tokenizer(s1_bits=3, s2_bits=5), torch.randn(5, 9, 6)
    metric = TokenizerScores(network.config)
    with torch.no_grad():
        for batch in x.split([4, 1]):
            metric.update(network, batch)
        coarse, full, _ = network(x)
    shares = pd.Series(network.encode(x)[1].flatten()).value_counts(normalize=True)
    expected = {
        "mse": (full - x).square().mean(),
        "mae": (full - x).abs().mean(),
        "coarse_mse": (coarse - x).square().mean(),
        "coarse_mae": (coarse - x).abs().mean(),
        "baseline_mse": x.diff(dim=1, prepend=torch.zeros(5, 1, 6)).square().mean(),
        "coarse_use": len(network.encode(x)[0].unique()) / 8,
        "fine_use": len(shares) / 32,
        "fine_perplexity": np.exp(-(shares * np.log(shares)).sum()),
    }
    for name, value in expected.items():
        assert float(metric.compute()[name]) == pytest.approx(float(value), rel=1e-5), name


def test_evaluate_repeats_the_runs_test_scores(model, trained):
    scores = model.evaluate()
    assert scores["split"] == "test"
    for name in ("mse", "coarse_mae", "fine_use"):
        assert scores[name] == pytest.approx(trained.metrics[f"test/{name}"], rel=1e-4)


def test_evaluate_never_scores_nothing_and_calls_out_seen_candles(model, candle_file, caplog):
    with pytest.raises(UserError, match="too few candles"):
        model.evaluate(random_candles(15))
    model.evaluate(candle_file)
    assert "700 of these candles date from a period" in caplog.text


def test_evaluate_names_the_symbols_that_it_leaves_out(model, caplog):
    candles = pd.concat([random_candles(16, "LONG"), random_candles(3, "B"), random_candles(15, "A")])
    assert model.evaluate(candles)["windows"] == 1
    assert "left out: B, A" in caplog.text


def test_evaluate_notices_that_the_data_changed(tmp_path):
    model = lmtrain.load(train(save(random_candles(), tmp_path / "a.csv"), "run"))
    save(random_candles(seed=1), tmp_path / "a.csv")
    with pytest.raises(UserError, match="has changed"):
        model.evaluate()
