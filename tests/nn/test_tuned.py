import pytest
import torch
import torch.nn.functional as F

from lmtrain.nn import tuned
from lmtrain.nn.tuned import NORM_EPS, RMSNorm


@pytest.mark.parametrize("shape", [(5, 8), (2, 3, 8), (0, 8)])
def test_values_and_gradients_are_torchs(shape):
    torch.manual_seed(0)
    norm, x, pull = RMSNorm(8), (torch.randn(*shape[:-1], 16) + 1)[..., :8].requires_grad_(), torch.randn(shape)
    torch.nn.init.normal_(norm.weight)
    ours, theirs = (
        [y, *torch.autograd.grad(y, (x, norm.weight), pull)]
        for y in (norm(x), F.rms_norm(x, (8,), norm.weight, NORM_EPS))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e6])
@torch.no_grad()
def test_values_without_gradients_are_torchs(size):
    torch.manual_seed(0)
    norm, x = RMSNorm(8), size * torch.randn(5, 8)
    torch.nn.init.normal_(norm.weight)
    torch.testing.assert_close(norm(x), F.rms_norm(x, (8,), norm.weight, NORM_EPS))


@pytest.mark.parametrize("on_amd", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("outputs", [10, 1100, 1101])
@pytest.mark.parametrize("shape", [(0,), (1,), (3,), (8,), (23,), (32,), (65,), (8, 2)])
@torch.no_grad()
def test_any_number_of_tokens_gets_torchs_result(shape, outputs, bias, on_amd, monkeypatch):
    monkeypatch.setattr(tuned, "ON_AMD", on_amd)
    torch.manual_seed(0)
    layer, x = tuned.Linear(64, outputs, bias), torch.randn(*shape, 64)
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
