"""A training loss that takes logits for only part of the vocabulary.

In a narrow network the output layer is most of a step's work, which would force a small vocabulary on it. Scores always
come from the whole softmax.

Shapes: S targets, D width, V vocabulary, K the tokens that get logits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.text.networks.transformer import Transformer

_FLATTENING = 0.75  # the power of its count by which a token is drawn, as in word2vec


class SampledSoftmax(nn.Module):
    """Cross-entropy over `size` tokens: all of the batch's targets, and others that are drawn to stand for the rest."""

    weight_V: Tensor

    def __init__(self, token_counts: list[int], size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("weight_V", (torch.tensor(token_counts) + 1.0) ** _FLATTENING, persistent=False)

    def forward(self, network: Transformer, states_SD: Tensor, targets_S: Tensor) -> Tensor:
        size = max(self.size, len(targets_S.unique()) + self.size // 4)
        if size >= len(self.weight_V):
            return F.cross_entropy(network.logits(states_SD), targets_S)
        tokens_K, log_stands_for_K = self.draw(targets_S, size)
        logits_SK = F.linear(network.norm(states_SD), network.output_weight.index_select(0, tokens_K), log_stands_for_K)
        return F.cross_entropy(logits_SK.float(), torch.searchsorted(tokens_K, targets_S))

    def draw(self, targets_S: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the tokens in rising order, and the log of how many each stands for.

        This is priority sampling (Duffield, Lund and Thorup, 2007), so the softmax's denominator has no bias.
        """
        priority_V = self.weight_V / (1 - torch.rand_like(self.weight_V))
        priorities, tokens = priority_V.index_fill(0, targets_S, torch.inf).topk(size + 1)
        threshold, tokens_K = priorities[-1], tokens[:-1].sort().values
        stands_for_V = (threshold / self.weight_V).clamp(min=1).index_fill(0, targets_S, 1)
        return tokens_K, stands_for_V[tokens_K].log()
