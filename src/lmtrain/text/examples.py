"""From a token file to batches. Shapes: B batch, T time."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lmtrain.text.corpus.prepare import Mode
from lmtrain.text.corpus.token_files import TokenFile

UNSCORED = -100  # a target that stays outside the loss
SCORING_MASK_RATIO = 0.15
SCORING_TOKENS = 2048  # in a batch, whose logits must fit in memory with any vocabulary


class Batch(NamedTuple):
    tokens: Tensor  # (B, T), padded on the right
    lengths: Tensor  # (B,)
    targets: Tensor  # (B, T)


@dataclass(frozen=True)
class Examples:
    """Spans of a token file. Each token's target is the next."""

    tokens: TokenFile
    starts: np.ndarray
    lengths: np.ndarray
    shifting: bool = False

    @classmethod
    def of(cls, tokens: TokenFile, mode: Mode, context: int, training: bool = False) -> Self:
        """Cut a file into spans. For scoring, each token is in exactly one, so a long document takes several."""
        if mode == "packed":
            starts = np.arange(0, len(tokens), context)
            if training:  # the file is a ring, which each pass cuts in other places
                return cls(tokens, starts, np.full_like(starts, context), shifting=True)
            return cls(tokens, starts, np.minimum(context, len(tokens) - starts))
        ends = tokens.ends()
        starts, lengths = ends[:-1], np.diff(ends)
        if mode == "chats":  # each fits the context, and no end token comes before it
            return cls(tokens, starts + 1, lengths - 1)
        if mode == "documents" and training:
            return cls(tokens, starts, np.minimum(context, lengths))
        further = [
            np.arange(ends[long] + context, ends[long + 1], context) for long in np.flatnonzero(lengths > context)
        ]
        starts = np.sort(np.concatenate([starts, *further]))
        return cls(tokens, starts, np.diff(starts, append=ends[-1]))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, indices: np.ndarray) -> Batch:
        """Return a batch. An index past the end is the same example in a later pass."""
        passes, indices = np.divmod(indices, len(self))
        starts, lengths = self.starts[indices], self.lengths[indices]
        if self.shifting:  # by the golden ratio, which keeps each pass's cuts far from all the earlier ones
            starts = starts + (passes * 0.6180339887 % 1 * lengths).astype(np.int64)
        steps = np.arange(lengths.max() + 1)
        # In a ring, the first and last are both the end token.
        places = (starts[:, None] + steps) % (len(self.tokens) + (not self.shifting))
        tokens, real = self.tokens[places], steps[:-1] < lengths[:, None]
        scored = real & self.tokens.is_scored(places[:, 1:])
        parts = np.where(real, tokens[:, :-1], self.tokens.end), lengths, np.where(scored, tokens[:, 1:], UNSCORED)
        return Batch(*map(torch.from_numpy, parts))


@dataclass(frozen=True)
class Masked:
    """The same spans with some tokens hidden, as targets. Which ones depends on the seed and the index alone."""

    examples: Examples
    ratio: float = SCORING_MASK_RATIO
    seed: int = 0

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, indices: np.ndarray) -> Batch:
        _, lengths, text = self.examples[indices]
        file, hidden = self.examples.tokens, torch.zeros_like(text, dtype=torch.bool)
        for row, index in enumerate(indices):
            places = np.flatnonzero(~np.isin(text[row], (file.end, UNSCORED)))
            count = max(1, round(self.ratio * len(places)))
            hidden[row, np.random.default_rng([self.seed, index]).permutation(places)[:count]] = True
        tokens = text.masked_fill(text == UNSCORED, file.end).masked_fill(hidden, file.vocab_size)
        return Batch(tokens, lengths, text.masked_fill(~hidden, UNSCORED))


def scoring_batch_size(context: int) -> int:
    return max(1, SCORING_TOKENS // context)
