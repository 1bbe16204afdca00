from itertools import permutations

import pandas as pd
import pytest
from dialects import read, rounded_candles
from pandas.testing import assert_frame_equal

from lmtrain import UserError
from lmtrain.kline import read_candles
from lmtrain.kline.candles import CHANNELS, PRICES

CLEAN = rounded_candles(symbol="acme")
VALUES = CLEAN.set_index("timestamps")[CHANNELS]


def bare(columns, **hints):
    extra = {"number": range(len(CLEAN)), "trades": CLEAN["volume"] % 17, "adjusted": CLEAN["close"] * 0.9, "zero": 0}
    return read(CLEAN.assign(**extra)[columns].to_csv(index=False, header=False), **hints)


@pytest.mark.parametrize("prices", list(permutations(PRICES))[::3])
def test_without_a_header_the_values_show_the_order(prices):
    assert_frame_equal(bare(["number", "timestamps", *prices, "trades", "amount", "volume"]), CLEAN)
    assert bare(["symbol", "timestamps", *prices, "volume", "zero"])["volume"].equals(CLEAN["volume"])


@pytest.mark.parametrize("rest", [["adjusted", "volume"], ["volume", "trades"], ["adjusted"]])
def test_without_a_header_a_doubtful_volume_is_refused(rest):
    with pytest.raises(UserError, match=r"data.columns="):
        bare(["timestamps", *PRICES, *rest])


def test_a_list_of_columns_settles_a_file_that_shows_no_order():
    with pytest.raises(UserError, match="no evident order"):
        read("2024-01-02,10,12,9,11,5,100\n")
    candle = read("2024-01-02,10,12,9,11,5,100\n", columns="date,close,high,low,open,-,volume").iloc[0]
    assert candle[CHANNELS[:5]].tolist() == [11, 12, 9, 10, 100]


@pytest.mark.parametrize(
    "names",
    [
        ["1. open", "2. high", "3. low", "4. close", "5. volume", "amount"],
        ["AAPL.Open", "AAPL.High", "AAPL.Low", "AAPL.Close", "AAPL.Volume", "money"],
        ["open", "high", "low", "Close (USD)", "Volume BTC", "Volume USD"],
        ["Open", "High", "Low", "Price", "Volume", "Volume (Currency)"],
        ["Eröffnung", "Hoch", "Tief", "Schluss", "Stück", "Umsatz"],
    ],
)
def test_columns_are_found_among_their_relatives(names):
    relatives = dict.fromkeys(["Prev Close", "Adj Close", "Volume MA", "close_5", "Open Interest", "52 Week High"], 7.5)
    table = VALUES.set_axis(names, axis=1).rename_axis(None).assign(**relatives if names[1] != "Hoch" else {})
    assert_frame_equal(read(table.to_csv()), CLEAN)


@pytest.mark.parametrize(
    "header", ["Open,High,Low,Price,Last", "Open,High,Low,Close,Close.1", "Open,High,Low,Bid Close,Ask Close"]
)
def test_two_columns_that_could_be_the_close_need_a_setting(header):
    text = f"Date,{header}\n2024-01-02,10,12,9,11,11.5\n"
    with pytest.raises(UserError, match="several columns that could be close"):
        read(text)
    for column in ("6", header.rpartition(",")[2].lower()):
        assert read(text, columns=f"close={column}")["close"][0] == 11.5


def test_an_adjusted_close_is_not_mixed_with_other_prices():
    with pytest.raises(UserError, match="no column close"):
        read("Date,Open,High,Low,Adj Close\n2024-01-02,10,12,9,5\n")


@pytest.mark.parametrize("form", ["frame", "a.csv", "a.xlsx", "a.parquet"])
@pytest.mark.parametrize("tickers_on_top", [False, True])
def test_a_header_row_of_tickers_gives_each_its_series(form, tickers_on_top):
    wide = pd.concat({"7203": VALUES, "NA": VALUES[5:] * 2}, axis=1, names=["Ticker", "Price"])
    wide = wide if tickers_on_top else wide.swaplevel(axis=1).sort_index(axis=1)
    writers = {"a.csv": wide.to_csv, "a.xlsx": wide.to_excel, "a.parquet": wide.to_parquet}
    writers.get(form, str)(form)
    expected = pd.concat([CLEAN.assign(symbol="7203"), (VALUES[5:] * 2).reset_index().assign(symbol="NA")])
    assert_frame_equal(read_candles(wide if form == "frame" else form), expected.reset_index(drop=True))


def test_rows_of_units_or_translations_under_the_header_are_passed_over():
    header, *rows = CLEAN.to_csv(index=False).splitlines()
    others = ["代码,时间,开盘,最高,最低,收盘,成交量,成交额", ",,USD,USD,USD,USD,shares,USD"]
    assert_frame_equal(read("\n".join([header, *others, *rows])), CLEAN)


def test_columns_may_be_aligned_with_spaces():
    table = CLEAN.assign(time=CLEAN["timestamps"].dt.time, timestamps=CLEAN["timestamps"].dt.date)
    assert_frame_equal(read(table.to_string(index=False)), CLEAN)


@pytest.mark.parametrize(
    "units", [",-,-,-,-,-,-", ",USD,USD,USD,USD,,", ",USD,USD,USD,USD", ",USD,USD,USD,USD,shares,USD"]
)
def test_a_row_of_units_names_no_symbol(units):
    header, rest = VALUES.to_csv().split("\n", 1)
    assert_frame_equal(read(f"{header}\n{units}\n{rest}"), CLEAN)


def test_a_separator_may_end_each_header_row():
    text = f"Price,{','.join(CHANNELS)}\nTicker{',XY' * 6}\n{VALUES.to_csv(header=False)}"
    assert_frame_equal(read(text.replace("\n", ",\n")), CLEAN.assign(symbol="XY"))


def test_the_titles_of_header_rows_may_stand_in_any_column():
    rows = VALUES.reset_index()[[*CHANNELS, "timestamps"]].to_csv(index=False, header=False)
    candles = read(f"{','.join(CHANNELS)},Price\n{'XY,' * 6}Ticker\n,,,,,,Date\n{rows}")
    assert_frame_equal(candles, CLEAN.assign(symbol="XY"))


@pytest.mark.parametrize("zero", ["\uff10", "\u0660"])
def test_digits_of_any_script_are_read(zero):
    digits = {ord("0") + digit: ord(zero) + digit for digit in range(10)}
    assert_frame_equal(read(VALUES.to_csv().translate(digits)), CLEAN)


def test_a_number_with_a_point_is_not_taken_for_a_date():
    epochs = CLEAN["timestamps"].astype("int64").astype(str) + ".0"
    table = CLEAN.assign(timestamps=epochs, trades=2631.0)[["timestamps", *CHANNELS, "trades"]]
    candles = read(table.to_csv(index=False, header=False))
    assert candles["timestamps"].dt.tz_localize(None).equals(CLEAN["timestamps"])
    serials = read("date,open,high,low,close,volume\n43102,10,12,9,11,18151900.0\n43103,11,12,9,11,16886600.0\n")
    assert serials["timestamps"].astype(str).tolist() == ["2018-01-02", "2018-01-03"]
