"""RMSNorm with a cheaper backward pass on the CPU. Shapes: D the last axis."""

from typing import Any

import torch
from torch import Tensor, nn

NORM_EPS = 1e-5


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float = NORM_EPS) -> None:
        super().__init__(width, eps)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.requires_grad and x.dtype == self.weight.dtype and not torch.compiler.is_compiling():
            return _Normalise.apply(x, self.weight, self.eps)
        return super().forward(x)


class _Normalise(torch.autograd.Function):
    """On the CPU, torch differentiates RMSNorm op by op, but has one kernel for LayerNorm, which differs by a mean."""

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
