"""A figure of the translator at work. It uses no pyplot, so it needs no screen and leaves no state."""

from matplotlib.figure import Figure
from torch import Tensor


def attention_map(source: list[str], target: list[str], weights_TS: Tensor) -> Figure:
    figure = Figure(figsize=(3 + 0.28 * len(source), 2 + 0.28 * len(target)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(weights_TS, cmap="Blues", vmin=0, aspect="auto")
    axes.set_xticks(range(len(source)), source, rotation=90, parse_math=False)  # or a `$` would start a formula
    axes.set_yticks(range(len(target)), target, parse_math=False)
    axes.set(title="Attention, averaged over heads", xlabel="source", ylabel="translation")
    figure.colorbar(image)
    return figure
