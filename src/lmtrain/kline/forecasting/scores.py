"""The scores of a walk forward, the verdicts on direction and on risk that follow from them, and both in words.

Every score is computed from sums over the table's rows. So a block bootstrap only has to resample each block's sums to
give all the 95% intervals, and a verdict is `better` only if its interval says so.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.core.stored import scored_on
from lmtrain.errors import first_few
from lmtrain.kline.calendar import to_dates
from lmtrain.kline.forecasting.rivals import RIVALS, TITLES

MIN_BLOCKS = 8  # a bootstrap over fewer says too little
MIN_SYMBOLS = 3  # on a date, for a correlation across them
_RESAMPLES = 2000
_RISK = ("pinball", "crps", "qlike", "breach_01", "breach_05")
_BREACH_LEVELS = {"breach_01": 0.01, "breach_05": 0.05}
_RATIOS = ("pinball_ratio", "crps_ratio")  # of the model's score to a rival's
_WITH_INTERVALS = ("mae_ratio", "direction", "crps_ratio", "coverage", "ic", "rank_ic", "breach_01", "breach_05")

BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
MIN_GAIN = 0.01  # a smaller difference in MAE is none, however sure
MIN_RISK_GAIN = 0.005  # likewise in pinball loss, over each rival
PLAINLY_WORSE = 1.5  # a ratio that needs no interval, which one disaster makes wide and few origins leave out
_SHORT_PAST = 1000  # candles
_RISK_COLUMNS = {  # the width and the format of each
    "pinball_bp": (13, ".4g"),
    "pinball_ratio": (13, ".3f"),
    "crps_bp": (10, ".4g"),
    "qlike": (8, ".3f"),
    "breach_01": (10, ".1%"),
    "breach_05": (10, ".1%"),
}


def score_forecasts(table: pd.DataFrame, stride: int, period: int | None = None) -> dict[str, Any]:
    """Compute the metrics of `walk_forward`'s table: overall, for each rival, each symbol, each step and each date."""
    steps = int(table["step"].max())
    values, intervals = bootstrap(_terms(table), blocks_of(table, stride), _metrics)
    metrics = {name: value for name, value in values.items() if not name.startswith(tuple(TITLES))}
    metrics |= {f"{name}_interval": intervals[name] for name in _WITH_INTERVALS}
    for name in _BREACH_LEVELS:  # resampling cannot show how large a rate of no breaches may be. The rule of three can.
        if metrics[f"{name}_interval"] == [0, 0]:
            metrics[f"{name}_interval"] = [0.0, min(1.0, 3 * steps / len(table))]
    rivals = {}
    for rival in rivals_in(table):
        scores = {name: values[f"{rival}_{name}"] for name in (*_RISK, *_RATIOS)}
        scores |= {f"{name}_interval": intervals[f"{rival}_{name}"] for name in _RATIOS}
        scores["origins"] = int(table[f"{rival}_pinball"].count()) // steps
        if f"{rival}_past" in table:  # the random walk is not fitted
            scores["least_past"] = int(table[f"{rival}_past"].min())
        rivals[rival] = scores
    return {
        **metrics,
        "origins": len(table) // steps,
        "horizon": steps,
        "stride": stride,
        "rivals": rivals,
        "on_shared_origins": _on_shared_origins(table),
        **_cross_section(table[table["step"] == steps], period),
        "by_step": _grouped(table, "step"),
        "by_symbol": _grouped(table, "symbol"),
    }


def _on_shared_origins(table: pd.DataFrame) -> dict[str, Any]:
    """Score every contender where all have a forecast, with the losses in basis points of the mean price."""
    prefixes = _prefixes(table)
    shared = table.dropna(subset=[f"{prefix}pinball" for prefix in prefixes])
    values = _as_json(_metrics(_terms(shared).sum().to_frame().T).iloc[0])
    scale = 1e4 / _price_levels(shared).mean()
    result: dict[str, Any] = {"origins": int((shared["step"] == 1).sum())}
    for prefix in prefixes:
        own = {name: values.get(prefix + name) for name in ("pinball_ratio", "qlike", *_BREACH_LEVELS)}
        losses = {f"{name}_bp": finite_or_none(scale * (values[prefix + name] or 0)) for name in ("pinball", "crps")}
        result[prefix.removesuffix("_") or "model"] = losses | own
    return result


