"""How well a tokenizer rebuilds windows and uses its codebooks.

It stands apart from the trained model, which imports it late, because torchmetrics is slow to import.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.tokenizer_network import KlineTokenizer

_ERRORS = ("mse", "mae", "coarse_mse", "coarse_mae", "baseline_mse")


class TokenCounts(Metric):
    """The base of the metrics that count how often each coarse and fine token occurs."""

    full_state_update = False
    coarse_counts: Tensor
    fine_counts: Tensor

    def __init__(self, s1_bits: int, s2_bits: int) -> None:
        super().__init__()
        self.add_state("coarse_counts", torch.zeros(2**s1_bits, dtype=torch.long), "sum")
        self.add_state("fine_counts", torch.zeros(2**s2_bits, dtype=torch.long), "sum")

    def count(self, s1: Tensor, s2: Tensor) -> None:
        for counts, tokens in ((self.coarse_counts, s1), (self.fine_counts, s2)):
            counts += tokens.flatten().bincount(minlength=len(counts))


def entropy(counts: Tensor) -> Tensor:
    return torch.special.entr(counts / counts.sum()).sum()


class TokenizerScores(TokenCounts):
    """The errors in scaled units, where 1 is the variance of a window's lookback, and the use of the codes."""

    error_sums: Tensor

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config.s1_bits, config.s2_bits)
        self.add_state("error_sums", torch.zeros(len(_ERRORS)), "sum")

    def update(self, network: KlineTokenizer, x_BTC: Tensor) -> None:
        coarse_BTC, full_BTC, z_BTL = network(x_BTC)
        previous_BTC = F.pad(x_BTC, (0, 0, 1, -1))  # each candle moved one step later
        full = full_BTC - x_BTC
        coarse = coarse_BTC - x_BTC
        baseline = previous_BTC - x_BTC
        errors = torch.stack([full.square(), full.abs(), coarse.square(), coarse.abs(), baseline.square()])
        self.error_sums += errors.mean(-1).sum((1, 2))
        self.count(*network.tokens(z_BTL))

    def compute(self) -> dict[str, Tensor]:
        candles = self.coarse_counts.sum()
        scores = dict(zip(_ERRORS, self.error_sums / candles, strict=True))
        for name, counts in (("coarse", self.coarse_counts), ("fine", self.fine_counts)):
            scores[f"{name}_use"] = (counts > 0).float().mean()
            scores[f"{name}_perplexity"] = entropy(counts).exp()
            scores[f"{name}_counts"] = counts
        return scores
