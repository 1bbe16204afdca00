"""The LightningModule that trains the forecaster."""

from collections.abc import Callable

from torch import Tensor

from lmtrain.core.module import MeanLosses
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.stored import TrainedModel
from lmtrain.kline.forecaster_config import ForecasterConfig
from lmtrain.kline.forecaster_data import ForecasterData
from lmtrain.kline.forecaster_network import Inputs, KlineForecaster, Prediction
from lmtrain.kline.forecaster_trained import DRIFT_WEIGHT, TrainedForecaster
from lmtrain.kline.forecasting.module import ForecastModule

_SEASON_PRIOR = 20  # candles' worth of belief that a time of day is like any other
_ORIGINS_A_WINDOW = 16  # the final walk forward has this many for each window of `data.val_limit`


class ForecasterModule(ForecastModule):
    """Trains the forecaster, then calibrates it and compares it with its rivals."""

    baseline = "the context's mean size and no drift"
    trained_class = TrainedForecaster
    network: KlineForecaster
    data: ForecasterData

    def __init__(
        self, config: ForecasterConfig, optimizer: OptimizerFactory, schedule: ScheduleFactory, seed: int = 0
    ) -> None:
        super().__init__(KlineForecaster(config), MeanLosses(), optimizer, schedule, seed)

    def start_from(self, source: TrainedModel) -> None:
        super().start_from(source)
        if self.earlier_calibration and source.data.get("covariates", []) != list(self.data.extra.covariates):
            self.earlier_calibration = None  # it holds the weights of other covariates

    def losses(self, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
        losses = self.network.losses(batch, DRIFT_WEIGHT)
        prior = _SEASON_PRIOR / len(self.data.splits["train"]) * self.network.log_seasons.square().sum()
        return losses | {"loss": losses["loss"] + prior}

    def predict_step(self, batch: tuple[Tensor, ...]) -> Prediction:
        """Return the sizes and drifts of the coming candles, from each candle of the context."""
        *windows, is_scored_BT = batch
        return self.network.compare(Inputs(*windows), is_scored_BT.size(1))[0]

    def score(self, batch: tuple[Tensor, ...]) -> None:
        self.metric.update(self.network.losses(batch, DRIFT_WEIGHT), len(batch[0]))

    def trained_model(self) -> TrainedForecaster:
        model = TrainedForecaster(self.network, self.data_record())
        return model.with_inputs(self.data.extra) if self.has_data else model

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        self.calibrate_and_test(self.data.candles, _ORIGINS_A_WINDOW * self.data.val_limit, stop_if_asked)
