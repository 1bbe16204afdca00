"""The LightningModule that trains the predictor, over a frozen tokenizer."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.errors import UserError
from lmtrain.core.module import TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.kline.calibration import Calibration
from lmtrain.kline.data import DatedKlineData
from lmtrain.kline.forecaster import possible_origins
from lmtrain.kline.predictor import KlinePredictor
from lmtrain.kline.predictor_config import PredictorConfig
from lmtrain.kline.scoring import PredictorScores
from lmtrain.kline.trained_predictor import TrainedPredictor
from lmtrain.kline.trained_tokenizer import TrainedTokenizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Batch = tuple[Tensor, Tensor]  # scaled windows and their calendars


class PredictorModule(TaskModule):
    monitor = "loss"
    baseline = "knowing only how often each token occurs"
    kinds = (PredictorConfig.kind,)
    data_type = DatedKlineData
    network: KlinePredictor
    data: DatedKlineData

    def __init__(
        self,
        config: PredictorConfig,
        optimizer: OptimizerFactory,
        schedule: ScheduleFactory,
        seed: int = 0,
        *,
        tokenizer: TrainedTokenizer,
    ) -> None:
        network = KlinePredictor(config, *tokenizer.bits)
        super().__init__(network, PredictorScores(tokenizer.bits), optimizer, schedule, seed)
        self.tokenizer = tokenizer.network.eval().requires_grad_(False)
        self._tokenizer_data = tokenizer.data
        self._calibration: Calibration | None = None
        self._notes: dict[str, Any] = {}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tokenizer.eval()
        return self

    def tokens(self, batch: Batch) -> Tensor:
        x_BTC, calendar_BT5 = batch
        with self.in_float32():  # or training would see other tokens than a forecast
            return torch.cat([torch.stack(self.tokenizer.encode(x_BTC), -1), calendar_BT5.long()], -1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        whole = self.network.config.learn_from == "window"
        return self.network.losses(self.tokens(batch), None if whole else self.data.spec.horizon + 1)

    def score(self, batch: Batch) -> None:
        self.metric.update(self.network, self.tokens(batch), self.data.spec.horizon + 1)

    def trained_model(self) -> TrainedPredictor:
        calibration = {"calibration": asdict(self._calibration)} if self._calibration else {}
        tokenizer = TrainedTokenizer(self.tokenizer, self._tokenizer_data)
        return TrainedPredictor(self.network, self.data.record() | calibration, tokenizer)

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        """Calibrate on the validation split, and give the verdict on the test split."""
        spec, candles, most = self.data.spec, self.data.held_out, self.data.val_limit
        log.info("Calibrating the bands on the validation split")
        forecaster = replace(self.trained_model().forecaster(), after_batch=stop_if_asked)
        origins = possible_origins(candles["val"], spec.lookback, spec.horizon + 1)
        origins = origins[evenly_spaced(len(origins), most)]
        self._calibration = forecaster.fit_calibration(candles["val"], origins, spec.horizon + 1)
        self._notes = {"calibration": asdict(self._calibration)}
        if "test" in candles:
            log.info("Walking forward over the test split")
            model, forecaster = self.trained_model(), replace(forecaster, calibration=self._calibration)
            try:
                _, metrics = model.backtest(forecaster, candles["test"], "test", max(1, spec.horizon), None, most)
                self._notes |= {"forecasts": metrics, "remark": model.describe(metrics)}
            except UserError as error:
                self._notes |= {"remark": f"There is no verdict on the test split. {error}"}

    def notes(self) -> dict[str, Any]:
        return self._notes

    def pictures(self) -> dict[str, "Figure"]:
        from lmtrain.kline import pictures  # matplotlib is slow to import
        from lmtrain.kline.forecast import Forecast

        candles, spec = self.data.held_out["val"], self.data.spec
        origins, panels = possible_origins(candles, spec.lookback, spec.horizon + 1), []
        for row in origins[evenly_spaced(len(origins), 4)]:
            futures = self.trained_model().forecaster().futures(candles, row[None], spec.horizon + 1)
            outcome = candles["close"].to_numpy()[row + 1 : row + spec.horizon + 2]
            table = Forecast(candles, list(futures)).table.assign(outcome=outcome)
            panels.append((candles.iloc[row + 1 - spec.lookback : row + 1], table))
        return {"forecasts": pictures.forecasts(panels)}

    def next_verb(self, run_dir: str, data: DatedKlineData) -> list[str]:
        return ["forecast", run_dir, data.source, "--horizon", str(max(1, data.spec.horizon)), "--plot", "forecast.png"]
