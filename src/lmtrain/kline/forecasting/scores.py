"""The scores of a walk forward, with 95% intervals from a block bootstrap."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.kline.calendar import to_dates
from lmtrain.kline.forecasting.rivals import TITLES

MIN_BLOCKS = 8  # a bootstrap over fewer says too little
MIN_SYMBOLS = 3  # on a date, for a correlation across them
_RESAMPLES = 2000
_RISK = ("pinball", "crps", "qlike", "breach_01", "breach_05")
_WITH_INTERVALS = ("mae_ratio", "direction", "crps_ratio", "coverage", "ic", "rank_ic", "breach_01", "breach_05")


def score_forecasts(table: pd.DataFrame, stride: int, period: int | None = None) -> dict[str, Any]:
    """Compute the metrics of `walk_forward`'s table: overall, for each rival, each symbol, each step and each date."""
    steps = int(table["step"].max())
    values, intervals = bootstrap(_terms(table), blocks_of(table, stride), _metrics)
    metrics = {name: value for name, value in values.items() if not name.startswith(tuple(TITLES))}
    metrics |= {f"{name}_interval": intervals[name] for name in _WITH_INTERVALS}
    rivals = {
        rival: {name: values[f"{rival}_{name}"] for name in (*_RISK, "pinball_ratio", "crps_ratio")}
        | {f"{name}_interval": intervals[f"{rival}_{name}"] for name in ("pinball_ratio", "crps_ratio")}
        | {"origins": int(table[f"{rival}_pinball"].count()) // steps}
        | ({"least_past": int(table[f"{rival}_past"].min())} if f"{rival}_past" in table else {})
        for rival in rivals_in(table)
    }
    return {
        **metrics,
        "origins": len(table) // steps,
        "horizon": steps,
        "stride": stride,
        "rivals": rivals,
        **_cross_section(table[table["step"] == steps], period),
        "by_step": _grouped(table, "step"),
        "by_symbol": _grouped(table, "symbol"),
    }


def rivals_in(table: pd.DataFrame) -> list[str]:
    return [rival for rival in TITLES if f"{rival}_pinball" in table]


def blocks_of(table: pd.DataFrame, stride: int) -> np.ndarray:
    """Assign rows to blocks of time of at least two horizons. A block holds all symbols, as they move together."""
    steps = table["step"].max()
    origins = table["symbol"].value_counts().max() // steps
    count = max(1, int(origins / max(2 * steps / stride, origins ** (1 / 3))))
    return ((table["origin"].rank(method="min") - 1) * count // len(table)).to_numpy()


def bootstrap(
    terms: pd.DataFrame, blocks: np.ndarray, compute: Callable[[pd.DataFrame], pd.DataFrame]
) -> tuple[dict[str, Any], dict[str, list[float] | None]]:
    """Return the metrics that `compute` makes of the terms' sums, and their intervals from resampling the blocks."""
    sums = terms.groupby(blocks).sum().reset_index(drop=True)
    draws = np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES)
    ends = compute(pd.DataFrame(draws) @ sums).replace([np.inf, -np.inf], np.nan).quantile([0.025, 0.975])
    intervals = {
        str(name): pair.tolist() if len(sums) >= MIN_BLOCKS and not pair.hasnans else None
        for name, pair in ends.items()
    }
    return _numbers(compute(sums.sum().to_frame().T).iloc[0]), intervals


def number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None  # JSON has no NaN


def _numbers(row: pd.Series) -> dict[str, Any]:
    return {str(name): number(value) for name, value in row.items()}


def _grouped(table: pd.DataFrame, key: str) -> dict[str, dict[str, Any]]:
    sums = _terms(table, key).groupby(table[key], sort=False).sum()
    metrics = _metrics(sums)
    shown = [name for name in metrics.columns if not name.startswith(tuple(TITLES)) or name.endswith("pinball_ratio")]
    return {
        str(group): _numbers(row) | {"origins": int(origins)}
        for (group, row), origins in zip(metrics[shown].iterrows(), sums["origins"], strict=True)
    }


def _returns(table: pd.DataFrame) -> pd.DataFrame:
    """Return each row's forecast return `x` and real return `y`."""
    moves = pd.DataFrame({"x": table["close"], "y": table["outcome"]}).sub(table["last_close"], axis=0)
    return moves.div(table["last_close"].abs().replace(0, np.nan), axis=0)


def _terms(table: pd.DataFrame, by: str | None = None) -> pd.DataFrame:
    """Return what each row adds to the sums behind the metrics, for the whole table or for groups of its rows.

    Direction, correlations and QLIKE use the last step alone, unless the groups are the steps.
    """
    level = table["last_close"].abs().groupby(table["symbol"]).transform("mean").replace(0, 1)
    weight = 1 if by == "symbol" else level.mean() / level  # as if all symbols had the same price
    outcome = table["outcome"]
    forecast_move, real_move = table["close"] - table["last_close"], outcome - table["last_close"]
    last = (table["step"] == table["step"].max()) | (by == "step")
    terms = {
        "mae": (forecast_move - real_move).abs() * weight,
        "baseline_mae": real_move.abs() * weight,
        "baseline_crps": table["baseline_crps"] * weight,
        "coverage": outcome.between(table["close_q05"], table["close_q95"]),
        "coverage_50": outcome.between(table["close_q25"], table["close_q75"]),
        "right": last & (np.sign(forecast_move) * real_move > 0),
        "called": last & (np.sign(forecast_move) * real_move != 0),
        "origins": last,
    }
    returns = _returns(table)[last]
    for name, pair in (("ic", returns), ("rank_ic", returns.groupby(table[by][last]).rank() if by else returns.rank())):
        x, y = (pair[column] - pair[column].mean() for column in pair)
        moments = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}
        terms |= {f"{name}_{key}": term for key, term in moments.items()}

    for prefix in ("", *(f"{rival}_" for rival in rivals_in(table))):
        is_scored = table[f"{prefix}pinball"].notna()  # a rival skips origins with too short a past
        surprise = (table["realised_volatility"] / table[f"{prefix}volatility"]) ** 2
        surprise = surprise.where(last & (surprise > 0) & np.isfinite(surprise))
        own = {
            "rows": is_scored,
            "qlike": surprise - np.log(surprise) - 1,
            "qlike_rows": surprise.notna(),
            **{f"breach_{tail}": outcome < table[f"{prefix}close_q{tail}"] for tail in ("01", "05")},
            **{name: table[prefix + name] * weight for name in ("pinball", "crps")},
            **{f"our_{name}": table[name] * weight * is_scored for name in ("pinball", "crps")},
        }
        terms |= {prefix + name: term for name, term in own.items()}
    return pd.DataFrame(terms).astype(float)


