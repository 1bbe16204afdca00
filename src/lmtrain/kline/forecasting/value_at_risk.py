"""The report on value at risk: one candle ahead from every origin, tested as a risk desk would, beside two rivals.

Its table has a row for each origin, with `symbol`, `timestamps` and the `return` that came. Each contender has the
columns of `TAIL`, which hold returns: a loss is negative.

Shapes: B origins, Q equally likely closes.
"""

from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import first_few
from lmtrain.kline.calendar import to_dates
from lmtrain.kline.forecasting import rivals, tail_tests
from lmtrain.kline.forecasting.futures import Forecaster, quantiles, shortfall
from lmtrain.kline.forecasting.moves import symbol_rows
from lmtrain.kline.forecasting.scores import finite_or_none

LEVEL = 0.01
SHORTFALL_LEVEL = 0.025
TAIL = ("q01", "q02.5", "es02.5")  # the quantiles at those levels, and the mean return under the second
RIVAL_TITLES = {"gjr_garch": "GJR-GARCH-t", "filtered_simulation": "filtered simulation"}

_LEAST_PAST = 250  # returns, for a rival
_MOST_PAST = 5000
_MOST_FITS = 4  # of GJR-GARCH to a symbol, at most one for every 250 origins
_SIMULATED_PAST = 1000
_NEWEST_WEIGHT = 0.06  # in the moving average of squared returns, as in RiskMetrics
_SIGNIFICANCE = 0.05


def of_symbols(forecaster: Forecaster, candles: pd.DataFrame, origins: np.ndarray) -> pd.DataFrame:
    """Forecast one step from each origin, and return the report's table."""
    closes = candles["close"].to_numpy()
    with np.errstate(all="ignore"):
        returns = np.diff(closes, prepend=np.nan) / abs(np.roll(closes, 1))
    origins = origins[closes[origins] != 0]
    own = np.zeros((len(candles), len(TAIL)))
    for batch in forecaster.forecast(candles, origins, 1, times_after=None):
        own[batch.origins] = _tail_of((batch.futures.closes()[..., 0] - batch.last_close_B1) / abs(batch.last_close_B1))
    parts = []
    for symbol, rows in symbol_rows(candles).items():
        served = origins[(origins >= rows.start) & (origins < rows.stop)]
        times = candles["timestamps"].array[served + 1]
        parts.append(with_rivals(symbol, times, own[served], returns[rows][1:], served - rows.start))
    return pd.concat([part for part in parts if len(part)], ignore_index=True)


def with_rivals(symbol: str, times: Any, own_B3: np.ndarray, returns: np.ndarray, places_B: np.ndarray) -> pd.DataFrame:
    """Return the rows of one series. `places_B` are those in `returns` that the model forecast, as `own_B3`."""
    table = pd.DataFrame({"symbol": symbol, "timestamps": times, "return": returns[places_B]})
    table[list(TAIL)] = own_B3
    returns = np.nan_to_num(returns, posinf=0, neginf=0)
    has_past_B = (places_B >= _LEAST_PAST) & (np.cumsum(returns != 0)[places_B - 1] > 1)
    for name, rival in (("gjr_garch", _gjr_garch), ("filtered_simulation", _filtered_simulation)):
        tail_B3 = np.full(own_B3.shape, np.nan)
        if has_past_B.any():
            tail_B3[has_past_B] = rival(returns, places_B[has_past_B])
        table[[f"{name}_{column}" for column in TAIL]] = tail_B3
    return table


def _tail_of(samples_BQ: np.ndarray) -> np.ndarray:
    samples_BQ1 = samples_BQ[..., None]
    return np.hstack([*quantiles(samples_BQ1, [LEVEL, SHORTFALL_LEVEL]), shortfall(samples_BQ1, SHORTFALL_LEVEL)])


