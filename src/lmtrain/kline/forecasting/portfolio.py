"""Symbols that move together, and the risk of a portfolio of them.

A model forecasts each symbol alone. A Student's t copula on their recent rank correlations ties those forecasts into
joint scenarios. A portfolio is bought at the origin and held, with weights from a file or from Python.

Shapes: D recent dates, M symbols, K factors, N draws, Q equally likely closes, S steps.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from lmtrain.errors import UserError, suggestion
from lmtrain.files.paths import StrPath
from lmtrain.kline.calendar import on_the_clock, to_dates, usual_period
from lmtrain.kline.candles import Hints
from lmtrain.kline.candles.names import role_of
from lmtrain.kline.candles.sheets import FrameSheet, Sheet
from lmtrain.kline.candles.sources import open_sheets
from lmtrain.kline.candles.table import Table
from lmtrain.kline.fillers import has_no_trades
from lmtrain.kline.forecasting.futures import Batch, Forecaster, NextTimes, Sampling, quantiles, shortfall

RECENT = 150  # the returns of each symbol that give the correlations
LEAST_DRAWS = 100  # however few paths are asked for, because ranks among fewer say little
_DEGREES_OF_FREEDOM = 8  # of Student's t. Markets fall together more often than a normal copula allows.

TAILS = {"01": 0.01, "05": 0.05}  # the levels of value at risk, by the ends of their columns' names
SCENARIOS_PER_PATH = 640  # a 1% quantile needs far more scenarios than a picture needs paths
_CLOSES_PER_PATH = 40  # that a sampling model draws of each symbol
_PATHS_AT_ONCE = 1024
_MOST_NUMBERS = 2**24  # scenarios times symbols
_LONGEST_ABSENCE = 5  # periods without a trade, unless the symbol has had longer pauses


def returns_by_date(candles: pd.DataFrame) -> pd.DataFrame:
    """Return the returns with a column for each symbol. Each spans the time since the one before it in its column."""
    period = usual_period(candles)
    traded = candles[~has_no_trades(candles)]
    dates = pd.DatetimeIndex(on_the_clock(to_dates(traded["timestamps"], period)))
    returns = traded["close"] / traded.groupby("symbol", sort=False)["close"].shift() - 1
    return (
        returns.groupby([dates, traded["symbol"].to_numpy()])
        .last()
        .unstack()
        .reindex(columns=candles["symbol"].unique())
    )


def rank_correlations(returns: pd.DataFrame) -> np.ndarray:
    """Return the correlations (M, M) of each column's recent returns, by Hayashi and Yoshida's estimator on ranks.

    It multiplies every two returns whose spans overlap, so symbols need not share their times. Where they do, it is
    Spearman's correlation. Each pair is measured over the time that both cover.
    """
    is_known_DM = returns.notna().to_numpy()
    recent = returns.where(is_known_DM[::-1].cumsum(0)[::-1] <= RECENT).dropna(how="all")
    ranks = recent.rank() - (recent.count() + 1) / 2
    scores_DM = ranks.fillna(0).to_numpy()
    totals = ranks.cumsum()
    # What the others' returns add up to over a span is their total after its end, less that before its start.
    after_DM = totals.bfill().fillna(0).to_numpy()
    before_DM = totals.ffill().fillna(0).to_numpy()
    next_scores_DM = ranks.bfill().shift(-1).where(ranks.notna()).fillna(0).to_numpy(copy=True)
    firsts_M = ranks.notna().to_numpy().argmax(0)
    columns_M = np.flatnonzero(firsts_M > 0)  # the first span is taken to start a row before its end
    next_scores_DM[firsts_M[columns_M] - 1, columns_M] = scores_DM[firsts_M[columns_M], columns_M]
    products_MM = scores_DM.T @ after_DM - next_scores_DM.T @ before_DM
    is_covered_DM = (ranks.ffill().notna() & ranks.bfill().notna()).to_numpy(float)
    squares_MM = np.square(scores_DM).T @ is_covered_DM
    correlations_MM = ((products_MM + products_MM.T) / 2 / np.sqrt(squares_MM * squares_MM.T).clip(min=1e-9)).clip(
        -1, 1
    )
    np.fill_diagonal(correlations_MM, 1)
    return np.asarray(correlations_MM)


def _loadings(returns: pd.DataFrame) -> np.ndarray:
    """Return the loadings (K, M) of independent factors that give those correlations, the strongest first."""
    variances_K, directions_MK = np.linalg.eigh(rank_correlations(returns))
    loadings_KM = (directions_MK * np.sqrt(variances_K.clip(min=0))).T[::-1]
    loadings_KM = loadings_KM[: np.count_nonzero(variances_K > 1e-9)]
    loadings_KM = loadings_KM * np.where(loadings_KM[:, :1] < 0, -1, 1)  # an eigenvector's sign is up to rounding
    return np.asarray(loadings_KM / np.linalg.norm(loadings_KM, axis=0))


def joint_shocks(returns: pd.DataFrame, draws: int, steps: int, seed: int) -> np.ndarray:
    """Return shocks (M, N, S) for the columns of `returns`, which rank together as its last rows do."""
    loadings_KM = _loadings(returns)
    rng = np.random.default_rng(seed)
    totals_SNK = rng.normal(size=(steps, draws, len(loadings_KM))).cumsum(0)
    # A hundred draws correlate by a chance 0.1, so the strongest factors are made exactly uncorrelated at each step.
    leading_SNK = totals_SNK[..., : draws // 4]
    left, _, right = np.linalg.svd(leading_SNK - leading_SNK.mean(1, keepdims=True), full_matrices=False)
    leading_SNK[:] = left @ right * np.sqrt(draws * np.arange(1, steps + 1))[:, None, None]
    shocks_MNS = (np.diff(totals_SNK, axis=0, prepend=0) @ loadings_KM).T
    return shocks_MNS * np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (draws, 1)))


def _joint_levels(returns: pd.DataFrame, exposures_M: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """Return the quantile (M, N) at which each symbol ends in each scenario."""
    from scipy.special import chdtri, ndtri  # slow to import

    loadings_KM = _loadings(returns)
    # The sequence is most even in its first dimensions, so the first factor is turned to be the portfolio's own.
    turn_KK, _ = np.linalg.qr((loadings_KM @ exposures_M)[:, None], mode="complete")
    loadings_KM = turn_KK.T @ loadings_KM
    uniform_KN = _sobol(draws, len(loadings_KM) + 1, seed).T
    shocks_MN = loadings_KM.T @ ndtri(uniform_KN[1:]) / np.sqrt(chdtri(_DEGREES_OF_FREEDOM, uniform_KN[0]))
    levels_MN = np.empty_like(shocks_MN)
    np.put_along_axis(levels_MN, shocks_MN.argsort(1), (np.arange(draws) + 0.5) / draws, axis=1)
    return levels_MN


def check_traded(candles: pd.DataFrame, weights: pd.Series) -> None:
    """Refuse a symbol that has stopped trading. Its old close is no price, and its old returns show no correlation."""
    held = candles[candles["symbol"].isin(weights.index)]
    period = pd.Timedelta(usual_period(held) or 0, "us")
    newest = held["timestamps"].max()
    for symbol, times in held[~has_no_trades(held)].groupby("symbol", sort=False)["timestamps"]:
        pauses = times.tail(RECENT).diff().nlargest(2)  # the longest may have been a halt
        if newest - times.iloc[-1] > _LONGEST_ABSENCE * period + pauses.min():
            raise UserError(
                f"{symbol} last traded at {times.iloc[-1]}, and the portfolio's candles go on to {newest}. It is "
                "delisted or halted, or its candles are out of date, so its risk is unknown. Update them, or take it "
                "out of the weights."
            )


@dataclass(frozen=True)
class _EvenSampling(Sampling):
    """Sampling whose noise is a Sobol sequence, so that the paths' quantiles hardly depend on the seed."""

    first: int = 0  # the place in the sequence, for a round that continues another

    def noise(self, origin_times: np.ndarray, steps: int, draws: int) -> np.ndarray:
        noise_PSD = _sobol(self.first + self.paths, steps * draws, self.seed)[self.first :].reshape(
            self.paths, steps, draws
        )
        return np.stack([noise_PSD] * len(origin_times))


