"""The LightningModule that trains a classifier, and the two small fits around that training.

Before it, the last layer is fitted to a frozen encoder. After it, validation chooses and calibrates the blend.

Shapes: B texts of a batch, W their windows, T time, N texts, D width, C classes.
"""

from collections.abc import Callable
from dataclasses import asdict
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.data import RecordedData
from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.text.classifier import scoring
from lmtrain.text.classifier.blend import NETWORK, Blend, label_loss
from lmtrain.text.classifier.config import ClassifierConfig
from lmtrain.text.classifier.data import Batch, EncodedSplit, LabelledData
from lmtrain.text.classifier.networks import Classifier, OwnClassifier, new_classifier, take_encoder
from lmtrain.text.classifier.probe import start_last_layer
from lmtrain.text.classifier.scoring import BASELINE
from lmtrain.text.classifier.tf_idf import NAIVE_BAYES, PLAIN, TfIdf
from lmtrain.text.classifier.trained import TrainedClassifier
from lmtrain.text.classifier.windows import encode, mean_over_windows, some_windows
from lmtrain.text.config import import_own_code
from lmtrain.text.embedding import mean_of_rows
from lmtrain.text.networks.informed_init import MOST_TOKENS, inform
from lmtrain.text.tokenizer import TextTokenizer

_PROBE_TEXTS, _PROBE_TOKENS = 3000, 400_000  # to which the last layer is fitted
_WINDOWS_AT_ONCE = 32
_IN_NO_SPLIT = -1  # the place of a text in a user's own batch


class ClassifierScores(Metric):
    """F1 is not a mean, so the ranks pool the network's logits, and `judge` scores them all at once."""

    full_state_update = False
    logits: list[Tensor]
    truth: list[Tensor]
    places: list[Tensor]
    judge: Callable[[Tensor, Tensor, np.ndarray], dict[str, Tensor]]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("logits", [], "cat")
        self.add_state("truth", [], "cat")
        self.add_state("places", [], "cat")

    def update(self, logits_BC: Tensor, truth_BC: Tensor, places_B: Tensor) -> None:
        self.logits.append(logits_BC)
        self.truth.append(truth_BC.byte())
        self.places.append(places_B)

    def compute(self) -> dict[str, Tensor]:
        logits_NC, truth_NC, places_N = (dim_zero_cat(rows).cpu() for rows in (self.logits, self.truth, self.places))
        return self.judge(logits_NC, truth_NC.bool(), places_N.numpy())


