import pytest
import torch
import torch.nn.functional as F

from lmtrain.nn.fast import linear


@pytest.mark.parametrize("on_amd", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("outputs", [10, 1100, 1101])
@pytest.mark.parametrize("shape", [(0,), (1,), (3,), (8,), (23,), (32,), (65,), (8, 2)])
@torch.no_grad()
def test_any_number_of_tokens_gets_torchs_result(shape, outputs, bias, on_amd, monkeypatch):
    monkeypatch.setattr(linear, "ON_AMD", on_amd)
    torch.manual_seed(0)
    layer, x = linear.Linear(64, outputs, bias), torch.randn(*shape, 64)
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
