"""The LightningModule that trains the tokenizer, and its figures. They use no pyplot, so they need no screen."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.settings import Values
from lmtrain.core.stored import TrainedModel, scored_on
from lmtrain.errors import UserError
from lmtrain.kline.data import KlineData, candle_defaults
from lmtrain.kline.tokenizer_config import FIRST_BIT_CHANNEL, TokenizerConfig
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.tokenizer_quantiser import write_quantiser
from lmtrain.kline.tokenizer_scoring import TokenizerScores, fit_kmeans, round_trip_scores
from lmtrain.kline.tokenizer_trained import BASELINE, TrainedTokenizer, verdict
from lmtrain.kline.windows import make_valid, unscale

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_FITTED_CANDLES = 200_000
_MOST_UNITS = 512  # of a block. They hold 40 bits, and Shampoo's step grows with their cube.
_REFINED = ("gate_up", "down")  # the layers of the last block that train, in a network with a fitted quantiser
RISE, FALL = "#1b9e77", "#d95f02"  # the colours of candles


def tokenizer_defaults(values: Values, source: TrainedTokenizer | None) -> dict[str, Any]:
    """A fitted quantiser gets a network with a channel for each of its bits, and a unit for each of its cells."""
    model = values["model"]
    if source or model.get("codes") != "fitted":
        return candle_defaults(values, source)
    bits, width, heads = (model.get(name, getattr(TokenizerConfig, name)) for name in ("s1_bits", "width", "heads"))
    bits += model.get("s2_bits", TokenizerConfig.s2_bits)
    width = max(width, 8 * heads * math.ceil((FIRST_BIT_CHANNEL + bits) / (8 * heads)))
    ff_width = 2 ** (3 + math.ceil(bits / 5))  # five components have cells, and each doubles them with a bit
    return {"model.width": width, "model.ff_width": max(min(ff_width, _MOST_UNITS), 2 * width)}


class TokenizerModule(TaskModule):
    """Trains the Kronos tokenizer on `KlineData`."""

    monitor = "mse"
    baseline = BASELINE
    trained_class = TrainedTokenizer
    network: KlineTokenizer
    metric: TokenizerScores
    data: KlineData

    def __init__(
        self, config: TokenizerConfig, optimizer: OptimizerFactory, schedule: ScheduleFactory, seed: int = 0
    ) -> None:
        super().__init__(KlineTokenizer(config), TokenizerScores(config), optimizer, schedule, seed)
        self.codes = config.codes
        self._is_fine_tune = False

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path, strict: bool, **arguments: Any) -> Self:
        module = super().from_checkpoint(checkpoint, path, strict, **arguments)
        module._is_fine_tune = True  # so that further training fits no new quantiser over its weights
        return module

    def start_from(self, source: TrainedModel) -> None:
        super().start_from(source)
        self._is_fine_tune = True
        if self.codes == "learnt" and self.network.has_quantiser:
            log.info("The model's codes come from a fitted quantiser, which a gradient would undo, so they are kept.")
            self.codes = "kept"

    def setup(self, stage: str) -> None:
        """Fit the quantiser, and freeze what makes the codes. Lightning then restores a checkpoint, if there is one."""
        super().setup(stage)
        if stage != "fit" or self.codes == "learnt":
            return
        network = self.network
        if self.codes == "kept" and not self._is_fine_tune:
            raise UserError("model.codes=kept keeps the codes of another model. Name one with init_from=.")
        if not self._is_fine_tune and not network.config.can_hold_quantiser:
            log.info(
                f"A fitted quantiser of {network.config.bits} bits needs a width of "
                f"{FIRST_BIT_CHANNEL + network.config.bits}, heads of 8 channels and two layers. This network is "
                "smaller, so it learns its codes by the gradient, with several times the error."
            )
            self.codes = "learnt"
            return
        if not self._is_fine_tune and not network.has_quantiser and not self.has_data:
            raise UserError(
                "The quantiser is fitted to the data module's windows before the first batch. With a DataLoader of "
                "your own, set module.data = data, or give the config codes='learnt'."
            )
        if not self._is_fine_tune and not network.has_quantiser:
            windows = self.data.windows["train"]
            sample_BTC = windows[evenly_spaced(len(windows), math.ceil(_FITTED_CANDLES / windows.spec.length))]
            write_quantiser(network, sample_BTC, self.seed)
        network.requires_grad_(False)
        trained = [network.from_coarse, network.from_full, network.decoder, network.head]
        if network.has_quantiser:
            trained = [network.decoder.get_submodule(f"{len(network.decoder) - 1}.{name}") for name in _REFINED]
        for layer in trained:
            layer.requires_grad_(True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.codes != "learnt":
            self.network.encoder.eval()  # or dropout would change the codes
        return self

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Tensor:
        """Take scaled windows (B, T, 6), also as the first part of a user's own batch."""
        return batch if isinstance(batch, Tensor) else batch[0]

    def predict_step(self, batch: Tensor) -> Tensor:
        """Return each candle's coarse and fine token (B, T, 2)."""
        return torch.stack(self.network.encode(batch), -1)

    def losses(self, batch: Tensor) -> dict[str, Tensor]:
        if self.codes == "learnt":
            return self.network.losses(batch)
        with self.in_float32() if self.network.has_quantiser else nullcontext():
            return self.network.decoder_losses(batch)

    def score(self, batch: Tensor) -> None:
        self.metric.update(self.network, batch)

    def compile_blocks(self, steady_shapes: bool = False) -> bool:
        if self.network.has_quantiser or (self.codes == "fitted" and self.network.config.can_hold_quantiser):
            return False  # its blocks are not called whole
        self.network.folds = False  # folding takes the blocks apart, and would pass their compiled forms by
        return super().compile_blocks(steady_shapes)

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        """Fit the rival, which the final scoring then measures on the same windows."""
        self.metric.kmeans = fit_kmeans(self.data.windows["train"], self.network.config.bits)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.trainer.state.fn != "fit":
            self._add_round_trip("val")

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        self._add_round_trip("test")

    def _add_round_trip(self, split: str) -> None:
        if not self.has_data:
            return
        with self.as_loaded():
            scores = round_trip_scores(self.network, self.data.windows[split])
        self.scores |= {f"{split}/{name}": score for name, score in scores.items()}

    def notes(self) -> dict[str, Any]:
        split = next(iter(self.scores)).partition("/")[0]  # the one that was scored last
        scores = {name.partition("/")[2]: score for name, score in self.scores.items()}
        return {"remark": f"On {scored_on({'split': split}, '')} {verdict(scores, self.network.config.bits)}"}

    def trained_model(self) -> TrainedTokenizer:
        record = self.data.record()
        if self.metric.kmeans:  # so that `evaluate` has the rival on any file, without the training data
            stages = [centres_KC.double().round(decimals=5).tolist() for centres_KC in self.metric.kmeans]
            record = record | {"kmeans": stages}
        return TrainedTokenizer(self.network, record)

    @torch.no_grad()
    def pictures(self) -> Pictures:
        windows = self.data.windows["val"]
        raw = windows.raw(np.unique([0, len(windows) - 1]))
        mean, std = windows.spec.statistics(raw)
        coarse, full, _ = self.network(windows.spec.scale(raw).to(self.device))
        versions = {"Real (validation split)": raw}
        for title, scaled in (("Rebuilt from both tokens", full), ("Rebuilt from the coarse token", coarse)):
            versions[title] = make_valid(unscale(scaled.cpu().numpy(), mean, std))
        counts = {name: self.details[f"{name}_counts"].numpy() for name in ("coarse", "fine")}
        return {"reconstruction": _draw_reconstruction(versions), "codebook": _draw_codebook_use(counts)}

    def next_verb(self, run_dir: str, data: KlineData) -> list[str]:
        return ["encode", run_dir, *data.source_arguments, "-o", "tokens.csv"]


