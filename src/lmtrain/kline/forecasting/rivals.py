"""What a quant would use instead: GARCH and seasonal HAR, fitted to each symbol's own past.

A rival takes one symbol's moves, of which it may learn from the first `known`, and forecasts from later origins.
Shapes: N candles, B origins, Q levels, S steps, F inputs.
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
_SHOCKS = 40_000
_RIDGE = 20  # candles' worth of belief that a covariate says nothing
_MOST_ZEROS = 0.1  # the share of returns of 0 up to which Student's t is fitted


class Series(NamedTuple):
    moves_N4: np.ndarray
    hours_N: np.ndarray
    known: int
    events_N: np.ndarray | float = 1.0  # the factors of known events, as the model has learnt them
    features_NF: np.ndarray | None = None  # of covariates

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


class Garch(NamedTuple):
    """A fitted model. Its parameters are for returns in units of `unit`."""

    unit: float
    parameters: pd.Series
    deviations_N: np.ndarray  # of each return, from those before it
    residuals_N: np.ndarray | None  # standardised, where they stand in for Student's t

    def shocks(self) -> np.ndarray:
        """Return equally likely shocks with a variance of 1."""
        from scipy.special import stdtrit  # slow to import

        if self.residuals_N is not None:
            return self.residuals_N
        nu = self.parameters["nu"]
        return stdtrit(nu, (np.arange(_SHOCKS) + 0.5) / _SHOCKS) * ((nu - 2) / nu) ** 0.5


def fit_garch(returns_N: np.ndarray, known: int, asymmetric: bool = False) -> Garch:
    """Fit GARCH(1,1) with Student's t and no drift to the first `known` returns, as `arch` does.

    Many returns of 0 would draw Student's likelihood to a variance of 0. A normal one is then fitted, which estimates
    the variance whatever the shape, and the shocks are its residuals.
    """
    from arch import arch_model  # slow to import

    unit = returns_N[:known].std()
    is_sticky = (abs(returns_N[:known]) < 1e-9 * unit).mean() > _MOST_ZEROS
    model = arch_model(
        returns_N / unit, mean="Zero", o=int(asymmetric), dist="normal" if is_sticky else "t", rescale=False
    )
    with warnings.catch_warnings(action="ignore"):  # of an optimiser that stops short on a flat likelihood
        fitted = model.fit(last_obs=known, disp="off", show_warning=False)
    deviations_N = unit * np.asarray(model.fix(fitted.params).conditional_volatility)
    return Garch(unit, fitted.params, deviations_N, np.asarray(fitted.std_resid)[:known] if is_sticky else None)


def garch(series: Series, origins: np.ndarray, steps: int) -> Spread:
    """GARCH(1,1) with Student's t. Simulation gives the shape of a sum of steps."""
    fitted = fit_garch(series.returns_N, series.known)
    omega, alpha, beta = fitted.parameters.iloc[:3]
    variances_N = (fitted.deviations_N / fitted.unit) ** 2

    def expected(variances: np.ndarray) -> np.ndarray:
        decay_S = (alpha + beta) ** np.arange(steps)
        return (variances[:, None] * decay_S + omega * (decay_S.cumsum() - decay_S)).cumsum(1) ** 0.5

    shocks_NS = np.random.default_rng(0).choice(fitted.shocks(), (_SIMULATIONS, steps))
    variance = usual = np.median(variances_N[: series.known], keepdims=True)
    for shocks_N in shocks_NS.T:
        shocks_N *= variance**0.5
        variance = omega + alpha * shocks_N**2 + beta * variance
    sample_NS = shocks_NS.cumsum(1) / expected(usual)
    return Spread(fitted.unit * expected(variances_N[origins + 1]), np.concatenate([sample_NS, -sample_NS]))


def har(series: Series, origins: np.ndarray, steps: int) -> Spread:
    """Corsi's HAR (2009) on the logs of squared ranges, with a factor for each hour of the day.

    It gets what the model gets: events as further factors, and covariates as further inputs.
    """
    ranges_N = abs(series.moves_N4[:, 1:]).sum(1)
    variances_N = (ranges_N if ranges_N[: series.known].any() else series.returns_N) ** 2  # closes alone have no range
    variances_N = variances_N / series.events_N**2
    past = pd.Series(variances_N[: series.known])
    of_hour = (past.groupby(series.hours_N[: series.known]).mean() / past.mean()).clip(lower=0.01)
    factors_N = of_hour.reindex(range(24), fill_value=1.0).to_numpy()[series.hours_N]
    plain = pd.Series(variances_N / factors_N + past[past > 0].median() / 100)  # a flat candle has no logarithm
    means = [np.log(plain.rolling(span, min_periods=1).mean()) for span in _HAR_SPANS]
    features_NF = np.zeros((len(plain), 0)) if series.features_NF is None else series.features_NF
    inputs_NF = np.column_stack([np.ones(len(plain)), *means, features_NF])

    def coming(values_N: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return values_N[rows[:, None] + np.arange(1, steps + 1)].cumsum(1)

    rows = np.arange(_HAR_SPANS[2], series.known - steps)
    rows = rows[:: 1 + len(rows) * steps // 2**21]
    targets_NS = np.log(coming(plain.to_numpy(), rows) / np.arange(1, steps + 1))
    prior_FF = _RIDGE**0.5 * np.eye(inputs_NF.shape[1])[1 + len(means) :]  # as further rows, whose targets are 0
    weights_FS = np.linalg.lstsq(
        np.vstack([inputs_NF[rows], prior_FF]), np.pad(targets_NS, ((0, len(prior_FF)), (0, 0)))
    )[0]

    def deviations(rows: np.ndarray) -> np.ndarray:
        return (np.exp(inputs_NF[rows] @ weights_FS) * coming(factors_N * series.events_N**2, rows)) ** 0.5

    return Spread(deviations(origins), coming(series.returns_N, rows) / deviations(rows))


RIVALS: dict[str, Callable[[Series, np.ndarray, int], Spread]] = {"garch": garch, "har": har}
