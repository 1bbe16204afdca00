"""The LightningModule that trains a classifier, and the two small fits around that training.

Before it, the last layer is fitted to a frozen encoder. After it, a temperature calibrates the probabilities.

Shapes: B batch, T time, N texts, D width, C classes.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.stored import TrainedModel
from lmtrain.text.classifier import scoring
from lmtrain.text.classifier.config import ClassifierConfig
from lmtrain.text.classifier.data import Batch, LabelledData
from lmtrain.text.classifier.networks import Classifier, OwnClassifier, new_classifier, take_encoder
from lmtrain.text.classifier.scoring import BASELINE
from lmtrain.text.classifier.trained import TrainedClassifier
from lmtrain.text.config import import_own_code
from lmtrain.text.embedding import in_batches
from lmtrain.text.networks.informed_init import MOST_TOKENS, inform
from lmtrain.text.tokenizer import TextTokenizer

_PROBE_TEXTS = 3000  # to which the last layer is fitted
_PROBE_DECAY = 1.0  # as much as one text weighs
_NO_RIVAL = -1  # in place of TF-IDF's guess, while it has not been fitted


class ClassifierScores(Metric):
    """The loss and the scores of `scoring`. F1 is not a mean, so the ranks pool a row of numbers for each text."""

    full_state_update = False
    rows: list[Tensor]
    majority: int | None = None
    calibrates = False  # whether to fit a temperature first, or the most confident checkpoint would seem the best

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", [], "cat")

    def update(self, logits_BC: Tensor, labels_B: Tensor, rival_B: Tensor) -> None:
        self.rows.append(torch.column_stack([logits_BC, labels_B, rival_B]))

    def compute(self) -> dict[str, Tensor]:
        rows = dim_zero_cat(self.rows).cpu()
        logits_NC = rows[:, :-2]
        labels_N = rows[:, -2].long()
        rival_N = rows[:, -1].long().numpy()
        if self.calibrates:
            logits_NC = logits_NC / fit_temperature(logits_NC, labels_N)
        truth_N = labels_N.numpy()
        probability_N, guess_N = scoring.likeliest(logits_NC)
        found = scoring.scores(
            truth_N, guess_N, np.nan_to_num(probability_N), self.majority, None if rival_N[0] == _NO_RIVAL else rival_N
        )
        details = {"truth": truth_N, "guess": guess_N}
        loss = {"loss": F.cross_entropy(logits_NC, labels_N)}
        return loss | {name: torch.tensor(value) for name, value in (found | details).items()}


class ClassifierModule(TaskModule):
    """Trains a classifier on `LabelledData`, whose `for_module` gives `tokenizer` and `labels`."""

    headline = "accuracy"
    headline_rises = True
    baseline = BASELINE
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
    ) -> None:
        import_own_code(config)
        super().__init__(new_classifier(config, tokenizer, labels), ClassifierScores(), optimizer, schedule, seed)
        self.tokenizer = tokenizer
        self.labels = labels
        self.temperature = 1.0
        self._needs_last_layer = False
        self.light_best = bool(config.transformers)

    def start_from(self, source: TrainedModel) -> None:
        take_encoder(self.network, source.network)
        self._needs_last_layer = source.data.get("labels") != self.labels
        if not self._needs_last_layer:
            self.network.last_layer.load_state_dict(source.network.last_layer.state_dict())

    def start_from_data(self) -> None:
        if isinstance(self.network, OwnClassifier) and self.network.awaits_informed_start:
            rows = self.data.splits["train"].rows
            chosen = evenly_spaced(len(rows), max(1, len(rows) * MOST_TOKENS // sum(map(len, rows))))
            tokens_N = np.concatenate([rows[index] for index in chosen]).astype(np.int64)
            inform(self.network, torch.from_numpy(tokens_N))

    def on_fit_start(self) -> None:
        if not self._needs_last_layer or self.trainer.ckpt_path:
            return
        train = self.data.splits["train"]
        layer = self.network.last_layer
        chosen = np.argsort(train.labels, kind="stable")[evenly_spaced(len(train), _PROBE_TEXTS)]
        with self.as_loaded():
            features_ND = in_batches(self._features, [train.rows[index] for index in chosen], self.device)
        fit_last_layer(layer, features_ND, torch.from_numpy(train.labels[chosen]), self.network.config.label_smoothing)
        fitted = {name: weight.cpu() for name, weight in layer.state_dict().items()}
        layer.load_state_dict(self.trainer.strategy.broadcast(fitted))  # so that the ranks agree to the last bit

    def _features(self, tokens_BT: Tensor, lengths_B: Tensor) -> Tensor:
        """Return what the last layer reads. Each of transformers' heads computes that in its own way, hence a hook."""
        features: list[Tensor] = []
        with self.network.last_layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            self.network(tokens_BT, lengths_B)
        return features[-1]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config = self.network.config
        tokens_BT = batch.tokens
        is_masked_BT = torch.rand(tokens_BT.shape, device=self.device) < config.mask_ratio
        is_masked_BT[:, : len(self.tokenizer.start)] = False
        tokens_BT = tokens_BT.masked_fill(is_masked_BT & (tokens_BT != self.tokenizer.end), self.network.mask_token)
        logits_BC = self.network(tokens_BT, batch.lengths)
        return {"loss": F.cross_entropy(logits_BC, batch.labels, label_smoothing=config.label_smoothing)}

    def score(self, batch: Batch) -> None:
        rival_B = torch.full_like(batch.labels, _NO_RIVAL)
        self.metric.calibrates = self.trainer.state.fn == "fit"
        if self.trainer.state.fn != "fit":  # fitting the rival takes seconds, and its score never changes
            part = self.data.corpus["test" if self.trainer.testing else "val"][batch.places.tolist()]
            rival_B = rival_B.new_tensor(self.data.numbers_of(self.data.rival(part.texts)))
        self.metric.majority = self.labels.index(self.data.record()["majority"])
        self.metric.update(self.network(batch.tokens, batch.lengths) / self.temperature, batch.labels, rival_B)

    def has_steady_shapes(self, data: LabelledData) -> bool:
        return False

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        val = self.data.splits["val"]
        logits_NC = in_batches(self.network, val.rows, self.device)
        self.temperature = fit_temperature(logits_NC, torch.from_numpy(val.labels))

    def trained_model(self) -> TrainedClassifier:
        return TrainedClassifier(self.network, self.tokenizer, self.data.record() | {"temperature": self.temperature})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["tokenizer"] = self.tokenizer.definition

    def pictures(self) -> Pictures:
        truth_N, guess_N = self.details["truth"].numpy(), self.details["guess"].numpy()
        return {"confusion": scoring.confusion_figure(truth_N, guess_N, self.labels)}

    def samples(self) -> dict[str, str]:
        val = self.data.corpus["val"]
        shown = val[evenly_spaced(len(val), 8)]
        rows = zip(shown.labels, self.trained_model().classify(shown.texts).itertuples(), strict=True)
        lines = [f"{row.label} ({row.probability:.0%}), truly {true}: {str(row.text)[:200]}" for true, row in rows]
        return {"labels": "\n".join(lines)}

    def notes(self) -> dict[str, Any]:
        split = next(iter(self.scores)).partition("/")[0]  # the one that was scored last
        scores = {name.partition("/")[2]: score for name, score in self.scores.items()}
        where = "On the test split" if split == "test" else "On the validation split"
        table = scoring.class_table(self.details["truth"].numpy(), self.details["guess"].numpy(), self.labels)
        return {"remark": f"{where}: {scoring.verdict(scores)}", "by_class": table}

    def next_verb(self, run_dir: str, data: LabelledData) -> list[str]:
        path = data.test_path or data.path
        return ["classify", run_dir, path, "-o", "labels.csv"] if isinstance(path, str) else ["evaluate", run_dir]


