"""Splits, dividends and bad ticks are taken out where there is evidence of them, and nowhere else."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from samples import random_candles, save

from lmtrain import UserError
from lmtrain.kline import leakage, read_candles
from lmtrain.kline.candles import PRICES, Hints, read
from lmtrain.kline.splits import read_splits

TRUE = random_candles(200).assign(timestamps=pd.bdate_range("2024-01-01", periods=200).as_unit("us"), volume=6000.0)


def traded(ratio, row=150, with_volume=True):
    """The candles as they traded, with a split before the row."""
    table = TRUE.copy()
    table.loc[: row - 1, PRICES] *= ratio
    if with_volume:
        table.loc[: row - 1, "volume"] /= ratio
    return table


@pytest.mark.parametrize("ratio", [4 / 3, 2, 7, 0.1])
@pytest.mark.parametrize("evidence", ["Adj Close", "split_coefficient", "Stock Splits", "both", "file", "volume"])
def test_a_split_is_taken_out_and_the_last_price_stays(ratio, evidence):
    adjusted = {"Adj Close": TRUE["close"] / 16}  # later splits have shrunk it
    is_day = TRUE.index == 150
    columns = {
        "Adj Close": adjusted,
        "split_coefficient": {"split_coefficient": np.where(is_day, ratio, 1)},
        "Stock Splits": {"Stock Splits": np.where(is_day, f"{ratio}:1", "")},
        "both": adjusted | {"splitFactor": np.where(is_day, ratio, 1)},
    }
    Path("splits.csv").write_text(f"symbol,ex_date,ratio\nOTHER,2024-02-01,2\nACME,2024-07-28,{3 * ratio}-for-3\n")
    table = traded(ratio).assign(**columns.get(evidence, {}))
    assert_frame_equal(read_candles(table, splits="splits.csv" if evidence == "file" else None), TRUE)
    assert_frame_equal(read_candles(table, adjust=False), traded(ratio))


def test_adjusted_candles_are_the_same_on_a_processor_that_rounds_otherwise(monkeypatch):
    table = traded(7).assign(adj_close=TRUE["close"])
    here = read_candles(table)
    monkeypatch.setattr(np, "exp", lambda x, exp=np.exp: np.nextafter(exp(x), np.inf))
    assert_frame_equal(read_candles(table), here, check_exact=True)


def test_a_dividend_is_taken_out_and_leaves_the_volume():
    assert_frame_equal(read_candles(traded(1.01, with_volume=False).assign(adj_close=TRUE["close"])), TRUE)


@pytest.mark.parametrize(
    "columns",
    [
        {"Stock Splits": np.where(TRUE.index == 150, 4, 0)},
        {"Adj Close": (TRUE["close"] / 150).round(2)},
        {"Adj Close": TRUE["close"].mask(TRUE.index == 199, 9)},
        {"Adj Close": TRUE["close"].mask(TRUE.index > 190)},
    ],
    ids=["already adjusted", "rounded", "cut in mid-number", "blank"],
)
def test_a_column_that_the_prices_do_not_bear_out_changes_nothing(columns):
    assert_frame_equal(read_candles(TRUE.assign(**columns)), TRUE)


@pytest.mark.parametrize("row", [150, 199])
@pytest.mark.parametrize(("ratio", "panic"), [(2, 1), (2, 12), (1.5, 1), (1.7, 2), (10, 1)])
def test_a_fall_without_evidence_is_real(ratio, panic, row):
    table = traded(ratio, row, with_volume=False)
    table.loc[row:, "volume"] *= panic
    assert_frame_equal(read_candles(table), table)


def test_a_column_that_denies_a_split_is_believed():
    assert_frame_equal(read_candles(traded(2).assign(split_coefficient=1)), traded(2))


@pytest.mark.parametrize("text", ["ACME,2024-07-29,2", "symbol,date,ratio\nACME,2024-07-29,two", ""])
def test_a_file_of_splits_that_cannot_be_read_is_refused(text):
    Path("splits.csv").write_text(text)
    with pytest.raises(UserError, match=r"splits\.csv"):
        read_candles(TRUE, splits="splits.csv")


def test_a_file_taken_at_its_word_has_the_level_of_its_adjusted_close():
    candles = read(traded(2).assign(adj_close=TRUE["close"] / 16), Hints(repair=False)).candles
    assert_frame_equal(candles[PRICES], TRUE[PRICES] / 16)


def test_a_split_in_the_validation_file_leaves_no_jump_from_the_training_file():
    table = traded(2).assign(adj_close=TRUE["close"])
    splits = read_splits(str(save(table[:100], "train.csv")), str(save(table[100:], "val.csv")))
    assert_frame_equal(splits.with_history("val").candles[PRICES], TRUE[PRICES])


def test_a_renamed_series_is_still_known_after_a_later_split():
    seen = traded(2)[:100]
    record = {"marks": leakage.fingerprint_series([seen]), "trained_on": [leakage.period_of(seen)]}
    later = read(traded(2).assign(symbol="RENAMED"), Hints()).with_factors()
    assert leakage.was_trained_on(later, record).sum() == 100


@pytest.mark.parametrize(("row", "share"), [(199, 0.1), (199, 0.98), (199, 0), (80, 0.1)])
def test_a_close_outside_its_candle_is_dropped(row, share):
    table = TRUE.copy()
    table.loc[row, "close"] = share * table["low"][row]
    assert_frame_equal(read_candles(table), TRUE.drop(row).reset_index(drop=True))


def test_closes_that_are_not_those_of_their_candles_are_refused():
    with pytest.raises(UserError, match="far outside of low and high, as in 100%"):
        read_candles(TRUE.assign(close=TRUE["close"] / 2))


@pytest.mark.parametrize("columns", [["low", "close"], PRICES])
def test_a_tick_that_reverts_is_dropped_unless_it_was_heavily_traded(columns):
    table = TRUE.copy()
    table.loc[80, columns] *= 0.6
    assert_frame_equal(read_candles(table), TRUE.drop(80).reset_index(drop=True))
    table.loc[80, "volume"] *= 10
    assert_frame_equal(read_candles(table), table)


@pytest.mark.parametrize("row", [80, 199])
@pytest.mark.parametrize(("column", "factor"), [("high", 100), ("low", 0.01), ("low", 0), ("open", 0.1)])
def test_a_stray_price_gives_way_to_the_body(column, factor, row):
    table = TRUE.copy()
    table.loc[row, column] *= factor
    np.testing.assert_allclose(read_candles(table)[PRICES], TRUE[PRICES], rtol=0.02)


def test_real_splits_are_told_from_real_crashes(test_data):
    table = pd.read_csv(test_data / "data/us_stocks_daily.csv.gz")
    is_split = table["split_coefficient"] != 1
    columns = ["adjusted_close", "split_coefficient"]
    for dropped, least in (([], 35), (columns[:1], 35), (columns[1:], 35), (columns, 28)):
        factors = read_candles(table.drop(columns=dropped))["close"] / table["close"]
        is_found = np.log(factors).groupby(table["symbol"]).diff().abs() > 0.2
        assert (is_found & is_split).sum() >= least and not (is_found & ~is_split).any()


@pytest.mark.parametrize("evidence", ["column", "file"])
def test_a_split_during_a_halt_is_taken_out_where_trading_resumes(evidence):
    def halted(table):
        table.loc[145:149, PRICES] = table["close"][144]
        table.loc[145:149, ["volume", "amount"]] = 0.0
        return table

    Path("splits.csv").write_text(f"symbol,date,ratio\nACME,{TRUE['timestamps'][147]:%F},4\n")
    column = {"split_coefficient": np.where(TRUE.index == 147, 4, 1)} if evidence == "column" else {}
    found = read_candles(halted(traded(4)).assign(**column), splits="splits.csv" if evidence == "file" else None)
    assert_frame_equal(found, halted(TRUE.copy()))


def test_flat_weekends_do_not_hide_a_split():
    days = pd.date_range(TRUE["timestamps"].min(), TRUE["timestamps"].max())
    filled = traded(4).set_index("timestamps").reindex(days).fillna({"volume": 0.0, "amount": 0.0, "symbol": "ACME"})
    closes = filled["close"].ffill()
    found = read_candles(filled.fillna(dict.fromkeys(PRICES, closes)).reset_index(names="timestamps"))
    np.testing.assert_allclose(found["close"][found["volume"] > 0], TRUE["close"])


@pytest.mark.parametrize(
    ("table", "rows", "warnings"),
    [
        (traded(2), ["2024-07-29,2", "2024-07-29,2", "2019-01-02,3", "2030-01-02,3"], []),
        (traded(4), ["2024-07-27,2", "2024-07-28,2"], []),
        (traded(2).assign(adj_close=TRUE["close"]), ["2024-07-29,2"], []),
        (traded(2), ["2024-07-29,1:2"], ["Reversed the ratio of 1 listed split"]),
        (TRUE, ["2024-07-29,2"], ["Skipped 1 listed split that the prices do not show"]),
        (traded(2), ["2024-07-30,2"], ["Adjusted for 1 share split", "Skipped 1 listed split"]),
    ],
)
def test_a_listed_split_that_the_prices_contradict_is_named(table, rows, warnings):
    Path("splits.csv").write_text("\n".join(["date,ratio", *rows]))
    reading = read(table, Hints(splits="splits.csv"))
    assert_frame_equal(reading.candles, TRUE)
    lines = reading.findings.lines()
    assert len(lines) == len(warnings) and all(map(str.startswith, lines, warnings))
    assert all("row 15" in line for line in lines)


def test_what_a_listed_ratio_leaves_of_a_jump_is_named(caplog):
    Path("splits.csv").write_text("date,ratio\n2024-07-29,2")
    assert_frame_equal(read_candles(traded(10), splits="splits.csv")[PRICES], traded(5)[PRICES])
    assert "Counted 1 jump" in caplog.text
