"""The translator's settings. The vocabularies' sizes are not among them: the data decides those."""

from dataclasses import dataclass
from typing import Any

from lmtrain.core.settings import Count, ModelConfig, Share, ShareBelowOne
from lmtrain.errors import UserError


@dataclass(frozen=True)
class TranslatorConfig(ModelConfig):
    """The settings of the GRU translator."""

    kind = "seq2seq"
    training_only = ("dropout", "label_smoothing", "teacher_forcing")

    width: Count = 256  # of the decoder's state, and of the encoder's two directions together
    embedding: Count | None = None  # None: the width
    layers: Count = 1  # on each side
    heads: Count = 4
    bidirectional: bool = True
    attention: bool = True  # without it the network is the plain one, in which the last state alone is passed on
    tie_embeddings: bool = True

    dropout: ShareBelowOne = 0.1
    label_smoothing: ShareBelowOne = 0.1
    teacher_forcing: Share = 1.0  # how often the decoder reads the true token in training, and not its own guess

    def __post_init__(self) -> None:
        if self.attention and self.width % self.heads:
            raise UserError(f"model.width={self.width} does not split into model.heads={self.heads}. Use a multiple.")
        if self.bidirectional and self.width % 2:
            raise UserError(f"model.width={self.width} does not split into two directions. Use an even number.")

    @property
    def sizes(self) -> dict[str, Any]:
        return super().sizes | {"embedding": self.embedding or self.width}
