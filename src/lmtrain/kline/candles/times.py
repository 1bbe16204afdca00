"""A column of times in any usual spelling. Those with an offset, and epochs, come out in UTC; the others as written.

The whole column decides: it shows the order of day and month, and whether digits are a date, an epoch, or a
spreadsheet's count of days from 1900.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lmtrain.errors import UserError
from lmtrain.kline.candles.hints import setting
from lmtrain.kline.candles.table import Table

MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH = "|".join(month[:3] for month in MONTHS)
_DATE = rf"\d{{4}} ?[-/.年 ] ?\d\d?(?:[-/.月 ]|$)|\d\d?([-/. ])\d\d?\1\d\d(?:\d\d)?\b|(?:{_MONTH})[a-z]*[-/. ,]*\d"
_LOOKS_WRITTEN = re.compile(rf"(?:\w+,? )?(?:\d\d?\w{{0,2}}[-/. ]*)?(?:{_DATE})|\d{{8}}[ T_-]\d", re.IGNORECASE)
_HALF = r"[-\s]*[AaPp]\.?[Mm]\b\.?"
_CLOCK = rf"(?:(?:[上下]午\s*)?\d{{1,2}}[:时]\d{{1,2}}分?(?::?\d{{1,2}}(?:[.,:]\d+)?秒?)?(?:{_HALF})?|\d{{1,2}}{_HALF})"
_ZONE_NAME = r"\s*\[[^\]]*\]|\s+[A-Za-z][\w/]*|\s[+-]\d{2,4}"  # after an offset, which it adds nothing to
_ZONE = rf"(?:Z(?:{_ZONE_NAME})?|[A-Za-z]+/[\w/]+|[A-Z]{{3,4}})?\s*(?:[+-]\d{{1,2}}(?::?\d\d)?(?:{_ZONE_NAME})?)?"
_SHARE_OF_DAY = r"0(?:[.,]\d+)?"  # as a spreadsheet stores a time of day
_PARTS = rf"^(?P<date>.*?)(?:(?P<clock>{_CLOCK})\s*(?P<zone>{_ZONE})(?:\s*\(.*\))?(?P<year>\s\d{{4}})?)?$"
_COMPACT = r"(?:18|19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?:(?:[01]\d|2[0-4])(?:[0-5]\d){0,2}|\d{9})?"
# Hours from UTC. CST, IST and BST each name several zones, and are refused.
_OFFSETS = {"Z": 0, "UTC": 0, "GMT": 0, "EST": -5, "EDT": -4, "CDT": -5, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2}
_OFFSETS |= {"EET": 2, "EEST": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9}
_NOT_A_TIME = "is not a time. Correct it or remove the row; times can look like 2024-01-31 09:30:00"

_MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(MONTHS, 1) for length in range(3, 10)}
_WEEKDAY = r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?:星期|周|週)[一二三四五六日天]"
_NOISE = re.compile(rf"{_WEEKDAY}|(?<=\d)(?:st|nd|rd|th)\b|\b(?:of|at)\b|[年月日号]|(?<=\d)t$")
_YEARS = (1000, 2999)  # programs write the years 1 and 9999 for a time that is missing
_CENTURY_TURNS_AT = 50  # a year of two digits is 1950 to 2049

Readings = dict[str, list[date | None]]

_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE]\+?\d+)?"
# These are 1973 and 2100, in seconds. Between them, the size of an epoch tells its unit.
_FIRST_EPOCH, _LAST_EPOCH = 10**8, 4_102_444_800
_SERIAL = r"(?:[1-4]\d|5[0-4])\d{3}(?:[.,]\d+)?"  # the days of 1927 to 2050
_DAY = 86_400 * 10**6
_SERIAL_OF_1970 = 25_569


class AmbiguousDates(UserError):
    """Every date reads in more than one order."""


def looks_like_written_time(cell: str) -> bool:
    cell = cell.strip()
    if re.fullmatch(_NUMBER, cell):  # most are prices or volumes
        return bool(re.fullmatch(r"(18|19|20)\d\d\.(0?[1-9]|1[0-2])", cell))
    return bool(_LOOKS_WRITTEN.match(cell))


def looks_like_time(cell: str) -> bool:
    """Whether the cell could be a time. Digits alone count, although they may be a volume."""
    return looks_like_written_time(cell) or bool(re.fullmatch(r"\d{8,19}(\.\d+)?", cell.strip()))


def looks_like_clock(cell: str) -> bool:
    return bool(re.fullmatch(rf"(0 days )?{_CLOCK}\s*{_ZONE}|\d{{1,6}}|{_SHARE_OF_DAY}", cell.strip()))


def is_serial(cell: str) -> bool:
    return bool(re.fullmatch(_SERIAL, cell))


def counts_time(cells: list[str]) -> bool:
    """Whether the cells are epochs, dates in digits or a spreadsheet's dates, in the steady order of candles."""
    is_epoch = all(re.fullmatch(r"(\d{9,10}|\d{12,13}|\d{16}|\d{19})(\.0+)?", cell) for cell in cells)
    if not (is_epoch or all(map(is_serial, cells)) or all(re.fullmatch(_COMPACT, cell) for cell in cells)):
        return False
    steps = [after - before for before, after in pairwise(Decimal(cell.replace(",", ".")) for cell in cells)]
    steps = [step for step in steps if step]
    rises = sum(step > 0 for step in steps)
    one_way = len(steps) > 1 and max(rises, len(steps) - rises) >= 0.9 * len(steps)
    return one_way and (not is_epoch or all(step % 5 == 0 for step in steps))  # ids rise too, but by any step


