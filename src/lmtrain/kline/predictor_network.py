"""The Kronos predictor (Shi et al., 2025): a language model over candles, coarse token first and then the fine one.

Shapes: B batch, T time, L the last positions of T, D width, V a vocabulary. A token row is s1, s2 and the calendar.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.core import own_code
from lmtrain.core.weights import NoLargerThan, stored_sizes
from lmtrain.files.paths import StrPath, user_path
from lmtrain.kline.calendar import FIELDS
from lmtrain.kline.predictor_config import FINE_HEADS, PredictorConfig
from lmtrain.kline.tokenizer_network import corners, unpack_bits
from lmtrain.kline.upstream import folders
from lmtrain.nn.attention import attend, rotate, rotation_at
from lmtrain.nn.block import Block, HiddenLayer, Stack
from lmtrain.nn.cache import Fork
from lmtrain.nn.tuned import RMSNorm

_WAVE_FREQUENCIES = (2.0, 2.0, 2.0, 2.0, 0.6, 0.6)  # by channel. A price says more of the next than a volume does.
_HEAD_GAIN = 6.0


class KlinePredictor(nn.Module):
    """The predictor's network. `s1_bits` and `s2_bits` are those of its tokenizer."""

    def __init__(self, config: PredictorConfig, s1_bits: int = 10, s2_bits: int = 10) -> None:
        super().__init__()
        self.config = config
        self.bits = (s1_bits, s2_bits)
        width = config.width
        ff_width = config.sizes["ff_width"]
        self.coarse_embed, self.fine_embed = (nn.Embedding(2**bits, width) for bits in self.bits)
        self.fuse = nn.Linear(2 * width, width)
        self.calendar = nn.ModuleDict({name: nn.Embedding(rows, width) for name, rows in FIELDS.items()})
        self.token_dropout = nn.Dropout(config.token_dropout)
        self.transformer = Stack(Block(width, config.heads, ff_width, **config.dropouts) for _ in range(config.layers))
        self.norm = RMSNorm(width)
        self.coarse_head = nn.Linear(width, 2**s1_bits)
        self.fine_attention = FineAttention(width)
        self.fine_norm = RMSNorm(width)
        self.fine_head = nn.Linear(width, 2**s2_bits)
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        # Tokens that share most bits stand for similar candles, so their rows start alike.
        coarse = (self.coarse_embed, self.coarse_head)
        fine = (self.fine_embed, self.fine_head)
        for layers, bits in zip((coarse, fine), self.bits, strict=True):
            codes = corners(unpack_bits(torch.arange(2**bits), bits))
            for layer in layers:
                layer.weight.copy_(codes @ torch.randn(bits, self.config.width) * self.config.width**-0.5)
        for table in self.calendar.parameters():
            table.zero_()  # so that a day or month that training never saw adds nothing
        self.calendar.requires_grad_(self.config.learn_calendar)

    @torch.no_grad()
    def inform(self, candles_VC: Tensor) -> None:
        """Start each coarse token's rows as random waves of the scaled candle that it stands for.

        The product of two rows then falls with the distance of their candles. So from its first steps the network
        expects a candle near the last, also at price levels that training seldom shows.
        """
        width = self.config.width
        frequencies_CD = torch.randn(len(_WAVE_FREQUENCIES), width) * torch.rand(width)
        frequencies_CD *= torch.tensor(_WAVE_FREQUENCIES)[:, None]
        waves_VD = torch.cos(candles_VC.cpu() @ frequencies_CD + 2 * torch.pi * torch.rand(width)) * (2 / width) ** 0.5
        self.coarse_embed.weight.copy_(waves_VD)
        self.coarse_head.weight.copy_(_HEAD_GAIN * waves_VD)

    def forward(self, tokens_BT7: Tensor, next_s1_BL: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the next coarse token, and of the fine one given `next_s1`, at the last L positions."""
        h_BTD = self.hidden(tokens_BT7)
        return self.coarse_logits(h_BTD[:, -next_s1_BL.size(1) :]), self.fine_logits(h_BTD, next_s1_BL)

    def losses(self, tokens_BT7: Tensor, last: int | None = None) -> dict[str, Tensor]:
        """Return the losses in nats a token, over the `last` candles or over all but the first."""
        first = -last if last else 1
        s1_BL, s2_BL = tokens_BT7[:, first:, :2].unbind(-1)
        coarse_BLV, fine_BLV = self(tokens_BT7[:, :-1], s1_BL)
        coarse = F.cross_entropy(coarse_BLV.flatten(0, 1), s1_BL.flatten())
        fine = F.cross_entropy(fine_BLV.flatten(0, 1), s2_BL.flatten())
        return {"loss": (coarse + fine) / 2, "coarse_loss": coarse, "fine_loss": fine}

    def hidden(self, tokens_BT7: Tensor, fork: Fork | None = None, start: int = 0) -> Tensor:
        """Return the last layer's states (B, T, D). With a `fork`, the tokens continue its cache from `start`."""
        s1_BT, s2_BT, *calendar = tokens_BT7.unbind(-1)
        width = self.config.width
        x_BTD = self.fuse(torch.cat([self.coarse_embed(s1_BT), self.fine_embed(s2_BT)], -1) * width**0.5)
        for table, rows_BT in zip(self.calendar.values(), calendar, strict=True):
            x_BTD = x_BTD + table(rows_BT)
        return self.norm(self.transformer(self.token_dropout(x_BTD), width // self.config.heads, fork, start))

    def coarse_logits(self, h_BLD: Tensor) -> Tensor:
        return self.coarse_head(h_BLD).float()

    def fine_logits(self, h_BTD: Tensor, next_s1_BL: Tensor, fork: Fork | None = None, start: int | None = 0) -> Tensor:
        """Return the fine token's logits. `start=None` skips the rotation, as upstream does in sampling only."""
        found_BLD = self.fine_attention(self.coarse_embed(next_s1_BL), h_BTD, fork, start)
        return self.fine_head(self.fine_norm(h_BTD[:, -next_s1_BL.size(1) :] + found_BLD)).float()

    @classmethod
    def from_pretrained(cls, folder: StrPath) -> Self:
        """Load the network in evaluation mode, from a Kronos folder, a run folder or a hub name."""
        folder = folders.find_folder(folder)
        config, bits = folders.read_predictor_config(folder)
        with NoLargerThan(stored_sizes(folder), folder):
            network = cls(config, *bits)
        network.load_state_dict(folders.predictor_format(config, bits).read(folder, network.state_dict()))
        return network.eval()

    def save_pretrained(self, folder: StrPath) -> None:
        """Write a folder that upstream's `Kronos.from_pretrained` loads."""
        own_code.refuse_in(self, "Kronos")
        folders.predictor_format(self.config, self.bits).write(user_path(folder), self.state_dict())


class FineAttention(HiddenLayer):
    """Cross-attention from the next coarse token to the positions so far, which predicts its fine token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def forward(self, query_BLD: Tensor, h_BTD: Tensor, fork: Fork | None, start: int | None) -> Tensor:
        asking = query_BLD.size(1)
        length = h_BTD.size(1)
        q = _split_heads(self.query(query_BLD), None if start is None else start + length - asking)
        k, v = self.keys_and_values(h_BTD, start)
        if fork:
            return self.out(fork.attend(self, q, k, v).flatten(-2))
        seen_LT = torch.ones(asking, length, dtype=torch.bool, device=q.device).tril(length - asking)
        return self.out(attend(q, k, v, 0.0, seen_LT, causal=False).flatten(-2))

    def keys_and_values(self, h_BTD: Tensor, start: int | None) -> tuple[Tensor, Tensor]:
        k, v = self.key_value(h_BTD).chunk(2, -1)
        return _split_heads(k, start), _split_heads(v, None)


def _split_heads(x_BTD: Tensor, start: int | None) -> Tensor:
    """Split into heads, and rotate them for the positions from `start` on, if there is one."""
    x = x_BTD.unflatten(-1, (FINE_HEADS, -1))
    if start is None:
        return x
    return rotate(x, rotation_at(torch.arange(start, start + x.size(1), device=x.device), x.size(-1)))
