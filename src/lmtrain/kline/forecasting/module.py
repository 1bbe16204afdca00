"""What the LightningModules of both forecasting models share: the calibration, verdict and pictures that end a run."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import pandas as pd

from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.kline.data import CandleData
from lmtrain.kline.forecasting.evaluation import gains_from_inputs
from lmtrain.kline.forecasting.tables import Forecast
from lmtrain.kline.forecasting.trained import ForecastModel
from lmtrain.kline.forecasting.walk import possible_origins, spread
from lmtrain.kline.splits import Period, Splits

log = logging.getLogger(__name__)

MIN_CALIBRATED = 200  # origins. Neighbours share most of their outcomes, so fewer give bands that are mostly luck.


class ForecastModule(TaskModule):
    """A subclass calls `calibrate_and_test` from `finish`, and gives `data_record()` to its trained model."""

    data: CandleData
    earlier_calibration: dict[str, Any] | None = None  # that of `init_from`
    _calibration: dict[str, Any] | None = None
    _test_results: dict[str, Any] | None = None
    _walk: pd.DataFrame | None = None
    _validation: Period

    @abstractmethod
    def trained_model(self) -> ForecastModel: ...

    def start_from(self, source: TrainedModel) -> None:
        super().start_from(source)
        self.earlier_calibration = source.data.get("calibration")

    def data_record(self) -> dict[str, Any]:
        return self.data.record() | self._calibration_entry()

    def calibrate_and_test(self, splits: Splits, most_origins: int, after_batch: Callable[[], None]) -> None:
        """Fit the calibration on the validation split, and give the verdict on the test split."""
        model = self.trained_model()
        self._validation = splits.with_history("val")
        origins = len(model.calibration_origins(self._validation))
        if origins < MIN_CALIBRATED and self.earlier_calibration:
            log.warning(
                f"The validation split has {origins} origins, too few to calibrate on, so the model keeps the "
                f"calibration of init_from. A new one needs {MIN_CALIBRATED}."
            )
            self._calibration = self.earlier_calibration
        else:
            log.info("Calibrating the bands on the validation split")
            self._calibration = model.fit_calibration(splits, most_origins, after_batch)
        if "test" not in splits.candles:
            return
        log.info("Walking forward over the test split")
        model = self.trained_model()
        forecaster = model.forecaster()
        forecaster.after_batch = after_batch
        try:
            period = splits.with_history("test")
            self._walk, metrics = model.walk_forward(forecaster, period, most_origins=most_origins)
            metrics |= gains_from_inputs(model, forecaster.sampling, period, self._walk, metrics["stride"])
            self._test_results = {"forecasts": metrics, "remark": model.describe(metrics)}
        except UserError as error:
            self._test_results = {"remark": f"There is no verdict on the test split. {error}"}

    def notes(self) -> dict[str, Any]:
        return self._calibration_entry() | (self._test_results or {})

    def _calibration_entry(self) -> dict[str, Any]:
        return {"calibration": self._calibration} if self._calibration else {}

    def pictures(self) -> Pictures:
        """Draw forecasts from four origins of the validation split beside what came, and the test split's risk."""
        from lmtrain.kline.forecasting import pictures  # matplotlib is slow to import

        model = self.trained_model()
        candles = self._validation.candles
        panels = []
        forecaster = model.forecaster()
        steps = max(1, model.spec.horizon)
        origins = possible_origins(candles, forecaster.least_history, steps, self._validation.is_history)
        for row in spread(origins, 4):
            (batch,) = forecaster.forecast(candles, row[None], steps)
            table = Forecast(candles, [batch], forecaster.sampling, pictures.FAN_LEVELS).table
            history = candles.iloc[row + 1 - batch.history_BTC.shape[1] : row + 1]
            panels.append((history, table.assign(outcome=batch.outcomes_BS(candles)[0])))
        figures = {"forecasts": pictures.fan_charts(panels)} if panels else {}
        if self._walk is not None:
            figures["risk"] = pictures.risk(self._walk)
        return figures

    def next_verb(self, run_dir: str, data: CandleData) -> list[str]:
        horizon = str(max(1, data.record()["horizon"]))
        return ["forecast", run_dir, *data.source_arguments, "--horizon", horizon, "--plot", "forecast.png"]
