"""TF-IDF with linear SVMs: the classifier's rival, and a part of its blend.

It is stored as plain tensors. A feature is known by its hash alone, so those hold no word of the training texts.

Shapes: N texts, F features, C classes, W distinct words.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.weights import Weights
from lmtrain.errors import UserError
from lmtrain.text.classifier.labels import Labelled

PLAIN, NAIVE_BAYES = "tf_idf", "naive_bayes_svm"
_HASHES = 2**30  # for words, and as many above them for characters
_MOST_CHARACTERS = 2 * 10**7  # to fit to
_MOST_WORK = 4 * 10**8  # values that one SVM reads for all the classes together, which takes up to about a minute
_MOST_WEIGHTS = 2**22  # that one SVM keeps for all the classes together
_TELLING_FEATURES = 30  # of a class, by which to find the texts that are most like it
_TEXTS_AT_ONCE = 2048


@dataclass
class TfIdf:
    """Words, word pairs and 2 to 5 characters, with an SVM for each class against the rest.

    `PLAIN` is what a user would try first. `NAIVE_BAYES` first scales each feature by how much it tells of the class
    (Wang and Manning, 2012). It makes other mistakes, so the two are better together.
    """

    hashes_F: np.ndarray  # in order
    idf_F: np.ndarray
    svms: dict[str, tuple[Any, np.ndarray]]  # by name, the sparse weights (C, F) and the biases (C)

    @classmethod
    def fit(cls, train: Labelled, labels: Sequence[str], names: Sequence[str] = (PLAIN,)) -> Self:
        count = max(1, len(train) * _MOST_CHARACTERS // sum(map(len, train.texts)))
        if count < len(train):
            by_label = sorted(range(len(train)), key=train.labels.__getitem__)
            train = train[(by_label[place] for place in evenly_spaced(len(train), count))]
        counts = _hashed_counts(train.texts)
        hashes_F, texts_F = np.unique(counts.indices, return_counts=True)
        idf_F = np.log((1 + len(train)) / (1 + texts_F)) + 1
        model = cls(hashes_F.astype(np.int32), idf_F.astype(np.float32), {})
        features_NF = model._features(counts)
        del counts

        rows: dict[str, list[tuple[Any, float]]] = {name: [] for name in names}
        for own_NF, is_member_N, features in _problems(features_NF, train, labels):
            for name in names:
                weights, bias = _fit_svm(own_NF, is_member_N, scales=name == NAIVE_BAYES)
                kept = np.flatnonzero(weights)
                kept = np.sort(kept[np.argsort(-np.abs(weights[kept]))[: _MOST_WEIGHTS // len(labels)]])
                row = (weights[kept].astype(np.float32), features[kept], [0, len(kept)])
                rows[name].append((sparse.csr_array(row, (1, len(hashes_F))), bias))
        for name, own in rows.items():
            model.svms[name] = sparse.vstack([row for row, _ in own], "csr"), np.array([bias for _, bias in own], "f4")
        return model

    def __call__(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """Return each SVM's scores (N, C)."""
        found: dict[str, list[np.ndarray]] = {name: [] for name in self.svms}
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            features_NF = self._features(_hashed_counts(texts[first : first + _TEXTS_AT_ONCE]))
            for name, (weights_CF, bias_C) in self.svms.items():
                found[name].append((features_NF @ weights_CF.T).toarray() + bias_C)
        return {name: torch.from_numpy(np.concatenate(parts)).float() for name, parts in found.items()}

    def tensors(self) -> Weights:
        arrays = {"hashes": self.hashes_F, "idf": self.idf_F}
        for name, (weights_CF, bias_C) in self.svms.items():
            arrays[f"{name}.weights"], arrays[f"{name}.biases"] = weights_CF.data, bias_C
            arrays[f"{name}.features"] = weights_CF.indices.astype(np.int32)
            arrays[f"{name}.starts"] = weights_CF.indptr.astype(np.int32)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @classmethod
    def from_tensors(cls, tensors: Weights, classes: int) -> Self:
        try:
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            model = cls(arrays["hashes"], arrays["idf"].reshape(len(arrays["hashes"])), {})
            for name in (PLAIN, NAIVE_BAYES):
                parts = tuple(arrays[f"{name}.{part}"] for part in ("weights", "features", "starts"))
                weights_CF = sparse.csr_array(parts, (classes, len(model.hashes_F)))
                weights_CF.check_format(full_check=True)  # scipy follows an index without looking
                model.svms[name] = weights_CF, arrays[f"{name}.biases"].reshape(classes)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"The model's TF-IDF is damaged ({error}). Restore the model from a copy.") from error
        return model

    def _features(self, counts: Any) -> Any:
        """Weigh the counts of known features, and scale a text's words and its characters each to length 1."""
        places = np.searchsorted(self.hashes_F, counts.indices).clip(max=len(self.hashes_F) - 1).astype(np.int32)
        values = (1 + np.log(counts.data)) * self.idf_F[places] * (self.hashes_F[places] == counts.indices)
        halves = 2 * np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr)) + (counts.indices >= _HASHES)
        values /= np.sqrt(np.bincount(halves, values**2)).clip(1e-9)[halves]
        return sparse.csr_array((values, places, counts.indptr.astype(np.int32)), (counts.shape[0], len(self.hashes_F)))


