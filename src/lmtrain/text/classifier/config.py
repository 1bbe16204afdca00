"""The classifier's settings. Its labels and its vocabulary are not among them: the data decides those."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from lmtrain.core.settings import ShareBelowOne
from lmtrain.text.config import MaskedConfig


@dataclass(frozen=True)
class ClassifierConfig(MaskedConfig):
    """The settings of the bidirectional Transformer, and of learning labels with it."""

    kind = "text_classifier"
    training_only: ClassVar[tuple[str, ...]] = (*MaskedConfig.training_only, "label_smoothing", "mask_ratio", "blend")

    _: KW_ONLY
    label_smoothing: ShareBelowOne = 0.1
    mask_ratio: ShareBelowOne = 0.15  # of the tokens in training, so that no label rests on one word
    blend: bool = False  # whether TF-IDF's scores join those of our own network, as far as validation prefers
