"""A trained Kronos predictor: what `lmtrain.load` returns for one."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lmtrain.core.exports import CARD_FILE
from lmtrain.core.settings import build
from lmtrain.core.stored import RECORD_FILE, read_record
from lmtrain.core.weights import weights_fingerprint
from lmtrain.errors import UserError
from lmtrain.kline import leakage
from lmtrain.kline.forecasting.futures import LEAST_DRIFT, Sampling
from lmtrain.kline.forecasting.trained import ForecastModel
from lmtrain.kline.forecasting.update import UpdateWindows
from lmtrain.kline.forecasting.walk import possible_origins, spread
from lmtrain.kline.predictor_config import PredictorConfig
from lmtrain.kline.predictor_futures import Calibration, KronosForecaster, KronosSampler
from lmtrain.kline.predictor_network import KlinePredictor
from lmtrain.kline.splits import Period, Splits
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.tokenizer_trained import TrainedTokenizer, token_features
from lmtrain.kline.windows import DatedWindows, Windows, trailing_windows

log = logging.getLogger(__name__)

TOKENIZER_FOLDER = "tokenizer"
_UPSTREAM_LOOKBACK = 400
_UPSTREAM_CONTEXT = 512
_MIN_HISTORY = 16


class TrainedPredictor(ForecastModel):
    """A Kronos predictor with its tokenizer. It has the methods of the forecaster."""

    kind = PredictorConfig.kind
    network: KlinePredictor
    published: ClassVar = {"kline_predictor": "a Kronos predictor, such as NeoQuasar/Kronos-small"}

    def __init__(self, network: KlinePredictor, data: dict[str, Any], tokenizer: TrainedTokenizer | None) -> None:
        super().__init__(network, data)
        self._tokenizer = tokenizer
        if tokenizer:
            self.check_bits(tokenizer.bits)

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return "learn_te" in config

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        tokenizer = TrainedTokenizer.from_record(record["tokenizer"])
        return cls(KlinePredictor(build(PredictorConfig, record["model"]), *tokenizer.bits), record["data"], tokenizer)

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        tokenizer = None
        inner = folder / TOKENIZER_FOLDER
        if (inner / CARD_FILE).exists() or (inner / RECORD_FILE).exists():  # as in our exports
            tokenizer = TrainedTokenizer.open(read_record(inner), inner, None)
        return cls(KlinePredictor.from_pretrained(folder), record.get("data", {}), tokenizer)

    def save_network(self, folder: Path) -> None:
        self.network.save_pretrained(folder)
        self.tokenizer.export(folder / TOKENIZER_FOLDER)

    def record(self) -> dict[str, Any]:
        return super().record() | {"tokenizer": self.tokenizer.record()}

    @property
    def tokenizer(self) -> TrainedTokenizer:
        """The tokenizer that the predictor was trained with, which has `encode` and `decode`."""
        if self._tokenizer is None:
            raise UserError(
                "This predictor's folder holds no tokenizer. Name the one that it was trained with: "
                "--tokenizer FOLDER to a command, or tokenizer=FOLDER in training and in lmtrain.load."
            )
        return self._tokenizer

    @property
    def parts(self) -> dict[str, TrainedTokenizer]:
        return {"tokenizer": self._tokenizer} if self._tokenizer else {}

    def with_part(self, name: str, part: TrainedTokenizer) -> Self:
        model = type(self)(self.network, self.data | leakage.merge_seen(self.data, part.data), part)
        if self.has_other_tokenizer(part.network):
            log.warning("That is not the tokenizer that this predictor was trained with.")
            for name in ("calibration", "update_chain"):
                model.data.pop(name, None)
        return model

    def check_bits(self, bits: tuple[int, int]) -> None:
        """Refuse a tokenizer whose vocabularies have other sizes than the predictor's."""
        if bits != self.network.bits:
            theirs, ours = ("{} + {}".format(*pair) for pair in (bits, self.network.bits))
            raise UserError(
                f"The tokenizer has {theirs} bits, and the predictor takes {ours}. Name the one it was trained with."
            )

    def has_other_tokenizer(self, than: KlineTokenizer) -> bool:
        return bool(self._tokenizer) and weights_fingerprint(self.tokenizer.network) != weights_fingerprint(than)

    def forecaster(self, sampling: Sampling = Sampling()) -> KronosForecaster:  # noqa: B008 (it is frozen)
        spec = self.spec
        if "lookback" in self.data:
            lookback = sampling.lookback or spec.lookback
            context = sampling.context or spec.length
            least_history = lookback
            rescale_every = spec.horizon + 1  # as far as training saw
        else:  # upstream's folders do not say how they were trained
            lookback = sampling.lookback or _UPSTREAM_LOOKBACK
            context = sampling.context or _UPSTREAM_CONTEXT
            least_history = sampling.lookback or _MIN_HISTORY
            rescale_every = max(context - lookback, _MIN_HISTORY)
        rescale_every = min(rescale_every, context - 2)
        sampler = KronosSampler(self.network, self.tokenizer.network, sampling, spec, context, rescale_every)
        stored = self.data.get("calibration")
        return KronosForecaster(sampler, Calibration(**stored) if stored else None, lookback, least_history)

    def calibration_origins(self, period: Period) -> np.ndarray:
        """Return those that have their history in the validation split too, or anywhere in an update's file."""
        if period.name == "val":
            period = period.without_borrowing(self.spec.lookback)
        return possible_origins(period.candles, self.forecaster().lookback, self.calibrated_steps, period.is_history)

    @property
    def calibrated_steps(self) -> int:
        return self.spec.horizon + 1

    def fit_calibration(self, splits: Splits, most_origins: int, after_batch: Callable[[], None]) -> dict[str, Any]:
        return asdict(Calibration.fit(*self._calibration_data(splits.with_history("val"), most_origins, after_batch)))

    def refit_calibration(self, period: Period, weight: float) -> dict[str, Any]:
        data = self._calibration_data(period, self.most_origins // 2, lambda: None)
        old = self.forecaster().calibration
        if old is None:  # estimating the drift needs candles that the model has not trained on
            return asdict(replace(Calibration.fit(*data), drift=LEAST_DRIFT).refit(*data))
        new_S = np.array(old.refit(*data).widths)
        widths_S = weight * new_S + (1 - weight) * np.take(old.widths, np.arange(len(new_S)), mode="clip")
        return asdict(replace(old, widths=widths_S.round(4).tolist()))

    def update_windows(self, candles: pd.DataFrame) -> UpdateWindows:
        spec = self.spec
        tokenizer = self.tokenizer.network
        windows = DatedWindows.of(Windows.over(candles, spec), candles["timestamps"])

        def loss(indices: np.ndarray) -> Tensor:
            x_BTC, calendar_BT5 = windows[indices]
            tokens_BT7 = token_rows(tokenizer, x_BTC.to(self.device), calendar_BT5.to(self.device))
            return self.network.losses(tokens_BT7, spec.horizon + 1)["loss"]

        ends = windows.windows.starts + spec.length - 1
        return UpdateWindows(ends, loss, spec.length, learning_rate=0.02 / self.network.config.width)

    @torch.inference_mode()
    def features_of(self, candles: pd.DataFrame) -> dict[str, np.ndarray]:
        parts = []
        for batch in trailing_windows(candles, self.spec):
            tokens_BT7 = token_rows(self.tokenizer.network, *(part.to(self.device) for part in batch))
            parts.append((tokens_BT7[:, -1, :2].clone(), self.network.hidden(tokens_BT7)[:, -1].clone()))
        return token_features(*(torch.cat(part)[: len(candles)].cpu() for part in zip(*parts, strict=True)))

    def _calibration_data(self, period: Period, most_origins: int, after_batch: Callable[[], None]) -> list[np.ndarray]:
        forecaster = self.forecaster()
        forecaster.calibration = None
        forecaster.after_batch = after_batch
        origins = spread(self.calibration_origins(period), most_origins)
        return forecaster.calibration_data(period.candles, origins, self.calibrated_steps)


def token_rows(tokenizer: KlineTokenizer, x_BTC: Tensor, calendar_BT5: Tensor) -> Tensor:
    """Return what the predictor reads of scaled windows: each candle's two tokens and its calendar."""
    return torch.cat([torch.stack(tokenizer.encode(x_BTC), -1), calendar_BT5.long()], -1)
