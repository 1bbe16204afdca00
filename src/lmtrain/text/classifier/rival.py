"""What a user would try first: TF-IDF of words and of characters, with a linear SVM."""

import warnings
from collections.abc import Sequence

from lmtrain.core.batches import evenly_spaced
from lmtrain.text.classifier.corpus import Labelled

BASELINE = "TF-IDF with a linear SVM"
_MOST_CHARACTERS, _MOST_OF_A_TEXT = 2 * 10**7, 4000  # these keep it to about a minute


class TfIdf:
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
