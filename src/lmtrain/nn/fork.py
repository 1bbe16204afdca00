"""A key-value cache for many continuations of one past, which is computed and stored once.

Shapes: B pasts, P branches of each, T the past's length, S a branch's, L new tokens, H heads, K head size.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lmtrain.nn.attention import Scope, attend


@dataclass
class Fork(Scope):
    """A layer's first call brings the pasts, as B rows. Each later one extends their branches, as B * P rows."""

    pasts: dict[nn.Module, list[Tensor]] = field(default_factory=dict)  # keys and values, each (B, H, T, K)
    branches: dict[nn.Module, list[Tensor]] = field(default_factory=dict)  # likewise, (B, H, P, S, K)

    def remember(self, layer: nn.Module, k: Tensor, v: Tensor) -> None:
        self.pasts[layer] = [part.transpose(1, 2).contiguous() for part in (k, v)]

    def attend(self, layer: nn.Module, q: Tensor, *keys_and_values: Tensor) -> Tensor:
        k, v = keys_and_values
        if layer not in self.pasts:
            self.remember(layer, k, v)
            return attend(q, k, v, dropout=0.0)
        past_k, past_v = self.pasts[layer]
        q, k, v = (part.unflatten(0, (len(past_k), -1)).permute(0, 3, 1, 2, 4) for part in (q, k, v))
        if layer in self.branches:
            k, v = (torch.cat(pair, 3) for pair in zip(self.branches[layer], (k, v), strict=True))
        self.branches[layer] = [k, v]

        q_BHPLK, new, own = q * q.size(-1) ** -0.5, q.size(3), k.size(3)
        on_past_BHPLT = (q_BHPLK.flatten(2, 3) @ past_k.mT).unflatten(2, (-1, new))
        on_branch_BHPLS = q_BHPLK @ k.mT + q.new_full((new, own), -torch.inf).triu(own - new + 1)
        weights = torch.cat([on_past_BHPLT, on_branch_BHPLS], -1).softmax(-1)
        y_BHPLK = (weights[..., :-own].flatten(2, 3) @ past_v).view(q.shape) + weights[..., -own:] @ v
        return y_BHPLK.permute(0, 2, 3, 1, 4).flatten(0, 1)
