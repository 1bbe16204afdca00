import pytest
import torch
from torch import nn

from lmtrain.nn.block import Block, Stack
from lmtrain.nn.folded import folded


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.05)])
@pytest.mark.parametrize("inputs", [[6], [3, 7]])
@pytest.mark.parametrize("layers", [1, 3])
def test_folding_changes_neither_outputs_nor_gradients(layers, inputs, bf16, tolerance):
    torch.manual_seed(0)
    entry = {nn.Linear(size, 16): torch.randn(2, 5, size) for size in inputs}
    stack, readout = Stack(Block(16, 2, 24) for _ in range(layers)), nn.Linear(16, 4)
    weights = [*nn.ModuleList([*entry, stack, readout]).parameters()]
    for weight in weights:
        nn.init.normal_(weight, std=0.3)

    def with_gradients(y):
        return y, *torch.autograd.grad(y.square().sum(), weights)

    with torch.autocast("cpu", enabled=bf16):
        found = folded(entry, stack, readout, 8).float()
    expected = readout(stack(torch.cat([layer(x) for layer, x in entry.items()]), 8))
    for ours, plain in zip(with_gradients(found), with_gradients(expected), strict=True):
        assert (ours - plain).norm() <= tolerance * plain.norm()
