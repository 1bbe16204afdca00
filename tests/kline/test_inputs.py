"""Events that are known ahead, and covariates that are known up to the origin."""

import json
from pathlib import Path

import exchange_calendars
import numpy as np
import pandas as pd
import pytest
from markets import train_forecaster
from samples import random_candles, save

import lmtrain
from lmtrain import UserError
from lmtrain.kline.candles import Hints
from lmtrain.kline.inputs.extra import ExtraInputs
from lmtrain.kline.inputs.tables import read_events

ROWS = 2400


def market(rows=ROWS, start="2020-01-01", seed=0):
    """Hourly candles and their events. An event's candle is four times as large, and `gauge` shows the next size."""
    rng, candles = np.random.default_rng(seed), random_candles(rows, "ACME", seed, start)
    is_event, gauge = rng.random(rows) < 0.04, rng.lognormal(0, 0.5, rows + 1)
    ticks = 0.001 * (gauge[:-1] * np.where(is_event, 4, 1))[:, None] * rng.normal(size=(rows, 8))
    prices = 100 * np.exp(np.r_[0, ticks.cumsum()])
    spans = np.column_stack([prices[:-1:8], prices[1:].reshape(rows, 8)])
    candles = candles.assign(open=spans[:, 0], high=spans.max(1), low=spans.min(1), close=spans[:, -1], gauge=gauge[1:])
    times = candles["timestamps"][is_event] + pd.Timedelta("30min")
    return candles, pd.DataFrame({"time": times, "event": "Report"})


