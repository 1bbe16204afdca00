"""Forecasts from many past origins beside what real_move, and whether they beat the last close."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from lmtrain.core.stored import scored_on
from lmtrain.kline.forecast.calibration import crps, walk_deviation
from lmtrain.kline.forecast.forecaster import Forecaster
from lmtrain.kline.forecast.tables import LEVELS, median_candles

MIN_BLOCKS = 8  # a bootstrap over fewer says too little
MIN_GAIN = 0.01  # a smaller difference in MAE is none, however sure
_RESAMPLES = 2000


def walk_forward(forecaster: Forecaster, candles: pd.DataFrame, origins: np.ndarray, steps: int) -> pd.DataFrame:
    """Return a row for each origin and step, with the forecast of close, the outcome, and both CRPS."""
    parts, times = [], candles["timestamps"].array
    for batch in forecaster.sample_paths(candles, origins, steps):
        rows, ahead = batch.origins.repeat(steps), np.tile(np.arange(1, steps + 1), len(batch.origins))
        outcomes_BS, forecast = batch.outcomes_BS(candles), median_candles(batch)
        walk = _normal_crps(outcomes_BS - batch.last_close_B1, walk_deviation(batch.history_BTC, steps))
        columns = {
            "symbol": candles["symbol"].array[rows],
            "origin": times[rows],
            "step": ahead,
            "timestamps": times[rows + ahead],
            "last_close": batch.last_close_B1.repeat(steps),
            **{name: forecast[name] for name in ("close", *LEVELS)},
            "outcome": outcomes_BS.ravel(),
            "crps": crps(batch.paths_BPSC[..., 3], outcomes_BS).ravel(),
            "baseline_crps": walk.ravel(),
        }
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


def _normal_crps(errors: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    z = torch.tensor(errors / np.where(deviations > 0, deviations, 1))
    standard = z * torch.erf(z / 2**0.5) + (2 / math.pi) ** 0.5 * torch.exp(-(z**2) / 2) - math.pi**-0.5
    return np.where(deviations > 0, deviations * standard.numpy(), abs(errors))


def score_forecasts(table: pd.DataFrame, stride: int) -> dict[str, Any]:
    """Compute the metrics of `walk_forward`'s table, with 95% intervals from a block bootstrap."""
    steps, blocks = int(table["step"].max()), _blocks(table, stride)
    sums = _terms(table).groupby(blocks).sum()
    draws = np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES)
    whole, resampled = (
        _metrics(sums.sum().to_frame().T).iloc[0],
        _metrics(pd.DataFrame(draws) @ sums.reset_index(drop=True)),
    )
    metrics: dict[str, Any] = {str(name): _number(value) for name, value in whole.items()}
    for name in ("mae_ratio", "direction", "crps_ratio", "coverage", "ic", "rank_ic"):
        ends = [_number(end) for end in resampled[name].quantile([0.025, 0.975])]
        metrics[f"{name}_interval"] = ends if len(sums) >= MIN_BLOCKS and None not in ends else None
    (low, high), ratio = metrics["mae_ratio_interval"] or (0, math.inf), metrics["mae_ratio"]
    verdict = "no clear difference"
    if (high < 1 or low > 1) and abs(ratio - 1) >= MIN_GAIN:
        verdict = "better" if ratio < 1 else "worse"
    return {"verdict": verdict, **metrics, "origins": len(table) // steps, "horizon": steps, "stride": stride}


def _blocks(table: pd.DataFrame, stride: int) -> np.ndarray:
    """Assign rows to blocks of time of at least two horizons. A block holds all symbols, as they move together."""
    steps = table["step"].max()
    origins = table["symbol"].value_counts().max() // steps
    count = max(1, int(origins / max(2 * steps / stride, origins ** (1 / 3))))
    return ((table["origin"].rank(method="min") - 1) * count // len(table)).to_numpy()


def _terms(table: pd.DataFrame) -> pd.DataFrame:
    """Return what each row adds to the sums behind the metrics. Direction and correlations use the last step alone."""
    level = table["last_close"].abs().groupby(table["symbol"]).transform("mean").replace(0, 1)
    weight = level.mean() / level  # as if all symbols had the same price
    forecast_move, real_move, outcome = (
        table["close"] - table["last_close"],
        table["outcome"] - table["last_close"],
        table["outcome"],
    )
    last = table["step"] == table["step"].max()
    terms = {
        "rows": 1,
        "mae": (forecast_move - real_move).abs() * weight,
        "baseline_mae": real_move.abs() * weight,
        "crps": table["crps"] * weight,
        "baseline_crps": table["baseline_crps"] * weight,
        "coverage": outcome.between(table["close_q05"], table["close_q95"]),
        "coverage_50": outcome.between(table["close_q25"], table["close_q75"]),
        "right": last & (forecast_move * real_move > 0),
        "called": last & (forecast_move * real_move != 0),
        "origins": last,
    }
    returns = pd.DataFrame({"x": forecast_move, "y": real_move}).div(
        table["last_close"].abs().replace(0, np.nan), axis=0
    )[last]
    for name, pair in (("ic", returns), ("rank_ic", returns.rank())):
        x, y = (pair[column] - pair[column].mean() for column in pair)
        moments = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}
        terms |= {f"{name}_{key}": term for key, term in moments.items()}
    return pd.DataFrame(terms).astype(float)


def _metrics(sums: pd.DataFrame) -> pd.DataFrame:
    means = sums.div(sums["rows"], axis=0)

    def correlation(name: str) -> pd.Series:
        x, y, xx, yy, xy = (sums[f"{name}_{key}"] / sums["origins"] for key in ("x", "y", "xx", "yy", "xy"))
        return (xy - x * y) / ((xx - x * x) * (yy - y * y)) ** 0.5

    return (
        means[["mae", "baseline_mae", "crps", "baseline_crps", "coverage", "coverage_50"]]
        .assign(
            mae_ratio=sums["mae"] / sums["baseline_mae"],
            crps_ratio=sums["crps"] / sums["baseline_crps"],
            direction=sums["right"] / sums["called"],
            ic=correlation("ic"),
            rank_ic=correlation("rank_ic"),
        )
        .replace([np.inf, -np.inf], np.nan)
    )


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)  # JSON has no NaN


def describe_verdict(metrics: dict[str, Any]) -> str:
    opening = f"On {scored_on(metrics, 'these candles')} ({metrics['origins']:,} origins, horizon {metrics['horizon']})"
    if metrics["mae_ratio"] is None:
        return f"{opening} the close never moves, so there is no clear difference from the naive forecast."
    finding = {
        "better": "the model is better than the naive forecast",
        "worse": "the model is worse than the naive forecast",
        "no clear difference": "there is no clear difference between the model and the naive forecast",
    }[metrics["verdict"]]
    interval = metrics["mae_ratio_interval"]
    doubt = "95% interval {:.3f} to {:.3f}".format(*interval) if interval else "too few origins for an interval"
    return (
        f"{opening} {finding}: its MAE is {metrics['mae_ratio']:.3f} times the last close's ({doubt}). "
        f"Its CRPS is {metrics['crps_ratio']:.3f} times a random walk's, "
        f"and its 90% band held {metrics['coverage']:.0%} of the outcomes."
    )
