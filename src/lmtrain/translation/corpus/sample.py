"""The corpus that a run uses when it is given none: generated dates and times, and the same in words."""

import random
from datetime import datetime, timedelta

from lmtrain.translation.corpus.pairs import Pairs
from lmtrain.translation.corpus.sides import Sides

NAME = "a generated sample of dates, not a real language"

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBERS = [*_SMALL.split(), "seventeen", "eighteen", "nineteen"]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_MONTHS = "January February March April May June July August September October November December"
_ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth", "nine": "ninth"}
_ORDINALS |= {"twelve": "twelfth", "twenty": "twentieth", "thirty": "thirtieth"}


def pairs(sides: Sides) -> Pairs:
    """Generate the pairs. The words come in the opposite order to the digits, so a model needs attention."""
    rng = random.Random(0)
    start = datetime(1950, 1, 1)
    times = [start + timedelta(minutes=int(rng.random() * 36_524 * 24 * 60)) for _ in range(10_000)]
    columns = {"digits": [f"{time:%Y-%m-%d %H:%M}" for time in times], "words": [in_words(time) for time in times]}
    source, target = (list(columns)[index] for index in sides.choose(list(columns), "the sample"))
    return Pairs(NAME, f"{source} -> {target}", columns[source], columns[target])


def in_words(time: datetime) -> str:
    *tens, last = _number(time.day).split("-")
    day = "-".join([*tens, _ORDINALS.get(last, f"{last}th")])
    century, year = divmod(time.year, 100)
    year_words = f"{_number(century)} {_number(year)}" if year >= 10 else f"two thousand {_number(year)}"
    minutes = f"{_number(time.minute)} past " if time.minute else ""
    clock = f"{minutes}{_number(time.hour % 12 or 12)} {'a.m.' if time.hour < 12 else 'p.m.'}"
    return f"{clock} on the {day} of {_MONTHS.split()[time.month - 1]}, {year_words.removesuffix(' zero')}"


def _number(number: int) -> str:
    if number < 20:
        return _NUMBERS[number]
    tens, units = divmod(number, 10)
    return f"{_TENS[tens - 2]}-{_NUMBERS[units]}" if units else _TENS[tens - 2]
