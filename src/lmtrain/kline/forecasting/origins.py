"""Which candles a forecast may be scored from."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.core.batches import evenly_spaced
from lmtrain.errors import UserError
from lmtrain.kline import leakage
from lmtrain.kline.calendar import to_dates, usual_period
from lmtrain.kline.splits import Period, longest_symbol

log = logging.getLogger(__name__)

MIN_DATES = 24  # the fewest that give a verdict its interval, however many symbols share them


def possible_origins(candles: pd.DataFrame, history: int, steps: int, excluded: np.ndarray | None = None) -> np.ndarray:
    """Return the rows that have a whole history up to them and all outcomes after, with none excluded."""
    by_symbol = candles.groupby("symbol", sort=False)
    rows = np.flatnonzero((by_symbol.cumcount() >= history - 1) & (by_symbol.cumcount(ascending=False) >= steps))
    if excluded is None:
        return rows
    excluded_before = np.concatenate([[0], excluded.cumsum()])
    return rows[excluded_before[rows + steps + 1] == excluded_before[rows]]


def spread(origins: np.ndarray, count: int) -> np.ndarray:
    return origins[evenly_spaced(len(origins), count)]


def was_seen(period: Period, record: Mapping[str, Any]) -> np.ndarray:
    """Whether training or validation has seen each candle. Validation's own split is scored for want of another."""
    if period.name != "val" and "validated_on" in record:
        record = {**record, "trained_on": [*record["trained_on"], record["validated_on"]]}
    return leakage.was_trained_on(period.candles, record)


def unseen_origins(period: Period, record: Mapping[str, Any], history: int, steps: int) -> np.ndarray:
    """Return the period's origins that the model of this data record has not seen, or refuse if there is none."""
    candles = period.candles
    possible = possible_origins(candles, history, steps, period.is_history)
    if not len(possible):
        raise UserError(
            f"There are too few candles to evaluate on: {longest_symbol(candles[~period.is_history]):,} of one symbol, "
            f"and an origin needs {history} of history and {steps} after it. Give more, or lower --horizon or "
            "--lookback."
        )
    if period.name == "val":
        log.warning("There is no test split. The validation split chose this model and its bands, and flatters both.")
    origins = possible_origins(candles, history, steps, period.is_history | was_seen(period, record))
    if not len(origins):
        latest = max(last for _, last in [*leakage.trained_periods(record), record.get("validated_on", ["", ""])])
        raise UserError(
            "This model, or one that it builds on, was trained or validated on these candles, so no origin is "
            f"left to evaluate on. Give candles from after {latest}."
        )
    if left_out := len(possible) - len(origins):
        log.warning(f"Left out {left_out:,} of {len(possible):,} origins, which training or validation has seen.")
    leakage.warn_of_overlap("the scored", candles["timestamps"].iloc[origins], leakage.trained_periods(record))
    return origins


def after_all_seen(period: Period, record: Mapping[str, Any], origins: np.ndarray) -> np.ndarray:
    """Keep the origins after the last candle that the model has seen, so that no position is held through those."""
    times = period.candles["timestamps"]
    latest = times[was_seen(period, record)].max()
    is_earlier = (times.iloc[origins] <= latest).to_numpy()
    if is_earlier.all():
        raise UserError(f"This model was trained or validated on these candles up to {latest}. Give later ones.")
    if is_earlier.any():
        log.warning(f"The backtest starts after {latest}, the last of these candles that the model has seen.")
    return origins[~is_earlier]


def number_dates(candles: pd.DataFrame, origins: np.ndarray) -> np.ndarray:
    """Return the number of each origin's date, from 0 for the oldest."""
    return to_dates(candles["timestamps"].iloc[origins], usual_period(candles)).factorize(sort=True)[0]


def by_date(candles: pd.DataFrame, origins: np.ndarray, stride: int | None, most: int) -> tuple[np.ndarray, int]:
    """Keep the origins of every `stride`-th date, so that all symbols share them. Return the stride too."""
    date_numbers = number_dates(candles, origins)
    stride = stride or max(1, min(math.ceil(len(origins) / most), len(np.unique(date_numbers)) // min(most, MIN_DATES)))
    return origins[date_numbers % stride == 0], stride