def _gjr_garch(returns: np.ndarray, places_B: np.ndarray) -> np.ndarray:
    """GARCH with Student's t, in which a loss adds more variance than a gain (Glosten and others, 1993)."""
    parts = []
    for served in np.array_split(places_B, min(_MOST_FITS, 1 + len(places_B) // _LEAST_PAST)):
        start = max(0, served[0] - _MOST_PAST)
        if not returns[start : served[0]].any():
            parts.append(np.full((len(served), len(TAIL)), np.nan))
            continue
        fitted = rivals.fit_garch(returns[start : served[-1] + 1], served[0] - start, asymmetric=True)
        parts.append(fitted.deviations_N[served - start, None] * _tail_of(fitted.shocks()[None]))
    return np.concatenate(parts)


def _filtered_simulation(returns: np.ndarray, places_B: np.ndarray) -> np.ndarray:
    """Scale the last 1,000 returns from the deviation before each to today's, which is a moving average's."""
    deviations = np.sqrt(pd.Series(returns**2).ewm(alpha=_NEWEST_WEIGHT).mean().shift().to_numpy())
    shocks = np.divide(returns, deviations, out=np.zeros(len(returns)), where=deviations > 0)
    shocks[: round(1 / _NEWEST_WEIGHT)] = 0  # the average says too little yet
    tail_B3 = np.zeros((len(places_B), len(TAIL)))
    lengths_B = places_B.clip(max=_SIMULATED_PAST)
    for length in np.unique(lengths_B):
        rows = np.flatnonzero(lengths_B == length)
        for some in np.array_split(rows, 1 + len(rows) // 4096):
            tail_B3[some] = _tail_of(shocks[places_B[some, None] + np.arange(-length, 0)])
    return deviations[places_B, None] * tail_B3


def report(table: pd.DataFrame, portfolio: pd.DataFrame | None, period: int | None) -> dict[str, Any]:
    """Test the model and its rivals on all symbols together, on each, and on a portfolio if there is one."""
    table = table.assign(date=to_dates(table["timestamps"], period))
    result = _test_all(table)
    result["by_symbol"] = {str(symbol): _test_one(rows) for symbol, rows in table.groupby("symbol", sort=False)}
    if portfolio is not None:
        result["portfolio"] = _test_one(portfolio.assign(date=portfolio["timestamps"]))
    return result


def _test_one(table: pd.DataFrame) -> dict[str, Any]:
    """Test one series, and list its breaches so that they can be checked."""
    rows = table[table["return"] < table["q01"]]
    breaches = {"timestamps": rows["timestamps"].astype(str), "return": rows["return"], "value_at_risk": -rows["q01"]}
    return _test_all(table) | {"breached": pd.DataFrame(breaches).to_dict("records")}


def _test_all(table: pd.DataFrame) -> dict[str, Any]:
    tested = {}
    for name in RIVAL_TITLES:
        rows = table[table[f"{name}_q01"].notna()]
        if len(rows):
            theirs = _test(rows, f"{name}_")
            ratio = _pinball(rows, "") / theirs["pinball"] if theirs["pinball"] else None
            tested[name] = theirs | {"pinball_ratio": ratio}
    return _test(table, "") | {"rivals": tested}


def _test(table: pd.DataFrame, prefix: str) -> dict[str, Any]:
    returns = table["return"].to_numpy()
    limit, tail_limit, expected = (table[prefix + column].to_numpy() for column in TAIL)
    is_breach = returns < limit
    breaches = int(is_breach.sum())
    symbols = pd.factorize(table["symbol"])[0]
    dates = pd.factorize(table["date"])[0]
    follows = symbols[1:] == symbols[:-1]
    clustering = tail_tests.christoffersen(is_breach[:-1][follows], is_breach[1:][follows])
    design_effect = _design_effect(is_breach, dates)

    is_recent = pd.Series(symbols).groupby(symbols).cumcount(ascending=False) < tail_tests.BASEL_ORIGINS
    recent_breaches, recent_origins = (
        count / (symbols.max() + 1) for count in (is_breach[is_recent].sum(), is_recent.sum())
    )

    # A price that has stood still is forecast to lose nothing. Its first loss counts as an ordinary one of the tail.
    depths = np.divide(returns, expected, out=np.ones(len(returns)), where=expected < 0) * (returns < tail_limit)
    ratio = depths.mean() / SHORTFALL_LEVEL
    independent = len(table) / _design_effect(depths, dates)
    return {
        "origins": len(table),
        "breaches": breaches,
        "breach_rate": breaches / len(table),
        "kupiec_p": tail_tests.p_value(tail_tests.kupiec(breaches, len(table), LEVEL) / design_effect),
        "christoffersen_p": tail_tests.p_value(clustering / design_effect),
        "traffic_light": tail_tests.traffic_light(round(recent_breaches), round(recent_origins)),
        "recent_breaches": float(recent_breaches),
        "shortfall_ratio": finite_or_none(ratio),
        "shortfall_p": tail_tests.shortfall_p_value(ratio, independent, SHORTFALL_LEVEL),
        "pinball": _pinball(table, prefix),
        "design_effect": design_effect,
    }


def _pinball(table: pd.DataFrame, prefix: str) -> float:
    errors = table["return"] - table[f"{prefix}q01"]
    return float(np.maximum(LEVEL * errors, (LEVEL - 1) * errors).mean())


def _design_effect(terms: np.ndarray, dates: np.ndarray) -> float:
    """Return how many times more the terms' sum varies than if they were independent, which is 1 for one symbol.

    Symbols are breached together on a bad day. Tests that counted each of them would reject right models.
    """
    deviations = terms - terms.mean()
    apart = np.square(deviations).sum()
    return max(1.0, round(float(np.square(np.bincount(dates, deviations)).sum() / apart), 6)) if apart else 1.0


def describe(tests: dict[str, Any]) -> list[str]:
    """Put the report into a table and a few sentences."""
    by_symbol = tests["by_symbol"]
    lines = [
        "Value at risk at 99%, one candle ahead from every origin. A p-value under 0.05 rejects a model.",
        f"  {'':22}{'origins':>8}{'breached':>10}{'Kupiec p':>10}{'Christoffersen p':>18}{'Basel':>8}"
        f"{'97.5% ES p':>12}{'pinball, model/rival':>22}",
    ]
    lines += _rows("the model", tests)
    if "portfolio" in tests:
        lines += _rows("the portfolio", tests["portfolio"])
    if len(by_symbol) > 1:
        for zone in ("yellow", "red"):
            if symbols := [symbol for symbol, one in by_symbol.items() if one["traffic_light"] == zone]:
                lines.append(f"Basel's light is {zone} for {first_few(symbols, 8)}.")
        rejected = [symbol for symbol, one in by_symbol.items() if one["kupiec_p"] < _SIGNIFICANCE]
        lines.append(
            f"Kupiec's test rejects the model for {len(rejected):,} of {len(by_symbol):,} symbols, where chance would "
            f"for {_SIGNIFICANCE * len(by_symbol):.1f}{': ' if rejected else ''}{first_few(rejected, 8)}."
        )
    longest = max(one["origins"] for one in by_symbol.values())
    if longest < tail_tests.BASEL_ORIGINS:
        lines.append(f"Passing these tests says little here: Basel asks for 250 origins, and a symbol has {longest}.")
    return lines


def _rows(title: str, tests: dict[str, Any]) -> list[str]:
    titled = {title: tests} | {f"  {RIVAL_TITLES[name]}": rival for name, rival in tests["rivals"].items()}
    return [
        f"  {name:22}{one['origins']:8,}{one['breach_rate']:10.2%}{one['kupiec_p']:10.3f}"
        f"{one['christoffersen_p']:18.3f}{one['traffic_light']:>8}{one['shortfall_p']:12.3f}"
        + (f"{one['pinball_ratio']:22.3f}" if one.get("pinball_ratio") else "")
        for name, one in titled.items()
    ]
