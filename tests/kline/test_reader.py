import os
import shutil

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from samples import random_candles, save

from lmtrain import UserError
from lmtrain.kline import read_candles
from lmtrain.kline.tables import write_table

HEADER = "timestamps,open,high,low,close,volume\n"
FIRST = "2024-01-02,10,12,9,11,100\n"


def read(text, tmp_path):
    (tmp_path / "acme.csv").write_text(text)
    return read_candles(tmp_path / "acme.csv")


@pytest.mark.parametrize("seed", range(25))
def test_a_table_comes_back_however_it_is_saved(tmp_path, seed):
    rng = np.random.default_rng(seed)
    symbols = sorted(
        rng.choice(["NA", "000001", "null", "1e5", "贵州茅台", 'a,"b"'], rng.integers(1, 4), replace=False)
    )
    tables = [
        random_candles(rng.integers(1, 30), str(name), seed, price=10.0 ** rng.integers(-6, 9)) for name in symbols
    ]
    clean = pd.concat(tables, ignore_index=True)
    messy = clean.assign(note="x").sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    path = tmp_path / rng.choice(["a.csv", "b [1].csv.gz"])
    messy.rename(columns=rng.choice([str.upper, str.title, " {} ".format])).to_csv(
        path,
        index=False,
        encoding=str(rng.choice(["utf-8", "utf-8-sig"])),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=int(rng.choice([0, 1])),
    )
    assert_frame_equal(
        read_candles(path).sort_values("symbol", kind="stable", ignore_index=True), clean, check_exact=True
    )


def test_absent_columns_follow_kronos(tmp_path):
    candle = read(HEADER + FIRST, tmp_path).iloc[0]
    assert (candle["symbol"], candle["amount"]) == ("acme", 1050)
    candle = read("timestamps,open,high,low,close,amount\n" + FIRST, tmp_path).iloc[0]
    assert (candle["volume"], candle["amount"]) == (0, 0)


def test_a_volume_under_another_name_is_not_lost_in_silence(tmp_path, caplog):
    read(HEADER.replace("volume", "Vol") + FIRST, tmp_path)
    assert "gives no volume, so volume and amount are 0. Not used: vol" in caplog.text


def test_a_folder_and_a_glob_give_a_symbol_to_each_file(tmp_path):
    for name in ("A", "B"):
        save(random_candles(5).drop(columns="symbol"), tmp_path / f"{name}.csv")
    (tmp_path / "notes.txt").write_text("not candles")
    assert read_candles(tmp_path)["symbol"].tolist() == list("AAAAABBBBB")
    assert_frame_equal(read_candles(tmp_path / "*.csv"), read_candles(tmp_path))


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    for name in ("A", "B"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.csv").write_text(HEADER + FIRST)
    assert read_candles("*/data.csv")["symbol"].tolist() == ["A/data", "B/data"]


def test_impossible_prices_are_reported(tmp_path, caplog):
    assert len(read(HEADER + "2024-01-02,10,9,12,11,100\n2024-01-03,0,0,0,0,0\n", tmp_path)) == 2
    assert "high below low, the first at row 2" in caplog.text
    assert "a price of 0 or less, the first at row 3" in caplog.text


def test_a_dataframe_is_read_and_left_alone():
    candles = random_candles(5)
    indexed = candles.set_index("timestamps").tz_localize("UTC").tz_convert("Asia/Shanghai")
    before = indexed.copy()
    assert_frame_equal(read_candles(indexed), candles.assign(timestamps=candles["timestamps"].dt.tz_localize("UTC")))
    assert_frame_equal(indexed, before)


def test_times_with_an_offset_become_utc(tmp_path):
    candles = read(HEADER + "2024-01-02T09:30+08:00,1,1,1,1,1\n2024-01-02 09:30:00Z,1,1,1,1,1\n", tmp_path)
    assert candles["timestamps"].astype(str).tolist() == ["2024-01-02 01:30:00+00:00", "2024-01-02 09:30:00+00:00"]
    (tmp_path / "plain.csv").write_text(HEADER + FIRST)
    with pytest.raises(UserError, match="and some without"):
        read_candles(tmp_path)


def test_repeats_and_rows_without_prices_are_dropped_and_counted(tmp_path, caplog):
    assert len(read(HEADER + FIRST + "\n2024-01-03,null,null,null,null,null\n" + FIRST, tmp_path)) == 1
    assert "1 rows without prices, the first at row 4" in caplog.text
    assert "1 rows that repeat" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Cannot read"),
        (HEADER, "holds no candles"),
        (HEADER.replace("close", "last") + FIRST, "has no column close. Its columns are: timestamps, open"),
        ((HEADER + FIRST).replace(",", ";"), "no comma-separated header"),
        ("Prices of ACME\n" + HEADER + FIRST, "starts with 'Prices of ACME'.* Remove any title"),
        (HEADER.replace("volume", "Close") + FIRST, "several columns that could be close"),
        (HEADER + FIRST + "\n2024-01-03,10,12,9,oops,100\n", "row 4: close 'oops' is not a number"),
        (HEADER + FIRST + "2024-01-03,10,inf,9,11,100\n", "row 3: high 'inf' is not a number"),
        (HEADER + FIRST + '2024-01-03,10,12,9,"1,100",100\n', "row 3: close '1,100' is not a number"),
        (HEADER + FIRST + "2024-01-03,10,12,,11,100\n", "row 3: low '' is blank"),
        (HEADER + FIRST + "2024-01-03,10,12,9,11\n", "row 3: volume '' is blank"),
        (HEADER + FIRST + "2024-01-03,10,12,9,1,100,100\n", "line 3"),
        (HEADER + "2024-01-03,10,12,9,1,100,100\n", "a column for each cell"),
        (HEADER + "01/02/2024,10,12,9,11,100\n", "row 2: timestamps '01/02/2024' is not an ISO time"),
        (HEADER + "1704153600,10,12,9,11,100\n", "not an ISO time"),
        (HEADER + "2024,10,12,9,11,100\n", "not an ISO time"),
        (HEADER + FIRST + "2024-01-03 10:00+01:00,10,12,9,11,100\n", "row 2.* has no UTC offset"),
        (HEADER + FIRST + "2024-01-02,10,12,9,10,100\n", "row 2 and .*row 3 are different candles"),
        ("symbol," + HEADER + "," + FIRST, "row 2: symbol '' is blank"),
    ],
)
def test_bad_input_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(text, tmp_path)


def test_missing_and_undecodable_files_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"There is no file .*none.csv"):
        read_candles(tmp_path / "none.csv")
    with pytest.raises(UserError, match=r"holds no \.csv"):
        read_candles(tmp_path)
    (tmp_path / "wide.csv").write_text(HEADER + FIRST, encoding="utf-16")
    with pytest.raises(UserError, match="not UTF-8"):
        read_candles(tmp_path / "wide.csv")
    with pytest.raises(UserError, match="not UTF-8"):
        read_candles(shutil.copy(tmp_path / "wide.csv", tmp_path / "damaged.zip"))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="is a pipe"):
        read_candles(tmp_path / "pipe")


@pytest.mark.parametrize("symbol", ["=1+1", "+A", "-A", "@SUM(A1)", "'=x"])
def test_a_symbol_is_never_written_as_a_formula(tmp_path, symbol):
    write_table(random_candles(2, symbol), tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["symbol"][0] == f"'{symbol}"
    assert read_candles(tmp_path / "out.csv")["symbol"][0] == symbol