def compare_pinball(table: pd.DataFrame, other: pd.DataFrame, stride: int) -> dict[str, Any]:
    """Return the ratio of one walk's pinball loss to another's from the same origins."""
    terms = pd.DataFrame({"own": table["pinball"], "other": other["pinball"]}).div(_price_levels(table), axis=0)
    values, intervals = bootstrap(
        terms, blocks_of(table, stride), lambda sums: pd.DataFrame({"pinball_ratio": sums["own"] / sums["other"]})
    )
    return values | {"pinball_ratio_interval": intervals["pinball_ratio"]}


def _price_levels(table: pd.DataFrame) -> pd.Series:
    return table["last_close"].abs().groupby(table["symbol"]).transform("mean").replace(0, 1)


def rivals_in(table: pd.DataFrame) -> list[str]:
    return [rival for rival in TITLES if f"{rival}_pinball" in table]


def _prefixes(table: pd.DataFrame) -> list[str]:
    """Return what each contender's columns start with. The model's own have no prefix."""
    return ["", *(f"{rival}_" for rival in rivals_in(table))]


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
    return _as_json(compute(sums.sum().to_frame().T).iloc[0]), intervals


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None  # JSON has no NaN


def _as_json(row: pd.Series) -> dict[str, Any]:
    return {str(name): finite_or_none(value) for name, value in row.items()}


def _grouped(table: pd.DataFrame, key: str) -> dict[str, dict[str, Any]]:
    sums = _terms(table, key).groupby(table[key], sort=False).sum()
    metrics = _metrics(sums)
    shown = [name for name in metrics.columns if not name.startswith(tuple(TITLES)) or name.endswith("pinball_ratio")]
    return {
        str(group): _as_json(row) | {"origins": int(origins)}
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
    level = _price_levels(table)
    weight = 1 if by == "symbol" else level.mean() / level  # as if all symbols had the same price
    outcome = table["outcome"]
    forecast_move = table["close"] - table["last_close"]
    real_move = outcome - table["last_close"]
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
    ranked = returns.groupby(table[by][last]).rank() if by else returns.rank()
    for name, pair in (("ic", returns), ("rank_ic", ranked)):
        x, y = (pair[column] - pair[column].mean() for column in pair)
        moments = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}
        terms |= {f"{name}_{key}": term for key, term in moments.items()}

    for prefix in _prefixes(table):
        is_scored = table[f"{prefix}pinball"].notna()  # a rival skips origins with too short a past
        surprise = (table["realised_volatility"] / table[f"{prefix}volatility"]) ** 2
        surprise = surprise.where(last & (surprise > 0) & np.isfinite(surprise))
        own = {
            "rows": is_scored,
            "qlike": surprise - np.log(surprise) - 1,
            "qlike_rows": surprise.notna(),
            **{f"breach_{tail}": outcome < table[f"{prefix}close_q{tail}"] for tail in ("01", "05")},
            **{name: table[prefix + name] * weight for name in ("pinball", "crps")},
            **{f"our_{name}": (table[name] * weight).where(is_scored, 0) for name in ("pinball", "crps")},
        }
        terms |= {prefix + name: term for name, term in own.items()}
    return pd.DataFrame(terms).astype(float)


def _metrics(sums: pd.DataFrame) -> pd.DataFrame:
    """Turn each row of sums of `_terms` into a row of metrics."""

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
    for prefix in _prefixes(sums):
        for name in _RISK:
            rows = sums[f"{prefix}qlike_rows"] if name == "qlike" else sums[f"{prefix}rows"]
            metrics[prefix + name] = sums[prefix + name] / rows
        if prefix:
            for name in ("pinball", "crps"):
                metrics[f"{prefix}{name}_ratio"] = sums[f"{prefix}our_{name}"] / sums[prefix + name]
    return pd.DataFrame(metrics)


