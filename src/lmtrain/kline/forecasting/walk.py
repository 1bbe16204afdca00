"""Walking forward: forecasts from many past origins, the model's and its rivals', beside what came.

Shapes: B origins, Q equally likely closes, S steps.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
import torch

from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecasting import distributions, rivals
from lmtrain.kline.forecasting.distributions import PINBALL_LEVELS, even_levels, normal_quantiles, quantiles
from lmtrain.kline.forecasting.forecaster import Batch, Forecaster
from lmtrain.kline.forecasting.moves import is_jump, symbol_rows, to_moves

Columns = dict[str, np.ndarray]  # each (B, S)

_LEVELS = even_levels(199)  # at which a rival gives its closes
_AT_ONCE = 2**13  # a rival's origins times steps


def walk_forward(
    forecaster: Forecaster, candles: pd.DataFrame, origins: np.ndarray, steps: int, names: Collection[str]
) -> pd.DataFrame:
    """Return a row for each origin and step, with the forecast of close, the outcome, and each contender's scores.

    The random walk always runs, and `names` are those of the other rivals.
    """
    batches = forecaster.forecast(candles, origins, steps)
    table = pd.concat([_own_rows(batch, candles, forecaster) for batch in batches])
    table = table.sort_index(kind="stable")
    for name in names:
        parts = []
        for rows, columns in _rival_scores(name, candles, origins, steps):
            index = np.searchsorted(origins, rows)[:, None] * steps + np.arange(steps)
            parts.append(pd.DataFrame({f"{name}_{key}": one.ravel() for key, one in columns.items()}, index.ravel()))
            forecaster.after_batch()
        table = table.reset_index(drop=True).join(pd.concat(parts)) if parts else table
    return table.reset_index(drop=True)


def _own_rows(batch: Batch, candles: pd.DataFrame, forecaster: Forecaster) -> pd.DataFrame:
    closes_BQS, outcomes_BS, last_B1 = batch.futures.closes(), batch.outcomes_BS(candles), batch.last_close_B1
    steps, times = outcomes_BS.shape[1], candles["timestamps"].array
    rows, ahead = batch.origins.repeat(steps), np.tile(np.arange(1, steps + 1), len(batch.origins))
    own = _scores(closes_BQS, outcomes_BS, distributions.volatility(closes_BQS, last_B1))
    history_BTC = batch.history_BTC[:, -forecaster.scored_history :]
    walk_BS = distributions.walk_deviation(
        history_BTC, steps, is_jump(history_BTC) if forecaster.ignores_jumps else None
    )
    with np.errstate(all="ignore"):
        returns_BS = np.diff(np.log(np.hstack([last_B1, outcomes_BS]) / last_B1))
        walk_BQS = last_B1[:, None] + walk_BS[:, None] * normal_quantiles(_LEVELS)[:, None]
        walk = _scores(walk_BQS, outcomes_BS, walk_BS / abs(last_B1))
    walk["crps"] = _normal_crps(outcomes_BS - last_B1, walk_BS)
    low, median, high, top = quantiles(closes_BQS, PINBALL_LEVELS[1:])
    columns = {
        "last_close": last_B1.repeat(steps),
        "close": median,
        "close_q05": own.pop("close_q05"),
        "close_q25": low,
        "close_q75": high,
        "close_q95": top,
        "outcome": outcomes_BS,
        "crps": own.pop("crps"),
        "baseline_crps": walk["crps"],
        **own,
        "realised_volatility": np.square(returns_BS).cumsum(1) ** 0.5,
        **{f"random_walk_{key}": one for key, one in walk.items()},
    }
    labels = {"symbol": candles["symbol"].array[rows], "origin": times[rows], "step": ahead}
    return pd.DataFrame(
        labels | {"timestamps": times[rows + ahead]} | {key: one.ravel() for key, one in columns.items()}, rows
    )


def _scores(closes_BQS: np.ndarray, outcomes_BS: np.ndarray, volatility_BS: np.ndarray) -> Columns:
    """Score one contender. `level` is the quantile at which the outcome fell."""
    quantiles_LBS = quantiles(closes_BQS, (0.01, *PINBALL_LEVELS))
    below_BS = (np.sign(outcomes_BS[:, None] - closes_BQS).sum(1) + closes_BQS.shape[1]) / 2
    return {
        "close_q01": quantiles_LBS[0],
        "close_q05": quantiles_LBS[1],
        "volatility": volatility_BS,
        "level": (below_BS + 0.5) / (closes_BQS.shape[1] + 1),
        "pinball": distributions.pinball(quantiles_LBS[1:], outcomes_BS),
        "crps": distributions.crps(closes_BQS, outcomes_BS),
    }


def _rival_scores(
    name: str, candles: pd.DataFrame, origins: np.ndarray, steps: int
) -> Iterator[tuple[np.ndarray, Columns]]:
    """Fit the rival to all of a symbol's candles up to its first origin, and again whenever they have doubled."""
    values, hours = candles[CHANNELS].to_numpy(np.float64), candles["timestamps"].dt.hour.to_numpy()
    for rows in symbol_rows(candles).values():
        waiting = origins[(origins >= rows.start + rivals.least_past(steps) - 1) & (origins < rows.stop)]
        while len(waiting):
            start = max(rows.start, waiting[0] + 1 - rivals.MOST_PAST)
            known = waiting[0] + 1 - start
            served, waiting = np.split(waiting, [np.searchsorted(waiting, start + 2 * known)])
            span = slice(start, served[-1] + steps + 1)
            series = rivals.Series(to_moves(values[span]), hours[span], known)
            if not series.returns_N[:known].any() or not (values[span, 3] > 0).all():
                continue
            deviations_BS, sample_NS = rivals.RIVALS[name](series, served - start, steps)
            shape_QS = np.quantile(sample_NS, _LEVELS, axis=0)
            for part in np.array_split(np.arange(len(served)), math.ceil(len(served) * steps / _AT_ONCE)):
                closes_BQS = values[served[part], 3, None, None] * np.exp(deviations_BS[part, None] * shape_QS)
                outcomes_BS = values[served[part, None] + np.arange(1, steps + 1), 3]
                scores = _scores(closes_BQS, outcomes_BS, deviations_BS[part] * sample_NS.std(0))
                yield served[part], scores | {"past": np.full(outcomes_BS.shape, known)}


def _normal_crps(errors: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    z = torch.tensor(errors / np.where(deviations > 0, deviations, 1))
    standard = z * torch.erf(z / 2**0.5) + (2 / math.pi) ** 0.5 * torch.exp(-(z**2) / 2) - math.pi**-0.5
    return np.where(deviations > 0, deviations * standard.numpy(), abs(errors))
