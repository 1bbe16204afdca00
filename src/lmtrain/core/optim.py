"""The optimisers that `optim=` chooses. Each function takes its settings and returns a factory."""

import logging
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from lmtrain.core.muon import Muon
from lmtrain.core.settings import NonNegative, Positive, ShareBelowOne
from lmtrain.nn.block import HiddenLayer

log = logging.getLogger(__name__)

OptimizerFactory = Callable[[nn.Module, bool], Optimizer]  # (network, whether to fuse the update)
Betas = tuple[ShareBelowOne, ShareBelowOne]


def adamw(
    lr: Positive = 1e-3, betas: Betas = (0.9, 0.999), eps: Positive = 1e-8, weight_decay: NonNegative = 0.01
) -> OptimizerFactory:
    """Return a factory of `torch.optim.AdamW` with these arguments."""
    return lambda network, fused: torch.optim.AdamW(network.parameters(), lr, betas, eps, weight_decay, fused=fused)


def adam(
    lr: Positive = 1e-3, betas: Betas = (0.9, 0.999), eps: Positive = 1e-8, weight_decay: NonNegative = 0.0
) -> OptimizerFactory:
    """Return a factory of `torch.optim.Adam` with these arguments."""
    return lambda network, fused: torch.optim.Adam(network.parameters(), lr, betas, eps, weight_decay, fused=fused)


def muon(
    lr: Positive = 1e-2,
    momentum: ShareBelowOne = 0.95,
    weight_decay: NonNegative = 0.0,
    adamw_lr_ratio: Positive = 0.4,
    betas: Betas = (0.9, 0.99),
    eps: Positive = 1e-8,
) -> OptimizerFactory:
    """Return a factory of Muon, for the matrices inside each `HiddenLayer`.

    The other weights get AdamW at `adamw_lr_ratio * lr`, with `betas` and `eps` and without weight decay.
    """

    def build(network: nn.Module, fused: bool) -> Optimizer:
        layers = nn.ModuleList(module for module in network.modules() if isinstance(module, HiddenLayer))
        matrices = dict.fromkeys(weight for weight in layers.parameters() if weight.ndim == 2)
        if not matrices:
            log.warning(
                f"optim=muon finds no matrices to update, so every weight gets AdamW at {lr * adamw_lr_ratio:g}. Set "
                "optim=adamw, or make your hidden layers subclasses of lmtrain.nn.block.HiddenLayer."
            )
        others = [weight for weight in network.parameters() if weight not in matrices]
        groups = [
            {"params": list(matrices), "muon_momentum": momentum, "weight_decay": weight_decay},
            {"params": others, "lr": lr * adamw_lr_ratio, "weight_decay": 0.0},
        ]
        return Muon(groups, lr, betas, eps, fused=fused)

    return build
