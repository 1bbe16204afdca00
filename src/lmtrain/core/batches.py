"""The order of batches: a pure function of the seed and the step, which is what makes a resume exact."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lmtrain.errors import UserError


@dataclass
class TrainingBatches:
    """One rank's micro-batches for a whole run, as a pure function of the seed and the step.

    The run reads one shuffle of the examples after another. Each optimiser step takes the next stretch, and deals
    it out, so how ranks and accumulation divide a step does not change what it sees.
    """

    examples: int
    batch_size: int
    steps: int
    seed: int
    first_step: int = 0
    accumulation: int = 1
    rank: int = 0
    ranks: int = 1
    count_passes: bool = False  # add `examples` to the indices with each pass, so that a split can tell them apart
    batches_per_step: float | None = None  # fewer than `parts` where the ranks do not divide the effective batch

    def __post_init__(self) -> None:
        self.parts = self.accumulation * self.ranks
        self._epoch, self._shuffle = -1, np.empty(0, dtype=np.int64)

    def __len__(self) -> int:
        # The full length even after a resume: Lightning adds the batches that it has already counted.
        return self.steps * self.accumulation

    def __iter__(self) -> Iterator[np.ndarray]:
        for micro_batch in range(self.first_step * self.accumulation, len(self)):
            yield self.indices(micro_batch, self.rank)

    @property
    def examples_per_step(self) -> float:
        return self.per_step(self.batch_size)

    def per_step(self, size: int) -> int:
        """Scale a size of one micro-batch, in examples or tokens, up to a whole optimiser step."""
        return round(size * (self.batches_per_step or self.parts))

    def indices(self, micro_batch: int, rank: int) -> np.ndarray:
        part = micro_batch * self.ranks + rank
        start, stop = (edge * self.per_step(self.batch_size) // self.parts for edge in (part, part + 1))
        epochs, places = np.divmod(np.arange(start, stop), self.examples)
        shuffled = np.concatenate([self._order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)])
        return shuffled + epochs * self.examples if self.count_passes else shuffled

    def _order(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            self._epoch, self._shuffle = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.examples)
        return self._shuffle


class Epochs:
    """The same order for a loop that counts epochs. Each iteration gives the next `len(batches)` micro-batches."""

    def __init__(self, batches: TrainingBatches) -> None:
        self.batches = batches
        self.first = 0  # the micro-batch with which the current epoch began
        self._next_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls it, so that a resumed run goes on with its own epoch's shuffle."""
        self._next_epoch = epoch

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[np.ndarray]:
        self.first = self._next_epoch * len(self)
        self._next_epoch += 1
        for micro_batch in range(self.first, self.first + len(self)):
            yield self.batches.indices(micro_batch, self.batches.rank)


def evenly_spaced(examples: int, limit: int) -> np.ndarray:
    """Return the indices of at most `limit` examples, spread evenly over all of them."""
    count = min(examples, limit)
    return np.arange(count) * examples // count


def scoring_batches(
    examples: int, batch_size: int, limit: int | None = None, rank: int = 0, ranks: int = 1
) -> list[np.ndarray]:
    """Batch every example, or `limit` evenly spaced ones, each on exactly one rank. All ranks get as many batches."""
    count = min(examples, limit or examples)
    if count < ranks:
        raise UserError(f"{count} examples are too few to score on {ranks} devices. Use fewer devices or more data.")
    rounds = min(math.ceil(count / (batch_size * ranks)), count // ranks)
    return np.array_split(evenly_spaced(examples, count), rounds * ranks)[rank::ranks]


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
    """Batches of examples of similar length. Each pass sorts a shuffle by length, cuts it, and shuffles the steps.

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
