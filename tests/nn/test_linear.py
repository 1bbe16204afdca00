import pytest
import torch
import torch.nn.functional as F

from lmtrain.nn.linear import Linear


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(1,), (8,), (32,), (33,), (8, 2)])
@torch.no_grad()
def test_any_number_of_tokens_gets_torchs_result(shape, bias):
    torch.manual_seed(0)
    layer, x = Linear(6, 10, bias), torch.randn(*shape, 6)
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
