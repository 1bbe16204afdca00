"""Symbols that move together, the risk of a portfolio of them, and how often that risk was exceeded.

A model forecasts each symbol alone. A Student's t copula on their recent rank correlations ties those forecasts into
joint scenarios. A portfolio is bought at the origin and held, with weights from a file or from Python.

Shapes: D recent dates, M symbols, K factors, N draws, Q equally likely closes, S steps.
"""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import UserError, suggestion
from lmtrain.files.paths import StrPath
from lmtrain.kline.calendar import on_the_clock, to_dates, usual_period
from lmtrain.kline.candles import Hints
from lmtrain.kline.candles.names import role_of
from lmtrain.kline.candles.sheets import FrameSheet, Sheet
from lmtrain.kline.candles.sources import open_sheets
from lmtrain.kline.candles.table import Table
from lmtrain.kline.forecasting import scores
from lmtrain.kline.forecasting.futures import Batch, Forecaster, in_order_of, quantiles, shortfall

log = logging.getLogger(__name__)


RECENT = 150  # the returns of each symbol that give the correlations
LEAST_DRAWS = 100  # however few paths are asked for, because ranks among fewer say little
_DEGREES_OF_FREEDOM = 8  # of Student's t. Markets fall together more often than a normal copula allows.

_TAILS = {"01": 0.01, "05": 0.05}  # the levels of value at risk, by the ends of their columns' names
_RISK_DRAWS = 999  # the fewest scenarios that a portfolio's risk is measured on


def returns_by_date(candles: pd.DataFrame) -> pd.DataFrame:
    """Return the returns with a column for each symbol."""
    dates = pd.DatetimeIndex(on_the_clock(to_dates(candles["timestamps"], usual_period(candles))))
    returns = candles["close"] / candles.groupby("symbol", sort=False)["close"].shift() - 1
    return returns.groupby([dates, candles["symbol"].to_numpy()]).last().unstack()


def warn_if_apart(returns: pd.DataFrame) -> None:
    """Warn of symbols whose candles come at other times than the rest, which hides their correlation."""
    shares = returns.tail(RECENT).notna().mean()
    apart = list(shares.index[shares < 0.5])
    if apart:
        log.warning(
            f"{', '.join(apart[:8])} had a candle at under half of the recent times, so the paths understate how "
            "much they move with the other symbols."
        )


def joint_shocks(returns: pd.DataFrame, draws: int, steps: int, seed: int) -> np.ndarray:
    """Return shocks (M, N, S) for the columns of `returns`, which rank together as its last rows do."""
    recent = returns.tail(RECENT)
    scores_DM = (recent.rank() - (recent.count() + 1) / 2).fillna(0).to_numpy()
    scores_DM = scores_DM / np.linalg.norm(scores_DM, axis=0).clip(min=1e-9)
    _, strengths_K, directions_KM = np.linalg.svd(scores_DM, full_matrices=False)
    loadings_KM = strengths_K[:, None] * directions_KM
    loadings_KM *= np.where(loadings_KM[:, :1] < 0, -1, 1)  # a singular vector's sign is up to rounding

    rng = np.random.default_rng(seed)
    totals_SNK = rng.normal(size=(steps, draws, len(strengths_K))).cumsum(0)
    # A hundred draws correlate by a chance 0.1, so the strongest factors are made exactly uncorrelated at each step.
    leading_SNK = totals_SNK[..., : draws // 4]
    left, _, right = np.linalg.svd(leading_SNK - leading_SNK.mean(1, keepdims=True), full_matrices=False)
    leading_SNK[:] = left @ right * np.sqrt(draws * np.arange(1, steps + 1))[:, None, None]
    shocks_MNS = (np.diff(totals_SNK, axis=0, prepend=0) @ loadings_KM).T
    is_flat_M = ~scores_DM.any(0)
    shocks_MNS[is_flat_M] = rng.normal(size=shocks_MNS[is_flat_M].shape)
    return shocks_MNS * np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (draws, 1)))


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
    copies = math.ceil(_RISK_DRAWS / returns_MQS.shape[1])  # to pair a few closes in many ways
    returns_MQS = returns_MQS.repeat(copies, axis=1)
    _, draws, steps = returns_MQS.shape
    shocks_MQS = joint_shocks(recent[weights.index], draws, steps, seed)
    total_1QS = np.einsum("m,mqs->qs", weights.to_numpy(), in_order_of(shocks_MQS.cumsum(-1), returns_MQS))[None]
    columns = {"return": np.median(total_1QS, axis=1), "volatility": total_1QS.std(1), "p_up": (total_1QS > 0).mean(1)}
    for tail, level in _TAILS.items():
        columns[f"value_at_risk_{tail}"] = -quantiles(total_1QS, [level])[0]
        columns[f"expected_shortfall_{tail}"] = -shortfall(total_1QS, level)
    return pd.DataFrame({"step": np.arange(1, steps + 1)} | {name: one[0] for name, one in columns.items()})