NEW, NEW_EVENTS = market(200, "2022-01-01", seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, (candles, events) = tmp_path_factory.mktemp("inputs"), market()
    chance = pd.DataFrame({"time": candles["timestamps"].sample(40, random_state=5), "event": "chance"})
    pd.concat([events, chance]).to_csv(folder / "events.csv", index=False)
    candles.to_csv(folder / "acme.csv", index=False)
    inputs = f"data.events={folder / 'events.csv'}", "data.covariates=[gauge]"
    return train_forecaster(folder / "acme.csv", folder / "run", *inputs, "data.horizon=2")


@pytest.fixture(scope="module")
def model(run):
    return lmtrain.load(run)


def test_a_run_learns_and_prints_each_factor_and_none_for_chance(run, model):
    learnt = model.data["learnt_events"]
    assert learnt["report"]["factors"] == pytest.approx([4, 1, 1, 1], rel=0.15)
    assert learnt["chance"]["factors"] == [1, 1, 1, 1]
    assert f"{learnt['report']['factors'][0]:.2f}" in (run.path / "train.log").read_text()


def test_evaluate_finds_trainings_files_and_says_how_much_each_input_helps(run, verb):
    status, out, err = verb("evaluate", run, "--horizon", "1")
    metrics = json.loads(out)
    assert status == 0 and all(gain["pinball_ratio"] < 0.98 for gain in metrics["inputs"].values())
    at_events = metrics["inputs"]["events"]["at_events"]
    assert at_events["coverage"] > at_events["coverage_without"] + 0.15
    assert "With the covariates (gauge)" in err
    # HAR gets the inputs too, and GARCH does not.
    assert metrics["rivals"]["garch"]["pinball_ratio"] < 0.95 < metrics["rivals"]["har"]["pinball_ratio"]


def test_a_coming_event_widens_its_candle_and_a_forecast_past_the_last_one_says_so(model, caplog):
    last = NEW["timestamps"].iloc[-1]
    soon, late = (pd.DataFrame({"time": [last + pd.Timedelta(h)], "event": "report"}) for h in ("90min", "900h"))
    quiet = model.forecast(NEW, 2, events=late)
    assert "past the last event" not in caplog.text
    ratio = model.forecast(NEW, 2, events=soon)["volatility"][0] / quiet["volatility"][0]
    assert ratio == pytest.approx(model.data["learnt_events"]["report"]["factors"][0], rel=1e-3)
    assert "past the last event" in caplog.text


def test_a_later_value_never_changes_an_earlier_forecast(model):
    changed = NEW.assign(gauge=NEW["gauge"].where(NEW.index < 150, 9.0))
    for name, candles in (("one", NEW), ("other", changed)):
        model.evaluate(candles, horizon=1, stride=1, output=f"{name}.csv", events=NEW_EVENTS)
    one, other = (pd.read_csv(f"{name}.csv", parse_dates=["origin"]) for name in ("one", "other"))
    is_earlier = one["origin"] < NEW["timestamps"][150]
    pd.testing.assert_frame_equal(one[is_earlier], other[is_earlier])
    assert (one["volatility"] != other["volatility"])[~is_earlier].all()


def test_a_covariate_may_come_from_a_second_table_and_is_refused_by_name_if_missing(model):
    bare, table = NEW.drop(columns="gauge"), NEW[["timestamps", "gauge"]]
    joined = model.forecast(bare, events=NEW_EVENTS, covariates_path=table)
    pd.testing.assert_frame_equal(joined, model.forecast(NEW, events=NEW_EVENTS))
    with pytest.raises(UserError, match="covariate gauge is missing"):
        model.forecast(bare)
    with pytest.raises(UserError, match="gauge has too few values: 10 for ACME"):
        model.forecast(bare, covariates_path=table.tail(10))


def test_a_fine_tune_on_candles_without_an_event_keeps_the_factors(run, model):
    NEW.to_csv("new.csv", index=False)
    tuned = train_forecaster("new.csv", "run", f"init_from={run}", "trainer.max_steps=1", "data.test_ratio=0")
    assert lmtrain.load(tuned).data["learnt_events"] == model.data["learnt_events"]


def test_an_update_and_a_backtest_take_events_and_the_export_finds_the_newer_file(model, run, verb):
    NEW.to_csv("new.csv", index=False)
    NEW_EVENTS.to_csv("events.csv", index=False)
    assert verb("backtest", run, "new.csv", "--events", "events.csv")[0] == 0
    assert verb("update", run, "new.csv", "--events", "events.csv", "-o", "newer")[0] == 0
    assert lmtrain.load("newer").data["learnt_events"] == model.data["learnt_events"]
    Path("events.csv").unlink()
    assert "events.csv, which is gone. Give --events" in verb("forecast", "newer", "new.csv")[0]


def test_a_model_without_events_refuses_them(forecaster_run):
    with pytest.raises(UserError, match="trained without events"):
        lmtrain.load(forecaster_run).forecast(NEW, events=NEW_EVENTS)


def stocks(times):
    """Two symbols whose prices gap between candles, as a stock's do overnight."""
    candles = pd.concat([random_candles(len(times), symbol).assign(timestamps=times) for symbol in "AB"])
    return candles.assign(open=candles["close"]).reset_index(drop=True)


DAYS = pd.bdate_range("2024-01-02", periods=60)
HOURS = pd.DatetimeIndex([day + pd.Timedelta(hours=hour + 0.5) for day in DAYS[:10] for hour in range(9, 16)])


@pytest.mark.parametrize(
    ("times", "event", "expected"),
    [
        (DAYS, "2024-01-09", "2024-01-09"),
        (DAYS, "2024-01-09 07:00", "2024-01-09"),
        (DAYS, "2024-01-09 16:30", "2024-01-10"),
        (DAYS, "2024-01-12 16:30", "2024-01-15"),
        (DAYS, "2024-01-13", "2024-01-15"),
        (HOURS, "2024-01-09 14:00", "2024-01-09 13:30"),
        (HOURS, "2024-01-09 14:30", "2024-01-09 14:30"),
        (HOURS, "2024-01-09 18:00", "2024-01-10 09:30"),
    ],
)
def test_an_event_falls_on_its_symbols_candle_or_outside_trading_hours_on_the_next(times, event, expected):
    candles, events = stocks(times), pd.DataFrame({"time": [event], "event": "earnings", "symbol": "B"})
    extra = ExtraInputs.read(candles, events, None, None, Hints(), None)
    held = candles[extra.with_factors({"earnings": {"factors": [2, 1, 1, 1]}}).holds_event(candles)]
    assert (held["symbol"].tolist(), held["timestamps"].tolist()) == (["B"], [pd.Timestamp(expected)])


def test_each_symbol_closes_by_its_own_sessions():
    round_the_clock = random_candles(90, "COIN").assign(timestamps=pd.date_range("2024-01-01", periods=90))
    candles = pd.concat([stocks(DAYS), round_the_clock], ignore_index=True)
    events = pd.DataFrame({"date": ["2024-01-09"], "event": "news", "when": "After Market Close"})
    extra = ExtraInputs.read(candles, events, None, None, Hints(), None)
    held = candles[extra.with_factors({"news": {"factors": [2, 1, 1, 1]}}).holds_event(candles)]
    assert dict(zip(held["symbol"], held["timestamps"].dt.day, strict=True)) == {"A": 10, "B": 10, "COIN": 9}


def test_a_months_value_is_unknown_until_it_ends_whatever_else_the_table_holds():
    months = pd.date_range("2021-01-01", "2024-03-01", freq="MS").to_series()
    months.iloc[3] += pd.Timedelta("8h30min")
    daily = pd.DataFrame({"date": DAYS, "vix": 1.0})
    values, candles = np.random.default_rng(0).normal(size=len(months)), stocks(DAYS)[:60]
    monthly = (pd.DataFrame({"date": months, "jobs": one}) for one in (values, values + (months >= "2024-02")))
    tables = (daily.merge(one, "outer", "date") for one in monthly)
    one, other = (ExtraInputs.read(candles, None, None, table, Hints(), None).features(candles) for table in tables)
    assert DAYS[(one != other).any(1)][0] == pd.Timestamp("2024-02-29")


def test_a_days_value_comes_too_late_for_that_day_in_tokyo():
    days = exchange_calendars.get_calendar("XTKS").sessions_in_range("2023-01-01", "2024-01-31")
    candles, values = stocks(days)[: len(days)], np.random.default_rng(0).normal(size=len(days))
    tables = (pd.DataFrame({"date": days, "vix": vix}) for vix in (values, values + (days >= days[100])))
    one, other = (ExtraInputs.read(candles, None, None, table, Hints(), None).features(candles) for table in tables)
    assert days[(one != other).any(1)][0] == days[101]


def test_times_without_an_offset_are_refused_beside_candles_with_one():
    events = pd.DataFrame({"time": ["2024-01-09 10:30"], "event": "news"})
    with pytest.raises(UserError, match="have no UTC offset"):
        ExtraInputs.read(stocks(HOURS.tz_localize("UTC")), events, None, None, Hints(), "UTC")


def test_a_table_among_the_candle_files_is_refused():
    Path("data").mkdir()
    save(random_candles(400), "data/acme.csv")
    NEW[["timestamps", "close"]].to_csv("data/vix.csv", index=False)
    with pytest.raises(UserError, match="would be read as candles too"):
        train_forecaster("data", "run", "data.covariates_path=data/vix.csv")


def test_a_symbol_that_the_events_write_otherwise_is_named(caplog):
    events = pd.DataFrame({"time": "2024-01-09", "event": "earnings", "symbol": ["A", "B.US"]})
    ExtraInputs.read(stocks(DAYS), events, None, None, Hints(), None)
    assert "No event is listed for B, and those of B.US have no candles" in caplog.text


@pytest.mark.parametrize(
    ("times", "known", "first_changed"),
    [
        (DAYS, DAYS, DAYS[40]),
        (DAYS, DAYS + pd.Timedelta("17h"), DAYS[41]),
        (HOURS, pd.bdate_range(end=DAYS[5], periods=41), DAYS[6] + pd.Timedelta("9.5h")),
    ],
)
def test_a_second_table_is_joined_as_of_each_close_and_carried_over_gaps(times, known, first_changed):
    candles, values = stocks(times)[: len(times)], np.random.default_rng(0).normal(size=len(known))
    values[30] = np.nan
    tables = (pd.DataFrame({"date": known, "vix": vix}) for vix in (values, values + (np.arange(len(known)) >= 40)))
    one, other = (ExtraInputs.read(candles, None, None, table, Hints(), None).features(candles) for table in tables)
    assert times[(one != other).any(1)][0] == first_changed
    assert np.isfinite(one).all()


@pytest.mark.parametrize(
    "text",
    [
        "time,event,symbol\n2024-01-25 16:30,Earnings.,AAPL\n2024-01-31,fomc,\n",
        "Symbol;Date;Event\r\nAAPL;25.01.2024 16:30;earnings\r\n;31.01.2024;FOMC\r\n",
        "2024-01-25 16:30,earnings,AAPL\n2024-01-31,fomc,\n",
        "date,time,name,ticker\n2024-01-31,,fomc,\n2024-01-25,16:30,earnings,AAPL\n",
    ],
)
def test_events_read_the_same_however_they_are_saved(text):
    Path("events.csv").write_text(text, "utf-8-sig", newline="")
    events = read_events("events.csv", Hints(), None)
    assert events[["symbol", "name"]].to_numpy().tolist() == [["AAPL", "earnings"], ["", "fomc"]]
    assert pd.to_datetime(events["time"], unit="us").astype(str).tolist() == [
        "2024-01-25 16:30:00",
        "2024-01-31 00:00:00",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,event\n2030-01-01,report\n", "No event falls on the training candles"),
        ("time,event\n2020-01-02T10:00+01:00,report\n", "data.timezone"),
        ("time,event\n2020-01-02,report\n2020-01-03,\n", "Name the event"),
        ("event\nreport\n", "no row with a time"),
    ],
)
def test_events_that_cannot_be_used_are_refused_before_a_run_begins(text, message):
    Path("events.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        train_forecaster(save(random_candles(400), "acme.csv"), "run", "data.events=events.csv")
    assert not Path("run").exists()
