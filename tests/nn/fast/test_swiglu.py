import pytest
import torch

from lmtrain.nn.fast.swiglu import swiglu


@pytest.mark.parametrize("width", [8, 2048])
def test_training_gets_the_same_values_and_their_true_gradient(width):
    gate_up = torch.randn(
        2, 3, width, dtype=torch.double, generator=torch.Generator().manual_seed(0), requires_grad=True
    )
    torch.testing.assert_close(swiglu(gate_up), swiglu(gate_up.detach()))
    assert torch.autograd.gradcheck(swiglu, gate_up, fast_mode=True)
