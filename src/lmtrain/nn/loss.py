"""Cross-entropy with a cheaper backward pass. Shapes: N tokens, V vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _CrossEntropy(torch.autograd.Function):
    """torch's backward fills two more (N, V) tensors, which costs a small model a tenth of its step."""

    @staticmethod
    def forward(context: Any, logits_NV: Tensor, targets_N: Tensor) -> Tensor:
        log_chances_NV = logits_NV.log_softmax(-1)
        context.save_for_backward(log_chances_NV, targets_N)
        return F.nll_loss(log_chances_NV, targets_N)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        log_chances_NV, targets_N = context.saved_tensors
        errors_NV = log_chances_NV.exp_()
        errors_NV[torch.arange(len(targets_N), device=targets_N.device), targets_N] -= 1
        return errors_NV.mul_(gradient / len(targets_N)), None


def cross_entropy(logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    return _CrossEntropy.apply(logits_NV, targets_N)
