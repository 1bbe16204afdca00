"""A trained classifier: what `lmtrain.load` returns for one. It labels, embeds and scores texts."""

import copy
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import numpy as np
import torch
from torch import Tensor

from lmtrain.core.byte_level import read_definition
from lmtrain.core.settings import build
from lmtrain.core.stored import FITTED_FILE, TrainedModel, scored_on
from lmtrain.core.weights import Weights, read_safetensors, write_safetensors
from lmtrain.errors import UserError, brief, refuses_unknown_options
from lmtrain.files.paths import user_path
from lmtrain.files.writing import read_json, write_text
from lmtrain.text import tokenizer
from lmtrain.text.classifier import scoring, sources, windows
from lmtrain.text.classifier.blend import NETWORK, Blend, Scores
from lmtrain.text.classifier.config import ClassifierConfig
from lmtrain.text.classifier.corpus import LabelledCorpus, fingerprint, no_labels_error, text_digests
from lmtrain.text.classifier.labels import Labelled, Reading, label_key, read_cells
from lmtrain.text.classifier.networks import PROBLEM_TYPES, Classifier, TransformersClassifier, new_classifier
from lmtrain.text.classifier.tf_idf import PLAIN, TfIdf
from lmtrain.text.config import AN_ENCODER, has_labels, is_encoder_config
from lmtrain.text.embedding import Embedding
from lmtrain.text.formats import transformers_folder
from lmtrain.text.model_tokenizer import ModelTokenizer, open_tokenizer
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.trained import TableOptions, open_texts, text_column_of

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

_TRAINED_ON = "trained_on"


