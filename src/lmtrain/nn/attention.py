"""Causal self-attention with rotary positions.

Shapes: B batch, T time, D width, H heads, K head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Rotation = tuple[Tensor, Tensor]


def rotary_frequencies(head_size: int, device: torch.device | None = None) -> Tensor:
    return 1.0 / 10_000 ** (torch.arange(0, head_size, 2, device=device) / head_size)


def rotation_at(positions_T: Tensor, head_size: int) -> Rotation:
    """The cosines and signed sines that `rotate` needs. One pair serves every block of a stack."""
    angles = positions_T[..., None] * rotary_frequencies(head_size, positions_T.device)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x_BHTK: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of channels (i, i + K/2) by its position's angle."""
    cos_TK, sin_TK = rotation
    return (x_BHTK * cos_TK + x_BHTK.roll(x_BHTK.size(-1) // 2, -1) * sin_TK).type_as(x_BHTK)


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    if q.is_cpu:  # where the 16-bit kernel's backward pass is slow
        q, k, v = q.float(), k.float(), v.float()
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x_BTD: Tensor, rotation: Rotation) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x_BTD).unflatten(-1, (3, self.heads, -1)).unbind(2))
        y_BHTK = attend(rotate(q, rotation), rotate(k, rotation), v, self.dropout if self.training else 0.0)
        return self.out(y_BHTK.transpose(1, 2).flatten(2))