def _sobol(count: int, dimensions: int, seed: int) -> np.ndarray:
    """Return uniform numbers that fill the cube, and so the tails, far more evenly than random ones do."""
    engine = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=seed % 2**63)
    return engine.draw(count, dtype=torch.float64).numpy().clip(1e-7, 1 - 1e-7)


def forecast_held(
    forecaster_with: Callable[[Sampling], Forecaster],
    sampling: Sampling,
    candles: pd.DataFrame,
    origins: np.ndarray,
    steps: int,
    times_after: NextTimes,
    weights: pd.Series | None,
) -> list[Batch]:
    """Forecast the symbols in the weights again, with the many more paths that a sampled tail needs."""
    if weights is None:
        return []
    check_traded(candles, weights)
    rows = origins[candles["symbol"].iloc[origins].isin(weights.index)]
    forecaster = forecaster_with(sampling)
    if not forecaster.samples_closes:
        return list(forecaster.forecast(candles, rows, steps, times_after))
    batches: list[Batch] = []
    # Each symbol has a seed of its own, so that their errors cancel and do not add up.
    for row, seed in zip(rows, np.random.SeedSequence(sampling.seed).generate_state(len(rows)), strict=True):
        for first in range(0, _CLOSES_PER_PATH * sampling.paths, _PATHS_AT_ONCE):
            even = replace(_EvenSampling(**vars(sampling)), paths=_PATHS_AT_ONCE, seed=int(seed), first=first)
            batches += forecaster_with(even).forecast(candles, np.array([row]), steps, times_after)
    return batches