def _metrics(sums: pd.DataFrame) -> pd.DataFrame:
    def correlation(name: str) -> pd.Series:
        x, y, xx, yy, xy = (sums[f"{name}_{key}"] / sums["origins"] for key in ("x", "y", "xx", "yy", "xy"))
        return (xy - x * y) / ((xx - x * x) * (yy - y * y)) ** 0.5

    means = ("mae", "baseline_mae", "crps", "baseline_crps", "coverage", "coverage_50")
    metrics = {name: sums[name] / sums["rows"] for name in means} | {
        "mae_ratio": sums["mae"] / sums["baseline_mae"],
        "crps_ratio": sums["crps"] / sums["baseline_crps"],
        "direction": sums["right"] / sums["called"],
        "ic": correlation("ic"),
        "rank_ic": correlation("rank_ic"),
    }
    for prefix in ("", *(f"{rival}_" for rival in rivals_in(sums))):
        for name in _RISK:
            metrics[prefix + name] = sums[prefix + name] / sums[prefix + ("qlike_rows" if name == "qlike" else "rows")]
        for name in ("pinball", "crps") if prefix else ():
            metrics[f"{prefix}{name}_ratio"] = sums[f"{prefix}our_{name}"] / sums[prefix + name]
    return pd.DataFrame(metrics)


def _cross_section(table: pd.DataFrame, period: int | None) -> dict[str, Any]:
    """Correlate forecast and real returns across each date's symbols. A ratio is the dates' mean over their spread."""
    dates = to_dates(table["origin"], period)
    returns = _returns(table)[dates.groupby(dates).transform("size") >= MIN_SYMBOLS]
    dates, correlations = dates[returns.index], {}
    for name, pair in (("ic", returns), ("rank_ic", returns.groupby(dates).rank())):
        x, y = (pair[column] - pair[column].groupby(dates).transform("mean") for column in pair)
        sums = pd.DataFrame({"xy": x * y, "xx": x * x, "yy": y * y}).groupby(dates).sum()
        correlations[name] = sums["xy"] / (sums["xx"] * sums["yy"]) ** 0.5
    by_date = pd.DataFrame(correlations)
    return {
        **_numbers(by_date.mean().add_prefix("cross_sectional_")),
        **_numbers((by_date.mean() / by_date.std()).add_prefix("cross_sectional_").add_suffix("_ir")),
        "by_date": {str(date): _numbers(row) for date, row in by_date.iterrows()},
    }
