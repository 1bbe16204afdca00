"""A linear layer that suits decoding on the CPU. Shapes: N tokens, I inputs, O outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_TOKENS = range(8, 33)  # for which MKL is up to three times as fast with the weights on the left


def linear(x: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None) -> Tensor:
    if not torch.is_grad_enabled() and x.is_cpu and bias_O is None and x.ndim == 2 and x.size(0) in FEW_TOKENS:
        return (weight_OI @ x.T).T
    return F.linear(x, weight_OI, bias_O)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