def _cross_section(table: pd.DataFrame, period: int | None) -> dict[str, Any]:
    """Correlate forecast and real returns across each date's symbols. A ratio is the dates' mean over their spread."""
    dates = to_dates(table["origin"], period)
    returns = _returns(table)[dates.groupby(dates).transform("size") >= MIN_SYMBOLS]
    dates = dates[returns.index]
    correlations = {}
    for name, pair in (("ic", returns), ("rank_ic", returns.groupby(dates).rank())):
        x, y = (pair[column] - pair[column].groupby(dates).transform("mean") for column in pair)
        sums = pd.DataFrame({"xy": x * y, "xx": x * x, "yy": y * y}).groupby(dates).sum()
        correlations[name] = sums["xy"] / (sums["xx"] * sums["yy"]) ** 0.5
    by_date = pd.DataFrame(correlations)
    return {
        **_as_json(by_date.mean().add_prefix("cross_sectional_")),
        **_as_json((by_date.mean() / by_date.std()).add_prefix("cross_sectional_").add_suffix("_ir")),
        "by_date": {str(date): _as_json(row) for date, row in by_date.iterrows()},
    }


def with_verdicts(metrics: dict[str, Any]) -> dict[str, Any]:
    """Add the verdicts. A model is better at risk only if it beats every rival and its tails hold."""
    direction = _compare(metrics["mae_ratio"], metrics["mae_ratio_interval"], MIN_GAIN, MIN_GAIN)
    rivals = metrics["rivals"]
    against = {
        name: _compare(rival["pinball_ratio"], rival["pinball_ratio_interval"], MIN_RISK_GAIN, 0)
        for name, rival in rivals.items()
    }
    winners = [name for name in rivals if against[name] == WORSE]
    best = max(winners or rivals, key=lambda name: rivals[name]["pinball_ratio"] or 0)
    if winners:
        risk = WORSE
    elif set(against.values()) == {BETTER} and not _missed_levels(metrics):
        risk = BETTER
    else:
        risk = UNCLEAR
    return {
        "direction_verdict": direction,
        "risk_verdict": risk,
        "best_rival": best,
        "risk_ratio": rivals[best]["pinball_ratio"],
        "risk_ratio_interval": rivals[best]["pinball_ratio_interval"],
        **metrics,
    }


def _missed_levels(metrics: dict[str, Any]) -> list[str]:
    """Return the breach rates whose intervals exclude their levels."""
    intervals = {name: metrics.get(f"{name}_interval") or (0, 1) for name in _BREACH_LEVELS}
    return [name for name, (low, high) in intervals.items() if not low <= _BREACH_LEVELS[name] <= high]


def _compare(ratio: float | None, interval: list[float] | None, least_gain: float, least_loss: float) -> str:
    low, high = interval or (0, math.inf)
    if ratio is None:
        return UNCLEAR
    if ratio >= PLAINLY_WORSE or (low > 1 and ratio >= 1 + least_loss):
        return WORSE
    return BETTER if high < 1 and ratio <= 1 - least_gain else UNCLEAR


def describe_verdict(metrics: dict[str, Any]) -> str:
    """Put the metrics into a few lines."""
    opening = f"On {scored_on(metrics, 'these candles')} ({metrics['origins']:,} origins, horizon {metrics['horizon']})"
    if metrics["mae_ratio"] is None:
        return f"{opening} the close never moves, so there is no clear difference from the naive forecast."
    direction = _finding(metrics["direction_verdict"], "the naive forecast")
    lines = [
        f"{opening}:",
        f"Direction: {direction}. Its MAE is {metrics['mae_ratio']:.3f} times the last close's "
        f"({describe_interval(metrics['mae_ratio_interval'])}).",
    ]
    if metrics["risk_ratio"]:
        lines += _describe_risk(metrics)
    lines.append(
        f"Its CRPS is {metrics['crps_ratio']:.3f} times a random walk's, "
        f"and its 90% band held {metrics['coverage']:.0%} of the outcomes."
    )
    lines += [_describe_input(kind, gain) for kind, gain in metrics.get("inputs", {}).items()]
    portfolio = metrics.get("portfolio")
    if portfolio:
        interval = describe_interval(portfolio["breach_05_interval"], ".1%")
        lines.append(
            f"The portfolio lost more than its 1% value at risk {portfolio['breach_01']:.1%} of the time, and more "
            f"than its 5% one {portfolio['breach_05']:.1%} ({interval})."
        )
    return "\n".join(lines)