def read_times(
    table: Table, col: int, clock: int | None, order: str | None, keeps_dates: bool = False
) -> tuple[pd.Series, str | None]:
    """Parse a column of times, with the time of day from the column `clock` if there is one.

    It also returns the order of day, month and year, where that had to be inferred from all rows. With `keeps_dates`,
    a column of local midnights keeps its dates, where UTC would put those east of Greenwich on the day before.
    """
    if table.cells[col].dtype.kind == "M":
        times, order = table.cells[col], None
        table.refuse(times.isna(), col, _NOT_A_TIME)
        local = times.dt.tz_localize(None).dt.as_unit("us")
        times = (times if times.dt.tz is None else times.dt.tz_convert("UTC")).dt.as_unit("us")
    else:
        times, order = _from_text(table, col, order)
        local = _midnights_as_written(table.text(col), times)
    if times.min().year < _YEARS[0] or times.max().year > _YEARS[1]:
        table.refuse(~times.dt.year.between(*_YEARS), col, _NOT_A_TIME)
    if keeps_dates and times.dt.tz is not None and (local == local.dt.normalize()).all():
        midnights = local.dt.tz_localize("UTC")
        times = times.where(times >= midnights, midnights)
    if clock is None:
        return times, order
    text = _with_colons(table.with_ascii_digits(clock).str.removeprefix("0 days "))
    parts = _split(text)
    of_day = _each_distinct(parts["clock"], _time_of_day, "m8[us]")
    problem = "is not a time of day. Correct it or remove the row; it can look like 09:30:00"
    table.refuse(of_day.isna() | (parts["date"] != "") | (parts["clock"] == ""), clock, problem)
    if times.dt.tz is not None or (times != times.dt.normalize()).any():  # it has a time of day already
        return times, order
    return _in_utc(table, clock, times + of_day, parts["zone"]), order


def in_timezone(times: pd.Series, timezone: str | None) -> pd.Series:
    return times.dt.tz_convert(timezone) if timezone and times.dt.tz is not None else times


def _midnights_as_written(text: pd.Series, times: pd.Series) -> pd.Series:
    """Return the local dates if every cell is a midnight with an offset, or else the times without their zone."""
    times = times.dt.tz_localize(None)
    midnight = r"(?:^|[ T])00:00(?::00(?:\.0+)?)? ?(?:[A-Z]|\+|-\d)"
    if not re.search(midnight, text.iloc[0]) or not text.str.contains(midnight).all():
        return times
    return (times + pd.Timedelta(hours=13)).dt.normalize()  # offsets run from -10 to +13 hours


