"""Two layers that are faster on a CPU than torch's plain forms, against which each is tested.

RMSNorm takes fewer passes, as torch has no CPU kernel for it. The linear layer suits decoding, which has few tokens.
It keeps to MKL: oneDNN needs a second, packed copy of the weights, and gains only a tenth under AVX2.

Shapes: D the last axis, N tokens, I inputs, O outputs.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NORM_EPS = 1e-5


class RMSNorm(nn.RMSNorm):
    eps: float

    def __init__(self, width: int, eps: float = NORM_EPS) -> None:
        super().__init__(width, eps)
        self._root_width, self._least_length = torch.tensor([width, width * eps], device="cpu").sqrt()

    def forward(self, x: Tensor) -> Tensor:
        weight_D = self.weight
        if not x.is_cpu or x.dtype != weight_D.dtype or torch.compiler.is_compiling():
            return super().forward(x)
        if torch.is_grad_enabled():
            return _Normalise.apply(x, weight_D, self.eps)
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._least_length)
        return (x * weight_D).mul_(self._root_width / length)


class _Normalise(torch.autograd.Function):
    """RMSNorm whose backward pass borrows the kernel of LayerNorm, and corrects for the mean."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight_D: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(eps).rsqrt_()
        context.save_for_backward(x, weight_D, scale)
        return (x * scale).mul_(weight_D)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight_D, scale), gradient = context.saved_tensors, gradient.contiguous()
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight_D.shape, torch.zeros_like(scale), scale, weight_D, None, [True, True, False]
        )
        return of_x.add_((gradient @ weight_D)[..., None] * scale, alpha=1 / x.size(-1)), of_weight, None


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
