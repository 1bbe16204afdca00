"""A trained Kronos predictor: what `lmtrain.load` returns for one."""

import logging
from pathlib import Path
from typing import Any, Self

from lmtrain.core.card import CARD_FILE
from lmtrain.core.settings import build
from lmtrain.core.stored import RECORD_FILE, read_versioned
from lmtrain.core.weights import load_weights, weights_fingerprint
from lmtrain.errors import UserError
from lmtrain.kline import leakage
from lmtrain.kline.forecast.forecaster import Sampling
from lmtrain.kline.forecast.trained import MIN_HISTORY, ForecastModel
from lmtrain.kline.predictor.network import KlinePredictor
from lmtrain.kline.predictor.sampler import KronosSampler
from lmtrain.kline.predictor_config import PredictorConfig
from lmtrain.kline.tokenizer.network import KlineTokenizer
from lmtrain.kline.tokenizer.trained import TrainedTokenizer

log = logging.getLogger(__name__)

TOKENIZER_FOLDER = "tokenizer"
_UPSTREAM_LOOKBACK, _UPSTREAM_CONTEXT = 400, 512  # for a folder that does not say


class TrainedPredictor(ForecastModel):
    """A Kronos predictor with its tokenizer. Its verbs are `forecast`, `predict` and `evaluate`."""

    kind = PredictorConfig.kind
    network: KlinePredictor

    def __init__(self, network: KlinePredictor, data: dict[str, Any], tokenizer: TrainedTokenizer | None) -> None:
        super().__init__(network, data)
        self._tokenizer = tokenizer
        if tokenizer:
            self.check_bits(tokenizer.bits)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        tokenizer = TrainedTokenizer.from_record(record["tokenizer"])
        return cls(KlinePredictor(build(PredictorConfig, record["model"]), *tokenizer.bits), record["data"], tokenizer)

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        weights, prefix = dict(checkpoint["state_dict"]), "tokenizer."
        of_tokenizer = {name.removeprefix(prefix): weights.pop(name) for name in [*weights] if name.startswith(prefix)}
        model = super().from_checkpoint(checkpoint | {"state_dict": weights}, path)
        load_weights(model.tokenizer.network.eval(), of_tokenizer, path)
        return model

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        tokenizer, inner = None, folder / TOKENIZER_FOLDER
        if (inner / CARD_FILE).exists() or (inner / RECORD_FILE).exists():  # as in our exports
            tokenizer = TrainedTokenizer.from_folder(inner, read_versioned(inner / RECORD_FILE))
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
                "--tokenizer FOLDER to a verb, or tokenizer=FOLDER in training and in lmtrain.load."
            )
        return self._tokenizer

    @property
    def parts(self) -> dict[str, TrainedTokenizer]:
        return {"tokenizer": self._tokenizer} if self._tokenizer else {}

    def with_part(self, name: str, part: TrainedTokenizer) -> Self:
        model = type(self)(self.network, self.data | leakage.merge_seen(self.data, part.data), part)
        if self.has_other_tokenizer(part.network):
            log.warning("That is not the tokenizer that this predictor was trained with.")
            model.data.pop("calibration", None)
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

    def path_sampler(self, sampling: Sampling) -> KronosSampler:
        spec, is_ours = self.spec, "lookback" in self.data
        lookback = sampling.lookback or (spec.lookback if is_ours else _UPSTREAM_LOOKBACK)
        context = sampling.context or (spec.length if is_ours else _UPSTREAM_CONTEXT)
        rescale_every = min(spec.horizon + 1 if is_ours else max(context - lookback, MIN_HISTORY), context - 2)
        return KronosSampler(self.network, self.tokenizer.network, sampling, spec, context, rescale_every, lookback)
