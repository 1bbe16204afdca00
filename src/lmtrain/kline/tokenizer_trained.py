"""A trained tokenizer and its methods: what `lmtrain.load` returns for one."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lmtrain.core.batches import evenly_spaced, scoring_batches
from lmtrain.core.settings import build
from lmtrain.core.stored import scored_on
from lmtrain.errors import UserError, refuses_unknown_options
from lmtrain.kline import tokenizer_token_table as token_table
from lmtrain.kline.candles import Hints, Source, read
from lmtrain.kline.leakage import warn_of_overlap
from lmtrain.kline.splits import MAX_SCORED_WINDOWS, longest_symbol, short_symbols
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.trained import CandleModel, ReadingOptions, TableOptions
from lmtrain.kline.windows import Windows, trailing_windows

log = logging.getLogger(__name__)

BASELINE = "repeating the previous candle"
_TIE = 0.02  # k-means differs by about this share from one random start to another


class TrainedTokenizer(CandleModel):
    """A Kronos tokenizer. Its methods are `encode`, `decode`, `features` and `evaluate`."""

    kind = TokenizerConfig.kind
    network: KlineTokenizer
    published: ClassVar = {"kline_tokenizer": "a Kronos tokenizer, such as NeoQuasar/Kronos-Tokenizer-base"}

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Upstream has a default for every key, so its config may be empty."""
        return not config or any(key in config for key in ("d_in", "d_model", "n_enc_layers", "s1_bits", "beta"))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(KlineTokenizer(build(TokenizerConfig, record["model"])), record["data"])

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        return cls(KlineTokenizer.from_pretrained(folder), record.get("data", {}))

    def save_network(self, folder: Path) -> None:
        self.network.save_pretrained(folder)

    @property
    def bits(self) -> tuple[int, int]:
        return self.network.config.s1_bits, self.network.config.s2_bits

    @refuses_unknown_options
    def encode(
        self,
        candles: Source,
        **options: Unpack[ReadingOptions],
    ) -> pd.DataFrame:
        """Turn each candle into its coarse and fine token.

        Args:
            candles: A file, a folder, a glob or a DataFrame.
            columns, date_order, decimal, encoding, symbol, timezone, adjust, splits: As in `read_candles`.

        Returns:
            A row for each candle, in the order given, with the tokens `s1` and `s2` and its window's scaling.

        Example:
            >>> tokens = model.encode("candles.csv")
        """
        return token_table.encode(self.network, self.spec, candles, self._hints(options))

    @refuses_unknown_options
    def decode(
        self,
        tokens: Source,
        **options: Unpack[TableOptions],
    ) -> pd.DataFrame:
        """Turn the output of `encode` back into candles.

        Args:
            tokens: The table that `encode` gave, or a file that holds it.
            columns, date_order, decimal, encoding, symbol, timezone: How to read a file, as in `read_candles`.

        Returns:
            A candle for each row, in its own prices and times.

        Example:
            >>> rebuilt = model.decode(model.encode("candles.csv"))
        """
        return token_table.decode(self.network, self.spec, tokens, self._hints(options))

    @refuses_unknown_options
    @torch.no_grad()
    def evaluate(
        self,
        source: Source | None = None,
        **options: Unpack[ReadingOptions],
    ) -> dict[str, Any]:
        """Measure how well the model rebuilds candles, beside k-means at the same bits.

        Args:
            source: A file, a folder, a glob or a DataFrame. By default, the test split of training.
            columns, date_order, decimal, encoding, symbol, timezone, adjust, splits: As in `read_candles`.

        Returns:
            `mse`, `kmeans_mse`, `sign_kept`, `pairs_used` and more, with the number of `windows` and the `split`.

        Example:
            >>> model.evaluate("other.csv")["mse"]
        """
        from lmtrain.kline.tokenizer_scoring import TokenizerScores, round_trip_scores  # torchmetrics is slow to import

        hints = self._hints(options)
        if source is None:
            split, windows = self._held_out_windows()
        else:
            split = "file"
            windows = self._windows_of(source, hints)
        metric = TokenizerScores(self.network.config).to(self.device)
        metric.kmeans = self._kmeans()
        for indices in scoring_batches(len(windows), self.spec.inference_batch_size):
            metric.update(self.network, windows[indices].to(self.device))
        scores = {name: value.item() for name, value in metric.compute().items() if value.ndim == 0}
        return scores | round_trip_scores(self.network, windows) | {"windows": len(windows), "split": split}

    def describe(self, metrics: dict[str, Any]) -> str:
        where = scored_on(metrics, "these candles")
        return f"On {where} ({metrics['windows']:,} windows) {verdict(metrics, self.network.config.bits)}"

    @torch.inference_mode()
    def features_of(self, candles: pd.DataFrame) -> dict[str, np.ndarray]:
        batches = (x_BTC.to(self.device) for x_BTC, _ in trailing_windows(candles, self.spec))
        z_NL = torch.cat([self.network.latent(x_BTC)[:, -1].clone() for x_BTC in batches])[: len(candles)]
        return token_features(torch.stack(self.network.tokens(z_NL), -1).cpu(), z_NL.cpu())

    def report_changes_from(self, earlier: "TrainedTokenizer") -> None:
        """Warn of the share of this model's validation tokens that the earlier one gives differently."""
        _, splits = self._held_out()
        report_changed_tokens(earlier.network, self.network, splits.windows("val", self.spec))

    def _kmeans(self) -> list[Tensor] | None:
        """Return the rival that was stored with the model, or else fit it now, if the training data can be found."""
        from lmtrain.kline.tokenizer_scoring import fit_kmeans

        if "kmeans" in self.data:
            return [torch.tensor(centres) for centres in self.data["kmeans"]]
        try:
            _, splits = self._held_out()
        except UserError:
            return None
        return fit_kmeans(splits.windows("train", self.spec), self.network.config.bits)

    def _held_out_windows(self) -> tuple[str, Windows]:
        split, splits = self._held_out()
        warn_of_overlap(f"the {split}", splits.candles[split]["timestamps"], self.data["trained_on"])
        return split, splits.windows(split, self.spec)

    def _windows_of(self, source: Source, hints: Hints) -> Windows:
        candles = read(source, hints).log_and_get_candles()
        windows = Windows.over(candles, self.spec)
        if not len(windows):
            raise UserError(
                f"There are too few candles to score: {longest_symbol(candles):,} of one symbol, and this model's "
                f"window is {self.spec.length}. Give a longer history."
            )
        short = short_symbols(candles, self.spec.length)
        if short:
            log.warning(f"Too short for a window of {self.spec.length}, so left out: {', '.join(short)}")
        warn_of_overlap("these", candles["timestamps"], self.data.get("trained_on", []))
        return windows.thinned(MAX_SCORED_WINDOWS)


