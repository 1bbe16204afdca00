"""What a quant would use instead: GARCH and seasonal HAR, fitted to each symbol's own past.

A rival takes one symbol's moves, of which it may learn from the first `known`, and forecasts from later origins.
Shapes: N candles, B origins, Q levels, S steps.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

MOST_PAST = 100_000  # candles
TITLES = {"random_walk": "a random walk", "garch": "GARCH", "har": "seasonal HAR"}
_HAR_SPANS = (1, 5, 24, 90)
_SIMULATIONS = 4000
_MOST_ZEROS = 0.1  # the share of returns of 0 up to which Student's t is fitted


class Series(NamedTuple):
    moves_N4: np.ndarray
    hours_N: np.ndarray
    known: int

    @property
    def returns_N(self) -> np.ndarray:
        return self.moves_N4[:, :2].sum(1)


class Spread(NamedTuple):
    """The distribution of the log return up to each step: a deviation times a sample of standardised returns."""

    deviations_BS: np.ndarray
    sample_NS: np.ndarray


def least_past(steps: int) -> int:
    """Return the fewest candles to fit a rival to. With fewer it would be too easy to beat."""
    return max(200, 5 * steps)


def garch(series: Series, origins: np.ndarray, steps: int) -> Spread:
    """GARCH(1,1) with Student's t and no drift, as `arch` fits it. Simulation gives the shape of a sum of steps.

    Many returns of 0 would draw Student's likelihood to a variance of 0. A normal one is then fitted, which estimates
    the variance whatever the shape, and the shocks are drawn from its residuals.
    """
    from arch import arch_model  # slow to import

    unit = series.returns_N[: series.known].std()
    is_sticky = (abs(series.returns_N[: series.known]) < 1e-9 * unit).mean() > _MOST_ZEROS
    model = arch_model(series.returns_N / unit, mean="Zero", dist="normal" if is_sticky else "t", rescale=False)
    with warnings.catch_warnings(action="ignore"):  # of an optimiser that stops short on a flat likelihood
        fitted = model.fit(last_obs=series.known, disp="off", show_warning=False)
    omega, alpha, beta = fitted.params.iloc[:3]
    variances_B = np.asarray(model.fix(fitted.params).conditional_volatility)[origins + 1] ** 2

    def expected(variances: np.ndarray) -> np.ndarray:
        decay_S = (alpha + beta) ** np.arange(steps)
        return (variances[:, None] * decay_S + omega * (decay_S.cumsum() - decay_S)).cumsum(1) ** 0.5

    rng = np.random.default_rng(0)
    if is_sticky:
        shocks_NS = rng.choice(np.asarray(fitted.std_resid)[: series.known], (_SIMULATIONS, steps))
    else:
        nu = fitted.params["nu"]
        shocks_NS = rng.standard_t(nu, (_SIMULATIONS, steps)) * ((nu - 2) / nu) ** 0.5
    variance = usual = np.median(fitted.conditional_volatility[: series.known], keepdims=True) ** 2
    for shocks_N in shocks_NS.T:
        shocks_N *= variance**0.5
        variance = omega + alpha * shocks_N**2 + beta * variance
    sample_NS = shocks_NS.cumsum(1) / expected(usual)
    return Spread(unit * expected(variances_B), np.concatenate([sample_NS, -sample_NS]))


def har(series: Series, origins: np.ndarray, steps: int) -> Spread:
    """Corsi's HAR (2009) on the logs of squared ranges, with a factor for each hour of the day."""
    ranges_N = abs(series.moves_N4[:, 1:]).sum(1)
    variances_N = (ranges_N if ranges_N[: series.known].any() else series.returns_N) ** 2  # closes alone have no range
    past = pd.Series(variances_N[: series.known])
    of_hour = (past.groupby(series.hours_N[: series.known]).mean() / past.mean()).clip(lower=0.01)
    factors_N = of_hour.reindex(range(24), fill_value=1.0).to_numpy()[series.hours_N]
    plain = pd.Series(variances_N / factors_N + past[past > 0].median() / 100)  # a flat candle has no logarithm
    means = [np.log(plain.rolling(span, min_periods=1).mean()) for span in _HAR_SPANS]
    inputs_N5 = np.column_stack([np.ones(len(plain)), *means])

    def coming(values_N: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return values_N[rows[:, None] + np.arange(1, steps + 1)].cumsum(1)

    rows = np.arange(_HAR_SPANS[2], series.known - steps)
    rows = rows[:: 1 + len(rows) * steps // 2**21]
    targets_NS = np.log(coming(plain.to_numpy(), rows) / np.arange(1, steps + 1))
    weights_5S = np.linalg.lstsq(inputs_N5[rows], targets_NS)[0]

    def deviations(rows: np.ndarray) -> np.ndarray:
        return (np.exp(inputs_N5[rows] @ weights_5S) * coming(factors_N, rows)) ** 0.5

    return Spread(deviations(origins), coming(series.returns_N, rows) / deviations(rows))


RIVALS: dict[str, Callable[[Series, np.ndarray, int], Spread]] = {"garch": garch, "har": har}
