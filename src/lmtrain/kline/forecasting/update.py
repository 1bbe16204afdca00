"""The steps of an update: finding the new candles, learning from them, and planning the rehearsal that scores it.

An updated model has learnt from every candle, so none is left to score it on. A rehearsal repeats the update without
the newest candles, and is scored on those. Learning needs no Trainer: it takes seconds, is never resumed, and has to
start quickly.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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

_MOST_STEPS = 60
_CANDLES_A_STEP = 25  # so that a few new candles are not learnt by heart
_BATCH_SIZE = 16
_WARM_UP_STEPS = 5
_MOST_SYMBOLS = 24  # that a rehearsal is scored on, as each takes a fit of HAR

MIN_CALIBRATED = 200  # origins. Neighbours share most of their outcomes, so fewer give bands that are mostly luck.
OLD_CALIBRATION_ORIGINS = 2000  # what the old calibration counts for, beside the new origins


class UpdateWindows(NamedTuple):
    """A table's training windows, as a kind of model offers them."""

    ends: np.ndarray  # the row of each window's last candle
    loss: Callable[[np.ndarray], Tensor]  # of the windows with these indices
    length: int  # of a window
    learning_rate: float  # AdamW's


def find_new(candles: pd.DataFrame, record: Mapping[str, Any]) -> np.ndarray:
    """Return whether each candle is new to the model of this data record, or refuse if none is."""
    is_new = ~leakage.was_trained_on(candles, record)
    if not is_new.any():
        latest = max(last for _, last in leakage.trained_periods(record))
        raise UserError(f"This model has trained on all of these candles. Give some from after {latest}.")
    changes = candles.groupby("symbol", sort=False)["close"].diff()[is_new].dropna()
    if len(changes) > 1 and not changes.any():
        raise UserError("The new candles' prices never move, so there is nothing to learn from them. Check the file.")
    return is_new


def check_windows(windows: UpdateWindows, candles: pd.DataFrame, is_new: np.ndarray) -> None:
    """Refuse candles that fill no window which ends in a new one."""
    if not is_new[windows.ends].any():
        raise UserError(
            f"There are too few candles to learn from: {longest_symbol(candles):,} of one symbol, and a window needs "
            f"{windows.length}. Give the new candles together with some of their history."
        )


def learn(network: nn.Module, windows: UpdateWindows, is_new: np.ndarray, seed: int) -> int:
    """Train, and return the steps taken. Half of each batch ends anywhere, so that old candles are not forgotten."""
    new = np.flatnonzero(is_new[windows.ends])
    rng = np.random.default_rng(seed)
    steps = min(_MOST_STEPS, math.ceil(len(new) / _CANDLES_A_STEP))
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


def plan_rehearsal(candles: pd.DataFrame, record: Mapping[str, Any], history: int, steps: int) -> Rehearsal | None:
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
    done += "calibrated again." if report["calibrated"] else "kept the calibration."
    before = report["before"]
    after = report["after"]
    if not before or not before["pinball"]:
        return f"{done} There are too few unseen candles to score the update on."
    return (
        f"{done}\nRehearsed without the candles from {report['scored_from']} on, and scored on those "
        f"({report['origins']:,} origins): the pinball loss went from {before['pinball']:.4g} to "
        f"{after['pinball']:.4g}, and the 90% band's coverage from {before['coverage']:.0%} to {after['coverage']:.0%}."
    )
