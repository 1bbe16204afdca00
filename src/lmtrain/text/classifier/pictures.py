"""Which labels are taken for which. It uses no pyplot, so it needs no screen and leaves no state."""

import numpy as np
from matplotlib.figure import Figure

_MOST_LABELS = 20


def confusion_figure(truth_N: np.ndarray, guess_N: np.ndarray, labels: list[str]) -> Figure:
    """Draw the confusion matrix. Of many labels, it shows those of the commonest mistakes."""
    pairs, repeats = np.unique(np.stack([truth_N, guess_N], 1)[truth_N != guess_N], axis=0, return_counts=True)
    mistaken = pairs[np.argsort(-repeats, kind="stable")].ravel().tolist()
    shown = [*dict.fromkeys([*(mistaken if len(labels) > _MOST_LABELS else []), *range(len(labels))])][:_MOST_LABELS]
    counts = np.array([[np.sum((truth_N == row) & (guess_N == column)) for column in shown] for row in shown])
    shares = counts / np.bincount(truth_N, minlength=len(labels))[shown, None].clip(1)

    figure = Figure(figsize=(4.5 + 0.32 * len(shown),) * 2, layout="constrained")
    axes, names = figure.subplots(), [labels[label][:32] for label in shown]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    which = f"the {len(shown)} most confused of {len(labels):,} labels" if len(shown) < len(labels) else "label"
    axes.set(xlabel="predicted", ylabel="true", title=f"Validation texts by {which}")
    return figure
