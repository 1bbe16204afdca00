"""From the network's scale and drift to a distribution: how much drift to believe, and the shape of the errors.

Shapes: N origins, S steps, K knots. Returns and drifts are in units of the network's scale.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from lmtrain.kline.forecasting.distributions import LEAST_DRIFT, normal_quantiles

_LOWER = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25]
KNOTS = np.array([*_LOWER, 0.5, *(1 - level for level in reversed(_LOWER))])  # the levels at which a shape is stored
_NORMAL_KNOTS = normal_quantiles(KNOTS)

_SURE = 3.0  # standard errors, from which a drift starts to count. The same candles chose the checkpoint.
_BLOCKS = 32
_SKEW_PRIOR, _TAIL_PRIOR = 3000, 30  # the independent outcomes at which a skew, or the tails, are half believed


class Errors(NamedTuple):
    """What the network said at some origins, oldest first, and what came."""

    drifts_NS: np.ndarray
    returns_NS: np.ndarray


@dataclass(frozen=True)
class Calibration:
    drifts: list[float]  # the share of the network's drift that is kept, at each step
    shapes: list[list[float]]  # the quantiles of the remaining error at the knots, for each step
    step_deviation: float  # of one candle's return, with no drift taken out; it serves past the last step

    @classmethod
    def normal(cls, steps: int) -> Self:
        """Stand in for the calibration of a run that has not ended."""
        return cls([LEAST_DRIFT] * steps, [_NORMAL_KNOTS.tolist()] * steps, 1.0)

    @classmethod
    def fit(cls, seen: Errors, held_out: Errors) -> Self:
        """Fit the drift to held-out origins alone. The shapes take all, as one regime is a poor guide to the next."""
        return replace(cls.normal(1), drifts=_believed_drifts(held_out).round(3).tolist()).refit(seen)

    def refit(self, errors: Errors, weight: float = 1.0) -> Self:
        """Move the shapes by `weight` towards those of the errors, and keep the drifts."""
        held_S = np.arange(errors.returns_NS.shape[1])  # a fine-tune may have kept those of another horizon
        drifts_S, old_SK = (np.take(one, held_S, axis=0, mode="clip") for one in (self.drifts, self.shapes))
        left_NS = errors.returns_NS - drifts_S * errors.drifts_NS
        shapes_KS = np.quantile(left_NS, KNOTS, axis=0)
        outcomes_S = len(left_NS) / np.arange(1, left_NS.shape[1] + 1)
        even_KS = (shapes_KS - shapes_KS[::-1]) / 2
        normal_KS = _NORMAL_KNOTS[:, None] * left_NS.std(0)
        shapes_KS += (even_KS - shapes_KS) * _SKEW_PRIOR / (outcomes_S + _SKEW_PRIOR)
        shapes_KS += (normal_KS - shapes_KS) * _TAIL_PRIOR / (outcomes_S + _TAIL_PRIOR)
        shapes_SK = weight * shapes_KS.T + (1 - weight) * old_SK
        deviation = weight * errors.returns_NS[:, 0].std() + (1 - weight) * self.step_deviation
        return type(self)(drifts_S.tolist(), shapes_SK.round(4).tolist(), round(float(deviation), 4))

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the error's quantiles (levels, S). Between knots they follow a normal distribution's curve."""
        scores = normal_quantiles(levels)
        return np.stack([np.interp(scores, _NORMAL_KNOTS, shape) for shape in self.shapes], -1)


def _believed_drifts(errors: Errors) -> np.ndarray:
    """Regress the returns on the drifts, and shrink each step's slope by its doubt, which blocks of time measure."""
    drifts_NS, returns_NS = errors
    steps = drifts_NS.shape[1]
    blocks = min(_BLOCKS, len(drifts_NS) // (2 * steps))
    if blocks < 4:
        return np.full(steps, LEAST_DRIFT)
    products, squares = (
        np.stack([block.sum(0) for block in np.array_split(terms_NS, blocks)])
        for terms_NS in (drifts_NS * returns_NS.clip(-8, 8), drifts_NS**2 + 1e-12)
    )
    slopes_S = products.sum(0) / squares.sum(0)
    variances_S = (products - slopes_S * squares).var(0, ddof=1) * blocks / squares.sum(0) ** 2
    return (slopes_S * (1 - _SURE**2 * variances_S / (slopes_S**2 + 1e-12)).clip(min=0)).clip(LEAST_DRIFT, 1)
