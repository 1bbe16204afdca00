"""How well a predictor finds the next tokens."""

import torch
from torch import Tensor

from lmtrain.kline.predictor_network import KlinePredictor
from lmtrain.kline.tokenizer_scoring import TokenCounts, entropy

_LOSSES = ("loss", "coarse_loss", "fine_loss")


class PredictorScores(TokenCounts):
    """The loss in nats a token, over the candles after the lookback, which a forecast has to predict."""

    loss_sums: Tensor

    def __init__(self, bits: tuple[int, int]) -> None:
        super().__init__(*bits)
        self.add_state("loss_sums", torch.zeros(len(_LOSSES)), "sum")

    def update(self, network: KlinePredictor, tokens_BT7: Tensor, last: int) -> None:
        losses, targets_N2 = network.losses(tokens_BT7, last), tokens_BT7[:, -last:, :2].flatten(0, 1)
        self.loss_sums += torch.stack([losses[name] for name in _LOSSES]) * len(targets_N2)
        self.count(*targets_N2.T)

    def compute(self) -> dict[str, Tensor]:
        scores = dict(zip(_LOSSES, self.loss_sums / self.coarse_counts.sum(), strict=True))
        return scores | {"baseline_loss": (entropy(self.coarse_counts) + entropy(self.fine_counts)) / 2}
