"""The LightningModule that trains the predictor, over a frozen tokenizer."""

import logging
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.stored import TrainedModel
from lmtrain.kline.data import DatedKlineData
from lmtrain.kline.predictor.network import KlinePredictor
from lmtrain.kline.predictor.scoring import PredictorScores
from lmtrain.kline.predictor.trained import TrainedPredictor
from lmtrain.kline.predictor_config import PredictorConfig
from lmtrain.kline.tokenizer.trained import TrainedTokenizer

log = logging.getLogger(__name__)

Batch = tuple[Tensor, Tensor]  # scaled windows and their calendars


class PredictorModule(TaskModule):
    """Trains the Kronos predictor. `tokenizer` is a trained one, as `lmtrain.load` returns it, and stays frozen."""

    baseline = "knowing only how often each token occurs"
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
        self._earlier_tokenizer: TrainedTokenizer | None = None  # that of `init_from`, if it is another
        self._notes: dict[str, Any] = {}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tokenizer.eval()
        return self

    def start_from(self, source: TrainedModel) -> None:
        assert isinstance(source, TrainedPredictor)
        source.check_bits(self.network.bits)
        super().start_from(source)
        if source.has_other_tokenizer(self.tokenizer):
            self._earlier_tokenizer = source.tokenizer

    def on_fit_start(self) -> None:
        """Report how many tokens differ from those that the model in `init_from` has learnt."""
        if self._earlier_tokenizer is None:
            return
        windows = self.data.windows["val"]
        x_BTC = windows[evenly_spaced(len(windows), self.data.eval_batch_size)]
        before = torch.stack(self._earlier_tokenizer.network.encode(x_BTC))
        with self.in_float32():
            after = torch.stack(self.tokenizer.encode(x_BTC.to(self.device))).cpu()
        coarse, fine = (before != after).flatten(1).float().mean(1)
        log.warning(
            f"With this tokenizer {coarse:.0%} of the coarse tokens and {fine:.0%} of the fine ones changed, "
            f"on {before[0].numel():,} validation candles. The predictor has to learn those anew."
        )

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
        calibration = {"calibration": self._notes["calibration"]} if self._notes else {}
        tokenizer = TrainedTokenizer(self.tokenizer, self._tokenizer_data)
        return TrainedPredictor(self.network, self.data.record() | calibration, tokenizer)

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        self._notes = self.trained_model().calibrate_and_test(self.data.held_out, self.data.val_limit, stop_if_asked)

    def notes(self) -> dict[str, Any]:
        return self._notes

    def pictures(self) -> Pictures:
        return {"forecasts": self.trained_model().past_forecasts_figure(self.data.held_out["val"])}

    def next_verb(self, run_dir: str, data: DatedKlineData) -> list[str]:
        return ["forecast", run_dir, data.source, "--horizon", str(max(1, data.spec.horizon)), "--plot", "forecast.png"]