class TrainedClassifier(Embedding, TrainedModel):
    """A classifier of texts. Its methods are `classify`, `probabilities`, `embed` and `evaluate`.

    Attributes:
        labels: The labels that it can give, in the order of the network's outputs.
        multi_label: Whether a text may have several labels, or none.
    """

    kind = ClassifierConfig.kind
    network: Classifier
    takes_16_bits = True
    published: ClassVar = {"text_classifier": AN_ENCODER}

    def __init__(
        self,
        network: Classifier,
        tokenizer: TextTokenizer,
        data: dict[str, Any],
        tf_idf: TfIdf | None = None,
        trained_on: np.ndarray | None = None,
    ) -> None:
        super().__init__(network, data)
        self.tokenizer = tokenizer
        self.context: int = data["context"]
        self.labels: list[str] = data["labels"]
        self.blend = build(Blend, data["blend"])
        self.rival = build(Blend, data["rival"]) if data["rival"] else None
        self.multi_label = self.blend.multi_label
        self.tf_idf = tf_idf
        self.trained_on = np.zeros(0, np.int64) if trained_on is None else trained_on  # the digests of the texts
        if not self.blend.weights or not self.blend.weights.keys() <= {NETWORK, *(tf_idf.svms if tf_idf else ())}:
            raise UserError(f"The model lacks the TF-IDF of its blend. Copy it again, with its {FITTED_FILE}.")

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return is_encoder_config(config) and has_labels(config)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        vocabulary = open_tokenizer(record["tokenizer"], record.get("conventions"))
        data = record["data"]
        config = build(ClassifierConfig, record["model"])
        network = new_classifier(config, vocabulary, data["labels"], data["blend"]["multi_label"])
        fitted = dict(record.get("fitted", {}))
        trained_on = fitted.pop(_TRAINED_ON).numpy() if fitted else None
        tf_idf = TfIdf.from_tensors(fitted, len(data["labels"])) if fitted else None
        return cls(network, vocabulary, data, tf_idf, trained_on)

    @classmethod
    def check_folder(cls, folder: Path) -> None:
        if transformers_folder.is_theirs(folder):
            transformers_folder.read_encoder_config(folder, ClassifierConfig)

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        if not transformers_folder.is_theirs(folder):
            return super().from_folder(folder, record | {"tokenizer": read_definition(folder / tokenizer.FILE)})
        fitted = read_safetensors(folder / FITTED_FILE) if (folder / FITTED_FILE).exists() else {}
        config, size = transformers_folder.read_encoder_config(folder, ClassifierConfig)
        settings = read_json(folder / "config.json")
        names = settings.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        if len(names) < 2 or settings.get("problem_type") not in (None, *PROBLEM_TYPES.values()):
            raise UserError(f"{folder} gives a text a score, and no label. Name a model that gives it labels.")
        labels = [str(names.get(str(number))) for number in range(len(names))]
        multi_label = settings.get("problem_type") == PROBLEM_TYPES[True]
        network = TransformersClassifier(config, 0, labels, multi_label, folder).eval()  # first, as it checks the size
        vocabulary = transformers_folder.read_tokenizer(folder, size)
        network.mask_token = vocabulary.mask
        foreign = {"context": vocabulary.encoder_positions, "windows": True, "blend": {}, "rival": None}
        data: dict[str, Any] = record.get("data") or foreign
        calibrated = {"weights": {NETWORK: 1.0}, "bias": 0.0, "multi_label": multi_label}  # see `save_network`
        trained_on = fitted[_TRAINED_ON].numpy() if _TRAINED_ON in fitted else None
        return cls(
            network, vocabulary, data | {"labels": labels, "blend": data["blend"] | calibrated}, None, trained_on
        )

    def save_network(self, folder: Path) -> None:
        write_safetensors(folder / FITTED_FILE, self.fitted_tensors())
        if not isinstance(self.network, TransformersClassifier):
            super().save_network(folder)
            write_text(folder / tokenizer.FILE, self.tokenizer.definition)
            return
        assert isinstance(self.tokenizer, ModelTokenizer)
        layer = self.network.last_layer
        plain = copy.deepcopy(layer.state_dict())
        scale = self.blend.weights[NETWORK]
        try:  # The calibration goes into the weights, so that other tools give the same probabilities.
            layer.load_state_dict({"weight": scale * plain["weight"], "bias": scale * plain["bias"] + self.blend.bias})
            transformers_folder.write_encoder(folder, self.network.model, self.tokenizer, self.context)
        finally:
            layer.load_state_dict(plain)

    def fitted_tensors(self) -> Weights:
        """Return what is stored beside the network: TF-IDF, and a digest of each training text."""
        return {_TRAINED_ON: torch.from_numpy(self.trained_on)} | (self.tf_idf.tensors() if self.tf_idf else {})

    def vocabulary_record(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.definition}

    def record(self) -> dict[str, Any]:
        return super().record() | ({"conventions": self.tokenizer.conventions} if self.tokenizer.conventions else {})

    @property
    def is_pretrained(self) -> bool:
        return self.is_foreign or self.data["pretrained"]

    @property
    def positions(self) -> int:
        return self.tokenizer.encoder_positions if isinstance(self.tokenizer, ModelTokenizer) else self.context

    @refuses_unknown_options
    def classify(self, source: Any, **options: Unpack[TableOptions]) -> "DataFrame":
        """Give each text its likeliest label, or its labels if it may have several.

        Args:
            source: A path, a list of texts, a DataFrame or a Dataset. A text file has a text on each line.
            encoding: The text encoding of the files. By default it is detected.
            text_column: The column of a table that holds the text. By default, as in training.

        Returns:
            A table of `text`, `label` and its calibrated `probability`, with a row for each row of the source. Where a
            text may have several labels, it has the lists `labels` and `probabilities` instead, the likeliest first.

        Example:
            >>> model.classify(["Where is my card?"])["label"]
        """
        import pandas as pd  # slow to import

        texts = self.texts_in(source, **options)
        likely = self.likely_labels(texts)
        labels, probabilities = [list(own) for own in likely], [list(own.values()) for own in likely]
        if self.multi_label:
            table = pd.DataFrame({"text": texts, "labels": labels, "probabilities": probabilities})
        else:
            probability_N = np.array(probabilities, np.float32)[:, 0]
            table = pd.DataFrame({"text": texts, "label": [label for (label,) in labels], "probability": probability_N})
        return table.set_axis(source.index) if isinstance(source, pd.DataFrame | pd.Series) else table

    @refuses_unknown_options
    def probabilities(self, source: Any, **options: Unpack[TableOptions]) -> np.ndarray:
        """Give each text a calibrated probability for every label.

        Args:
            source, encoding, text_column: As in `classify`.

        Returns:
            An array with a row for each text, and a column for each of `labels`.

        Example:
            >>> dict(zip(model.labels, model.probabilities(["Where is my card?"])[0]))
        """
        return self.blend.probabilities(self._scores(self.texts_in(source, **options))).numpy()

    @refuses_unknown_options
    def evaluate(
        self, source: Any = None, *, label_column: str | list[str] | None = None, **options: Unpack[TableOptions]
    ) -> dict[str, Any]:
        """Score the labels, beside the commonest label and TF-IDF. Texts that the model trained on are left out.

        Args:
            source: A path, a DataFrame, a Dataset or a list of records. By default, the test split of training, or
                else its validation split.
            encoding: The text encoding of the files. By default it is detected.
            text_column, label_column: The columns of a table. By default, as in training.

        Returns:
            `accuracy`, `macro_f1` and with several labels `micro_f1`, each with its `majority_` and `baseline_`; the
            95% `margin` of the difference from the baseline; `calibration_error`; `by_class`; the number of `texts`,
            and of those that were left out as `trained_on`; and the `split`.

        Example:
            >>> model.evaluate("labelled.csv")["accuracy"]
        """
        if source is None:
            splits = self._training_data()
            split = "test" if "test" in splits else "val"
            return self._score(splits[split], splits["train"]) | {"split": split}
        labelled = self._read(source, label_column or self.data.get("label_column"), **options)
        train = None
        if self.tf_idf is None:
            with suppress(UserError):  # Without the training texts there is no baseline, but the other scores stand.
                train = self._training_data()["train"]
        trained_on = np.union1d(self.trained_on, text_digests(train.texts if train else []))
        unseen = labelled[np.flatnonzero(~np.isin(text_digests(labelled.texts), trained_on))]
        if not len(unseen):
            raise UserError(
                f"The model trained on every text of {labelled.origin}, so they cannot show how good it is. Name other "
                "texts, or none for its own held-out split."
            )
        return self._score(unseen, train) | {"trained_on": len(labelled) - len(unseen), "split": "file"}

    def describe(self, metrics: dict[str, Any]) -> str:
        name = "micro_f1" if "micro_f1" in metrics else "accuracy"
        if name == "accuracy":
            score = f"labels {metrics['accuracy']:.1%} of {metrics['texts']:,} rightly"
        else:
            score = f"has a micro F1 of {metrics['micro_f1']:.1%} over {metrics['texts']:,}"
        if f"majority_{name}" in metrics:
            score += f", beside {metrics[f'majority_{name}']:.1%} for the commonest label"
        seen = metrics.get("trained_on")
        left_out = f" It trained on {seen:,} more, which are left out." if seen else ""
        return (
            f"On {scored_on(metrics, 'these texts')} the model {score}.{left_out} "
            f"Its macro F1 is {metrics['macro_f1']:.3f}. {scoring.verdict(metrics)}"
        )

    def texts_in(self, source: Any, **options: Unpack[TableOptions]) -> list[str]:
        """A file of labelled texts gives its texts alone, whatever it is called."""
        column = text_column_of(self.data, options.get("text_column"))
        texts = sources.texts_at(source, column, options.get("encoding")) if _is_path(source) else None
        return texts or super().texts_in(source, **options)

    def likely_labels(self, texts: list[str]) -> list[dict[str, float]]:
        """Return each text's labels with their probabilities, the likeliest first."""
        probabilities_NC = self.blend.probabilities(self._scores(texts))
        found = []
        for probabilities_C, is_given_C in zip(
            probabilities_NC.numpy(), self.blend.choose(probabilities_NC).numpy(), strict=True
        ):
            given = {self.labels[number]: probabilities_C[number].item() for number in np.flatnonzero(is_given_C)}
            found.append(dict(sorted(given.items(), key=lambda entry: -entry[1])))
        return found

    def judge(self, scores: Scores, truth_NC: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
        """Return the metrics and the guesses. `truth_NC` may end in classes that the model does not know."""

        def widened(values_NC: Tensor) -> np.ndarray:
            return np.pad(values_NC.numpy(), [(0, 0), (0, truth_NC.shape[1] - len(self.labels))])

        blends = {"": self.blend}
        if PLAIN in scores:
            blends["baseline_"] = self.rival or Blend({PLAIN: 1.0}, self.multi_label)
        guesses = {prefix: widened(one.choose(one.probabilities(scores))) for prefix, one in blends.items()}
        if "majority" in self.data:
            guesses["majority_"] = np.zeros_like(truth_NC)
            guesses["majority_"][:, self.labels.index(self.data["majority"])] = True
        multi_label = self.multi_label or bool((truth_NC.sum(1) != 1).any())
        return scoring.scores(truth_NC, guesses, widened(self.blend.probabilities(scores)), multi_label), guesses[""]

    def _scores(self, texts: list[str]) -> dict[str, Tensor]:
        """Return the scores (N, C) of the members that the blend needs."""
        scores = self.tf_idf(texts) if self.tf_idf and self.blend.weights.keys() != {NETWORK} else {}
        if NETWORK in self.blend.weights:
            whole = self.data["windows"]
            encoded, long = windows.encode(
                self.tokenizer, texts, self.context, self.data.get("lowercase", False), whole
            )
            if long and not whole:
                log.warning(f"Texts of which only the first {self.context} tokens are read: {long:,}.")
            with self.autocast():
                scores[NETWORK] = windows.mean_over_windows(self.network, encoded, self.device)
        return scores

    def _training_data(self) -> dict[str, Labelled]:
        return self.reread_data(lambda: build(LabelledCorpus, self.data).read(), fingerprint)

    def _read(self, source: Any, label_column: str | list[str] | None, **options: Unpack[TableOptions]) -> Labelled:
        column = text_column_of(self.data, options.get("text_column"))
        if _is_path(source):
            table = sources.to_score(source, column, options.get("encoding"))
        else:
            found = open_texts(source, self.data, keeps_records=True, **options)
            table = sources.Table(found.name, found.records, class_names=sources.class_names_of(source))
        cells = read_cells(table, column, label_column)
        class_names = cells.class_names or self.data.get("class_names", ())
        if {*map(label_key, class_names)}.isdisjoint(map(label_key, self.labels)):  # the model has their numbers
            class_names = ()
        separator, no_label = (self.data.get(name, "auto") for name in ("label_separator", "no_label"))
        (labelled,) = Reading(separator, no_label, class_names, set(self.labels)).of([cells])
        if not len(labelled):
            raise no_labels_error(labelled)
        for cause, count in labelled.dropped.items():
            log.warning(f"Rows that are left out {cause}: {count:,}.")
        return labelled

    def _score(self, labelled: Labelled, train: Labelled | None) -> dict[str, Any]:
        known = {label_key(label): label for label in self.labels}
        spellings = {label: known.get(label_key(label), label) for label in labelled.counts()}
        unknown = [label for label in spellings if label_key(label) not in known]
        if unknown and len(unknown) == len(spellings):
            raise UserError(
                f"{labelled.origin} has labels such as {brief(unknown[0])}, and the model's are "
                f"{brief(self.labels)}. Name the column that holds those with --label-column."
            )
        if unknown:
            log.warning(f"Labels that the model does not know count as mistakes: {brief(unknown)}.")
        classes = [*self.labels, *unknown]
        truth_NC = scoring.indicators([tuple(map(spellings.__getitem__, own)) for own in labelled.labels], classes)
        scores = self._scores(labelled.texts)
        tf_idf = self.tf_idf or (TfIdf.fit(train, self.labels) if train else None)
        if tf_idf and PLAIN not in scores:
            scores |= tf_idf(labelled.texts)
        found, guess_NC = self.judge(scores, truth_NC)
        return {**found, "by_class": scoring.class_table(truth_NC, guess_NC, classes), "texts": len(labelled)}


def _is_path(source: Any) -> bool:
    """A string that names no file may be a glob or a text, which the reader of texts tells apart."""
    return isinstance(source, str | os.PathLike) and os.path.exists(user_path(source))  # noqa: PTH110 (it never raises)
