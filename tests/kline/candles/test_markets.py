"""Candles as markets and Python libraries give them."""

from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dialects import read, rounded_candles
from markets import panel, train_forecaster, train_predictor
from pandas.testing import assert_frame_equal
from samples import random_candles, save

import lmtrain
from lmtrain import UserError
from lmtrain.files.output import write_table
from lmtrain.kline import read_candles
from lmtrain.kline.candles import PRICES

ONE, OTHER = rounded_candles(30, "A"), rounded_candles(20, "B", 1)
BOTH = pd.concat([ONE, OTHER], ignore_index=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda: pl.from_pandas(BOTH),
        lambda: pa.Table.from_pandas(BOTH),
        lambda: [save(ONE, "a.csv"), save(OTHER, Path("b.csv"))],
        lambda: {"A": ONE.drop(columns="symbol").set_index("timestamps"), "B": pl.from_pandas(OTHER)},
        lambda: {"A": save(ONE.drop(columns="symbol"), "x.csv"), "B": OTHER.assign(symbol="old name")},
        lambda: BOTH.to_dict("records"),
        lambda: BOTH.to_dict("list"),
    ],
)
def test_tables_in_memory_read_as_a_dataframe_does(form):
    assert_frame_equal(read_candles(form()), BOTH)


def test_ccxts_rows_are_read_alone_or_by_symbol():
    rows = [[1704067200000, 10.0, 12.0, 9.0, 11.0, 100.0], [1704070800000, 11.0, 11.0, 11.0, 11.0, 7.0]]
    assert read_candles(rows).iloc[0, 1:7].tolist() == [pd.Timestamp("2024-01-01", tz="UTC"), 10, 12, 9, 11, 100]
    assert read_candles({"BTC/USDT": rows, "ETH/USDT": rows})["symbol"].unique().tolist() == ["BTC/USDT", "ETH/USDT"]


@pytest.mark.parametrize("source", [None, 3, [], {}, [1, 2], {"A": BOTH}, object()])
def test_anything_else_is_refused_in_words(source):
    with pytest.raises(UserError):
        read_candles(source)


def test_two_stages_name_an_ignored_column_once(capfd):
    train_predictor(save(random_candles(400).assign(rsi=50), "a.csv"), "run", "tokenizer_steps=2")
    assert "".join(capfd.readouterr()).count("not used: 'rsi'") == 1


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Europe/Berlin", "America/New_York"])
def test_a_daily_index_keeps_its_dates_in_any_zone(zone):
    days = pd.date_range("2024-03-20", periods=30, tz=zone)
    table = ONE.drop(columns="timestamps").set_index(days)
    table.to_csv("a.csv"), table.to_parquet("a.parquet")
    for source in (table, "a.csv", "a.parquet"):
        assert read_candles(source)["timestamps"].dt.date.tolist() == [*days.date]


@pytest.mark.parametrize("header", ["Date,Close", "DATE,Price", "timestamps,Adj Close"])
@pytest.mark.parametrize("date", ["2024-01-0{}", "{} Jan 2024"])
def test_closes_alone_are_flat_candles(header, date):
    assert read(f"{header}\n{date.format(2)},10.5\n{date.format(3)},11\n")[PRICES].to_numpy().tolist() == [
        [10.5] * 4,
        [11] * 4,
    ]


def test_no_table_of_a_verb_is_read_back_from_the_datas_folder():
    Path("data").mkdir()
    model = lmtrain.load(train_forecaster(save(panel(), "data/a.csv"), "run"))
    expected = read_candles("data")
    forecast = model.predict("data", 2, weights={expected["symbol"][0]: 1.0})
    model.evaluate(output="data/origins.csv")
    features, positions = model.features("data").head(), model.backtest(top=1).positions
    for number, table in enumerate((features, positions, forecast.table, forecast.paths, forecast.portfolio)):
        for suffix in ("csv", "tsv.gz", "parquet", "feather", "json", "jsonl", "xlsx"):
            write_table(table.head(), Path(f"data/{number}.{suffix}"))
    assert_frame_equal(read_candles("data"), expected)
    save(expected.merge(features).assign(symbol="JOINED"), "data/joined.csv")
    assert len(read_candles("data")) == len(expected) + 5
