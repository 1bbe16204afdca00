"""The gate of the feed-forward layer, in fewer passes over memory. Its input is the gate and the value side by side."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_RECOMPUTED_FROM = 1024  # channels, where memory counts for more than a second pass over the gate


def swiglu(gate_up: Tensor) -> Tensor:
    if gate_up.requires_grad and not torch.compiler.is_compiling():
        return _SwiGLU.apply(gate_up)
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


class _SwiGLU(torch.autograd.Function):
    """SwiGLU that writes both halves of its gradient into one tensor, instead of joining them afterwards."""

    @staticmethod
    def forward(context: Any, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        opened = F.silu(gate)
        context.save_for_backward(gate_up, opened if gate.size(-1) < _RECOMPUTED_FROM else None)
        return opened * up

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        gate_up, opened = context.saved_tensors
        of_both = torch.empty_like(gate_up)
        (gate, up), (of_gate, of_up) = gate_up.chunk(2, -1), of_both.chunk(2, -1)
        torch.mul(gradient, F.silu(gate) if opened is None else opened, out=of_up)
        torch.ops.aten.silu_backward(torch.mul(gradient, up, out=of_gate), gate, grad_input=of_gate)
        return of_both
