"""Guarding against leakage: which candles a model has seen, by their times and by hashes that survive a renaming."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.kline.candles import PRICES
from lmtrain.kline.candles.adjusting import FACTOR, as_traded

log = logging.getLogger(__name__)

Periods = list[list[str]]  # each one's first and last time, on the market's clock
_HASHED_CANDLES = 512  # of a split


def period_of(candles: pd.DataFrame) -> list[str]:
    times = candles["timestamps"].dt.tz_localize(None)
    return [str(times.min()), str(times.max())]


def trained_periods(record: Mapping[str, Any]) -> Periods:
    """Return the periods in a data record, of whichever series."""
    return [period for one in (record, *record.get("updates", [])) for period in one.get("trained_on", [])]


def is_within(times: pd.Series, periods: Periods) -> np.ndarray:
    times = times.dt.tz_localize(None)
    is_inside = np.zeros(len(times), bool)
    for first, last in periods:
        is_inside |= times.between(first, last).to_numpy()
    return is_inside


def warn_of_overlap(which: str, times: pd.Series, periods: Periods) -> None:
    """Warn of scored candles from a training period, whatever their symbol: markets move together."""
    count = is_within(times, periods).sum()
    if count:
        log.warning(f"{count:,} of {which} candles date from a period that the model trains on, which can flatter it.")


def fingerprint_series(splits: Iterable[pd.DataFrame]) -> str:
    """Hash every symbol and some candles. The lowest hashes are a sample that any copy of a file shares.

    A data record holds the result as `marks`.
    """
    hashes = []
    for candles in splits:
        for of_candles in _price_hashes(candles):
            hashes += [*np.partition(of_candles, min(_HASHED_CANDLES, len(of_candles)) - 1)[:_HASHED_CANDLES]]
        hashes += [*_hashes(candles["symbol"].drop_duplicates())]
    return " ".join(f"{one:x}" for one in sorted(set(hashes)))


def merge_seen(record: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Combine the periods and fingerprints in two data records, for a model that builds on another."""
    hashes = {text for one in (record, earlier) for text in one.get("marks", "").split()}
    periods = dict.fromkeys(tuple(period) for one in (record, earlier) for period in one.get("trained_on", []))
    merged = {"trained_on": [list(period) for period in periods], "marks": " ".join(sorted(hashes))}
    own_updates = record.get("updates", [])
    updates = own_updates + [update for update in earlier.get("updates", []) if update not in own_updates]
    if updates:
        merged["updates"] = updates
    return merged


def with_update(record: dict[str, Any], candles: pd.DataFrame) -> dict[str, Any]:
    """Add what an update has learnt. It keeps its own fingerprints, for it may hold only some of the series."""
    learnt = {"trained_on": [period_of(candles)], "marks": fingerprint_series([candles])}
    return record | {"updates": [*record.get("updates", []), learnt]}


def was_trained_on(candles: pd.DataFrame, record: Mapping[str, Any]) -> np.ndarray:
    """Whether each candle lies in a period of training or of an update, and belongs to one of that period's series."""
    of_prices = _price_hashes(candles)
    of_symbols = _hashes(candles["symbol"])
    is_seen = np.zeros(len(candles), bool)
    for one in (record, *record.get("updates", [])):
        known = np.array([int(text, 16) for text in one.get("marks", "").split()], np.uint64)
        series = np.unique(of_symbols[np.isin(of_prices, known).any(0) | np.isin(of_symbols, known)])
        is_seen |= np.isin(of_symbols, series) & is_within(candles["timestamps"], one.get("trained_on", []))
    return is_seen


def _price_hashes(candles: pd.DataFrame) -> np.ndarray:
    """Hash adjusted candles as they were traded too, because each later dividend changes all their prices."""
    forms = [candles[PRICES], as_traded(candles)] if FACTOR in candles else [candles[PRICES]]
    return np.stack([_hashes(prices.astype(np.float32)) for prices in forms])


def _hashes(rows: pd.DataFrame | pd.Series) -> np.ndarray:
    return pd.util.hash_pandas_object(rows, index=False).to_numpy() >> 16
