"""Key-value caches: `Cache`, whose rows may differ in length and grow at different times, and `Fork`.

Shapes: B batch, S slots, N packed tokens, R rows that have any, L the most in one row, H heads, K head size.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lmtrain.nn.attention import Attention, Packing, Scope, attend, attend_once


class Cache:
    """The keys and values of one series of tokens, for each layer that they passed through."""

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.lengths_B = torch.zeros(rows, dtype=torch.long, device=device)
        self.layers: dict[Attention, list[Tensor]] = {}  # keys and values, each (B, H, S, K), so a head reads in order

    def extend(self, packing: Packing) -> "Cached":
        """Give slots to more tokens. Each layer fills them as it attends through the scope."""
        slot_N = self.lengths_B[packing.row_N] + packing.rank_N
        self.lengths_B += packing.counts_B
        return Cached(self, packing, slot_N)

    def clear(self, row: int) -> None:
        self.lengths_B[row] = 0


@dataclass
class Cached(Scope):
    """The scope in which packed tokens attend to their row of a cache, up to their own slot."""

    cache: Cache
    packing: Packing
    slot_N: Tensor
    borrows_keys: bool = False

    def __post_init__(self) -> None:
        first, last = map(int, self.slot_N.aminmax())
        self._reach, self._mask_R1LS = last + 1, None
        self._in_step = first == last and self.packing.rows == len(self.cache.lengths_B)  # as in most of decoding
        if first != last:
            slots_S = torch.arange(self._reach, device=self.slot_N.device)
            self._mask_R1LS = slots_S <= self.packing.to_rows(self.slot_N)[:, None, :, None]

    def attend(self, layer: Attention, q: Tensor, *keys_and_values: Tensor) -> Tensor:
        # Each layer's entry in the cache would need a compilation of its own. As a decorator, `disable` would import
        # the compiler, which takes as long as importing torch.
        eagerly = torch.compiler.disable(Cached._attend) if torch.compiler.is_compiling() else Cached._attend
        return eagerly(self, layer, q, *keys_and_values)

    def _attend(self, layer: Attention, q: Tensor, *keys_and_values: Tensor) -> Tensor:
        cache, packing = self.cache, self.packing
        if layer not in cache.layers:
            shape = len(cache.lengths_B), layer.heads[1], cache.capacity, layer.head_size
            cache.layers[layer] = [new.new_zeros(shape) for new in keys_and_values]
        for kept, new in zip(cache.layers[layer], keys_and_values, strict=False):
            if self._in_step:
                kept.select(2, self._reach - 1).copy_(new)
            else:
                kept[packing.row_N, :, self.slot_N] = new
        k, v = (kept.narrow(2, 0, self._reach) for kept in cache.layers[layer])
        if packing.rows < len(k):
            k, v = k.index_select(0, packing.row_R), v.index_select(0, packing.row_R)
        if packing.longest == 1 and not layer.active_dropout:
            return attend_once(q, k, v, self._mask_R1LS)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        return packing.from_rows(attend(packing.to_rows(q), k, v, layer.active_dropout, self._mask_R1LS, causal=False))


@dataclass
class Fork(Scope):
    """A cache for P continuations of each of B pasts, which are computed and stored once.

    A layer's first call brings the pasts, as B rows of T tokens. Each later one extends the branches, as B * P rows.
    """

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
