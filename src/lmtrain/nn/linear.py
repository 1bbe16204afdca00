"""A linear layer that suits decoding on the CPU. Shapes: N tokens, I inputs, O outputs."""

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
        if x.size(0) in FEW_TOKENS:
            return torch.mm(weight_OI, x.t()).t()
        if ON_AMD and x.size(0) == 1 and weight_OI.numel() >= _WORTH_THREADS:
            return _on_every_thread(x, weight_OI)
    return F.linear(x, weight_OI, bias_O)


def _on_every_thread(x_1I: Tensor, weight_OI: Tensor) -> Tensor:
    """On AMD, one token alone gets a slow kernel. A batch of slices of the weights gets a fast one."""
    outputs, inputs = weight_OI.shape
    slices = math.gcd(outputs, max(2, torch.get_num_threads()))
    return torch.bmm(weight_OI.reshape(slices, -1, inputs), x_1I.t().expand(slices, inputs, 1)).view(1, outputs)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
