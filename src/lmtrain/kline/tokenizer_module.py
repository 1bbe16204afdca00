"""The LightningModule that trains the tokenizer, and its figures. They use no pyplot, so they need no screen."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.kline.data import KlineData
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.tokenizer_scoring import TokenizerScores
from lmtrain.kline.tokenizer_trained import BASELINE, TrainedTokenizer
from lmtrain.kline.windows import make_valid, unscale

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RISE, FALL = "#1b9e77", "#d95f02"  # the colours of candles


class TokenizerModule(TaskModule):
    """Trains the Kronos tokenizer on `KlineData`."""

    monitor = "mse"
    baseline = BASELINE
    network: KlineTokenizer
    data: KlineData

    def __init__(
        self, config: TokenizerConfig, optimizer: OptimizerFactory, schedule: ScheduleFactory, seed: int = 0
    ) -> None:
        super().__init__(KlineTokenizer(config), TokenizerScores(config), optimizer, schedule, seed)

    def losses(self, batch: Tensor) -> dict[str, Tensor]:
        return self.network.losses(batch)

    def score(self, batch: Tensor) -> None:
        self.metric.update(self.network, batch)

    def compile_blocks(self, steady_shapes: bool = False) -> bool:
        self.network.folds = False  # folding takes the blocks apart, and would pass their compiled forms by
        return super().compile_blocks(steady_shapes)

    def trained_model(self) -> TrainedTokenizer:
        return TrainedTokenizer(self.network, self.data.record())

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
        return ["encode", run_dir, data.source, "-o", "tokens.csv"]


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
