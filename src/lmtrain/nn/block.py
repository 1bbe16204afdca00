"""The pre-norm Transformer block, and a stack of them. Shapes: B batch, T time, D width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.nn.attention import Attention, Rotation, rotation_at


class Block(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        ff_width: int,
        attention_dropout: float = 0.0,
        residual_dropout: float = 0.0,
        ff_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.attention = Attention(width, heads, attention_dropout)
        self.residual_dropout = nn.Dropout(residual_dropout)
        self.ff_norm = nn.RMSNorm(width, eps=1e-5)
        self.gate_up = nn.Linear(width, 2 * ff_width, bias=False)
        self.down = nn.Linear(ff_width, width, bias=False)
        self.ff_dropout = nn.Dropout(ff_dropout)
        # A block that starts as the identity trains faster, and at any depth.
        for parameter in (self.attention.out.weight, self.attention.out.bias, self.down.weight):
            nn.init.zeros_(parameter)

    def forward(self, x_BTD: Tensor, rotation: Rotation) -> Tensor:
        x_BTD = x_BTD + self.residual_dropout(self.attention(self.attention_norm(x_BTD), rotation))
        gate, up = self.gate_up(self.ff_norm(x_BTD)).chunk(2, -1)
        return x_BTD + self.ff_dropout(self.down(F.silu(gate) * up))


class Stack(nn.ModuleList):
    """Blocks applied in turn to a sequence that starts at position 0."""

    def forward(self, x_BTD: Tensor, head_size: int) -> Tensor:
        rotation = rotation_at(torch.arange(x_BTD.size(1), device=x_BTD.device), head_size)
        x_BTD = x_BTD.float()  # the residual stream and the norms stay in float32 under autocast
        for block in self:
            x_BTD = block(x_BTD, rotation)
        return x_BTD
