"""The Kronos tokenizer (Shi et al., 2025): each candle becomes a coarse and a fine token, and back.

Shapes: B batch, T time, C the six channels, D width, L bits.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.core.weights import NoLargerThan, stored_sizes
from lmtrain.files.paths import StrPath, user_path
from lmtrain.kline import tokenizer_bsq as bsq
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.upstream import folders
from lmtrain.nn.block import Block, Stack
from lmtrain.nn.cache import Fork
from lmtrain.nn.fast.folded import folded

_FOLD_FROM_WIDTH = 128  # a narrower network saves too little to repay the extra calls


class Reconstruction(NamedTuple):
    coarse: Tensor  # from the coarse token alone
    full: Tensor
    latent: Tensor  # on the unit sphere, before quantisation


class KlineTokenizer(nn.Module):
    """The tokenizer's network, causal throughout. It takes and gives windows that are already scaled."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        width, sizes = config.width, config.sizes
        self.head_size = width // config.heads
        self.folds = width >= _FOLD_FROM_WIDTH and not config.dropouts["ff_dropout"]  # in training

        def stack(layers: int) -> Stack:
            return Stack(Block(width, config.heads, sizes["ff_width"], **config.dropouts) for _ in range(layers))

        self.embed = nn.Linear(len(CHANNELS), width)
        self.encoder = stack(sizes["layers"])
        self.to_latent = nn.Linear(width, config.bits)
        self.from_coarse = nn.Linear(config.s1_bits, width)
        self.from_full = nn.Linear(config.bits, width)
        self.decoder = stack(sizes["decoder_layers"])
        self.head = nn.Linear(width, len(CHANNELS))

    def forward(self, x_BTC: Tensor) -> Reconstruction:
        """Rebuild windows (B, T, C) from the coarse token and from both, and return the latent too."""
        z_BTL = self.latent(x_BTC)
        q_BTL = bsq.quantise(z_BTL, self.config.sharpness)
        # Both reconstructions share the decoder, so one pass over twice the batch makes them.
        both = {self.from_coarse: q_BTL[..., : self.config.s1_bits], self.from_full: q_BTL}
        coarse_BTC, full_BTC = self._through(both, self.decoder, self.head).chunk(2)
        return Reconstruction(coarse_BTC, full_BTC, z_BTL)

    def losses(self, x_BTC: Tensor) -> dict[str, Tensor]:
        """Return `loss` and its terms. `bsq` rewards entropy, so it and the loss are often negative."""
        config = self.config
        coarse_BTC, full_BTC, z_BTL = self(x_BTC)
        coarse_mse, mse = F.mse_loss(coarse_BTC, x_BTC), F.mse_loss(full_BTC, x_BTC)
        with torch.autocast(z_BTL.device.type, enabled=False):  # small differences of sums over the whole batch
            commitment, correlation = bsq.commitment(z_BTL), bsq.correlation(z_BTL)
            uneven = bsq.unevenness(z_BTL[..., : config.s1_bits]) if config.evenness else 0.0
        position_entropy, batch_entropy = bsq.entropies(z_BTL)
        entropy = config.gamma0 * position_entropy - config.gamma * batch_entropy
        bsq_loss = config.beta * commitment + config.zeta * entropy + config.decorrelation * correlation
        bsq_loss = bsq_loss + config.evenness * uneven
        return {
            "loss": (coarse_mse + mse + bsq_loss) / 2,
            "mse": mse,
            "coarse_mse": coarse_mse,
            "bsq": bsq_loss,
            "commitment": commitment,
            "position_entropy": position_entropy,
            "batch_entropy": batch_entropy,
            "correlation": correlation,
        }

    def latent(self, x_BTC: Tensor) -> Tensor:
        return F.normalize(self._through({self.embed: x_BTC}, self.encoder, self.to_latent), dim=-1)

    def tokens(self, z_BTL: Tensor) -> tuple[Tensor, Tensor]:
        coarse, fine = (z_BTL > 0).split([self.config.s1_bits, self.config.s2_bits], -1)
        return bsq.pack(coarse), bsq.pack(fine)

    @torch.no_grad()
    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Turn scaled windows (B, T, C) into the coarse and the fine tokens, each (B, T)."""
        return self.tokens(self.latent(x))

    @torch.no_grad()
    def decode(self, s1: Tensor, s2: Tensor, *, fork: Fork | None = None, start: int = 0) -> Tensor:
        """Turn tokens (B, T) into scaled windows. With a `fork`, they continue its cache from `start`."""
        bits_BTL = torch.cat([bsq.unpack(s1, self.config.s1_bits), bsq.unpack(s2, self.config.s2_bits)], -1)
        return self.head(self.decoder(self.from_full(bsq.corners(bits_BTL)), self.head_size, fork, start)).float()

    def _through(self, entry: dict[nn.Linear, Tensor], stack: Stack, readout: nn.Linear) -> Tensor:
        """Apply the entry layers, the stack and the readout.

        Only training folds them, so tokens round as upstream's.
        """
        if self.folds and stack and self.training and torch.is_grad_enabled():
            return folded(entry, stack, readout, self.head_size).float()
        return readout(stack(torch.cat([layer(x) for layer, x in entry.items()]), self.head_size)).float()

    @classmethod
    def from_pretrained(cls, folder: StrPath) -> Self:
        """Load the network in evaluation mode, from a Kronos folder, a run folder or a hub name."""
        folder = folders.find_folder(folder)
        with NoLargerThan(stored_sizes(folder), folder):
            network = cls(folders.read_tokenizer_config(folder))
        network.load_state_dict(folders.tokenizer_format(network.config).read(folder, network.state_dict()))
        return network.eval()

    def save_pretrained(self, folder: StrPath) -> None:
        """Write a folder that upstream's `KronosTokenizer.from_pretrained` loads."""
        folders.tokenizer_format(self.config).write(user_path(folder), self.state_dict())
