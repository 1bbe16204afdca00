"""The Kronos tokenizer (Shi et al., 2025): each candle becomes a coarse and a fine token, and back.

A causal Transformer encodes a candle as a point on the unit sphere. Binary spherical quantisation (Zhao et al., 2024)
takes the nearest corner of a cube, whose signs are the bits of the tokens. Its functions follow the network.

Shapes: B batch, T time, N = B * T, C the six channels, D width, L bits.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.core import own_code
from lmtrain.core.weights import NoLargerThan, stored_sizes
from lmtrain.files.paths import StrPath, user_path
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.tokenizer_quantiser import shows_quantiser, through_quantiser
from lmtrain.kline.upstream import folders
from lmtrain.nn.block import Block, Stack
from lmtrain.nn.cache import Fork
from lmtrain.nn.folded import folded

_FOLD_FROM_WIDTH = 128  # a narrower network saves too little to repay the extra calls

_CONFIDENCE = 1.3  # of a bit, for `unevenness`; a higher one buys more codes, and costs accuracy
_EVEN_BITS = 10  # the most that it looks at, as its cost doubles with each


class Reconstruction(NamedTuple):
    coarse: Tensor  # from the coarse token alone
    full: Tensor
    latent: Tensor  # on the unit sphere, before quantisation


class KlineTokenizer(nn.Module):
    """The tokenizer's network, causal throughout. It takes and gives windows that are already scaled."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        sizes = config.sizes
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
        self.has_quantiser = False  # whether its weights compute a fitted quantiser. Loading weights sets it.
        self.register_load_state_dict_post_hook(_look_for_quantiser)

    def forward(self, x_BTC: Tensor) -> Reconstruction:
        """Rebuild windows (B, T, C) from the coarse token and from both, and return the latent too."""
        z_BTL = self.latent(x_BTC)
        q_BTL = quantise(z_BTL, self.config.sharpness)
        # Both reconstructions share the decoder, so one pass over twice the batch makes them.
        both = {self.from_coarse: q_BTL[..., : self.config.s1_bits], self.from_full: q_BTL}
        coarse_BTC, full_BTC = self._through(both, self.decoder, self.head).chunk(2)
        return Reconstruction(coarse_BTC, full_BTC, z_BTL)

    def losses(self, x_BTC: Tensor) -> dict[str, Tensor]:
        """Return `loss` and its terms. `bsq` rewards entropy, so it and the loss are often negative."""
        config = self.config
        coarse_BTC, full_BTC, z_BTL = self(x_BTC)
        coarse_mse = F.mse_loss(coarse_BTC, x_BTC)
        mse = F.mse_loss(full_BTC, x_BTC)
        with torch.autocast(z_BTL.device.type, enabled=False):  # small differences of sums over the whole batch
            commitment = commitment_loss(z_BTL)
            correlation = bit_correlation(z_BTL)
            uneven = unevenness(z_BTL[..., : config.s1_bits]) if config.evenness else 0.0
        position_entropy, batch_entropy = entropies(z_BTL)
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

    def decoder_losses(self, x_BTC: Tensor) -> dict[str, Tensor]:
        """Return the losses of a network that keeps its codes."""
        with torch.no_grad():
            q_BTL = corners(self.latent(x_BTC) > 0)
        mse = F.mse_loss(self._through({self.from_full: q_BTL}, self.decoder, self.head), x_BTC)
        if self.has_quantiser:  # where the error of a coarse token is that of its cell, whatever the decoder learns
            return {"loss": mse, "mse": mse}
        coarse_BTC = self._through({self.from_coarse: q_BTL[..., : self.config.s1_bits]}, self.decoder, self.head)
        coarse_mse = F.mse_loss(coarse_BTC, x_BTC)
        return {"loss": (coarse_mse + mse) / 2, "mse": mse, "coarse_mse": coarse_mse}

    def latent(self, x_BTC: Tensor) -> Tensor:
        return F.normalize(self._through({self.embed: x_BTC}, self.encoder, self.to_latent), dim=-1)

    def tokens(self, z_BTL: Tensor) -> tuple[Tensor, Tensor]:
        coarse, fine = (z_BTL > 0).split([self.config.s1_bits, self.config.s2_bits], -1)
        return pack_bits(coarse), pack_bits(fine)

    @torch.no_grad()
    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Turn scaled windows (B, T, C) into the coarse and the fine tokens, each (B, T)."""
        return self.tokens(self.latent(x))

    @torch.no_grad()
    def decode(self, s1: Tensor, s2: Tensor, *, fork: Fork | None = None, start: int = 0) -> Tensor:
        """Turn tokens (B, T) into scaled windows. With a `fork`, they continue its cache from `start`."""
        bits_BTL = torch.cat([unpack_bits(s1, self.config.s1_bits), unpack_bits(s2, self.config.s2_bits)], -1)
        return self.head(self.decoder(self.from_full(corners(bits_BTL)), self.head_size, fork, start)).float()

    @torch.no_grad()
    def coarse_candles(self) -> Tensor:
        """Return the scaled candle (V, C) that each coarse token stands for, at the start of a window."""
        config = self.config
        tokens_V1 = torch.arange(2**config.s1_bits, device=self.head.weight.device)[:, None]
        q_V1L = corners(unpack_bits(tokens_V1, config.s1_bits)) * (config.s1_bits / config.bits) ** 0.5
        parts = [self._through({self.from_coarse: part}, self.decoder, self.head) for part in q_V1L.split(4096)]
        return torch.cat(parts)[:, 0]

    def _through(self, entry: dict[nn.Linear, Tensor], stack: Stack, readout: nn.Linear) -> Tensor:
        """Apply the entry layers, the stack and the readout.

        Only training folds them, so tokens round as upstream's.
        """
        if self.has_quantiser:
            with torch.autocast(readout.weight.device.type, enabled=False):  # 16 bits cannot tell its cells apart
                return readout(through_quantiser(stack, torch.cat([layer(x) for layer, x in entry.items()])))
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
        own_code.refuse_in(self, "Kronos")
        folders.tokenizer_format(self.config).write(user_path(folder), self.state_dict())


def _look_for_quantiser(network: KlineTokenizer, incompatible_keys: object) -> None:
    network.has_quantiser = shows_quantiser(network.decoder)


def quantise(z_BTL: Tensor, sharpness: float = 0.0) -> Tensor:
    """Return the nearest corner. The gradient passes straight through the sign.

    With a `sharpness` it passes through a tanh instead, and so goes mostly to the bits that are about to flip.
    """
    scale = z_BTL.size(-1) ** -0.5
    soft_BTL = torch.tanh(z_BTL * (sharpness / scale)) / sharpness if sharpness else z_BTL
    return corners(z_BTL > 0) + (soft_BTL - soft_BTL.detach()) * scale


def corners(bits_BTL: Tensor) -> Tensor:
    return (2.0 * bits_BTL - 1) * bits_BTL.size(-1) ** -0.5


def pack_bits(bits_BTL: Tensor) -> Tensor:
    """Turn bits into token ids, least significant bit first."""
    return (bits_BTL.long() << torch.arange(bits_BTL.size(-1), device=bits_BTL.device)).sum(-1)


def unpack_bits(ids_BT: Tensor, bits: int) -> Tensor:
    if (ids_BT >> bits).any():
        raise ValueError(f"Token ids must lie between 0 and {2**bits - 1}.")
    return _bits_of(ids_BT, bits)


def _bits_of(ids_BT: Tensor, bits: int) -> Tensor:
    return (ids_BT[..., None] >> torch.arange(bits, device=ids_BT.device)) & 1


def commitment_loss(z_BTL: Tensor) -> Tensor:
    return (corners(z_BTL > 0) - z_BTL).square().sum(-1).mean()


def entropies(z_BTL: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean entropy of each position's bits, and the entropy of their use over the whole batch."""
    p_BTL = torch.sigmoid(-4 * z_BTL * z_BTL.size(-1) ** -0.5)
    return _entropy(p_BTL).sum(-1).mean(), _entropy(p_BTL.mean((0, 1))).sum()


def bit_correlation(z_BTL: Tensor) -> Tensor:
    """Measure how far the batch is from filling the sphere evenly. Bits that copy each other leave codes unused."""
    z_NL = z_BTL.flatten(0, 1)
    bits = z_NL.size(1)
    return (z_NL.T @ z_NL / len(z_NL) - torch.eye(bits, device=z_NL.device) / bits).square().sum()


def unevenness(z_BTL: Tensor) -> Tensor:
    """Return the KL divergence, in nats, of the batch's soft use of the codes from a uniform one."""
    z_NL = z_BTL[:, ::4, :_EVEN_BITS].flatten(0, 1)  # neighbours say much the same
    bits = z_NL.size(1)
    codes_VL = corners(_bits_of(torch.arange(2**bits, device=z_NL.device), bits))
    use_V = (F.normalize(z_NL, dim=1) @ (_CONFIDENCE * bits * codes_VL.T)).softmax(1).mean(0)
    return (use_V * (use_V * len(use_V) + 1e-8).log()).sum()


def _entropy(p: Tensor) -> Tensor:
    return -(p * (p + 1e-8).log() + (1 - p) * (1 - p + 1e-8).log())
