"""Figures of a tokenizer and a predictor at work. They use no pyplot, so they need no screen and leave no state."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

RISE, FALL, FORECAST = "#1b9e77", "#d95f02", "#3b6fb6"


def reconstruction(windows: dict[str, np.ndarray]) -> Figure:
    """Each version of the same windows, of shape (windows, time, 6), in a column of its own, on shared axes."""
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


def forecasts(panels: list[tuple[pd.DataFrame, pd.DataFrame]]) -> Figure:
    """A panel for each history and its forecast, which may have an `outcome`."""
    columns, rows = min(2, len(panels)), (len(panels) + 1) // 2
    figure = Figure(figsize=(6.5 * columns, 3.4 * rows), layout="constrained")
    for number, (history, forecast) in enumerate(panels, 1):
        _draw_forecast(figure.add_subplot(rows, columns, number), history.tail(max(60, 3 * len(forecast))), forecast)
    figure.axes[0].legend(loc="best", fontsize="small")
    return figure


def _draw_forecast(axes: Axes, history: pd.DataFrame, forecast: pd.DataFrame) -> None:
    """Candles are evenly spaced, so that nights and weekends leave no holes."""
    past, ahead = np.arange(len(history)), len(history) - 1 + np.arange(len(forecast) + 1)

    def from_last_close(column: str) -> np.ndarray:
        return np.append(history["close"].iloc[-1], forecast[column])

    axes.plot(past, history["close"], color="black", linewidth=1.2, label="close")
    for low, high, label, alpha in (("q05", "q95", "90% band", 0.18), ("q25", "q75", "50% band", 0.3)):
        edges = from_last_close(f"close_{low}"), from_last_close(f"close_{high}")
        axes.fill_between(ahead, *edges, color=FORECAST, alpha=alpha, linewidth=0, label=label)
    axes.plot(ahead, from_last_close("close"), color=FORECAST, label="median")
    if "outcome" in forecast:
        axes.plot(ahead, from_last_close("outcome"), color=FALL, linewidth=1.2, label="outcome")
    times = pd.DatetimeIndex(pd.concat([history["timestamps"], forecast["timestamps"]]))
    ticks = np.linspace(0, len(times) - 1, 5).round().astype(int)
    axes.set_xticks(ticks, times[ticks].strftime("%Y-%m-%d" if times.normalize().is_unique else "%Y-%m-%d\n%H:%M"))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_title(history["symbol"].iloc[0], parse_math=False)


def _draw_candles(prices: Axes, volumes: Axes, candles: np.ndarray) -> None:
    open_, high, low, close, volume, _ = candles.T
    time, colours = np.arange(len(candles)), np.where(close >= open_, RISE, FALL).tolist()
    prices.vlines(time, low, high, colors=colours, linewidth=0.7)
    prices.vlines(time, open_, close, colors=colours, linewidth=2.4)
    prices.ticklabel_format(axis="y", useOffset=False)
    volumes.vlines(time, 0, volume, colors=colours, linewidth=2.4)
