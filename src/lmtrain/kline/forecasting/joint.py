"""Shocks that move symbols together as they have lately moved: a Student's t copula on their rank correlations.

Shapes: D recent dates, M symbols, K factors, N draws, S steps.
"""

import logging

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import on_the_clock, to_dates, usual_period

log = logging.getLogger(__name__)

RECENT = 150  # candles
LEAST_DRAWS = 100  # however few paths are asked for, because ranks among fewer say little
_FREEDOM = 8  # of Student's t. Markets fall together more often than a normal copula allows.


def returns_by_date(candles: pd.DataFrame) -> pd.DataFrame:
    """Return the returns with a column for each symbol."""
    dates = pd.DatetimeIndex(on_the_clock(to_dates(candles["timestamps"], usual_period(candles))))
    returns = candles["close"] / candles.groupby("symbol", sort=False)["close"].shift() - 1
    return returns.groupby([dates, candles["symbol"].to_numpy()]).last().unstack()


def warn_if_apart(returns: pd.DataFrame) -> None:
    shares = returns.tail(RECENT).notna().mean()
    if apart := [*shares.index[shares < 0.5]]:
        log.warning(
            f"{', '.join(apart[:8])} had a candle at under half of the recent times, so the paths understate how "
            "much they move with the other symbols."
        )


def joint_shocks(returns: pd.DataFrame, draws: int, steps: int, seed: int) -> np.ndarray:
    """Return shocks (M, N, S) for the columns of `returns`, which rank together as its last rows do."""
    recent = returns.tail(RECENT)
    scores_DM = (recent.rank() - (recent.count() + 1) / 2).fillna(0).to_numpy()
    scores_DM = scores_DM / np.linalg.norm(scores_DM, axis=0).clip(min=1e-9)
    _, strengths_K, directions_KM = np.linalg.svd(scores_DM, full_matrices=False)
    loadings_KM = strengths_K[:, None] * directions_KM
    loadings_KM *= np.where(loadings_KM[:, :1] < 0, -1, 1)  # a singular vector's sign is up to rounding

    rng = np.random.default_rng(seed)
    totals_SNK = rng.normal(size=(steps, draws, len(strengths_K))).cumsum(0)
    # A hundred draws correlate by a chance 0.1, so the strongest factors are made exactly uncorrelated at each step.
    leading_SNK = totals_SNK[..., : draws // 4]
    left, _, right = np.linalg.svd(leading_SNK - leading_SNK.mean(1, keepdims=True), full_matrices=False)
    leading_SNK[:] = left @ right * np.sqrt(draws * np.arange(1, steps + 1))[:, None, None]
    shocks_MNS = (np.diff(totals_SNK, axis=0, prepend=0) @ loadings_KM).T
    is_flat_M = ~scores_DM.any(0)
    shocks_MNS[is_flat_M] = rng.normal(size=shocks_MNS[is_flat_M].shape)
    return shocks_MNS * np.sqrt(_FREEDOM / rng.chisquare(_FREEDOM, (draws, 1)))
