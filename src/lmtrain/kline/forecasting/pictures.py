"""Figures of forecasts. They use no pyplot, so they need no screen and leave no state."""

from typing import cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from lmtrain.kline.forecasting.rivals import TITLES
from lmtrain.kline.forecasting.scores import rivals_in

OUTCOME, FORECAST = "#d95f02", "#3b6fb6"
RIVAL_COLOURS = {"random_walk": "#999999", "garch": "#1b9e77", "har": "#e7298a"}
FAN_LEVELS = {"close_q01": 0.01, "close_q99": 0.99}  # beside those of every table
_MOST_RETURNS = 2000  # in a picture of value at risk
_BANDS = (("q01", "q99", "98% band", 0.1), ("q05", "q95", "90% band", 0.18), ("q25", "q75", "50% band", 0.3))


def fan_charts(panels: list[tuple[pd.DataFrame, pd.DataFrame]]) -> Figure:
    """Draw a panel for each history and its forecast, which may have an `outcome` column."""
    columns = min(2, len(panels))
    rows = (len(panels) + 1) // 2
    figure = Figure(figsize=(6.5 * columns, 3.4 * rows), layout="constrained")
    for number, (history, forecast) in enumerate(panels, 1):
        _draw_forecast(figure.add_subplot(rows, columns, number), history.tail(max(60, 3 * len(forecast))), forecast)
    figure.axes[0].legend(loc="best", fontsize="small")
    return figure


def _draw_forecast(axes: Axes, history: pd.DataFrame, forecast: pd.DataFrame) -> None:
    """Draw one panel. Candles are evenly spaced, so that nights and weekends leave no holes."""
    past = np.arange(len(history))
    ahead = len(history) - 1 + np.arange(len(forecast) + 1)

    def from_last_close(column: str) -> np.ndarray:
        return np.append(history["close"].iloc[-1], forecast[column])

    axes.plot(past, history["close"], color="black", linewidth=1.2, label="close")
    for low, high, label, alpha in _BANDS:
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


def risk(walk: pd.DataFrame, tail: pd.DataFrame | None = None) -> Figure:
    """Draw a walk forward's coverage and volatility, below the value at risk of a series in `tail` if there is one."""
    figure = Figure(figsize=(13, 4.2 if tail is None else 8.2), layout="constrained")
    grid = figure.add_gridspec(1 if tail is None else 2, 3, width_ratios=(1, 1, 1.5))
    if tail is not None:
        _draw_breaches(figure.add_subplot(grid[0, :]), tail)
    coverage, scatter, in_time = (figure.add_subplot(grid[-1, column]) for column in range(3))
    contenders = {"": ("the model", FORECAST)}
    contenders |= {f"{name}_": (TITLES[name], RIVAL_COLOURS[name]) for name in rivals_in(walk)}
    _draw_coverage(coverage, walk, contenders)
    last = walk[walk["step"] == walk["step"].max()]
    _draw_volatility(scatter, last, contenders)
    _draw_volatility_in_time(in_time, last[last["symbol"] == last["symbol"].iloc[0]])
    return figure


def _draw_breaches(axes: Axes, tail: pd.DataFrame) -> None:
    """Of several symbols, draw the one that is breached most, since that is the one to worry about."""
    counts = (tail["return"] < tail["q01"]).groupby(tail["symbol"], sort=False).sum()
    rows = tail[tail["symbol"] == counts.idxmax()].tail(_MOST_RETURNS)
    breaches = rows[rows["return"] < rows["q01"]]
    axes.vlines(
        rows["timestamps"], 0, 100 * rows["return"], color=RIVAL_COLOURS["random_walk"], linewidth=0.8, label="return"
    )
    axes.plot(rows["timestamps"], 100 * rows["q01"], color=FORECAST, linewidth=1, label="99% value at risk")
    axes.scatter(breaches["timestamps"], 100 * breaches["return"], s=28, color=OUTCOME, zorder=3, label="breach")
    name = counts.idxmax() if len(counts) == 1 else f"{counts.idxmax()}, the most breached of {len(counts):,} symbols"
    expected = f"where {len(rows) / 100:.1f} are expected"
    axes.set_title(
        f"Value at risk: {name}. Breaches: {len(breaches)} in {len(rows):,} candles, {expected}", parse_math=False
    )
    axes.set_ylabel("return over one candle, %")
    _finish_time_axes(axes)


