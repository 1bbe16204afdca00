"""The pre-norm Transformer block, and a stack of them. Shapes: B batch, T time, D width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.nn.attention import Attention, Rotation, Scope, rotation_at
from lmtrain.nn.tuned import NORM_EPS, Linear, RMSNorm


class HiddenLayer(nn.Module):
    """A marker for a layer between the embeddings and the output. `optim=muon` updates the matrices inside it."""


class Block(HiddenLayer):
    """A pre-norm Transformer block with RMSNorm, rotary attention and SwiGLU. `compile=` compiles each one."""

    def __init__(
        self,
        width: int,
        heads: int,
        ff_width: int,
        attention_dropout: float = 0.0,
        residual_dropout: float = 0.0,
        ff_dropout: float = 0.0,
        kv_heads: int | None = None,
        bias: bool = True,
        qk_norm: bool = False,
        head_size: int | None = None,
        norm_eps: float = NORM_EPS,
    ) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(width, norm_eps)
        self.attention = Attention(width, heads, attention_dropout, kv_heads, bias, qk_norm, head_size, norm_eps)
        self.residual_dropout = residual_dropout
        self.ff_norm = RMSNorm(width, norm_eps)
        self.gate_up = Linear(width, 2 * ff_width, bias=False)
        self.down = Linear(ff_width, width, bias=False)
        self.ff_dropout = ff_dropout
        # A block that starts as the identity trains faster, and at any depth.
        for parameter in (*self.attention.out.parameters(), self.down.weight):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, rotation: Rotation, scope: Scope | None = None) -> Tensor:
        """Apply the block to (B, T, D), or to packed tokens with their scope."""
        attended = self.attention(self.attention_norm(x), rotation, scope or Scope())
        x = x + self._drop(attended, self.residual_dropout)
        return x + self._drop(self.down(self.gated(x)), self.ff_dropout)

    def gated(self, x: Tensor) -> Tensor:
        """Return the hidden layer of the feed-forward part, which is SwiGLU."""
        gate, up = self.gate_up(self.ff_norm(x)).chunk(2, -1)
        return F.silu(gate) * up

    def _drop(self, x: Tensor, share: float) -> Tensor:
        return F.dropout(x, share) if share and self.training else x  # in decoding, even an idle call shows


class Stack(nn.ModuleList):
    """Blocks applied in turn to rows of tokens, the first of which is at position `start`."""

    def forward(self, x_BTD: Tensor, head_size: int, scope: Scope | None = None, start: int = 0) -> Tensor:
        rotation = rotation_at(torch.arange(start, start + x_BTD.size(1), device=x_BTD.device), head_size)
        x_BTD = x_BTD.float()  # the residual stream and the norms stay in float32 under autocast
        for block in self:
            x_BTD = block(x_BTD, rotation, scope)
        return x_BTD
