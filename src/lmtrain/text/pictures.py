"""A figure of Mixture-of-Recursions at work. It uses no pyplot, so it needs no screen and leaves no state."""

from unicodedata import east_asian_width

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

COLUMNS, ROWS = 80, 16


def depth_use(tokens: list[tuple[str, int]], recursions: int) -> Figure:
    """Draw text coloured by each token's depth, beside the share of tokens at each depth as its legend."""
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    text, bars = figure.subplots(1, 2, width_ratios=[3, 1])
    colours, depths = colormaps["YlOrRd"](np.linspace(0.03, 0.62, recursions)), range(1, recursions + 1)
    shares = [sum(taken == depth for _, taken in tokens) / max(len(tokens), 1) for depth in depths]
    _draw_text(text, tokens, colours)
    bars.bar(depths, shares, color=colours, edgecolor="grey")
    bars.set(xticks=depths, xlabel="recursions", title="Share of its tokens")
    bars.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _draw_text(axes: Axes, tokens: list[tuple[str, int]], colours: np.ndarray) -> None:
    axes.set(xlim=(0, COLUMNS), ylim=(ROWS, 0), title="Text, by the recursions that each token took")
    axes.axis("off")
    row = column = 0
    for token, depth in tokens:
        letters = ["↵" if letter == "\n" else letter if letter.isprintable() else " " for letter in token]
        widths = [1 + (east_asian_width(letter) in "WF") for letter in letters]
        if column + sum(widths) > COLUMNS:
            row, column = row + 1, 0
        if row >= ROWS:
            return
        axes.add_patch(
            Rectangle((column, row + 0.05), sum(widths), 0.9, facecolor=colours[depth - 1], edgecolor="white")
        )
        for letter, width in zip(letters, widths, strict=True):  # one by one, so that no `$` starts a formula
            axes.text(column + width / 2, row + 0.7, letter, ha="center", family="monospace", fontsize=12)
            column += width
        if "\n" in token:
            row, column = row + 1, 0
