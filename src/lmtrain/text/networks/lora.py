"""LoRA (Hu et al., 2021): a frozen network learns a change of low rank to each matrix of its blocks.

Shapes: N tokens, I inputs, O outputs, R rank.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.core.settings import Count, Positive
from lmtrain.core.weights import Weights
from lmtrain.text.networks.transformer import TextNetwork


@dataclass(frozen=True)
class Lora:
    rank: Count | None = None  # None: train every weight
    alpha: Positive | None = None  # the change is scaled by alpha / rank; None: twice the rank


def add_adapters(network: TextNetwork, lora: Lora, seed: int = 0) -> None:
    """Freeze the network, and give each layer an adapter that starts as no change. The weights keep their names."""
    assert lora.rank
    network.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for layer in nn.ModuleList(network.unshared_layers()).modules():
        if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D":  # GPT-2's, which is stored transposed
            outputs, inputs = _matrix(layer).shape
            layer.lora_a = nn.Parameter((2 * torch.rand(lora.rank, inputs, generator=generator) - 1) * inputs**-0.5)
            layer.lora_b = nn.Parameter(torch.zeros(outputs, lora.rank))
            layer.lora_scale = (lora.alpha or 2 * lora.rank) / lora.rank  # type: ignore[assignment]
            layer.register_forward_hook(_add_change)


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


@torch.no_grad()
def merged_weights(network: nn.Module) -> Weights:
    """Return the weights of a plain network that computes the same. Those without an adapter are not copied."""
    weights = {name: weight for name, weight in network.state_dict().items() if not is_adapter(name)}
    for name, layer in network.named_modules():
        if hasattr(layer, "lora_a"):
            merged_OI = _matrix(layer).addmm(layer.lora_b, layer.lora_a, alpha=layer.lora_scale)
            weights[f"{name}.weight"] = merged_OI if isinstance(layer, nn.Linear) else merged_OI.T.contiguous()
    return weights


def _matrix(layer: nn.Module) -> Tensor:
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T  # type: ignore[return-value]


def _add_change(layer: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    low_NR = F.linear(inputs[0], layer.lora_a).flatten(0, -2)
    y_NO = y.flatten(0, -2).addmm_(low_NR, layer.lora_b.T.type_as(y), alpha=layer.lora_scale)
    return y_NO.view_as(y)
