"""Starting a classifier's last layer as a logistic regression on its frozen encoder.

A random layer would spend the first passes pulling the encoder apart (Kumar et al., arXiv 2202.10054).

Shapes: N texts, W windows, T time, D what the last layer reads, E a sentence vector, C classes.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from lmtrain.text.classifier.blend import label_loss
from lmtrain.text.classifier.networks import Classifier, TransformersClassifier
from lmtrain.text.classifier.windows import Windows, mean_over_windows, prompt_length
from lmtrain.text.formats.sentence_modules import SentenceModules
from lmtrain.text.networks.transformer import is_real
from lmtrain.text.tokenizer import TextTokenizer

_DECAY = 1.0  # as much as one text weighs
_RIDGE = 0.01  # of the features' mean variance


def start_last_layer(
    network: Classifier, tokenizer: TextTokenizer, texts: Sequence[Windows], truth_NC: Tensor, multi_label: bool
) -> None:
    """Set the network's last layer.

    Transformers' heads read the first token, and an export has to be one of those. An encoder for sentence-transformers
    has a vector of its own, with its pooling and its Dense layers. So the features are first mapped onto that vector.
    """
    layer = network.last_layer
    modules = SentenceModules(tokenizer)
    has_vectors = isinstance(network, TransformersClassifier) and modules.longest is not None
    prompt = prompt_length(tokenizer)

    def features_and_vectors(tokens_WT: Tensor, lengths_W: Tensor) -> Tensor:
        found: list[Tensor] = []

        def keep_vectors(_: object, inputs: object, output: Sequence[Tensor]) -> None:
            opening = len(tokenizer.start) + prompt if prompt else 0
            found.append(modules.vectors(output[0], is_real(tokens_WT, lengths_W), opening))

        with ExitStack() as hooks:  # each head computes the last layer's input in its own way
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: found.insert(0, inputs[0])))
            if has_vectors:
                assert isinstance(network, TransformersClassifier)
                hooks.enter_context(network.model.base_model.register_forward_hook(keep_vectors))
            network(tokens_WT, lengths_W)
        return torch.cat(found, 1)

    both = mean_over_windows(features_and_vectors, texts, network.device)
    mean_D = both.mean(0)[: layer.in_features]
    features_ND, vectors_NE = (both - both.mean(0)).tensor_split([layer.in_features], 1)
    onto_DE = _regression(features_ND, vectors_NE) if has_vectors else torch.eye(layer.in_features)
    weight_CE, bias_C = _logistic(features_ND @ onto_DE, truth_NC, multi_label, network.config.label_smoothing)
    weight_CD = weight_CE @ onto_DE.T
    layer.load_state_dict({"weight": weight_CD, "bias": bias_C - weight_CD @ mean_D})


def _regression(features_ND: Tensor, vectors_NE: Tensor) -> Tensor:
    gram_DD = features_ND.T @ features_ND
    gram_DD.diagonal().add_(_RIDGE * gram_DD.diagonal().mean().clamp(min=1e-6))
    return torch.linalg.solve(gram_DD, features_ND.T @ vectors_NE)


def _logistic(centred_NE: Tensor, truth_NC: Tensor, multi_label: bool, smoothing: float) -> tuple[Tensor, Tensor]:
    """Return the weights (C, E) and the biases."""
    scale = centred_NE.std().clamp(min=1e-6) * centred_NE.size(1) ** 0.5 / 5
    scaled_NE = centred_NE / scale
    weight_CE = torch.zeros(truth_NC.size(1), centred_NE.size(1), requires_grad=True)
    bias_C = ((truth_NC.sum(0) + 1) / (len(truth_NC) + 2)).logit() if multi_label else torch.zeros(len(weight_CE))
    optimizer = torch.optim.LBFGS([weight_CE], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        mean = label_loss(scaled_NE @ weight_CE.T + bias_C, truth_NC, multi_label, smoothing)
        mean = mean + _DECAY * weight_CE.square().sum() / 2 / len(truth_NC)
        mean.backward()
        return mean

    optimizer.step(loss)
    return weight_CE.detach() / scale, bias_C
