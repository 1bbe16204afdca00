"""Walking forward with a portfolio: its risk from past origins, beside what it then lost.

Shapes: D dates, M symbols, Q equally likely closes, S steps.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.calendar import on_the_clock, to_dates, usual_period
from lmtrain.kline.forecasting import portfolio, scores, value_at_risk
from lmtrain.kline.forecasting.futures import Forecaster

_SCENARIOS_PER_PATH = 20  # the noise averages out over the origins
_AT_ONCE = 2**13  # origins times steps


def shared_rows(candles: pd.DataFrame, rows: np.ndarray, leading: np.ndarray, weights: pd.Series) -> np.ndarray:
    """Return each symbol's one of `rows` (D, M), on the dates of the `leading` rows at which all have one.

    A symbol's candle may come up to a period earlier. The dates are one symbol's, so that no two returns overlap.
    """
    symbols = candles["symbol"]
    period = usual_period(candles)
    dates = pd.Series(on_the_clock(to_dates(candles["timestamps"], period)))
    first = next((symbol for symbol in weights.index if (symbols.iloc[leading] == symbol).any()), None)
    wanted = np.unique(dates.iloc[leading[symbols.iloc[leading] == first]])
    within = pd.Timedelta(0.9 * (period or 0), "us")
    latest = {}
    for symbol in weights.index:
        own = dates.iloc[rows[symbols.iloc[rows] == symbol]].drop_duplicates().sort_values()
        latest[symbol] = pd.Series(own.index, own.to_numpy()).reindex(wanted, method="ffill", tolerance=within)
    rows_DM = pd.DataFrame(latest).dropna().to_numpy(int)
    if not len(rows_DM):
        raise UserError("No origin's date has a candle of every symbol in the weights. Leave out those that differ.")
    return rows_DM


def walk_forward(
    forecaster: Forecaster,
    candles: pd.DataFrame,
    rows_DM: np.ndarray,
    steps: int,
    weights: pd.Series,
    levels: Mapping[str, float],
) -> pd.DataFrame:
    """Return a row for each date and step, with the columns of `portfolio.risk` and the `real_return`."""
    returns = portfolio.returns_by_date(candles)[weights.index]
    dates = on_the_clock(to_dates(candles["timestamps"], usual_period(candles)))
    closes = candles["close"].to_numpy()
    times = candles["timestamps"].array
    sampling = forecaster.sampling
    draws = _SCENARIOS_PER_PATH * max(sampling.paths, portfolio.LEAST_DRAWS)
    parts = []
    for some_DM in np.array_split(rows_DM, min(len(rows_DM), 1 + rows_DM.size * steps // _AT_ONCE)):
        forecasts: dict[int, np.ndarray] = {}
        for batch in forecaster.forecast(candles, np.unique(some_DM), steps, times_after=None):
            forecasts |= dict(zip(batch.origins, np.sort(batch.futures.closes(), axis=1), strict=True))
        for rows_M in some_DM:
            returns_MQS = np.stack([forecasts[row] / closes[row] - 1 for row in rows_M])
            recent = returns.loc[: dates[rows_M].max()].tail(portfolio.RECENT * len(weights))
            table = portfolio.risk(returns_MQS, weights, recent, draws, sampling.seed, levels)
            newest = rows_M[dates[rows_M].argmax()]
            real_MS = closes[rows_M[:, None] + np.arange(1, steps + 1)] / closes[rows_M, None] - 1
            labels = {"origin": times[newest], "timestamps": times[newest + 1 : newest + 1 + steps]}
            parts.append(table.assign(**labels, real_return=weights.to_numpy() @ real_MS))
    return pd.concat(parts, ignore_index=True).assign(symbol="portfolio")


def score(table: pd.DataFrame, stride: int) -> dict[str, Any]:
    """Measure how often the portfolio lost more than its value at risk, at any step."""
    losses = -table["real_return"]
    breaches = pd.DataFrame({f"breach_{tail}": losses > table[f"value_at_risk_{tail}"] for tail in portfolio.TAILS})
    rates, intervals = scores.bootstrap(
        breaches.assign(rows=1).astype(float),
        scores.blocks_of(table, stride),
        lambda sums: sums[breaches.columns].div(sums["rows"], axis=0),
    )
    by_step = breaches.groupby(table["step"].astype(str), sort=False).mean().to_dict("index")
    named = {f"{name}_interval": ends for name, ends in intervals.items()}
    return rates | named | {"origins": int((table["step"] == 1).sum()), "by_step": by_step}


def as_symbol(table: pd.DataFrame) -> pd.DataFrame:
    """Give the rows the columns of a symbol's, as if the portfolio had closed at 1 on each origin."""
    closes: dict[str, Any] = {"last_close": 1.0, "close": 1 + table["return"], "outcome": 1 + table["real_return"]}
    closes |= {f"close_q{tail}": 1 - table[f"value_at_risk_{tail}"] for tail in portfolio.TAILS}
    return table.assign(**closes)


def risk_table(forecaster: Forecaster, candles: pd.DataFrame, origins: np.ndarray, weights: pd.Series) -> pd.DataFrame:
    """Return the table of `value_at_risk`. Its rivals are fitted to what these weights returned in the past."""
    rows_DM = shared_rows(candles, origins, origins, weights)
    table = walk_forward(forecaster, candles, rows_DM, 1, weights, {"02.5": value_at_risk.SHORTFALL_LEVEL})
    own_D3 = -table[["value_at_risk_01", "value_at_risk_02.5", "expected_shortfall_02.5"]].to_numpy()

    has_next = np.flatnonzero(candles["symbol"] == candles["symbol"].shift(-1))
    past_DM = shared_rows(candles, has_next, has_next, weights)
    closes = candles["close"].to_numpy()
    returns_D = (closes[past_DM + 1] / closes[past_DM] - 1) @ weights.to_numpy()
    places_D = past_DM[:, 0].searchsorted(rows_DM[:, 0])
    return value_at_risk.with_rivals("portfolio", table["timestamps"], own_D3, returns_D, places_D)
