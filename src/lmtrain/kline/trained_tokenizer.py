"""A trained tokenizer and its verbs: what `lmtrain.load` returns for one."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch

from lmtrain.core.batches import scoring_batches
from lmtrain.core.errors import UserError
from lmtrain.core.settings import parameters
from lmtrain.core.stored import TrainedModel, load_weights, scored_on
from lmtrain.kline import token_table
from lmtrain.kline.candles import Hints, Source, read
from lmtrain.kline.splits import MAX_SCORED_WINDOWS, longest_symbol, read_splits, short_symbols, warn_of_overlap
from lmtrain.kline.tokenizer import KlineTokenizer
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.windows import Windows, WindowSpec, warn_of_tiny_prices

log = logging.getLogger(__name__)

BASELINE = "repeating the previous candle"


class TrainedTokenizer(TrainedModel):
    kind = TokenizerConfig.kind
    file_options = tuple(parameters(Hints))
    network: KlineTokenizer

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        network = KlineTokenizer(TokenizerConfig(**checkpoint["model"]))
        load_weights(network, checkpoint["state_dict"], path)
        return cls(network.eval(), checkpoint["data"])

    @classmethod
    def from_folder(cls, folder: Path, data: dict[str, Any]) -> Self:
        return cls(KlineTokenizer.from_pretrained(folder), data)

    def save_network(self, folder: Path) -> None:
        self.network.save_pretrained(folder)

    def network_config(self) -> dict[str, Any]:
        return asdict(self.network.config)

    def inherited_settings(self) -> dict[str, dict[str, Any]]:
        return {"model": self.network.config.sizes, "data": self._recorded_for(WindowSpec) | self._timezone()}

    @property
    def spec(self) -> WindowSpec:
        """The training window; upstream's usual one for a folder that does not say."""
        return WindowSpec(**self._recorded_for(WindowSpec))

    def encode(self, candles: Source, **hints: str | None) -> pd.DataFrame:
        """A row of tokens (`s1`, `s2`) and scaling for each candle, in the order given. Hints are `read_candles`'s."""
        return token_table.encode(self.network, self.spec, candles, self._hints(hints))

    def decode(self, tokens: Source, **hints: str | None) -> pd.DataFrame:
        """A candle for each row that `encode` gave, in its own prices and times."""
        return token_table.decode(self.network, self.spec, tokens, self._hints(hints))

    @torch.no_grad()
    def evaluate(self, source: Source | None = None, **hints: str | None) -> dict[str, Any]:
        from lmtrain.kline.scoring import TokenizerScores  # torchmetrics is slow to import

        split, windows = self._held_out() if source is None else ("file", self._windows_of(source, hints))
        device = self.network.head.weight.device
        metric = TokenizerScores(self.network.config).to(device)
        for indices in scoring_batches(len(windows), self.spec.inference_batch_size):
            metric.update(self.network, windows[indices].to(device))
        scores = {name: value.item() for name, value in metric.compute().items() if value.ndim == 0}
        return scores | {"windows": len(windows), "split": split}

    def describe(self, metrics: dict[str, Any]) -> str:
        where = scored_on(metrics, "these candles")
        return (
            f"On {where} ({metrics['windows']:,} windows) the MSE is {metrics['mse']:.4g}, beside "
            f"{metrics['baseline_mse']:.4g} for {BASELINE}, with {metrics['coarse_use']:.0%} of the coarse codes "
            f"and {metrics['fine_use']:.0%} of the fine ones in use."
        )

    def _recorded_for(self, target: Callable[..., Any]) -> dict[str, Any]:
        """The part of the data's record that the target takes as arguments."""
        return {name: self.data[name] for name in parameters(target) if name in self.data}

    def _timezone(self) -> dict[str, str]:
        return {"timezone": zone} if (zone := self.data.get("hints", {}).get("timezone")) else {}

    def _hints(self, given: dict[str, str | None]) -> Hints:
        """The time zone belongs to the model. The other hints of training belong to its files."""
        return Hints(**self._timezone() | given)

    def _held_out(self) -> tuple[str, Windows]:
        if "fingerprint" not in self.data:
            raise UserError("This model has no record of its training data. Name a file to evaluate it on.")
        try:
            splits = read_splits(**self._recorded_for(read_splits), reading=Hints(**self.data.get("hints", {})))
        except UserError as error:
            raise UserError(f"The training data cannot be read again, so name a file to evaluate on. {error}") from None
        if splits.fingerprint() != self.data["fingerprint"]:
            raise UserError("The data has changed since this model was trained. Name a file to evaluate it on.")
        split = "test" if "test" in splits.candles else "val"
        warn_of_overlap(f"the {split}", splits.candles[split]["timestamps"], self.data["trained_on"])
        return split, splits.windows(split, self.spec)

    def _windows_of(self, source: Source, hints: dict[str, str | None]) -> Windows:
        candles = read(source, self._hints(hints)).warned()
        windows = Windows.over(candles, self.spec)
        if not len(windows):
            raise UserError(
                f"There are too few candles to score: {longest_symbol(candles):,} of one symbol, and this model's "
                f"window is {self.spec.length}. Give a longer history."
            )
        if short := short_symbols(candles, self.spec):
            log.warning(f"Too short for a window of {self.spec.length}, so left out: {', '.join(short)}")
        warn_of_overlap("these", candles["timestamps"], self.data.get("trained_on", []))
        warn_of_tiny_prices(candles)
        return windows.thinned(MAX_SCORED_WINDOWS)
