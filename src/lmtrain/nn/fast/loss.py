"""Cross-entropy with a cheaper backward pass. Shapes: N tokens, V vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _CrossEntropy(torch.autograd.Function):
    """A backward pass in place. torch's fills two more (N, V) tensors, a tenth of a small model's step."""

    @staticmethod
    def forward(context: Any, logits_NV: Tensor, targets_N: Tensor, smoothing: float) -> Tensor:
        log_probs_NV = logits_NV.log_softmax(-1)
        context.save_for_backward(log_probs_NV, targets_N)
        context.smoothing = smoothing
        loss = F.nll_loss(log_probs_NV, targets_N)
        return loss.lerp(-log_probs_NV.mean(), smoothing) if smoothing else loss

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        log_probs_NV, targets_N = context.saved_tensors
        errors_NV = log_probs_NV.exp_()
        if context.smoothing:
            errors_NV -= context.smoothing / errors_NV.size(1)
        errors_NV[torch.arange(len(targets_N), device=targets_N.device), targets_N] -= 1 - context.smoothing
        return errors_NV.mul_(gradient / len(targets_N)), None, None


def cross_entropy(logits_NV: Tensor, targets_N: Tensor, smoothing: float = 0.0) -> Tensor:
    if torch.compiler.is_compiling():
        return F.cross_entropy(logits_NV, targets_N, label_smoothing=smoothing)
    return _CrossEntropy.apply(logits_NV, targets_N, smoothing)
