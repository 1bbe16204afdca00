"""The parts of `evaluate`: the walk forward, what events and covariates add to it, and the report on value at risk."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import usual_period
from lmtrain.kline.forecasting import portfolio_walk, scores, value_at_risk, walk
from lmtrain.kline.forecasting.futures import Sampling
from lmtrain.kline.forecasting.tables import by_percent
from lmtrain.kline.splits import Period

if TYPE_CHECKING:
    from lmtrain.kline.forecasting.trained import ForecastModel

_MOST_EVENTS = 4096  # that are scored by themselves


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    walk: pd.DataFrame  # of the symbols
    rows: pd.DataFrame  # and of the portfolio
    tail: pd.DataFrame | None  # the table of `value_at_risk`: the portfolio's, or else the symbols'


def evaluate(
    model: "ForecastModel",
    sampling: Sampling,
    period: Period,
    steps: int,
    stride: int | None,
    levels: Mapping[str, float],
    weights: pd.Series | None,
) -> Evaluation:
    candles = period.candles
    forecaster = model.forecaster(sampling)
    table, metrics = model.walk_forward(forecaster, period, steps, stride, levels=levels)
    stride = metrics["stride"]
    metrics |= gains_from_inputs(model, sampling, period, table, stride)

    rows = table
    if weights is not None:
        unseen = _unseen(model, period, steps)
        rows_DM = portfolio_walk.shared_rows(candles, unseen, _walked(model, period, steps, stride), weights)
        held = portfolio_walk.walk_forward(forecaster, candles, rows_DM, steps, weights, by_percent(levels))
        metrics["portfolio"] = portfolio_walk.score(held, stride)
        rows = pd.concat([table, portfolio_walk.as_symbol(held)], ignore_index=True)

    # Sampling from every origin takes long, and a report on fewer would mislead.
    if forecaster.samples_closes and stride > 1:
        return Evaluation(metrics, table, rows, None)
    origins = _unseen(model, period, 1)
    of_symbols = value_at_risk.of_symbols(forecaster, candles, origins)
    of_portfolio = None if weights is None else portfolio_walk.risk_table(forecaster, candles, origins, weights)
    metrics["value_at_risk"] = value_at_risk.report(of_symbols, of_portfolio, usual_period(candles))
    return Evaluation(metrics, table, rows, of_symbols if of_portfolio is None else of_portfolio)


def gains_from_inputs(
    model: "ForecastModel", sampling: Sampling, period: Period, table: pd.DataFrame, stride: int
) -> dict[str, Any]:
    """Compare the walk in `table` with one from the same origins without the events, and one without the covariates."""
    steps = int(table["step"].max())
    gains: dict[str, Any] = {}
    for kind in model.extra.kinds:
        untold = model.without(kind).forecaster(sampling)
        other = walk.walk_forward(untold, period.candles, _walked(model, period, steps, stride), steps, [])
        names = model.extra.factors if kind == "events" else model.extra.covariates
        gains[kind] = {"names": list(names)} | scores.compare_pinball(table, other, stride)
    if "events" in gains:
        gains["events"]["at_events"] = _at_events(model, sampling, period)
    return {"inputs": gains} if gains else {}


def _at_events(model: "ForecastModel", sampling: Sampling, period: Period) -> dict[str, Any] | None:
    """Score the candles that hold an event, each from the one before it. A thinned walk would miss most of them."""
    origins = _unseen(model, period, 1)
    origins = walk.spread(origins[model.extra.holds_event(period.candles)[origins + 1]], _MOST_EVENTS)
    if not len(origins):
        return None
    told, untold = (
        walk.walk_forward(one.forecaster(sampling), period.candles, origins, 1, [])
        for one in (model, model.without("events"))
    )
    held = [float(one["outcome"].between(one["close_q05"], one["close_q95"]).mean()) for one in (told, untold)]
    counts = {"origins": len(origins), "coverage": held[0], "coverage_without": held[1]}
    return counts | scores.compare_pinball(told, untold, 1)


def _unseen(model: "ForecastModel", period: Period, steps: int) -> np.ndarray:
    """Return every origin that may be scored. The walk forward has already warned of those that may not."""
    excluded = period.is_history | walk.was_seen(period, model.data)
    return walk.possible_origins(period.candles, model.forecaster().scored_history, steps, excluded)


def _walked(model: "ForecastModel", period: Period, steps: int, stride: int) -> np.ndarray:
    return walk.thin_by_date(period.candles, _unseen(model, period, steps), stride, model.most_origins)[0]
