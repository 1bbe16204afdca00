"""The tokenizer's sizes and loss weights."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from lmtrain.core.settings import Count, ModelConfig, Natural, NonNegative, ShareBelowOne, check_heads

Bits = Annotated[Count, Field(le=20)]
FIRST_BIT_CHANNEL = 8  # a network with a fitted quantiser needs so many channels, and one more for each bit


class KronosConfig(ModelConfig):
    """What the configs of both Kronos networks share."""

    @property
    def dropouts(self) -> dict[str, Any]:
        """The arguments of each `Block`. A dropout that is None follows `dropout`."""
        settings = vars(self)
        dropouts = {"residual_dropout": settings["dropout"]}
        for name in ("attention_dropout", "ff_dropout"):
            dropouts[name] = settings["dropout"] if settings[name] is None else settings[name]
        return dropouts


@dataclass(frozen=True)
class TokenizerConfig(KronosConfig):
    """The defaults are those of the published Kronos tokenizers. Layer counts are true counts."""

    kind = "kline_tokenizer"

    width: Count = 256
    heads: Count = 4
    ff_width: Count | None = None  # None: twice the width
    layers: Natural = 3
    decoder_layers: Natural | None = None  # None: as many as `layers`
    s1_bits: Bits = 10
    s2_bits: Bits = 10

    dropout: ShareBelowOne = 0.0
    attention_dropout: ShareBelowOne | None = None  # None: as `dropout`
    ff_dropout: ShareBelowOne | None = None  # None: as `dropout`
    beta: NonNegative = 0.05  # weighs the commitment
    zeta: NonNegative = 0.05  # weighs both entropies
    gamma0: NonNegative = 1.0  # weighs each position's entropy, which is to fall
    gamma: NonNegative = 1.1  # weighs the batch's entropy, which is to rise
    group_size: Count = 4  # affects no output; kept for upstream's files

    # Aids to training that upstream lacks. They leave what a trained network computes unchanged; 0 turns each off.
    sharpness: NonNegative = 0.0  # of the quantiser's gradient
    decorrelation: NonNegative = 0.0  # weighs the correlation between bits
    evenness: NonNegative = 0.0  # weighs the uneven use of coarse codes

    # `learnt`: by the gradient, as upstream's are. `fitted`: from a quantiser of the training candles. `kept`: those of
    # `init_from`. The last two train the decoder alone, on its error, so the weights and aids above do nothing.
    codes: Literal["learnt", "fitted", "kept"] = "learnt"

    def __post_init__(self) -> None:
        check_heads(self.width, self.heads)

    @property
    def can_hold_quantiser(self) -> bool:
        has_channels = self.width >= FIRST_BIT_CHANNEL + self.bits and self.width >= 8 * self.heads
        return has_channels and self.layers >= 1 and self.sizes["decoder_layers"] >= 2 and self.sizes["ff_width"] >= 8

    @property
    def bits(self) -> int:
        return self.s1_bits + self.s2_bits

    @property
    def sizes(self) -> dict[str, int]:
        """The settings that a set of weights belongs to. The others only shape training."""
        return {
            "width": self.width,
            "heads": self.heads,
            "ff_width": self.ff_width or 2 * self.width,
            "layers": self.layers,
            "decoder_layers": self.layers if self.decoder_layers is None else self.decoder_layers,
            "s1_bits": self.s1_bits,
            "s2_bits": self.s2_bits,
        }
