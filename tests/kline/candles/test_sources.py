import gzip
import os
import random
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from dialects import FIRST, HEADER, rounded_candles
from pandas.testing import assert_frame_equal

from lmtrain import UserError
from lmtrain.files import archives
from lmtrain.kline import read_candles

CLEAN = rounded_candles(96, "000001")


def write(files, **options):
    for name, table in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        table.drop(columns="symbol").to_csv(Path("data", name), index=False, **options)


def counts(source="data/**/*.csv", **hints):
    return read_candles(source, **hints)["symbol"].value_counts().to_dict()


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx"])
def test_typed_files_are_read_plain_or_packed(name):
    table = CLEAN.assign(open=119.012)
    (table.to_parquet if "parquet" in name else table.to_excel)(name, index=False)
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(name)
        archive.writestr(f"__MACOSX/._{name}", "\0")
        archive.writestr("README.txt", "Prices of 2020")
    for path in (name, f"{name}.gz", "a.zip"):
        assert_frame_equal(read_candles(path), table, check_exact=True)


def test_a_workbooks_sheets_are_its_symbols(caplog):
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="About")
        for name in ("A", "B"):
            CLEAN.drop(columns="symbol").to_excel(book, sheet_name=name, startrow=3, startcol=2)
    assert counts("book.xlsx") == {"A": 96, "B": 96}
    assert "without candles: book.xlsx, sheet About" in caplog.text


@pytest.mark.parametrize(
    ("names", "symbol"),
    [
        (["BTC-1h-2020-01-30", "BTC-1h-2020-02-01"], "BTC-1h"),
        (["20200130", "20200201"], "data"),
        (["2020/Jan/600519", "2020/Feb/600519"], "600519"),
        (["AAPL", "AAPL (1)"], "AAPL"),
        (["gold_part1", "gold_part2"], "gold"),
    ],
)
def test_files_that_continue_one_symbol_are_joined(names, symbol):
    write({f"{names[0]}.csv": CLEAN[:50], f"{names[1]}.csv": CLEAN[48:]})
    assert counts() == {symbol: 96}


@pytest.mark.parametrize("names", [["000001", "600519"], ["2001", "2002"], ["A/data", "B/data"], ["s_1", "s_2"]])
def test_files_of_different_symbols_stay_apart(names):
    write({f"{name}.csv": rounded_candles(seed=seed) for seed, name in enumerate(names)})
    assert counts() == dict.fromkeys(names, 60)


def test_a_setting_joins_files_of_any_names():
    write({"old.csv": CLEAN[:48], "new.csv": CLEAN[48:]})
    assert counts("data") == {"old": 48, "new": 48}
    assert counts("data", symbol="X") == {"X": 96}


def test_one_days_file_takes_its_date_order_from_the_others():
    write({"x_1.csv": CLEAN[:48], "x_2.csv": CLEAN[48:]}, date_format="%d/%m/%Y %H:%M")
    assert_frame_equal(read_candles("data"), CLEAN.assign(symbol="x"))


def test_files_with_and_without_offsets_are_refused():
    write({"a.csv": CLEAN, "b.csv": CLEAN.assign(timestamps=CLEAN["timestamps"].dt.tz_localize("UTC"))})
    with pytest.raises(UserError, match="and some without"):
        counts()


def test_a_character_may_straddle_the_end_of_the_sample_for_the_encoding():
    for shift in range(3):
        Path("a.csv").write_text(" " * shift + f"name,{HEADER}" + f"{'漢' * 300},{FIRST}" * 1200)
        assert counts("a.csv") == {"漢" * 300: 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (random.Random(0).randbytes(3000), "binary file"),
        (bytes(3000), "binary file"),
        (b"x" * 1_000_001, "over 1,000,000 characters"),
        (b"1," * 20_000, "20,001 columns"),
        (b"PK\3\4 cut short", "Cannot read"),
        (b"PAR1 cut short", "Cannot read"),
        (b"\xd0\xcf\x11\xe0 cut short", "Cannot read"),
        (gzip.compress((HEADER + FIRST).encode(), mtime=0)[:-9], "Cannot read"),
        (gzip.compress(gzip.compress(b"", mtime=0), mtime=0), "archive inside an archive"),
        (gzip.compress(FIRST.encode() * 10**5, mtime=0), "unpacks to over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_and_oversized_files_are_refused(monkeypatch, content, message):
    monkeypatch.setattr(archives, "MOST_UNPACKED_BYTES", 10**6)
    Path("a.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_candles("a.csv")


def test_missing_files_and_pipes_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"There is no file .*none.csv"):
        read_candles("none.csv")
    with pytest.raises(UserError, match=r"holds no \.csv"):
        read_candles(tmp_path)
    os.mkfifo("pipe")
    with pytest.raises(UserError, match="is a pipe"):
        read_candles("pipe")
