"""RMSNorm in fewer passes on the CPU, where torch has no kernel for it. Shapes: D the last axis."""

from typing import Any

import torch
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
