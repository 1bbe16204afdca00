"""How well a network predicts text. Shapes: S the tokens with a target, D width, V vocabulary."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric

from lmtrain.text.config import MaskedConfig, RecursiveConfig, TextConfig
from lmtrain.text.examples import Batch
from lmtrain.text.losses import scored_states, token_losses
from lmtrain.text.networks.transformer import TextNetwork
from lmtrain.text.tokenizer import TextTokenizer


class TextScores(Metric):
    """The scores of a language model, summed over tokens so that each weighs alike, beside a unigram model's."""

    full_state_update = False
    nats: Tensor  # the network's and the baseline's
    hits: Tensor  # likewise
    tokens: Tensor
    bytes: Tensor
    depth_counts: Tensor
    unigram_V: Tensor
    bytes_V: Tensor

    def __init__(self, config: TextConfig, tokenizer: TextTokenizer, token_counts: list[int]) -> None:
        super().__init__()
        self.masked = isinstance(config, MaskedConfig)
        self.recursions = config.recursions if isinstance(config, RecursiveConfig) else 0
        smoothed = torch.tensor(token_counts) + 1
        self.register_buffer("unigram_V", -(smoothed / smoothed.sum()).log(), persistent=False)
        self.register_buffer("bytes_V", torch.from_numpy(tokenizer.byte_counts()), persistent=False)
        self.add_state("nats", torch.zeros(2), "sum")
        for name, shape in (("hits", (2,)), ("tokens", ()), ("bytes", ()), ("depth_counts", (self.recursions + 1,))):
            self.add_state(name, torch.zeros(shape, dtype=torch.long), "sum")

    def update(self, network: TextNetwork, batch: Batch) -> None:
        states_SD, targets_S, hidden = scored_states(network, batch)
        nats_S, best_S = token_losses(network, states_SD, targets_S)
        self.nats += torch.stack([nats_S.sum(), self.unigram_V[targets_S].sum()])
        self.tokens += len(targets_S)
        self.bytes += self.bytes_V[targets_S].sum()
        if self.masked:
            self.hits += torch.stack([best_S == targets_S, self.unigram_V.argmin() == targets_S]).sum(1)
        if hidden.depth_N is not None:
            self.depth_counts += hidden.depth_N.bincount(minlength=self.recursions + 1)

    def compute(self) -> dict[str, Tensor]:
        loss, baseline_loss = self.nats / self.tokens
        if self.masked:
            accuracy, baseline = self.hits / self.tokens
            return {"loss": loss, "accuracy": accuracy, "baseline_loss": baseline_loss, "baseline_accuracy": baseline}
        bits, baseline_bits = self.nats / self.bytes / math.log(2)
        scores = {"loss": loss, "perplexity": loss.clamp(max=80).exp(), "bits_per_byte": bits}  # float32 ends at e^88
        if self.recursions:
            shares = {depth: self.depth_counts[depth] / self.tokens for depth in range(1, self.recursions + 1)}
            scores["mean_depth"] = torch.stack([depth * share for depth, share in shares.items()]).sum()
            scores |= {f"share_at_depth_{depth}": share for depth, share in shares.items()}
        return scores | {"baseline_loss": baseline_loss, "baseline_bits_per_byte": baseline_bits}
