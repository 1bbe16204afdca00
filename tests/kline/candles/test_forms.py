"""Files as vendors write them, each against the candles that it was made from."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dialects import read, rounded_candles
from pandas.testing import assert_frame_equal

from lmtrain import UserError
from lmtrain.kline import read_candles

VALUES = ["open", "high", "low", "close", "volume"]
SEEDS = pytest.mark.parametrize("seed", range(6))


def made(seed, period=None):
    """Return a generator of random numbers, the times, and the other columns."""
    rng = random.Random(seed)
    times = pd.Series(pd.date_range("2024-03-01", periods=60, freq=period or rng.choice(["5min", "h", "D"]), unit="us"))
    return rng, times, rounded_candles(60, seed=seed)[VALUES]


def check(found, times, values, symbol="acme"):
    assert found["timestamps"].dt.tz_localize(None).tolist() == times.tolist()
    assert_frame_equal(found[VALUES], values.reset_index(drop=True))
    assert {*found["symbol"]} == {symbol}


def table(values, header=True, **columns):
    return pd.DataFrame(columns).join(values).to_csv(index=False, header=header)


def epochs(times, unit="ms"):
    return times.dt.as_unit(unit).astype("int64")


@SEEDS
@pytest.mark.parametrize(
    ("opening", "later"),
    [("timeOpen", "timestamp"), ("time_period_start", "time_open"), ("t", "T"), ("start", "date"), ("date", "ts")],
)
def test_a_candle_is_stamped_with_its_opening(seed, opening, later):
    rng, times, values = made(seed)
    period = times[1] - times[0]
    delays = [period - pd.Timedelta("1ms"), pd.to_timedelta([rng.randrange(1, 50_000) for _ in times], "ms").to_numpy()]
    spell = rng.choice([epochs, lambda column: column.astype(str)])
    for delay in delays + [period] * (opening not in ("t", "date")):
        columns = rng.sample([(opening, spell(times)), (later, spell(times + delay))], 2)
        check(read(table(values, **dict(columns))), times, values)


def test_a_date_of_listing_is_no_opening_and_a_time_of_day_is_kept():
    _, times, values = made(0, "D")
    check(read(table(values, start_date="1999-01-04", date=times)), times, values)
    closes = times + pd.Timedelta("15h")
    check(read(table(values, date=times, datetime=closes)), closes, values)


@pytest.mark.parametrize("word", ["H1", "1m", "15min", "1d", "Daily", "USD", "true", "PERIOD_M5", "spot", "PERP"])
def test_a_setting_is_no_symbol(word):
    _, times, values = made(0)
    check(read(table(values, False, time=times, word=word)), times, values)
    check(read(table(values, False, time=times, word=word, symbol="XYZ")), times, values, "XYZ")
    check(read(table(values, time=times, ticker=word)), times, values, word)


@pytest.mark.parametrize("header", [False, ["Datum", "Börse", "Kürzel", "Auf", "Hoch", "Tief", "Schluss", "Stück"]])
@pytest.mark.parametrize(("exchange", "name"), [("NASDAQ", "a.csv"), ("Tradegate", "a.csv"), ("OSL", "XYZ_1h.csv")])
def test_an_exchange_before_the_ticker_is_no_symbol(header, exchange, name):
    _, times, values = made(0)
    check(read(table(values, header, time=times, exchange=exchange, ticker="XYZ"), name), times, values, "XYZ")


def test_a_flag_does_not_displace_the_symbol():
    _, times, values = made(0)
    flagged = values.assign(side=["BUY", "SELL"] * 30)
    check(read(table(flagged, False, symbol="btcusdt", time=times)), times, values, "btcusdt")


@pytest.mark.parametrize("name", ["TTL_TRD_QNTY", "TtlTradgVol", "Total Traded Qty", "No.of Shares"])
def test_a_volume_under_a_short_name(name):
    _, times, values = made(0)
    check(read(table(values.assign(DELIV_QTY=5), date=times).replace("volume", name)), times, values)


@pytest.mark.parametrize("period", ["D", "h"])
def test_spaces_separate_cells_and_may_stand_inside_times_and_names(period):
    _, times, values = made(0, period)
    dated = values.assign(**{"Adj Close": values["close"]}).set_index(times.rename("Date"))
    for text in (
        dated.to_csv().replace(",", " "),
        dated.to_csv(sep=" "),
        dated.reset_index().to_string(),
        dated.rename_axis(None).to_string(),
    ):
        check(read(text), times, values)
    closes = read(dated[["close"]].to_csv().replace(",", " "))
    assert closes["close"].equals(values["close"]) and closes["timestamps"].equals(times)


def test_numbered_columns_settle_a_header_that_is_too_short():
    _, times, values = made(0)
    text = "date,open,close\n" + table(values, False, time=times)
    check(read(text, columns="time,open,high,low,close,volume"), times, values)


def test_an_id_is_no_symbol_and_a_code_is():
    _, times, values = made(0)
    check(read(table(values, time=times, name=2781)), times, values)
    check(read(table(values, time=times, name=2781), columns="symbol=name"), times, values, "2781")
    check(read(table(values, time=times, code=7203)), times, values, "7203")


def test_a_dash_skips_any_column():
    _, times, values = made(0)
    for header in (True, False):
        text = table(values, header, time=times, symbol="XYZ")
        check(read(text, columns="time,-,open,high,low,close,volume"), times, values)


@SEEDS
def test_halts_are_dropped_with_a_notice(seed, caplog):
    rng, times, values = made(seed)
    halted = values.index.isin(rng.sample(range(60), 5))
    written = values.copy()
    written.loc[halted, [*VALUES[: 3 + seed % 2], "volume"]] = 0
    check(read(table(written, seed % 3 > 0, time=times)), times[~halted], values[~halted])
    assert "Dropped 5 rows with prices of 0" in caplog.text


def test_a_spread_may_be_zero():
    assert len(read("date,open,high,low,close\n2024-01-02,0,0,0,0\n2024-01-03,0,1,-1,1\n")) == 2


@SEEDS
def test_spellings_of_the_time(seed):
    rng, times, values = made(seed, "h")
    serials = (times - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")
    for columns in (
        {rng.choice(["id", "x", "Zeit"]): epochs(times, rng.choice(["s", "ms", "us"]))},
        {"date": times.dt.strftime(rng.choice(["%Y-%m-%d %I-%p", "%Y-%m-%d %I %p", "%d %b %Y %I%p"]))},
        {"date": (times - pd.Timedelta("5h")).astype(str) + rng.choice([" -0500 EST", "-05:00[America/New_York]"])},
        {"date": (times + pd.Timedelta("8h")).astype(str) + rng.choice([" +0800 CST", " +0800 +08"])},
        {"date": serials.round(rng.randrange(3, 11))},
        {"date": serials.astype(int), "time": (serials % 1).round(6)},
    ):
        check(read(table(values, **columns)), times, values)
    check(read(table(values, False, date=serials)), times, values)


def test_a_rising_id_is_no_epoch():
    _, _, values = made(0)
    with pytest.raises(UserError, match="no column time"):
        read(table(values, id=1_600_000_000 + np.arange(60) ** 2))


@pytest.mark.parametrize(
    ("form", "start"), [("%y%m%d", "2024-03-01"), ("%y%m%d", "1999-12-06"), ("%d%m%y", "2024-03-13")]
)
def test_dates_in_six_digits(form, start):
    times, values = pd.Series(pd.bdate_range(start, periods=12, unit="us")), made(0)[2][:12]
    check(read(table(values, date=times.dt.strftime(form))), times, values)


@SEEDS
def test_further_columns_without_a_header(seed):
    rng, times, values = made(seed)
    change = 100 * values["close"].pct_change().fillna(0)
    for extra in (change.map("{:.2f}%".format), change.round(2)):
        check(read(table(values.assign(extra=extra), False, time=times)), times, values)
    values = values.assign(volume=[round(rng.uniform(1, 90), 8) for _ in times])
    traded = values.assign(trades=[rng.randrange(1, 500) for _ in times])
    check(read(table(traded, False, time=epochs(times, "s"))), times, values)
    traded.insert(4, "vwap", (values["high"] + values["low"]) / 2)
    check(read(table(traded, False, time=epochs(times, "s"))), times, values)


@pytest.mark.parametrize(
    "last", ["Total,,1,2,1,2,900", ",,1,2,1,2,900", "acme,Total (60 days),1,2,1,2,900", "Total,60,900"]
)
def test_a_closing_row_of_totals_is_left_out(last, caplog):
    _, times, values = made(0)
    check(read(table(values, symbol="acme", date=times) + last), times, values)
    assert "Left out 1 row" in caplog.text


@pytest.mark.parametrize(("above", "below"), [("\t", ","), (",", ";"), ("  ", ","), (";", "\t")])
def test_a_header_with_another_separator(above, below):
    _, times, values = made(0)
    header, rows = table(values.assign(held=values["volume"] + 7), date=times).split("\n", 1)
    check(read(f"{header.replace(',', above)}\n{rows.replace(',', below)}"), times, values)


@pytest.mark.parametrize("column", ["exchange", "Series", "kind"])
def test_a_symbol_in_two_columns_has_one_name_in_all_files(column):
    first, second = (
        table(made(seed, "D")[2], code="007", **{column: "AB"[seed]}, date=made(0, "D")[1]) for seed in (0, 1)
    )
    Path("both.csv").write_text(first + second.split("\n", 1)[1])
    names = ["A.007", "B.007"] if column == "exchange" else ["007.A", "007.B"]
    Path("later.csv").write_text(first.replace("2024-", "2028-"))
    assert read_candles(".")["symbol"].value_counts().to_dict() == dict(zip(names, (120, 60), strict=True))
    assert {*read_candles("later.csv")["symbol"]} == {"007"}
    assert {*read_candles("later.csv", columns=f"symbol={column},symbol=code")["symbol"]} == {"A.007"}


def test_json_of_lists_in_any_order_and_by_symbol():
    _, times, values = made(0)
    rows = pd.DataFrame({"t": epochs(times)}).join(values[["low", "high", "open", "close", "volume"]].astype(str))
    Path("acme.json").write_text(json.dumps({"error": [], "result": rows.to_numpy().tolist()}))
    Path("about.json").write_text(json.dumps({"source": "a broker", "date": "2024-03-01"}))
    check(read_candles("."), times, values)
    Path("two.json").write_text(json.dumps({"data": dict.fromkeys("AB", rows.to_dict("records"))}))
    assert read_candles("two.json")["symbol"].value_counts().to_dict() == {"A": 60, "B": 60}


@pytest.mark.parametrize("spell", [epochs, lambda column: column.astype(str)])
@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("interval_begin", "timestamp"),
        ("open_datetime", "timestamp"),
        ("window_start", "close_time"),
        ("window_start", "window_end"),
        ("Opened", "Close Time"),
        ("bucket", "bucket_end"),
        ("开始时间", "时间"),
    ],
)
def test_either_name_shows_which_time_is_the_opening(opening, closing, spell):
    _, times, values = made(0, "h")
    for delay in ("1h", "3599s"):
        check(
            read(table(values, **{closing: spell(times + pd.Timedelta(delay)), opening: spell(times)})), times, values
        )


@pytest.mark.parametrize("spell", [epochs, lambda column: column.astype(str)])
def test_without_a_header_the_values_must_show_the_opening(spell):
    _, times, values = made(0, "h")
    ends = times + pd.Timedelta("1h")
    check(read(table(values, False, a=spell(ends - pd.Timedelta("1s")), b=spell(times))), times, values)
    check(read(table(values, False, a=spell(times), b=spell(ends))), times, values)
    check(read(table(values, False, a=spell(ends), b=spell(times))), times, values)
    check(read(table(values, False, a=(ends - pd.Timedelta("1s")).astype(str), b=spell(times))), times, values)
    local = times + pd.Timedelta("8h")
    check(read(table(values, False, a=local.astype(str), b=spell(times))), local, values)


def test_other_earlier_times_are_no_opening():
    _, times, values = made(0, "D")
    for name, days in (("lookback_start", 20), ("prev_open_time", 1), ("Vortag", 1)):
        check(read(table(values, Datum=times, **{name: times - pd.Timedelta(days=days)})), times, values)
    for name in ("prev_date", "high_date", "ex_dividend_date", "ingest_started_at", "last_trade_time"):
        check(read(table(values, period_end=times, **{name: times - pd.Timedelta("100s")})), times, values)
    check(read(table(values, date=times, open_interest=range(10**9, 10**9 + 300, 5))), times, values)
