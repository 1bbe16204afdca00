"""A linear layer that suits decoding on the CPU. Shapes: N tokens, I inputs, O outputs.

It keeps to MKL. oneDNN needs a second, packed copy of the weights, and gains only a tenth under AVX2.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# MKL picks its kernels by the CPU's maker, and only AMD's have SSE4a.
ON_AMD = torch.backends.mkl.is_available() and torch.cpu.get_capabilities().get("sse4a", False)
FEW_TOKENS = range(2, 65) if ON_AMD else range(8, 33)  # up to three times as fast with the weights on the left
_WORTH_THREADS = 1 << 16  # weights


def linear(x: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None) -> Tensor:
    if not torch.is_grad_enabled() and x.is_cpu and bias_O is None and x.ndim == 2:
        tokens = x.size(0)
        if ON_AMD and 0 < tokens < FEW_TOKENS.stop and tokens % 8 and weight_OI.numel() >= _WORTH_THREADS:
            return _in_slices(x, weight_OI)
        if tokens in FEW_TOKENS:
            return torch.mm(weight_OI, x.t()).t()
    return F.linear(x, weight_OI, bias_O)


def _in_slices(x_NI: Tensor, weight_OI: Tensor) -> Tensor:
    """Multiply by a batch of slices of the weights.

    On AMD, a token count that is no multiple of 8 is otherwise slow.
    """
    (tokens, inputs), slices = x_NI.shape, math.gcd(len(weight_OI), max(2, torch.get_num_threads()))
    weights, x = weight_OI.reshape(slices, -1, inputs), x_NI.expand(slices, tokens, inputs)
    if tokens < 8:
        return torch.bmm(weights, x.mT).view(-1, tokens).t()
    return torch.bmm(x, weights.mT).transpose(0, 1).reshape(tokens, -1)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