def held_returns(batches: Iterable[Batch], symbols: pd.Series, weights: pd.Series) -> np.ndarray:
    """Return the sorted, equally likely returns (M, Q, S) of the symbols in the weights, over all batches."""
    returns: dict[str, list[np.ndarray]] = {symbol: [] for symbol in weights.index}
    for batch in batches:
        for origin, closes_QS, last_1 in zip(batch.origins, batch.futures.closes(), batch.last_close_B1, strict=True):
            returns[symbols.iloc[origin]].append(closes_QS / last_1 - 1)
    return np.sort([np.concatenate(parts) for parts in returns.values()], axis=1)


def risk(
    returns_MQS: np.ndarray,
    weights: pd.Series,
    recent: pd.DataFrame,
    draws: int,
    seed: int,
    levels: Mapping[str, float],
) -> pd.DataFrame:
    """Return a row for each step. Losses are positive shares of the capital, and `recent` holds returns by date.

    `levels` are further quantiles of the return, by the ends of their columns' names.
    """
    _, count, steps = returns_MQS.shape
    exposures_M = weights.to_numpy() * returns_MQS[..., 0].std(1)
    levels_MN = _joint_levels(recent[weights.index], exposures_M, min(draws, _MOST_NUMBERS // len(weights)), seed)
    # Between two of a symbol's closes its quantile is interpolated, as `quantiles` does it.
    places_MN = levels_MN * (count + 1) - 1
    tails = TAILS | {percent_name(min(level, 1 - level)): min(level, 1 - level) for level in levels.values()}
    rows = []
    for step in range(steps):
        parts = zip(weights, places_MN, returns_MQS[..., step], strict=True)
        total_N = np.sum([weight * _at(places_N, returns_Q) for weight, places_N, returns_Q in parts], axis=0)
        total_1N1 = np.sort(total_N)[None, :, None]
        row = {
            "step": step + 1,
            "return": np.median(total_N),
            "volatility": total_N.std(),
            "p_up": (total_N > 0).mean(),
        }
        for name, level in tails.items():
            row[f"value_at_risk_{name}"] = -quantiles(total_1N1, [level]).item()
            row[f"expected_shortfall_{name}"] = -shortfall(total_1N1, level).item()
        rows.append(row | {f"return_q{name}": quantiles(total_1N1, [level]).item() for name, level in levels.items()})
    return pd.DataFrame(rows)


def _at(places_N: np.ndarray, values_Q: np.ndarray) -> np.ndarray:
    places_N = places_N.clip(0, len(values_Q) - 1)
    below_N = places_N.astype(int)
    return np.asarray(values_Q[below_N] + (places_N - below_N) * np.diff(values_Q, append=values_Q[-1])[below_N])


def percent_name(level: float) -> str:
    """Return `01` for 0.01, and `97.5` for 0.975."""
    percent = f"{100 * level:g}"
    return f"0{percent}" if float(percent) < 10 else percent


Weights = StrPath | Mapping[str, float] | pd.Series | pd.DataFrame

_MOST_LEVERAGE = 20
_FORM = "Give a row for each symbol, as in EURUSD,0.25."


def read_weights(given: Weights, known: Iterable[str], encoding: str | None = None) -> pd.Series:
    """Return each symbol's share of the capital. A negative one is short, and what they leave of 1 is cash."""
    known = set(known)
    if isinstance(given, Mapping | pd.Series):
        given = pd.DataFrame(list(given.items()), columns=["symbol", "weight"])
    if isinstance(given, pd.DataFrame):
        table = _two_columns(FrameSheet("The weights", "a table", given), known)
    else:
        table, *others = (_two_columns(found.sheet, known) for found in open_sheets(given, Hints(encoding=encoding)))
        if others:
            raise UserError(f"{given} holds several tables. Give the weights a file of their own.")
    symbol, weight = map(int, table.cells.columns)
    table = table.filtered(~((table.text(symbol) == "") & table.blank(weight)))
    symbols = table.symbols(symbol)
    weights = table.text(weight).map(_share).astype(float)
    table.refuse(weights.isna(), weight, "is not a weight. Write a share, as 0.25 or 25%")
    table.refuse(symbols.duplicated(), symbol, "comes twice. Give it one weight")
    for name in symbols:
        if name not in known:
            raise UserError(f"{table.name}: there are no candles of {name} to forecast.{suggestion(name, known)}")
    gross = weights.abs().sum()
    if not 0 < gross <= _MOST_LEVERAGE:
        raise UserError(f"{table.name}: the weights come to {gross:g} times the capital. Write shares, as 0.25 or 25%.")
    return weights.set_axis(symbols)[lambda shares: shares != 0]


def _two_columns(sheet: Sheet, known: Collection[str]) -> Table:
    """Find the symbols and the weights, by a header that names them or as the only two columns."""
    for number, row in enumerate(sheet.head):
        filled = [col for col, cell in enumerate(row) if cell]
        symbols = [col for col in filled if role_of(row[col]) == "symbol"]
        weights = [col for col in filled if "weight" in row[col].lower()]
        if symbols and len(weights) == 1 and sheet.head[number + 1 :]:
            return sheet.table(number + 1, row, [symbols[0], weights[0]], [])
        # A row with a known symbol or with a number is no title, even if its weight cannot be read.
        is_known = bool(filled) and row[filled[0]] in known
        if len(filled) == 2 and (is_known or re.search(r"\d", row[filled[1]])):
            return sheet.table(number, [""] * len(row), filled, [])
        if is_known and not any("weight" in cell.lower() for later in sheet.head[number:] for cell in later):
            raise UserError(f"{sheet.name}, row {number + 1}: {row[filled[0]]} needs one weight beside it. {_FORM}")
    raise UserError(f"{sheet.name} holds no columns named symbol and weight, nor just those two. {_FORM}")


def _share(cell: Any) -> float | None:
    text = re.sub(r"\s", "", str(cell)).replace(",", ".").replace("\u2212", "-")  # a share has no thousands to mark
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return share if math.isfinite(share) else None
