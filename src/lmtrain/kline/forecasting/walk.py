"""Walking forward: forecasts from many past origins, the model's and its rivals', beside what came.

The first half chooses the origins, which must be ones that training and validation have not seen. The second half
forecasts from them, and gives the table that `scores` sums up.

Shapes: B origins, Q equally likely closes, S steps.
"""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from lmtrain.core.batches import evenly_spaced
from lmtrain.errors import UserError
from lmtrain.kline import leakage
from lmtrain.kline.calendar import to_dates, usual_period
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecasting import rivals
from lmtrain.kline.forecasting.futures import (
    PINBALL_LEVELS,
    Batch,
    Forecaster,
    crps,
    even_levels,
    normal_quantiles,
    pinball,
    quantile_columns,
    quantiles,
    volatility,
    walk_deviation,
)
from lmtrain.kline.forecasting.moves import symbol_rows, to_moves
from lmtrain.kline.inputs.extra import ExtraInputs
from lmtrain.kline.splits import Period, longest_symbol
from lmtrain.kline.windows import CLOSE

log = logging.getLogger(__name__)


_MIN_DATES = 24  # the fewest that give a verdict its interval, however many symbols share them

Columns = dict[str, np.ndarray]  # each (B, S)

_LEVELS = even_levels(199)  # at which a rival gives its closes
_AT_ONCE = 2**13  # a rival's origins times steps


def possible_origins(candles: pd.DataFrame, history: int, steps: int, excluded: np.ndarray) -> np.ndarray:
    """Return the rows that have a whole history up to them and all outcomes after, with none excluded."""
    by_symbol = candles.groupby("symbol", sort=False)
    rows = np.flatnonzero((by_symbol.cumcount() >= history - 1) & (by_symbol.cumcount(ascending=False) >= steps))
    excluded_before = np.concatenate([[0], excluded.cumsum()])
    return rows[excluded_before[rows + steps + 1] == excluded_before[rows]]


