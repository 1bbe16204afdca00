"""The risk of a portfolio that is bought at the origin and held, and how often that risk was exceeded.

Shapes: B origins, Q equally likely closes, S steps.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.calendar import on_the_clock
from lmtrain.kline.forecasting import joint, scores
from lmtrain.kline.forecasting.distributions import in_order_of, quantiles, shortfall
from lmtrain.kline.forecasting.forecaster import Batch, Forecaster

TAILS = {"01": 0.01, "05": 0.05}
_LEAST_DRAWS = 999


def risk(
    batches: Iterable[Batch], symbols: pd.Series, weights: pd.Series, recent: pd.DataFrame, seed: int
) -> pd.DataFrame:
    """Return a row for each step. Losses are positive shares of the capital, and `recent` holds returns by date."""
    returns = {
        symbols.iloc[origin]: closes_QS / last_1 - 1
        for batch in batches
        for origin, closes_QS, last_1 in zip(batch.origins, batch.futures.closes(), batch.last_close_B1, strict=True)
        if symbols.iloc[origin] in weights.index
    }
    returns_MQS = np.stack([returns[symbol] for symbol in weights.index])
    returns_MQS = returns_MQS.repeat(-(-_LEAST_DRAWS // returns_MQS.shape[1]), axis=1)  # to pair a few in many ways
    _, draws, steps = returns_MQS.shape
    shocks_MQS = joint.joint_shocks(recent[weights.index], draws, steps, seed)
    total_1QS = np.einsum("m,mqs->qs", weights.to_numpy(), in_order_of(shocks_MQS.cumsum(-1), returns_MQS))[None]
    columns = {"return": np.median(total_1QS, axis=1), "volatility": total_1QS.std(1), "p_up": (total_1QS > 0).mean(1)}
    for tail, level in TAILS.items():
        columns[f"value_at_risk_{tail}"] = -quantiles(total_1QS, [level])[0]
        columns[f"expected_shortfall_{tail}"] = -shortfall(total_1QS, level)
    return pd.DataFrame({"step": np.arange(1, steps + 1)} | {name: one[0] for name, one in columns.items()})


def score_portfolio(
    forecaster: Forecaster, candles: pd.DataFrame, origins: np.ndarray, steps: int, stride: int, weights: pd.Series
) -> dict[str, Any]:
    """Measure how often the portfolio lost more than its value at risk, from the dates that all its symbols share."""
    symbols, returns = candles["symbol"], joint.returns_by_date(candles)
    origins = origins[symbols.iloc[origins].isin(weights.index)]
    dates = returns.index[returns.index.searchsorted(on_the_clock(candles["timestamps"].iloc[origins]), "right") - 1]
    closes, parts = candles["close"].to_numpy(), []
    for date, group in pd.Series(origins).groupby(dates):
        rows = group.to_numpy()
        if symbols.iloc[rows].nunique() == len(rows) == len(weights):
            batches = forecaster.forecast(candles, rows, steps)
            table = risk(batches, symbols, weights, returns.loc[:date], forecaster.sampling.seed)
            real_MS = closes[rows[:, None] + np.arange(1, steps + 1)] / closes[rows, None] - 1
            parts.append(table.assign(origin=date, loss=-weights[symbols.iloc[rows]].to_numpy() @ real_MS))
    if not parts:
        raise UserError("No origin's date has a candle of every symbol in the weights. Leave out those that differ.")
    table = pd.concat(parts, ignore_index=True).assign(symbol="portfolio")
    breaches = pd.DataFrame({f"breach_{tail}": table["loss"] > table[f"value_at_risk_{tail}"] for tail in TAILS})
    rates, intervals = scores.bootstrap(
        breaches.assign(rows=1).astype(float),
        scores.blocks_of(table, stride),
        lambda sums: sums[breaches.columns].div(sums["rows"], axis=0),
    )
    by_step = breaches.groupby(table["step"].astype(str), sort=False).mean().to_dict("index")
    return (
        rates
        | {f"{name}_interval": ends for name, ends in intervals.items()}
        | {"origins": len(parts), "by_step": by_step}
    )
