"""A trained predictor and its verbs: what `lmtrain.load` returns for one."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import Field

from lmtrain.core.errors import UserError
from lmtrain.core.files import StrPath, user_path
from lmtrain.core.settings import Count, checked, parameters
from lmtrain.core.stored import RECORD_FILE, TrainedModel, load_weights, read_record, weights_fingerprint
from lmtrain.kline import exposure, verdict
from lmtrain.kline.calendar import usual_period
from lmtrain.kline.calibration import Calibration
from lmtrain.kline.candles import Hints, Source, read
from lmtrain.kline.candles.report import period_in_words
from lmtrain.kline.candles.writing import write_table
from lmtrain.kline.forecast import Forecast
from lmtrain.kline.forecaster import Forecaster, possible_origins
from lmtrain.kline.given_times import Times, read_times
from lmtrain.kline.paths import MAX_HORIZON, MIN_HISTORY, Sampler, Sampling
from lmtrain.kline.predictor import KlinePredictor
from lmtrain.kline.predictor_config import PredictorConfig
from lmtrain.kline.splits import longest_symbol
from lmtrain.kline.trained import CandleModel
from lmtrain.kline.trained_tokenizer import TrainedTokenizer
from lmtrain.kline.windows import warn_of_tiny_prices

log = logging.getLogger(__name__)

ORIGINS = 512  # at most, unless a stride is given
TOKENIZER_FOLDER = "tokenizer"
_UPSTREAM_LOOKBACK, _UPSTREAM_CONTEXT = 400, 512  # for a folder that does not say


def _ranges(horizon: Annotated[Count, Field(le=MAX_HORIZON)], stride: Count | None) -> None:
    """Of the verbs' own options."""


