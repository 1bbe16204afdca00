"""Which candles a model has seen: by their times, and by marks that know a series again under another name."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.kline.candles import PRICES

log = logging.getLogger(__name__)

Periods = list[list[str]]  # each one's first and last time, on the market's clock
_MARKED_CANDLES = 512  # of a split


def period_of(candles: pd.DataFrame) -> list[str]:
    return [str(candles["timestamps"].min()), str(candles["timestamps"].max())]


def within(times: pd.Series, periods: Periods) -> np.ndarray:
    times = times.dt.tz_localize(None)
    return np.any([np.zeros(len(times), bool), *(times.between(first, last) for first, last in periods)], axis=0)


def warn_of_overlap(which: str, times: pd.Series, periods: Periods) -> None:
    """By time alone, whatever the symbol: names change, and markets move together."""
    if count := within(times, periods).sum():
        log.warning(f"{count:,} of {which} candles date from a period that the model trains on, which can flatter it.")


def marks_of(splits: Iterable[pd.DataFrame]) -> str:
    """Hashes of every symbol and of some candles. The lowest hashes are a sample that any copy of a file shares."""
    marks = []
    for candles in splits:
        of_candles = _hashes(candles[PRICES].astype(np.float32))
        lowest = np.partition(of_candles, min(_MARKED_CANDLES, len(of_candles)) - 1)[:_MARKED_CANDLES]
        marks += [*lowest, *_hashes(candles["symbol"].drop_duplicates())]
    return " ".join(f"{mark:x}" for mark in sorted({*marks}))


def joined(record: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """The part of a data record that grows when a model builds on another."""
    marks = {mark for one in (record, earlier) for mark in one.get("marks", "").split()}
    periods = dict.fromkeys(tuple(period) for one in (record, earlier) for period in one.get("trained_on", []))
    return {"trained_on": [*map(list, periods)], "marks": " ".join(sorted(marks))}


def seen(candles: pd.DataFrame, marks: str, periods: Periods) -> np.ndarray:
    """Whether each candle lies in one of the periods, and belongs to a series that bears one of the marks."""
    known = np.array([int(mark, 16) for mark in marks.split()], np.uint64)
    marked = np.isin(_hashes(candles[PRICES].astype(np.float32)), known) | np.isin(_hashes(candles["symbol"]), known)
    return candles["symbol"].isin(candles["symbol"][marked].unique()).to_numpy() & within(
        candles["timestamps"], periods
    )


def _hashes(rows: pd.DataFrame | pd.Series) -> np.ndarray:
    return pd.util.hash_pandas_object(rows, index=False).to_numpy() >> 16