def verdict(scores: Mapping[str, Any], bits: int) -> str:
    """Say who wins, and what a round trip keeps. The text goes on from words such as "On the test split"."""
    mse, rival = scores["mse"], scores.get("kmeans_mse")
    if rival is None:
        lines = [f"the MSE is {mse:.3g}. Without the model's training data, there is no k-means to set beside it."]
    else:
        if abs(mse - rival) <= _TIE * rival:
            result = "The two tie."
        elif mse < rival:
            result = f"The tokenizer wins, with {1 - mse / rival:.0%} less error."
        elif mse <= 2 * rival:
            result = f"K-means wins, with {1 - rival / mse:.0%} less error."
        else:
            result = f"K-means wins by a factor of {mse / max(rival, 1e-12):,.1f}."
            result += " If the codes come from other candles, a run on these without init_from fits new ones."
        lines = [f"the MSE is {mse:.3g}, beside {rival:.3g} for residual k-means at the same {bits} bits. {result}"]
    if "sign_kept" in scores:
        ranked = [name for name in ("return", "range", "wick") if f"{name}_correlation" in scores]
        correlations = ", ".join(f"{name}s {scores[f'{name}_correlation']:.3f}" for name in ranked)
        lines.append(f"A round trip keeps the sign of {scores['sign_kept']:.1%} of the returns.")
        if ranked:
            lines[-1] += f" Rank correlations: {correlations}."
    lines.append(
        f"{scores['pairs_used']:,.0f} pairs of tokens occur, from {scores['coarse_use']:.0%} of the coarse codes and "
        f"{scores['fine_use']:.0%} of the fine ones."
    )
    return "\n".join(lines)


def token_features(tokens_N2: Tensor, hidden_ND: Tensor) -> dict[str, np.ndarray]:
    hidden = {f"hidden_{number}": column for number, column in enumerate(hidden_ND.numpy().T)}
    return dict(zip(("s1", "s2"), tokens_N2.numpy().T, strict=True)) | hidden


def report_changed_tokens(before: KlineTokenizer, after: KlineTokenizer, windows: Windows) -> None:
    """Warn of the share of tokens that differ from those that a predictor has learnt."""
    x_BTC = windows[evenly_spaced(len(windows), windows.spec.inference_batch_size)]
    old, new = (torch.stack(one.encode(x_BTC.to(one.head.weight.device))).cpu() for one in (before, after))
    coarse, fine = (old != new).flatten(1).float().mean(1)
    log.warning(
        f"With this tokenizer {coarse:.0%} of the coarse tokens and {fine:.0%} of the fine ones changed, "
        f"on {old[0].numel():,} validation candles. The predictor has to learn those anew."
    )
