"""Summaries and scores of a forecast that is given as equally likely closes.

Shapes: B origins, Q closes, S steps.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

PINBALL_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
LEAST_DRIFT = 0.05  # the share that a calibration keeps; not 0, which would leave no direction to score


def even_levels(count: int) -> np.ndarray:
    """Return the levels at which `quantiles` places that many sorted values."""
    return np.arange(1, count + 1) / (count + 1)


def normal_quantiles(levels: np.ndarray) -> np.ndarray:
    return np.array([NormalDist().inv_cdf(level) for level in levels])


def quantiles(values_BQS: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Return quantiles (levels, B, S) by Weibull's rule, which is unbiased however few values there are."""
    return np.quantile(values_BQS, levels, axis=1, method="weibull")


def shortfall(values_BQS: np.ndarray, level: float) -> np.ndarray:
    """Return the mean of the lowest `level` of the values."""
    return np.sort(values_BQS, axis=1)[:, : max(1, int(level * values_BQS.shape[1]))].mean(1)


def volatility(closes_BQS: np.ndarray, last_close_B1: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the log return up to each step, which is NaN if a price may not be positive."""
    with np.errstate(all="ignore"):
        return np.log(closes_BQS / last_close_B1[:, None]).std(1)


def crps(values_BQS: np.ndarray, outcomes_BS: np.ndarray) -> np.ndarray:
    """Return the continuous ranked probability score, which is a mean absolute error for distributions."""
    count = values_BQS.shape[1]
    ranks_Q1 = (2 * np.arange(count)[:, None] + 1 - count) / count
    return (abs(values_BQS - outcomes_BS[:, None]) - ranks_Q1 * np.sort(values_BQS, axis=1)).mean(1)


def pinball(quantiles_LBS: np.ndarray, outcomes_BS: np.ndarray) -> np.ndarray:
    """Return the mean pinball loss of the quantiles at `PINBALL_LEVELS`."""
    errors_LBS, levels_L11 = outcomes_BS - quantiles_LBS, np.array(PINBALL_LEVELS)[:, None, None]
    return np.maximum(levels_L11 * errors_LBS, (levels_L11 - 1) * errors_LBS).mean(0)


def walk_deviation(history_BTC: np.ndarray, steps: int, is_left_out_BT: np.ndarray | None = None) -> np.ndarray:
    """Return the standard deviation (B, S) of a random walk with the history's volatility."""
    changes_BT = np.diff(history_BTC[..., 3]) * (1 if is_left_out_BT is None else ~is_left_out_BT[:, 1:])
    return np.sqrt(np.square(changes_BT).mean(1, keepdims=True) * np.arange(1, steps + 1))


def ranks(values_BQS: np.ndarray) -> np.ndarray:
    """Return each value's place, from 0, among those of its origin and step."""
    return values_BQS.argsort(axis=1, kind="stable").argsort(axis=1)


def in_order_of(template_BQS: np.ndarray, values_BQS: np.ndarray) -> np.ndarray:
    """Deal out each step's values so that they rank as the template's do (the Schaake shuffle)."""
    return np.take_along_axis(np.sort(values_BQS, axis=1), ranks(template_BQS), axis=1)