class TrainedPredictor(CandleModel):
    """Each verb also takes the options of `Sampling`, and the hints of `read_candles`."""

    kind = PredictorConfig.kind
    file_options = (*parameters(Hints), *parameters(Sampling))
    network: KlinePredictor

    def __init__(self, network: KlinePredictor, data: dict[str, Any], tokenizer: TrainedTokenizer | None) -> None:
        super().__init__(network, data)
        self._tokenizer = tokenizer
        if tokenizer:
            self.check_fit(tokenizer)

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        weights = dict(checkpoint["state_dict"])
        its_own = {
            name.removeprefix("tokenizer."): weights.pop(name) for name in [*weights] if name.startswith("tokenizer.")
        }
        tokenizer = TrainedTokenizer.from_checkpoint(checkpoint["tokenizer"] | {"state_dict": its_own}, path)
        network = KlinePredictor(PredictorConfig(**checkpoint["model"]), *tokenizer.bits)
        load_weights(network, weights, path)
        return cls(network.eval(), checkpoint["data"], tokenizer)

    @classmethod
    def from_folder(cls, folder: Path, data: dict[str, Any]) -> Self:
        tokenizer, inner = None, folder / TOKENIZER_FOLDER
        if (inner / RECORD_FILE).exists():
            tokenizer = TrainedTokenizer.from_folder(inner, read_record(inner).get("data", {}))
        return cls(KlinePredictor.from_pretrained(folder), data, tokenizer)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> TrainedTokenizer:
        if self._tokenizer is None:
            raise UserError(
                "This predictor's folder holds no tokenizer. Name the one that it was trained with: "
                "--tokenizer FOLDER to a verb, or tokenizer=FOLDER in training and in lmtrain.load."
            )
        return self._tokenizer

    def check_fit(self, tokenizer: TrainedTokenizer) -> None:
        if tokenizer.bits != self.network.bits:
            theirs, ours = ("{} + {}".format(*bits) for bits in (tokenizer.bits, self.network.bits))
            raise UserError(
                f"The tokenizer has {theirs} bits, and the predictor takes {ours}. Name the one it was trained with."
            )

    def has_another_tokenizer(self, than: TrainedTokenizer) -> bool:
        return self.has_tokenizer and weights_fingerprint(self.tokenizer.network) != weights_fingerprint(than.network)

    def with_tokenizer(self, model: TrainedModel) -> Self:
        tokenizer, data = tokenizer_in(model), self.data
        self.check_fit(tokenizer)
        if self.has_another_tokenizer(tokenizer):
            log.warning("That is not the tokenizer that this predictor was trained with.")
            data = {name: value for name, value in data.items() if name != "calibration"}
        return type(self)(self.network, data | exposure.joined(data, tokenizer.data), tokenizer)

    def save_network(self, folder: Path) -> None:
        super().save_network(folder)
        self.tokenizer.export(folder / TOKENIZER_FOLDER)

    def record(self) -> dict[str, Any]:
        return super().record() | {"tokenizer": self.tokenizer.record()}

    def forecast(
        self, candles: Source, horizon: int | None = None, times: Times | None = None, **options: Any
    ) -> pd.DataFrame:
        """For each symbol and step, the median candle and the quantiles of close."""
        return self.predict(candles, horizon, times, **options).table

    def predict(
        self, candles: Source, horizon: int | None = None, times: Times | None = None, **options: Any
    ) -> Forecast:
        """As `forecast`, with the paths and a figure besides the table."""
        steps, (forecaster, hints) = self._steps(horizon), self._prepare(options)
        table = self._read(candles, hints)
        given = None if times is None else read_times(times, table["timestamps"].max())
        if given is not None:
            if horizon and horizon > len(given):
                raise UserError(f"The horizon is {horizon}, and {len(given)} times are given. Give one for each step.")
            steps = self._steps(horizon or len(given))
            given = given[:steps]

        sizes = table.groupby("symbol", sort=False).size()
        needed = forecaster.lookback if options.get("lookback") or "lookback" in self.data else MIN_HISTORY
        if sizes.max() < needed:
            raise UserError(
                f"The history is too short: {sizes.max():,} candles, and this model needs {needed}. Give more of it."
            )
        if len(short := sizes.index[sizes < needed]):
            log.warning(f"Too short for a history of {needed}, so left out: {', '.join(short)}")
        origins = sizes.cumsum()[sizes >= needed].to_numpy() - 1
        return Forecast(table, list(forecaster.futures(table, origins, steps, given)))

    def evaluate(
        self,
        source: Source | None = None,
        horizon: int | None = None,
        stride: int | None = None,
        output: StrPath | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Walk forward, and give the verdict. `output` is a CSV file for each origin's forecast and outcome."""
        steps, (forecaster, hints) = self._steps(horizon), self._prepare(options)
        stride = checked(_ranges, {"stride": stride})["stride"]
        if source is None:
            split, splits = self._held_out()
            candles = splits.candles[split]
        else:
            split, candles = "file", self._read(source, hints)
        table, metrics = self.backtest(forecaster, candles, split, steps, stride)
        if output:
            write_table(table, user_path(output))
        return metrics

    def describe(self, metrics: dict[str, Any]) -> str:
        return verdict.in_words(metrics)

    def backtest(
        self,
        forecaster: Forecaster,
        candles: pd.DataFrame,
        split: str,
        steps: int,
        stride: int | None = None,
        most_origins: int = ORIGINS,
    ) -> tuple[pd.DataFrame, dict[str, Any]]:
        origins = self._unseen_origins(candles, split, forecaster.lookback, steps)
        stride = stride or math.ceil(len(origins) / most_origins)
        table = verdict.walk_forward(forecaster, candles, origins[::stride], steps)
        return table, verdict.judge(table, stride) | {"split": split}

    def forecaster(self, sampling: Sampling = Sampling()) -> Forecaster:  # noqa: B008 (it is frozen)
        spec, is_ours = self.spec, "lookback" in self.data
        lookback = sampling.lookback or (spec.lookback if is_ours else _UPSTREAM_LOOKBACK)
        context = sampling.context or (spec.length if is_ours else _UPSTREAM_CONTEXT)
        stretch = spec.horizon + 1 if is_ours else max(context - lookback, MIN_HISTORY)
        sampler = Sampler(self.network, self.tokenizer.network, sampling, spec, context, min(stretch, context - 2))
        stored = self.data.get("calibration")
        return Forecaster(sampler, lookback, stored and Calibration(**stored))

    def _steps(self, horizon: int | None) -> int:
        return checked(_ranges, {"horizon": max(1, self.spec.horizon) if horizon is None else horizon})["horizon"]

    def _prepare(self, options: dict[str, Any]) -> tuple[Forecaster, Hints]:
        own = {name: value for name, value in options.items() if name in parameters(Sampling)}
        sampling = Sampling(**checked(Sampling, own))
        forecaster = self.forecaster(sampling)
        if not forecaster.calibration:
            log.warning("This model's bands are not calibrated. Check their coverage with evaluate.")
        elif replace(sampling, paths=Sampling.paths, seed=Sampling.seed) != Sampling():
            log.warning("The bands were calibrated with the default sampling options, and may not hold with these.")
        return forecaster, self._hints({name: options[name] for name in options.keys() - own})

    def _read(self, source: Source, hints: Hints) -> pd.DataFrame:
        candles = read(source, hints).warned().reset_index(drop=True)
        warn_of_tiny_prices(candles)
        ours, theirs = self.data.get("period"), usual_period(candles)
        if ours and theirs and not 0.8 < theirs / ours < 1.25:
            log.warning(
                f"These candles are {period_in_words(theirs)} apart, and the model's were {period_in_words(ours)} "
                "apart. Its forecasts and bands may not carry over."
            )
        return candles

    def _unseen_origins(self, candles: pd.DataFrame, split: str, lookback: int, steps: int) -> np.ndarray:
        if not len(possible := possible_origins(candles, lookback, steps)):
            raise UserError(
                f"There are too few candles to evaluate on: {longest_symbol(candles):,} of one symbol, and an origin "
                f"needs {lookback} of history and {steps} after it. Give more, or lower --horizon or --lookback."
            )
        periods = trained = self.data.get("trained_on", [])
        if split == "val":
            log.warning(
                "There is no test split. The validation split chose this model and its bands, and flatters both."
            )
        elif "validated_on" in self.data:
            periods = [*trained, self.data["validated_on"]]
        origins = possible_origins(
            candles, lookback, steps, exposure.seen(candles, self.data.get("marks", ""), periods)
        )
        if not len(origins):
            raise UserError(
                "The predictor or its tokenizer was trained or validated on these candles, so no origin is left to "
                f"evaluate on. Give candles from after {max(last for _, last in periods)}."
            )
        if left_out := len(possible) - len(origins):
            log.warning(f"Left out {left_out:,} of {len(possible):,} origins, which training or validation has seen.")
        exposure.warn_of_overlap("the scored", candles["timestamps"].iloc[origins], trained)
        return origins


def tokenizer_in(model: TrainedModel) -> TrainedTokenizer:
    """The model itself, or a predictor's own."""
    if isinstance(model, TrainedPredictor) and model.has_tokenizer:
        return model.tokenizer
    if not isinstance(model, TrainedTokenizer):
        raise UserError(f"The tokenizer that you named is a {model.kind}. Name a kline_tokenizer's run or folder.")
    return model
