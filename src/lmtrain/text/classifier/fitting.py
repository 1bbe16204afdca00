"""The two small fits around training: the last layer before it, and the probabilities' temperature after it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PROBE_DECAY = 1.0  # as much as one text weighs


def fit_last_layer(layer: nn.Linear, features_ND: Tensor, labels_N: Tensor, smoothing: float) -> None:
    """Set the layer to a logistic regression on frozen features.

    A random layer would spend the first passes pulling the encoder apart (Kumar et al., arXiv 2202.10054).
    """
    mean_D = features_ND.mean(0)
    scale = (features_ND - mean_D).std().clamp(min=1e-6) * features_ND.size(1) ** 0.5 / 5
    centred_ND = (features_ND - mean_D) / scale
    weight_CD = torch.zeros(layer.weight.shape, requires_grad=True)

    optimizer = torch.optim.LBFGS([weight_CD], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        summed = F.cross_entropy(centred_ND @ weight_CD.T, labels_N, reduction="sum", label_smoothing=smoothing)
        (mean := (summed + _PROBE_DECAY * weight_CD.square().sum() / 2) / len(labels_N)).backward()
        return mean

    optimizer.step(loss)
    with torch.no_grad():
        layer.weight.copy_(weight_CD / scale)
        layer.bias.copy_(-(weight_CD / scale) @ mean_D)


def fit_temperature(logits_NC: Tensor, labels_N: Tensor) -> float:
    """Return the divisor of the logits under which the held-out labels are likeliest (Guo et al., arXiv 1706.04599)."""
    from scipy.optimize import minimize_scalar  # slow to import

    smoothing = 1 / (len(labels_N) + 2)  # or a few texts that are all right would prove certainty

    def loss(log_temperature: float) -> float:
        return F.cross_entropy(logits_NC / math.exp(log_temperature), labels_N, label_smoothing=smoothing).item()

    return math.exp(minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 1e-3}).x)