def _hashed_counts(texts: Sequence[str]) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer  # slow to import

    hashing = {"n_features": _HASHES, "alternate_sign": False, "norm": None, "dtype": np.float32}
    words = HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **hashing).transform(texts)
    # No run of characters crosses a space, so each distinct word is cut only once, which is ten times as fast.
    counter = CountVectorizer(analyzer=lambda text: text.lower().split() or [""], dtype=np.float32)
    counts_NW = counter.fit_transform(texts)
    runs = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), **hashing).transform(
        counter.get_feature_names_out()
    )
    runs_WF, hashes_F = _used_columns(runs)
    characters = counts_NW @ runs_WF
    characters = sparse.csr_array((characters.data, hashes_F[characters.indices], characters.indptr), words.shape)
    return sparse.hstack([sparse.csr_array(words), characters], "csr")


def _used_columns(matrix: Any) -> tuple[Any, np.ndarray]:
    """Return a sparse matrix without its empty columns, and the numbers of those that it keeps."""
    columns, places = np.unique(matrix.indices, return_inverse=True)
    parts = matrix.data, places.astype(np.int32), matrix.indptr.astype(np.int32)
    return sparse.csr_array(parts, (matrix.shape[0], len(columns))), columns


def _problems(features_NF: Any, train: Labelled, labels: Sequence[str]) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Yield for each class the texts to fit to, whether each is of it, and the features that their columns stand for.

    Where all texts for every class would take too long, a class gets its own and those that are most like them. The
    others lie far from its boundary, where they do not move an SVM.
    """
    texts = len(train)
    members: dict[str, list[int]] = {label: [] for label in labels}
    for index, own in enumerate(train.labels):
        for label in own:
            members[label].append(index)
    most_others = texts * _MOST_WORK // (features_NF.nnz * len(labels))
    by_feature_NF = features_NF.tocsc() if most_others < texts else None
    half = most_others // 2
    for indices in members.values():
        is_member_N = np.zeros(texts, bool)
        is_member_N[indices] = True
        if by_feature_NF is None:
            yield features_NF, is_member_N, np.arange(features_NF.shape[1])
            continue
        own_NF, features = _used_columns(features_NF[indices])
        sums = own_NF.sum(0)
        telling = np.argsort(-sums)[:_TELLING_FEATURES]
        likeness_N = by_feature_NF[:, features[telling]] @ sums[telling]
        is_chosen_N = is_member_N.copy()
        is_chosen_N[np.argpartition(np.where(is_member_N, np.inf, -likeness_N), half)[:half]] = True
        is_chosen_N[evenly_spaced(texts, half + 1)] = True  # so that a text unlike any class gets none
        chosen_NF, features = _used_columns(features_NF[is_chosen_N])
        yield chosen_NF, is_member_N[is_chosen_N], features


def _fit_svm(features_NF: Any, is_member_N: np.ndarray, scales: bool) -> tuple[np.ndarray, float]:
    """Return the weights (F) and the bias that tell a class from the rest."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.svm import LinearSVC

    size = features_NF.shape[1]
    if is_member_N.all() or not is_member_N.any():
        return np.zeros(size), 1.0 if is_member_N.any() else -2.0
    scale_F = np.ones(size)
    if scales:
        inside_F = np.bincount(features_NF[is_member_N].indices, minlength=size) + 1
        outside_F = np.bincount(features_NF.indices, minlength=size) - inside_F + 2
        scale_F = np.log(inside_F / inside_F.sum() * outside_F.sum() / outside_F)
        parts = features_NF.data * scale_F[features_NF.indices], features_NF.indices, features_NF.indptr
        features_NF = sparse.csr_array(parts, features_NF.shape)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        svm = LinearSVC(tol=0.01, random_state=0).fit(features_NF, is_member_N)
    return svm.coef_[0] * scale_F, svm.intercept_[0]
