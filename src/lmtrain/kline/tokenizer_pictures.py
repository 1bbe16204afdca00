"""Figures of a tokenizer at work. They use no pyplot, so they need no screen and leave no state."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

RISE, FALL = "#1b9e77", "#d95f02"


def reconstruction(windows: dict[str, np.ndarray]) -> Figure:
    """Draw each version of the same windows (windows, time, 6) in a column of its own, on shared axes."""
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


def codebook_use(counts: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(5 * len(counts), 3.5), layout="constrained")
    for axes, (name, used) in zip(figure.subplots(1, len(counts), sharey=True), counts.items(), strict=True):
        ranked = np.sort(used[used > 0])[::-1]
        axes.stairs(ranked, fill=True, color=RISE)
        axes.set(xlim=(0, len(used)), yscale="log", xlabel="codes, most used first", ylabel="times used")
        axes.set_ylim(bottom=0.5)
        axes.set_title(f"{name}: {len(ranked):,} of {len(used):,} codes in use")
    return figure


def _draw_candles(prices: Axes, volumes: Axes, candles: np.ndarray) -> None:
    open_, high, low, close, volume, _ = candles.T
    time, colours = np.arange(len(candles)), np.where(close >= open_, RISE, FALL).tolist()
    prices.vlines(time, low, high, colors=colours, linewidth=0.7)
    prices.vlines(time, open_, close, colors=colours, linewidth=2.4)
    prices.ticklabel_format(axis="y", useOffset=False)
    volumes.vlines(time, 0, volume, colors=colours, linewidth=2.4)
