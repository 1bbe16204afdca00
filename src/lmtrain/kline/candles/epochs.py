"""Times that are counts: from 1970 in seconds down to nanoseconds, or a spreadsheet's days from 1900."""

import re

import numpy as np
import pandas as pd

from lmtrain.kline.candles.table import Table

NUMBER = r"-?\d+(?:\.\d+)?(?:[eE]\+?\d+)?"
_FIRST, _LAST = 10**8, 4_102_444_800  # 1973 and 2100, in seconds: between them, the size of an epoch tells its unit
SERIAL = r"(?:[1-4]\d|5[0-4])\d{3}(?:[.,]\d+)?"  # the days of 1927 to 2050
_DAY = 86_400 * 10**6
_SERIAL_OF_1970 = 25_569


def is_serial(cell: str) -> bool:
    return bool(re.fullmatch(SERIAL, cell))


def read_serial_dates(table: Table, col: int, text: pd.Series) -> pd.Series:
    table.refuse(~text.str.fullmatch(SERIAL), col, "is not a spreadsheet's date, as the other times are. Correct it")
    days = text.str.replace(",", ".").astype(float)
    steps = np.diff(np.unique(days))
    if len(steps) and np.median(steps) > 31 and np.median(steps) % 30 == 0:  # these are the seconds of a day
        table.refuse(days > 0, col, "is no date. Add a column of dates")
    return pd.Series((in_microseconds(days, text) - _SERIAL_OF_1970 * _DAY).astype("M8[us]"), text.index)


def in_microseconds(days: pd.Series, text: pd.Series) -> np.ndarray:
    """Convert days, rounding to the coarsest unit that their written decimals allow: 0.3958 is half past nine."""
    decimals = text.str.replace(r"^\d*[.,]?", "", regex=True).str.len().max()
    exact, slack = days.to_numpy() * _DAY, max(_DAY / 10.0 ** min(decimals, 20), 1000)
    units = (3600 * 10**6, 60 * 10**6, 10**6, 1000)
    unit = next(unit for unit in units if (abs(exact - np.round(exact / unit) * unit) <= slack).all())
    return np.round(exact / unit).astype(np.int64) * unit


def read_epochs(table: Table, col: int, text: pd.Series) -> pd.Series:
    """Parse epochs into UTC times. Each cell has its own unit, as files that were joined may mix them."""
    table.refuse(~text.str.fullmatch(NUMBER), col, "is not an epoch, as the other times are. Correct it")
    is_whole = text.str.fullmatch(r"-?\d{1,18}|[1-8]\d{18}").all()
    values = text.astype("int64[pyarrow]" if is_whole else "float64[pyarrow]").to_numpy()
    sizes = np.abs(values)
    per_second = 1000 ** np.searchsorted([1e11, 1e14, 1e17], sizes, side="right")
    odd = (sizes / per_second < _FIRST) | (sizes / per_second > _LAST)
    if odd.sum() > 3 and not odd[sizes.argmax()]:  # a history that runs through 1970
        per_second = per_second.max()
    else:
        problem = "is no date, and no epoch from 1973 to 2100. Correct it or remove the row"
        table.refuse(odd, col, problem)
    seconds, rest = np.divmod(values, per_second)
    fraction = rest * 10**6 // per_second if is_whole else np.round(rest * 10**6 / per_second)
    microseconds = seconds.astype(np.int64) * 10**6 + fraction.astype(np.int64)
    return pd.Series(microseconds.astype("M8[us]"), text.index).dt.tz_localize("UTC")
