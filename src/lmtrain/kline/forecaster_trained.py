"""A trained forecaster: what `lmtrain.load` returns for one."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lmtrain.core.batches import scoring_batches
from lmtrain.core.settings import build
from lmtrain.kline import calendar
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecaster_config import ForecasterConfig
from lmtrain.kline.forecaster_futures import Calibration, Errors, MoveForecaster
from lmtrain.kline.forecaster_network import (
    SIZE_FLOOR,
    Inputs,
    KlineForecaster,
    MoveWindows,
    Spans,
    check_prices,
    read_inputs,
)
from lmtrain.kline.forecasting.futures import Sampling
from lmtrain.kline.forecasting.pauses import closed_days
from lmtrain.kline.forecasting.trained import ForecastModel
from lmtrain.kline.forecasting.update import UpdateWindows
from lmtrain.kline.forecasting.walk import possible_origins
from lmtrain.kline.splits import Period, Splits

DRIFT_WEIGHT = 0.3  # in the loss. Mostly there is no drift to find, and its gradient is then noise.
_CALIBRATED_WINDOWS = 2000
_FEATURE_BATCH = 8  # windows


class TrainedForecaster(ForecastModel):
    """A forecaster of candles, with `forecast`, `predict`, `evaluate`, `update`, `backtest` and `features`."""

    kind = ForecasterConfig.kind
    network: KlineForecaster
    most_origins = 2048

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(KlineForecaster(build(ForecasterConfig, record["model"])), record["data"])

    @property
    def spans(self) -> Spans:
        return Spans(**self._recorded_for(Spans))

    def data_settings(self) -> dict[str, Any]:
        inputs = {name: self.data.get(name) for name in ("covariates", "covariates_path")}
        inputs["events"] = self.data.get("events_path")
        return (
            super().data_settings()
            | {"context": self.spans.context}
            | {name: value for name, value in inputs.items() if value}
        )

    def forecaster(self, sampling: Sampling = Sampling()) -> MoveForecaster:  # noqa: B008 (it is frozen)
        stored = self.data.get("calibration")
        calibration = build(Calibration, stored) if stored else Calibration.normal(self.spans.horizon)
        return MoveForecaster(self.network, calibration, self.spans, sampling, self.extra)

    def calibration_origins(self, period: Period) -> np.ndarray:
        return possible_origins(period.candles, self.spans.context, self.spans.horizon, period.is_history)

    def fit_calibration(self, splits: Splits, most_origins: int, after_batch: Callable[[], None]) -> dict[str, Any]:
        held_out = self._errors(splits.with_history("val"), after_batch)
        trained = self._errors(Period.alone("train", splits.candles["train"]), after_batch)
        both = Errors(*(np.concatenate(parts) for parts in zip(trained, held_out, strict=True)))
        fitted = asdict(Calibration.fit(both, held_out))
        return fitted | self._without_each(lambda model: model.fit_calibration(splits, most_origins, after_batch))

    def refit_calibration(self, period: Period, weight: float) -> dict[str, Any]:
        calibration = self.forecaster().calibration
        errors = self._errors(period)
        fitted = asdict(calibration.refit(errors, weight) if errors.returns_NS.any() else calibration)
        return fitted | self._without_each(lambda model: model.refit_calibration(period, weight))

    def _without_each(self, calibrate: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Calibrate without the events and without the covariates too, so that `evaluate` can compare fairly."""
        return (
            {"without": {kind: calibrate(self.without(kind)) for kind in self.extra.kinds}} if self.extra.kinds else {}
        )

    def update_windows(self, candles: pd.DataFrame) -> UpdateWindows:
        windows = MoveWindows.over(Period.alone("file", candles), self.spans, self.extra)
        spans = self.spans

        def loss(indices: np.ndarray) -> Tensor:
            return self.network.losses(tuple(part.to(self.device) for part in windows[indices]), DRIFT_WEIGHT)["loss"]

        return UpdateWindows(windows.ends, loss, spans.context + spans.horizon, learning_rate=1e-3)

    def check_candles(self, candles: pd.DataFrame) -> None:
        check_prices(candles)

    @torch.inference_mode()
    def features_of(self, candles: pd.DataFrame) -> dict[str, np.ndarray]:
        """Read the symbol in windows that overlap by half, counted from its first candle and all of one shape.

        So later candles change nothing in a row, not even its rounding.
        """
        context = self.spans.context
        half = self.spans.context // 2
        series = read_inputs(
            candles[CHANNELS].to_numpy(np.float64), calendar.on_the_clock(candles["timestamps"]), self.spans
        )
        rows_N = torch.arange(len(candles))
        window_N = ((rows_N - context) // half + 1).clamp(min=0)
        parts = []
        for first in range(0, int(window_N[-1]) + 1, _FEATURE_BATCH):
            rows_BU = half * torch.arange(first, first + _FEATURE_BATCH)[:, None] + torch.arange(context + 1)
            windows = Inputs(*(part[rows_BU.clamp(max=len(candles) - 1)] for part in series))
            parts.append(self.network(windows.to(self.device), 1).hidden_BLD.cpu())
        hidden_ND = torch.cat(parts)[window_N, rows_N - half * window_N]
        moves = dict(zip(("gap", "body", "upper_wick", "lower_wick"), series.moves_BT4.numpy().T, strict=True))
        return moves | {f"hidden_{number}": column for number, column in enumerate(hidden_ND.numpy().T)}

    @torch.inference_mode()
    def _errors(self, period: Period, after_batch: Callable[[], None] = lambda: None) -> Errors:
        windows = MoveWindows.over(period, self.spans, self.extra, _CALIBRATED_WINDOWS)
        parts = []
        for indices in scoring_batches(len(windows), 64):
            *inputs, is_scored_BT = (part.to(self.device) for part in windows[indices])
            batch = Inputs(*inputs)
            prediction, sizes_BTS, returns_BTS = self.network.compare(batch, self.spans.context)
            expected_BTS = prediction.log_sizes_BLS.exp()
            surprises_BTS = (sizes_BTS + SIZE_FLOOR * batch.usual_BT[:, : self.spans.context, None]) / expected_BTS
            rows_N = windows.rows(indices)[:, : self.spans.context][is_scored_BT.cpu().numpy()]
            of_origins = (prediction.drifts_BLS, returns_BTS, expected_BTS, prediction.excess_BLS, surprises_BTS)
            parts.append((rows_N, *(part[is_scored_BT].cpu().double().numpy() for part in of_origins)))
            after_batch()
        rows_N, *errors = map(np.concatenate, zip(*parts, strict=True))
        once = np.unique(rows_N, return_index=True)[1]  # the windows of a short period overlap
        in_time = once[period.candles["timestamps"].array[rows_N[once]].argsort(kind="stable")]
        times = calendar.on_the_clock(period.candles["timestamps"]).view(np.int64)
        pauses_NS = np.diff(times[rows_N[in_time, None] + np.arange(self.spans.horizon + 1)])
        closed_NS = closed_days(pauses_NS, self.spans.period or 0)
        features_NF = self.extra.features(period.candles)[rows_N[in_time]]
        drifts_NS, returns_NS, sizes_NS, excess_NS, surprises_NS = (part[in_time] for part in errors)
        return Errors(drifts_NS, returns_NS, sizes_NS, closed_NS, features_NF, excess_NS, surprises_NS)
