"""Pairs as tokens, and batches of them that are alike in length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lmtrain.translation.vocabulary import END, Vocabularies, Vocabulary


class Padded(NamedTuple):
    tokens: Tensor  # (batch, time)
    lengths: Tensor

    @property
    def real(self) -> Tensor:
        """True where there is no padding."""
        return torch.arange(self.tokens.size(1), device=self.tokens.device) < self.lengths[:, None]

    def to(self, device: torch.device) -> "Padded":
        return Padded(self.tokens.to(device), self.lengths.to(device))


@dataclass
class Sentences:
    """The tokens of many sentences, end to end in one array, which takes a tenth of the memory of lists."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Self:
        return cls._joined([np.fromiter(chain.from_iterable(rows), np.int32)], [*map(len, rows)])

    @classmethod
    def encode(cls, texts: Sequence[str], vocabulary: Vocabulary, at_once: int = 10_000) -> Self:
        parts = [cls.of(vocabulary.encode(texts[start : start + at_once])) for start in range(0, len(texts), at_once)]
        return cls._joined([part.tokens for part in parts], np.concatenate([part.lengths for part in parts]))

    @classmethod
    def _joined(cls, tokens: list[np.ndarray], lengths: Sequence[int] | np.ndarray) -> Self:
        return cls(np.concatenate(tokens), np.cumsum(lengths) - lengths, np.asarray(lengths))

    def only(self, kept: np.ndarray) -> "Sentences":
        return Sentences(self.tokens, self.starts[kept], self.lengths[kept])

    def __getitem__(self, indices: np.ndarray) -> Padded:
        lengths = self.lengths[indices]
        time = np.arange(lengths.max())
        tokens = self.tokens.take(self.starts[indices, None] + time, mode="clip")
        return Padded(torch.from_numpy(np.where(time < lengths[:, None], tokens, END)).long(), torch.tensor(lengths))


@dataclass
class TokenPairs:
    sources: Sentences
    targets: Sentences

    @classmethod
    def encode(cls, sources: Sequence[str], targets: Sequence[str], vocabularies: Vocabularies) -> Self:
        return cls(*map(Sentences.encode, (sources, targets), vocabularies))

    def __len__(self) -> int:
        return len(self.sources.lengths)

    def __getitem__(self, indices: np.ndarray) -> tuple[Padded, Padded]:
        if not len(indices):  # a step had fewer pairs than parts; this part still has to run, and weighs nothing
            indices = np.zeros(1, int)
        return self.sources[indices], self.targets[indices]

    @property
    def lengths(self) -> np.ndarray:
        return np.maximum(self.sources.lengths, self.targets.lengths)
