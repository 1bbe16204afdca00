"""A trained classifier: what `lmtrain.load` returns for one. It labels, embeds and scores texts."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import numpy as np
from torch import Tensor

from lmtrain.core.byte_level import read_definition
from lmtrain.core.settings import build
from lmtrain.core.stored import TrainedModel, scored_on
from lmtrain.errors import UserError, brief, refuses_unknown_options
from lmtrain.files.writing import read_json, write_text
from lmtrain.text import tokenizer
from lmtrain.text.classifier import scoring
from lmtrain.text.classifier.config import ClassifierConfig
from lmtrain.text.classifier.corpus import Labelled, LabelledCorpus, fingerprint, label_key, read_labelled, text_key
from lmtrain.text.classifier.networks import Classifier, TransformersClassifier, new_classifier
from lmtrain.text.classifier.scoring import TfIdf
from lmtrain.text.config import AN_ENCODER, has_labels, is_encoder_config
from lmtrain.text.embedding import Embedding, in_batches
from lmtrain.text.formats import transformers_folder
from lmtrain.text.model_tokenizer import ModelTokenizer, open_tokenizer
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.trained import TableOptions, open_texts, text_column_of

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)


class TrainedClassifier(Embedding, TrainedModel):
    """A classifier of texts. Its methods are `classify`, `probabilities`, `embed` and `evaluate`.

    Attributes:
        labels: The labels that it can give, in the order of the network's outputs.
    """

    kind = ClassifierConfig.kind
    network: Classifier
    takes_16_bits = True
    published: ClassVar = {"text_classifier": AN_ENCODER}

    def __init__(self, network: Classifier, tokenizer: TextTokenizer, data: dict[str, Any]) -> None:
        super().__init__(network, data)
        self.tokenizer = tokenizer
        self.context: int = data["context"]
        self.labels: list[str] = data["labels"]

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return is_encoder_config(config) and has_labels(config)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        vocabulary = open_tokenizer(record["tokenizer"], record.get("conventions"))
        network = new_classifier(build(ClassifierConfig, record["model"]), vocabulary, record["data"]["labels"])
        return cls(network, vocabulary, record["data"])

    @classmethod
    def check_folder(cls, folder: Path) -> None:
        if transformers_folder.is_theirs(folder):
            transformers_folder.read_encoder_config(folder, ClassifierConfig)

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        if not transformers_folder.is_theirs(folder):
            return super().from_folder(folder, record | {"tokenizer": read_definition(folder / tokenizer.FILE)})
        config, size = transformers_folder.read_encoder_config(folder, ClassifierConfig)
        settings = read_json(folder / "config.json")
        names = settings.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        if len(names) < 2 or settings.get("problem_type") not in (None, "single_label_classification"):
            raise UserError(f"{folder} gives a text a score, or several labels. Name a model that gives it one label.")
        labels = [str(names.get(str(number))) for number in range(len(names))]
        network = TransformersClassifier(config, 0, labels, folder).eval()  # first, as it checks the size
        vocabulary = transformers_folder.read_tokenizer(folder, size)
        network.mask_token = vocabulary.mask
        data = record.get("data") or {"context": vocabulary.encoder_positions}
        return cls(network, vocabulary, data | {"labels": labels, "temperature": 1.0})  # see `save_network`

    def save_network(self, folder: Path) -> None:
        if not isinstance(self.network, TransformersClassifier):
            super().save_network(folder)
            write_text(folder / tokenizer.FILE, self.tokenizer.definition)
            return
        assert isinstance(self.tokenizer, ModelTokenizer)
        layer = self.network.last_layer
        unscaled = copy.deepcopy(layer.state_dict())
        try:  # The temperature goes into the weights, so that other tools give the calibrated probabilities too.
            layer.load_state_dict({name: weight / self._temperature for name, weight in unscaled.items()})
            transformers_folder.write_encoder(folder, self.network.model, self.tokenizer, self.context)
        finally:
            layer.load_state_dict(unscaled)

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
        """Give each text its likeliest label.

        Args:
            source: A path, a list of texts, a DataFrame or a Dataset. A text file has a text on each line.
            encoding: The text encoding of the files. By default it is detected.
            text_column: The column of a table that holds the text. By default, as in training.

        Returns:
            A table of `text`, `label` and its calibrated `probability`, with a row for each row of the source.

        Example:
            >>> model.classify(["Where is my card?"])["label"]
        """
        import pandas as pd  # slow to import

        texts = self.texts_in(source, **options)
        probability_N, guess_N = scoring.likeliest(self._logits(texts))
        labels = [self.labels[guess] for guess in guess_N.tolist()]
        table = pd.DataFrame({"text": texts, "label": labels, "probability": probability_N})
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
        return self._logits(self.texts_in(source, **options)).softmax(1).numpy()

    @refuses_unknown_options
    def evaluate(
        self, source: Any = None, *, label_column: str | None = None, **options: Unpack[TableOptions]
    ) -> dict[str, Any]:
        """Score the labels, beside the commonest label and TF-IDF, which is fitted again to the training split.

        Args:
            source: A path, a DataFrame, a Dataset or a list of records. By default, the test split of training, or
                else its validation split.
            encoding: The text encoding of the files. By default it is detected.
            text_column, label_column: The columns of a table. By default, as in training.

        Returns:
            `accuracy` and `macro_f1`, each with its `majority_` and `baseline_`; the 95% `margin` of the difference in
            accuracy from the baseline; `calibration_error`; `by_class`; the number of `texts`; and the `split`.

        Example:
            >>> model.evaluate("labelled.csv")["accuracy"]
        """
        if source is None:
            splits = self._training_data()
            split = "test" if "test" in splits else "val"
            return self._score(splits[split], splits["train"]) | {"split": split}
        found = open_texts(source, self.data, keeps_records=True, **options)
        column = text_column_of(self.data, options.get("text_column"))
        labelled = read_labelled(found, column, label_column or self.data.get("label_column"))
        try:
            train = self._training_data()["train"]
        except UserError:  # Without the training texts there is no baseline, but the other scores stand.
            return self._score(labelled, None) | {"split": "file"}
        known = {text_key(text) for text in train.texts}
        seen = sum(text_key(text) in known for text in labelled.texts)
        if seen:
            log.warning(f"{seen:,} of these {len(labelled):,} texts were trained on, which flatters every score.")
        return self._score(labelled, train) | {"split": "file"}

    def describe(self, metrics: dict[str, Any]) -> str:
        majority = ""
        if "majority_accuracy" in metrics:
            majority = f", beside {metrics['majority_accuracy']:.1%} for the commonest label"
        return (
            f"On {scored_on(metrics, 'these texts')} the model labels {metrics['accuracy']:.1%} of "
            f"{metrics['texts']:,} rightly{majority}. Its macro F1 is {metrics['macro_f1']:.3f}. "
            f"{scoring.verdict(metrics)}"
        )

    @property
    def _temperature(self) -> float:
        """It is fitted when training ends, so a checkpoint has none."""
        return self.data.get("temperature", 1.0)

    def _logits(self, texts: list[str]) -> Tensor:
        with self.autocast():
            return in_batches(self.network, self.rows_of(texts), self.device) / self._temperature

    def _training_data(self) -> dict[str, Labelled]:
        return self.reread_data(lambda: build(LabelledCorpus, self.data).read(), fingerprint)

    def _score(self, labelled: Labelled, train: Labelled | None) -> dict[str, Any]:
        numbers = {label_key(label): number for number, label in enumerate(self.labels)}
        unknown = {label_key(label): label for label in labelled.labels if label_key(label) not in numbers}
        numbers |= {key: number for number, key in enumerate(unknown, len(self.labels))}
        truth_N = np.array([numbers[label_key(label)] for label in labelled.labels])
        if truth_N.min() >= len(self.labels):
            raise UserError(
                f"{labelled.origin} has labels such as {brief(labelled.labels[0])}, and the model's are "
                f"{brief(self.labels)}. Name the column that holds those with --label-column."
            )
        if unknown:
            log.warning(f"Labels that the model does not know count as mistakes: {brief(list(unknown.values()))}.")
        probability_N, guess_N = scoring.likeliest(self._logits(labelled.texts))
        rival_N = np.array([numbers[label_key(label)] for label in TfIdf(train)(labelled.texts)]) if train else None
        majority = self.labels.index(self.data["majority"]) if "majority" in self.data else None
        table = scoring.class_table(truth_N, guess_N, [*self.labels, *unknown.values()])
        found: dict[str, Any] = scoring.scores(truth_N, guess_N, probability_N, majority, rival_N)
        return found | {"by_class": table, "texts": len(labelled)}
