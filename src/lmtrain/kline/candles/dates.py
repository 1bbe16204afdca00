"""Dates without a time of day, in whatever order and spelling a whole column shares."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise

MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(MONTHS, 1) for length in range(3, 10)}
_WEEKDAY = r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?:星期|周|週)[一二三四五六日天]"
_NOISE = re.compile(rf"{_WEEKDAY}|(?<=\d)(?:st|nd|rd|th)\b|\b(?:of|at)\b|[年月日号]|(?<=\d)t$")
_CENTURY_TURNS_AT = 50  # a year of two digits is 1950 to 2049

Readings = dict[str, list[date | None]]


def likeliest_readings(texts: Sequence[str], order: str | None) -> Readings:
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
    return {name: dates for dates, name in {tuple(dates): name for name, dates in readings.items()}.items()}  # type: ignore[misc]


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
