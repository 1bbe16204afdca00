"""How much wider the next return is after a market has been closed, since news does not stop on a holiday.

Shapes: `...` any leading axes, N candles, T history, S steps.
"""

from collections.abc import Sequence

import numpy as np

from lmtrain.kline.calendar import DAY

# The factor on a candle's size after 0 to 3 closed days, beyond what a model expects at that time of the week. Two are
# an ordinary weekend, which it has learnt. After more than three, the variance grows with the days.
USUAL_FACTORS = (1.0, 1.0, 1.0, 1.15)
_LONGEST = 30  # closed days. A longer hole is more likely one in the file.
_PRIOR = 50  # the outcomes at which a measured factor counts for half, beside the usual one


def closed_days(pauses: np.ndarray, period: np.ndarray | int) -> np.ndarray:
    """Return the days that each pause between candles skips, or the weeks of weekly ones. Both are in microseconds."""
    return np.rint((pauses - period) / np.maximum(period, DAY)).clip(0, _LONGEST).astype(int)


def closed_before_steps(times_BT: np.ndarray, steps: int) -> np.ndarray:
    """Return `closed_days` (B, S) for the steps that end each row of times."""
    pauses_BT = np.diff(times_BT.astype("datetime64[us]").view(np.int64))
    return closed_days(pauses_BT[:, -steps:], np.median(pauses_BT[:, :-steps], axis=1, keepdims=True))


def pause_factors(closed: np.ndarray, factors: Sequence[float] = USUAL_FACTORS) -> np.ndarray:
    last = len(factors) - 1
    return np.take(factors, closed, mode="clip") * np.sqrt(closed.clip(min=last) / last)


def fit_factors(closed_N: np.ndarray, errors_N: np.ndarray) -> list[float]:
    """Compare the spread of one step's scaled errors after each pause with their spread after none."""
    squares_N = (errors_N / pause_factors(closed_N)).clip(-6, 6) ** 2
    kinds_N = closed_N.clip(max=len(USUAL_FACTORS) - 1)
    plain = squares_N[kinds_N == 0].mean() if squares_N[kinds_N == 0].any() else 1.0
    totals, counts = (np.bincount(kinds_N, terms, len(USUAL_FACTORS)) for terms in (squares_N / plain, None))
    factors = np.array(USUAL_FACTORS) * np.sqrt((totals + _PRIOR) / (counts + _PRIOR))
    return factors.clip(min=1).round(3).tolist()