def _from_text(table: Table, col: int, order: str | None) -> tuple[pd.Series, str | None]:
    text = table.text(col)
    for zone in (None, "UTC"):  # a short cut for ISO times
        with suppress(pa.ArrowInvalid):
            if looks_like_written_time(text.iloc[0]):
                return pa.array(text).cast(pa.timestamp("us", zone)).to_pandas().set_axis(text.index), None
    text = table.with_ascii_digits(col)
    rounded = text.str.fullmatch(r"\d(?:[.,]\d{0,5})?[eE]\+?\d+")
    if rounded.mean() > 0.5:
        table.refuse(rounded, col, "was rounded by a spreadsheet. Export the file again, and do not save it there")
    if text.str.fullmatch(_SERIAL).mean() > 0.5 and not text.str.fullmatch(r"\d{6}").any():
        return _read_serial_dates(table, col, text), None
    if text.str.fullmatch(_NUMBER).mean() > 0.5:
        whole = text.str.removesuffix(".0")
        if whole.str.fullmatch(rf"{_COMPACT}|\d{{6}}|[0-3]\d[0-3]\d(?:19|20)\d\d").mean() <= 0.5:
            return _read_epochs(table, col, text), None
        text = whole
    parts = _split(_with_separators(text))
    days, order = _days(table, col, parts["date"] + parts["year"], order)
    times = days + _each_distinct(parts["clock"], _time_of_day, "m8[us]")
    table.refuse(times.isna(), col, _NOT_A_TIME + (f". The other dates are {order}" if order else ""))
    return _in_utc(table, col, times, parts["zone"]), order


def _with_separators(text: pd.Series) -> pd.Series:
    """Rewrite 20240131093000 as 20240131 09:30:00."""
    if not text.str.match(r"\d{8}[ T_-]?\d\d(?:[^:]|$)").any():
        return text
    for packed, spelt in (
        (r"(\d\d)(\d\d)(\d\d)(\d{3})$", r"\2:\3:\4.\5"),
        (r"(\d\d)(\d\d)(\d\d)([^\d:]|$)", r"\2:\3:\4\5"),
        (r"(\d\d)(\d\d)([^\d:]|$)", r"\2:\3\4"),
        (r"(\d\d)([^\d:]|$)", r"\2:00\3"),
    ):
        text = text.str.replace(rf"^(\d{{8}})[ T_-]?{packed}", rf"\1 {spelt}", regex=True)
    return text


