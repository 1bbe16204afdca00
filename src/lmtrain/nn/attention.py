"""Self-attention with rotary positions, over whole rows or over tokens that are packed along one axis.

Packing lets padding, and tokens that a router skipped, cost nothing.

Shapes: B batch, T time, D width, H heads, K head size, N packed tokens, R rows that have any, L the most in one row.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.nn.tuned import NORM_EPS, Linear, RMSNorm

Rotation = tuple[Tensor, Tensor]
PLAIN_ATTENTION_UP_TO = 512  # tokens; its memory grows with their square
PLAIN_DECODING_FROM = 8  # rows; fewer do not repay the extra calls


def rotary_frequencies(
    head_size: int, device: torch.device | None = None, base: float = 10_000, scaling: Sequence[float] | None = None
) -> Tensor:
    """With Llama 3's `scaling`, the channels that turn only a few times in the original context turn more slowly."""
    frequencies = 1.0 / base ** (torch.arange(0, head_size, 2, device=device) / head_size)
    if scaling is None:
        return frequencies
    factor, few_turns, many_turns, original_context = scaling
    kept = ((original_context * frequencies / (2 * torch.pi) - few_turns) / (many_turns - few_turns)).clamp(0, 1)
    return torch.lerp(frequencies / factor, frequencies, kept)


def rotation_at(
    positions_T: Tensor, head_size: int, base: float = 10_000, scaling: Sequence[float] | None = None
) -> Rotation:
    """Return the cosines and signed sines that `rotate` needs, as (T, 1, K). They serve every head and block."""
    angles = positions_T[:, None, None] * rotary_frequencies(head_size, positions_T.device, base, scaling)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of channels (i, i + K/2) by its position's angle."""
    if torch.compiler.is_compiling():  # `roll` is fewer calls, but compiles to code that takes one number at a time
        halves, cos, sin = (part.unflatten(-1, (2, -1)) for part in (x, *rotation))
        return torch.addcmul(halves * cos, halves.flip(-2), sin).type_as(x).flatten(-2)
    cos, sin = rotation
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, -1), sin).type_as(x)


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None = None, causal: bool = True) -> Tensor:
    """Compute attention on (B, T, H, K). Keys and values may have fewer heads than the queries."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if q.is_cpu:  # where the 16-bit kernel's backward pass is slow
        if v.dtype == torch.bfloat16 and mask is None and k.shape == q.shape and q.size(2) <= PLAIN_ATTENTION_UP_TO:
            return _by_matmuls(q, k, v, dropout, causal).transpose(1, 2)
        q, k, v = q.float(), k.float(), v.float()
    elif k.size(1) != q.size(1):
        # Of a GPU's lean kernels only Flash shares keys, and it needs Ampere, 16 bits and no mask. The one that
        # torch would take instead keeps every score.
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), 1) for part in (k, v))
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=k.size(1) != q.size(1))
    return y.transpose(1, 2)


def attend_once(q_BHK: Tensor, k: Tensor, v: Tensor, mask_B11T: Tensor | None) -> Tensor:
    """Compute attention for one query a row, on keys and values that are (B, H, T, K).

    Heads that share their keys are passed as a row of queries.
    """
    q = q_BHK.unflatten(1, (k.size(1), -1))
    if not q.is_cpu or len(q) < PLAIN_DECODING_FROM:
        return F.scaled_dot_product_attention(q, k, v, mask_B11T).flatten(1, 2)
    scores = (q @ k.mT).mul_(q.size(-1) ** -0.5)
    if mask_B11T is not None:
        scores = torch.where(mask_B11T, scores, -torch.inf)
    return (scores.softmax(-1) @ v).flatten(1, 2)


def _by_matmuls(q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool) -> Tensor:
    """Compute attention on (B, H, T, K) with plain matmuls."""
    length, head_size = q.shape[2:]
    bias_TT = v.new_full((length, length), -torch.inf if causal else 0).triu(1)
    scores = torch.baddbmm(bias_TT, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=head_size**-0.5)
    return (F.dropout(scores.softmax(-1), dropout) @ v.flatten(0, 1)).view(q.shape)


@dataclass
class Scope:
    """What each token attends to. This one takes whole rows, in which a token sees itself and those before it."""

    borrows_keys = False  # from an earlier pass, so that this one need not compute any

    def attend(self, layer: "Attention", q: Tensor, *keys_and_values: Tensor) -> Tensor:
        k, v = keys_and_values
        return attend(q, k, v, layer.active_dropout)


class Attention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        dropout: float = 0.0,
        kv_heads: int | None = None,
        bias: bool = True,
        qk_norm: bool = False,
        head_size: int | None = None,
        norm_eps: float = NORM_EPS,
    ) -> None:
        super().__init__()
        self.head_size = head_size or width // heads
        self.heads = [heads, kv_heads or heads, kv_heads or heads]  # of queries, keys and values
        self.dropout = dropout
        self.qkv = Linear(width, sum(self.heads) * self.head_size, bias)
        self.q_norm = RMSNorm(self.head_size, norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(self.head_size, norm_eps) if qk_norm else None
        self.out = Linear(heads * self.head_size, width, bias)

    @property
    def active_dropout(self) -> float:
        return self.dropout if self.training else 0.0

    def forward(self, x: Tensor, rotation: Rotation, scope: Scope) -> Tensor:
        if not scope.borrows_keys:
            return self.mix(self.qkv(x), rotation, scope)
        width, bias = self.out.in_features, self.qkv.bias
        q = F.linear(x, self.qkv.weight[:width], None if bias is None else bias[:width])
        q = _norm_and_rotate(q.unflatten(-1, (-1, self.head_size)), self.q_norm, rotation)
        return self.out(scope.attend(self, q).flatten(-2))

    def mix(self, qkv: Tensor, rotation: Rotation, scope: Scope) -> Tensor:
        """Do all of attention that follows the projection to queries, keys and values."""
        return self.out(scope.attend(self, *self._split(qkv, rotation)).flatten(-2))

    def _split(self, qkv: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        qkv = qkv.contiguous().view(*qkv.shape[:-1], -1, self.head_size)
        if self.q_norm is None and not qkv.requires_grad:  # fewer calls for decoding, but more copies backwards
            qk, v = qkv.split_with_sizes([sum(self.heads[:2]), self.heads[2]], -2)
            return *rotate(qk, rotation).split_with_sizes(self.heads[:2], -2), v
        q, k, v = qkv.split_with_sizes(self.heads, -2)
        return _norm_and_rotate(q, self.q_norm, rotation), _norm_and_rotate(k, self.k_norm, rotation), v


def _norm_and_rotate(x: Tensor, norm: nn.Module | None, rotation: Rotation) -> Tensor:
    return rotate(norm(x.float()), rotation).type_as(x) if norm else rotate(x, rotation)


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
