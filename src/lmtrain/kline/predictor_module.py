"""The LightningModule that trains the predictor over a frozen tokenizer, and the metric that scores it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.stored import TrainedModel
from lmtrain.kline.data import DatedKlineData
from lmtrain.kline.forecasting.module import ForecastModule
from lmtrain.kline.predictor_config import PredictorConfig
from lmtrain.kline.predictor_network import KlinePredictor
from lmtrain.kline.predictor_trained import TrainedPredictor, token_rows
from lmtrain.kline.tokenizer_scoring import TokenCounts, entropy
from lmtrain.kline.tokenizer_trained import TrainedTokenizer, report_changed_tokens
from lmtrain.kline.windows import WindowSpec

_LOSSES = ("loss", "coarse_loss", "fine_loss")

Batch = tuple[Tensor, Tensor]  # scaled windows and their calendars


class PredictorScores(TokenCounts):
    """The loss in nats a token, over the candles after the lookback, which a forecast has to predict."""

    loss_sums: Tensor

    def __init__(self, bits: tuple[int, int]) -> None:
        super().__init__(*bits)
        self.add_state("loss_sums", torch.zeros(len(_LOSSES)), "sum")

    def update(self, network: KlinePredictor, tokens_BT7: Tensor, last: int) -> None:
        losses = network.losses(tokens_BT7, last)
        targets_N2 = tokens_BT7[:, -last:, :2].flatten(0, 1)
        self.loss_sums += torch.stack([losses[name] for name in _LOSSES]) * len(targets_N2)
        self.count(*targets_N2.T)

    def compute(self) -> dict[str, Tensor]:
        scores = dict(zip(_LOSSES, self.loss_sums / self.coarse_counts.sum(), strict=True))
        return scores | {"baseline_loss": (entropy(self.coarse_counts) + entropy(self.fine_counts)) / 2}


class PredictorModule(ForecastModule):
    """Trains the Kronos predictor. `tokenizer` is a trained one, as `lmtrain.load` returns it, and stays frozen."""

    baseline = "knowing only how often each token occurs"
    trained_class = TrainedPredictor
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

    @classmethod
    def around(cls, model: TrainedPredictor, **arguments: Any) -> Self:
        return super().around(model, **{"tokenizer": model.tokenizer} | arguments)

    @property
    def _forecast_candles(self) -> int:
        return self.data.record().get("horizon", WindowSpec.horizon) + 1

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
            self.earlier_calibration = None

    def start_from_data(self) -> None:
        if self.network.config.init == "informed":
            self.network.inform(self.tokenizer.coarse_candles())

    def on_fit_start(self) -> None:
        """Report how many tokens differ from those that the model in `init_from` has learnt."""
        if self._earlier_tokenizer is None:
            return
        with self.in_float32():
            report_changed_tokens(self._earlier_tokenizer.network, self.tokenizer, self.data.windows["val"])

    def tokens(self, batch: Batch) -> Tensor:
        with self.in_float32():  # or training would see other tokens than a forecast
            return token_rows(self.tokenizer, *batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        whole = self.network.config.learn_from == "window"
        return self.network.losses(self.tokens(batch), None if whole else self._forecast_candles)

    def score(self, batch: Batch) -> None:
        self.metric.update(self.network, self.tokens(batch), self._forecast_candles)

    def predict_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits of the coarse and the fine token of each candle but the first, given those before it."""
        tokens_BT7 = self.tokens(batch)
        return self(tokens_BT7[:, :-1], tokens_BT7[:, 1:, 0])

    def trained_model(self) -> TrainedPredictor:
        return TrainedPredictor(
            self.network, self.data_record(), TrainedTokenizer(self.tokenizer, self._tokenizer_data)
        )

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        self.calibrate_and_test(self.data.candles, self.data.val_limit, stop_if_asked)
