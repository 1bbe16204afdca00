"""Keeping a model current: it learns from the candles that it has not trained on, and is calibrated again."""

import copy
import logging
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from lmtrain.core.batches import evenly_spaced
from lmtrain.errors import UserError
from lmtrain.kline import leakage
from lmtrain.kline.forecasting.learning import learn
from lmtrain.kline.forecasting.origins import possible_origins, was_seen
from lmtrain.kline.splits import Period, longest_symbol

if TYPE_CHECKING:
    from lmtrain.kline.forecasting.trained import ForecastModel

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound="ForecastModel")

MIN_CALIBRATED = 200  # origins. Neighbours share most of their outcomes, so fewer give bands that are mostly luck.
_OLD_CALIBRATION = 2000  # the origins that it counts for, beside the new ones
_MOST_SYMBOLS = 24  # that a rehearsal is scored on, as each takes a fit of HAR
_REPORTED = ("pinball", "crps_ratio", "mae_ratio", "coverage", "breach_05", "risk_ratio", "best_rival")


def update_and_report(model: Model, candles: pd.DataFrame, seed: int) -> Model:
    """Return an updated copy, with a report as its `outcome`.

    The copy has learnt from every candle, so none is left to score it on. A rehearsal without the newest is scored.
    """
    new_model, report = updated(model, candles, seed)
    if not report["calibrated"]:
        log.warning(
            f"The new candles give {report['new_origins']} origins, too few to calibrate on, so the model keeps its "
            f"calibration. A new one needs {MIN_CALIBRATED}."
        )
    new_model.outcome = {"update": report | _rehearse(model, candles, seed)}
    return new_model


def updated(model: Model, candles: pd.DataFrame, seed: int) -> tuple[Model, dict[str, Any]]:
    """Return a copy that has learnt from the candles, and what was done."""
    is_new = ~leakage.was_trained_on(candles, model.data)
    if not is_new.any():
        latest = max(last for _, last in leakage.trained_periods(model.data))
        raise UserError(f"This model has trained on all of these candles. Give some from after {latest}.")
    model = copy.deepcopy(model)
    lessons = model.lessons(candles)
    if not is_new[lessons.ends].any():
        raise UserError(
            f"There are too few candles to learn from: {longest_symbol(candles):,} of one symbol, and a window needs "
            f"{lessons.length}. Give the new candles together with some of their history."
        )
    steps = learn(model.network, lessons, is_new, seed)

    new = Period("file", candles, ~is_new)
    origins = len(model.calibration_origins(new))
    if origins >= MIN_CALIBRATED:
        model.data["calibration"] = model.refit_calibration(new, origins / (origins + _OLD_CALIBRATION))
    model.data = leakage.with_update(model.data, candles)
    report = {"new_candles": int(is_new.sum()), "steps": steps, "new_origins": origins}
    return model, report | {"calibrated": origins >= MIN_CALIBRATED}


def _rehearse(model: "ForecastModel", candles: pd.DataFrame, seed: int) -> dict[str, Any]:
    """Score the later half of the unseen origins with the model, and with one that has learnt all before them."""
    forecaster, steps = model.forecaster(), max(1, model.spec.horizon)
    is_seen = was_seen(Period.alone("file", candles), model.data)
    times = candles["timestamps"].iloc[possible_origins(candles, forecaster.scored_history, steps, is_seen)]
    unscored = {"before": None, "after": None}
    if len(times) < 2 * steps:
        return unscored
    cut = times.quantile(0.5, interpolation="higher")
    is_earlier = (candles["timestamps"] < cut).to_numpy()
    try:
        rehearsed, _ = updated(model, candles[is_earlier].reset_index(drop=True), seed)
    except UserError:  # too few candles come before the cut
        return unscored
    symbols = candles["symbol"][times.index[times >= cut]].unique()
    is_scored = candles["symbol"].isin(symbols[evenly_spaced(len(symbols), _MOST_SYMBOLS)]).to_numpy()
    is_history = np.logical_or(is_earlier, is_seen)[is_scored]
    period, report = Period("file", candles[is_scored].reset_index(drop=True), is_history), {}
    for name, one in (("before", model), ("after", rehearsed)):
        # HAR is the stronger rival, and GARCH would take longer than the update.
        _, metrics = one.walk_forward(one.forecaster(), period, most_origins=one.most_origins // 4, rivals=["har"])
        report[name] = {key: metrics[key] for key in _REPORTED}
    return report | {"scored_from": str(cut), "origins": metrics["origins"]}


def describe_update(report: dict[str, Any]) -> str:
    done = f"Learnt from {report['new_candles']:,} new candles in {report['steps']} steps, and "
    done += "calibrated again." if report["calibrated"] else "kept the calibration."
    before, after = report["before"], report["after"]
    if not before or not before["pinball"]:
        return f"{done} There are too few unseen candles to score the update on."
    return (
        f"{done}\nRehearsed without the candles from {report['scored_from']} on, and scored on those "
        f"({report['origins']:,} origins): the pinball loss went from {before['pinball']:.4g} to "
        f"{after['pinball']:.4g}, and the 90% band's coverage from {before['coverage']:.0%} to {after['coverage']:.0%}."
    )
