"""A trained tokenizer and its verbs: what `lmtrain.load` returns for one."""

import logging
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch

from lmtrain.core.batches import scoring_batches
from lmtrain.core.errors import UserError
from lmtrain.core.stored import load_weights, scored_on
from lmtrain.kline import token_table
from lmtrain.kline.candles import Source, read
from lmtrain.kline.exposure import warn_of_overlap
from lmtrain.kline.splits import MAX_SCORED_WINDOWS, longest_symbol, short_symbols
from lmtrain.kline.tokenizer import KlineTokenizer
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.trained import CandleModel
from lmtrain.kline.windows import Windows, warn_of_tiny_prices

log = logging.getLogger(__name__)

BASELINE = "repeating the previous candle"


class TrainedTokenizer(CandleModel):
    kind = TokenizerConfig.kind
    network: KlineTokenizer

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        network = KlineTokenizer(TokenizerConfig(**checkpoint["model"]))
        load_weights(network, checkpoint["state_dict"], path)
        return cls(network.eval(), checkpoint["data"])

    @classmethod
    def from_folder(cls, folder: Path, data: dict[str, Any]) -> Self:
        return cls(KlineTokenizer.from_pretrained(folder), data)

    @property
    def bits(self) -> tuple[int, int]:
        return self.network.config.s1_bits, self.network.config.s2_bits

    def encode(self, candles: Source, **hints: str | None) -> pd.DataFrame:
        """A row of tokens (`s1`, `s2`) and scaling for each candle, in the order given. Hints are `read_candles`'s."""
        return token_table.encode(self.network, self.spec, candles, self._hints(hints))

    def decode(self, tokens: Source, **hints: str | None) -> pd.DataFrame:
        """A candle for each row that `encode` gave, in its own prices and times."""
        return token_table.decode(self.network, self.spec, tokens, self._hints(hints))

    @torch.no_grad()
    def evaluate(self, source: Source | None = None, **hints: str | None) -> dict[str, Any]:
        from lmtrain.kline.scoring import TokenizerScores  # torchmetrics is slow to import

        split, windows = self._held_out_windows() if source is None else ("file", self._windows_of(source, hints))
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

    def _held_out_windows(self) -> tuple[str, Windows]:
        split, splits = self._held_out()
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
