"""Guarding against leakage: which candles a model has seen, by their times and by hashes that survive a renaming."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.kline.candles import PRICES

log = logging.getLogger(__name__)

Periods = list[list[str]]  # each one's first and last time, on the market's clock
_HASHED_CANDLES = 512  # of a split


def period_of(candles: pd.DataFrame) -> list[str]:
    return [str(candles["timestamps"].min()), str(candles["timestamps"].max())]


def is_within(times: pd.Series, periods: Periods) -> np.ndarray:
    times = times.dt.tz_localize(None)
    return np.any([np.zeros(len(times), bool), *(times.between(first, last) for first, last in periods)], axis=0)


def warn_of_overlap(which: str, times: pd.Series, periods: Periods) -> None:
    """Warn of scored candles from a training period, whatever their symbol: markets move together."""
    if count := is_within(times, periods).sum():
        log.warning(f"{count:,} of {which} candles date from a period that the model trains on, which can flatter it.")


def fingerprint_series(splits: Iterable[pd.DataFrame]) -> str:
    """Hash every symbol and some candles. The lowest hashes are a sample that any copy of a file shares."""
    hashes = []
    for candles in splits:
        of_candles = _hashes(candles[PRICES].astype(np.float32))
        lowest = np.partition(of_candles, min(_HASHED_CANDLES, len(of_candles)) - 1)[:_HASHED_CANDLES]
        hashes += [*lowest, *_hashes(candles["symbol"].drop_duplicates())]
    return " ".join(f"{one:x}" for one in sorted({*hashes}))


def merge_seen(record: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Combine the periods and fingerprints in two data records, for a model that builds on another."""
    hashes = {text for one in (record, earlier) for text in one.get("marks", "").split()}  # the stored name
    periods = dict.fromkeys(tuple(period) for one in (record, earlier) for period in one.get("trained_on", []))
    return {"trained_on": [*map(list, periods)], "marks": " ".join(sorted(hashes))}


def was_seen(candles: pd.DataFrame, hashes: str, periods: Periods) -> np.ndarray:
    """Whether each candle lies in one of the periods, and belongs to a series with one of the fingerprints."""
    known = np.array([int(one, 16) for one in hashes.split()], np.uint64)
    is_known = np.isin(_hashes(candles[PRICES].astype(np.float32)), known) | np.isin(_hashes(candles["symbol"]), known)
    in_known_series = candles["symbol"].isin(candles["symbol"][is_known].unique()).to_numpy()
    return in_known_series & is_within(candles["timestamps"], periods)


def _hashes(rows: pd.DataFrame | pd.Series) -> np.ndarray:
    return pd.util.hash_pandas_object(rows, index=False).to_numpy() >> 16