def _with_colons(clocks: pd.Series) -> pd.Series:
    """Add colons to a column such as 930 and 1500, 93000 and 150000, 9 and 15, or 0.375 and 0.625."""
    if clocks.str.fullmatch(_SHARE_OF_DAY).all():
        of_day = _in_microseconds(clocks.str.replace(",", ".").astype(float), clocks)
        return pd.Series(of_day.astype("M8[us]"), clocks.index).dt.strftime("%H:%M:%S.%f")
    if not clocks.str.fullmatch(r"\d{1,6}").all():
        return clocks
    digits = clocks.str.zfill(int(clocks.str.len().max() + 1) // 2 * 2).str.pad(6, "right", "0")
    return digits.str.replace(r"(..)(..)(..)", r"\1:\2:\3", regex=True)


def _split(text: pd.Series) -> dict[str, pd.Series]:
    parts = pc.extract_regex(pa.array(text.str.replace("[\xa0\u202f]", " ", regex=True)), _PARTS)
    names = ("date", "clock", "zone", "year")
    return {name: pc.struct_field(parts, name).fill_null("").to_pandas().set_axis(text.index) for name in names}


def _each_distinct(text: pd.Series, read: Callable[[str], Any], dtype: str) -> pd.Series:
    codes, distinct = text.factorize()
    return pd.Series(np.array([read(one) for one in distinct], dtype)[codes], text.index)


def _days(table: Table, col: int, text: pd.Series, order: str | None) -> tuple[pd.Series, str | None]:
    codes, distinct = text.factorize()
    readings = _likeliest_readings(list(distinct), order)
    days = {name: np.array(dates, "M8[us]")[codes] for name, dates in readings.items()}
    (order, first), *others = days.items()
    if others:
        table.refuse(np.all([np.isnat(one) for one in days.values()], axis=0), col, _NOT_A_TIME)
        table.refuse(np.isnat(first), col, "has its day and month in another order than other rows. Give all one")
        ambiguous = first != others[0][1]
        ways = " or ".join(f"{pd.Timestamp(one[ambiguous.argmax()]):%d %B %Y} ({name})" for name, one in days.items())
        raise AmbiguousDates(
            f"{table.cell(ambiguous, col)} is {ways}, and no row shows whether the day or the month is first. "
            f"Say which: {setting('date_order', order)}, or {others[0][0]}."
        )
    is_evident = re.match(r"\D*\d{4}|.*[a-z]{3}", str(distinct[0]), re.IGNORECASE) or np.isnat(first).all()
    return pd.Series(first, text.index), None if is_evident else order


def _time_of_day(clock: str) -> int | None:
    """Parse a time of day into microseconds, or None if it is not one."""
    hour, minute, second, fraction = (*re.findall(r"\d+", clock), "0", "0", "0", "0")[:4]
    hours = int(hour)
    if re.search("[p下]", clock.lower()):  # the afternoon
        hours = hours % 12 + 12
    elif re.search("[a上]", clock.lower()):
        if hours > 12:
            return None
        hours %= 12
    seconds = (hours * 60 + int(minute)) * 60 + int(second)
    if max(int(minute), int(second)) > 59 or seconds > 86_400:
        return None
    return seconds * 10**6 + int(fraction.ljust(6, "0")[:6])


def _in_utc(table: Table, col: int, times: pd.Series, zones: pd.Series) -> pd.Series:
    if (zones == "").all():
        return times
    table.refuse(zones == "", col, "has no UTC offset, while other rows do. Give all rows one, or none")
    converted = pd.concat([_from_zone(part, str(zone)) for zone, part in times.groupby(zones)]).reindex(times.index)
    table.refuse(converted.isna(), col, "has a time zone that does not fix the instant. Write an offset, as +08:00")
    return converted.dt.tz_localize("UTC")


def _from_zone(times: pd.Series, zone: str) -> pd.Series:
    with suppress(KeyError, ValueError, OSError):  # a zone's name is looked up as a file
        found = re.fullmatch(rf"([A-Z]*)\s*(?:([+-])(\d\d?):?(\d\d)?)?(?:{_ZONE_NAME})?", zone)
        if not found:
            return times.dt.tz_localize(zone.strip(), ambiguous="NaT", nonexistent="NaT").dt.tz_convert(None)
        name, sign, hours, minutes = found.groups("0")
        if sign not in ("+", "-"):
            return times - np.timedelta64(_OFFSETS[name or "Z"], "h")
        offset = np.timedelta64(60 * int(hours) + int(minutes), "m")
        return times - offset if sign == "+" else times + offset
    return times.mask(times.notna())


def _likeliest_readings(texts: Sequence[str], order: str | None) -> Readings:
    """Parse distinct dates in each order that fits the most of them. Several results mean ambiguity."""
    fields = [re.findall(r"\d+|[^\W\d_]+", _NOISE.sub(" ", text.lower())) for text in texts]
    readings = {
        name: [_date(parts, name) for parts in fields] for name in ([order] if order else ("dmy", "mdy", "ymd"))
    }
    fewest = min(dates.count(None) for dates in readings.values())
    readings = {name: dates for name, dates in readings.items() if dates.count(None) == fewest}
    if "ymd" in readings and len(readings) > 1:  # 15/03/24: days that are taken for years jump back each month
        turns = {name: _turns(dates) for name, dates in readings.items()}
        year_first, year_last = turns.pop("ymd"), min(turns.values())
        if year_first == year_last and len(texts) > 2 and all(re.fullmatch(r"\s*\d{6}\s*", text) for text in texts):
            year_first, year_last = (_is_yearly(readings[name]) for name in ("ymd", min(turns)))
        if year_first != year_last:
            readings = {name: dates for name, dates in readings.items() if (name == "ymd") == (year_first < year_last)}
    distinct = {tuple(dates): name for name, dates in readings.items()}  # orders that agree are one reading
    return {name: list(dates) for dates, name in distinct.items()}


def _turns(dates: list[date | None]) -> int:
    rises = [before < after for before, after in pairwise(filter(None, dates))]
    return sum(before != after for before, after in pairwise(rises))


def _is_yearly(dates: list[date | None]) -> bool:
    """Whether these are one day of each year, as the days of a month are if misread. Yearly candles are at its turn."""
    days = {(one.month, one.day) for one in dates if one}
    return len(days) <= 2 < len({one.year for one in dates if one}) and days.isdisjoint({(1, 1), (12, 31)})


def _date(parts: list[str], order: str) -> date | None:
    if len(parts) == 1:
        parts = _cut_digits(parts[0], order)
    if len(parts) == 2 and 4 in (len(part) for part in parts if part.isdigit()):  # a month, as its first day
        parts = [*sorted(parts, key=lambda part: not (part.isdigit() and len(part) == 4)), "1"]
    if len(parts) != 3:
        return None
    if len(parts[0]) == 4 and parts[0].isdigit():
        order = "ymd"
    elif parts[0] in _MONTH_NUMBERS:
        order = "mdy"
    elif parts[1] in _MONTH_NUMBERS and order == "mdy":
        order = "dmy"
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    with suppress(ValueError, OverflowError):
        century = {2: 2000 if int(year) < _CENTURY_TURNS_AT else 1900, 4: 0}.get(len(year))
        if century is not None and len(day) <= 2:
            return date(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
    return None


def _cut_digits(digits: str, order: str) -> list[str]:
    if len(digits) == 8 and re.fullmatch(r"(18|19|20)\d\d(0\d|1[0-2])\d\d", digits):
        return [digits[:4], digits[4:6], digits[6:]]
    if len(digits) == 6 or (len(digits) == 8 and digits[4:6] in ("19", "20") and order != "ymd"):
        return [digits[:2], digits[2:4], digits[4:]]
    return []


def _read_serial_dates(table: Table, col: int, text: pd.Series) -> pd.Series:
    table.refuse(~text.str.fullmatch(_SERIAL), col, "is not a spreadsheet's date, as the other times are. Correct it")
    days = text.str.replace(",", ".").astype(float)
    steps = np.diff(np.unique(days))
    if len(steps) and np.median(steps) > 31 and np.median(steps) % 30 == 0:  # these are the seconds of a day
        table.refuse(days > 0, col, "is no date. Add a column of dates")
    return pd.Series((_in_microseconds(days, text) - _SERIAL_OF_1970 * _DAY).astype("M8[us]"), text.index)


def _in_microseconds(days: pd.Series, text: pd.Series) -> np.ndarray:
    """Convert days, rounding to the coarsest unit that their written decimals allow: 0.3958 is half past nine."""
    decimals = text.str.replace(r"^\d*[.,]?", "", regex=True).str.len().max()
    exact = days.to_numpy() * _DAY
    slack = max(_DAY / 10.0 ** min(decimals, 20), 1000)
    units = (3600 * 10**6, 60 * 10**6, 10**6, 1000)
    unit = next(unit for unit in units if (abs(exact - np.round(exact / unit) * unit) <= slack).all())
    return np.round(exact / unit).astype(np.int64) * unit


def _read_epochs(table: Table, col: int, text: pd.Series) -> pd.Series:
    """Parse epochs into UTC times. Each cell has its own unit, as files that were joined may mix them."""
    table.refuse(~text.str.fullmatch(_NUMBER), col, "is not an epoch, as the other times are. Correct it")
    is_whole = text.str.fullmatch(r"-?\d{1,18}|[1-8]\d{18}").all()
    values = text.astype("int64[pyarrow]" if is_whole else "float64[pyarrow]").to_numpy()
    sizes = np.abs(values)
    per_second = 1000 ** np.searchsorted([1e11, 1e14, 1e17], sizes, side="right")
    odd = (sizes / per_second < _FIRST_EPOCH) | (sizes / per_second > _LAST_EPOCH)
    if odd.sum() > 3 and not odd[sizes.argmax()]:  # a history that runs through 1970
        per_second = per_second.max()
    else:
        problem = "is no date, and no epoch from 1973 to 2100. Correct it or remove the row"
        table.refuse(odd, col, problem)
    seconds, rest = np.divmod(values, per_second)
    fraction = rest * 10**6 // per_second if is_whole else np.round(rest * 10**6 / per_second)
    microseconds = seconds.astype(np.int64) * 10**6 + fraction.astype(np.int64)
    return pd.Series(microseconds.astype("M8[us]"), text.index).dt.tz_localize("UTC")
