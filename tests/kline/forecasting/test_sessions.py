import pandas as pd
import pytest
from markets import later

import lmtrain
from lmtrain.kline.forecasting.sessions import next_sessions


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
