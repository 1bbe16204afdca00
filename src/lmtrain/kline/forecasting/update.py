"""The steps of an update: finding the new candles, learning from them, and planning the rehearsal that scores it.

An updated model has learnt from every candle, so none is left to score it on. A rehearsal repeats the update without
the newest candles, and is scored on those. Learning needs no Trainer: it takes seconds, is never resumed, and has to
start quickly.

Updates add up. Each one calibrates on all the candles since the first of a `Chain`, starting from the calibration
before that one, and takes the steps that those candles are still owed. So daily updates end where one large one would.
"""

import copy
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.hardware import seed_generators
from lmtrain.errors import UserError
from lmtrain.kline import leakage
from lmtrain.kline.forecasting.walk import possible_origins, was_seen
from lmtrain.kline.splits import Period, longest_symbol

if TYPE_CHECKING:
    from lmtrain.kline.forecasting.trained import ForecastModel

Model = TypeVar("Model", bound="ForecastModel")

_MOST_STEPS = 60
_CANDLES_A_STEP = 25  # so that a few new candles are not learnt by heart
_BATCH_SIZE = 16
_WARM_UP_STEPS = 5
_MOST_OF = 0.9  # the candles of earlier updates, which a file must hold to continue their chain
_MOST_SYMBOLS = 24  # that a rehearsal is scored on, as each takes a fit of HAR
_OLD_ORIGINS = 2000  # what the old calibration counts for, beside the new origins
_REHEARSAL_SCORES = ("pinball", "crps_ratio", "mae_ratio", "coverage", "breach_05", "risk_ratio", "best_rival")


class UpdateWindows(NamedTuple):
    """A table's training windows, as a kind of model offers them."""

    ends: np.ndarray  # the row of each window's last candle
    loss: Callable[[np.ndarray], Tensor]  # of the windows with these indices
    length: int  # of a window
    learning_rate: float  # AdamW's


