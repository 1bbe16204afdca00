"""How well labels are predicted: the scores, the baseline that they stand beside, and a picture of the mistakes.

Shapes: N texts, C classes.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lmtrain.core.batches import evenly_spaced
from lmtrain.text.classifier.corpus import Labelled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE = "TF-IDF with a linear SVM"
_MOST_CHARACTERS, _MOST_OF_A_TEXT = 2 * 10**7, 4000  # these keep it to about a minute
_BINS = 10  # of probability, for the calibration error
_Z_95 = 1.96
_MOST_LABELS = 20  # in the picture


class TfIdf:
    """What a user would try first: TF-IDF of words and of characters, with a linear SVM."""

    def __init__(self, train: Labelled) -> None:
        from sklearn.exceptions import ConvergenceWarning  # slow to import
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_pipeline, make_union
        from sklearn.svm import LinearSVC

        size = sum(min(len(text), _MOST_OF_A_TEXT) for text in train.texts)
        train = train[evenly_spaced(len(train), len(train) * _MOST_CHARACTERS // size)]
        words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        self._model = make_pipeline(make_union(words, characters), LinearSVC(random_state=0))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self._model.fit(_shortened(train.texts), train.labels)

    def __call__(self, texts: Sequence[str]) -> list[str]:
        return self._model.predict(_shortened(texts)).tolist()


def _shortened(texts: Sequence[str]) -> list[str]:
    return [text[:_MOST_OF_A_TEXT] for text in texts]


def likeliest(logits_NC: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of each text's likeliest class, and that class."""
    probability_N, guess_N = logits_NC.softmax(1).max(1)
    return probability_N.numpy(), guess_N.numpy()


def by_class(truth_N: np.ndarray, guess_N: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    hits = np.bincount(truth_N[truth_N == guess_N], minlength=classes)
    texts = np.bincount(truth_N, minlength=classes)
    guesses = np.bincount(guess_N, minlength=classes)
    return {
        "precision": hits / guesses.clip(1),
        "recall": hits / texts.clip(1),
        "f1": 2 * hits / (texts + guesses).clip(1),
        "texts": texts,
    }


def scores(
    truth_N: np.ndarray,
    guess_N: np.ndarray,
    probability_N: np.ndarray,
    majority: int | None,
    rival_N: np.ndarray | None,
) -> dict[str, float]:
    """Score the guesses, beside always naming the class `majority`, and beside the rival's guesses."""
    guessers = {"": guess_N}
    if majority is not None:
        guessers["majority_"] = np.full_like(truth_N, majority)
    if rival_N is not None:
        guessers["baseline_"] = rival_N
    found = {}
    for prefix, guesses in guessers.items():
        classes = np.union1d(truth_N, guesses)
        found[f"{prefix}accuracy"] = (guesses == truth_N).mean()
        found[f"{prefix}macro_f1"] = by_class(truth_N, guesses, classes.max() + 1)["f1"][classes].mean()

    is_right = truth_N == guess_N
    bin_N = (probability_N * _BINS).astype(int).clip(max=_BINS - 1)
    gaps = np.bincount(bin_N, weights=is_right - probability_N)
    found["calibration_error"] = np.abs(gaps).sum() / len(truth_N)
    if rival_N is not None:
        lead_N = is_right.astype(int) - (rival_N == truth_N)
        found["margin"] = _Z_95 * lead_N.std() / len(lead_N) ** 0.5  # of the difference, as the texts are the same
    return {name: float(score) for name, score in found.items()}


def class_table(truth_N: np.ndarray, guess_N: np.ndarray, labels: list[str]) -> dict[str, dict[str, Any]]:
    columns = by_class(truth_N, guess_N, len(labels))
    return {label: {name: column[at].item() for name, column in columns.items()} for at, label in enumerate(labels)}


def verdict(metrics: dict[str, Any]) -> str:
    """Say who wins, the model or TF-IDF, and whether the texts are enough to be sure."""
    if "baseline_accuracy" not in metrics:
        return f"There is no score of {BASELINE}, which would need the training texts."
    lead = metrics["accuracy"] - metrics["baseline_accuracy"]
    margin = metrics["margin"]
    rival = f"{BASELINE} ({metrics['baseline_accuracy']:.1%})"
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
