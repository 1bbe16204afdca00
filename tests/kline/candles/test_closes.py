"""Tables with closes alone: one series under any name, or a column for each symbol."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dialects import read, rounded_candles

from lmtrain import UserError
from lmtrain.kline import read_candles
from lmtrain.kline.candles import PRICES

CLEAN = rounded_candles(symbol="acme").set_index("timestamps").rename_axis("Date")


def wide(*symbols):
    closes = {name: rounded_candles(seed=n, price=50 + 9 * n)["close"].to_numpy() for n, name in enumerate(symbols)}
    return pd.DataFrame(closes, CLEAN.index)


def check(found, table):
    expected = table.melt(ignore_index=False).dropna()
    assert found["symbol"].tolist() == expected["variable"].tolist()
    assert found["timestamps"].dt.tz_localize(None).tolist() == expected.index.tolist()
    assert found[PRICES].eq(expected["value"].to_numpy(), axis=0).all(axis=None)


@pytest.mark.parametrize(
    "symbols",
    [
        ["SPY", "TLT"],
        ["AAPL", "BRK-B", "^GSPC", "EURUSD=X", "IBM US Equity"],
        ["AAPL", "C", "V"],
        ["A", "C", "COIN", "DT", "H", "KO", "L", "LOW", "MO", "NEE", "O", "PG", "T"],
        ["7203", "6758", "600519.SH"],
    ],
)
def test_a_wide_table_has_the_closes_of_each_symbol(symbols):
    table = wide(*symbols)
    table.iloc[:55, 1] = np.nan  # it is listed later
    check(read_candles(table), table)
    check(read(table.reset_index().to_csv(sep=";", decimal=",")), table)


@pytest.mark.parametrize("fields", [["Close"], ["Close", "Volume"]])
def test_closes_under_two_header_rows(fields):
    table = wide("AAPL", "MSFT")
    check(read(pd.concat(dict.fromkeys(fields, table), axis=1, names=["Price", "Ticker"]).to_csv()), table)


def test_yields_that_keep_their_order_are_no_candles():
    rise = np.linspace(3, 4, len(CLEAN)).round(2)
    table = pd.DataFrame({f"DGS{years}": rise + years / 8 for years in (1, 2, 5, 10)}, CLEAN.index)
    header, rows = table.to_csv().split("\n", 1)
    check(read(f"{header}\n,pct,pct,pct,pct\n{rows}"), table)
    with pytest.raises(UserError, match="no evident order"):
        read(table.to_csv().lower())


def test_closes_beside_two_kinds_of_volume():
    found = read(CLEAN[["close", "amount", "volume"]].to_csv(header=["Close", "Volume USD", "Volume BTC"]))
    assert found[["volume", "amount"]].equals(CLEAN[["volume", "amount"]].reset_index(drop=True))


def test_a_rate_that_seldom_changes_is_no_code():
    table = pd.DataFrame({"acme": np.repeat([5.25, 5.5], 30)}, CLEAN.index)
    check(read(table.reset_index()[["acme", "Date"]].to_csv(index=False)), table)


def test_prices_in_capitals_of_another_language_are_no_tickers():
    text = CLEAN[PRICES].set_axis(["ABERTURA", "MAXIMA", "MINIMA", "FECHO"], axis=1).to_csv()
    assert read(text)[PRICES].equals(CLEAN[PRICES].reset_index(drop=True))


@pytest.mark.parametrize("names", [["gold", "silver"], ["a.Close", "b.Close"], ["a", "b", "c2", "d"]])
def test_columns_that_are_no_tickers_need_a_setting(names):
    table = wide(*names)
    with pytest.raises(UserError, match=r"data\.columns=.*symbol=header"):
        read(table.to_csv())
    check(read(table.to_csv(), columns="symbol=header"), table)
    check(read(table.to_csv(), columns=f"close={names[0]},close=3"), table[names[:2]])


@pytest.mark.parametrize("header", [["Schluss", "Stück"], ["PRECO", "QUANT"], False])
def test_a_close_beside_another_number_needs_a_setting(header):
    text = CLEAN[["close", "volume"]].to_csv(header=header)
    with pytest.raises(UserError, match=r"data\.columns=time,close,volume"):
        read(text)
    for columns in ["time,close,volume", "close=2,volume=3", *([f"close={header[0]},volume=3"] if header else [])]:
        assert read(text, columns=columns)[["close", "volume"]].equals(
            CLEAN[["close", "volume"]].reset_index(drop=True)
        )


@pytest.mark.parametrize("name", ["DGS10", "value", "y", None])
def test_a_date_and_one_series(name):
    table = wide("acme")
    table.iloc[[0, 7]] = np.nan
    check(read(table.to_csv(header=[name] if name else False, na_rep=".")), table)
    if name:
        check(read(table.assign(weekday=table.index.day_name()).to_csv(header=[name, "weekday"])), table)
        check(read_candles(table["acme"].rename(name), symbol="acme"), table)


@pytest.mark.parametrize("header", [["unique_id", "ds", "y"], ["Reihe", "Datum", "Wert"], False])
def test_a_long_table_of_series(header):
    table = wide("ALDA", "BRIX")
    rows = table.melt(ignore_index=False).reset_index()[["variable", "Date", "value"]]
    check(read(rows.to_csv(index=False, header=header)), table)


@pytest.mark.parametrize("name", ["Volume", "Dividends", "split_ratio", "daily return"])
def test_a_series_that_is_named_as_no_price_is_refused(name):
    with pytest.raises(UserError, match="which column is the close"):
        read(wide(name).to_csv())


def test_a_series_beside_candles_is_not_taken_for_a_symbol():
    CLEAN.to_csv("acme.csv")
    wide("earnings").to_csv("notes.txt")
    assert {*read_candles(".")["symbol"]} == {"acme"}
    Path("notes.txt").rename("earnings.csv")
    with pytest.raises(UserError, match=r"earnings\.csv has one column of numbers"):
        read_candles(".")


def test_a_regressor_named_price_does_not_displace_y():
    table = wide("ALDA", "BRIX")
    rows = table.rename_axis("ds").melt(ignore_index=False, var_name="unique_id", value_name="y")
    check(read(rows.assign(price=3.5).to_csv()), table)


@pytest.mark.parametrize("names", [["LOW", "HD", "OPEN"], ["C", "V", "O", "T"], ["BID", "ASK"]])
def test_names_that_may_be_tickers_or_prices_are_refused_with_the_remedy(names):
    table = wide(*names)
    with pytest.raises(UserError, match="symbol=header"):
        read(table.to_csv())
    check(read(table.to_csv(), columns="symbol=header"), table)


def test_volumes_beside_named_closes_are_no_symbols():
    table = wide("AAPL_close", "MSFT_close")
    check(read(table.assign(AAPL_volume=900, MSFT_volume=700).to_csv(), columns="symbol=header"), table)
