import numpy as np
import pandas as pd
import pytest
from markets import later

import lmtrain
from lmtrain import UserError
from lmtrain.kline.calendar import fields
from lmtrain.kline.forecasting.given_times import next_sessions, read_times
from lmtrain.kline.forecasting.times import next_times


def sessions(spans, freq, days=30, tz=None):
    dates = pd.bdate_range("2024-02-05", periods=days).strftime("%Y-%m-%d")
    parts = [
        pd.date_range(f"{date} {first}", f"{date} {last}", freq=freq, tz=tz) for date in dates for first, last in spans
    ]
    return parts[0].append(parts[1:])


hours = pd.date_range("2024-02-04", periods=24 * 42, freq="h")
MARKETS = {
    "lunch break": sessions([("09:35", "11:30"), ("13:05", "15:00")], "5min"),
    "summer time": sessions([("09:30", "15:30")], "h", tz="America/New_York"),
    "round the clock": pd.date_range("2024-01-01", periods=3000, freq="min"),
    "round the clock, summer time": pd.date_range("2024-03-05", periods=300, freq="h", tz="America/New_York"),
    "opens on Sunday evening": hours[(((hours + pd.Timedelta("6h")).day_of_week < 5) & (hours.hour != 17))],
    "weekdays": pd.bdate_range("2024-01-01", periods=200),
    "Sunday to Thursday": pd.bdate_range("2024-01-01", periods=200, freq="C", weekmask="Sun Mon Tue Wed Thu"),
    "every day": pd.date_range("2024-01-01", periods=200),
    "weeks": pd.date_range("2020-01-03", periods=200, freq="W-FRI"),
    "month starts": pd.date_range("2000-01-01", periods=200, freq="MS"),
    "month ends": pd.date_range("2000-01-01", periods=200, freq="ME"),
}


@pytest.mark.parametrize("market", MARKETS)
def test_future_times_follow_the_markets_own_calendar(market):
    times = MARKETS[market]
    for known in np.random.default_rng(0).integers(len(times) // 3, len(times) - 60, 15):
        assert list(next_times(times[:known], 60)) == list(times[known : known + 60])


def test_a_holiday_or_a_missing_candle_is_no_pattern():
    times = MARKETS["lunch break"]
    history = times[:1000].delete([*range(48 * 16, 48 * 17), 990])
    assert list(next_times(history, 300)) == list(times[1000:1300])


def test_irregular_times_still_give_rising_ones():
    history = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.random.default_rng(0).exponential(900, 400).cumsum(), "s")
    assert (np.diff([history[-1], *next_times(history, 50)]) > pd.Timedelta(0)).all()


def test_fields_are_those_of_kronos():
    assert fields(np.array(["2024-08-15T13:55"], "M8[us]")).tolist() == [[55, 13, 3, 15, 8]]


@pytest.mark.parametrize(
    "content",
    [
        "2024-02-01 09:30\r\n2024-02-02\r\n\r\n",
        "\ufeffclose,Date\n1,2024-02-01T09:30:00\n2,2024-02-02\n3,2024-02-02",
        None,
    ],
)
def test_times_come_from_a_list_or_a_file(tmp_path, content):
    (tmp_path / "times.csv").write_text(content or "", newline="")
    times = read_times("times.csv" if content else "2024-02-01 09:30, 2024-02-02", pd.Timestamp("2024-01-31"))
    assert list(times) == [pd.Timestamp("2024-02-01 09:30"), pd.Timestamp("2024-02-02")]


def test_given_times_go_onto_the_historys_clock():
    last = pd.Timestamp("2024-01-31", tz="Asia/Tokyo")
    for given in ("2024-02-01T00:00Z", "2024-02-01 09:00", [pd.Timestamp("2024-02-01", tz="UTC")]):
        assert str(read_times(given, last)[0]) == "2024-02-01 09:00:00+09:00"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("01/02/2024", "ISO time"),
        ("2024-01-31", "after the history's last candle"),
        ("2024-02-02,2024-02-01", "must rise"),
        ("2024-02-01T00:00Z", "UTC offset"),
        ([], "ISO time"),
        ("absent.csv", "absent.csv"),
    ],
)
def test_bad_times_are_refused(given, message):
    with pytest.raises(UserError, match=message):
        read_times(given, pd.Timestamp("2024-01-31"))


@pytest.mark.parametrize("last", ["2021-03-12", "2021-03-16", "2021-03-24", "2021-11-09"])
def test_daily_candles_in_utc_stay_one_a_day_around_summer_time(last):
    history = pd.bdate_range(end=last, periods=200, tz="America/New_York").tz_convert("UTC")
    assert [*next_times(history, 12).date] == [*pd.bdate_range(last, periods=13)[1:].date]


def test_daily_candles_skip_the_exchanges_holidays(forecaster_run):
    history = later(40).assign(timestamps=pd.bdate_range(end="2024-12-23", periods=40))
    times = lmtrain.load(forecaster_run).forecast(history, 6, calendar="xnys")["timestamps"]
    assert times.dt.strftime("%m-%d").tolist() == ["12-24", "12-26", "12-27", "12-30", "12-31", "01-02"]


@pytest.mark.parametrize("zone", [None, "America/New_York", "UTC"])
def test_hourly_candles_skip_a_holiday_and_stop_at_an_early_close(zone):
    def localised(times):
        return times.tz_localize("America/New_York").tz_convert(zone) if zone else times

    hours = pd.date_range("2024-11-04 09:30", "2024-11-27 15:30", freq="h")
    history = hours[(hours.day_of_week < 5) & (hours.hour >= 9) & (hours.hour <= 15)]
    expected = pd.DatetimeIndex([*(f"2024-11-29 {hour}:30" for hour in (9, 10, 11, 12)), "2024-12-02 09:30"])
    assert next_sessions("XNYS", localised(history), 5).tolist() == localised(expected).tolist()
