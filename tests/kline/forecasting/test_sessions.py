"""Future times beyond the weekly pattern: holidays, changes of clocks, months, and rows that are no candles."""

import logging
from functools import cache

import exchange_calendars
import numpy as np
import pandas as pd
import pytest
from markets import later, train_forecaster
from samples import save

import lmtrain
from lmtrain.kline.candles import PRICES
from lmtrain.kline.fillers import drop_fillers
from lmtrain.kline.forecasting.given_times import next_sessions
from lmtrain.kline.forecasting.times import next_times

NEW_YORK = "America/New_York"


@cache
def schedule(code):
    return exchange_calendars.get_calendar(code, start="2019-01-01", end="2024-12-31").schedule


def days(code):
    return pd.DatetimeIndex(schedule(code).index, freq=None)


def hours(code):
    spans = schedule(code)["2023":].itertuples()
    return pd.DatetimeIndex(
        [time for one in spans for time in pd.date_range(one.open, one.close, freq="h", inclusive="left")]
    )


def currency_hours():
    times = pd.date_range("2023-01-02", "2024-12-01", freq="h", tz=NEW_YORK)
    return times[(times.tz_localize(None) + pd.Timedelta("7h")).day_of_week < 5].tz_convert("UTC")


def of_each(span, end, code="XNYS"):
    return pd.DatetimeIndex(days(code).to_series().groupby(days(code).to_period(span)).agg(end))


def currency_days():
    dates = pd.bdate_range("2017-01-01", "2024-12-31")
    return dates[~dates.strftime("%m%d").isin(["1225", "0101"])]


MARKETS = {
    **{code: lambda code=code: days(code) for code in ("XNYS", "XLON", "XSHG", "XTKS")},
    "New York's midnight in UTC": lambda: days("XNYS").tz_localize(NEW_YORK).tz_convert("UTC"),
    "New York's open in UTC": lambda: pd.DatetimeIndex(schedule("XNYS")["open"]),
    "Sydney's open in UTC": lambda: pd.DatetimeIndex(schedule("XASX")["open"]),
    "Tokyo's midnight in UTC": lambda: days("XTKS").tz_localize("Asia/Tokyo").tz_convert("UTC"),
    "every day in Berlin": lambda: pd.date_range("2022-01-01", periods=900, tz="Europe/Berlin"),
    "weeks in New York": lambda: pd.date_range("2020-01-06", periods=200, freq="W-MON", tz=NEW_YORK),
    "weeks in UTC": lambda: pd.date_range("2020-01-06", periods=200, freq="W-MON", tz=NEW_YORK).tz_convert("UTC"),
    "New York's hours in UTC": lambda: hours("XNYS"),
    "New York's hours in UTC, with no zone": lambda: hours("XNYS").tz_localize(None),
    "New York's hours on its own clock": lambda: hours("XNYS").tz_convert(NEW_YORK).tz_localize(None),
    "London's hours in UTC": lambda: hours("XLON"),
    "currency hours in UTC": currency_hours,
    "currency days": currency_days,
    "a month's last trading day": lambda: of_each("M", "max"),
    "a month's first trading day": lambda: of_each("M", "min"),
    "a week's last trading day": lambda: of_each("W", "max"),
    "a week's first trading day": lambda: of_each("W", "min"),
}


