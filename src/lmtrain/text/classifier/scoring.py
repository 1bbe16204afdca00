"""How well labels are predicted. Shapes: N texts, C classes."""

from typing import Any

import numpy as np

from lmtrain.text.classifier.rival import BASELINE

_BINS = 10


def by_class(truth_N: np.ndarray, guess_N: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    hits, texts, guesses = (
        np.bincount(part, minlength=classes) for part in (truth_N[truth_N == guess_N], truth_N, guess_N)
    )
    precision, recall, f1 = hits / guesses.clip(1), hits / texts.clip(1), 2 * hits / (texts + guesses).clip(1)
    return {"precision": precision, "recall": recall, "f1": f1, "texts": texts}


def scores(
    truth_N: np.ndarray,
    guess_N: np.ndarray,
    probability_N: np.ndarray,
    majority: int | None,
    rival_N: np.ndarray | None,
) -> dict[str, float]:
    """Score the guesses, beside always naming the class `majority`, and beside the rival's guesses."""
    classes, is_right = 1 + max(truth_N.max(), guess_N.max(), majority or 0), truth_N == guess_N
    gaps = np.bincount((probability_N * _BINS).astype(int).clip(max=_BINS - 1), is_right - probability_N)
    found = {"calibration_error": np.abs(gaps).sum() / len(truth_N)}
    others = {"majority_": None if majority is None else np.full_like(truth_N, majority), "baseline_": rival_N}
    headline: dict[str, Any] = {}
    for prefix, guesses in ({"": guess_N} | others).items():
        if guesses is not None:
            f1 = by_class(truth_N, guesses, max(classes, guesses.max() + 1))["f1"]
            headline |= {f"{prefix}accuracy": (guesses == truth_N).mean()}
            headline |= {f"{prefix}macro_f1": f1[np.union1d(truth_N, guesses)].mean()}
    if rival_N is not None:
        lead_N = is_right.astype(int) - (rival_N == truth_N)
        found["margin"] = 1.96 * lead_N.std() / len(lead_N) ** 0.5  # of the difference, as the texts are the same
    return {name: float(score) for name, score in (headline | found).items()}


def class_table(truth_N: np.ndarray, guess_N: np.ndarray, labels: list[str]) -> dict[str, dict[str, Any]]:
    columns = by_class(truth_N, guess_N, len(labels))
    return {label: {name: column[at].item() for name, column in columns.items()} for at, label in enumerate(labels)}


def verdict(metrics: dict[str, Any]) -> str:
    """Say who wins, the model or TF-IDF, and whether the texts are enough to be sure."""
    if "baseline_accuracy" not in metrics:
        return f"There is no score of {BASELINE}, which would need the training texts."
    lead, margin = metrics["accuracy"] - metrics["baseline_accuracy"], metrics["margin"]
    rival = f"{BASELINE} ({metrics['baseline_accuracy']:.1%})"
    if lead == 0:
        return f"The model ties with {rival}."
    winner = f"The model beats {rival}" if lead > 0 else f"{rival} wins"
    doubt = f", which is within the 95% margin of {100 * margin:.1f}" * (abs(lead) <= margin)
    return f"{winner} by {100 * abs(lead):.1f} points{doubt}."