def score_portfolio(
    forecaster: Forecaster, candles: pd.DataFrame, origins: np.ndarray, steps: int, stride: int, weights: pd.Series
) -> dict[str, Any]:
    """Measure how often the portfolio lost more than its value at risk, from the dates that all its symbols share."""
    symbols = candles["symbol"]
    returns = returns_by_date(candles)
    origins = origins[symbols.iloc[origins].isin(weights.index)]
    dates = returns.index[returns.index.searchsorted(on_the_clock(candles["timestamps"].iloc[origins]), "right") - 1]
    closes = candles["close"].to_numpy()
    parts = []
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
    breaches = pd.DataFrame({f"breach_{tail}": table["loss"] > table[f"value_at_risk_{tail}"] for tail in _TAILS})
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


Weights = StrPath | Mapping[str, float] | pd.Series | pd.DataFrame

_MOST_LEVERAGE = 20
_FORM = "Give a row for each symbol, as in EURUSD,0.25."


def read_weights(given: Weights, known: Iterable[str], encoding: str | None = None) -> pd.Series:
    """Return each symbol's share of the capital. A negative one is short, and what they leave of 1 is cash."""
    if isinstance(given, Mapping | pd.Series):
        given = pd.DataFrame(list(given.items()), columns=["symbol", "weight"])
    if isinstance(given, pd.DataFrame):
        table = _two_columns(FrameSheet("The weights", "a table", given))
    else:
        table, *others = (_two_columns(found.sheet) for found in open_sheets(given, Hints(encoding=encoding)))
        if others:
            raise UserError(f"{given} holds several tables. Give the weights a file of their own.")
    symbol, weight = map(int, table.cells.columns)
    table = table.filtered(~((table.text(symbol) == "") & table.blank(weight)))
    symbols = table.symbols(symbol)
    weights = table.text(weight).map(_share).astype(float)
    known = set(known)
    table.refuse(weights.isna(), weight, "is not a weight. Write a share, as 0.25 or 25%")
    table.refuse(symbols.duplicated(), symbol, "comes twice. Give it one weight")
    for name in symbols:
        if name not in known:
            raise UserError(f"{table.name}: there are no candles of {name} to forecast.{suggestion(name, known)}")
    gross = weights.abs().sum()
    if not 0 < gross <= _MOST_LEVERAGE:
        raise UserError(f"{table.name}: the weights come to {gross:g} times the capital. Write shares, as 0.25 or 25%.")
    return weights.set_axis(symbols)[lambda shares: shares != 0]


def _two_columns(sheet: Sheet) -> Table:
    """Find the symbols and the weights, by a header that names them or as the only two columns."""
    for number, row in enumerate(sheet.head):
        filled = [col for col, cell in enumerate(row) if cell]
        symbols = [col for col in filled if role_of(row[col]) == "symbol"]
        weights = [col for col in filled if "weight" in row[col].lower()]
        if symbols and len(weights) == 1 and sheet.head[number + 1 :]:
            return sheet.table(number + 1, row, [symbols[0], weights[0]], [])
        if len(filled) == 2 and _share(row[filled[1]]) is not None:
            return sheet.table(number, [""] * len(row), filled, [])
    raise UserError(f"{sheet.name} holds no columns named symbol and weight, nor just those two. {_FORM}")


def _share(cell: Any) -> float | None:
    text = re.sub(r"\s", "", str(cell)).replace(",", ".").replace("\u2212", "-")  # a share has no thousands to mark
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return share if math.isfinite(share) else None