@pytest.mark.parametrize("market", MARKETS)
def test_future_times_are_those_that_followed(market):
    times = MARKETS[market]()
    count = len(times) // 10
    for known in range(len(times) // 2, len(times) - count, count // 2):
        assert list(next_times(times[:known], count)) == list(times[known : known + count])


@pytest.mark.parametrize("market", ["New York's midnight in UTC", "New York's hours in UTC", "currency hours in UTC"])
def test_the_first_change_of_clocks_that_a_history_meets(market):
    times = MARKETS[market]()
    history = times[(times > "2024-01-17") & (times < "2024-03-08")]
    assert list(next_times(history, 40)) == list(times[times > history[-1]][:40])


def test_a_halt_neither_hides_the_exchange_nor_recurs():
    times = days("XNYS")
    history = times[:1000].delete([*range(900, 940), 970])
    assert list(next_times(history, 300)) == list(times[1000:1300])


def test_a_forecast_skips_christmas_and_says_why(either_run, caplog):
    caplog.set_level(logging.INFO)
    history = later(200).assign(timestamps=days("XNYS")[days("XNYS") <= "2024-12-23"][-200:])
    times = lmtrain.load(either_run).forecast(history, 3, paths=5)["timestamps"]
    assert times.dt.strftime("%m-%d").tolist() == ["12-24", "12-26", "12-27"]
    assert "match the calendar XNYS" in caplog.text


@pytest.mark.parametrize(
    ("code", "zone", "written_in", "last"),
    [
        ("XTKS", "Asia/Tokyo", "UTC", "2024-04-24"),
        ("XLON", "Europe/London", "UTC", "2024-03-20"),
        ("XSGO", "America/Santiago", "America/Santiago", "2024-09-04"),
        ("XNYS", "Africa/Cairo", "Africa/Cairo", "2024-04-22"),
        ("XNYS", "Africa/Cairo", "Africa/Cairo", "2024-04-26"),
    ],
)
def test_a_named_calendar_keeps_local_midnights_on_their_sessions(code, zone, written_in, last):
    times = days(code).tz_localize(zone, nonexistent="shift_forward").tz_convert(written_in)
    known = days(code).searchsorted(last, "right")
    assert list(next_sessions(code, times[:known], 20)) == list(times[known : known + 20])


def test_a_named_calendar_moves_a_months_last_day():
    assert next_sessions("XNYS", pd.date_range("2023-03-01", "2024-02-29", freq="BME"), 1)[0] == pd.Timestamp(
        "2024-03-28"
    )


def dated(times):
    return later(len(times)).assign(timestamps=times)


def filled(candles, freq):
    """Add a flat row of no volume at every missing time."""
    table = candles.set_index("timestamps").asfreq(freq)
    close = table["close"].ffill()
    return table.fillna(dict.fromkeys(PRICES, close) | {"symbol": "NEW", "volume": 0, "amount": 0}).reset_index()


@pytest.mark.parametrize(
    ("freq", "extra"), [("W-MON", "4D"), ("W-THU", "5D"), ("MS", "17D"), ("B", "16h"), ("h", "23min"), ("5min", "61s")]
)
def test_the_row_of_a_running_period_joins_its_candle(freq, extra):
    times = pd.date_range("2015-01-05", periods=62, freq=freq)
    candles = dated(times[:60].insert(60, times[59] + pd.Timedelta(extra)))
    kept = drop_fillers(candles)
    assert (len(kept), kept["close"].iloc[-1]) == (60, candles["close"].iloc[-1])
    assert list(next_times(pd.DatetimeIndex(kept["timestamps"]), 2)) == list(times[60:])


@pytest.mark.parametrize(
    "market", ["a week's last trading day", "a week's first trading day", "a month's last trading day"]
)
def test_a_short_period_is_a_candle(market):
    candles = dated(MARKETS[market]()[:70])
    assert all(len(drop_fillers(candles[:rows])) == rows for rows in range(20, 70))


@pytest.mark.parametrize(
    ("market", "freq", "rows"),
    [
        ("currency hours in UTC", "h", 3000),
        ("currency hours in UTC", "h", 150),
        ("XNYS", "D", 300),
        ("New York's hours in UTC", "h", 700),
    ],
)
def test_flat_rows_in_closed_hours_go(market, freq, rows):
    candles = dated(MARKETS[market]()[:rows])
    assert drop_fillers(filled(candles, freq))["timestamps"].tolist() == candles["timestamps"].tolist()


def test_the_flat_rows_of_a_halt_and_of_a_quiet_market_stay():
    weekdays = pd.bdate_range("2024-01-01", periods=200)
    halted = filled(dated(weekdays.delete([30, *range(60, 170)])), "D")
    assert drop_fillers(halted)["timestamps"].tolist() == weekdays.tolist()
    minutes = pd.date_range("2024-01-01", periods=9000, freq="min")
    quiet = filled(dated(minutes[np.random.default_rng(0).random(9000) < 0.4]), "min")
    assert len(drop_fillers(quiet)) == len(quiet)


@pytest.mark.parametrize("drops", [True, False])
def test_a_run_is_scored_on_the_rows_that_it_was_split_with(drops):
    save(filled(dated(currency_hours()[:1200]), "h"), "flat.csv")
    train_forecaster("flat.csv", "run", "trainer.max_steps=1", *([] if drops else ["data.drop_fillers=false"]))
    model = lmtrain.load("run")
    model.evaluate(stride=1, horizon=1, output="scored.csv")
    assert (pd.to_datetime(pd.read_csv("scored.csv")["origin"]).dt.day_of_week == 5).any() != drops
    assert model.forecast("flat.csv", 60)["timestamps"].tolist() == currency_hours()[1200:1260].tolist()
