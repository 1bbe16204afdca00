"""The examples of a language model, and how well a network predicts them.

`Examples` cuts a token file into spans and serves them as batches, and `Masked` hides some of their tokens. The
functions below them give each target's loss, and `Scorer` turns those into the scores that a run reports.

Shapes: B batch, T time, N a batch's real tokens, S those with a target, D width, V vocabulary.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lmtrain.text.config import MaskedConfig, RecursiveConfig, TextConfig
from lmtrain.text.corpus.prepare import Mode
from lmtrain.text.corpus.token_files import TokenFile
from lmtrain.text.networks.transformer import Hidden, TextNetwork, real_part
from lmtrain.text.tokenizer import TextTokenizer

UNSCORED = -100  # a target that stays outside the loss
SCORING_MASK_RATIO = 0.15
SCORING_TOKENS = 2048  # in a batch, whose logits must fit in memory with any vocabulary
_LOGITS_AT_ONCE = 2**23
_GOLDEN_RATIO = 0.6180339887  # Its multiples keep each pass's cuts far from all the earlier ones.
_LARGEST_EXPONENT = 80  # float32 ends at e^88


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
    shifting: bool = False  # whether the file is a ring, which each pass cuts in other places

    @classmethod
    def of(cls, tokens: TokenFile, mode: Mode, context: int, training: bool = False) -> Self:
        """Cut a file into spans. For scoring, each token is in exactly one, so a long document takes several."""
        if mode == "packed":
            starts = np.arange(0, len(tokens), context)
            if training:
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
        period = len(self.tokens) + 1  # counting the end token before the first document
        if self.shifting:
            starts = starts + (passes * _GOLDEN_RATIO % 1 * lengths).astype(np.int64)
            period -= 1  # In a ring, that token is also the one that ends the last document.
        steps = np.arange(lengths.max() + 1)
        places = (starts[:, None] + steps) % period
        tokens = self.tokens[places]
        real_BT = steps[:-1] < lengths[:, None]
        scored_BT = real_BT & self.tokens.is_scored(places[:, 1:])
        inputs_BT = np.where(real_BT, tokens[:, :-1], self.tokens.end)
        targets_BT = np.where(scored_BT, tokens[:, 1:], UNSCORED)
        return Batch(torch.from_numpy(inputs_BT), torch.from_numpy(lengths), torch.from_numpy(targets_BT))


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
        file = self.examples.tokens
        hidden = torch.zeros_like(text, dtype=torch.bool)
        for row, index in enumerate(indices):
            places = np.flatnonzero(~np.isin(text[row], (file.end, UNSCORED)))
            count = max(1, round(self.ratio * len(places)))
            hidden[row, np.random.default_rng([self.seed, index]).permutation(places)[:count]] = True
        mask_token = file.vocab_size
        tokens = text.masked_fill(text == UNSCORED, file.end).masked_fill(hidden, mask_token)
        return Batch(tokens, lengths, text.masked_fill(~hidden, UNSCORED))


def on_device(batch: Batch, device: torch.device) -> Batch:
    return Batch(*(part.to(device) for part in batch))


def scoring_batch_size(context: int) -> int:
    return max(1, SCORING_TOKENS // context)


def scored_states(network: TextNetwork, batch: Batch) -> tuple[Tensor, Tensor, Hidden]:
    """Return the states and targets of the scored tokens, and all that the network gave."""
    hidden = network.hidden(batch.tokens, batch.lengths)
    targets_N = real_part(batch.targets, batch.lengths)
    scored_S = (targets_N != UNSCORED).nonzero()[:, 0]
    return hidden.states_ND.index_select(0, scored_S), targets_N[scored_S], hidden


def _logits_in_parts(network: TextNetwork, states_SD: Tensor, targets_S: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the logits with their targets, a few at a time if the vocabulary is large."""
    size = max(1, _LOGITS_AT_ONCE // network.vocab_size)
    return zip(map(network.logits, states_SD.split(size)), targets_S.split(size), strict=True)


def token_losses(network: TextNetwork, states_SD: Tensor, targets_S: Tensor) -> Tensor:
    parts = _logits_in_parts(network, states_SD, targets_S)
    return torch.cat([F.cross_entropy(logits, targets, reduction="none") for logits, targets in parts])


class _Span(NamedTuple):
    """As much of a row as fits the context."""

    row: int
    tokens: Tensor
    targets: Tensor


@torch.inference_mode()
def losses_by_row(
    network: TextNetwork, rows: list[tuple[np.ndarray, np.ndarray]], context: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's summed loss and its number of targets. A row is its tokens and whether each is scored."""
    spans = []
    for row, (tokens, is_scored) in enumerate(rows):
        inputs = torch.from_numpy(tokens[:-1])
        targets = torch.from_numpy(np.where(is_scored, tokens, UNSCORED)[1:])
        for start in range(0, len(inputs), context):
            spans.append(_Span(row, inputs[start : start + context], targets[start : start + context]))
    spans.sort(key=lambda span: len(span.tokens))  # so that a batch has little padding

    nats = np.zeros(len(rows))
    counts = np.zeros(len(rows), int)
    while spans:
        size = scoring_batch_size(len(spans[-1].tokens))
        longest = spans[-size:]
        del spans[-size:]
        batch = Batch(
            pad_sequence([span.tokens for span in longest], batch_first=True),
            torch.tensor([len(span.tokens) for span in longest]),
            pad_sequence([span.targets for span in longest], batch_first=True, padding_value=UNSCORED),
        )
        states_SD, targets_S, _ = scored_states(network, on_device(batch, network.device))
        nats_S = token_losses(network, states_SD, targets_S)
        row_S = np.repeat([span.row for span in longest], (batch.targets != UNSCORED).sum(1).tolist())
        np.add.at(nats, row_S, nats_S.cpu().numpy())
        np.add.at(counts, row_S, 1)
    return nats, counts


class Scorer(nn.Module):
    """Scores a language model beside a unigram model.

    Each batch gives sums over its tokens, and the scores follow from their totals. So every token weighs alike,
    however the text is divided among batches and devices.
    """

    unigram_V: Tensor  # the baseline's loss for each token
    bytes_V: Tensor

    def __init__(self, config: TextConfig, tokenizer: TextTokenizer, token_counts: list[int]) -> None:
        super().__init__()
        self.masked = isinstance(config, MaskedConfig)
        self.recursions = config.recursions if isinstance(config, RecursiveConfig) else 0
        smoothed = torch.tensor(token_counts) + 1
        self.register_buffer("unigram_V", -(smoothed / smoothed.sum()).log(), persistent=False)
        self.register_buffer("bytes_V", torch.from_numpy(tokenizer.byte_counts()), persistent=False)

    def zeros(self) -> dict[str, Tensor]:
        """Return the totals of no text. `nats` and `hits` hold the network's, and then the baseline's."""
        device = self.unigram_V.device
        return {
            "nats": torch.zeros(2, device=device),
            "hits": torch.zeros(2, dtype=torch.long, device=device),
            "tokens": torch.zeros((), dtype=torch.long, device=device),
            "bytes": torch.zeros((), dtype=torch.long, device=device),
            "depth_counts": torch.zeros(self.recursions + 1, dtype=torch.long, device=device),
        }

    def add(self, totals: Mapping[str, Any], network: TextNetwork, batch: Batch) -> None:
        """Add a batch's sums to the totals, in place."""
        states_SD, targets_S, hidden = scored_states(network, batch)
        nats_S = token_losses(network, states_SD, targets_S)
        totals["nats"].add_(torch.stack([nats_S.sum(), self.unigram_V[targets_S].sum()]))
        totals["tokens"].add_(len(targets_S))
        totals["bytes"].add_(self.bytes_V[targets_S].sum())
        if self.masked:
            best_S = torch.cat([logits.argmax(-1) for logits, _ in _logits_in_parts(network, states_SD, targets_S)])
            commonest = self.unigram_V.argmin()
            totals["hits"].add_(torch.stack([best_S == targets_S, commonest == targets_S]).sum(1))
        if hidden.depth_N is not None:
            totals["depth_counts"].add_(hidden.depth_N.bincount(minlength=self.recursions + 1))

    def scores(self, totals: Mapping[str, Any]) -> dict[str, Tensor]:
        loss, baseline_loss = totals["nats"] / totals["tokens"]
        if self.masked:
            accuracy, baseline = totals["hits"] / totals["tokens"]
            return {"loss": loss, "accuracy": accuracy, "baseline_loss": baseline_loss, "baseline_accuracy": baseline}
        bits, baseline_bits = totals["nats"] / totals["bytes"] / math.log(2)
        scores = {"loss": loss, "perplexity": loss.clamp(max=_LARGEST_EXPONENT).exp(), "bits_per_byte": bits}
        if self.recursions:
            depths = range(1, self.recursions + 1)
            shares = {depth: totals["depth_counts"][depth] / totals["tokens"] for depth in depths}
            scores["mean_depth"] = torch.stack([depth * share for depth, share in shares.items()]).sum()
            scores |= {f"share_at_depth_{depth}": share for depth, share in shares.items()}
        return scores | {"baseline_loss": baseline_loss, "baseline_bits_per_byte": baseline_bits}