def _draw_reconstruction(windows: dict[str, np.ndarray]) -> "Figure":
    """Draw each version of the same windows (windows, time, 6) in a column of its own, on shared axes."""
    from matplotlib.figure import Figure  # slow to import

    rows = len(next(iter(windows.values())))
    figure = Figure(figsize=(5 * len(windows), 3.2 * rows), layout="constrained")
    grid = figure.subplots(
        2 * rows, len(windows), sharex=True, sharey="row", height_ratios=[3, 1] * rows, squeeze=False
    )
    for column, (title, versions) in zip(grid.T, windows.items(), strict=True):
        column[0].set_title(title)
        column[-1].set_xlabel("candle")
        for prices, volumes, candles in zip(column[::2], column[1::2], versions, strict=True):
            _draw_candles(prices, volumes, candles)
    for axes, label in zip(grid[:, 0], ["price", "volume"] * rows, strict=True):
        axes.set_ylabel(label)
    return figure


def _draw_codebook_use(counts: dict[str, np.ndarray]) -> "Figure":
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(5 * len(counts), 3.5), layout="constrained")
    for axes, (name, used) in zip(figure.subplots(1, len(counts), sharey=True), counts.items(), strict=True):
        ranked = np.sort(used[used > 0])[::-1]
        axes.stairs(ranked, fill=True, color=RISE)
        axes.set(xlim=(0, len(used)), yscale="log", xlabel="codes, most used first", ylabel="times used")
        axes.set_ylim(bottom=0.5)
        axes.set_title(f"{name}: {len(ranked):,} of {len(used):,} codes in use")
    return figure


def _draw_candles(prices: "Axes", volumes: "Axes", candles: np.ndarray) -> None:
    open_, high, low, close, volume, _ = candles.T
    time = np.arange(len(candles))
    colours = np.where(close >= open_, RISE, FALL).tolist()
    prices.vlines(time, low, high, colors=colours, linewidth=0.7)
    prices.vlines(time, open_, close, colors=colours, linewidth=2.4)
    prices.ticklabel_format(axis="y", useOffset=False)
    volumes.vlines(time, 0, volume, colors=colours, linewidth=2.4)
