"""The tests that a risk desk applies to value at risk and expected shortfall.

Each takes counts or means, so it can be checked by hand. A p-value under 0.05 rejects the model.
"""

import math

import numpy as np

BASEL_ORIGINS = 250
_ZONES = {"green": 0.95, "yellow": 0.9999}  # the probability of at most so many breaches, under which each zone holds
# The squared coefficient of variation of the losses beyond the 97.5% quantile, as for Student's t with about 6 degrees.
_TAIL_VARIATION = 0.1


def kupiec(breaches: int, origins: int, level: float) -> float:
    """Return Kupiec's (1995) likelihood ratio for the share of breaches being `level`."""
    return 2 * (_log_likelihood(breaches, origins) - _log_likelihood(breaches, origins, level))


def christoffersen(before: np.ndarray, after: np.ndarray) -> float:
    """Return Christoffersen's (1998) likelihood ratio for a breach being no likelier right after another.

    The arguments say, for each two successive origins, whether the first and the second was breached.
    """
    apart = sum(_log_likelihood(int(part.sum()), len(part)) for part in (after[before], after[~before]))
    return 2 * (apart - _log_likelihood(int(after.sum()), len(after)))


def p_value(likelihood_ratio: float) -> float:
    """Both ratios follow a chi-squared distribution with one degree of freedom."""
    return math.erfc(math.sqrt(max(likelihood_ratio, 0) / 2))


def traffic_light(breaches: int, origins: int) -> str:
    """Return Basel's zone for a 99% value at risk. Of 250 origins, up to 4 breaches are green, and from 10 red."""
    from scipy.special import bdtr  # slow to import

    probability = bdtr(breaches, origins, 0.01) if breaches else 0
    return next((zone for zone, limit in _ZONES.items() if probability < limit), "red")


def shortfall_p_value(ratio: float, origins: float, level: float) -> float:
    """Return how often a right model has this ratio or more, which is 1 - Z2 of Acerbi and Szekely (2014).

    The number of breaches is binomial. Each one's loss over its expected shortfall is taken as gamma with a mean of 1,
    since their test hardly depends on the shape of the tail.
    """
    from scipy.special import bdtr, gammaincc  # slow to import

    if ratio <= 0:
        return 1.0
    counts = np.arange(min(round(origins), 50 + int(5 * level * origins)) + 1)
    probabilities = np.diff(bdtr(counts, round(origins), level))
    return float(probabilities @ gammaincc(counts[1:] / _TAIL_VARIATION, ratio * level * origins / _TAIL_VARIATION))


def _log_likelihood(hits: int, trials: int, probability: float | None = None) -> float:
    """Without a probability, take the share of hits."""
    if probability is None:
        probability = hits / max(trials, 1)
    return sum(
        count * math.log(share) for count, share in ((hits, probability), (trials - hits, 1 - probability)) if count
    )
