"""How well labels are predicted: the scores, the baselines that they stand beside, and a picture of the mistakes.

The truth and the guesses say for each text and each class whether the text has that label.

Shapes: N texts, C classes.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lmtrain.text.classifier.labels import Labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE = "TF-IDF with a linear SVM"
_BINS = 10  # of probability, for the calibration error
_Z_95 = 1.96
_MOST_LABELS = 20  # in the picture


def indicators(labels_of_texts: Sequence[Labels], labels: Sequence[str]) -> np.ndarray:
    numbers = {label: number for number, label in enumerate(labels)}
    truth_NC = np.zeros((len(labels_of_texts), len(labels)), bool)
    for row, own in zip(truth_NC, labels_of_texts, strict=True):
        row[[numbers[label] for label in own]] = True
    return truth_NC


def by_class(truth_NC: np.ndarray, guess_NC: np.ndarray) -> dict[str, np.ndarray]:
    hits, texts, guesses = (truth_NC & guess_NC).sum(0), truth_NC.sum(0), guess_NC.sum(0)
    return {
        "precision": hits / guesses.clip(1),
        "recall": hits / texts.clip(1),
        "f1": 2 * hits / (texts + guesses).clip(1),
        "texts": texts,
    }


def scores(
    truth_NC: np.ndarray, guesses: dict[str, np.ndarray], probabilities_NC: np.ndarray, multi_label: bool
) -> dict[str, float]:
    """Score each of the guesses, under its prefix. The model's has none, and the rival's is `baseline_`."""
    found = {}
    influences = {}
    for prefix, guess_NC in guesses.items():
        found[f"{prefix}accuracy"] = (guess_NC == truth_NC).all(1).mean()
        micro_f1, influences[prefix] = _micro_f1(truth_NC, guess_NC)
        if multi_label:
            found[f"{prefix}micro_f1"] = micro_f1
        occurs_C = (truth_NC | guess_NC).any(0)
        found[f"{prefix}macro_f1"] = by_class(truth_NC, guess_NC)["f1"].sum() / max(1, occurs_C.sum())

    is_right, probability = truth_NC[guesses[""]], np.nan_to_num(probabilities_NC[guesses[""]])  # of the labels given
    gaps = np.bincount((probability * _BINS).astype(int).clip(max=_BINS - 1), weights=is_right - probability)
    found["calibration_error"] = np.abs(gaps).sum() / max(1, len(is_right))
    if "baseline_" in guesses:
        lead_N = influences[""] - influences["baseline_"]
        found["margin"] = _Z_95 * lead_N.std() / len(lead_N) ** 0.5  # of the difference, as the texts are the same
    return {name: float(score) for name, score in found.items()}


def _micro_f1(truth_NC: np.ndarray, guess_NC: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the score, and how far each text pulls it. With one label to a text, the score is the accuracy."""
    hits_N = 2 * (truth_NC & guess_NC).sum(1)
    labels_N = truth_NC.sum(1) + guess_NC.sum(1)
    mean_labels = labels_N.mean() or 1
    score = hits_N.mean() / mean_labels
    return score, (hits_N - score * labels_N) / mean_labels


def class_table(truth_NC: np.ndarray, guess_NC: np.ndarray, labels: list[str]) -> dict[str, dict[str, Any]]:
    columns = by_class(truth_NC, guess_NC)
    return {label: {name: column[at].item() for name, column in columns.items()} for at, label in enumerate(labels)}


def verdict(metrics: dict[str, Any]) -> str:
    """Say who wins, the model or TF-IDF, and whether the texts are enough to be sure."""
    name = "micro_f1" if "micro_f1" in metrics else "accuracy"
    if f"baseline_{name}" not in metrics:
        return f"There is no score of {BASELINE}, which would need the training texts."
    lead = metrics[name] - metrics[f"baseline_{name}"]
    margin = metrics["margin"]
    rival = f"{BASELINE} ({metrics[f'baseline_{name}']:.1%})"
    if lead == 0:
        return f"The model ties with {rival}."
    winner = f"The model beats {rival}" if lead > 0 else f"{rival} wins"
    doubt = f", which is within the 95% margin of {100 * margin:.1f}" if abs(lead) <= margin else ""
    return f"{winner} by {100 * abs(lead):.1f} points{doubt}."


def confusion_figure(truth_N: np.ndarray, guess_N: np.ndarray, labels: list[str]) -> "Figure":
    """Draw the confusion matrix. Of many labels, it shows those of the commonest mistakes."""
    from matplotlib.figure import Figure  # slow to import

    shown = list(range(len(labels)))
    if len(labels) > _MOST_LABELS:
        pairs, repeats = np.unique(np.stack([truth_N, guess_N], 1)[truth_N != guess_N], axis=0, return_counts=True)
        mistaken = pairs[np.argsort(-repeats, kind="stable")].ravel().tolist()
        shown = list(dict.fromkeys(mistaken + shown))[:_MOST_LABELS]
    counts = np.array([[np.sum((truth_N == row) & (guess_N == column)) for column in shown] for row in shown])
    shares = counts / np.bincount(truth_N, minlength=len(labels))[shown, None].clip(1)

    inches = 4.5 + 0.32 * len(shown)
    figure = Figure(figsize=(inches, inches), layout="constrained")
    axes = figure.subplots()
    names = [labels[label][:32] for label in shown]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    which = f"the {len(shown)} most confused of {len(labels):,} labels" if len(shown) < len(labels) else "label"
    axes.set(xlabel="predicted", ylabel="true", title=f"Validation texts by {which}")
    return figure