def fit_last_layer(layer: nn.Linear, features_ND: Tensor, labels_N: Tensor, smoothing: float) -> None:
    """Set the layer to a logistic regression on frozen features.

    A random layer would spend the first passes pulling the encoder apart (Kumar et al., arXiv 2202.10054).
    """
    mean_D = features_ND.mean(0)
    scale = (features_ND - mean_D).std().clamp(min=1e-6) * features_ND.size(1) ** 0.5 / 5
    centred_ND = (features_ND - mean_D) / scale
    weight_CD = torch.zeros(layer.weight.shape, requires_grad=True)

    optimizer = torch.optim.LBFGS([weight_CD], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        summed = F.cross_entropy(centred_ND @ weight_CD.T, labels_N, reduction="sum", label_smoothing=smoothing)
        mean = (summed + _PROBE_DECAY * weight_CD.square().sum() / 2) / len(labels_N)
        mean.backward()
        return mean

    optimizer.step(loss)
    with torch.no_grad():
        layer.weight.copy_(weight_CD / scale)
        layer.bias.copy_(-(weight_CD / scale) @ mean_D)


def fit_temperature(logits_NC: Tensor, labels_N: Tensor) -> float:
    """Return the divisor of the logits under which the held-out labels are likeliest (Guo et al., arXiv 1706.04599)."""
    from scipy.optimize import minimize_scalar  # slow to import

    smoothing = 1 / (len(labels_N) + 2)  # or a few texts that are all right would prove certainty

    def loss(log_temperature: float) -> float:
        return F.cross_entropy(logits_NC / math.exp(log_temperature), labels_N, label_smoothing=smoothing).item()

    return math.exp(minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 1e-3}).x)
