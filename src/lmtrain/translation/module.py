"""The LightningModule that trains the translator."""

import json
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.data import RecordedData
from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.translation.config import TranslatorConfig
from lmtrain.translation.data import TranslationData
from lmtrain.translation.network import Translator
from lmtrain.translation.search import BEAM
from lmtrain.translation.tokens import Padded, TokenPairs, Vocabularies
from lmtrain.translation.trained import BASELINE, BleuTokenizer, Scorer, TrainedTranslator

# What a translator would learn of its corpus, for a module that gets only batches.
_WITHOUT_A_CORPUS = {"languages": [None, None], "sentences": {}, "longest_source": 128, "stretch": 3.0}


class TranslationScores(Metric):
    """The loss, BLEU and chrF. BLEU is not a mean, so the ranks pool their texts, as bytes in a tensor."""

    full_state_update = False
    nats: Tensor
    tokens: Tensor
    texts: list[Tensor]

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        self.add_state("nats", torch.zeros(()), "sum")
        self.add_state("tokens", torch.zeros((), dtype=torch.long), "sum")
        self.add_state("texts", [], "cat")

    def update(self, model: TrainedTranslator, sources: list[str], references: list[str], beam: int) -> None:
        nats, tokens = model.nats(sources, references)
        self.nats += nats
        self.tokens += tokens
        rows = zip(sources, model.translate(sources, beam), references, strict=True)
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        self.texts.append(torch.frombuffer(bytearray(lines, "ascii"), dtype=torch.uint8).to(self.device))

    def compute(self) -> dict[str, Tensor]:
        lines = dim_zero_cat(self.texts).cpu().numpy().tobytes().splitlines()
        sources, outputs, references = zip(*map(json.loads, lines), strict=True)
        scores = {name: torch.tensor(score) for name, score in self.scorer(sources, outputs, references).items()}
        return {"loss": self.nats / self.tokens} | scores


class TranslationModule(TaskModule):
    """Trains the GRU translator. `TranslationData.for_module` gives the arguments after `schedule`."""

    headline = "bleu"
    headline_rises = True
    baseline = BASELINE
    trained_class = TrainedTranslator
    network: Translator
    data: TranslationData

    def __init__(
        self,
        config: TranslatorConfig,
        optimizer: OptimizerFactory,
        schedule: ScheduleFactory,
        vocabularies: Vocabularies,
        target_counts: np.ndarray,
        bleu_tokenizer: BleuTokenizer = "13a",
        seed: int = 0,
    ) -> None:
        scorer = Scorer(bleu_tokenizer)
        super().__init__(Translator(config, *vocabularies.sizes), TranslationScores(scorer), optimizer, schedule, seed)
        self.network.bias.data.copy_(torch.tensor(target_counts).log1p())  # it starts out knowing the frequencies
        self.vocabularies = vocabularies
        self.scorer = scorer
        self.data = RecordedData(_WITHOUT_A_CORPUS | {"bleu_tokenizer": bleu_tokenizer})  # type: ignore[assignment]

    @classmethod
    def around(cls, model: TrainedTranslator, **arguments: Any) -> Self:
        stored = {"vocabularies": model.vocabularies, "bleu_tokenizer": model.data["bleu_tokenizer"]}
        return super().around(model, **stored | {"target_counts": np.zeros(model.vocabularies.target.size)} | arguments)

    def forward(self, source: Padded, target: Padded) -> tuple[Tensor, Tensor]:
        """Return the logits of each target token, given those before it, and those tokens."""
        return self.network.predict(source, target)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Take a user's own batch, which is a list of sources and a list of their translations."""
        if not self.trainer.training or not isinstance(batch[0][0], str):
            return batch
        return TokenPairs.encode(list(batch[0]), list(batch[1]), self.vocabularies)[np.arange(len(batch[0]))]

    def predict_step(self, batch: Any) -> list[str]:
        """Translate a list of sentences, or the sources of a batch of pairs."""
        return self.trained_model().translate(list(batch if isinstance(batch[0], str) else batch[0]))

    def losses(self, batch: tuple[Padded, Padded]) -> dict[str, Tensor]:
        logits, targets = self.network.predict(*batch)
        return {"loss": F.cross_entropy(logits, targets, label_smoothing=self.network.config.label_smoothing)}

    def score(self, batch: tuple[list[str], list[str]]) -> None:
        beam = 1 if self.trainer.state.fn == "fit" else BEAM  # Greedy search keeps validation quick during training.
        self.metric.update(self.trained_model(), *map(list, batch), beam=beam)

    def trained_model(self) -> TrainedTranslator:
        return TrainedTranslator(self.network, self.vocabularies, self.data.record())

    def notes(self) -> dict[str, Any]:
        return {"signature": self.scorer.signature(), "beam": BEAM}

    def samples(self) -> dict[str, str]:
        sources, references = self._examples(5)
        rows = zip(sources, self.trained_model().translate(sources, beam=1), references, strict=True)
        return {"translations": "\n\n".join("source:    {}\noutput:    {}\nreference: {}".format(*row) for row in rows)}

    def pictures(self) -> Pictures:
        if not self.network.config.attention:
            return {}
        sources = sorted(self._examples(9)[0], key=len)
        return {"attention": self.trained_model().attention_figure(sources[len(sources) // 2])}

    def next_verb(self, run_dir: str, data: TranslationData) -> list[str]:
        return ["translate", run_dir]

    def _examples(self, count: int) -> tuple[list[str], list[str]]:
        pairs = self.data.pairs["val"]
        return pairs[evenly_spaced(len(pairs), count)]
