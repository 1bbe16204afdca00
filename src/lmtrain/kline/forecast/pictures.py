"""Figures of forecasts. They use no pyplot, so they need no screen and leave no state."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OUTCOME, FORECAST = "#d95f02", "#3b6fb6"


def forecasts(panels: list[tuple[pd.DataFrame, pd.DataFrame]]) -> Figure:
    """Draw a panel for each history and its forecast, which may have an `outcome` column."""
    columns, rows = min(2, len(panels)), (len(panels) + 1) // 2
    figure = Figure(figsize=(6.5 * columns, 3.4 * rows), layout="constrained")
    for number, (history, forecast) in enumerate(panels, 1):
        _draw_forecast(figure.add_subplot(rows, columns, number), history.tail(max(60, 3 * len(forecast))), forecast)
    figure.axes[0].legend(loc="best", fontsize="small")
    return figure


def _draw_forecast(axes: Axes, history: pd.DataFrame, forecast: pd.DataFrame) -> None:
    """Draw one panel. Candles are evenly spaced, so that nights and weekends leave no holes."""
    past, ahead = np.arange(len(history)), len(history) - 1 + np.arange(len(forecast) + 1)

    def from_last_close(column: str) -> np.ndarray:
        return np.append(history["close"].iloc[-1], forecast[column])

    axes.plot(past, history["close"], color="black", linewidth=1.2, label="close")
    for low, high, label, alpha in (("q05", "q95", "90% band", 0.18), ("q25", "q75", "50% band", 0.3)):
        edges = from_last_close(f"close_{low}"), from_last_close(f"close_{high}")
        axes.fill_between(ahead, *edges, color=FORECAST, alpha=alpha, linewidth=0, label=label)
    axes.plot(ahead, from_last_close("close"), color=FORECAST, label="median")
    if "outcome" in forecast:
        axes.plot(ahead, from_last_close("outcome"), color=OUTCOME, linewidth=1.2, label="outcome")
    times = pd.DatetimeIndex(pd.concat([history["timestamps"], forecast["timestamps"]]))
    ticks = np.linspace(0, len(times) - 1, 5).round().astype(int)
    axes.set_xticks(ticks, times[ticks].strftime("%Y-%m-%d" if times.normalize().is_unique else "%Y-%m-%d\n%H:%M"))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_title(history["symbol"].iloc[0], parse_math=False)
