"""Pairs as tokens, and batches of them that are alike in length."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lmtrain.core.batches import TrainingBatches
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


def batch_boundaries(falling_lengths: np.ndarray, tokens: int, rows: int | None = None) -> list[int]:
    """Return where each batch starts and the last ends. With padding, a batch holds at most `tokens`, or one row."""
    starts = [0]
    while starts[-1] < len(falling_lengths):
        fitting = max(1, tokens // int(falling_lengths[starts[-1]]))
        starts.append(min(starts[-1] + min(fitting, rows or fitting), len(falling_lengths)))
    return starts


def by_length(lengths: np.ndarray, tokens: int, rows: int | None = None) -> list[np.ndarray]:
    order = np.argsort(-lengths, kind="stable")
    return [order[start:stop] for start, stop in pairwise(batch_boundaries(lengths[order], tokens, rows))]


@dataclass
class LengthBatches(TrainingBatches):
    """Batches of pairs of similar length. Each pass sorts a shuffle by length, cuts it, and shuffles the steps.

    A step is cut for all its ranks and micro-batches together and then dealt out, so they do not change what it sees.
    """

    lengths: np.ndarray = field(kw_only=True)
    batch_tokens: int = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._boundaries = batch_boundaries(
            np.sort(self.lengths)[::-1], *map(self.per_step, (self.batch_tokens, self.batch_size))
        )
        self._steps: list[np.ndarray] = []

    @property
    def examples_per_step(self) -> float:
        return self.examples / (len(self._boundaries) - 1)

    def indices(self, micro_batch: int, rank: int) -> np.ndarray:
        step, index = divmod(micro_batch, self.accumulation)
        epoch, step = divmod(step, len(self._boundaries) - 1)
        if epoch != self._epoch:
            shuffle = self._order(epoch)
            steps = np.split(shuffle[np.argsort(-self.lengths[shuffle], kind="stable")], self._boundaries[1:-1])
            self._steps = [steps[i] for i in np.random.default_rng([self.seed, epoch, 1]).permutation(len(steps))]
        return self._steps[step][index * self.ranks + rank :: self.parts]
