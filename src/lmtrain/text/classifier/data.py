"""The LightningDataModule for classifying text: it tokenizes a labelled corpus, and batches texts of like length."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lmtrain.core.batches import LengthBatches, TrainingBatches, evenly_spaced
from lmtrain.core.data import TaskData
from lmtrain.core.settings import Count, Natural
from lmtrain.errors import UserError
from lmtrain.text.classifier import windows
from lmtrain.text.classifier.corpus import LabelledCorpus, describe_dropped, describe_labels, fingerprint, text_digests
from lmtrain.text.classifier.labels import Labelled, Labels
from lmtrain.text.classifier.scoring import indicators
from lmtrain.text.classifier.tf_idf import TfIdf
from lmtrain.text.classifier.windows import Windows
from lmtrain.text.embedding import padded, plain
from lmtrain.text.formats.sentence_modules import SentenceModules
from lmtrain.text.tokenizer import TextTokenizer

log = logging.getLogger(__name__)

_TOKENIZER_TEXTS, _TOKENIZER_CHARACTERS = 50_000, 10**7  # these bound the time of learning subwords
_SCORING_BATCH = 32


class Batch(NamedTuple):
    tokens: Tensor  # (windows, time), padded on the right
    lengths: Tensor
    windows: Tensor  # how many each text has
    truth: Tensor  # (texts, classes)
    places: Tensor  # of the texts in the split


@dataclass
class EncodedSplit:
    """The tokens and the labels of each text in a split."""

    texts: list[Windows]
    long: int  # how many texts are longer than the context
    labels: list[Labels]
    classes: list[str]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, indices: np.ndarray) -> Batch:
        if not len(indices):  # a step had fewer texts than parts; this part still has to run, and weighs nothing
            indices = np.zeros(1, int)
        texts = [self.texts[index] for index in indices]
        tokens, lengths = padded(list(chain.from_iterable(texts)))
        return Batch(tokens, lengths, torch.tensor(list(map(len, texts))), self.truth(indices), torch.tensor(indices))

    def truth(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indicators([self.labels[index] for index in indices], self.classes))

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([sum(map(len, windows)) for windows in self.texts])


@dataclass(eq=False)
class LabelledData(LabelledCorpus, TaskData):
    """Texts with labels. Its arguments are the `data.` settings of docs/classifier.md.

    It reads its corpus when first asked, by which time `reuse_preprocessing` may have given it a model's tokenizer.
    """

    unit = "texts"

    vocab_size: Annotated[Count, Field(ge=257, le=2**20)] = 2048
    context: Annotated[Count, Field(ge=4)] = 128
    batch_tokens: Count = 1024  # with padding
    batch_size: Count = 32
    val_limit: Count = 500
    workers: Natural = 0
    seed: int = 0
    windows: bool = field(default=False, kw_only=True)  # whether a text is read whole, and not only its first window

    def __post_init__(self) -> None:
        TaskData.__init__(self, self.batch_size, _SCORING_BATCH, self.val_limit, self.workers, self.seed)
        self._inherited: TextTokenizer | None = None
        self._lineage = {"lowercase": True, "pretrained": False}
        self._trained_on_before = np.zeros(0, np.int64)
        self._tf_idfs: dict[tuple[str, ...], TfIdf] = {}  # which a rehearsal's copy of this object shares

    def reuse_preprocessing(self, source: Any) -> None:
        self._inherited = source.tokenizer
        if self.windows:  # none may be longer than the texts that an encoder of sentences was trained on
            self.context = min(self.context, SentenceModules(source.tokenizer).longest or self.context)
        if source.network.config.transformers and self.context > source.positions:
            raise UserError(f"The model in init_from has {source.positions:,} positions. Lower data.context to that.")
        self._lineage = {"lowercase": source.data.get("lowercase", False), "pretrained": source.is_pretrained}
        self._trained_on_before = getattr(source, "trained_on", self._trained_on_before)  # a masked model has none

    @cached_property
    def corpus(self) -> dict[str, Labelled]:
        return self.read()

    @cached_property
    def labels(self) -> list[str]:
        return sorted({label for part in self.corpus.values() for label in part.counts()})

    @cached_property
    def multi_label(self) -> bool:
        return any(part.is_multi_label for part in self.corpus.values())

    @cached_property
    def trained_on(self) -> np.ndarray:
        return np.union1d(self._trained_on_before, text_digests(self.corpus["train"].texts))

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        if self._inherited:
            return self._inherited
        train = self.corpus["train"]
        texts = train[evenly_spaced(len(train), _TOKENIZER_TEXTS)].texts
        if self.windows:
            texts = texts[:: 1 + sum(map(len, texts)) // _TOKENIZER_CHARACTERS]
        else:
            texts = [text[: 8 * self.context] for text in texts]
        return TextTokenizer.train(plain(texts), self.vocab_size, min_frequency=2)

    @cached_property
    def splits(self) -> dict[str, EncodedSplit]:
        return {split: self._encode(part) for split, part in self.corpus.items()}

    def tf_idf(self, svms: tuple[str, ...]) -> TfIdf:
        if svms not in self._tf_idfs:
            log.info("Fitting TF-IDF")
            self._tf_idfs[svms] = TfIdf.fit(self.corpus["train"], self.labels, svms)
        return self._tf_idfs[svms]

    def _encode(self, part: Labelled) -> EncodedSplit:
        texts, long = windows.encode(self.tokenizer, part.texts, self.context, self._lineage["lowercase"], self.windows)
        return EncodedSplit(texts, long, part.labels, self.labels)

    def batch_sizes(self) -> dict[str, int]:
        return super().batch_sizes() | {"data.batch_tokens": self.batch_tokens}

    def training_batches(self, **plan: Any) -> TrainingBatches:
        lengths = self.splits["train"].lengths.clip(max=self.batch_tokens)
        return LengthBatches(**plan, lengths=lengths, batch_tokens=self.batch_tokens)

    def for_module(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer, "labels": self.labels, "multi_label": self.multi_label}

    def record(self) -> dict[str, Any]:
        return self._record

    @cached_property
    def _record(self) -> dict[str, Any]:
        majority, _ = self.corpus["train"].counts().most_common(1)[0]
        found = {"labels": self.labels, "majority": majority, "class_names": list(self.class_names)}
        found["fingerprint"] = fingerprint(self.corpus)
        reading = {"context": self.context, "windows": self.windows}
        return self.settings_of(LabelledCorpus) | reading | self._lineage | found

    def describe(self) -> list[str]:
        origin = "the model's own" if self._inherited else "a BPE of the training split, in lower case"
        return [
            f"Data: {self.corpus['train'].origin}",
            *map(self._describe_split, self.corpus),
            describe_labels(self.corpus["train"], self.labels),
            f"Tokenizer: {origin}; {self.tokenizer.size:,} tokens",
        ]

    def _describe_split(self, split: str) -> str:
        part = self.corpus[split]
        facts = [f"  {split:5} {len(part):9,} texts"]
        if split != "train" and part.origin:
            facts.append(f"from {part.origin}")
        facts += describe_dropped(part)
        long = self.splits[split].long
        if long:
            facts.append(f"{long:,} {'read in windows of' if self.windows else 'cut to'} {self.context} tokens")
        return ", ".join(facts)