class Chain(NamedTuple):
    """Successive updates, as a data record holds them under `update_chain`."""

    first: int  # the place of its first update among the record's
    calibration: dict[str, Any] | None  # before that one
    candles: int = 0  # that it has learnt so far

    @classmethod
    def continued(cls, candles: pd.DataFrame, record: Mapping[str, Any], is_new: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the record's chain and which candles have come since it began. A file that lacks some starts anew."""
        updates = record.get("updates", [])
        if "update_chain" in record:
            chain = cls(**record["update_chain"])
            is_since = ~leakage.was_trained_on(candles, {**record, "updates": updates[: chain.first]})
            if (is_since & ~is_new).sum() >= _MOST_OF * chain.candles:
                return chain, is_since
        return cls(len(updates), record.get("calibration")), is_new


def updated(old: Model, candles: pd.DataFrame, seed: int) -> tuple[Model, dict[str, Any]]:
    """Return a copy that has learnt from the candles, and a report of what was done."""
    is_new = _find_new(candles, old.data)
    model = copy.deepcopy(old)
    windows = model.update_windows(candles)
    _check_windows(windows, candles, is_new)
    chain, is_since = Chain.continued(candles, old.data, is_new)
    steps = _learn(model.network, windows, is_since, chain.candles, seed)

    new = _completed_by(candles, is_since, model.calibrated_steps)
    origins = len(model.calibration_origins(new))
    if origins:
        model.data["calibration"] = chain.calibration
        model.data["calibration"] = model.refit_calibration(new, origins / (origins + _OLD_ORIGINS))
    model.data = leakage.with_update(model.data, candles)
    model.data["update_chain"] = chain._replace(candles=int(is_since.sum()))._asdict()
    report = {"new_candles": int(is_new.sum()), "steps": steps, "new_origins": origins, "calibrated": origins > 0}
    return model, report


def _completed_by(candles: pd.DataFrame, is_new: np.ndarray, steps: int) -> Period:
    """Return the period of the origins whose last step is new. So one new candle gives one origin, at any horizon."""
    last_steps = pd.Series(is_new).groupby(candles["symbol"].to_numpy()).shift(-steps, fill_value=False)
    return Period("file", candles, is_history=~(is_new | last_steps.to_numpy(bool)))


def _find_new(candles: pd.DataFrame, record: Mapping[str, Any]) -> np.ndarray:
    """Return whether each candle is new to the model of this data record, or refuse if none is."""
    is_new = ~leakage.was_trained_on(candles, record)
    if not is_new.any():
        latest = max(last for _, last in leakage.trained_periods(record))
        raise UserError(f"This model has trained on all of these candles. Give some from after {latest}.")
    changes = candles.groupby("symbol", sort=False)["close"].diff()[is_new].dropna()
    if len(changes) > 1 and not changes.any():
        raise UserError("The new candles' prices never move, so there is nothing to learn from them. Check the file.")
    return is_new


def _check_windows(windows: UpdateWindows, candles: pd.DataFrame, is_new: np.ndarray) -> None:
    """Refuse candles that fill no window which ends in a new one."""
    if not is_new[windows.ends].any():
        raise UserError(
            f"There are too few candles to learn from: {longest_symbol(candles):,} of one symbol, and a window needs "
            f"{windows.length}. Give the new candles together with some of their history."
        )


def _learn(network: nn.Module, windows: UpdateWindows, is_since: np.ndarray, learnt: int, seed: int) -> int:
    """Train on the candles since a chain began, of which `learnt` have had their steps. Return the steps taken.

    Half of each batch ends anywhere, so that old candles are not forgotten.
    """
    new = np.flatnonzero(is_since[windows.ends])
    rng = np.random.default_rng([seed, learnt])
    owed = math.ceil(is_since.sum() / _CANDLES_A_STEP) - math.ceil(learnt / _CANDLES_A_STEP)
    steps = min(_MOST_STEPS, max(0, owed))
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, windows.learning_rate, betas=(0.9, 0.99), weight_decay=0.0)
    with torch.random.fork_rng([]), torch.enable_grad():
        seed_generators(weights[0].device, seed)
        network.train()
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = windows.learning_rate * min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
            from_new = rng.choice(new, _BATCH_SIZE // 2)
            from_all = rng.choice(len(windows.ends), _BATCH_SIZE // 2)
            windows.loss(np.concatenate([from_new, from_all])).backward()
            if nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
    network.eval()
    return steps


class Rehearsal(NamedTuple):
    cut: pd.Timestamp
    to_learn: pd.DataFrame  # the candles before the cut
    to_score: Period


def rehearse(old: "ForecastModel", candles: pd.DataFrame, steps: int, seed: int) -> dict[str, Any]:
    """Score this model, and one updated without the newest candles, on those candles."""
    report: dict[str, Any] = {"before": None, "after": None}
    rehearsal = _plan_rehearsal(candles, old.data, old.forecaster().scored_history, steps)
    if rehearsal is None:
        return report
    try:
        rehearsed, _ = updated(old, rehearsal.to_learn, seed)
    except UserError:  # too few candles come before the cut
        return report
    for name, model in (("before", old), ("after", rehearsed)):
        # HAR is the stronger rival, and GARCH would take longer than the update.
        _, metrics = model.walk_forward(
            model.forecaster(), rehearsal.to_score, most_origins=model.most_origins // 4, rivals=["har"]
        )
        report[name] = {key: metrics[key] for key in _REHEARSAL_SCORES}
    return report | {"scored_from": str(rehearsal.cut), "origins": metrics["origins"]}


def _plan_rehearsal(candles: pd.DataFrame, record: Mapping[str, Any], history: int, steps: int) -> Rehearsal | None:
    """Hold back the later half of the origins that the model has not seen. Return None if there are too few."""
    is_seen = was_seen(Period.alone("file", candles), record)
    times = candles["timestamps"].iloc[possible_origins(candles, history, steps, is_seen)]
    if len(times) < 2 * steps:
        return None
    cut = times.quantile(0.5, interpolation="higher")
    is_earlier = (candles["timestamps"] < cut).to_numpy()
    symbols = candles["symbol"][times.index[times >= cut]].unique()
    is_scored = candles["symbol"].isin(symbols[evenly_spaced(len(symbols), _MOST_SYMBOLS)]).to_numpy()
    is_history = np.logical_or(is_earlier, is_seen)[is_scored]
    to_score = Period("file", candles[is_scored].reset_index(drop=True), is_history)
    return Rehearsal(cut, candles[is_earlier].reset_index(drop=True), to_score)


def describe_update(report: dict[str, Any]) -> str:
    done = f"Learnt from {report['new_candles']:,} new candles in {report['steps']} steps, and "
    if report["calibrated"]:
        done += f"calibrated again on {report['new_origins']:,} origins, those of earlier updates included."
    else:
        done += "kept the calibration, for want of history before them."
    before = report["before"]
    after = report["after"]
    if not before or not before["pinball"]:
        return f"{done} There are too few unseen candles to score the update on."
    return (
        f"{done}\nRehearsed without the candles from {report['scored_from']} on, and scored on those "
        f"({report['origins']:,} origins): the pinball loss went from {before['pinball']:.4g} to "
        f"{after['pinball']:.4g}, and the 90% band's coverage from {before['coverage']:.0%} to {after['coverage']:.0%}."
    )
