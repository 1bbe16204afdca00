"""From the scores of the network and of TF-IDF to calibrated probabilities and labels.

The logits are a weighted sum of the members' scores. The weights are those under which the validation labels are
likeliest, so they calibrate too. With the network alone, that is temperature scaling (Guo et al., arXiv 1706.04599).

Shapes: N texts, C classes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmtrain.text.classifier.tf_idf import NAIVE_BAYES, PLAIN

NETWORK = "network"
_IN_WORDS = {NETWORK: "the network", PLAIN: "TF-IDF", NAIVE_BAYES: "its naive Bayes form"}
_LARGEST_WEIGHT = math.exp(3)
_NATS_TO_JOIN = 2.0  # over all the validation texts. A member that knows nothing gains as much one time in forty.
_THRESHOLDS = [0.5, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1]  # of equals, the first is taken

Scores = Mapping[str, Tensor]  # by member, (N, C)


@dataclass(frozen=True)
class Blend:
    weights: dict[str, float] = field(default_factory=lambda: {NETWORK: 1.0})
    multi_label: bool = False  # The settings below serve only where a text may have several labels.
    bias: float = 0.0
    threshold: float = 0.5  # the probability from which a label is given
    at_least_one: bool = False  # whether a text gets its likeliest label in any case

    def logits(self, scores: Scores) -> Tensor:
        return torch.stack([weight * scores[name] for name, weight in self.weights.items()]).sum(0) + self.bias

    def probabilities(self, scores: Scores) -> Tensor:
        return self.logits(scores).sigmoid() if self.multi_label else self.logits(scores).softmax(1)

    def choose(self, probabilities_NC: Tensor) -> Tensor:
        """Return (N, C): whether each text gets each label."""
        is_likeliest_NC = torch.arange(probabilities_NC.size(1)) == probabilities_NC.argmax(1, keepdim=True)
        if not self.multi_label:
            return is_likeliest_NC
        return (probabilities_NC >= self.threshold) | (is_likeliest_NC & self.at_least_one)

    def loss(self, scores: Scores, truth_NC: Tensor) -> Tensor:
        return label_loss(self.logits(scores), truth_NC, self.multi_label)

    def micro_f1(self, scores: Scores, truth_NC: Tensor) -> float:
        """With one label to a text, this is the accuracy."""
        guess_NC = self.choose(self.probabilities(scores))
        return 2 * int((guess_NC & truth_NC).sum()) / max(1, int(guess_NC.sum() + truth_NC.sum()))

    def describe(self) -> str:
        names = [_IN_WORDS[name] for name in self.weights]
        if len(names) == 1:
            return f"Validation preferred {names[0]} alone, so that is the model."
        return f"Validation preferred a blend of {', '.join(names[:-1])} and {names[-1]}, so that is the model."

    @classmethod
    def fit(cls, scores: Scores, truth_NC: Tensor, multi_label: bool) -> Self:
        """Weigh all these members."""
        from scipy.optimize import minimize  # slow to import

        smoothing = 1 / (len(truth_NC) + 2)  # or a few texts that are all right would prove certainty

        @torch.inference_mode(False)
        @torch.enable_grad()
        def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights = torch.tensor(values, requires_grad=True)
            logits_NC = torch.stack([*scores.values(), torch.ones(truth_NC.shape)], 2).double() @ weights
            loss = label_loss(logits_NC, truth_NC, multi_label, smoothing)
            return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

        # The first member keeps some weight, so that even a useless one still ranks the labels.
        bounds = [(1 / _LARGEST_WEIGHT, _LARGEST_WEIGHT), *[(0, _LARGEST_WEIGHT)] * (len(scores) - 1)]
        bounds.append((-_LARGEST_WEIGHT, _LARGEST_WEIGHT) if multi_label else (0, 0))
        *weights, bias = minimize(loss_and_gradient, [1.0] * len(scores) + [0.0], jac=True, bounds=bounds).x.tolist()
        blend = cls({name: weight for name, weight in zip(scores, weights, strict=True) if weight}, multi_label, bias)
        if not multi_label:
            return blend
        always = bool(truth_NC.any(1).all())
        rules = [replace(blend, threshold=threshold, at_least_one=always) for threshold in _THRESHOLDS]
        return max(rules, key=lambda rule: rule.micro_f1(scores, truth_NC))

    @classmethod
    def preferred(cls, scores: Scores, truth_NC: Tensor, multi_label: bool) -> "Blend":
        """Start from plain TF-IDF, and take more members only if they are clearly likelier and no less often right."""

        def fitted(*names: str) -> Blend:
            return cls.fit({name: scores[name] for name in names}, truth_NC, multi_label)

        if PLAIN not in scores:
            return fitted(NETWORK)
        best = fitted(PLAIN)
        to_match = best.micro_f1(scores, truth_NC)
        for blend in (fitted(PLAIN, NAIVE_BAYES), fitted(PLAIN, NAIVE_BAYES, NETWORK)):
            gain = len(truth_NC) * (best.loss(scores, truth_NC) - blend.loss(scores, truth_NC))
            if gain >= _NATS_TO_JOIN and blend.micro_f1(scores, truth_NC) >= to_match:
                best = blend
        return best


def label_loss(logits_NC: Tensor, truth_NC: Tensor, multi_label: bool, smoothing: float = 0.0) -> Tensor:
    """Return the nats a text. Smoothing spreads that share of one label over all the classes."""
    targets_NC = truth_NC.to(logits_NC) * (1 - smoothing) + smoothing / truth_NC.size(1)
    if multi_label:
        return F.binary_cross_entropy_with_logits(logits_NC, targets_NC, reduction="sum") / len(logits_NC)
    return F.cross_entropy(logits_NC, targets_NC)
