import pandas as pd
import pytest
from dialects import read

from lmtrain import UserError


def times(*cells, header="date", **hints):
    rows = "".join(f"{cell}|10|12|9|11\n" for cell in cells)
    return [str(time) for time in read(f"{header}|open|high|low|close\n{rows}", **hints)["timestamps"]]


def volumes(*cells, separator="\t", price="10", **hints):
    rows = [["date", "open", "high", "low", "close", "volume"]]
    rows += [[f"2024-01-{day:02}", *[price] * 4, cell] for day, cell in enumerate(cells, 1)]
    return read("\n".join(map(separator.join, rows)), **hints)["volume"].tolist()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("31st Jan 2024", "2024-01-31"),
        ("Wednesday, January 31, 2024", "2024-01-31"),
        ("31JAN2024", "2024-01-31"),
        ("Sept. 3, 2024", "2024-09-03"),
        ("Jan 31, 62", "1962-01-31"),
        ("2024年1月31日 星期三", "2024-01-31"),
        ("2024/1/31 下午 2:30", "2024-01-31 14:30"),
        ("1/31/2024 12:05 a.m.", "2024-01-31 00:05"),
        ("2024-01-30 24:00", "2024-01-31"),
        ("20240131.0", "2024-01-31"),
        ("31012024", "2024-01-31"),
        ("2024013109", "2024-01-31 09:00"),
        ("2024-01", "2024-01-01"),
        ("Feb 2024", "2024-02-01"),
        ("20240131T093000Z", "2024-01-31 09:30Z"),
        ("2024-01-31T09:30:00.123456789-0330", "2024-01-31 13:00:00.123456Z"),
        ("31.01.2024 09:30:00.000 GMT+0100", "2024-01-31 08:30Z"),
        ("2024-01-31 09:30 UTC+8", "2024-01-31 01:30Z"),
        ("2024-01-31 9:30 AM EST", "2024-01-31 14:30Z"),
        ("20240731 09:30:00 America/New_York", "2024-07-31 13:30Z"),
        *((f"1706693400{zeros}", "2024-01-31 09:30Z") for zeros in ("", ".0", "000", "000000", "000000000")),
        ("1706693400.25", "2024-01-31 09:30:00.25Z"),
        ("1.7066934e+12", "2024-01-31 09:30Z"),
        ("946684800000", "2000-01-01 00:00Z"),
    ],
)
def test_a_time_is_read(cell, expected):
    assert times(cell) == [str(pd.Timestamp(expected))]


def test_the_whole_column_settles_the_order_of_its_dates():
    assert times("01/02/2024", "13/02/2024")[0][:10] == "2024-02-01"
    assert times("01/02/2024", "01/13/2024")[0][:10] == "2024-01-02"
    assert times("30/01/24", "31/01/24", "01/02/24")[0][:10] == "2024-01-30"
    assert times("240130", "240131", "240201")[0][:10] == "2024-01-30"
    assert times("01/02/2024", date_order="mdy")[0][:10] == "2024-01-02"


@pytest.mark.parametrize("unit", ["s", "ms"])
def test_epochs_may_run_through_1970(unit):
    days = pd.date_range("1962-01-01", "1990-01-01", freq="YS", tz="UTC")
    assert times(*days.as_unit(unit).asi8) == list(map(str, days))


def test_a_time_zone_moves_only_times_with_an_offset():
    assert times("1706693400", timezone="Asia/Tokyo") == ["2024-01-31 18:30:00+09:00"]
    assert times("2024-01-31 09:30", timezone="Asia/Tokyo") == ["2024-01-31 09:30:00"]


@pytest.mark.parametrize("clocks", [("930", "1500"), ("93000", "150000"), ("9:30 AM", "3:00 PM")])
def test_a_clock_joins_its_date(clocks):
    found = times(*(f"2024-01-31 00:00:00|{clock}" for clock in clocks), header="date|time")
    assert found == ["2024-01-31 09:30:00", "2024-01-31 15:00:00"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "01/03/2024"], r"01 February 2024 \(dmy\) or 02 January 2024 \(mdy\).*date_order=dmy"),
        (["15/03/24"], "date_order"),
        (["13/02/2024", "02/14/2024"], "row 3.*another order"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "row 4.*other dates are dmy"),
        (["2024-02-30"], "row 2: date '2024-02-30' is not a time"),
        (["2024-01-31 25:00"], "is not a time"),
        (["2024-01-31", "9999-12-31 24:00"], "row 3.*is not a time"),
        (["0001-01-01", "2024-01-31"], "row 2.*is not a time"),
        (["2024"], "is no date"),
        (["34200", "34260", "34320"], "is no date"),
        (["1706693400", "17"], "row 3.*is no date"),
        (["1.70669E+12", "1.70669E+12"], "rounded by a spreadsheet"),
        (["2024-01-31 09:30 America/" + "X" * 300], "does not fix the instant"),
        (["2024-01-31 09:30 CST"], "does not fix the instant"),
        (["2024-01-02", "2024-01-03 10:00+01:00"], "row 2.* has no UTC offset"),
    ],
)
def test_a_doubtful_time_is_refused(cells, message):
    with pytest.raises(UserError, match=message):
        times(*cells)


def test_two_times_that_differ_are_refused():
    with pytest.raises(UserError, match="either could be the time"):
        times("2024-01-31 09:30|2024-01-31 17:30", header="time|datetime")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["1.234,5", "1.234"], [1234.5, 1234]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["12,34,567.5", "(5)", "\u22122", "+.5"], [1234567.5, -5, -2, 0.5]),
        (["1 234 567 890,5", "1\u202f234"], [1234567890.5, 1234]),
        (["154.23K", "1.5 m", "2B", "3.5万", "1亿"], [154230, 1.5e6, 2e9, 35000, 1e8]),
        (["US$ 1.5", "-$2", "3 EUR", "￥4", "1E+03", "-"], [1.5, -2, 3, 4, 1000, 0]),
        (["119.012", "119.120"], [119.012, 119.12]),
    ],
)
def test_numbers_are_read(cells, expected):
    assert volumes(*cells) == expected


def test_other_columns_or_a_setting_tell_what_a_mark_means():
    assert volumes("1.234", price="10,5") == volumes("1,234", price="10.5") == [1234]
    assert volumes("1.234", decimal="comma") == volumes("1,234", decimal="point") == [1234]
    assert volumes("1,234", price="10,5") == volumes("1.234", separator=",") == [1.234]


@pytest.mark.parametrize(
    ("cells", "separator", "message"),
    [
        (["1,234"], "\t", "data.decimal=point"),
        (["1.234"], ";", "data.decimal"),
        (["999", "1.001"], "\t", "row 3.*data.decimal"),
        (["1.5", "2.5", "3,5"], ";", "row 4: volume '3,5' is not a number"),
        *(([cell], ";", "not a number") for cell in ("1,23,4", "5%", "1 2", "1.2.3", "12 MIO", "1e999", "1$2")),
    ],
)
def test_a_doubtful_number_is_refused(cells, separator, message):
    with pytest.raises(UserError, match=message):
        volumes(*cells, separator=separator)