class ClassifierModule(TaskModule):
    """Trains a classifier on `LabelledData`, whose `for_module` gives `tokenizer`, `labels` and `multi_label`."""

    headline_rises = True
    baseline = BASELINE
    trained_class = TrainedClassifier
    network: Classifier
    metric: ClassifierScores
    data: LabelledData

    def __init__(
        self,
        config: ClassifierConfig,
        optimizer: OptimizerFactory,
        schedule: ScheduleFactory,
        tokenizer: TextTokenizer,
        labels: list[str],
        seed: int = 0,
        multi_label: bool = False,
    ) -> None:
        import_own_code(config)
        network = new_classifier(config, tokenizer, labels, multi_label)
        super().__init__(network, ClassifierScores(), optimizer, schedule, seed)
        self.metric.judge = self._judge
        self.tokenizer = tokenizer
        self.labels = labels
        self.multi_label = multi_label
        self.headline = "micro_f1" if multi_label else "accuracy"
        self.blends = config.blend and not config.transformers  # an encoder's export must answer alike in transformers
        self.blend = Blend(multi_label=multi_label)
        self.rival: Blend | None = None  # TF-IDF alone, with a threshold of its own. `finish` fits both.
        self._needs_last_layer = False
        self.light_best = bool(config.transformers)
        known = {"labels": labels, "context": LabelledData.context, "windows": True, "pretrained": self.light_best}
        self.data = RecordedData(known | {"lowercase": not config.transformers})  # type: ignore[assignment]
        self._fitted_before: tuple[Any, Any] = None, None  # a loaded model's TF-IDF, and its digests of training texts

    @classmethod
    def around(cls, model: TrainedClassifier, **arguments: Any) -> Self:
        stored = {"tokenizer": model.tokenizer, "labels": model.labels, "multi_label": model.multi_label}
        module = super().around(model, **stored | arguments)
        module.blend, module.rival = model.blend, model.rival
        module._fitted_before = model.tf_idf, model.trained_on
        return module

    @property
    def tf_idf(self) -> TfIdf:
        return self.data.tf_idf((PLAIN, NAIVE_BAYES) if self.blends else (PLAIN,))

    def start_from(self, source: TrainedModel) -> None:
        take_encoder(self.network, source.network)
        is_alike = isinstance(source, TrainedClassifier) and source.multi_label == self.multi_label
        self._needs_last_layer = not is_alike or source.data["labels"] != self.labels
        if not self._needs_last_layer:
            self.network.last_layer.load_state_dict(source.network.last_layer.state_dict())

    def start_from_data(self) -> None:
        train = self.data.splits["train"]
        if isinstance(self.network, OwnClassifier) and self.network.awaits_informed_start:
            chosen = evenly_spaced(len(train), max(1, len(train) * MOST_TOKENS // train.lengths.sum()))
            tokens_N = np.concatenate(list(chain.from_iterable(train.texts[index] for index in chosen)))
            inform(self.network, torch.from_numpy(tokens_N).long())
        if self.multi_label:  # It starts out knowing how rare each label is.
            counts = self.data.corpus["train"].counts()
            shares_C = torch.tensor([(counts[label] + 1) / (len(train) + 2) for label in self.labels])
            self.network.last_layer.bias.data.copy_(shares_C.logit())

    def on_fit_start(self) -> None:
        if not self._needs_last_layer or self.trainer.ckpt_path:
            return
        train = self.data.splits["train"]
        layer = self.network.last_layer
        count = min(_PROBE_TEXTS, max(2, int(_PROBE_TOKENS / train.lengths.mean())))
        chosen = np.array(sorted(range(len(train)), key=train.labels.__getitem__))[evenly_spaced(len(train), count)]
        with self.as_loaded():
            texts = [train.texts[index] for index in chosen]
            start_last_layer(self.network, self.tokenizer, texts, train.truth(chosen), self.multi_label)
        fitted = {name: weight.cpu() for name, weight in layer.state_dict().items()}
        layer.load_state_dict(self.trainer.strategy.broadcast(fitted))  # so that the ranks agree to the last bit

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config = self.network.config
        sizes = self.data if self.has_data else LabelledData
        most = max(1, sizes.batch_tokens // sizes.context)  # so that no text is too long for a step
        drawn_W = some_windows(batch.windows, most).to(self.device)
        tokens_WT = batch.tokens[drawn_W]
        is_masked_WT = torch.rand(tokens_WT.shape, device=self.device) < config.mask_ratio
        is_masked_WT[:, : len(self.tokenizer.start)] = False
        tokens_WT = tokens_WT.masked_fill(is_masked_WT & (tokens_WT != self.tokenizer.end), self.network.mask_token)
        logits_BC = mean_of_rows(self.network(tokens_WT, batch.lengths[drawn_W]), batch.windows.clamp(max=most))
        return {"loss": label_loss(logits_BC, batch.truth, self.multi_label, config.label_smoothing)}

    def predict_step(self, batch: Batch) -> Tensor:
        """Return the network's logits (B, C), without the blend and the calibration of `classify`."""
        return self._logits(batch)

    def _logits(self, batch: Batch) -> Tensor:
        parts = zip(batch.tokens.split(_WINDOWS_AT_ONCE), batch.lengths.split(_WINDOWS_AT_ONCE), strict=True)
        logits_WC = torch.cat([self.network(*part) for part in parts])
        return mean_of_rows(logits_WC, batch.windows)

    def score(self, batch: Batch) -> None:
        self.metric.update(self._logits(batch), batch.truth, batch.places)

    def _judge(self, logits_NC: Tensor, truth_NC: Tensor, places_N: np.ndarray) -> dict[str, Tensor]:
        split = "test" if self.trainer.testing else "val"
        scores = {NETWORK: logits_NC}
        model = self.trained_model()
        if self.trainer.state.fn == "fit" or self.rival is None or not self.has_data or _IN_NO_SPLIT in places_N:
            # The network alone picks the checkpoint. It is calibrated, or the most confident would seem the best.
            model.blend, model.rival = Blend.fit(scores, truth_NC, self.multi_label), None
        else:
            scores |= self.tf_idf(self.data.corpus[split][places_N].texts)
        found, guess_NC = model.judge(scores, truth_NC.numpy())
        details = {"labels": torch.stack([truth_NC, torch.from_numpy(guess_NC)])}
        metrics = {name: torch.tensor(score) for name, score in found.items()}
        return {"loss": model.blend.loss(scores, truth_NC)} | metrics | details

    def has_steady_shapes(self, data: LabelledData) -> bool:
        return False

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        val = self.data.splits["val"]
        truth_NC = val.truth(np.arange(len(val)))
        linear = self.tf_idf(self.data.corpus["val"].texts)
        scores = {NETWORK: mean_over_windows(self.network, val.texts, self.device)}
        self.blend = Blend.preferred(scores | linear if self.blends else scores, truth_NC, self.multi_label)
        self.rival = Blend.fit({PLAIN: linear[PLAIN]}, truth_NC, self.multi_label)

    def time_finish(self) -> float:
        self.tf_idf  # noqa: B018 (the data keeps it, so the run will not fit it again)
        return super().time_finish()

    def trained_model(self) -> TrainedClassifier:
        record = self.data.record() | {"blend": asdict(self.blend), "rival": self.rival and asdict(self.rival)}
        if not self.has_data:
            return TrainedClassifier(self.network, self.tokenizer, record, *self._fitted_before)
        tf_idf = self.tf_idf if self.blends else None
        return TrainedClassifier(self.network, self.tokenizer, record, tf_idf, self.data.trained_on)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Batch:
        """Take a user's own batch, which is a list of texts and a list with the label, or the labels, of each."""
        if isinstance(batch, Batch):
            return batch
        texts, given = batch
        given = given.tolist() if isinstance(given, Tensor) else given
        labels = [tuple(map(str, one if isinstance(one, list | tuple) else [one])) for one in given]
        unknown = set(chain.from_iterable(labels)) - set(self.labels)
        if unknown:
            raise UserError(f"A batch has the label {min(unknown)}, which is not among the module's labels.")
        record = self.data.record()
        encoded = encode(self.tokenizer, list(texts), record["context"], record["lowercase"], record["windows"])
        whole = EncodedSplit(*encoded, labels, self.labels)[np.arange(len(texts))]
        return whole._replace(places=torch.full_like(whole.places, _IN_NO_SPLIT))

    def pictures(self) -> Pictures:
        if self.multi_label:
            return {}
        truth_N, guess_N = self.details["labels"].numpy().argmax(2)
        return {"confusion": scoring.confusion_figure(truth_N, guess_N, self.labels)}

    def samples(self) -> dict[str, str]:
        val = self.data.corpus["val"]
        shown = val[evenly_spaced(len(val), 8)]
        rows = zip(self.trained_model().likely_labels(shown.texts), shown.labels, shown.texts, strict=True)
        lines = []
        for likely, truth, text in rows:
            guess = ", ".join(f"{label} ({probability:.0%})" for label, probability in likely.items())
            lines.append(f"{guess or 'none'}, truly {', '.join(truth) or 'none'}: {text[:200]}")
        return {"labels": "\n".join(lines)}

    def notes(self) -> dict[str, Any]:
        split = next(iter(self.scores)).partition("/")[0]  # the one that was scored last
        scores = {name.partition("/")[2]: score for name, score in self.scores.items()}
        remark = f"On the {'test' if split == 'test' else 'validation'} split: {scoring.verdict(scores)}"
        if self.blends:
            remark = f"{self.blend.describe()}\n{remark}"
        truth_NC, guess_NC = self.details["labels"].numpy()
        by_class = scoring.class_table(truth_NC, guess_NC, self.labels)
        return {"remark": remark, "blend": self.blend.weights, "by_class": by_class}

    def next_verb(self, run_dir: str, data: LabelledData) -> list[str]:
        path = data.test_path or data.path
        return ["classify", run_dir, path, "-o", "labels.csv"] if isinstance(path, str) else ["evaluate", run_dir]
