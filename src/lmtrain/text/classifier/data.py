"""The LightningDataModule for classifying text: it tokenizes a labelled corpus, and batches texts of like length."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lmtrain.core.batches import LengthBatches, TrainingBatches, evenly_spaced
from lmtrain.core.data import TaskData
from lmtrain.core.settings import Count, Natural
from lmtrain.errors import UserError
from lmtrain.files.text import excerpt
from lmtrain.text.classifier.corpus import Labelled, LabelledCorpus, fingerprint
from lmtrain.text.classifier.scoring import TfIdf
from lmtrain.text.embedding import encode_whole, padded, plain
from lmtrain.text.tokenizer import TextTokenizer

_TOKENIZER_TEXTS = 50_000  # bounds the time of learning subwords
_SCORING_BATCH = 32


class Batch(NamedTuple):
    tokens: Tensor  # (batch, time), padded on the right
    lengths: Tensor
    labels: Tensor
    places: Tensor  # in the split


@dataclass
class EncodedSplit:
    """The tokens and the label's number of each text in a split."""

    rows: list[np.ndarray]
    labels: np.ndarray
    cut: int  # how many texts were longer than the context

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray) -> Batch:
        if not len(indices):  # a step had fewer texts than parts; this part still has to run, and weighs nothing
            indices = np.zeros(1, int)
        tokens, lengths = padded([self.rows[index] for index in indices])
        return Batch(tokens, lengths, torch.from_numpy(self.labels[indices]), torch.tensor(indices))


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

    def __post_init__(self) -> None:
        TaskData.__init__(self, self.batch_size, _SCORING_BATCH, self.val_limit, self.workers, self.seed)
        self._inherited: TextTokenizer | None = None
        self._lineage = {"lowercase": True, "pretrained": False}

    def reuse_preprocessing(self, source: Any) -> None:
        self._inherited = source.tokenizer
        if source.network.config.transformers and self.context > source.positions:
            raise UserError(f"The model in init_from has {source.positions:,} positions. Lower data.context to that.")
        self._lineage = {"lowercase": source.data.get("lowercase", False), "pretrained": source.is_pretrained}

    @cached_property
    def corpus(self) -> dict[str, Labelled]:
        return self.read()

    @cached_property
    def labels(self) -> list[str]:
        return sorted({label for part in self.corpus.values() for label in part.labels})

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        if self._inherited:
            return self._inherited
        train = self.corpus["train"]
        texts = [text[: 8 * self.context] for text in train[evenly_spaced(len(train), _TOKENIZER_TEXTS)].texts]
        return TextTokenizer.train(plain(texts), self.vocab_size, min_frequency=2)

    @cached_property
    def rival(self) -> TfIdf:
        return TfIdf(self.corpus["train"])

    @cached_property
    def splits(self) -> dict[str, EncodedSplit]:
        return {split: self._encode(part) for split, part in self.corpus.items()}

    def numbers_of(self, labels: list[str]) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self.labels)}
        return np.array([numbers[label] for label in labels])

    def _encode(self, part: Labelled) -> EncodedSplit:
        texts = plain(part.texts) if self._lineage["lowercase"] else part.texts
        rows, cut = encode_whole(self.tokenizer, texts, self.context)
        return EncodedSplit(rows, self.numbers_of(part.labels), cut)

    def batch_sizes(self) -> dict[str, int]:
        return super().batch_sizes() | {"data.batch_tokens": self.batch_tokens}

    def training_batches(self, **plan: Any) -> TrainingBatches:
        lengths = np.array([len(row) for row in self.splits["train"].rows])
        return LengthBatches(**plan, lengths=lengths, batch_tokens=self.batch_tokens)

    def for_module(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer, "labels": self.labels}

    def record(self) -> dict[str, Any]:
        return self._record

    @cached_property
    def _record(self) -> dict[str, Any]:
        majority, _ = Counter(self.corpus["train"].labels).most_common(1)[0]
        found = {"labels": self.labels, "majority": majority, "fingerprint": fingerprint(self.corpus)}
        return self.settings_of(LabelledCorpus) | {"context": self.context} | self._lineage | found

    def describe(self) -> list[str]:
        counts = Counter(self.corpus["train"].labels)
        ranked = sorted(self.labels, key=lambda label: -counts[label])
        ends = (f"{excerpt(label, 40)} ({counts[label]:,})" for label in (ranked[0], ranked[-1]))
        origin = "the model's own" if self._inherited else "a BPE of the training split, in lower case"
        return [
            f"Data: {self.corpus['train'].origin}",
            *map(self._describe_split, self.corpus),
            f"Labels: {len(self.labels):,}, from {' to '.join(ends)}",
            f"Tokenizer: {origin}; {self.tokenizer.size:,} tokens",
        ]

    def _describe_split(self, split: str) -> str:
        part = self.corpus[split]
        losses = {
            "dropped for a blank text or label": part.blank,
            "dropped because another split has them": part.leaked,
            f"cut to {self.context} tokens": self.splits[split].cut,
        }
        facts = [f"  {split:5} {len(part):9,} texts"]
        if split != "train" and part.origin:
            facts.append(f"from {part.origin}")
        return ", ".join(facts + [f"{count:,} {cause}" for cause, count in losses.items() if count])