def _describe_input(kind: str, gain: dict[str, Any]) -> str:
    names = first_few(gain["names"], 5)
    if gain.get("at_events", {}) is None:
        return f"None of the events ({names}) falls on these candles."
    if gain["pinball_ratio"] in (1, None):
        return f"The {kind} ({names}) change no forecast, as training found no clear effect."
    line = (
        f"With the {kind} ({names}), the pinball loss is {gain['pinball_ratio']:.3f} times what it is without them "
        f"({describe_interval(gain['pinball_ratio_interval'])}). They go to HAR too, where it is fitted."
    )
    at_events = gain.get("at_events")
    if at_events and at_events["pinball_ratio"]:
        line += (
            f" On the candles that hold one ({at_events['origins']:,}), it is {at_events['pinball_ratio']:.3f} times, "
            f"and the 90% band held {at_events['coverage']:.0%}, against {at_events['coverage_without']:.0%} without."
        )
    return line


def describe_interval(interval: list[float] | None, form: str = ".3f") -> str:
    if not interval:
        return "too few origins for an interval"
    return f"95% interval {interval[0]:{form}} to {interval[1]:{form}}"


def _finding(verdict: str, rival: str) -> str:
    if verdict == UNCLEAR:
        return f"there is no clear difference between the model and {rival}"
    return f"the model is {verdict} than {rival}"


def _describe_risk(metrics: dict[str, Any]) -> list[str]:
    rivals = metrics["rivals"]
    best = TITLES[metrics["best_rival"]]
    verdict = metrics["risk_verdict"]
    finding = f"{best} is better than the model" if verdict == WORSE else _finding(verdict, f"its best rival, {best}")
    lines = [
        f"Risk: {finding}. The model's pinball loss is {metrics['risk_ratio']:.3f} times that one's "
        f"({describe_interval(metrics['risk_ratio_interval'])}).",
    ]
    if "on_shared_origins" in metrics:
        lines += _risk_table(metrics["on_shared_origins"], metrics["origins"])
    for name in _missed_levels(metrics):
        lines.append(
            f"Its {_BREACH_LEVELS[name]:.0%} quantile does not hold: {metrics[name]:.1%} of the outcomes fell under it "
            f"({describe_interval(metrics[f'{name}_interval'], '.1%')}), which rules out a verdict of better."
        )
    fitted = [rivals[name] for name in RIVALS if name in rivals]
    if not fitted:
        return [*lines, "No origin has enough candles before it to fit GARCH and HAR. Give more of the history."]
    past = fitted[0]["least_past"]
    if metrics["split"] == "file" and past < _SHORT_PAST:
        lines.append(f"GARCH and HAR had as few as {past} candles to learn from. The whole history is fairer to them.")
    return lines


def _risk_table(shared: dict[str, Any], origins: int) -> list[str]:
    lines = [
        f"  {'':14}{'pinball, bp':>13}{'model/rival':>13}{'CRPS, bp':>10}{'QLIKE':>8}{'under 1%':>10}{'under 5%':>10}",
        *(
            _risk_row(title, shared[name])
            for name, title in ({"model": "the model"} | TITLES).items()
            if name in shared
        ),
        "  Lower losses are better. A bp is a basis point of the price, or 0.01%.",
    ]
    if shared["origins"] < origins:
        lines.append(
            f"  These are the {shared['origins']:,} origins with enough candles before them for GARCH and HAR."
        )
    return lines


def _risk_row(title: str, scores: dict[str, Any]) -> str:
    row = f"  {title:14}"
    for name, (width, form) in _RISK_COLUMNS.items():
        cell = "" if scores.get(name) is None else format(scores[name], form)
        row += cell.rjust(width)
    return row
