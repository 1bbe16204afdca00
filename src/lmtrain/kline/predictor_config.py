"""The predictor's sizes. Its vocabularies are its tokenizer's."""

from dataclasses import dataclass
from typing import Any, Literal

from lmtrain.core.settings import Count, ShareBelowOne, check_heads
from lmtrain.errors import UserError
from lmtrain.kline.tokenizer_config import KronosConfig

FINE_HEADS = 4  # in Kronos, whatever the blocks have


@dataclass(frozen=True)
class PredictorConfig(KronosConfig):
    """The default sizes are those of the published Kronos-small."""

    kind = "kline_predictor"

    width: Count = 512
    heads: Count = 8
    ff_width: Count | None = None  # None: twice the width
    layers: Count = 8
    learn_calendar: bool = True  # or keep its tables as they are

    dropout: ShareBelowOne = 0.0
    attention_dropout: ShareBelowOne | None = None  # None: as `dropout`
    ff_dropout: ShareBelowOne | None = None  # None: as `dropout`
    token_dropout: ShareBelowOne = 0.0
    # A lookback's scaling gives away where its later candles lie, so learning to predict those teaches a false pull
    # towards the mean. Upstream learns from the whole window.
    learn_from: Literal["horizon", "window"] = "horizon"
    init: Literal["random", "informed"] = "random"  # informed: coarse tokens of like candles start with like rows

    def __post_init__(self) -> None:
        check_heads(self.width, self.heads)
        if self.width % (2 * FINE_HEADS):
            raise UserError(
                f"model.width={self.width} does not split into the {FINE_HEADS} heads of an even size that predict "
                f"the fine token. Use a multiple of {2 * FINE_HEADS}."
            )

    @property
    def sizes(self) -> dict[str, Any]:
        """The settings that a set of weights belongs to. The others only shape training."""
        return {
            "width": self.width,
            "heads": self.heads,
            "ff_width": self.ff_width or 2 * self.width,
            "layers": self.layers,
            "learn_calendar": self.learn_calendar,
        }
