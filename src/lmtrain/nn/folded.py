"""A stack of blocks between two narrow linear layers, in a sixth fewer FLOPs at three blocks.

What enters the first block has few degrees of freedom, and little is read from the last. So the matrix at either end
can be multiplied with its narrow neighbour once, and not with every token. Only the rounding differs.

Shapes: B batch, T time, I inputs, D width.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.nn.attention import Scope, rotation_at
from lmtrain.nn.block import Block, Stack


def folded(entry: dict[nn.Linear, Tensor], stack: Stack, readout: nn.Linear, head_size: int) -> Tensor:
    """Compute `readout(stack(x))`, where `x` is each entry layer's output for its input, one batch after another.

    It has no feed-forward dropout.
    """
    inputs_BTI, weight_DI = _as_one_layer(entry)
    x = F.linear(inputs_BTI, weight_DI).float()
    rotation = rotation_at(torch.arange(x.size(1), device=x.device), head_size)
    first, last = cast(Block, stack[0]), cast(Block, stack[-1])
    for block in cast(list[Block], stack):  # each as in `Block.forward`, but for the first matrix and the last
        if block is first:
            qkv = _first_projection(block, inputs_BTI, weight_DI)
        else:
            qkv = block.attention.qkv(block.attention_norm(x))
        x = x + F.dropout(block.attention.mix(qkv, rotation, Scope()), block.residual_dropout, block.training)
        hidden = block.gated(x)
        if block is not last:
            x = x + block.down(hidden)
    return readout(x) + F.linear(hidden, readout.weight @ last.down.weight)


def _as_one_layer(entry: dict[nn.Linear, Tensor]) -> tuple[Tensor, Tensor]:
    """Join the entry layers into one. Each gets its own columns, and its bias that of an input fixed at 1."""
    weight_DI = torch.cat([part for layer in entry for part in (layer.weight, layer.bias[:, None])], 1)
    inputs_NI = torch.block_diag(*(F.pad(x.flatten(0, 1), (0, 1), value=1) for x in entry.values()))
    return inputs_NI.unflatten(0, (-1, next(iter(entry.values())).size(1))), weight_DI


def _first_projection(block: Block, inputs_BTI: Tensor, weight_DI: Tensor) -> Tensor:
    """Compute the first block's qkv from the narrow inputs. RMSNorm only scales a token, so it can scale those."""
    norm, qkv = block.attention_norm, block.attention.qkv
    with torch.autocast(inputs_BTI.device.type, enabled=False):
        mean_square_BT1 = (inputs_BTI @ (weight_DI.T @ weight_DI) * inputs_BTI).sum(-1, keepdim=True) / len(weight_DI)
        weight = qkv.weight @ (norm.weight[:, None] * weight_DI)
    return F.linear(inputs_BTI * (mean_square_BT1 + norm.eps).rsqrt(), weight, qkv.bias)
