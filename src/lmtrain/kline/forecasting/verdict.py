"""What the scores of a walk forward come to: a verdict on direction, one on risk, and both in words."""

import math
from typing import Any

from lmtrain.core.stored import scored_on
from lmtrain.kline.forecasting.rivals import RIVALS, TITLES

BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
MIN_GAIN = 0.01  # a smaller difference in MAE is none, however sure
MIN_RISK_GAIN = 0.005  # likewise in pinball loss, over each rival
PLAINLY_WORSE = 1.5  # a ratio that needs no interval, which one disaster makes wide and few origins leave out
_SHORT_PAST = 1000  # candles


def with_verdicts(metrics: dict[str, Any]) -> dict[str, Any]:
    """Add the verdicts. A model is better at risk only if it beats every rival, and worse if any beats it."""
    direction = _compare(metrics["mae_ratio"], metrics["mae_ratio_interval"], MIN_GAIN, MIN_GAIN)
    rivals = metrics["rivals"]
    against = {
        name: _compare(rival["pinball_ratio"], rival["pinball_ratio_interval"], MIN_RISK_GAIN, 0)
        for name, rival in rivals.items()
    }
    winners = [name for name in rivals if against[name] == WORSE]
    best = max(winners or rivals, key=lambda name: rivals[name]["pinball_ratio"] or 0)
    return {
        "verdict": WORSE if (metrics["crps_ratio"] or 0) >= PLAINLY_WORSE else direction,
        "direction_verdict": direction,
        "risk_verdict": WORSE if winners else BETTER if {*against.values()} == {BETTER} else UNCLEAR,
        "best_rival": best,
        "risk_ratio": rivals[best]["pinball_ratio"],
        "risk_ratio_interval": rivals[best]["pinball_ratio_interval"],
        **metrics,
    }


def _compare(ratio: float | None, interval: list[float] | None, least_gain: float, least_loss: float) -> str:
    low, high = interval or (0, math.inf)
    if ratio is None:
        return UNCLEAR
    if ratio >= PLAINLY_WORSE or (low > 1 and ratio >= 1 + least_loss):
        return WORSE
    return BETTER if high < 1 and ratio <= 1 - least_gain else UNCLEAR


def describe_verdict(metrics: dict[str, Any]) -> str:
    """Put the metrics into a few lines. Those that an earlier lmtrain stored have no rivals."""
    opening = f"On {scored_on(metrics, 'these candles')} ({metrics['origins']:,} origins, horizon {metrics['horizon']})"
    if metrics["mae_ratio"] is None:
        return f"{opening} the close never moves, so there is no clear difference from the naive forecast."
    direction = _finding(metrics.get("direction_verdict", metrics["verdict"]), "the naive forecast")
    lines = [
        f"{opening}:",
        f"Direction: {direction}. Its MAE is {metrics['mae_ratio']:.3f} times the last close's "
        f"({describe_interval(metrics['mae_ratio_interval'])}).",
        *(_describe_risk(metrics) if metrics.get("risk_ratio") else []),
        f"Its CRPS is {metrics['crps_ratio']:.3f} times a random walk's, "
        f"and its 90% band held {metrics['coverage']:.0%} of the outcomes.",
    ]
    if portfolio := metrics.get("portfolio"):
        lines.append(
            f"The portfolio lost more than its 1% value at risk {portfolio['breach_01']:.1%} of the time, and more "
            f"than its 5% one {portfolio['breach_05']:.1%} ({describe_interval(portfolio['breach_05_interval'])})."
        )
    return "\n".join(lines)


def describe_interval(interval: list[float] | None) -> str:
    return "95% interval {:.3f} to {:.3f}".format(*interval) if interval else "too few origins for an interval"


def _finding(verdict: str, rival: str) -> str:
    if verdict == UNCLEAR:
        return f"there is no clear difference between the model and {rival}"
    return f"the model is {verdict} than {rival}"


def _describe_risk(metrics: dict[str, Any]) -> list[str]:
    rivals, best, verdict = metrics["rivals"], TITLES[metrics["best_rival"]], metrics["risk_verdict"]
    finding = f"{best} is better than the model" if verdict == WORSE else _finding(verdict, f"its best rival, {best}")
    lines = [
        f"Risk: {finding}. The model's pinball loss is {metrics['risk_ratio']:.3f} times that one's "
        f"({describe_interval(metrics['risk_ratio_interval'])}).",
        f"  {'':14}{'pinball':>11}{'model/rival':>13}{'CRPS':>11}{'QLIKE':>8}{'under 1%':>10}{'under 5%':>10}",
    ]
    cells = {"pinball": "11.4g", "pinball_ratio": "13.3f", "crps": "11.4g", "qlike": "8.3f"}
    cells |= {"breach_01": "10.1%", "breach_05": "10.1%"}
    for title, scores in {"the model": metrics, **{TITLES[name]: rivals[name] for name in rivals}}.items():
        row = (
            " " * int(form.partition(".")[0]) if scores.get(name) is None else format(scores[name], form)
            for name, form in cells.items()
        )
        lines.append(f"  {title:14}{''.join(row)}")
    fitted = [rivals[name] for name in RIVALS if name in rivals]
    if not fitted:
        return [*lines, "No origin has enough candles before it to fit GARCH and HAR. Give more of the history."]
    if (origins := fitted[0]["origins"]) < metrics["origins"]:
        lines.append(f"GARCH and HAR are compared at the {origins:,} origins with enough candles before them.")
    if metrics["split"] == "file" and (past := fitted[0]["least_past"]) < _SHORT_PAST:
        lines.append(f"GARCH and HAR had as few as {past} candles to learn from. The whole history is fairer to them.")
    return lines
