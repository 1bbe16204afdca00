import numpy as np
import pandas as pd
import pytest
import torch
from samples import random_candles, save, train

from lmtrain import UserError
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.data import KlineData
from lmtrain.kline.windows import Windows, WindowSpec


def data(path, **settings):
    return KlineData(str(path), **{"lookback": 12, "horizon": 3} | settings)


def sizes(module):
    return {name: len(windows.values_NC) for name, windows in module.splits.items()}


@pytest.mark.parametrize("seed", range(10))
def test_no_window_crosses_a_symbol_or_a_cut(tmp_path, seed):
    rng = np.random.default_rng(seed)
    tables = []
    for symbol in range(4):  # open marks the symbol, and close the hour
        first, rows = (0, 400) if symbol == 0 else rng.integers(1, 300, 2)
        table = random_candles(first + rows, f"S{symbol}").assign(open=symbol, close=np.arange(first + rows))
        tables.append(table[first:])
    module = data(
        save(pd.concat(tables).sample(frac=1, random_state=seed), tmp_path / "a.csv"), test_start="2020-01-16"
    )
    val_start = (pd.Timestamp(module.record()["val_start"]) - pd.Timestamp("2020-01-01")) // pd.Timedelta("1h")
    for name, (start, end) in {"train": (0, val_start), "val": (val_start, 360), "test": (360, 999)}.items():
        raw = module.splits[name].raw(np.arange(len(module.splits[name])))
        assert (raw[..., 0] == raw[:, :1, 0]).all()
        assert (np.diff(raw[..., 3]) == 1).all()
        assert start <= raw[..., 3].min() <= raw[..., 3].max() < end
        assert len(raw) == sum(max(0, table["close"].between(start, end - 1).sum() - 15) for table in tables)


def test_splits_follow_ratios_dates_and_files(candle_file, tmp_path):
    assert sizes(data(candle_file)) == {"train": 700, "val": 150, "test": 150}
    assert sizes(data(candle_file, val_ratio=0.1, test_ratio=0)) == {"train": 900, "val": 100}
    dated = data(candle_file, val_start="2020-01-11", test_start="2020-01-21")
    assert sizes(dated) == {"train": 240, "val": 240, "test": 520}
    assert dated.record()["val_start"] == "2020-01-11 00:00:00"
    later = str(save(random_candles(50, start="2021-01-01"), tmp_path / "later.csv"))
    assert sizes(data(candle_file, val_path=later, test_path=later)) == {"train": 1000, "val": 50, "test": 50}
    assert sizes(data(candle_file, test_path=later)) == {"train": 850, "val": 150, "test": 50}


def test_a_validation_file_from_the_training_period_is_called_out(candle_file, caplog):
    data(candle_file, val_path=str(candle_file))
    assert "850 of the val candles date from a period that the model trains on" in caplog.text


def test_scaling_uses_the_lookback_alone():
    spec, raw = WindowSpec(lookback=2, horizon=1, clip=5), np.array([1.0, 3, 5, 100]).reshape(1, 4, 1)
    assert spec.scale(raw).flatten().tolist() == pytest.approx([-1, 1, 3, 5], rel=1e-4)


def test_a_huge_turnover_keeps_its_small_spread():
    raw = 1e12 + np.array([1.0, 3, 2]).reshape(1, 3, 1)
    assert WindowSpec(2, 0).scale(raw).flatten().tolist() == pytest.approx([-1, 1, 0], abs=1e-4)


def test_a_flat_channel_scales_to_zero_at_any_size():
    assert not WindowSpec().scale(np.full((1, 101, 6), 1e12 / 7)).any()


def test_thinning_keeps_every_candle():
    windows = Windows.over(pd.concat([random_candles(203, "A"), random_candles(77, "B")]), WindowSpec(12, 3))
    for limit in (1, 50):
        thin = windows.thinned(limit)
        assert len(thin) < 60
        assert set((thin.starts[:, None] + np.arange(16)).flat) == set(range(280))
    assert len(windows.thinned(250)) == 250


def test_short_symbols_and_clipping_are_reported(tmp_path):
    candles = pd.concat([random_candles(300, price=1e-6), random_candles(9, "NEW")])
    candles["volume"] = np.where(np.arange(309) % 50 == 0, 1e9, candles["volume"])
    module = data(save(candles, tmp_path / "a.csv"))
    share = (module.splits["train"][np.arange(len(module.splits["train"]))].abs() == 5).float().mean()
    report = "\n".join(module.describe())
    assert share > 0
    assert f"{share:.2%} of scaled training values are clipped" in report
    assert "left out: NEW (9)" in report


def test_the_default_data_is_five_stocks():
    module = KlineData()
    assert sum(sizes(module).values()) == 12_154
    assert module.record()["trained_on"] == [["2000-03-01 00:00:00", "2009-09-24 00:00:00"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lookback": 900}, "training split has too few candles: 700 of one symbol, and a window needs 904"),
        ({"val_ratio": 0}, "validation split is empty"),
        ({"val_ratio": 0.01}, "validation split has too few candles: 10"),
        ({"test_ratio": 0.01}, "test split has too few.*\n.*data.test_ratio=0"),
        ({"val_ratio": 0.6, "test_ratio": 0.5}, "nothing to train on"),
        ({"val_start": "2031-01-01"}, "validation split is empty"),
        ({"val_start": "1999-01-01"}, "training split has too few candles: 0"),
        ({"test_start": "1999-01-01"}, "training split has too few candles: 0"),
        ({"val_start": "last June"}, "not an ISO time"),
        ({"val_start": "2020-02-01", "val_path": "x.csv"}, "Give one of them"),
    ],
)
def test_impossible_splits_are_refused(candle_file, settings, message):
    with pytest.raises(UserError, match=message):
        data(candle_file, **settings)


def test_flat_prices_a_batch_larger_than_the_data_and_one_step_all_work(tmp_path):
    flat = random_candles(120).assign(**dict.fromkeys(CHANNELS, 0.1))
    run = train(save(flat, tmp_path / "flat.csv"), "run", "data.batch_size=500", "trainer.max_steps=1")
    assert (run.results["status"], run.results["step"]) == ("finished", 1)
    assert torch.tensor(list(run.metrics.values())).isfinite().all()