def _draw_coverage(axes: Axes, walk: pd.DataFrame, contenders: dict[str, tuple[str, str]]) -> None:
    """Draw the share of outcomes that each central band held. A right model lies on the diagonal."""
    bands = np.array([0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.98])
    for prefix, (label, colour) in contenders.items():
        needed = abs(2 * walk[f"{prefix}level"].dropna().to_numpy() - 1)
        held = (needed[:, None] < bands).mean(0)
        axes.plot(100 * bands, 100 * held, ".-", color=colour, label=label, linewidth=1 if prefix else 2)
    axes.axline((0, 0), slope=1, color="black", linewidth=0.8)
    axes.text(3, 92, "above: too wide", fontsize="small")
    axes.text(97, 40, "below: too narrow", fontsize="small", horizontalalignment="right")
    axes.set(xlim=(0, 100), ylim=(0, 100), title="Coverage of the bands", xlabel="promised, %", ylabel="held, %")
    axes.legend(fontsize="small", loc="lower right")


def _draw_volatility(axes: Axes, last: pd.DataFrame, contenders: dict[str, tuple[str, str]]) -> None:
    """Draw each origin, and each contender's tenths of the origins, which lie on the diagonal if it is right."""
    realised = 100 * last["realised_volatility"]
    axes.scatter(100 * last["volatility"], realised, s=4, color=FORECAST, alpha=0.2, linewidth=0)
    highest = [realised.quantile(0.99)]
    for prefix, (_, colour) in contenders.items():
        pair = pd.DataFrame({"forecast": 100 * last[f"{prefix}volatility"], "realised": realised}).dropna()
        tenths = (pair**2).groupby(np.ceil(10 * pair["forecast"].rank(pct=True))).mean() ** 0.5
        axes.plot(tenths["forecast"], tenths["realised"], ".-", color=colour, linewidth=1 if prefix else 2)
        highest += list(tenths.max())
    top = 1.1 * np.nan_to_num(highest, posinf=0).max() or 1  # 1 if the prices never move
    axes.axline((0, 0), slope=1, color="black", linewidth=0.8)
    axes.set(xlim=(0, top), ylim=(0, top), xlabel="forecast, %", ylabel="realised, %")
    steps = last["step"].iloc[0]
    axes.set_title("Volatility of the next candle" if steps == 1 else f"Volatility over {steps} candles")


def _draw_volatility_in_time(axes: Axes, last: pd.DataFrame) -> None:
    last = last.tail(300)
    axes.plot(last["origin"], 100 * last["realised_volatility"], color=OUTCOME, linewidth=0.8, label="realised")
    axes.plot(last["origin"], 100 * last["volatility"], color=FORECAST, label="forecast")
    axes.set_title(f"Volatility of {last['symbol'].iloc[0]}, %", parse_math=False)
    _finish_time_axes(axes)


def equity(curves: pd.DataFrame) -> Figure:
    """Draw a backtest's equity beside that of equal weights."""
    axes = Figure(figsize=(9, 4), layout="constrained").add_subplot()
    axes.plot(curves["timestamps"], curves["equity"], color=FORECAST, label="the model's best")
    axes.plot(curves["timestamps"], curves["equal_weight"], color=RIVAL_COLOURS["random_walk"], label="equal weights")
    axes.set_title("Equity after costs")
    _finish_time_axes(axes)
    return cast(Figure, axes.figure)


def _finish_time_axes(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.legend(fontsize="small")
