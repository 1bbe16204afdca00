"""Binary spherical quantisation (Zhao et al., 2024): a point on the unit sphere becomes the nearest cube corner.

Shapes: B batch, T time, N = B * T, L bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CONFIDENCE = 1.3  # of a bit, for `unevenness`; a higher one buys more codes, and costs accuracy
_EVEN_BITS = 10  # the most that it looks at, as its cost doubles with each


def quantise(z_BTL: Tensor, sharpness: float = 0.0) -> Tensor:
    """Return the nearest corner. The gradient passes straight through the sign.

    With a `sharpness` it passes through a tanh instead, and so goes mostly to the bits that are about to flip.
    """
    scale = z_BTL.size(-1) ** -0.5
    soft_BTL = torch.tanh(z_BTL * (sharpness / scale)) / sharpness if sharpness else z_BTL
    return corners(z_BTL > 0) + (soft_BTL - soft_BTL.detach()) * scale


def corners(bits_BTL: Tensor) -> Tensor:
    return (2.0 * bits_BTL - 1) * bits_BTL.size(-1) ** -0.5


def pack(bits_BTL: Tensor) -> Tensor:
    """Turn bits into token ids, least significant bit first."""
    return (bits_BTL.long() << torch.arange(bits_BTL.size(-1), device=bits_BTL.device)).sum(-1)


def unpack(ids_BT: Tensor, bits: int) -> Tensor:
    if (ids_BT >> bits).any():
        raise ValueError(f"Token ids must lie between 0 and {2**bits - 1}.")
    return _bits_of(ids_BT, bits)


def _bits_of(ids_BT: Tensor, bits: int) -> Tensor:
    return (ids_BT[..., None] >> torch.arange(bits, device=ids_BT.device)) & 1


def commitment(z_BTL: Tensor) -> Tensor:
    return (corners(z_BTL > 0) - z_BTL).square().sum(-1).mean()


def entropies(z_BTL: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean entropy of each position's bits, and the entropy of their use over the whole batch."""
    p_BTL = torch.sigmoid(-4 * z_BTL * z_BTL.size(-1) ** -0.5)
    return _entropy(p_BTL).sum(-1).mean(), _entropy(p_BTL.mean((0, 1))).sum()


def correlation(z_BTL: Tensor) -> Tensor:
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
