"""The optimisers that `optim=` chooses. Each function takes its settings and returns a factory."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lmtrain.core.matrix_optimizers import Muon, Shampoo
from lmtrain.core.settings import NonNegative, Positive, ShareBelowOne, keeps_settings
from lmtrain.nn.block import HiddenLayer

log = logging.getLogger(__name__)

OptimizerFactory = Callable[[nn.Module, bool], Optimizer]  # (network, whether to fuse the update)
Betas = tuple[ShareBelowOne, ShareBelowOne]
_NARROW = 1024  # a side's covariance is its square, which a vocabulary would make too large


@keeps_settings
def adamw(
    lr: Positive = 1e-3, betas: Betas = (0.9, 0.999), eps: Positive = 1e-8, weight_decay: NonNegative = 0.01
) -> OptimizerFactory:
    """Return a factory of `torch.optim.AdamW` with these arguments."""
    settings = lr, betas, eps, weight_decay
    return lambda network, fused: _portable(torch.optim.AdamW, fused, network.parameters(), *settings)


@keeps_settings
def adam(
    lr: Positive = 1e-3, betas: Betas = (0.9, 0.999), eps: Positive = 1e-8, weight_decay: NonNegative = 0.0
) -> OptimizerFactory:
    """Return a factory of `torch.optim.Adam` with these arguments."""
    settings = lr, betas, eps, weight_decay
    return lambda network, fused: _portable(torch.optim.Adam, fused, network.parameters(), *settings)


@keeps_settings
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
        matrices = _hidden_matrices(network, "muon", lr * adamw_lr_ratio)
        groups = [
            {"params": matrices, "muon_momentum": momentum, "weight_decay": weight_decay},
            {"params": _others(network, matrices), "lr": lr * adamw_lr_ratio, "weight_decay": 0.0},
        ]
        return _portable(Muon, fused, groups, lr, betas, eps)

    return build


@keeps_settings
def shampoo(
    lr: Positive = 1e-2,
    momentum: ShareBelowOne = 0.97,
    weight_decay: NonNegative = 0.0,
    adamw_lr_ratio: Positive = 0.4,
    betas: Betas = (0.9, 0.99),
    eps: Positive = 1e-8,
) -> OptimizerFactory:
    """Return a factory of KL-Shampoo, for narrow networks and small batches. Its settings are those of `muon`.

    It also updates the narrow linear layers at a network's two ends.
    """

    def build(network: nn.Module, fused: bool) -> Optimizer:
        matrices = _hidden_matrices(network, "shampoo", lr * adamw_lr_ratio)
        if any(hasattr(matrix, "full_tensor") for matrix in matrices):
            log.warning("Shampoo's covariances cannot be sharded, so under FSDP the matrices get Muon's update.")
            return muon(lr, momentum, weight_decay, adamw_lr_ratio, betas, eps)(network, fused)
        linear = {module.weight for module in network.modules() if isinstance(module, nn.Linear)}
        matrices += [
            weight for weight in _others(network, matrices) if weight in linear and max(weight.shape) <= _NARROW
        ]
        groups = [
            {"params": matrices, "shampoo_momentum": momentum, "weight_decay": weight_decay},
            {"params": _others(network, matrices), "lr": lr * adamw_lr_ratio, "weight_decay": 0.0},
        ]
        # Unfused on a GPU, so that the module skips a step that is not finite before it spoils the covariances.
        return _portable(Shampoo, fused and next(network.parameters()).is_cpu, groups, lr, betas, eps)

    return build


def _portable(kind: type[torch.optim.Adam], fused: bool, *arguments: Any) -> Optimizer:
    """Build an optimiser that keeps this machine's kernels when it loads a state from another."""
    optimizer = kind(*arguments, fused=fused or None)  # False would turn off torch's `foreach` kernels as well
    optimizer.register_load_state_dict_pre_hook(_with_own_kernels)
    return optimizer


def _with_own_kernels(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    kernels = {name: optimizer.defaults[name] for name in ("fused", "foreach")}
    return state | {"param_groups": [group | kernels for group in state["param_groups"]]}


def _hidden_matrices(network: nn.Module, optimizer: str, adamw_lr: float) -> list[nn.Parameter]:
    layers = nn.ModuleList(module for module in network.modules() if isinstance(module, HiddenLayer))
    matrices = [weight for weight in layers.parameters() if weight.ndim == 2]
    if not matrices:
        log.warning(
            f"optim={optimizer} finds no matrices to update, so every weight gets AdamW at {adamw_lr:g}. Set "
            "optim=adamw, or make your hidden layers subclasses of lmtrain.nn.block.HiddenLayer."
        )
    return matrices


def _others(network: nn.Module, matrices: list[nn.Parameter]) -> list[nn.Parameter]:
    taken = set(matrices)
    return [weight for weight in network.parameters() if weight not in taken]
