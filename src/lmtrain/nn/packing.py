"""Tokens packed along one axis, so that padding and tokens that a router skipped cost nothing.

Shapes: B batch, T time, N packed tokens, R rows that have any, L the most in one row, H heads, K head size.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lmtrain.nn.attention import Attention, Scope, attend


class Packing:
    """Where packed tokens belong: `counts_B` of them to each row, in order. Only attention needs to know."""

    def __init__(self, counts_B: Tensor) -> None:
        counts = counts_B.tolist()
        self.counts_B = counts_B
        self.tokens, self.longest = sum(counts), max(counts)
        self.rows = sum(count > 0 for count in counts)
        # What a block reads is worked out here, as a cached property would break its compiled graph.
        self.row_N = torch.repeat_interleave(counts_B, output_size=self.tokens)
        if self.longest == 1:
            self.rank_N = torch.zeros_like(self.row_N)  # each token's place among those of its row
        else:
            starts_B = counts_B.cumsum(0) - counts_B
            self.rank_N = torch.arange(self.tokens, device=counts_B.device) - starts_B[self.row_N]
        if self.rows * self.longest > self.tokens:
            self._cell_N = ((counts_B > 0).cumsum(0) - 1)[self.row_N] * self.longest + self.rank_N

    @cached_property
    def row_R(self) -> Tensor:
        return self.counts_B.nonzero()[:, 0]

    def subset(self, index: Tensor) -> "Packing":
        return Packing(self.row_N[index].bincount(minlength=len(self.counts_B)))

    def to_rows(self, x: Tensor, fill: float = 0) -> Tensor:
        """Unpack (N, ...) into (R, L, ...), padded on the right."""
        cells = self.rows * self.longest
        if cells > self.tokens:
            x = x.new_full((cells, *x.shape[1:]), fill).index_copy(0, self._cell_N, x)
        return x.view(self.rows, self.longest, *x.shape[1:])

    def from_rows(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        return x.index_select(0, self._cell_N) if x.size(0) > self.tokens else x


@dataclass
class Packed(Scope):
    """The scope in which packed tokens attend to those of their own row."""

    packing: Packing
    causal: bool = True

    def attend(self, layer: Attention, q: Tensor, *keys_and_values: Tensor) -> Tensor:
        packing, mask = self.packing, None
        q, k, v = map(packing.to_rows, (q, *keys_and_values))
        if not self.causal and packing.rows * packing.longest > packing.tokens:  # else padding is out of sight
            mask = packing.to_rows(q.new_ones(packing.tokens, dtype=torch.bool))[:, None, None]
        return packing.from_rows(attend(q, k, v, layer.active_dropout, mask, self.causal))
