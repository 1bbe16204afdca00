"""How well a tokenizer rebuilds windows, and how much of its codebooks it uses."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from lmtrain.kline.tokenizer import KlineTokenizer
from lmtrain.kline.tokenizer_config import TokenizerConfig

_ERRORS = ("mse", "mae", "coarse_mse", "coarse_mae", "baseline_mse")


class TokenizerScores(Metric):
    """Errors are in scaled units: 1 is the variance of a window's lookback."""

    full_state_update = False
    error_sums: Tensor
    coarse_counts: Tensor
    fine_counts: Tensor

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.add_state("error_sums", torch.zeros(len(_ERRORS)), "sum")
        self.add_state("coarse_counts", torch.zeros(2**config.s1_bits, dtype=torch.long), "sum")
        self.add_state("fine_counts", torch.zeros(2**config.s2_bits, dtype=torch.long), "sum")

    def update(self, network: KlineTokenizer, x_BTC: Tensor) -> None:
        coarse_BTC, full_BTC, z_BTL = network(x_BTC)
        full, coarse, baseline = full_BTC - x_BTC, coarse_BTC - x_BTC, F.pad(x_BTC, (0, 0, 1, -1)) - x_BTC
        errors = torch.stack([full.square(), full.abs(), coarse.square(), coarse.abs(), baseline.square()])
        self.error_sums += errors.mean(-1).sum((1, 2))
        for counts, tokens in zip((self.coarse_counts, self.fine_counts), network.tokens(z_BTL), strict=True):
            counts += tokens.flatten().bincount(minlength=len(counts))

    def compute(self) -> dict[str, Tensor]:
        candles = self.coarse_counts.sum()
        scores = dict(zip(_ERRORS, self.error_sums / candles, strict=True))
        for name, counts in (("coarse", self.coarse_counts), ("fine", self.fine_counts)):
            scores[f"{name}_use"] = (counts > 0).float().mean()
            scores[f"{name}_perplexity"] = torch.special.entr(counts / candles).sum().exp()
            scores[f"{name}_counts"] = counts
        return scores
