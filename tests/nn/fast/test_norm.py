import pytest
import torch
import torch.nn.functional as F

from lmtrain.nn.fast.norm import NORM_EPS, RMSNorm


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
