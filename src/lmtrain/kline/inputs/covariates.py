"""Covariates that are known up to the origin: how they are scaled and joined, and how they correct a forecast.

The correction is a ridge regression on what the network got wrong. It is kept only where it clearly helps on blocks of
time that it was not fitted to, so a column of noise changes nothing.

Shapes: N candles or origins, F features, S steps, K blocks.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import DAY
from lmtrain.kline.candles.cleaning import period
from lmtrain.kline.inputs.sessions import Sessions, ends_of_periods

FEATURES = 3  # of a covariate: its level, its distance from its recent level, and its distance from the usual
_WINDOW = 1024  # values, as many as give a symbol's usual volatility
_LEAST_VALUES = 20
_RECENT = 5  # values, as a half-life
_CLIP = 4

_BLOCKS = 20
_PENALTIES = (1.0, 0.1, 0.01, 0.001)  # for each origin
_SIGNIFICANT = 2.0  # standard errors


def scaled(values: pd.Series) -> np.ndarray:
    """Return the features (N, 3) of one series without gaps. Each depends on that value and earlier ones alone."""

    def standardised(series: pd.Series) -> pd.Series:
        past = series.rolling(_WINDOW, min_periods=_LEAST_VALUES)
        return ((series - past.mean()) / past.std()).where(past.max() > past.min(), 0)

    # Sizes are forecast as logarithms, and a positive series such as the VIX is skewed as they are.
    is_positive = values.rolling(_WINDOW, min_periods=1).min() > 0
    level = standardised(np.log(values.where(values > 0))).where(is_positive, standardised(values))
    level = level.fillna(0).clip(-_CLIP, _CLIP)
    return np.column_stack([level, level - level.ewm(halflife=_RECENT).mean(), level.abs() - 0.8])


def known_from(times_N: np.ndarray, sessions: Sessions) -> np.ndarray:
    """Return when each value of one series is known. A candle takes the values from before its close.

    A time is taken at its word. A date stands for a whole day, week or month, whose value is known once that is over.
    """
    distinct = np.unique(times_N)
    spacing = period(distinct, np.ones(max(0, len(distinct) - 1), bool)) or DAY
    if spacing < 0.9 * DAY:
        return times_N
    ends_N = ends_of_periods(times_N, spacing)
    if not (sessions.is_intraday or sessions.closes_before_america):
        ends_N -= DAY // 2  # a day's value goes with that day's candle
    return np.maximum.accumulate(np.where(times_N % DAY > 0, times_N, ends_N))


def as_of(known_N: np.ndarray, values_N: np.ndarray, closes: np.ndarray) -> np.ndarray:
    """Return the features of the latest value before each close, or zeros where there is none yet."""
    features_N3 = np.vstack([np.zeros(FEATURES), scaled(pd.Series(values_N))])
    return features_N3[known_N.searchsorted(closes)]


class Correction(NamedTuple):
    """What the covariates add to the log size of each step.

    `excess` is the network's own forecast over the usual size. It is an input too, because a covariate such as the VIX
    repeats much of what the network knows, and would otherwise count twice.
    """

    weights_SF: np.ndarray  # of the features, then of the excess, then of 1

    @classmethod
    def fit(cls, features_NF: np.ndarray, excess_NS: np.ndarray, surprises_NS: np.ndarray) -> Self:
        """Fit to origins in order of time. A surprise is the size that came, over the network's forecast of it."""
        steps = zip(excess_NS.T, surprises_NS.T, strict=True)
        return cls(np.stack([_fit_step(features_NF, excess_N, surprises_N) for excess_N, surprises_N in steps]))

    def __call__(self, features_NF: np.ndarray, excess_NS: np.ndarray) -> np.ndarray:
        """Return the terms (N, S). Past the fitted steps, the last one's fade."""
        steps_S = np.arange(excess_NS.shape[1])
        fading_S = (len(self.weights_SF) / (steps_S + 1)).clip(max=1)
        weights_SF = np.take(self.weights_SF, steps_S, axis=0, mode="clip") * fading_S[:, None]
        return features_NF @ weights_SF[:, :-2].T + excess_NS * weights_SF[:, -2] + weights_SF[:, -1]


def _fit_step(features_NF: np.ndarray, excess_N: np.ndarray, surprises_N: np.ndarray) -> np.ndarray:
    inputs_NF = np.column_stack([features_NF, excess_N, np.ones(len(excess_N))])
    targets_N = np.log(surprises_N).clip(-3, 3)
    none_F = np.zeros(inputs_NF.shape[1])
    if len(targets_N) < 5 * _BLOCKS:
        return none_F
    blocks = list(zip(np.array_split(inputs_NF, _BLOCKS), np.array_split(targets_N, _BLOCKS), strict=True))
    grams_KFF = np.stack([inputs.T @ inputs for inputs, _ in blocks])
    products_KF = np.stack([inputs.T @ targets for inputs, targets in blocks])

    def solve(gram_FF: np.ndarray, products_F: np.ndarray, penalty: float) -> np.ndarray:
        penalties_F = np.r_[np.full(features_NF.shape[1], penalty), _PENALTIES[-1], 0] * len(targets_N)
        return np.linalg.solve(gram_FF + np.diag(penalties_F), products_F)

    def held_out_errors(penalty: float) -> np.ndarray:
        errors = []
        for (inputs, targets), gram_FF, products_F in zip(blocks, grams_KFF, products_KF, strict=True):
            weights_F = solve(grams_KFF.sum(0) - gram_FF, products_KF.sum(0) - products_F, penalty)
            errors.append(np.square(targets - inputs @ weights_F).mean())
        return np.array(errors)

    without_K = held_out_errors(1e9)
    gains = {penalty: without_K - held_out_errors(penalty) for penalty in _PENALTIES}
    best = max(gains, key=lambda penalty: gains[penalty].mean())
    if gains[best].mean() <= _SIGNIFICANT * gains[best].std(ddof=1) / _BLOCKS**0.5:
        return none_F
    weights_F = solve(grams_KFF.sum(0), products_KF.sum(0), best)
    # The regression fits the mean of a logarithm, and the network forecasts the mean itself.
    weights_F[-1] += np.log(np.exp(targets_N - inputs_NF @ weights_F).mean() / np.exp(targets_N).mean())
    return weights_F
