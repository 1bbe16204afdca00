"""How well a tokenizer rebuilds windows and uses its codebooks, and how well a predictor finds the next tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from lmtrain.kline.predictor import KlinePredictor
from lmtrain.kline.tokenizer import KlineTokenizer
from lmtrain.kline.tokenizer_config import TokenizerConfig

_ERRORS = ("mse", "mae", "coarse_mse", "coarse_mae", "baseline_mse")
_LOSSES = ("loss", "coarse_loss", "fine_loss")


class TokenizerScores(Metric):
    """Errors are in scaled units: 1 is the variance of a window's lookback."""

    full_state_update = False
    error_sums: Tensor
    coarse_counts: Tensor
    fine_counts: Tensor

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.add_state("error_sums", torch.zeros(len(_ERRORS)), "sum")
        _add_counts(self, config.s1_bits, config.s2_bits)

    def update(self, network: KlineTokenizer, x_BTC: Tensor) -> None:
        coarse_BTC, full_BTC, z_BTL = network(x_BTC)
        full, coarse, baseline = full_BTC - x_BTC, coarse_BTC - x_BTC, F.pad(x_BTC, (0, 0, 1, -1)) - x_BTC
        errors = torch.stack([full.square(), full.abs(), coarse.square(), coarse.abs(), baseline.square()])
        self.error_sums += errors.mean(-1).sum((1, 2))
        _count(self, *network.tokens(z_BTL))

    def compute(self) -> dict[str, Tensor]:
        candles = self.coarse_counts.sum()
        scores = dict(zip(_ERRORS, self.error_sums / candles, strict=True))
        for name, counts in (("coarse", self.coarse_counts), ("fine", self.fine_counts)):
            scores[f"{name}_use"] = (counts > 0).float().mean()
            scores[f"{name}_perplexity"] = _entropy(counts).exp()
            scores[f"{name}_counts"] = counts
        return scores


class PredictorScores(Metric):
    """In nats a token, over the candles after the lookback: those that a forecast has to find."""

    full_state_update = False
    loss_sums: Tensor
    coarse_counts: Tensor
    fine_counts: Tensor

    def __init__(self, bits: tuple[int, int]) -> None:
        super().__init__()
        self.add_state("loss_sums", torch.zeros(len(_LOSSES)), "sum")
        _add_counts(self, *bits)

    def update(self, network: KlinePredictor, tokens_BT7: Tensor, last: int) -> None:
        losses, targets_N2 = network.losses(tokens_BT7, last), tokens_BT7[:, -last:, :2].flatten(0, 1)
        self.loss_sums += torch.stack([losses[name] for name in _LOSSES]) * len(targets_N2)
        _count(self, *targets_N2.T)

    def compute(self) -> dict[str, Tensor]:
        scores = dict(zip(_LOSSES, self.loss_sums / self.coarse_counts.sum(), strict=True))
        return scores | {"baseline_loss": (_entropy(self.coarse_counts) + _entropy(self.fine_counts)) / 2}


def _add_counts(metric: Metric, s1_bits: int, s2_bits: int) -> None:
    metric.add_state("coarse_counts", torch.zeros(2**s1_bits, dtype=torch.long), "sum")
    metric.add_state("fine_counts", torch.zeros(2**s2_bits, dtype=torch.long), "sum")


def _count(metric: TokenizerScores | PredictorScores, s1: Tensor, s2: Tensor) -> None:
    for counts, tokens in ((metric.coarse_counts, s1), (metric.fine_counts, s2)):
        counts += tokens.flatten().bincount(minlength=len(counts))


def _entropy(counts: Tensor) -> Tensor:
    return torch.special.entr(counts / counts.sum()).sum()
