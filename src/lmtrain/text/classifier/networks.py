"""An encoder with a head of labels. Shapes: B batch, T time, D width, C classes."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.text.classifier.config import ClassifierConfig
from lmtrain.text.embedding import mean_states
from lmtrain.text.model_tokenizer import ModelTokenizer
from lmtrain.text.networks.transformer import MaskedTransformer
from lmtrain.text.networks.transformers_models import attention_mask, build_encoder, refuse_missing
from lmtrain.text.tokenizer import TextTokenizer

PROBLEM_TYPES = {False: "single_label_classification", True: "multi_label_classification"}  # transformers' names


class OwnClassifier(MaskedTransformer):
    """Our masked Transformer, whose weights keep their names, and a linear layer on the mean of its states."""

    config: ClassifierConfig

    def __init__(self, config: ClassifierConfig, vocab_size: int, classes: int) -> None:
        super().__init__(config, vocab_size)
        self.head = None
        self.mask_token = vocab_size
        self.last_layer = nn.Linear(config.width, classes)

    def forward(self, tokens_BT: Tensor, lengths_B: Tensor) -> Tensor:  # type: ignore[override]
        means_BD = F.dropout(mean_states(self, tokens_BT, lengths_B), self.config.dropout, self.training)
        return self.last_layer(means_BD).float()


class TransformersClassifier(nn.Module):
    """Transformers' own class for classifying, so that an export is one too."""

    def __init__(
        self,
        config: ClassifierConfig,
        mask_token: int,
        labels: list[str],
        multi_label: bool,
        folder: Path | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.mask_token = mask_token
        names = {"id2label": dict(enumerate(labels)), "label2id": {label: at for at, label in enumerate(labels)}}
        settings = names | {"num_labels": len(labels), "problem_type": PROBLEM_TYPES[multi_label]}
        self.model, missing = build_encoder("SequenceClassification", config, folder, **settings)
        refuse_missing(missing, folder)
        # The embeddings are half of a small model's weights, and a few thousand texts would move only their own words.
        self.model.get_input_embeddings().requires_grad_(False)
        pooler = getattr(self.model.base_model, "pooler", None)
        if pooler is not None and self.model.config.model_type != "bert":  # only BERT's head reads it
            pooler.requires_grad_(False)

    def forward(self, tokens_BT: Tensor, lengths_B: Tensor) -> Tensor:
        return self.model(tokens_BT, attention_mask=attention_mask(tokens_BT, lengths_B)).logits.float()

    @property
    def last_layer(self) -> nn.Linear:
        return [layer for layer in self.model.modules() if isinstance(layer, nn.Linear)][-1]

    @property
    def device(self) -> torch.device:
        return self.model.device


Classifier = OwnClassifier | TransformersClassifier


def new_classifier(
    config: ClassifierConfig, tokenizer: TextTokenizer, labels: list[str], multi_label: bool
) -> Classifier:
    if config.transformers:
        assert isinstance(tokenizer, ModelTokenizer)
        return TransformersClassifier(config, tokenizer.mask, labels, multi_label)
    return OwnClassifier(config, tokenizer.size, len(labels))


@torch.no_grad()
def take_encoder(network: Classifier, source: Any) -> None:
    """Copy the source's weights, except for the last layer. A layer that the source lacks starts as the identity."""
    weights = source.state_dict()
    last = network.last_layer
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear) and layer is not last and f"{name}.weight" not in weights:
            nn.init.eye_(layer.weight)
    for name, weight in network.named_parameters():
        if name in weights and weight is not last.weight and weight is not last.bias:
            weight.copy_(weights[name])