def spread(origins: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` of the origins, evenly spaced."""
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
        periods = leakage.trained_periods(record)
        if "validated_on" in record:
            periods.append(record["validated_on"])
        latest = max(last for _, last in periods)
        raise UserError(
            "This model, or one that it builds on, was trained or validated on these candles, so no origin is "
            f"left to evaluate on. Give candles from after {latest}."
        )
    left_out = len(possible) - len(origins)
    if left_out:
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


def thin_by_date(candles: pd.DataFrame, origins: np.ndarray, stride: int | None, most: int) -> tuple[np.ndarray, int]:
    """Keep the origins of every `stride`-th date, so that all symbols share them. Return the stride too."""
    date_numbers = number_dates(candles, origins)
    if stride is None:
        within_most = math.ceil(len(origins) / most)
        with_enough_dates = len(np.unique(date_numbers)) // min(most, _MIN_DATES)
        stride = max(1, min(within_most, with_enough_dates))
    return origins[date_numbers % stride == 0], stride


def walk_forward(
    forecaster: Forecaster,
    candles: pd.DataFrame,
    origins: np.ndarray,
    steps: int,
    names: Collection[str],
    levels: Mapping[str, float] = {},
) -> pd.DataFrame:
    """Return a row for each origin and step, with the forecast of close, the outcome, and each contender's scores.

    The random walk always runs, and `names` are those of the other rivals. `levels` are further quantiles to give.
    """
    batches = forecaster.forecast(candles, origins, steps, times_after=None)
    table = pd.concat([_own_rows(batch, candles, forecaster, levels) for batch in batches])
    table = table.sort_index(kind="stable")
    for name in names:
        parts = []
        for rows, columns in _rival_scores(name, candles, origins, steps, forecaster.extra):
            index = np.searchsorted(origins, rows)[:, None] * steps + np.arange(steps)
            parts.append(pd.DataFrame({f"{name}_{key}": one.ravel() for key, one in columns.items()}, index.ravel()))
            forecaster.after_batch()
        if parts:
            table = table.reset_index(drop=True).join(pd.concat(parts))
    return table.reset_index(drop=True)


def _own_rows(batch: Batch, candles: pd.DataFrame, forecaster: Forecaster, levels: Mapping[str, float]) -> pd.DataFrame:
    """Return the rows of a batch, with the scores of the model and of the random walk."""
    closes_BQS = batch.futures.closes()
    outcomes_BS = batch.outcomes_BS(candles)
    last_B1 = batch.last_close_B1
    steps = outcomes_BS.shape[1]
    times = candles["timestamps"].array
    rows = batch.origins.repeat(steps)
    ahead = np.tile(np.arange(1, steps + 1), len(batch.origins))
    own = _scores(closes_BQS, outcomes_BS, volatility(closes_BQS, last_B1))
    history_BTC = batch.history_BTC[:, -forecaster.scored_history :]
    walk_BS = walk_deviation(history_BTC, steps)
    with np.errstate(all="ignore"):
        returns_BS = np.diff(np.log(np.hstack([last_B1, outcomes_BS]) / last_B1))
        walk_BQS = last_B1[:, None] + walk_BS[:, None] * normal_quantiles(_LEVELS)[:, None]
        walk = _scores(walk_BQS, outcomes_BS, walk_BS / abs(last_B1))
    walk["crps"] = _normal_crps(outcomes_BS - last_B1, walk_BS)
    q25, median, q75, q95 = quantiles(closes_BQS, PINBALL_LEVELS[1:])
    columns = {
        "last_close": last_B1.repeat(steps),
        "close": median,
        "close_q05": own.pop("close_q05"),
        "close_q25": q25,
        "close_q75": q75,
        "close_q95": q95,
        "outcome": outcomes_BS,
        "crps": own.pop("crps"),
        "baseline_crps": walk["crps"],
        **own,
        "realised_volatility": np.square(returns_BS).cumsum(1) ** 0.5,
        **{f"random_walk_{key}": one for key, one in walk.items()},
        **quantile_columns(closes_BQS, levels),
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
        "pinball": pinball(quantiles_LBS[1:], outcomes_BS),
        "crps": crps(closes_BQS, outcomes_BS),
    }


def _rival_scores(
    name: str, candles: pd.DataFrame, origins: np.ndarray, steps: int, extra: ExtraInputs
) -> Iterator[tuple[np.ndarray, Columns]]:
    """Fit the rival to all of a symbol's candles up to its first origin, and again whenever they have doubled."""
    values = candles[CHANNELS].to_numpy(np.float64)
    hours = candles["timestamps"].dt.hour.to_numpy()
    events_N = extra.event_factors(candles)
    features_NF = extra.features(candles)
    for rows in symbol_rows(candles).values():
        waiting = origins[(origins >= rows.start + rivals.least_past(steps) - 1) & (origins < rows.stop)]
        while len(waiting):
            start = max(rows.start, waiting[0] + 1 - rivals.MOST_PAST)
            known = waiting[0] + 1 - start
            served, waiting = np.split(waiting, [np.searchsorted(waiting, start + 2 * known)])
            span = slice(start, served[-1] + steps + 1)
            series = rivals.Series(to_moves(values[span]), hours[span], known, events_N[span], features_NF[span])
            if not series.returns_N[:known].any() or not (values[span, CLOSE] > 0).all():
                continue
            deviations_BS, sample_NS = rivals.RIVALS[name](series, served - start, steps)
            shape_QS = np.quantile(sample_NS, _LEVELS, axis=0)
            for part in np.array_split(np.arange(len(served)), math.ceil(len(served) * steps / _AT_ONCE)):
                closes_BQS = values[served[part], CLOSE, None, None] * np.exp(deviations_BS[part, None] * shape_QS)
                outcomes_BS = values[served[part, None] + np.arange(1, steps + 1), CLOSE]
                scores = _scores(closes_BQS, outcomes_BS, deviations_BS[part] * sample_NS.std(0))
                yield served[part], scores | {"past": np.full(outcomes_BS.shape, known)}


def _normal_crps(errors: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Return the CRPS of a normal distribution in closed form. With no deviation it is the absolute error."""
    z = torch.tensor(errors / np.where(deviations > 0, deviations, 1))
    standard = z * torch.erf(z / 2**0.5) + (2 / math.pi) ** 0.5 * torch.exp(-(z**2) / 2) - math.pi**-0.5
    return np.where(deviations > 0, deviations * standard.numpy(), abs(errors))
