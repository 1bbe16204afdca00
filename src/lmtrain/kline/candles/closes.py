"""Whether columns that no name explains are closes: one series, or a wide table with a column for each symbol."""

import re

import numpy as np

from lmtrain.kline.candles.header import Header
from lmtrain.kline.candles.names import PRICES, is_no_price, is_ticker

_MOST_COLUMNS = 50  # that are looked at
_LEAST_ROWS = 10  # that show how a column moves
_LARGEST_USUAL_MOVE = 0.2  # from row to row, as a share of the level. Volumes and returns move by more.
_MOST_WILD = 0.125  # the share of the columns that may move by more, as a few stocks do in a crash
_WIDEST_RANGE = 8  # of a candle, in usual moves


def are_closes(header: Header, cols: list[int]) -> bool:
    """One column of numbers is a series under any name. Several need a ticker each, and must move as prices do."""
    names = [header.names[col] for col in cols]
    if len(cols) == 1:
        return not is_no_price(names[0])
    if not cols or len(set(names)) < len(names) or not all(map(is_ticker, names)):
        return False
    if {"BID", "ASK"} <= set(names):  # two prices of one symbol
        return False
    cols = cols[:_MOST_COLUMNS]
    values = np.array([[_roughly(row[col] if col < len(row) else "") for col in cols] for row in header.sample])
    fours = (values[:, start : start + len(PRICES)] for start in range(len(cols) - len(PRICES) + 1))
    return sum(map(_jumps_about, values.T)) <= _MOST_WILD * len(cols) and not any(map(_are_candles, fours))


def _roughly(cell: str) -> float:
    """Parse a number well enough to compare it, by taking its last mark for the decimal one."""
    found = re.fullmatch(r"\D*?(-?)([\d.,]{0,30}?)(?:[.,](\d{1,30}))?\D*", cell)
    if not found or not re.search(r"\d", cell):
        return np.nan
    sign, whole, fraction = found.groups("0")
    return float(f"{sign}0{re.sub('[.,]', '', whole)}.{fraction}")


def _jumps_about(column: np.ndarray) -> bool:
    column = column[~np.isnan(column)]
    if len(column) < _LEAST_ROWS:
        return False
    return bool(np.median(abs(np.diff(column))) > _LARGEST_USUAL_MOVE * np.median(abs(column)))


def _are_candles(four: np.ndarray) -> bool:
    """Whether one column is the highest and one the lowest, and the other two keep changing places between them.

    The closes of four symbols, or the yields of four maturities, may keep one order too, but seldom cross.
    """
    four = four[~np.isnan(four).any(axis=1)]
    if len(four) < 2:
        return False
    high = (four == four.max(axis=1, keepdims=True)).mean(axis=0)
    low = (four == four.min(axis=1, keepdims=True)).mean(axis=0)
    is_narrow = np.median(np.ptp(four, axis=1)) <= _WIDEST_RANGE * abs(np.diff(four, axis=0)).mean()
    if min(high.max(), low.max()) < 0.9 or not is_narrow:
        return False
    body = np.delete(four, [high.argmax(), low.argmax()], axis=1)
    return bool((np.diff(np.sign(body[:, 0] - body[:, 1])) != 0).mean() > 0.25)
