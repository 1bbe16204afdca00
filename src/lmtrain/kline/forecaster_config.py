"""The forecaster's sizes."""

from dataclasses import dataclass

from lmtrain.core.settings import Count, ModelConfig, ShareBelowOne, check_heads


@dataclass(frozen=True)
class ForecasterConfig(ModelConfig):
    """The network is small because a market gives little to learn, and a larger one only overfits sooner."""

    kind = "kline_forecaster"
    training_only = ("dropout",)

    width: Count = 32
    heads: Count = 2
    layers: Count = 1
    dropout: ShareBelowOne = 0.0

    def __post_init__(self) -> None:
        check_heads(self.width, self.heads)
